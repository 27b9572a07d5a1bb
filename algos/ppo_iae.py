"""Proximal policy optimisation with independence-aware advantage estimation (IAE).

It learns the dependency factor C = P(aₜ | sₜ, a later state) / π(aₜ | sₜ) − 1, and splits each
later reward in two: a Monte Carlo part, and an importance-sampled part in which whatever does not
depend on the action cancels. The split is learned on a bound of the estimate's variance. Actions
must be discrete. The method is the part from `Slice` to `rising_keep_near`; the rest is ppo_gae.py.

Paper: Zhang et al., Independence-aware Advantage Estimation, IJCAI 2021. The numbers of sections
and equations are those of its submission, openreview.net/forum?id=B1eP504YDr. docs/iae.md lists the
departures; `--no-centre --keep-near 0 --keep-ends 0 --model-steps 20` undoes those with a flag.

    python algos/ppo_iae.py --seeds 64
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import chex
import distrax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import common
import envs
import sweep
from common import Params, inverse_root, setting

# The paper's experiment, whose PPO has none of the departures of ppo_gae.py.
PAPER: dict[str, Any] = {
    "total_steps": 2_048_000, "lr": 2.5e-4, "anneal_lr": True, "gamma": 0.999, "gae_lambda": 0.95,
    "num_steps": 128, "update_epochs": 5, "clip_coef": 0.1, "clip_vloss": True, "ent_coef": 0.01,
    "norm_obs": False, "norm_reward": False, "shared_torso": True, "first_gamma": 1.0,
    "adv_memory": 0.0, "barrier": 0.0, "ent_decay": 0.0, "stagger": 0.0, "max_grad_norm": 0.5,
    "num_envs": 8, "num_minibatches": 4, "clock": False,
    "keep_near": 0.5, "model_lr": 2.5e-4, "model_steps": 20, "model_minibatches": 4,
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Config(common.GrowingConfig):
    """Past 520,000 steps, the batch, `lr`, `clock` and `hidden_layers` follow the length."""

    env: str = setting("PixelGrid-mini", "ours, a gymnax id, suite/id or path.py:Class")
    total_steps: int = setting(500_000, "environment steps for each seed")
    lr: float = setting(3.2e-3, "Adam's step size", at_least=0)
    anneal_lr: bool = setting(True, "lower the step size to zero over the run")
    gamma: float = setting(0.9999, "discount, once it has risen", at_least=0, at_most=1)
    gae_lambda: float = setting(0.92, "λ of the critic's target", at_least=0, at_most=1)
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
    hindsight: float = setting(1.0, "0 is the placebo, in which C is unused", at_least=0)
    centre: bool = setting(True, "take a baseline off the importance-sampled rewards")
    keep_near: float = setting(
        0.98, "ρ: a share ρ^k of the reward k steps later stays Monte Carlo", at_least=0, at_most=1
    )
    first_keep_near: float = setting(0.6, "ρ rises from this", at_least=0, at_most=1)
    keep_ends: float = setting(
        1.0, "share of the reward at an early end that stays Monte Carlo", at_least=0, at_most=1
    )
    mc_decay: float = setting(
        0.85, "weight of the true action in P's target, to the power k", at_least=0, at_most=1
    )
    variance_coef: float = setting(0.1, "weight of IAE's other losses beside P's", at_least=0)
    model_lr: float = setting(3e-3, "Adam's step size for IAE's models", at_least=0)
    model_steps: int = setting(12, "their gradient steps in each update", at_least=1)
    model_minibatches: int = setting(4, "each takes one in so many environments", at_least=1)
    pair_width: int = setting(16, "features of a state in a pair", at_least=1)

    # The banner lists what a row has set.
    tuned = {
        "PixelGrid-mini": {"total_steps": 50_000},
        "PixelGrid": PAPER,
        "*-MinAtar": {"total_steps": 2_000_000},
    }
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
    models: Params
    models_opt_state: optax.OptState
    episodes: common.Episode  # [envs]
    first_length: jax.Array  # of the longest of their first episodes
    longest: jax.Array  # of all episodes in earlier slices
    obs_scale: common.FeatureScale
    reward_scale: common.RewardScale
    reward_tails: common.Tails
    setback: common.Setback
    adv_deviation: jax.Array
    updates: jax.Array
    key: jax.Array


def make_task(config: Config) -> common.Task:
    env, params = envs.make(config.env, **config.env_params)
    reading = {"structured": True, "distances": config.distances}
    reading["clock"] = config.clock and not config.bootstrap_limit  # then no limit is near
    task = common.Task(env, params, config.network, privileged=config.privileged, **reading)
    if not task.discrete:
        cause = f"IAE needs discrete actions, and {config.env}'s are continuous; use ppo_twins.py"
        raise common.SettingError("env", cause)
    return task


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
    return common.action_distribution(outputs, state.params, task.mask(obs)), value


def make_optimizer(config: Config, lr: Any) -> optax.GradientTransformation:
    """It sees the parameters as one vector, which compiles sooner and takes fewer launches."""
    clip = optax.clip_by_global_norm(config.max_grad_norm)
    adam = optax.adam(lr, eps=config.adam_eps, eps_root=1e-24)  # √0 has no derivative
    return optax.flatten(optax.chain(clip, adam))


# Independence-aware advantage estimation, in the paper's order. A pair is a step t and the step
# k later, in one slice. Arrays over pairs are [T, T], with t down the rows and k along the columns.
# An action axis comes first, where it vectorises best.


class Slice(NamedTuple):
    """T steps of one environment."""

    obs: jax.Array
    action: jax.Array
    reward: jax.Array  # the last is Q, and stands for all that follows (section 6.2)
    log_policy: jax.Array  # [A, T], of the policy that acted


class Pairs(NamedTuple):
    valid: jax.Array  # within the slice, and the time limit
    ended: jax.Array  # t's episode terminated before t + k
    ends_early: jax.Array  # it terminates at t + k
    reward: jax.Array  # Rₜ₊ₖ, or 0 if ended
    weight: jax.Array  # γᵏ, or 0 if not valid


def by_lag(x: jax.Array) -> jax.Array:
    """x[..., t, t + k] at [..., t, k]. Past the slice's end it holds other entries of x."""
    *batch, size, _ = x.shape
    padded = jnp.pad(x.reshape(*batch, -1), [(0, 0)] * len(batch) + [(0, size)])
    return padded.reshape(*batch, size, size + 1)[..., :size]


def powers(base: Any, size: int) -> jax.Array:
    return base ** jnp.arange(size)


def make_pairs(reward: jax.Array, done: jax.Array, steps_left: jax.Array, gamma: Any) -> Pairs:
    """From arrays [T]. `steps_left` is in the longest episode so far, and counts the step itself.

    Termination depends on the action, so the pairs after it stay, with no reward. The time limit
    does not, so the pairs after it go, even if the episode terminated first.
    """
    chex.assert_equal_shape([reward, done, steps_left])
    size = len(done)
    lag = step = jnp.arange(size)
    valid = lag < jnp.minimum(steps_left, size - step)[:, None]
    to_end = (jax.lax.cummin(jnp.where(done, step, 2 * size), reverse=True) - step)[:, None]
    ended = lag > to_end
    ends_early = (lag == to_end) & (lag < steps_left[:, None] - 1)
    later = by_lag(jnp.tile(reward, (size, 1)))
    weight = valid * powers(gamma, size)
    return Pairs(valid, ended, ends_early, jnp.where(valid & ~ended, later, 0), weight)


def dependency_factor(posterior: jax.Array, policy: jax.Array) -> jax.Array:
    """C = P(a | sₜ, sₜ₊ₖ) / π(a | sₜ) − 1 (equations 2 and 13), from [A, T, T] and [A, T]."""
    return (posterior - policy[..., None]) / jnp.maximum(policy, 1e-3)[..., None]


def monte_carlo_part(pairs: Pairs, sent: jax.Array) -> jax.Array:
    """Ĵ = Σₖ γᵏ·(R − r) of equation 4 as [T], where r is `sent`."""
    return (pairs.weight * (pairs.reward - sent)).sum(-1)


def sampled_part(
    pairs: Pairs, sent: jax.Array, baseline: jax.Array, factor: jax.Array
) -> jax.Array:
    """Î = Σₖ γᵏ·(r − b)·C of equation 4 as [A, T]; the paper has no baseline b.

    For any r, and any b that ignores sₜ₊ₖ, the advantage is
    E[Ĵ | sₜ, aₜ] − E[Ĵ | sₜ] + E[Î(aₜ) | sₜ] (theorem 1). The true C has a mean of zero. A learned
    one does not, and without b its error is multiplied by the whole return.
    """
    chex.assert_equal_shape([pairs.reward, sent, baseline, factor[0]])
    return (pairs.weight * (sent - baseline) * factor).sum(-1)


class Predictions(NamedTuple):
    log_posterior: jax.Array  # [A, T, T]: P_φ
    sent: jax.Array  # [T, T]: r_ψ
    baseline: jax.Array  # [T, T]: b
    monte_carlo: jax.Array  # [T]: V_w₁
    sampled: jax.Array  # [A, T]: I_w₂


def variance_bound(
    pairs: Pairs, out: Predictions, factor: jax.Array, policy: jax.Array
) -> tuple[jax.Array, common.Metrics]:
    """For ψ this is the loss of equation 10, and for w₁ and w₂ those of equations 8 and 9."""
    monte_carlo_error = ((monte_carlo_part(pairs, out.sent) - out.monte_carlo) ** 2).mean()
    sampled = sampled_part(pairs, out.sent, common.constant(out.baseline), factor)
    sampled_error = (policy * (sampled - out.sampled) ** 2).sum(0).mean()
    errors = {"monte_carlo_error": monte_carlo_error, "sampled_error": sampled_error}
    return 2 * monte_carlo_error + sampled_error, errors


def iae(pairs: Pairs, out: Predictions, action: jax.Array, hindsight: Any = 1.0) -> jax.Array:
    """Âₜ = Ĵ − V_w₁(sₜ) + I_w₂(sₜ, aₜ) (equation 12), as [T]."""
    sampled = jnp.take_along_axis(out.sampled, action[None], axis=0)[0]
    return monte_carlo_part(pairs, out.sent) - out.monte_carlo + hindsight * sampled


def dependency_loss(
    log_posterior: jax.Array, action: jax.Array, valid: jax.Array, mc_decay: Any
) -> jax.Array:
    """Cross-entropy of [A, T, T] with a mix of aₜ and the prediction at k − 1 (appendix B)."""
    actions, size, _ = log_posterior.shape
    taken = jax.nn.one_hot(action, actions, axis=0)[..., None]
    earlier = jnp.pad(jnp.exp(log_posterior)[..., :-1], ((0, 0), (0, 0), (1, 0)))
    mc_weight = powers(mc_decay, size).at[:2].set(1)  # at k = 0 the posterior is aₜ itself
    target = (valid & (jnp.arange(size) > 0)) * (mc_weight * taken + (1 - mc_weight) * earlier)
    return -(common.constant(target) * log_posterior).sum() / size


def lag_basis(size: int) -> np.ndarray:
    """[knots, T]: each lag as a mix of the two nearest among 1, 2, 4 and so on."""
    octave = np.log2(np.maximum(np.arange(size), 1))
    knots = np.arange((size - 1).bit_length() + 1)
    return np.maximum(1 - abs(octave - knots[:, None]), 0)


def init_models(config: Config, key: jax.Array) -> Params:
    """The split starts at zero, so the first estimate is Monte Carlo (appendix C.2)."""
    task, keys = make_task(config), iter(jax.random.split(key, 12))
    encoder, torso = layers(config)
    width, knots = config.pair_width, len(lag_basis(config.num_steps))
    models = {}
    models["encoder"], shape = encoder.init(next(keys), task.feature_shape)
    models["torso"], size = torso.init(next(keys), shape)
    models["cause"] = encoder.init_actor(next(keys), size, task.action_size * width)
    models["sampled"] = encoder.init_actor(next(keys), size, task.action_size)
    models["later"] = common.init_dense(next(keys), size, 2 * width, scale=1.0)
    models["split"] = common.init_dense(next(keys), size, width, scale=0)
    models["by_lag"] = common.init_dense(next(keys), size, 3 * knots, scale=0)
    models["values"] = common.init_dense(next(keys), size, 2, scale=0)
    models["ended"] = jnp.ones(width)  # stands for the later state once an episode is over
    models["reward"] = jnp.zeros((2, width))
    return models


def predict(config: Config, state: State, data: Slice, pairs: Pairs) -> Predictions:
    """Each frame is encoded once, and the product of two codes serves a pair (section 6.2)."""
    models, size, width = state.models, len(data.action), config.pair_width
    features = make_task(config).features(data.obs)
    if config.norm_obs:
        features = state.obs_scale.standardise(features, config.detail, config.fade_in)
    encoder, torso = layers(config)
    summary, places = encoder.apply(models["encoder"], features)
    hidden = torso.apply(models["torso"], summary, config.compute_dtype)
    effect, payoff = jnp.split(1 + common.dense(models["later"], hidden), 2, 1)
    knots = jnp.split(common.dense(models["by_lag"], hidden), 3, 1)
    gain, offset, baseline = (x @ lag_basis(size) for x in knots)
    monte_carlo, usual_q = common.dense(models["values"], hidden).T

    cause = encoder.outputs(models["cause"], hidden, places) / width**0.5
    cause = cause.reshape(size, -1, width).swapaxes(0, 1)
    evidence = by_lag(cause @ effect.T)
    evidence = jnp.where(pairs.ended, (cause @ models["ended"])[..., None], evidence)
    log_posterior = jax.nn.log_softmax(data.log_policy[..., None] + (1 + gain) * evidence, axis=0)

    is_q = np.arange(size) == size - 1
    payoff += jnp.column_stack([jnp.tanh(data.reward) * ~is_q, is_q]) @ models["reward"]
    split = common.dense(models["split"], hidden) / width**0.5
    share = jnp.tanh(by_lag(split @ payoff.T) + offset)
    # Near rewards say the most about aₜ, and an unlearned C would throw that away.
    share *= 1 - powers(config.keep_near, size)
    # Actions cause an early end, though each does so too faintly for C to learn.
    share *= 1 - config.keep_ends * pairs.ends_early
    baseline = jnp.where(np.eye(size, dtype=bool)[::-1], usual_q[:, None], baseline)
    baseline *= config.centre * (np.arange(size) > 0)

    sampled = encoder.outputs(models["sampled"], hidden, places).T
    sampled -= (jnp.exp(data.log_policy) * sampled).sum(0)
    return Predictions(log_posterior, share * pairs.reward, baseline, monte_carlo, sampled)


def models_loss(
    config: Config, state: State, data: Slice, pairs: Pairs
) -> tuple[jax.Array, common.Metrics]:
    """The losses of all the models on one slice, in one sum."""
    policy, out = jnp.exp(data.log_policy), predict(config, state, data, pairs)
    uses_c = config.hindsight > 0  # or C would still reach the policy, through r and the encoder
    dependency = dependency_loss(out.log_posterior, data.action, pairs.valid, config.mc_decay)
    factor = uses_c * common.constant(dependency_factor(jnp.exp(out.log_posterior), policy))
    bound, metrics = variance_bound(pairs, out, factor, policy)
    baseline_error = (pairs.valid * (common.constant(out.sent) - out.baseline) ** 2).sum(-1).mean()
    sent, total = ((pairs.weight * abs(x))[:, 1:].sum() for x in (out.sent, pairs.reward))
    metrics["sampled_share"] = sent / (total + 1e-8)
    metrics["dependency_loss"] = dependency * len(data.action) / (pairs.valid[:, 1:].sum() + 1e-8)
    return uses_c * dependency + config.variance_coef * (bound + baseline_error), metrics


def make_slices(
    config: Config, state: State, steps: common.Step, reward: jax.Array, value: Any, policy: Any
) -> tuple[Slice, Pairs]:
    """One for each environment, from reward [envs, T] and the critic's value [envs, T + 1]."""
    reward = reward.at[:, -1].add(config.gamma * ~steps.done[:, -1] * value[:, -1])
    steps_left = jnp.maximum(state.longest, steps.age.max() + 1) - steps.age
    pairs = jax.vmap(make_pairs, (0, 0, 0, None))(reward, steps.done, steps_left, config.gamma)
    return Slice(steps.obs, steps.action, reward, policy.logits.mT), pairs


def improve_models(
    config: Config, state: State, slices: tuple[Slice, Pairs], key: jax.Array
) -> tuple[State, common.Metrics]:
    """Lines 4 to 6 of algorithm 1. A minibatch is made of whole slices."""

    def loss(models: Params, minibatch: tuple) -> tuple[jax.Array, common.Metrics]:
        losses = jax.vmap(partial(models_loss, config, state._replace(models=models)))
        return jax.tree.map(jnp.mean, losses(*minibatch))

    shuffled = common.minibatches(key, config.num_envs, epochs=1, count=1)
    each = max(config.num_envs // config.model_minibatches, 1)
    order = jnp.resize(shuffled, (config.model_steps, each))
    optimizer = make_optimizer(config, config.model_lr)
    models, opt_state, metrics = common.descend(
        loss, optimizer, state.models, state.models_opt_state, slices, order
    )
    return state._replace(models=models, models_opt_state=opt_state), metrics


def estimate_advantages(config: Config, state: State, slices: tuple[Slice, Pairs]) -> jax.Array:
    """Line 7 of algorithm 1, as [envs, T]."""

    def of_one(data: Slice, pairs: Pairs) -> jax.Array:
        return iae(pairs, predict(config, state, data, pairs), data.action, config.hindsight)

    return jax.vmap(of_one)(*slices)


def rising_keep_near(config: Config, state: State) -> Any:
    """What C is too faint to carry is lost, as under a short discount, so this rises as γ does."""
    as_discount = replace(config, first_gamma=config.first_keep_near, gamma=config.keep_near)
    return jnp.where(state.setback.happened, 1, rising_discount(as_discount, state.updates))


# The rest is ppo_gae.py, but for the models in `init` and the advantages in `update`.


def init(config: Config, key: jax.Array) -> State:
    task = make_task(config)
    models = init_models(config, jax.random.fold_in(key, 3))
    network_key, reset_key, key = jax.random.split(key, 3)
    params = init_network(config, network_key)
    return State(
        params=params,
        opt_state=make_optimizer(config, config.lr).init(params),
        models=models,
        models_opt_state=make_optimizer(config, config.model_lr).init(models),
        episodes=jax.vmap(task.reset)(jax.random.split(reset_key, config.num_envs)),
        first_length=jnp.int32(0),
        longest=jnp.int32(0),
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
    config = replace(config, keep_near=rising_keep_near(config, state))
    state = state._replace(reward_tails=state.reward_tails.including(steps.reward))
    state, reward = scale_rewards(config, state, steps)
    if config.norm_obs:
        reward += novelty_bonus(config, state, steps)
    if config.bootstrap_limit:
        reward += config.gamma * jax.vmap(lambda own: time_limit_value(config, state, own))(steps)

    policy, value = actor_critic(config, state, steps.obs)
    value = jnp.column_stack([value, actor_critic(config, state, state.episodes.obs)[1]])
    estimate = jax.vmap(gae, (0, 0, 0, None, None))
    value_target = estimate(reward, steps.done, value, config.gamma, config.gae_lambda)
    value_target += value[:, :-1]

    slices = make_slices(config, state, steps, reward, value, policy)
    state, model_metrics = improve_models(config, state, slices, jax.random.fold_in(shuffle_key, 1))
    advantage = estimate_advantages(config, state, slices)
    state = state._replace(longest=jnp.maximum(state.longest, steps.age.max() + 1))

    log_prob = policy.log_prob(steps.action)
    batch = Batch(steps.obs, steps.action, log_prob, value[:, :-1], advantage, value_target)
    if config.norm_obs:  # before the epochs, so that they train the policy that will act
        features = make_task(config).features(steps.obs)
        state = state._replace(obs_scale=state.obs_scale.including(features))
    state, metrics = improve_policy(config, state, batch, shuffle_key)
    state = stagger(config, state, steps, jax.random.fold_in(rollout_key, 2))
    state = state._replace(updates=state.updates + 1, key=key)
    return state, common.episode_metrics(steps) | metrics | model_metrics


act, train = common.actor(policy_step), common.trainer(init, update)

if __name__ == "__main__":
    sweep.main(Config, init, update, act)
