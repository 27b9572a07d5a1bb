"""Scoring a policy while it trains, for `--eval-episodes`, and checking a world before a test."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from common import Metrics, Pooled
from envs import instances
from envs.reading import fields
from sweep.store.contract import Algorithm
from sweep.store.manifest import Cell, Manifest
from sweep.store.policy import Policy, episode_bytes, same_spaces
from sweep.train import devices, parameters

EPISODES = 100  # unless a user or a data set gives their number
CONTINUING_EVAL_STEPS = 1000
EVAL_KEY = np.uint32(2**31 + 1)
NETWORK_WIDTH = 64  # a network makes about so many numbers of each one that it sees
WORLD_ERRORS = (TypeError, ValueError, LookupError, OSError)  # of bad data, or of a misfit


class Plan(NamedTuple):
    episodes: int
    params: dict[str, Any]  # of the validation world, if there is one


def plan(manifest: Manifest, cell: Cell) -> Plan | None:
    if not manifest.eval_episodes:
        return None
    stored = cell.get("eval_params", {})
    return Plan(manifest.eval_episodes, {name: fields.plain(x) for name, x in stored.items()})


def evaluate(algorithm: Algorithm, plan: Any, updates: Any, inputs: Any, state: Any) -> Metrics:
    """On episodes of a key that no training has. A file with no `policy_step` can only sample."""
    config, seed = inputs
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(EVAL_KEY), seed), updates)
    policy = Policy(config, state, algorithm, algorithm.task(config))
    if plan.params:
        policy = policy.moved(with_params(config, plan.params))
    cap = CONTINUING_EVAL_STEPS if policy.task.continuing else policy.step_cap
    greedy = bool(algorithm.policy_step)
    scores, _, is_cut, _ = policy.play(key, plan.episodes, cap, greedy, in_turn=bool(plan.params))
    return {"eval_return": Pooled(scores.mean(), 1), "eval_cut": Pooled(is_cut.mean(), 1)}


def with_params(config: Any, params: dict[str, Any]) -> Any:
    return dataclasses.replace(config, env_params={**config.env_params, **params})


def require_read(algorithm: Algorithm, config: Any, name: str, tried: list[Any]) -> None:
    """Or the world would be that of training under another name."""
    if (usual := parameters.default(config.env, name)) is not None:
        tried = [*tried, parameters.kind(config.env, name)(usual)]
    if not parameters.is_read(algorithm, config, name, tried):
        raise ValueError(parameters.UNREAD)


def _require_room(algorithm: Algorithm, played: Any) -> None:
    """By shapes alone, since reading a huge world's spaces would already fill the memory."""
    env, params = algorithm.envs.make(played.env, **played.env_params)
    need = NETWORK_WIDTH * episode_bytes(lambda key: env.reset(key, params))
    if need > (budget := devices.host_memory()):
        sizes = f"{need / 1e9:,.0f} GB, and this machine has {budget / 1e9:,.0f}"
        raise ValueError(f"one episode would need about {sizes}")


def require_fit(policy: Policy, played: Any) -> None:
    """Raise one of `WORLD_ERRORS` unless it can act there. Its state may be only shapes."""
    _require_room(policy.algorithm, played)
    trained, task = policy.task, policy.algorithm.task(played)
    instances.require_read(task)
    if same_spaces(task, trained):
        return
    if task.discrete != trained.discrete:
        raise ValueError("its actions are of another kind")

    def act(state: Any) -> Any:
        moved = dataclasses.replace(policy, state=state).moved(played)
        return moved.advance(moved.start(jax.random.key(0)), greedy=False).steps

    jax.eval_shape(act, policy.state)
    is_picked = getattr(getattr(task, "structure", None), "picked", None)
    if task.action_size != trained.action_size and not (is_picked or policy.algorithm.rule):
        raise ValueError(f"it has {trained.action_size} outputs, not {task.action_size}")
