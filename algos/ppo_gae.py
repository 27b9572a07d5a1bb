"""Proximal policy optimisation with generalised advantage estimation.

Collect a slice of steps from several environments, estimate each action's advantage as a
λ-weighted sum of TD errors, then take a few epochs of clipped policy-gradient steps on the slice.
`--gae-lambda 1` is the Monte Carlo estimate.

Papers: Schulman et al., arXiv:1707.06347 (PPO) and arXiv:1506.02438 (GAE).
It departs from OpenAI Baselines so that one setting serves a new task, whatever the units of its
rewards, features and actions, and however long it runs. docs/defaults.md has each departure.

    python algos/ppo_gae.py --env CartPole-v1 --seeds 16
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import chex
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
    env: str = setting("PixelGrid-mini", "ours, a gymnax id, suite/id or path.py:Class")
    total_steps: int = setting(500_000, "environment steps for each seed")
    lr: float = setting(3.2e-3, "Adam's step size", at_least=0)
    adam_eps: float = setting(1e-3, "Adam's ε; a smaller gradient takes a smaller step", above=0)
    anneal_lr: bool = setting(True, "lower the step size and the entropy's weight to zero")
    gamma: float = setting(0.995, "discount", at_least=0, at_most=1)
    gae_lambda: float = setting(0.92, "λ of GAE; 1 is Monte Carlo", at_least=0, at_most=1)
    num_envs: int = setting(8, "environments stepped side by side", at_least=1)
    num_steps: int = setting(64, "steps of each environment in a slice", at_least=1)
    update_epochs: int = setting(4, "passes over each slice", at_least=1)
    num_minibatches: int = setting(4, "gradient steps in each pass", at_least=1)
    clip_coef: float = setting(0.2, "how far the probability ratio may move", above=0)
    clip_vloss: bool = setting(False, "clip the critic's change in the same way")
    norm_adv: bool = setting(True, "standardise the advantages of each minibatch")
    adv_floor: float = setting(0.03, "added to their deviation, so that noise stays small", above=0)
    ent_coef: float = setting(0.07, "weight of the pull toward uniform play", at_least=0)
    init_std: float = setting(1.0, "a Gaussian's first deviation, in half-ranges", above=0)
    vf_coef: float = setting(0.5, "weight of the critic's loss", at_least=0)
    max_grad_norm: float = setting(0.5, "largest norm of a gradient", above=0)
    norm_obs: bool = setting(True, "standardise observations")
    norm_reward: bool = setting(True, "centre and scale rewards")
    centre_rate: float = setting(
        1.5e-3, "a step's weight in the mean reward", at_least=0, at_most=1
    )
    bootstrap_limit: bool = setting(False, "learn as if the task went on after its time limit")
    network: Literal["auto", "mlp", "cnn", "nature"] = setting("auto", "auto: nature or an MLP")
    hidden_size: int = setting(64, "width of an MLP", at_least=1)
    hidden_layers: int = setting(2, "depth of an MLP", at_least=0)
    activation: Literal["tanh", "relu"] = setting("tanh", "an MLP's nonlinearity")
    shared_torso: bool = setting(False, "one encoder for actor and critic")
    compute_dtype: Literal["float32", "bfloat16"] = setting("float32", "precision in encoders")

    # Only tasks too large for the defaults have a row. The banner lists what a row has set.
    tuned = {
        "PixelGrid-mini": {"total_steps": 50_000},
        "PixelGrid": {
            "total_steps": 2_048_000, "lr": 5e-4, "adam_eps": 1e-5, "anneal_lr": False,
            "gamma": 0.85, "gae_lambda": 0.8, "num_steps": 128, "update_epochs": 5,
            "clip_coef": 0.1, "clip_vloss": True, "ent_coef": 0.01, "norm_obs": False,
            "norm_reward": False, "shared_torso": True,
        },
        "*-MinAtar": {
            "total_steps": 10_000_000, "lr": 5e-3, "gamma": 0.99, "gae_lambda": 0.8, "num_envs": 64,
            "num_steps": 128, "num_minibatches": 8, "ent_coef": 0.02, "norm_obs": False,
            "activation": "relu", "shared_torso": True,
        },
        "Breakout-MinAtar": {"num_steps": 32},
        "SpaceInvaders-MinAtar": {"gamma": 0.998, "gae_lambda": 0.95, "shared_torso": False},
        **dict.fromkeys(("pgx/2048", "jumanji/Game2048-v1", "jumanji/Snake-v1"), {
            "lr": 5e-4, "adam_eps": 1e-5, "num_envs": 32, "ent_coef": 0.02, "norm_obs": False,
            "activation": "relu",
        }),
        "brax/*": {
            "total_steps": 3_000_000, "lr": 1e-3, "num_envs": 32, "update_epochs": 8,
            "num_minibatches": 8, "ent_coef": 0.02,
        },
    }  # fmt: skip

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.num_steps

    def check(self) -> None:
        super().check()
        if self.steps_per_update % self.num_minibatches:
            cause = f"{self.num_minibatches} does not divide the batch of {self.steps_per_update}"
            raise common.SettingError("num_minibatches", cause)
        if self.norm_adv and self.steps_per_update == self.num_minibatches:
            cause = "a minibatch of one step cannot be standardised; add --no-norm-adv"
            raise common.SettingError("num_minibatches", cause)


def gae(reward: jax.Array, done: jax.Array, value: jax.Array, gamma: float, lam: Any) -> jax.Array:
    """Aₜ = δₜ + γλ·Aₜ₊₁ within an episode (GAE paper, equation 16).

    reward, done and the result are [T]. value is [T + 1]; its last entry follows the slice.
    """
    chex.assert_shape([reward, done], (len(value) - 1,))
    discount = gamma * ~done
    td_error = reward + discount * value[1:] - value[:-1]
    return common.recurrence((lam * discount)[::-1], td_error[::-1])[::-1]


class Batch(NamedTuple):
    obs: jax.Array
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    advantage: jax.Array
    value_target: jax.Array


def ppo_loss(
    config: Config, policy: distrax.Distribution, value: jax.Array, batch: Batch
) -> tuple[jax.Array, common.Metrics]:
    """The clipped objective (PPO paper, equation 9), negated, on a minibatch [B]."""
    advantage, clip = batch.advantage, config.clip_coef
    if config.norm_adv:
        advantage = (advantage - advantage.mean()) / (advantage.std() + config.adv_floor)
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    ratio = jnp.exp(log_ratio)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage).mean()

    value_error = (value - batch.value_target) ** 2
    if config.clip_vloss:
        clipped = batch.value + jnp.clip(value - batch.value, -clip, clip)
        value_error = jnp.maximum(value_error, (clipped - batch.value_target) ** 2)
    value_loss = value_error.mean() / 2
    # For a softmax this is the entropy bonus. A Gaussian's entropy would grow without end.
    narrowness = policy.kl_divergence(common.fixed_explorer(make_task(config))).mean()

    return -gain + config.vf_coef * value_loss + config.ent_coef * narrowness, {
        "policy_loss": -gain,
        "value_loss": value_loss,
        "entropy": policy.entropy().mean(),
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clip_fraction": (jnp.abs(ratio - 1) > clip).mean(),
    }


class State(NamedTuple):
    params: Params
    opt_state: optax.OptState
    episodes: common.Episode  # [envs]
    obs_scale: common.FeatureScale
    reward_moments: common.Moments
    return_scale: common.ReturnScale
    updates: jax.Array
    key: jax.Array


def make_task(config: Config) -> common.Task:
    return common.Task(*envs.make(config.env, **config.env_params), config.network, heads=True)


def torso(config: Config) -> common.Torso:
    """The network before its heads. A convolution is (kernel, stride, channels)."""
    return {
        "mlp": common.Torso((), (config.hidden_size,) * config.hidden_layers, config.activation),
        "cnn": common.Torso(((3, 1, 16),), (128,), "relu"),
        "nature": common.Torso(((8, 4, 32), (4, 2, 64), (3, 1, 64)), (512,), "relu"),
    }[make_task(config).network]


def init_network(config: Config, key: jax.Array) -> Params:
    """To use a network of your own, replace this and `network`."""
    task, keys = make_task(config), jax.random.split(key, 4)
    encoder, size = torso(config).init(keys[0], task.feature_shape)
    params = {
        "torso": encoder,
        "actor": common.init_dense(keys[1], size, task.action_size, scale=0.01),
        "critic": common.init_dense(keys[2], size, 1, scale=1.0),
    }
    if not config.shared_torso:
        params["critic_torso"], _ = torso(config).init(keys[3], task.feature_shape)
    return params


def network(config: Config, params: Params, features: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Logits or means [..., actions], and the value [...]."""
    hidden = torso(config).apply(params["torso"], features, config.compute_dtype)
    outputs = common.dense(params["actor"], hidden)
    if not config.shared_torso:
        hidden = torso(config).apply(params["critic_torso"], features, config.compute_dtype)
    return outputs, common.dense(params["critic"], hidden)[..., 0]


def actor_critic(
    config: Config, state: State, obs: jax.Array
) -> tuple[distrax.Distribution, jax.Array]:
    """The policy and the value. The compiler drops whichever the caller leaves unused."""
    task = make_task(config)
    features = task.features(obs)
    if config.norm_obs:
        features = state.obs_scale.standardise(features)
    outputs, value = network(config, state.params, features)
    policy = common.action_distribution(outputs, state.params, task.mask(obs), task.actions.range)
    return policy, value


def make_optimizer(config: Config, lr: Any) -> optax.GradientTransformation:
    """It sees the parameters as one vector, which compiles sooner and takes fewer launches."""
    clip = optax.clip_by_global_norm(config.max_grad_norm)
    adam = optax.adam(lr, eps=config.adam_eps, eps_root=1e-24)  # √0 has no derivative
    return optax.flatten(optax.chain(clip, adam))


def init(config: Config, key: jax.Array) -> State:
    task = make_task(config)
    network_key, reset_key, key = jax.random.split(key, 3)
    params = init_network(config, network_key) | common.init_spread(task, config.init_std)
    return State(
        params=params,
        opt_state=make_optimizer(config, config.lr).init(params),
        episodes=jax.vmap(task.reset)(jax.random.split(reset_key, config.num_envs)),
        obs_scale=common.FeatureScale.start(task.feature_shape if config.norm_obs else ()),
        reward_moments=common.Moments.start(()),
        return_scale=common.ReturnScale.start(config.num_envs),
        updates=jnp.int32(0),
        key=key,
    )


def policy_step(config: Config, state: State, carry: None, obs: Any) -> tuple[None, Any]:
    return None, actor_critic(config, state, obs)[0]


def rollout(config: Config, state: State, key: jax.Array) -> tuple[State, common.Step]:
    """One slice of steps, as [envs, T]."""
    task, shape = make_task(config), (config.num_steps, config.num_envs)
    noise_key, env_key = jax.random.split(key)

    def step(episodes: common.Episode, draws: tuple) -> tuple[common.Episode, common.Step]:
        noise, env_keys = draws
        action = common.sample(actor_critic(config, state, episodes.obs)[0], noise)
        return jax.vmap(task.step)(env_keys, episodes, action)

    draws = (common.action_noise(noise_key, task, shape), jax.random.split(env_key, shape))
    episodes, steps = jax.lax.scan(step, state.episodes, draws)
    return state._replace(episodes=episodes), jax.tree.map(lambda x: x.swapaxes(0, 1), steps)


def scale_rewards(config: Config, state: State, steps: common.Step) -> tuple[State, jax.Array]:
    """Rewards [envs, T] with no offset or unit of their own, and with the same best policy."""
    task, reward = make_task(config), steps.reward
    if not config.norm_reward:
        return state, reward
    recent = state.reward_moments.including(
        reward, jnp.minimum(config.centre_rate * reward.size, 1)
    )
    if not task.actions_can_end:  # or the offset would be the price of ending sooner
        reward -= recent.mean
    scale = state.return_scale.including(steps._replace(reward=reward), config.gamma)
    if not config.bootstrap_limit:
        reward += common.pension(task, steps, config.gamma, jax.nn.relu(scale.moments.mean))
    return state._replace(reward_moments=recent, return_scale=scale), scale.scale(reward)


def time_limit_value(config: Config, state: State, steps: common.Step) -> jax.Array:
    """V(final_obs) where an episode is cut short and its future counts, else 0, as [T]."""
    task = make_task(config)
    if task.only_limit_cuts and not config.bootstrap_limit:
        return jnp.zeros_like(steps.reward)
    cut_short = steps.truncated & ~steps.terminated
    cut_short &= config.bootstrap_limit | ~task.at_limit(steps)
    _, candidates = jax.lax.top_k(cut_short, task.most_truncations(len(cut_short)))
    _, value = actor_critic(config, state, common.select(steps.final_obs, candidates))
    return jnp.zeros_like(steps.reward).at[candidates].set(value) * cut_short


def improve_policy(
    config: Config, state: State, batch: Batch, key: jax.Array
) -> tuple[State, common.Metrics]:
    """PPO's epochs on a batch [envs, T]."""
    batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
    remaining: Any = 1 - state.updates / config.num_updates if config.anneal_lr else 1
    optimizer = make_optimizer(config, config.lr * remaining)
    config = replace(config, ent_coef=config.ent_coef * remaining**2)

    def loss(params: Params, minibatch: Batch) -> tuple[jax.Array, common.Metrics]:
        policy, value = actor_critic(config, state._replace(params=params), minibatch.obs)
        return ppo_loss(config, policy, value, minibatch)

    order = common.minibatches(key, len(batch.action), config.update_epochs, config.num_minibatches)
    params, opt_state, metrics = common.descend(
        loss, optimizer, state.params, state.opt_state, batch, order
    )
    unexplained = (batch.value_target - batch.value).var() / (batch.value_target.var() + 1e-8)
    metrics["explained_variance"] = 1 - unexplained
    return state._replace(params=params, opt_state=opt_state), metrics


def update(config: Config, state: State) -> tuple[State, common.Metrics]:
    key, rollout_key, shuffle_key = jax.random.split(state.key, 3)
    state, steps = rollout(config, state, rollout_key)

    state, reward = scale_rewards(config, state, steps)
    reward += config.gamma * jax.vmap(lambda steps: time_limit_value(config, state, steps))(steps)

    policy, value = actor_critic(config, state, steps.obs)
    value = jnp.column_stack([value, actor_critic(config, state, state.episodes.obs)[1]])
    estimate = jax.vmap(gae, (0, 0, 0, None, None))
    advantage = estimate(reward, steps.done, value, config.gamma, config.gae_lambda)
    value_target = advantage + value[:, :-1]

    log_prob = policy.log_prob(steps.action)
    batch = Batch(steps.obs, steps.action, log_prob, value[:, :-1], advantage, value_target)
    if config.norm_obs:  # before the epochs, so that they train the policy that will act
        features = make_task(config).features(steps.obs)
        state = state._replace(obs_scale=state.obs_scale.including(features))
    state, metrics = improve_policy(config, state, batch, shuffle_key)
    state = state._replace(updates=state.updates + 1, key=key)
    return state, common.episode_metrics(steps) | metrics


act, train = common.actor(policy_step), common.trainer(init, update)

if __name__ == "__main__":
    sweep.main(Config, init, update, act)
