"""Incremental policy gradient for the average reward, on tasks that never end.

The IPG paper leaves this open (appendix A.4). A trace that decays by β estimates the average
reward's gradient, with a bias that vanishes as β → 1 and a variance that grows. Each reward is
measured from the recent mean. The step is sized by the largest recent update, so it needs no tuning
and ignores the rewards' offset and scale.

Papers: Baxter and Bartlett, arXiv:1106.0665 (the trace); Naik et al., arXiv:2405.09999 (centring).

    python algos/ipg_average.py --env AccessControl --seeds 16
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import distrax
import jax
import jax.numpy as jnp
import optax

import common
import envs
import sweep
from common import Params, setting


@dataclass(frozen=True, kw_only=True)
class Config(common.BaseConfig):
    env: str = setting("AccessControl", "ours, a gymnax id, suite/id or path.py:Class")
    total_steps: int = setting(300_000, "environment steps for each seed")
    beta: float = setting(0.97, "β, the trace's decay", at_least=0, at_most=1)
    kappa: float = setting(5.0, "an update moves the policy by at most 1/κ", above=0)
    warm_up: int = setting(5000, "steps of only watching, at most a tenth of the run", at_least=0)
    peak_decay: float = setting(0.99999, "of the largest update so far", at_least=0, at_most=1)
    centre_rate: float = setting(0.01, "the step size of the mean reward", at_least=0, at_most=1)
    policy: Literal["auto", "tabular", "linear", "mlp"] = setting("auto", "auto: a table or an MLP")
    hidden_size: int = setting(32, "width of an MLP", at_least=1)
    hidden_layers: int = setting(2, "depth of an MLP", at_least=0)


def ascent(
    trace: Params, score: Params, reward: Any, mean: Any, beta: float
) -> tuple[Params, Params]:
    """z ← β·z + ∇log π(A | S), and the estimate (R − R̄)·z of the average reward's gradient."""
    trace = optax.tree.add_scale(score, beta, trace)
    return trace, optax.tree.scale(reward - mean, trace)


def steady_step(config: Config, params: Params, change: Params, peak: Any) -> tuple[Params, Any]:
    """p ← max(ρ·p, ‖g‖₁), and θ ← θ + g / κLp for a network of L layers.

    Dividing each g by its own norm would shrink those of rare actions, and so bias the gradient.
    At a table's step, an MLP learns a policy and loses it again.
    """
    size = sum(jnp.abs(leaf).sum() for leaf in jax.tree.leaves(change))
    peak = jnp.maximum(config.peak_decay * peak, size)
    layers = 1 + len(params.get("layers", ()))
    return optax.tree.add_scale(params, 1 / (config.kappa * layers * peak + 1e-30), change), peak


class State(NamedTuple):
    params: Params
    trace: Params
    peak: jax.Array
    rewards: common.Moments
    obs_scale: common.FeatureScale
    episode: common.Episode
    key: jax.Array


def make_task(config: Config) -> common.Task:
    return common.Task(*envs.make(config.env, **config.env_params), "mlp")


def init_network(config: Config, key: jax.Array, outputs: int) -> Params:
    """A table, a linear map or an MLP. To use your own, replace this and `network`."""
    shape = (config.policy, config.hidden_size, config.hidden_layers, outputs)
    return optax.tree.scale(0.3, common.init_network(key, make_task(config), *shape))


def network(config: Config, params: Params, inputs: jax.Array) -> jax.Array:
    hidden = common.Torso((), (), "leaky_relu", layer_norm=True).apply(params, inputs)
    return common.dense(params["out"], hidden)


def policy(config: Config, state: State, params: Params, obs: Any) -> distrax.Distribution:
    task = make_task(config)
    inputs = task.features(obs)
    if not task.num_states:
        inputs = state.obs_scale.standardise(inputs)
    outputs = network(config, params, inputs)
    return common.action_distribution(outputs, params, task.mask(obs), task.actions.range)


def init(config: Config, key: jax.Array) -> State:
    task, keys = make_task(config), jax.random.split(key, 3)
    if not task.continuing:
        cause = f"{config.env} has episodes, so it has no average reward; use stream_ipg.py"
        raise common.SettingError("env", cause)
    params = init_network(config, keys[0], task.action_size) | common.init_spread(task)
    return State(
        params=params,
        trace=optax.tree.zeros_like(params),
        peak=jnp.zeros(()),
        rewards=common.Moments.start(()),
        obs_scale=common.FeatureScale.start(() if task.num_states else task.feature_shape),
        episode=task.reset(keys[1]),
        key=keys[2],
    )


def policy_step(config: Config, state: State, carry: None, obs: Any) -> tuple[None, Any]:
    return None, policy(config, state, state.params, obs)


def update(config: Config, state: State) -> tuple[State, common.Metrics]:
    task, obs = make_task(config), state.episode.obs
    key, action_key, env_key = jax.random.split(state.key, 3)
    if not task.num_states:
        state = state._replace(obs_scale=state.obs_scale.including(task.features(obs)))
    noise = common.action_noise(action_key, task)
    action = common.sample(policy(config, state, state.params, obs), noise)
    score = jax.grad(lambda own: policy(config, state, own, obs).log_prob(action))(state.params)
    episode, step = task.step(env_key, state.episode, action)
    rewards = state.rewards.including(step.reward, config.centre_rate)
    trace, change = ascent(state.trace, score, step.reward, rewards.mean, config.beta)
    params, peak = steady_step(config, state.params, change, state.peak)
    # Or the first small reward would look large, and settle the policy before a rare one is seen.
    is_ready = rewards.seen > min(config.warm_up, config.total_steps // 10)
    params = common.where(is_ready, params, state.params)
    state = State(params, trace, peak, rewards, state.obs_scale, episode, key)
    return state, common.episode_metrics(step)


act, train = common.actor(policy_step), common.trainer(init, update)

if __name__ == "__main__":
    sweep.main(Config, init, update, act)
