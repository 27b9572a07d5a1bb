"""Proximal policy optimisation as CleanRL has it: the reference, and the file to copy.

Collect a slice of steps from several environments, estimate each action's advantage as a
λ-weighted sum of TD errors, then take a few epochs of clipped policy-gradient steps on the slice.
An episode's end is terminal, whether it is a termination or a time limit.

Papers: Schulman et al., arXiv:1707.06347 (PPO) and arXiv:1506.02438 (GAE); Huang et al., "The 37
Implementation Details of Proximal Policy Optimization" (ICLR Blog Track, 2022).
The defaults are those of CleanRL's ppo.py, and the second command is its ppo_continuous_action.py.
With several environments, ours share their running scales, where CleanRL's each have their own.

    python algos/ppo.py --env CartPole-v1 --seeds 16
    python algos/ppo.py --env Pendulum-v1 --total-steps 1e6 --lr 3e-4 --num-envs 1 \\
        --num-steps 2048 --num-minibatches 32 --update-epochs 10 --ent-coef 0 \\
        --norm-obs --norm-reward
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import chex
import distrax
import jax
import jax.numpy as jnp
import optax

import common
import envs
import sweep
from common import Moments, Params, setting


@dataclass(frozen=True, kw_only=True)
class Config(common.BatchConfig):
    env: str = setting("CartPole-v1", "ours, a gymnax id, suite/id or path.py:Class")
    total_steps: int = setting(500_000, "environment steps for each seed")
    lr: float = setting(2.5e-4, "Adam's step size", at_least=0)
    anneal_lr: bool = setting(True, "lower the step size to zero over the run")
    gamma: float = setting(0.99, "discount", at_least=0, at_most=1)
    gae_lambda: float = setting(0.95, "λ of GAE; 1 is Monte Carlo", at_least=0, at_most=1)
    num_envs: int = setting(4, "environments stepped side by side", at_least=1)
    num_steps: int = setting(128, "steps of each environment in a slice", at_least=1)
    update_epochs: int = setting(4, "passes over each slice", at_least=1)
    num_minibatches: int = setting(4, "gradient steps in each pass", at_least=1)
    clip_coef: float = setting(0.2, "how far the probability ratio may move", above=0)
    clip_vloss: bool = setting(True, "clip the critic's change in the same way")
    norm_adv: bool = setting(True, "standardise the advantages of each minibatch")
    ent_coef: float = setting(0.01, "weight of the entropy bonus", at_least=0)
    vf_coef: float = setting(0.5, "weight of the critic's loss", at_least=0)
    max_grad_norm: float = setting(0.5, "largest norm of a gradient", above=0)
    norm_obs: bool = setting(False, "standardise observations")
    norm_reward: bool = setting(False, "divide rewards by the deviation of their discounted sum")
    hidden_size: int = setting(64, "width of the two hidden layers", at_least=1)


def gae(reward: jax.Array, done: jax.Array, value: jax.Array, gamma: float, lam: Any) -> jax.Array:
    """Aₜ = δₜ + γλ·Aₜ₊₁ within an episode (GAE paper, equation 16).

    reward, done and the result are [T]. value is [T + 1]; its last entry follows the slice.
    """
    chex.assert_shape([reward, done], (len(value) - 1,))
    discount = gamma * ~done
    td_error = reward + discount * value[1:] - value[:-1]
    return common.recurrence((lam * discount)[::-1], td_error[::-1])[::-1]


class Batch(NamedTuple):
    features: jax.Array
    mask: jax.Array | None
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    advantage: jax.Array


def ppo_loss(
    config: Config, policy: distrax.Distribution, value: jax.Array, batch: Batch
) -> tuple[jax.Array, common.Metrics]:
    """The clipped objective (PPO paper, equation 9), negated, on a minibatch [B]."""
    advantage, clip = batch.advantage, config.clip_coef
    if config.norm_adv:
        advantage -= advantage.mean()
        advantage /= jnp.sqrt(advantage.var(ddof=1) + 1e-24) + 1e-8  # √0 has no derivative
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    ratio = jnp.exp(log_ratio)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage).mean()

    target = batch.value + batch.advantage
    value_error = (value - target) ** 2
    if config.clip_vloss:
        clipped = batch.value + jnp.clip(value - batch.value, -clip, clip)
        value_error = jnp.maximum(value_error, (clipped - target) ** 2)
    value_loss = value_error.mean() / 2
    entropy = policy.entropy().mean()

    return -gain + config.vf_coef * value_loss - config.ent_coef * entropy, {
        "policy_loss": -gain,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clip_fraction": (jnp.abs(ratio - 1) > clip).mean(),
    }


def make_task(config: Config) -> common.Task:
    return common.Task(*envs.make(config.env, **config.env_params), "mlp", heads=True)


def init_network(config: Config, key: jax.Array) -> Params:
    """Two MLPs with orthogonal weights. To use your own network, replace this and `network`."""
    task, width = make_task(config), config.hidden_size

    def init_mlp(key: jax.Array, outputs: int, last_scale: float) -> list[Params]:
        keys = jax.random.split(key, 3)
        return [
            common.init_dense(keys[0], task.feature_shape[0], width, scale=2**0.5),
            common.init_dense(keys[1], width, width, scale=2**0.5),
            common.init_dense(keys[2], width, outputs, scale=last_scale),
        ]

    keys = jax.random.split(key)
    return {"actor": init_mlp(keys[0], task.action_size, 0.01), "critic": init_mlp(keys[1], 1, 1.0)}


def network(config: Config, params: Params, features: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Logits or means [..., actions], and the value [...]."""

    def mlp(layers: list[Params], x: jax.Array) -> jax.Array:
        for layer in layers[:-1]:
            x = jnp.tanh(common.dense(layer, x))
        return common.dense(layers[-1], x)

    return mlp(params["actor"], features), mlp(params["critic"], features)[..., 0]


class State(NamedTuple):
    params: Params
    opt_state: optax.OptState
    episodes: common.Episode  # [envs]
    obs_moments: Moments
    return_moments: Moments
    discounted_sum: jax.Array  # [envs]
    updates: jax.Array
    key: jax.Array


def observe(config: Config, state: State, obs: Any) -> tuple[jax.Array, jax.Array | None]:
    """The network's inputs, and the legal actions if the observation marks them."""
    task, moments = make_task(config), state.obs_moments
    features = task.features(obs)
    if config.norm_obs:
        features = jnp.clip((features - moments.mean) / jnp.sqrt(moments.variance + 1e-8), -10, 10)
    return features, task.mask(obs)


def scale_reward(config: Config, state: State, step: common.Step) -> tuple[State, jax.Array]:
    """One step's rewards [envs], over the deviation of u ← γu + R. Only a termination clears u."""
    if not config.norm_reward:
        return state, step.reward
    total = config.gamma * state.discounted_sum * ~step.terminated + step.reward
    moments = state.return_moments.including(total)
    state = state._replace(return_moments=moments, discounted_sum=total)
    return state, jnp.clip(step.reward / jnp.sqrt(moments.variance + 1e-8), -10, 10)


def actor_critic(config: Config, params: Params, features: jax.Array, mask: Any) -> tuple[Any, Any]:
    """The policy and the value. A Gaussian is in the action's own units."""
    outputs, value = network(config, params, features)
    span = make_task(config).actions.span(half_ranges=False)
    return common.action_distribution(outputs, params, mask, span), value


def make_optimizer(config: Config, lr: Any) -> optax.GradientTransformation:
    adam = optax.adam(lr, eps=1e-5, eps_root=1e-24)  # √0 has no derivative
    return optax.flatten(optax.chain(optax.clip_by_global_norm(config.max_grad_norm), adam))


def init(config: Config, key: jax.Array) -> State:
    task = make_task(config)
    network_key, reset_key, key = jax.random.split(key, 3)
    params = init_network(config, network_key) | common.init_spread(task)
    episodes = jax.vmap(task.reset)(jax.random.split(reset_key, config.num_envs))
    return State(
        params=params,
        opt_state=make_optimizer(config, config.lr).init(params),
        episodes=episodes,
        obs_moments=Moments.start(task.feature_shape, 1e-4).including(task.features(episodes.obs)),
        return_moments=Moments.start((), 1e-4),
        discounted_sum=jnp.zeros(config.num_envs),
        updates=jnp.int32(0),
        key=key,
    )


def policy_step(config: Config, state: State, carry: None, obs: Any) -> tuple[None, Any]:
    return None, actor_critic(config, state.params, *observe(config, state, obs))[0]


def rollout(config: Config, state: State, key: jax.Array) -> tuple[State, tuple]:
    """One slice, as [envs, T]: the steps, what the network saw, and the scaled rewards."""
    task, shape = make_task(config), (config.num_steps, config.num_envs)
    noise_key, env_key = jax.random.split(key)

    def step(state: State, draws: tuple) -> tuple[State, tuple]:
        noise, env_keys = draws
        seen = observe(config, state, state.episodes.obs)
        action = common.sample(actor_critic(config, state.params, *seen)[0], noise)
        episodes, step = jax.vmap(task.step)(env_keys, state.episodes, action)
        state, reward = scale_reward(config, state._replace(episodes=episodes), step)
        if config.norm_obs:
            moments = state.obs_moments.including(task.features(episodes.obs))
            state = state._replace(obs_moments=moments)
        return state, (step, seen, reward)

    draws = (common.action_noise(noise_key, task, shape), jax.random.split(env_key, shape))
    state, history = common.scan(step, state, draws)
    return state, jax.tree.map(lambda x: x.swapaxes(0, 1), history)


def improve_policy(
    config: Config, state: State, batch: Batch, key: jax.Array
) -> tuple[State, common.Metrics]:
    """PPO's epochs on a batch [envs, T]."""
    batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
    remaining: Any = 1 - state.updates / config.num_updates if config.anneal_lr else 1
    optimizer = make_optimizer(config, config.lr * remaining)

    def loss(params: Params, minibatch: Batch) -> tuple[jax.Array, common.Metrics]:
        policy, value = actor_critic(config, params, minibatch.features, minibatch.mask)
        return ppo_loss(config, policy, value, minibatch)

    order = common.minibatches(key, len(batch.action), config.update_epochs, config.num_minibatches)
    params, opt_state, metrics = common.descend(
        loss, optimizer, state.params, state.opt_state, batch, order
    )
    unexplained = batch.advantage.var() / ((batch.value + batch.advantage).var() + 1e-8)
    metrics["explained_variance"] = 1 - unexplained
    return state._replace(params=params, opt_state=opt_state), metrics


def update(config: Config, state: State) -> tuple[State, common.Metrics]:
    key, rollout_key, shuffle_key = jax.random.split(state.key, 3)
    state, (steps, (features, mask), reward) = rollout(config, state, rollout_key)

    policy, value = actor_critic(config, state.params, features, mask)
    _, last_value = actor_critic(config, state.params, *observe(config, state, state.episodes.obs))
    values = jnp.column_stack([value, last_value])
    estimate = jax.vmap(gae, (0, 0, 0, None, None))
    advantage = estimate(reward, steps.done, values, config.gamma, config.gae_lambda)

    batch = Batch(features, mask, steps.action, policy.log_prob(steps.action), value, advantage)
    state, metrics = improve_policy(config, state, batch, shuffle_key)
    state = state._replace(updates=state.updates + 1, key=key)
    return state, common.episode_metrics(steps) | metrics


act, train = common.actor(policy_step), common.trainer(init, update)

if __name__ == "__main__":
    sweep.main(Config, init, update, act)
