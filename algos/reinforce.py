"""REINFORCE: one Monte Carlo policy-gradient update at the end of each episode.

The update Σₜ Gₜ·∇log π(Aₜ | Sₜ) equals Σₜ Rₜ₊₁·eₜ, where the trace eₜ sums the score functions of
the episode so far. Adding it up that way needs no record of the episode, so memory is the same
for an episode of any length.

Papers: Williams (1992), in the form of equation 3 of Incremental Policy Gradient Estimation for
Online Control in Reinforcement Learning, whose baseline this is. No value is subtracted.

    python algos/reinforce.py --env CartPole-v0 --seeds 64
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
    env: str = setting("CartPole-v0", "ours, a gymnax id, suite/id or path.py:Class")
    total_steps: int = setting(100_000, "environment steps for each seed")
    lr: float = setting(2**-15, "the policy's step size", at_least=0)
    gamma: float = setting(0.99, "discount", at_least=0, at_most=1)
    semi_gradient: bool = setting(True, "leave γ^t out of the trace")
    optimizer: Literal["sgd", "adam"] = setting("sgd", "what applies an update")
    policy: Literal["auto", "tabular", "linear", "mlp"] = setting("auto", "auto: a table or an MLP")
    hidden_size: int = setting(32, "width of an MLP", at_least=1)
    hidden_layers: int = setting(2, "depth of an MLP", at_least=0)

    tuned = {
        "CartPole-v0": {"optimizer=adam": {"lr": 2**-10}},
        "CartPole-v1": {"lr": 2**-15, "optimizer=adam": {"lr": 2**-9}},
        "LunarLander": {"lr": 2**-15, "optimizer=adam": {"lr": 2**-9}},
        "PixelGrid-mini": {"lr": 2**-9, "optimizer=adam": {"lr": 2**-9}},
        "PixelGrid-lowres": {"lr": 2**-13, "optimizer=adam": {"lr": 2**-9}},
        "AdaptChain": {
            "total_steps": 25_000,
            "gamma": 0.9,
            "lr": 2**-5,
            "optimizer=adam": {"lr": 2**-3},
        },
        "ThreeState-connected-low": {"lr": 2**-11, "optimizer=adam": {"lr": 2**-5}},
        "ThreeState-connected-high": {"lr": 2**-9, "optimizer=adam": {"lr": 2**-5}},
        "ThreeState-isolated-low": {"lr": 2**-9, "optimizer=adam": {"lr": 2**-5}},
        "ThreeState-isolated-high": {"lr": 2**-7, "optimizer=adam": {"lr": 2**-3}},
    }


class Trace(NamedTuple):
    """What an episode has built up."""

    eligibility: Params  # e
    weight: jax.Array  # γᵗ in the full gradient, else 1
    gradient: Params  # Σ R·e


def clear_trace(params: Params) -> Trace:
    return Trace(optax.tree.zeros_like(params), jnp.ones(()), optax.tree.zeros_like(params))


def extend_trace(config: Config, trace: Trace, score: Params, reward: jax.Array) -> Trace:
    """One more term of equation 3. score is shaped like the params."""
    eligibility = jax.tree.map(
        lambda old, new: config.gamma * old + trace.weight * new, trace.eligibility, score
    )
    weight = trace.weight if config.semi_gradient else trace.weight * config.gamma
    return Trace(eligibility, weight, optax.tree.add_scale(trace.gradient, reward, eligibility))


class State(NamedTuple):
    params: Params
    opt_state: optax.OptState
    trace: Trace
    episode: common.Episode
    key: jax.Array


def make_task(config: Config) -> common.Task:
    return common.Task(*envs.make(config.env, **config.env_params))


def init_network(config: Config, key: jax.Array, outputs: int) -> Params:
    """A table, a linear map or a tanh MLP. To use your own, replace this and `network`."""
    shape = (config.policy, config.hidden_size, config.hidden_layers, outputs)
    return common.init_network(key, make_task(config), *shape)


def network(config: Config, params: Params, obs: Any) -> jax.Array:
    return common.network(params, make_task(config), obs)


def make_optimizer(config: Config, lr: float) -> optax.GradientTransformation:
    """Negating the step size turns descent into ascent."""
    if config.optimizer == "sgd":
        return optax.sgd(-lr)
    return optax.adam(-lr, eps_root=1e-24)  # √0 has no derivative


def policy(config: Config, params: Params, obs: jax.Array) -> distrax.Distribution:
    task, outputs = make_task(config), network(config, params, obs)
    return common.action_distribution(outputs, params, task.mask(obs), task.actions.range)


def choose(
    config: Config, params: Params, obs: jax.Array, key: jax.Array
) -> tuple[jax.Array, Params]:
    """An action and its score ∇log π. The compiler shares the forward pass."""
    action = common.sample(policy(config, params, obs), common.action_noise(key, make_task(config)))
    return action, jax.grad(lambda params: policy(config, params, obs).log_prob(action))(params)


def learn(config: Config, state: State, step: common.Step, score: Params) -> State:
    """θ ← θ + α·Σ R·e, on an episode's last step only."""
    trace = extend_trace(config, state.trace, score, step.reward)
    change, opt_state = make_optimizer(config, config.lr).update(trace.gradient, state.opt_state)
    params = optax.apply_updates(state.params, change)
    params, opt_state, trace = common.where(
        step.done, (params, opt_state, clear_trace(params)), (state.params, state.opt_state, trace)
    )
    return state._replace(params=params, opt_state=opt_state, trace=trace)


def init(config: Config, key: jax.Array) -> State:
    task = make_task(config)
    if task.continuing:
        cause = (
            f"REINFORCE updates only when an episode ends, and {config.env} is a continuing task"
        )
        raise common.SettingError("env", f"{cause}; use ipg.py, or set max_steps_in_episode")
    keys = jax.random.split(key, 4)
    params = init_network(config, keys[0], task.action_size) | common.init_spread(task)
    return State(
        params=params,
        opt_state=make_optimizer(config, config.lr).init(params),
        trace=clear_trace(params),
        episode=task.reset(keys[1]),
        key=keys[3],
    )


def policy_step(config: Config, state: State, carry: None, obs: jax.Array) -> tuple[None, Any]:
    return None, policy(config, state.params, obs)


def update(config: Config, state: State) -> tuple[State, common.Metrics]:
    key, action_key, env_key = jax.random.split(state.key, 3)
    action, score = choose(config, state.params, state.episode.obs, action_key)
    episode, step = make_task(config).step(env_key, state.episode, action)
    state = learn(config, state, step, score)
    return state._replace(episode=episode, key=key), common.episode_metrics(step)


act, train = common.actor(policy_step), common.trainer(init, update)

if __name__ == "__main__":
    sweep.main(Config, init, update, act)
