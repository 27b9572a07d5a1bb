"""Streaming IPG: incremental policy gradient with one setting for every task, and no critic.

It is ipg.py with the normalised layers, sparse weights and running scales of stream_ac.py. δ is the
TD error of one learned number, so no state's value is ever estimated. With no critic δ seldom nears
zero, so the step is bounded by the largest recent update and not by its own. Nor does a critic's
error push it to explore, so it wanders until the task has given it something to learn from.

The method is ours. `diff algos/stream_ac.py algos/stream_ipg.py` shows it.

    python algos/stream_ipg.py --env CartPole-v1 --seeds 16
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
    kappa: float = setting(1.5, "an update moves the policy by at most 1/κ", at_least=0)
    peak_decay: float = setting(0.9999, "of the largest update so far", at_least=0, at_most=1)
    lam: float = setting(0.99, "λ, the trace's decay", at_least=0, at_most=1)
    baseline_lr: float = setting(0.1, "the baseline's step size", at_least=0, at_most=1)
    gamma: float = setting(0.99, "discount", at_least=0, at_most=1)
    ent_coef: float = setting(0.01, "weight of the entropy bonus", at_least=0)
    wander_outcomes: int = setting(20, "early ends or reward changes to wait for", at_least=0)
    wander_error: float = setting(0.05, "−δ while it wanders", at_least=0)
    wander_ent_coef: float = setting(0.05, "the entropy's weight while it wanders", at_least=0)
    centring: float = setting(1.0, "share of the mean reward to take off", at_least=0, at_most=1)
    centre_rate: float = setting(1e-3, "a step's weight in that mean", at_least=0, at_most=1)
    bootstrap_limit: bool = setting(False, "learn as if a truncated episode went on")
    warm_up: int = setting(
        15_000, "with no episodes, steps of only watching, at most a tenth of the run", at_least=0
    )
    sparsity: float = setting(0.9, "share of weights that start at zero", at_least=0, at_most=1)
    layer_norm: bool = setting(True, "normalise each hidden layer")
    norm_obs: bool = setting(True, "standardise observations")
    norm_reward: bool = setting(True, "centre and scale rewards")
    network: Literal["auto", "mlp", "cnn", "nature"] = setting("auto", "auto: nature or an MLP")
    hidden_size: int = setting(32, "width of an MLP", at_least=1)
    hidden_layers: int = setting(2, "depth of an MLP", at_least=0)


def steady_step(
    config: Config, params: Params, trace: Params, td_error: Any, peak: Any
) -> tuple[Params, jax.Array]:
    """p ← max(ρ·p, max(|δ|, 1)·‖z‖₁), and w ← w + min(α, 1 / κp)·δ·z. z is shaped like the params.

    A rare action has a large z. Dividing by that z's own norm (ρ = 0) would count it for less than
    a common one, so that any steady δ > 0 would lock the policy into whatever it already does.
    """
    norm = sum(jnp.abs(leaf).sum() for leaf in jax.tree.leaves(trace))
    peak = jnp.maximum(config.peak_decay * peak, jnp.maximum(jnp.abs(td_error), 1) * norm)
    step = config.lr / jnp.maximum(config.lr * config.kappa * peak, 1)
    return optax.tree.add_scale(params, step * td_error, trace), peak


def sparse_weights(key: jax.Array, shape: tuple[int, ...], sparsity: float) -> jax.Array:
    """U(±1/√fan-in) as [inputs, outputs]. Each unit loses that share of its inputs, never all."""
    inputs, (weight_key, order_key) = shape[0], jax.random.split(key)
    rank = jax.random.uniform(order_key, shape).argsort(axis=0)
    kept = rank >= jnp.minimum(jnp.floor(sparsity * inputs), inputs - 1)
    return kept * jax.random.uniform(weight_key, shape, minval=-1) / math.sqrt(inputs)


class State(NamedTuple):
    params: Params
    trace: Params
    peak: jax.Array
    baseline: jax.Array
    outcomes: jax.Array
    last_reward: jax.Array
    longest: jax.Array  # episode so far
    obs_scale: common.FeatureScale
    reward_centre: common.RewardCentre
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
    """δ = R + γb − b, and the baseline's own step b ← b + β·δ."""
    td_error = reward + config.gamma * state.baseline * ~step.terminated - state.baseline
    return state._replace(baseline=state.baseline + config.baseline_lr * td_error), td_error


def wander(
    config: Config, state: State, step: common.Step, td_error: jax.Array
) -> tuple[State, jax.Array, Any]:
    """δ and the entropy's weight. Until the first outcomes, a step with none has a fixed δ < 0.

    A constant reward takes δ to zero, which would freeze a policy that has yet to find the goal.
    A fixed δ moves it at random, and the entropy keeps it from settling.
    """
    task = make_task(config)
    if not task.discrete:  # a fixed δ would drive a Gaussian's spread away
        return state, td_error, config.ent_coef
    has_begun = state.peak > 0
    is_outcome = step.done & (step.age + 1 < state.longest)
    is_outcome |= has_begun & (step.reward != state.last_reward)
    outcomes = state.outcomes + is_outcome
    longest = jnp.maximum(state.longest, step.age + 1)
    is_wandering = outcomes < config.wander_outcomes
    return (
        state._replace(outcomes=outcomes, last_reward=step.reward, longest=longest),
        jnp.where(is_wandering & ~is_outcome, -config.wander_error, td_error),
        jnp.where(is_wandering, config.wander_ent_coef, config.ent_coef),
    )


def learn(config: Config, state: State, step: common.Step) -> State:
    """z ← γλ·z + ∇[log π(A | S) − τ·sign(δ)·KL(π ‖ uniform)], then a bounded step along δ·z."""
    task = make_task(config)
    if not config.bootstrap_limit:
        step = step._replace(terminated=step.done)
    state, reward = scale_reward(config, state, step)
    state, td_error = criticise(config, state, step, reward)
    state, td_error, ent_coef = wander(config, state, step, td_error)

    def objective(params: Params) -> jax.Array:
        distribution = policy(config, state, params, step.obs)
        narrowness = distribution.kl_divergence(common.fixed_explorer(task))
        return distribution.log_prob(step.action) - ent_coef * jnp.sign(td_error) * narrowness

    score = jax.grad(objective)(state.params)
    trace = optax.tree.add_scale(score, config.gamma * config.lam, state.trace)
    params, peak = steady_step(config, state.params, trace, td_error, state.peak)
    if task.continuing:  # or the first small reward would look large
        is_ready = state.reward_centre.recent.seen > min(config.warm_up, config.total_steps // 10)
        params = common.where(is_ready, params, state.params)
    trace = common.where(step.done, optax.tree.zeros_like(trace), trace)
    return state._replace(params=params, trace=trace, peak=peak)


def init(config: Config, key: jax.Array) -> State:
    task = make_task(config)
    keys = jax.random.split(key, 4)
    params = init_network(config, keys[0], task.action_size) | common.init_spread(task)
    return State(
        params=params,
        trace=optax.tree.zeros_like(params),
        peak=jnp.zeros(()),
        baseline=jnp.zeros(()),
        outcomes=jnp.zeros(()),
        last_reward=jnp.zeros(()),
        longest=jnp.int32(0),
        obs_scale=common.FeatureScale.start(task.feature_shape),
        reward_centre=common.RewardCentre.start(),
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
