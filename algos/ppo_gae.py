"""Proximal policy optimisation with one setting for every task: ppo.py, and named departures.

The departures are `gamma`, and the flags from `max_grad_norm` to `critic_pull`. docs/defaults.md
has what each is worth, and docs/networks.md has the networks that follow an observation's sets or
grid. The other defaults differ from ppo.py's too. With no departure, and given that file's settings
and first weights, this makes the same updates. `--gae-lambda 1` is Monte Carlo.

Papers: Schulman et al., arXiv:1707.06347 (PPO) and arXiv:1506.02438 (GAE); Naik et al.,
arXiv:2405.09999 (centred rewards); Agarwal et al., arXiv:1908.00261 (the log barrier).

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
from common import Params, inverse_root, setting


@dataclass(frozen=True, kw_only=True)
class Config(common.GrowingConfig):
    """Past 520,000 steps, the batch, `lr`, `clock` and `hidden_layers` follow the length."""

    env: str = setting("PixelGrid-mini", "ours, a gymnax id, suite/id or path.py:Class")
    total_steps: int = setting(500_000, "environment steps for each seed")
    lr: float = setting(3.2e-3, "Adam's step size", at_least=0)
    anneal_lr: bool = setting(True, "lower the step size to zero over the run")
    gamma: float = setting(0.9999, "discount, once it has risen", at_least=0, at_most=1)
    gae_lambda: float = setting(0.92, "λ of GAE; 1 is Monte Carlo", at_least=0, at_most=1)
    num_envs: int = setting(8, "environments stepped side by side", at_least=1)
    num_steps: int = setting(64, "steps of each environment in a slice", at_least=1)
    update_epochs: int = setting(4, "passes over each slice", at_least=1)
    num_minibatches: int = setting(4, "gradient steps in each pass", at_least=1)
    clip_coef: float = setting(0.2, "how far the probability ratio may move", above=0)
    clip_vloss: bool = setting(False, "clip the critic's change in the same way")
    norm_adv: bool = setting(True, "standardise the advantages")
    ent_coef: float = setting(0.12, "first weight of the pull toward uniform play", at_least=0)
    vf_coef: float = setting(0.5, "weight of the critic's loss", at_least=0)
    adam_eps: float = setting(1e-5, "Adam's ε; a smaller gradient takes a smaller step", above=0)
    max_grad_norm: float = setting(5.0, "largest norm of a gradient", above=0)
    first_gamma: float = setting(0.95, "the discount rises from this", at_least=0, at_most=1)
    setback: float = setting(4.0, "a fall, in errors, that ends the rise; 0: none", at_least=0)
    norm_reward: bool = setting(True, "centre and scale rewards")
    centring: float = setting(1.0, "share of the mean reward to take off", at_least=0, at_most=1)
    centre_rate: float = setting(5e-4, "a step's weight in that mean", at_least=0, at_most=1)
    norm_obs: bool = setting(True, "standardise observations")
    detail: float = setting(1.0, "weight of a view of them that no outlier sets", at_least=0)
    fade_in: float = setting(1.0, "how slowly a feature that varies late comes in", at_least=0)
    novelty: float = setting(0.4, "early bonus for unusual ones, with --norm-obs", at_least=0)
    adv_memory: float = setting(50.0, "updates in the advantages' scale; 0: none", at_least=0)
    barrier: float = setting(1.0, "1 is a log barrier, 0 the entropy bonus", at_least=0, at_most=1)
    ent_decay: float = setting(4.0, "the pull falls as the run's rest to this power", at_least=0)
    stagger: float = setting(1.0, "share of an episode to spread over", at_least=0, at_most=1)
    half_ranges: bool = setting(True, "measure a Gaussian in half-ranges of the action")
    init_std: float = setting(1.0, "a Gaussian's first deviation", above=0)
    bootstrap_limit: bool = setting(False, "learn as if a truncated episode went on")
    privileged: bool = setting(True, "show the critic privileged_state and drawn parameters")
    clock: bool = setting(False, "with --privileged, show it how near a time limit or draw is")
    network: Literal["auto", "mlp", "set", "grid", "cnn", "nature"] = setting(
        "auto", "auto follows the observation's structure"
    )
    encoder_size: int = setting(32, "width of the layers of a set or a grid", at_least=2)
    place: float = setting(1.0, "weight of where an item or a cell is", at_least=0)
    message_rounds: int = setting(4, "rounds of messages along a graph's links", at_least=0)
    distances: bool = setting(True, "show a point its distance from the marked items")
    critic_pull: float = setting(0.2, "weight of the critic's gradient in those layers", at_least=0)
    hidden_size: int = setting(64, "width of an MLP", at_least=1)
    hidden_layers: int = setting(2, "depth of an MLP", at_least=0)
    activation: Literal["tanh", "relu"] = setting("tanh", "an MLP's nonlinearity")
    shared_torso: bool = setting(False, "one encoder for actor and critic")
    compute_dtype: Literal["float32", "bfloat16"] = setting("float32", "precision in the torsos")

    # Only tasks too large for the defaults have a row. The banner lists what a row has set.
    tuned = {
        "PixelGrid-mini": {"total_steps": 50_000},
        "PixelGrid": {
            "total_steps": 2_048_000, "lr": 5e-4, "anneal_lr": False,
            "gamma": 0.85, "gae_lambda": 0.8, "num_steps": 128, "update_epochs": 5,
            "clip_coef": 0.1, "clip_vloss": True, "ent_coef": 0.01, "norm_obs": False,
            "norm_reward": False, "shared_torso": True, "ent_decay": 0.0,
            "num_envs": 8, "num_minibatches": 4, "clock": False,
        },
        "*-MinAtar": {"total_steps": 2_000_000},
        "brax/*": {"total_steps": 3_000_000},
    }  # fmt: skip
    alarms = {
        "reward_kurtosis": (500, "a few rewards drown the rest; see docs/not-learning.md"),
        "setback": (0.5, "the return fell, so γ rose at once and λ became 1; see docs/defaults.md"),
    }


def gae(reward: jax.Array, done: jax.Array, value: jax.Array, gamma: float, lam: Any) -> jax.Array:
    """Aₜ = δₜ + γλ·Aₜ₊₁ within an episode (GAE paper, equation 16).

    reward, done and the result are [T]. value is [T + 1]; its last entry follows the slice.
    """
    chex.assert_shape([reward, done], (len(value) - 1,))
    discount = gamma * ~done
    td_error = reward + discount * value[1:] - value[:-1]
    return common.recurrence((lam * discount)[::-1], td_error[::-1])[::-1]


def rising_discount(config: Config, updates: jax.Array) -> Any:
    """The horizon 1/(1 − γ) grows slowly at first, and is whole after 60% of the run.

    A short one learns sooner, and does not give up on a task that it has yet to learn.
    """
    share = jnp.minimum(updates / config.num_updates / 0.6, 1) ** 2
    first = jnp.minimum(config.first_gamma, config.gamma)
    rising = 1 - (1 - first) ** (1 - share) * jnp.maximum(1 - config.gamma, 1e-5) ** share
    return jnp.where((share < 1) & (first < config.gamma), rising, config.gamma)


class Batch(NamedTuple):
    obs: jax.Array
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    advantage: jax.Array
    value_target: jax.Array


def standardise_advantages(config: Config, advantage: jax.Array, running: jax.Array) -> jax.Array:
    """By a running deviation: a minibatch's own would shrink a rare, large loss to the usual."""
    own = jnp.sqrt(advantage.var(ddof=1) + 1e-24)  # √0 has no derivative
    deviation = jnp.where(config.adv_memory > 0, running, own)
    return (advantage - advantage.mean()) / (deviation + 1e-8)


def narrowness(config: Config, policy: distrax.Distribution, obs: Any) -> jax.Array:
    """A log barrier on each action's chance, or on a Gaussian's deviation, in place of the entropy.

    The entropy's pull on an action vanishes with its chance, so a dropped action never returns.
    And it would widen an idle Gaussian without end.
    """
    task = make_task(config)
    choice, gaussian = common.parts(policy)
    uniform, wide = common.parts(common.fixed_explorer(task, task.mask(obs)))
    barrier = 0 if choice is None else uniform.kl_divergence(choice)
    barrier += 0 if gaussian is None else gaussian.kl_divergence(wide)
    return (config.barrier * barrier - (1 - config.barrier) * policy.entropy()).mean()


def ppo_loss(
    config: Config, policy: distrax.Distribution, value: jax.Array, batch: Batch
) -> tuple[jax.Array, common.Metrics]:
    """The clipped objective (PPO paper, equation 9), negated, on a minibatch [B]."""
    advantage, clip = batch.advantage, config.clip_coef
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    ratio = jnp.exp(log_ratio)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage).mean()

    value_error = (value - batch.value_target) ** 2
    if config.clip_vloss:
        clipped = batch.value + jnp.clip(value - batch.value, -clip, clip)
        value_error = jnp.maximum(value_error, (clipped - batch.value_target) ** 2)
    value_loss = value_error.mean() / 2
    pull = narrowness(config, policy, batch.obs)

    return -gain + config.vf_coef * value_loss + config.ent_coef * pull, {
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
    first_length: jax.Array  # of the longest of their first episodes
    obs_scale: common.FeatureScale
    reward_scale: common.RewardScale
    reward_tails: common.Tails
    setback: common.Setback
    adv_deviation: jax.Array
    updates: jax.Array
    key: jax.Array


def make_task(config: Config) -> common.Task:
    env, params = envs.make(config.env, **config.env_params)
    reading = {"heads": True, "structured": True, "distances": config.distances}
    reading["clock"] = config.clock and not config.bootstrap_limit  # then no limit is near
    return common.Task(env, params, config.network, privileged=config.privileged, **reading)


def layers(config: Config) -> tuple[common.Encoder, common.Torso]:
    """What the items of a set or the cells of a grid share, and the torso after it."""
    task = make_task(config)
    encoder = common.Encoder(
        task.structure, config.encoder_size, config.place, config.message_rounds
    )
    mlp = common.Torso((), (config.hidden_size,) * config.hidden_layers, config.activation)
    cnn = common.Torso(((3, 1, 16),), (128,), "relu")  # a convolution's kernel, stride and channels
    return encoder, {"cnn": cnn, "nature": common.NATURE}.get(task.network, mlp)


def init_network(config: Config, key: jax.Array) -> Params:
    """To use a network of your own, replace this and `network`."""
    task, keys = make_task(config), jax.random.split(key, 4)
    encoder, torso = layers(config)
    params = {}
    params["encoder"], shape = encoder.init(jax.random.fold_in(key, 4), task.feature_shape)
    params["torso"], size = torso.init(keys[0], shape)
    params["actor"] = encoder.init_actor(keys[1], size, task.action_size)
    params["critic"] = common.init_dense(keys[2], size, 1, scale=1.0)
    if not config.shared_torso:
        params["critic_torso"], _ = torso.init(keys[3], shape)
    return params


def network(config: Config, params: Params, features: Any) -> tuple[jax.Array, jax.Array]:
    """Logits or means [..., actions], and the value [...]."""
    encoder, torso = layers(config)
    summary, places = encoder.apply(params["encoder"], features)
    hidden = torso.apply(params["torso"], summary, config.compute_dtype)
    outputs = encoder.outputs(params["actor"], hidden, places)
    if not config.shared_torso:
        if encoder.structure:  # a long return's gradient would drown the policy's
            pull = config.critic_pull
            summary = pull * summary + (1 - pull) * common.constant(summary)
        hidden = torso.apply(params["critic_torso"], summary, config.compute_dtype)
    return outputs, common.dense(params["critic"], hidden)[..., 0]


def actor_critic(
    config: Config, state: State, obs: jax.Array
) -> tuple[distrax.Distribution, jax.Array]:
    """The policy and the value. The compiler drops whichever the caller leaves unused."""
    task = make_task(config)
    features = task.features(obs)
    if config.norm_obs:
        features = state.obs_scale.standardise(features, config.detail, config.fade_in)
    outputs, value = network(config, state.params, features)
    if task.privileged:
        outputs, _ = network(config, state.params, task.for_actor(features))
    span = task.actions.span(config.half_ranges)
    return common.action_distribution(outputs, state.params, task.mask(obs), span), value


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
        first_length=jnp.int32(0),
        obs_scale=common.FeatureScale.start(task.feature_shape if config.norm_obs else ()),
        reward_scale=common.RewardScale.start(config.num_envs),
        reward_tails=common.Tails.start(),
        setback=common.Setback.start(),
        adv_deviation=jnp.zeros(()),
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
    episodes, steps = common.scan(step, state.episodes, draws)
    return state._replace(episodes=episodes), jax.tree.map(lambda x: x.swapaxes(0, 1), steps)


def stagger(config: Config, state: State, steps: common.Step, key: jax.Array) -> State:
    """Once the first episodes are over, restart each environment once, at a point of its own.

    Environments that stay in step fill each batch with one phase of a long episode. The points
    follow the golden ratio, so that they share no period with the task.
    """
    is_first = steps.age == state.updates * config.num_steps + jnp.arange(config.num_steps)
    length = jnp.maximum(state.first_length, (is_first * (steps.age + 1)).max())
    phases = config.stagger * (jnp.arange(config.num_envs) * 0.618 % 1)
    is_due = length * (1 + phases) // config.num_steps == state.updates
    restarts = is_due & (phases > 0) & (length > config.num_steps)
    keys = jax.random.split(key, config.num_envs)
    episodes = jax.vmap(make_task(config).reset_if)(restarts, keys, state.episodes)
    return state._replace(episodes=episodes, first_length=length)


def horizon(config: Config, state: State, steps: common.Step) -> tuple[State, Config]:
    """This update's settings. If the return has clearly fallen, the short horizon is given up.

    It misleads where a small reward now stands against a larger one much later. Then credit
    reaches as far as it can, and the pull toward uniform play lasts longer, to undo what it taught.
    """
    is_watched = state.updates > config.num_updates / 10  # until then, novelty may lower it too
    is_watched &= config.first_gamma < config.gamma
    earlier = state.updates * config.num_steps
    setback = state.setback.including(steps, earlier, config.setback * is_watched)
    usual: Any = rising_discount(config, state.updates), config.gae_lambda, config.ent_decay
    far: Any = config.gamma, 1.0, jnp.minimum(config.ent_decay, 1.5)
    gamma, lam, decay = common.where(setback.happened, far, usual)
    config = replace(config, gamma=gamma, gae_lambda=lam, ent_decay=decay)
    return state._replace(setback=setback), config


def scale_rewards(config: Config, state: State, steps: common.Step) -> tuple[State, jax.Array]:
    """Rewards [envs, T] with no offset or unit of their own, and with the same best policy."""
    first_gamma, endless = jnp.minimum(config.first_gamma, config.gamma), config.bootstrap_limit
    scale, offset = state.reward_scale.including(
        steps, config.gamma, endless, first_gamma, config.centring, config.centre_rate
    )
    if not config.norm_reward:
        return state._replace(reward_scale=scale), steps.reward
    deviation = scale.converted(state.adv_deviation, state.reward_scale)
    state = state._replace(reward_scale=scale, adv_deviation=deviation)
    return state, scale.scale(steps.reward - offset)


def novelty_bonus(config: Config, state: State, steps: common.Step) -> jax.Array:
    """Pay for observations far from the usual, less and less, over the run's first tenth.

    The scores are not clipped, so a one-hot state earns about the logarithm of its rarity.
    """
    task = make_task(config)
    scores = jax.tree.leaves(task.for_actor(state.obs_scale.scores(task.features(steps.final_obs))))
    squares = [(x**2).reshape(*steps.reward.shape, -1) for x in scores]
    unusual = jnp.log1p(sum(x.sum(-1) for x in squares) / sum(x.shape[-1] for x in squares))
    weight = config.novelty * jax.nn.relu(1 - 10 * state.updates / config.num_updates)
    bonus = weight * jnp.where(steps.done, 0, unusual)  # a guard may have ended it on a NaN
    span = state.reward_scale.centre.span(steps, config.gamma, config.bootstrap_limit)
    return bonus - span * bonus.sum() / span.sum()  # centred as the rewards are


def time_limit_value(config: Config, state: State, steps: common.Step) -> jax.Array:
    """V(final_obs) where an episode is truncated, else 0, as [T]."""
    cut_short = steps.truncated & ~steps.terminated
    _, candidates = jax.lax.top_k(cut_short, make_task(config).most_truncations(len(cut_short)))
    _, value = actor_critic(config, state, common.select(steps.final_obs, candidates))
    return jnp.zeros_like(steps.reward).at[candidates].set(value) * cut_short


def improve_policy(
    config: Config, state: State, batch: Batch, key: jax.Array
) -> tuple[State, common.Metrics]:
    """PPO's epochs on a batch [envs, T]."""
    batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
    remaining: Any = 1 - state.updates / config.num_updates
    optimizer = make_optimizer(config, config.lr * remaining if config.anneal_lr else config.lr)
    config = replace(config, ent_coef=config.ent_coef * remaining**config.ent_decay)
    weight = 1 / jnp.clip(config.adv_memory, 1, state.updates + 1)
    variance = (1 - weight) * state.adv_deviation**2 + weight * batch.advantage.var()
    state = state._replace(adv_deviation=variance * inverse_root(variance))

    def loss(params: Params, minibatch: Batch) -> tuple[jax.Array, common.Metrics]:
        policy, value = actor_critic(config, state._replace(params=params), minibatch.obs)
        if config.norm_adv:
            advantage = standardise_advantages(config, minibatch.advantage, state.adv_deviation)
            minibatch = minibatch._replace(advantage=advantage)
        return ppo_loss(config, policy, value, minibatch)

    order = common.minibatches(key, len(batch.action), config.update_epochs, config.num_minibatches)
    params, opt_state, metrics = common.descend(
        loss, optimizer, state.params, state.opt_state, batch, order
    )
    unexplained = (batch.value_target - batch.value).var() / (batch.value_target.var() + 1e-8)
    metrics["explained_variance"] = 1 - unexplained
    metrics["setback"] = state.setback.happened
    metrics["reward_kurtosis"] = state.reward_tails.kurtosis
    return state._replace(params=params, opt_state=opt_state), metrics


def update(config: Config, state: State) -> tuple[State, common.Metrics]:
    key, rollout_key, shuffle_key = jax.random.split(state.key, 3)
    state, steps = rollout(config, state, rollout_key)

    state, config = horizon(config, state, steps)
    state = state._replace(reward_tails=state.reward_tails.including(steps.reward))
    state, reward = scale_rewards(config, state, steps)
    if config.norm_obs:
        reward += novelty_bonus(config, state, steps)
    if config.bootstrap_limit:
        reward += config.gamma * jax.vmap(lambda own: time_limit_value(config, state, own))(steps)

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
    state = stagger(config, state, steps, jax.random.fold_in(rollout_key, 2))
    state = state._replace(updates=state.updates + 1, key=key)
    return state, common.episode_metrics(steps) | metrics


act, train = common.actor(policy_step), common.trainer(init, update)

if __name__ == "__main__":
    sweep.main(Config, init, update, act)
