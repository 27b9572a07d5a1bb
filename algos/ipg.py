"""Incremental policy gradient: a true policy-gradient update at every step, with no critic.

Regrouping the policy gradient by reward gives ∇J = E[Σₜ Rₜ₊₁·eₜ], where the trace eₜ sums the
score functions of the episode so far. So each reward can move the policy as soon as it arrives.
Importance ratios in the trace let another policy choose the actions.

Paper: Incremental Policy Gradient Estimation for Online Control in Reinforcement Learning,
algorithm 1. Departures: the trace is cleared when an episode ends, and `--baseline` is ours.

    python algos/ipg.py --env CartPole-v0 --seeds 64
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
    behaviour: Literal["target", "uniform", "mixture"] = setting("target", "the policy that acts")
    epsilon: float = setting(0.1, "the uniform share of the mixture", at_least=0, at_most=1)
    baseline: bool = setting(False, "replace the reward by the TD error of one learned number")
    baseline_lr: float = setting(0.1, "that number's step size", at_least=0, at_most=1)

    tuned = {
        "CartPole-v0": {"optimizer=adam": {"lr": 2**-16}},
        "CartPole-v1": {"lr": 2**-15, "optimizer=adam": {"lr": 2**-15}},
        "LunarLander": {"lr": 2**-17, "optimizer=adam": {"lr": 2**-13}},
        "PixelGrid-mini": {"lr": 2**-7, "optimizer=adam": {"lr": 2**-11}},
        "PixelGrid-lowres": {"lr": 2**-19, "optimizer=adam": {"lr": 2**-15}},
        "AdaptChain": {
            "total_steps": 25_000,
            "gamma": 0.9,
            "lr": 2**-5,
            "optimizer=adam": {"lr": 2**-9},
        },
        "SwitchStay": {
            "total_steps": 10_000,
            "gamma": 0.9,
            "lr": 2**-7,
            "optimizer=adam": {"lr": 2**-7},
        },
        "ThreeState-connected-low": {"lr": 2**-1, "optimizer=adam": {"lr": 2**-9}},
        "ThreeState-connected-high": {"lr": 2**-9, "optimizer=adam": {"lr": 2**-9}},
        "ThreeState-isolated-low": {"lr": 2**-9, "optimizer=adam": {"lr": 2**-9}},
        "ThreeState-isolated-high": {"lr": 2**-7, "optimizer=adam": {"lr": 2**-7}},
    }


class Trace(NamedTuple):
    """What an episode has built up."""

    eligibility: Params  # e
    weight: jax.Array  # the product of the ratios so far, times γᵗ in the full gradient


def clear_trace(params: Params) -> Trace:
    return Trace(optax.tree.zeros_like(params), jnp.ones(()))


def extend_trace(config: Config, trace: Trace, score: Params, ratio: jax.Array) -> Trace:
    """eₜ = γρₜ·eₜ₋₁ + ρ₀…ρₜ·γᵗ·∇log π(Aₜ | Sₜ) (equation 5). score is shaped like the params."""
    weight = trace.weight * ratio
    eligibility = jax.tree.map(
        lambda old, new: config.gamma * ratio * old + weight * new, trace.eligibility, score
    )
    return Trace(eligibility, weight if config.semi_gradient else weight * config.gamma)


class State(NamedTuple):
    params: Params
    opt_state: optax.OptState
    trace: Trace
    baseline: jax.Array
    episode: common.Episode
    target_episode: common.Episode | None  # off-policy: the target policy's own, only to score it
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


def behave(
    config: Config, target: distrax.Distribution, key: jax.Array, mask: Any = None
) -> tuple[jax.Array, jax.Array]:
    """An action of the behaviour policy μ, and its ratio ρ = π / μ."""
    task = make_task(config)
    noise = common.action_noise(key, task)
    action = common.sample(target, noise)
    if config.behaviour == "target":
        return action, jnp.ones(())
    explorer = common.fixed_explorer(task, mask)
    epsilon = 1.0 if config.behaviour == "uniform" else config.epsilon
    explores = jax.random.bernoulli(jax.random.fold_in(key, 3), epsilon)
    action = jnp.where(explores, common.sample(explorer, noise), action)
    log_target = target.log_prob(action)
    log_behaviour = jnp.logaddexp(
        jnp.log(epsilon) + explorer.log_prob(action), jnp.log1p(-epsilon) + log_target
    )
    return action, jnp.exp(log_target - log_behaviour)


def choose(
    config: Config, params: Params, obs: jax.Array, key: jax.Array
) -> tuple[jax.Array, Params, jax.Array]:
    """An action, its score ∇log π and its ratio. The compiler shares the forward pass."""
    action, ratio = behave(config, policy(config, params, obs), key, make_task(config).mask(obs))
    score = jax.grad(lambda params: policy(config, params, obs).log_prob(action))(params)
    return action, score, ratio


def learn(
    config: Config, state: State, step: common.Step, score: Params, ratio: jax.Array
) -> State:
    """θ ← θ + α·Rₜ₊₁·eₜ (equation 6)."""
    signal, baseline = step.reward, state.baseline
    if config.baseline:
        signal += config.gamma * baseline * ~step.terminated - baseline
        baseline += config.baseline_lr * signal

    trace = extend_trace(config, state.trace, score, ratio)
    ascent = optax.tree.scale(signal, trace.eligibility)
    change, opt_state = make_optimizer(config, config.lr).update(ascent, state.opt_state)
    params = optax.apply_updates(state.params, change)

    trace = common.where(step.done, clear_trace(params), trace)
    return state._replace(params=params, opt_state=opt_state, trace=trace, baseline=baseline)


def init(config: Config, key: jax.Array) -> State:
    task = make_task(config)
    keys = jax.random.split(key, 4)
    params = init_network(config, keys[0], task.action_size) | common.init_spread(task)
    return State(
        params=params,
        opt_state=make_optimizer(config, config.lr).init(params),
        trace=clear_trace(params),
        baseline=jnp.zeros(()),
        episode=task.reset(keys[1]),
        target_episode=None if config.behaviour == "target" else task.reset(keys[2]),
        key=keys[3],
    )


def policy_step(config: Config, state: State, carry: None, obs: jax.Array) -> tuple[None, Any]:
    return None, policy(config, state.params, obs)


def update(config: Config, state: State) -> tuple[State, common.Metrics]:
    task = make_task(config)
    key, action_key, env_key, target_key = jax.random.split(state.key, 4)
    action, score, ratio = choose(config, state.params, state.episode.obs, action_key)
    episode, step = task.step(env_key, state.episode, action)
    metrics = common.episode_metrics(step)

    if state.target_episode is not None:
        action_key, env_key = jax.random.split(target_key)
        action = act(config, state, state.target_episode.obs, action_key)
        target_episode, target_step = task.step(env_key, state.target_episode, action)
        metrics = common.episode_metrics(target_step) | {"behaviour_return": metrics["return"]}
        state = state._replace(target_episode=target_episode)

    state = learn(config, state, step, score, ratio)
    return state._replace(episode=episode, key=key), metrics


act, train = common.actor(policy_step), common.trainer(init, update)

if __name__ == "__main__":
    sweep.main(Config, init, update, act)
