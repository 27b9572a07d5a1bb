"""AC(λ): online actor-critic with an eligibility trace for each of actor and critic.

At every step the TD error δ = R + γV(S′) − V(S) moves the policy along its trace of score
functions, and the critic along its trace of value gradients. Both traces decay by γλ.
With V ≡ 0 and λ = 1 this is IPG.

Papers: Degris, Pilarski and Sutton (2012), as the baseline of Incremental Policy Gradient
Estimation for Online Control in Reinforcement Learning. By default a time limit bootstraps.

    python algos/ac_lambda.py --env CartPole-v0 --seeds 64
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
    lr: float = setting(2**-13, "the policy's step size", at_least=0)
    critic_lr: float = setting(2**-16, "the critic's step size", at_least=0)
    lam: float = setting(1.0, "λ, the traces' decay", at_least=0, at_most=1)
    bootstrap_time_limit: bool = setting(True, "off takes a time limit as terminal")
    gamma: float = setting(0.99, "discount", at_least=0, at_most=1)
    semi_gradient: bool = setting(True, "leave γ^t out of the actor's trace")
    optimizer: Literal["sgd", "adam"] = setting("sgd", "what applies an update")
    policy: Literal["auto", "tabular", "linear", "mlp"] = setting("auto", "auto: a table or an MLP")
    hidden_size: int = setting(32, "width of an MLP", at_least=1)
    hidden_layers: int = setting(2, "depth of an MLP", at_least=0)

    tuned = {
        "CartPole-v0": {"optimizer=adam": {"lr": 2**-11, "critic_lr": 2**-8}},
        "CartPole-v1": {
            "lr": 2**-13,
            "critic_lr": 2**-16,
            "optimizer=adam": {"lr": 2**-11, "critic_lr": 2**-8},
        },
        "LunarLander": {
            "lr": 2**-15,
            "critic_lr": 2**-12,
            "optimizer=adam": {"lr": 2**-11, "critic_lr": 2**-8},
        },
        "PixelGrid-mini": {
            "lr": 2**-7,
            "critic_lr": 2**-12,
            "optimizer=adam": {"lr": 2**-11, "critic_lr": 2**-12},
        },
        "PixelGrid-lowres": {
            "lr": 2**-9,
            "critic_lr": 2**-8,
            "optimizer=adam": {"lr": 2**-13, "critic_lr": 2**-12},
        },
        "AdaptChain": {
            "total_steps": 25_000,
            "lam": 0.9,
            "lr": 2**-5,
            "critic_lr": 0.1,
            "optimizer=adam": {"lr": 2**-7, "critic_lr": 2**-3},
        },
        "SwitchStay": {
            "lr": 2**-9,
            "critic_lr": 2**-6,
            "optimizer=adam": {"lr": 2**-9, "critic_lr": 2**-3},
        },
        "ThreeState-connected-low": {
            "lr": 2**-9,
            "critic_lr": 2**-3,
            "optimizer=adam": {"lr": 2**-7, "critic_lr": 2**-3},
        },
        "ThreeState-connected-high": {
            "lr": 2**-7,
            "critic_lr": 2**-6,
            "optimizer=adam": {"lr": 2**-7, "critic_lr": 2**-3},
        },
        "ThreeState-isolated-low": {
            "lr": 2**-7,
            "critic_lr": 2**-6,
            "optimizer=adam": {"lr": 2**-7, "critic_lr": 2**-3},
        },
        "ThreeState-isolated-high": {
            "lr": 2**-5,
            "critic_lr": 2**-6,
            "optimizer=adam": {"lr": 2**-7, "critic_lr": 2**-9},
        },
    }


class Trace(NamedTuple):
    """What an episode has built up."""

    actor: Params
    critic: Params
    weight: jax.Array  # γᵗ in the full gradient, else 1


def clear_trace(params: Params, critic: Params) -> Trace:
    return Trace(optax.tree.zeros_like(params), optax.tree.zeros_like(critic), jnp.ones(()))


def extend_trace(config: Config, trace: Trace, score: Params, value_gradient: Params) -> Trace:
    """e ← γλ·e + γᵗ·∇log π(Aₜ | Sₜ) for the actor, and z ← γλ·z + ∇V(Sₜ) for the critic."""
    decay = config.gamma * config.lam
    return Trace(
        actor=jax.tree.map(lambda old, new: decay * old + trace.weight * new, trace.actor, score),
        critic=optax.tree.add_scale(value_gradient, decay, trace.critic),
        weight=trace.weight if config.semi_gradient else trace.weight * config.gamma,
    )


class State(NamedTuple):
    params: Params
    opt_state: optax.OptState
    critic: Params
    critic_opt_state: optax.OptState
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


def value(config: Config, critic: Params, obs: jax.Array) -> jax.Array:
    return network(config, critic, obs)[0]


def learn(config: Config, state: State, step: common.Step, score: Params) -> State:
    """θ ← θ + α·δ·e and w ← w + α_w·δ·z."""
    estimate, value_gradient = jax.value_and_grad(value, 1)(config, state.critic, step.obs)
    stops = step.terminated if config.bootstrap_time_limit else step.done
    later = jnp.where(stops, 0, value(config, state.critic, step.final_obs))
    td_error = step.reward + config.gamma * later - estimate
    trace = extend_trace(config, state.trace, score, value_gradient)

    def ascend(lr: float, params: Params, opt_state: optax.OptState, direction: Params) -> tuple:
        ascent = optax.tree.scale(td_error, direction)
        change, opt_state = make_optimizer(config, lr).update(ascent, opt_state)
        return optax.apply_updates(params, change), opt_state

    params, opt_state = ascend(config.lr, state.params, state.opt_state, trace.actor)
    critic, critic_opt_state = ascend(
        config.critic_lr, state.critic, state.critic_opt_state, trace.critic
    )
    trace = common.where(step.done, clear_trace(params, critic), trace)
    return State(params, opt_state, critic, critic_opt_state, trace, state.episode, state.key)


def init(config: Config, key: jax.Array) -> State:
    task = make_task(config)
    keys = jax.random.split(key, 4)
    params = init_network(config, keys[0], task.action_size) | common.init_spread(task)
    critic = init_network(config, keys[2], 1)
    return State(
        params=params,
        opt_state=make_optimizer(config, config.lr).init(params),
        critic=critic,
        critic_opt_state=make_optimizer(config, config.critic_lr).init(critic),
        trace=clear_trace(params, critic),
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
