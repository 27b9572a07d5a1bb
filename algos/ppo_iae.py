"""Proximal policy optimisation with independence-aware advantage estimation (IAE).

A later TD error that does not depend on an action is only noise in that action's advantage. IAE
learns the dependency factor C = P(aₜ | sₜ, a later step) / π(aₜ | sₜ) − 1. It starts from GAE(λ),
and takes back what λ has cut wherever C finds a dependence, by Monte Carlo and by an
importance-sampling term in which the noise cancels. With C = 0, or `--hindsight 0`, it is GAE(λ).

Paper: Independence-aware Advantage Estimation. It splits rewards, not TD errors, and learns the
split: that is `--estimator paper`, last in this file. docs/iae.md has both. The rest is ppo_gae.py.

    python algos/ppo_iae.py --seeds 64
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import chex
import distrax
import jax
import jax.numpy as jnp
import optax

import common
import envs
import sweep
from common import Params, setting

GRID = {"gamma": 0.85, "gae_lambda": 0.8, "lr": 5e-4, "anneal_lr": False}
GRID |= {"num_envs": 8, "update_epochs": 5, "clip_coef": 0.1}
SMALL_GRID = GRID | {"lr": 3e-3, "activation": "relu"}
MINI_GRID = SMALL_GRID | {"total_steps": 50_000, "num_steps": 48, "gamma": 0.8}
CREDIT = {"total_steps": 30_000, "lr": 3e-3, "anneal_lr": False, "num_envs": 8, "num_steps": 48}
MINATAR = {"total_steps": 10_000_000, "activation": "relu", "shared_torso": True}
MINATAR |= {"lr": 5e-3, "gae_lambda": 0.8, "norm_reward": True}
MINATAR |= {"num_envs": 64, "num_minibatches": 8}
SUITE = {"total_steps": 1_000_000, "lr": 2e-3, "norm_reward": True, "activation": "relu"}
SUITE |= {"num_envs": 32, "num_steps": 64}
CART_POLE = {"norm_obs": True, "norm_reward": True, "num_envs": 8, "num_steps": 64}

PAPER_ONLY = ("centre", "keep_near", "mc_decay")
PAPER_PPO = {"gamma": 0.999, "gae_lambda": 0.95, "shared_torso": True}
PAPER_TUNED = {
    "PixelGrid": PAPER_PPO | {"lr": 2.5e-4, "anneal_lr": True, "model_lr": 2.5e-4},
    "PixelGrid-lowres": PAPER_PPO | {"lr": 1e-3, "model_lr": 6e-3},
    "PixelGrid-mini": PAPER_PPO | {"lr": 1e-3, "model_lr": 6e-3, "keep_near": 0.7},
    # Far rewards depend on the action here, too faintly for C to learn, so most are kept.
    "CartPole-v1": CART_POLE | {"total_steps": 300_000, "keep_near": 0.98, "mc_decay": 0.5},
}


@dataclass(frozen=True, kw_only=True)
class Config(common.BaseConfig):
    env: str = setting("PixelGrid-mini", "ours, a gymnax id, suite/id or path.py:Class")
    total_steps: int = setting(500_000, "environment steps for each seed")
    lr: float = setting(2.5e-4, "Adam's step size", at_least=0)
    anneal_lr: bool = setting(True, "lower the step size linearly to zero")
    gamma: float = setting(0.99, "discount", at_least=0, at_most=1)
    gae_lambda: float = setting(0.95, "λ of GAE; 1 is Monte Carlo", at_least=0, at_most=1)
    critic_lambda: float = setting(-1.0, "λ of the critic's target; -1 is gae_lambda", at_most=1)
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
    norm_reward: bool = setting(False, "scale rewards by the spread of their discounted sum")
    network: Literal["auto", "mlp", "cnn", "nature"] = setting("auto", "auto: nature or an MLP")
    hidden_size: int = setting(64, "width of an MLP", at_least=1)
    hidden_layers: int = setting(2, "depth of an MLP", at_least=0)
    activation: Literal["tanh", "relu"] = setting("tanh", "an MLP's nonlinearity")
    shared_torso: bool = setting(False, "one encoder for actor and critic")
    compute_dtype: Literal["float32", "bfloat16"] = setting("float32", "precision in encoders")
    estimator: Literal["td", "paper"] = setting("td", "ours, on TD errors, or the paper's")
    hindsight: float = setting(1.0, "weight of C; 0 is the placebo", at_least=0)
    gate: float = setting(1.0, "the dependence χ² that takes back half of a TD error", above=0)
    condition_on: Literal["transition", "td_error"] = setting("transition", "what P sees of a step")
    centre: bool = setting(True, "paper: centre the importance-sampled rewards")
    keep_near: float = setting(0.85, "paper: this^k stays Monte Carlo", at_least=0, at_most=1)
    mc_decay: float = setting(0.85, "paper: this^k of P's target is aₜ", at_least=0, at_most=1)
    variance_coef: float = setting(0.1, "weight of IAE's other losses beside P's", at_least=0)
    model_lr: float = setting(1e-2, "Adam's step size for IAE's models", at_least=0)
    model_epochs: int = setting(2, "their passes over each slice", at_least=1)
    model_minibatches: int = setting(4, "their gradient steps in each pass", at_least=1)
    pair_width: int = setting(16, "features of a state in a pair", at_least=1)

    tuned = {
        "PixelGrid": GRID | {"total_steps": 2_048_000, "shared_torso": True, "model_lr": 2e-3},
        "PixelGrid-lowres": SMALL_GRID | {"hidden_size": 128, "gamma": 0.9, "gae_lambda": 0.5},
        "PixelGrid-mini": MINI_GRID,
        "DelayedEffect": CREDIT | {"gamma": 1.0, "gae_lambda": 0.0},
        "KeyToDoor": CREDIT | {"total_steps": 60_000, "gamma": 1.0, "gae_lambda": 0.0},
        "*-MinAtar": MINATAR,
        **dict.fromkeys(("craftax/*", "navix/*"), SUITE),
        **dict.fromkeys(("jumanji/*", "pgx/*"), SUITE | {"lr": 5e-4}),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in PAPER_ONLY:
            value = getattr(self, name)
            if isinstance(value, int | float) and value != getattr(Config, name):
                object.__setattr__(self, "estimator", "paper")

    @classmethod
    def for_env(cls, name: str, /, **overrides: Any) -> Self:
        """A setting that only the paper's estimator reads selects it, with its own defaults."""
        for given in overrides.keys() & PAPER_ONLY:
            if overrides.setdefault("estimator", "paper") != "paper":
                raise common.SettingError(given, "is read only by --estimator paper")
        if overrides.get("estimator") == "paper":
            overrides = {"model_lr": 3e-3} | PAPER_TUNED.get(name, {}) | overrides
        return super().for_env(name, **overrides)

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
        if self.num_envs % self.model_minibatches:
            cause = f"{self.model_minibatches} does not divide the {self.num_envs} environments"
            raise common.SettingError("model_minibatches", cause)


def gae(reward: jax.Array, done: jax.Array, value: jax.Array, gamma: float, lam: Any) -> jax.Array:
    """Aₜ = δₜ + γλ·Aₜ₊₁ within an episode (GAE paper, equation 16).

    reward, done and the result are [T]. value is [T + 1]; its last entry follows the slice.
    """
    chex.assert_shape([reward, done], (len(value) - 1,))
    discount = gamma * ~done
    td_error = reward + discount * value[1:] - value[:-1]

    def step_back(later: jax.Array, now: tuple) -> tuple[jax.Array, jax.Array]:
        advantage = now[0] + now[1] * later
        return advantage, advantage

    steps = (td_error, lam * discount)
    return jax.lax.scan(step_back, jnp.zeros(()), steps, reverse=True, unroll=16)[1]


# A pair is a step t and a later step u = t + k of one slice. Arrays over pairs are [T, T], with
# t from 0 down the rows and u from 1 along the columns. The action axis comes first, where it
# vectorises best. The "reward" R of a step is its TD error, and column u = T is empty. For the
# paper's estimator it is the reward itself, and that column is the critic's bootstrap.


class Pairs(NamedTuple):
    valid: jax.Array  # k ≥ 1, and before the time limit
    ended: jax.Array  # t's episode terminated before u
    reward: jax.Array  # Rᵤ, or 0 if ended
    weight: jax.Array  # γᵏ, or 0 if not valid
    first_reward: jax.Array  # [T]: Rₜ, which is left to Monte Carlo


def by_lag(x: jax.Array) -> jax.Array:
    """Lay x[t, k - 1], or x[k - 1], out over pairs. Entries with k < 1 are arbitrary.

    Padding each row by one and reshaping shifts row t by t, with no gather and no scatter.
    """
    size = x.shape[-1]
    rows = jnp.pad(jnp.broadcast_to(x, (size, size)), ((0, 0), (0, 1)))
    return rows.ravel()[: size * size].reshape(size, size)


def powers(base: float, size: int) -> jax.Array:
    """baseᵏ for each pair."""
    return by_lag(base ** jnp.arange(1.0, size + 1))


def make_pairs(reward: jax.Array, done: jax.Array, steps_left: jax.Array, gamma: float) -> Pairs:
    """reward is [T + 1], the bootstrap last. done and steps_left (to the time limit) are [T].

    Termination depends on the action, so the pairs after it stay, with no reward. The time limit
    does not, so the pairs after it go, even if the episode terminated first.
    """
    size = len(done)
    chex.assert_shape([reward[1:], done, steps_left], (size,))
    lag = jnp.arange(1, size + 1) - jnp.arange(size)[:, None]
    valid = (lag >= 1) & (lag < steps_left[:, None])
    next_end = jax.lax.cummin(jnp.where(done, jnp.arange(size), size), reverse=True)
    ended = jnp.arange(size) >= next_end[:, None]
    weight = jnp.where(valid, powers(gamma, size), 0)
    return Pairs(valid, ended, jnp.where(ended, 0, reward[1:]), weight, reward[:-1])


def dependency_factor(posterior: jax.Array, policy: jax.Array) -> jax.Array:
    """C = P(a | sₜ, sᵤ) / π(a | sₜ) − 1 (equations 2 and 13), from [A, T, T] and [A, T]."""
    return (posterior - policy[..., None]) / jnp.maximum(policy, 1e-3)[..., None]


def monte_carlo_part(pairs: Pairs, share: jax.Array) -> jax.Array:
    """Ĵ = Σₖ γᵏ·(R − r) of equation 4 as [T], where r = share·R and share is [T, T]."""
    return pairs.first_reward + (pairs.weight * (1 - share) * pairs.reward).sum(-1)


def sampled_part(
    pairs: Pairs, share: jax.Array, baseline: jax.Array, factor: jax.Array
) -> jax.Array:
    """Î = Σₖ γᵏ·(r − baseline)·C of equation 4 as [A, T]; the paper has no baseline.

    For any share, and any baseline that ignores sᵤ, the advantage is
    E[Ĵ | sₜ, aₜ] − E[Ĵ | sₜ] + E[Î(aₜ) | sₜ] (theorem 1).
    """
    chex.assert_equal_shape([pairs.reward, share, baseline, factor[0]])
    return (pairs.weight * (share * pairs.reward - baseline) * factor).sum(-1)


def gated_share(factor: jax.Array, policy: jax.Array, lam: float, gate: float) -> jax.Array:
    """D = (1 − λᵏ)·τ / (τ + χ²) as [T, T], where χ² = Σₐ π(a)·C(a)² ignores the action taken."""
    dependence = (policy[..., None] * factor**2).sum(0)
    return (1 - powers(lam, len(dependence))) * gate / (gate + dependence)


class Slice(NamedTuple):
    """What IAE's models learn from, for one environment."""

    obs: jax.Array  # [T + 1]
    reward: jax.Array  # [T + 1]
    action: jax.Array
    done: jax.Array
    steps_left: jax.Array
    log_policy: jax.Array  # [A, T], of the policy that acted
    mean_error: jax.Array | None = None  # m: the batch's mean TD error


class Predictions(NamedTuple):
    log_posterior: jax.Array  # [A, T, T]: P_φ
    share: jax.Array  # [T, T]: D_ψ
    baseline: jax.Array  # [T, T]: b
    monte_carlo: jax.Array  # [T]: V_w₁
    sampled: jax.Array  # [A, T]: I_w₂
    trust: Any = 1.0  # β: how much of I the Monte Carlo sum that it replaces bears out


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
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    ratio = jnp.exp(log_ratio)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage).mean()

    value_error = (value - batch.value_target) ** 2
    if config.clip_vloss:
        clipped = batch.value + jnp.clip(value - batch.value, -clip, clip)
        value_error = jnp.maximum(value_error, (clipped - batch.value_target) ** 2)
    value_loss, entropy = value_error.mean() / 2, policy.entropy().mean()

    return -gain + config.vf_coef * value_loss - config.ent_coef * entropy, {
        "policy_loss": -gain,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clip_fraction": (jnp.abs(ratio - 1) > clip).mean(),
    }


class State(NamedTuple):
    params: Params
    opt_state: optax.OptState
    models: Params
    models_opt_state: optax.OptState
    episodes: common.Episode  # [envs]
    obs_moments: common.Moments
    return_scale: common.ReturnScale
    updates: jax.Array
    key: jax.Array


def make_task(config: Config) -> common.Task:
    task = common.Task(*envs.make(config.env, **config.env_params), config.network)
    if not task.discrete:
        cause = f"IAE needs discrete actions, and {config.env}'s are continuous; use ppo_gae.py"
        raise common.SettingError("env", cause)
    return task


def make_optimizer(config: Config, lr: Any) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(config.max_grad_norm), optax.adam(lr, eps=1e-5))


def torso(config: Config) -> common.Torso:
    """The network before its heads. A convolution is (kernel, stride, channels)."""
    return {
        "mlp": common.Torso((), (config.hidden_size,) * config.hidden_layers, config.activation),
        "cnn": common.Torso(((3, 1, 16),), (128,), "relu"),
        "nature": common.Torso(((8, 4, 32), (4, 2, 64), (3, 1, 64)), (512,), "relu"),
    }[make_task(config).network]


def encode(config: Config, state: State, encoder: Params, obs: jax.Array) -> jax.Array:
    features = make_task(config).features(obs)
    if config.norm_obs:
        features = state.obs_moments.standardise(features)
    return torso(config).apply(encoder, features, config.compute_dtype)


def actor_critic(
    config: Config, state: State, obs: jax.Array
) -> tuple[distrax.Distribution, jax.Array]:
    """The policy and the value. The compiler drops whichever the caller leaves unused."""
    params = state.params
    hidden = encode(config, state, params["torso"], obs)
    mask = make_task(config).mask(obs)
    policy = common.action_distribution(common.dense(params["actor"], hidden), params, mask)
    if not config.shared_torso:
        hidden = encode(config, state, params["critic_torso"], obs)
    return policy, common.dense(params["critic"], hidden)[..., 0]


def model_torso(config: Config) -> common.Torso:
    return common.Torso((), (config.hidden_size,) * config.hidden_layers, config.activation)


def model_inputs(config: Config, state: State, obs: Any) -> jax.Array:
    """The features, or for a CNN the critic's code of them, which spares training another."""
    if torso(config).convolutions:
        code = encode(config, state, state.params.get("critic_torso", state.params["torso"]), obs)
        # At its own length, which grows, the models' steps would be far too large.
        return code * jax.lax.rsqrt((code**2).sum(-1, keepdims=True) + 1e-8)
    features = make_task(config).features(obs)
    return state.obs_moments.standardise(features) if config.norm_obs else features


def pairs_of(config: Config, data: Slice) -> Pairs:
    """Later TD errors are measured from m, which an error in C would turn into a steady push."""
    pairs = make_pairs(data.reward, data.done, data.steps_left, config.gamma)
    if data.mean_error is None:
        return pairs
    is_step = jnp.arange(len(data.done)) < len(data.done) - 1
    return pairs._replace(reward=pairs.reward - data.mean_error * is_step)


def init_models(config: Config, key: jax.Array) -> Params:
    """Every output starts at zero, so that C = 0 and the first estimate is GAE."""
    if config.estimator == "paper":
        return init_paper_models(config, key)
    task, width, keys = make_task(config), config.pair_width, jax.random.split(key, 2)
    inputs = torso(config).widths[-1:] if torso(config).convolutions else task.feature_shape
    encoder, hidden = model_torso(config).init(keys[0], inputs)
    seen = 2 * hidden if config.condition_on == "transition" else 1
    return {
        "torso": encoder,
        "now": common.init_dense(key, hidden, task.action_size * width, scale=0),
        "later": common.init_dense(keys[1], seen, width, scale=1.0),
        "ended": jnp.zeros(width),  # the code of a step that never came
        "lag_scale": jnp.ones(config.num_steps),
        "sampled": common.init_dense(key, hidden, task.action_size, scale=0),
        "trust": jnp.zeros(()),
    }


def predict(config: Config, state: State, data: Slice, pairs: Pairs) -> Predictions:
    """Each state is encoded once, and a matrix product joins the codes into pairs."""
    if config.estimator == "paper":
        return paper_predict(config, state, data, pairs)
    models, size, width = state.models, len(data.action), config.pair_width
    hidden = model_torso(config).apply(models["torso"], data.obs)
    now = common.dense(models["now"], hidden[:-1]).reshape(size, -1, width).swapaxes(0, 1)
    now /= width**0.5
    if config.condition_on == "transition":
        after = jnp.pad(hidden[2:] * ~data.done[1:, None], ((0, 1), (0, 0)))
        seen = jnp.hstack([hidden[1:], after])
    else:
        seen = jnp.tanh(data.reward[1:, None] * jax.lax.rsqrt((data.reward**2).mean() + 1e-12))
    later = 1 + common.dense(models["later"], seen)
    ended = pairs.ended.astype(float)  # a `where` would not vectorise on CPU
    evidence = (1 - ended) * (now @ later.T) + ended * (now @ models["ended"])[..., None]
    logits = data.log_policy[..., None] + by_lag(models["lag_scale"]) * evidence
    log_posterior = jax.nn.log_softmax(logits, axis=0)

    policy = jnp.exp(data.log_policy)
    factor = config.hindsight * dependency_factor(jnp.exp(log_posterior), policy)
    share = gated_share(factor, policy, config.gae_lambda, config.gate)
    sampled = common.dense(models["sampled"], hidden[:-1]).T
    sampled -= (policy * sampled).sum(0)
    # GAE's own share of m goes back in, so that only hindsight's part is measured from it.
    gae_weight = (pairs.weight * powers(config.gae_lambda, size))[:, :-1].sum(-1)
    offset = -gae_weight * (0 if data.mean_error is None else data.mean_error)
    no_baseline = jnp.zeros_like(share)
    return Predictions(log_posterior, share, no_baseline, offset, sampled, models["trust"])


def models_loss(config: Config, state: State, data: Slice) -> tuple[jax.Array, common.Metrics]:
    """The losses of P, I and β on one slice, in one sum."""
    if config.estimator == "paper":
        return paper_loss(config, state, data)
    pairs, policy = pairs_of(config, data), jnp.exp(data.log_policy)
    out = predict(config, state, data, pairs)
    taken = jax.nn.one_hot(data.action, len(policy), axis=0)[..., None]
    dependency = -(pairs.valid * (taken * out.log_posterior).sum(0)).sum()

    factor = dependency_factor(jnp.exp(out.log_posterior), policy)
    sampled = jax.lax.stop_gradient(sampled_part(pairs, out.share, out.baseline, factor))
    sampled_error = (policy * (sampled - out.sampled) ** 2).sum(0).mean()
    # Î is biased where C is wrong. The sum that it stands for is noisy, but never biased.
    removed = (pairs.weight * out.share * pairs.reward).sum(-1)
    removed, claimed = jax.lax.stop_gradient((removed, (taken[..., 0] * out.sampled).sum(0)))
    errors = sampled_error + ((removed - out.trust * claimed) ** 2).mean()
    sizes = pairs.weight * jnp.abs(pairs.reward)
    return dependency / len(data.action) + config.variance_coef * errors, {
        "trust": out.trust,
        "dependency_loss": dependency / jnp.maximum(pairs.valid.sum(), 1),
        "sampled_error": sampled_error,
        "sampled_share": (sizes * out.share).sum() / (sizes.sum() + 1e-8),
    }


def improve_models(
    config: Config, state: State, slices: Slice, key: jax.Array
) -> tuple[State, common.Metrics]:
    """A few epochs on slices [envs]; a minibatch is made of whole slices."""

    def loss(models: Params, slices: Slice) -> tuple[jax.Array, common.Metrics]:
        losses = jax.vmap(lambda data: models_loss(config, state._replace(models=models), data))
        return jax.tree.map(jnp.mean, losses(slices))

    optimizer = make_optimizer(config, config.model_lr)
    order = common.minibatches(key, config.num_envs, config.model_epochs, config.model_minibatches)
    models, opt_state, metrics = common.descend(
        loss, optimizer, state.models, state.models_opt_state, slices, order
    )
    return state._replace(models=models, models_opt_state=opt_state), metrics


def iae(config: Config, state: State, data: Slice) -> jax.Array:
    """Âₜ = Ĵ − V_w₁(sₜ) + β·I_w₂(sₜ, aₜ) (equation 12, where β is 1), as [T]."""
    pairs = pairs_of(config, data)
    out = predict(config, state, data, pairs)
    sampled = jnp.take_along_axis(out.sampled, data.action[None], axis=0)[0]
    sampled *= config.hindsight * jnp.clip(out.trust, 0, 1)
    return monte_carlo_part(pairs, out.share) - out.monte_carlo + sampled


def make_slices(
    config: Config,
    state: State,
    steps: common.Step,
    reward: jax.Array,
    last_value: jax.Array,
    policy: distrax.Categorical,
) -> Slice:
    """[envs] slices, from reward [envs, T] and the critic's value after them [envs]."""

    def and_after(function: Any) -> Any:
        during, after = function(steps.obs), function(state.episodes.obs)
        return jax.tree.map(lambda a, b: jnp.concatenate([a, b[:, None]], axis=1), during, after)

    mean_error = None
    if config.estimator == "paper":
        obs = and_after(lambda obs: obs)
    else:
        obs = and_after(lambda obs: model_inputs(config, state, obs))
        value = jnp.column_stack([actor_critic(config, state, steps.obs)[1], last_value])
        reward += config.gamma * ~steps.done * value[:, 1:] - value[:, :-1]
        last_value, mean_error = jnp.zeros_like(last_value), jnp.full(len(reward), reward.mean())
    return Slice(
        obs=obs,
        reward=jnp.column_stack([reward, last_value]),
        action=steps.action,
        done=steps.done,
        steps_left=make_task(config).time_limit - steps.age,
        log_policy=policy.logits.swapaxes(1, 2),
        mean_error=mean_error,
    )


def init(config: Config, key: jax.Array) -> State:
    task = make_task(config)
    keys = jax.random.split(key, 6)
    encoder, size = torso(config).init(keys[0], task.feature_shape)
    params = common.init_spread(task) | {
        "torso": encoder,
        "actor": common.init_dense(keys[1], size, task.action_size, scale=0.01),
        "critic": common.init_dense(keys[2], size, 1, scale=1.0),
    }
    if not config.shared_torso:
        params["critic_torso"], _ = torso(config).init(keys[3], task.feature_shape)
    models = init_models(config, jax.random.fold_in(key, 1))
    return State(
        params=params,
        opt_state=make_optimizer(config, config.lr).init(params),
        models=models,
        models_opt_state=make_optimizer(config, config.model_lr).init(models),
        episodes=jax.vmap(task.reset)(jax.random.split(keys[4], config.num_envs)),
        obs_moments=common.Moments.start(task.feature_shape if config.norm_obs else ()),
        return_scale=common.ReturnScale.start(config.num_envs),
        updates=jnp.int32(0),
        key=keys[5],
    )


def act(config: Config, state: State, obs: jax.Array, key: jax.Array) -> jax.Array:
    return actor_critic(config, state, obs)[0].sample(seed=key)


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


def time_limit_value(config: Config, state: State, steps: common.Step) -> jax.Array:
    """V(final_obs) where a time limit cut an episode short, else 0, for one trajectory [T]."""
    cut_short = steps.truncated & ~steps.terminated
    _, candidates = jax.lax.top_k(cut_short, make_task(config).most_truncations(len(cut_short)))
    _, value = actor_critic(config, state, common.select(steps.final_obs, candidates))
    return jnp.zeros_like(steps.reward).at[candidates].set(value) * cut_short


def improve_policy(
    config: Config, state: State, batch: Batch, key: jax.Array
) -> tuple[State, common.Metrics]:
    """PPO's epochs on a batch [envs, T]."""
    batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
    remaining = 1 - state.updates / config.num_updates if config.anneal_lr else 1
    optimizer = make_optimizer(config, config.lr * remaining)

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

    reward = steps.reward
    if config.norm_reward:
        state = state._replace(return_scale=state.return_scale.including(steps, config.gamma))
        reward = state.return_scale.scale(reward)
    reward += config.gamma * jax.vmap(lambda steps: time_limit_value(config, state, steps))(steps)

    policy, value = actor_critic(config, state, steps.obs)
    value = jnp.column_stack([value, actor_critic(config, state, state.episodes.obs)[1]])
    estimate = jax.vmap(gae, (0, 0, 0, None, None))
    lam = jnp.where(config.critic_lambda < 0, config.gae_lambda, config.critic_lambda)
    value_target = estimate(reward, steps.done, value, config.gamma, lam) + value[:, :-1]

    slices = make_slices(config, state, steps, reward, value[:, -1], policy)
    state, model_metrics = improve_models(config, state, slices, jax.random.fold_in(shuffle_key, 1))
    advantage = jax.vmap(lambda data: iae(config, state, data))(slices)

    log_prob = policy.log_prob(steps.action)
    batch = Batch(steps.obs, steps.action, log_prob, value[:, :-1], advantage, value_target)
    state, metrics = improve_policy(config, state, batch, shuffle_key)
    if config.norm_obs:
        features = make_task(config).features(steps.obs)
        state = state._replace(obs_moments=state.obs_moments.including(features))
    state = state._replace(updates=state.updates + 1, key=key)
    return state, common.episode_metrics(steps) | metrics | model_metrics


def train(config: Config, key: jax.Array) -> tuple[State, common.Curves]:
    """A whole run for one seed. It composes with `jit` and `vmap`."""
    return common.run(update, config, init(config, key))


# The paper's estimator: it splits rewards, and learns D on a bound of the estimate's variance.


def dependency_loss(
    log_posterior: jax.Array, action: jax.Array, valid: jax.Array, mc_decay: float
) -> jax.Array:
    """Cross-entropy of [A, T, T] with a mix of aₜ and the prediction at k − 1 (appendix B)."""
    actions, size, _ = log_posterior.shape
    taken = jax.nn.one_hot(action, actions, axis=0)[..., None]
    earlier = jnp.pad(jnp.exp(log_posterior)[..., :-1], ((0, 0), (0, 0), (1, 0)))
    # At k = 1 the TD target is the posterior at k = 0, which is aₜ itself.
    mc_weight = jnp.where(jnp.eye(size, dtype=bool), 1, powers(mc_decay, size))
    target = valid * (mc_weight * taken + (1 - mc_weight) * earlier)
    return -(jax.lax.stop_gradient(target) * log_posterior).sum() / size


def init_paper_models(config: Config, key: jax.Array) -> Params:
    """Every output starts at zero, so that C = 0 and the first estimate is Monte Carlo."""
    task, width, size = make_task(config), config.pair_width, config.num_steps
    keys = jax.random.split(key, 3)
    encoder, hidden = torso(config).init(keys[0], task.feature_shape)

    def zeros(outputs: int) -> Params:
        return common.init_dense(key, hidden, outputs, scale=0)

    def pair_head(key: jax.Array, outputs: int) -> Params:
        return {
            "now": zeros(outputs * width),
            "later": common.init_dense(key, hidden, width, scale=1.0),
            "special": jnp.zeros(width),  # P_φ's "ended" state, or D_ψ's mark on the bootstrap
            "lag_scale": jnp.ones(size),
        }

    return {
        "torso": encoder,
        "dependency": pair_head(keys[1], task.action_size),
        "share": pair_head(keys[2], 1),
        "share_by_lag": jnp.zeros(size),
        "baseline": zeros(size + 1),
        "monte_carlo": zeros(1),
        "sampled": zeros(task.action_size),
    }


def paper_predict(config: Config, state: State, data: Slice, pairs: Pairs) -> Predictions:
    """Each frame is encoded once, and a matrix product joins the codes into pairs (section 6.2)."""
    models, size, width = state.models, len(data.action), config.pair_width
    hidden = encode(config, state, models["torso"], data.obs)
    is_bootstrap = jnp.arange(size) == size - 1

    def features(head: Params) -> tuple[jax.Array, jax.Array]:
        now = common.dense(head["now"], hidden[:-1]).reshape(size, -1, width) / width**0.5
        return now.swapaxes(0, 1), 1 + common.dense(head["later"], hidden[1:])

    head = models["dependency"]
    now, later = features(head)
    evidence = jnp.where(pairs.ended, (now @ (1 + head["special"]))[..., None], now @ later.T)
    logits = data.log_policy[..., None] + by_lag(head["lag_scale"]) * evidence

    head = models["share"]
    now, later = features(head)
    later += is_bootstrap[:, None] * head["special"]
    share = by_lag(head["lag_scale"]) * (now[0] @ later.T) + by_lag(models["share_by_lag"])
    # Near rewards say the most about aₜ, and an unlearned C would throw that away.
    share = jnp.tanh(share) * (1 - powers(config.keep_near, size))

    baseline = common.dense(models["baseline"], hidden[:-1])
    baseline = jnp.where(is_bootstrap, baseline[:, -1:], by_lag(baseline[:, :-1]))
    sampled = common.dense(models["sampled"], hidden[:-1]).T
    return Predictions(
        log_posterior=jax.nn.log_softmax(logits, axis=0),
        share=share,
        baseline=baseline * config.centre,
        monte_carlo=common.dense(models["monte_carlo"], hidden[:-1])[:, 0],
        sampled=sampled - (jnp.exp(data.log_policy) * sampled).sum(0),
    )


def paper_loss(config: Config, state: State, data: Slice) -> tuple[jax.Array, common.Metrics]:
    """The losses of all IAE's models on one slice, in one sum."""
    constant = jax.lax.stop_gradient
    pairs, policy = pairs_of(config, data), jnp.exp(data.log_policy)
    out = predict(config, state, data, pairs)
    dependency = dependency_loss(out.log_posterior, data.action, pairs.valid, config.mc_decay)

    uses_c = config.hindsight > 0  # or C would still reach the policy, through D and the encoder
    factor = uses_c * constant(dependency_factor(jnp.exp(out.log_posterior), policy))
    sampled = sampled_part(pairs, out.share, constant(out.baseline), factor)
    monte_carlo_error = ((monte_carlo_part(pairs, out.share) - out.monte_carlo) ** 2).mean()
    sampled_error = (policy * (sampled - out.sampled) ** 2).sum(0).mean()
    # For ψ this is the variance bound of equation 10; for w₁ and w₂, equations 8 and 9.
    variance_bound = 2 * monte_carlo_error + sampled_error

    sent = constant(out.share * pairs.reward)
    baseline_error = (pairs.valid * (sent - out.baseline) ** 2).sum(-1).mean()
    total = (pairs.weight * jnp.abs(pairs.reward)).sum()
    return uses_c * dependency + config.variance_coef * (variance_bound + baseline_error), {
        "dependency_loss": dependency * len(data.action) / jnp.maximum(pairs.valid.sum(), 1),
        "monte_carlo_error": monte_carlo_error,
        "sampled_error": sampled_error,
        "sampled_share": (pairs.weight * jnp.abs(sent)).sum() / (total + 1e-8),
    }


if __name__ == "__main__":
    sweep.main(Config, init, update, act)
