"""What the IAE experiments on the grid share: their sizes, and studies of a fixed policy."""

import argparse
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import common
import envs
from algos import ppo_gae
from algos import ppo_iae_paper as iae
from sweep.messages import UsageError

QUICK = {"num_envs": 4, "num_steps": 32, "hidden_size": 8, "hidden_layers": 1, "total_steps": 1280}
# The paper's settings, scaled to the smallest grid. The other two have them as tuned rows.
MINI = dict(iae.Config.tuned["PixelGrid-lowres"]) | {"num_steps": 48, "hidden_size": 64}
MINI["keep_near"] = 0.7


def paper_config(args: argparse.Namespace, **settings: Any) -> iae.Config:
    return iae.Config.for_env(args.env, **(MINI if args.env == "PixelGrid-mini" else {}) | settings)


def paper_models(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(paper_config(args), name) for name in ("model_lr", "keep_near")}


def paper_ppo(args: argparse.Namespace) -> dict[str, Any]:
    """The PPO settings that go with the paper's estimator, for either file."""
    require_grid(args)
    config = paper_config(args)
    names = ppo_gae.Config.field_types().keys() & iae.Config.field_types().keys()
    settings = {name: getattr(config, name) for name in sorted(names)}
    return settings | (QUICK if args.quick else {})


def require_grid(args: argparse.Namespace) -> Any:
    if not args.env.startswith("PixelGrid"):
        raise UsageError("--env: this experiment needs one of the PixelGrid environments")
    return envs.make(args.env)[1]


def study_config(args: argparse.Namespace, **settings: Any) -> iae.Config:
    settings |= QUICK if args.quick else {}
    return paper_config(args, **settings)


class Probe(NamedTuple):
    """Fresh slices [envs] that nothing has trained on."""

    steps: common.Step
    value: jax.Array
    slices: iae.Slice


def probe(config: iae.Config, state: iae.State, key: jax.Array) -> tuple[iae.State, Probe]:
    state, steps = iae.rollout(config, state, key)
    policy, value = iae.actor_critic(config, state, steps.obs)
    last_value = iae.actor_critic(config, state, state.episodes.obs)[1]
    slices = iae.make_slices(config, state, steps, steps.reward, last_value, policy)
    return state, Probe(steps, jnp.column_stack([value, last_value]), slices)


def one_pixel_a_cell(obs: jax.Array, params: Any) -> jax.Array:
    return obs[..., :: params.cell_pixels, :: params.cell_pixels, :]


def update_but_hold_policy(
    config: iae.Config, state: iae.State, hold: Any
) -> tuple[iae.State, common.Metrics]:
    """`update`, after which the actor is put back if `hold`. The critic needs its own encoder."""
    actor = {name: state.params[name] for name in ("torso", "actor")}
    state, metrics = iae.update(config, state)
    return state._replace(params=common.where(hold, state.params | actor, state.params)), metrics


def study_under_fixed_policy(
    config: iae.Config, keep_near: float, measure: Any, key: jax.Array, points: int = 10
) -> tuple[iae.State, Any]:
    """Learn a policy for a third of the steps, fix it, and train fresh models for the rest.

    Returns the last state, and `measure(config, state)` with the mean metrics at each point.
    """
    start = iae.init(config, key)
    fresh = {"models": start.models, "models_opt_state": start.models_opt_state}
    warm_up, each = points // 2, max(config.num_updates // (points + points // 2), 1)

    def one_point(state: iae.State, index: jax.Array) -> tuple[iae.State, Any]:
        hold = index >= warm_up
        traced: Any = jnp.where(hold, keep_near, config.keep_near)
        now = dataclasses.replace(config, keep_near=traced)
        state = common.where(index == warm_up, state._replace(**fresh), state)
        state, metrics = jax.lax.scan(
            lambda state, _: update_but_hold_policy(now, state, hold), state, length=each
        )
        steps = (index + 1 - warm_up) * each * config.steps_per_update
        return state, jax.tree.map(jnp.mean, metrics) | measure(now, state) | {"steps": steps}

    state, history = jax.lax.scan(one_point, start, jnp.arange(warm_up + points))
    return state, common.select(history, slice(warm_up, None))
