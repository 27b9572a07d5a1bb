"""Stream AC(λ): online actor-critic with one setting for every task.

It is AC(λ) with four additions. The step is bounded, so that no update moves a network by more
than 1/κ. Hidden layers are normalised, weights start sparse, and observations and rewards are
scaled by their running statistics.

Paper: Elsayed, Vasan and Mahmood, arXiv:2410.14606, the version of 2024; its later revision has
another step. Departures: features, rewards and episodes' ends are read as in ppo_gae.py, a pull
toward uniform play replaces the entropy bonus, a Gaussian's spread is the same in every state, and
a policy that is stuck takes full steps.

    python algos/stream_ac.py --env CartPole-v1 --seeds 16
"""

import math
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
    env: str = setting("CartPole-v1", "ours, a gymnax id, suite/id or path.py:Class")
    total_steps: int = setting(300_000, "environment steps for each seed")
    lr: float = setting(1.0, "the largest step size", at_least=0)
    kappa: float = setting(3.0, "an update moves the policy by at most 1/κ", at_least=0)
    critic_kappa: float = setting(2.0, "the same for the critic", at_least=0)
    lam: float = setting(0.9, "λ, the traces' decay", at_least=0, at_most=1)
    gamma: float = setting(0.99, "discount", at_least=0, at_most=1)
    ent_coef: float = setting(0.1, "weight of the entropy bonus", at_least=0)
    centring: float = setting(1.0, "share of the mean reward to take off", at_least=0, at_most=1)
    centre_rate: float = setting(1e-3, "a step's weight in that mean", at_least=0, at_most=1)
    stuck_gap: float = setting(3.0, "deviations of lost reward that mean stuck; 0: off", at_least=0)
    bootstrap_limit: bool = setting(False, "learn as if a truncated episode went on")
    sparsity: float = setting(0.9, "share of weights that start at zero", at_least=0, at_most=1)
    layer_norm: bool = setting(True, "normalise each hidden layer")
    norm_obs: bool = setting(True, "standardise observations")
    norm_reward: bool = setting(True, "centre and scale rewards")
    network: Literal["auto", "mlp", "cnn", "nature"] = setting("auto", "auto: nature or an MLP")
    hidden_size: int = setting(32, "width of an MLP", at_least=1)
    hidden_layers: int = setting(2, "depth of an MLP", at_least=0)


def bounded_step(params: Params, trace: Params, td_error: Any, lr: float, kappa: float) -> Params:
    """w ← w + min(α, 1 / (κ·max(|δ|, 1)·‖z‖₁))·δ·z (algorithm 3). z is shaped like the params."""
    norm = sum(jnp.abs(leaf).sum() for leaf in jax.tree.leaves(trace))
    step = lr / jnp.maximum(lr * kappa * jnp.maximum(jnp.abs(td_error), 1) * norm, 1)
    return optax.tree.add_scale(params, step * td_error, trace)


def sparse_weights(key: jax.Array, shape: tuple[int, ...], sparsity: float) -> jax.Array:
    """U(±1/√fan-in) as [inputs, outputs]. Each unit loses that share of its inputs, never all."""
    inputs, (weight_key, order_key) = shape[0], jax.random.split(key)
    rank = jax.random.uniform(order_key, shape).argsort(axis=0)
    kept = rank >= jnp.minimum(jnp.floor(sparsity * inputs), inputs - 1)
    return kept * jax.random.uniform(weight_key, shape, minval=-1) / math.sqrt(inputs)


class State(NamedTuple):
    params: Params
    trace: Params
    critic: Params
    critic_trace: Params
    obs_scale: common.FeatureScale
    reward_centre: common.RewardCentre
    lifetime_rewards: common.Moments
    return_moments: common.Moments
    discounted_return: jax.Array
    episode: common.Episode
    key: jax.Array


def make_task(config: Config) -> common.Task:
    return common.Task(*envs.make(config.env, **config.env_params), config.network)


def torso(config: Config) -> common.Torso:
    """The network before its head. A convolution is (kernel, stride, channels)."""
    convolutions, widths = {
        "mlp": ((), (config.hidden_size,) * config.hidden_layers),
        "cnn": (((3, 1, 16),), (128,)),
        "nature": (common.NATURE.convolutions, common.NATURE.widths),
    }[make_task(config).network]
    return common.Torso(convolutions, widths, "leaky_relu", config.layer_norm)


def init_network(config: Config, key: jax.Array, outputs: int) -> Params:
    """To use a network of your own, replace this and `network`."""

    def init_layer(key: jax.Array, *shape: int) -> Params:
        return {"w": sparse_weights(key, shape[:2], config.sparsity), "b": jnp.zeros(shape[1])}

    torso_key, head_key = jax.random.split(key)
    params, size = torso(config).init(torso_key, make_task(config).feature_shape, init_layer)
    return params | {"out": init_layer(head_key, size, outputs)}


def network(config: Config, params: Params, inputs: jax.Array) -> jax.Array:
    return common.dense(params["out"], torso(config).apply(params, inputs))


def features(config: Config, state: State, obs: Any) -> jax.Array:
    raw = make_task(config).features(obs)
    return state.obs_scale.standardise(raw) if config.norm_obs else raw


def policy(config: Config, state: State, params: Params, obs: Any) -> distrax.Distribution:
    task, outputs = make_task(config), network(config, params, features(config, state, obs))
    return common.action_distribution(outputs, params, task.mask(obs), task.actions.range)


def value(config: Config, state: State, critic: Params, obs: Any) -> jax.Array:
    return network(config, critic, features(config, state, obs))[0]


def scale_reward(config: Config, state: State, step: common.Step) -> tuple[State, jax.Array]:
    """R, less its recent mean for each step that it stands for, over the size of u ← γu + R."""
    reward, endless = step.reward, config.bootstrap_limit
    centre, span = state.reward_centre.including(step, config.gamma, config.centre_rate, endless)
    state = state._replace(reward_centre=centre)
    if not config.norm_reward:
        return state, reward
    reward -= config.centring * centre.level * span
    total = config.gamma * state.discounted_return + reward
    moments = state.return_moments.including(total)
    state = state._replace(return_moments=moments, discounted_return=total * ~step.done)
    return state, moments.scale(reward)


def criticise(
    config: Config, state: State, step: common.Step, reward: jax.Array
) -> tuple[State, jax.Array]:
    """δ = R + γV(S′) − V(S), and the critic's own bounded step along z ← γλ·z + ∇V(S)."""
    estimate, gradient = jax.value_and_grad(value, 2)(config, state, state.critic, step.obs)
    later = jnp.where(step.terminated, 0, value(config, state, state.critic, step.final_obs))
    td_error = reward + config.gamma * later - estimate
    trace = optax.tree.add_scale(gradient, config.gamma * config.lam, state.critic_trace)
    critic = bounded_step(state.critic, trace, td_error, config.lr, config.critic_kappa)
    trace = common.where(step.done, optax.tree.zeros_like(trace), trace)
    return state._replace(critic=critic, critic_trace=trace), td_error


def is_stuck(config: Config, state: State) -> jax.Array:
    """Whether rewards are steadily worse than they have been, as against a wall.

    The critic soon predicts a steady reward. δ then vanishes, and the pull toward uniform with it.
    """
    recent = state.reward_centre.recent  # its first entry is the reward
    fall = state.lifetime_rewards.mean - recent.mean[0]
    return (config.stuck_gap > 0) & (fall > config.stuck_gap * jnp.sqrt(recent.variance[0]))


def learn(config: Config, state: State, step: common.Step) -> State:
    """z ← γλ·z + ∇[log π(A | S) − τ·sign(δ)·KL(π ‖ uniform)], then a bounded step along δ·z."""
    task = make_task(config)
    if not config.bootstrap_limit:
        step = step._replace(terminated=step.done)
    state, reward = scale_reward(config, state, step)
    state, td_error = criticise(config, state, step, reward)
    state = state._replace(lifetime_rewards=state.lifetime_rewards.including(step.reward))
    td_error = jnp.where(is_stuck(config, state), jnp.sign(td_error), td_error)

    def objective(params: Params) -> jax.Array:
        distribution = policy(config, state, params, step.obs)
        narrowness = distribution.kl_divergence(common.fixed_explorer(task))
        return (
            distribution.log_prob(step.action) - config.ent_coef * jnp.sign(td_error) * narrowness
        )

    score = jax.grad(objective)(state.params)
    trace = optax.tree.add_scale(score, config.gamma * config.lam, state.trace)
    params = bounded_step(state.params, trace, td_error, config.lr, config.kappa)
    trace = common.where(step.done, optax.tree.zeros_like(trace), trace)
    return state._replace(params=params, trace=trace)


def init(config: Config, key: jax.Array) -> State:
    task = make_task(config)
    keys = jax.random.split(key, 4)
    params = init_network(config, keys[0], task.action_size) | common.init_spread(task)
    critic = init_network(config, keys[2], 1)
    return State(
        params=params,
        trace=optax.tree.zeros_like(params),
        critic=critic,
        critic_trace=optax.tree.zeros_like(critic),
        obs_scale=common.FeatureScale.start(task.feature_shape),
        reward_centre=common.RewardCentre.start(),
        lifetime_rewards=common.Moments.start(()),
        return_moments=common.Moments.start(()),
        discounted_return=jnp.zeros(()),
        episode=task.reset(keys[1]),
        key=keys[3],
    )


def policy_step(config: Config, state: State, carry: None, obs: Any) -> tuple[None, Any]:
    return None, policy(config, state, state.params, obs)


def update(config: Config, state: State) -> tuple[State, common.Metrics]:
    task, obs = make_task(config), state.episode.obs
    key, action_key, env_key = jax.random.split(state.key, 3)
    if config.norm_obs:
        state = state._replace(obs_scale=state.obs_scale.including(task.features(obs)))
    noise = common.action_noise(action_key, task)
    action = common.sample(policy(config, state, state.params, obs), noise)
    episode, step = task.step(env_key, state.episode, action)
    state = learn(config, state, step)
    return state._replace(episode=episode, key=key), common.episode_metrics(step)


act, train = common.actor(policy_step), common.trainer(init, update)

if __name__ == "__main__":
    sweep.main(Config, init, update, act)
