"""Proximal policy optimisation with independence-aware advantage estimation (IAE).

A TD error that does not depend on an action is only noise in that action's advantage. A hindsight
model guesses each action from each step that follows it, its own included. Where a step shows the
action, a gate opens and its TD error counts in full; an action that nothing shows is nearly left
out. `--hindsight 0` is GAE, and the rest of the file is ppo_gae.py.

Paper: Independence-aware Advantage Estimation, whose own estimator is in ppo_iae_paper.py. This
one gates where the paper reweights, so it is biased: docs/iae.md says how.

    python algos/ppo_iae.py --seeds 64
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
    hindsight: float = setting(1.0, "IAE's weight; 0 is GAE, the placebo", at_least=0, at_most=1)
    gate: float = setting(0.3, "τ: the dependence χ² at which a gate opens", above=0)
    condition_on: Literal["transition", "reward"] = setting("transition", "what hindsight sees")
    model_lr: float = setting(1e-2, "Adam's step size for the hindsight model", at_least=0)
    model_epochs: int = setting(1, "its passes over a sample of each batch", at_least=1)

    tuned = {
        "PixelGrid": {
            "total_steps": 2_048_000, "lr": 5e-4, "anneal_lr": False, "gamma": 0.85,
            "gae_lambda": 0.8, "num_steps": 128, "update_epochs": 5, "clip_coef": 0.1,
            "clip_vloss": True, "ent_coef": 0.01, "norm_obs": False, "norm_reward": False,
            "shared_torso": True,
        },
        "PixelGrid-lowres": {
            "lr": 3e-3, "anneal_lr": False, "gamma": 0.9, "gae_lambda": 0.5, "num_steps": 128,
            "update_epochs": 5, "clip_coef": 0.1, "clip_vloss": True, "ent_coef": 0.01,
            "norm_obs": False, "norm_reward": False, "hidden_size": 128, "activation": "relu",
        },
        "PixelGrid-mini": {"total_steps": 50_000},
        "*-MinAtar": {
            "total_steps": 10_000_000, "lr": 5e-3, "gamma": 0.99, "gae_lambda": 0.8, "num_envs": 64,
            "num_steps": 128, "num_minibatches": 8, "clip_vloss": True, "ent_coef": 0.01,
            "norm_obs": False, "activation": "relu", "shared_torso": True,
        },
        "Breakout-MinAtar": {"num_steps": 32, "clip_vloss": False},
        "SpaceInvaders-MinAtar": {
            "lr": 3e-3, "gamma": 0.998, "gae_lambda": 0.95, "clip_vloss": False,
            "shared_torso": False,
        },
        "craftax/*": {
            "total_steps": 1_000_000, "lr": 2e-3, "gamma": 0.99, "gae_lambda": 0.95, "num_envs": 32,
            "clip_vloss": True, "ent_coef": 0.01, "norm_obs": False, "activation": "relu",
        },
        "navix/*": {
            "total_steps": 1_000_000, "lr": 2e-3, "gamma": 0.99, "gae_lambda": 0.95, "num_envs": 32,
            "clip_vloss": True, "ent_coef": 0.01, "norm_obs": False, "activation": "relu",
        },
        "jumanji/*": {
            "total_steps": 1_000_000, "lr": 5e-4, "gamma": 0.99, "gae_lambda": 0.95, "num_envs": 32,
            "clip_vloss": True, "ent_coef": 0.01, "norm_obs": False, "activation": "relu",
        },
        "pgx/*": {
            "total_steps": 1_000_000, "lr": 5e-4, "gamma": 0.99, "gae_lambda": 0.95, "num_envs": 32,
            "clip_vloss": True, "ent_coef": 0.01, "norm_obs": False, "activation": "relu",
        },
        "brax/*": {
            "total_steps": 3_000_000, "lr": 1e-3, "gamma": 0.997, "num_envs": 32,
            "update_epochs": 8, "num_minibatches": 8, "ent_coef": 0.01,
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

    def step_back(later: jax.Array, now: tuple) -> tuple[jax.Array, jax.Array]:
        advantage = now[0] + now[1] * later
        return advantage, advantage

    steps = (td_error, lam * discount)
    return jax.lax.scan(step_back, jnp.zeros(()), steps, reverse=True, unroll=16)[1]


# A pair is a step t and a step u = t + k of one episode, with k ≥ 1. Arrays over a slice's pairs
# are [T, T], with t down the rows. The action axis comes before them, where it vectorises best.


def by_lag(x: jax.Array) -> jax.Array:
    """Lay x[k] out over pairs. Padding each row by one and reshaping shifts row t by t."""
    size = len(x)
    return jnp.tile(jnp.append(x, 0), size)[: size * size].reshape(size, size)


def later_steps(done: jax.Array) -> jax.Array:
    """Whether u comes after t in its episode, as [T, T], from done [T]."""
    time, episode = jnp.arange(len(done)), jnp.cumsum(done) - done
    return (time > time[:, None]) & (episode == episode[:, None])


def gate(dependence: jax.Array, threshold: float) -> jax.Array:
    """g = 1 − exp(−(χ² / τ)²). The square shuts out the model's own noise."""
    return 1 - jnp.exp(-((dependence / threshold) ** 2))


def iae(
    gae: jax.Array, payoff: jax.Array, own: jax.Array, later: jax.Array, gamma: float, lam: float
) -> jax.Array:
    """Aₜ = wₜ·GAEₜ + Σₖ cₜₖ·γᵏ·(1 − wₜ·λᵏ)·xₜ₊ₖ, where a payoff x is a TD error or a reward.

    `own` is w [T], from the gate of an action's own step, and `later` is c [T, T], from the others.
    """
    chex.assert_equal_shape([gae, payoff, own, later[0]])
    lags = jnp.arange(len(gae), dtype=gae.dtype)
    restored = by_lag(gamma**lags) * (1 - own[:, None] * by_lag(lam**lags))
    return own * gae + (later * restored * payoff).sum(-1)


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
    model: Params
    model_opt_state: optax.OptState
    model_moments: list[common.Moments]
    episodes: common.Episode  # [envs]
    obs_scale: common.FeatureScale
    reward_moments: common.Moments
    return_scale: common.ReturnScale
    updates: jax.Array
    key: jax.Array


def make_task(config: Config) -> common.Task:
    return common.Task(*envs.make(config.env, **config.env_params), config.network)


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
    return optax.flatten(optax.chain(clip, optax.adam(lr, eps=config.adam_eps)))


# The hindsight model: P(aₜ | sₜ, k, what step u changed and paid)

MODEL_WIDTH, PAIR_WIDTH, REWARD_BINS, LARGEST_SIDE = 32, 16, 9, 16
SPARSITY = 0.1  # an L1 penalty, without which noise in the observation opens gates
LEAST_GAE = 0.01  # the share of GAE that always stays, so that what hindsight misses is learned
MODEL_STEPS = 4  # gradient steps in an epoch, each on one slice, or on several short ones


class Slice(NamedTuple):
    """What the model sees of one environment's steps [T]."""

    state: jax.Array
    change: jax.Array  # what is new, not what is there: a key that stays in view is news only once
    paid: jax.Array  # the reward in bins, and whether the episode ended
    done: jax.Array
    action: jax.Array  # one-hot, or a Gaussian's standard score
    log_policy: jax.Array | None  # if discrete
    legal: jax.Array | None


def glance(task: common.Task, obs: Any) -> jax.Array:
    """Flat features [..., size], with a large image averaged in blocks."""
    x = task.features(obs)
    if len(task.feature_shape) == 1:
        return x
    *batch, rows, columns, channels = x.shape
    block = -(-max(rows, columns) // LARGEST_SIDE)
    x = jnp.pad(x, [*[(0, 0)] * len(batch), (0, -rows % block), (0, -columns % block), (0, 0)])
    x = x.reshape(*batch, -1, block, x.shape[-2] // block, block, channels)
    return x.mean((-4, -2)).reshape(*batch, -1)


def init_model(config: Config, key: jax.Array) -> Params:
    """Its outputs start at zero, so the first estimate is GAE."""
    task, keys = make_task(config), jax.random.split(key, 4)
    (size,) = jax.eval_shape(lambda: glance(task, task.reset(key).obs)).shape
    outputs = task.action_size * (1 if task.discrete else 2)

    def weights(key: jax.Array, *shape: int) -> jax.Array:
        return jax.random.normal(key, shape) * (2 / max(shape)) ** 0.5

    return {
        "state": weights(keys[0], size, 2 * MODEL_WIDTH),
        "bias": jnp.zeros(2 * MODEL_WIDTH),
        "change": weights(keys[1], size, MODEL_WIDTH),
        "paid": weights(keys[2], REWARD_BINS + 1, MODEL_WIDTH),
        "own": common.init_dense(key, MODEL_WIDTH, outputs, scale=0)["w"],
        "now": common.init_dense(key, MODEL_WIDTH, outputs * PAIR_WIDTH, scale=0)["w"],
        "later": weights(keys[3], MODEL_WIDTH, PAIR_WIDTH),
        "lag": jnp.zeros(config.num_steps),
    }


def make_slices(
    config: Config, state: State, steps: common.Step, policy: Any
) -> tuple[State, Slice]:
    """[envs] slices. Standardising makes a rare change stand out."""
    task = make_task(config)
    before, after = glance(task, steps.obs), glance(task, steps.final_obs)
    raw = before, after - before, steps.reward[..., None], steps.done[..., None]
    sample = common.select(raw, slice(MODEL_STEPS))  # a few environments are enough for a scale
    moments = list(map(common.Moments.including, state.model_moments, sample))
    before, change, reward, done = map(common.Moments.standardise, moments, raw)
    centres = jnp.linspace(-2, 2, REWARD_BINS)
    bins = jax.nn.relu(1 - jnp.abs(reward.clip(-2, 2) - centres) / (centres[1] - centres[0]))
    seen = before, change * (config.condition_on == "transition"), jnp.dstack([bins, done])
    if task.discrete:
        mask = task.mask(steps.obs)
        legal = jnp.ones_like(policy.logits, bool) if mask is None else mask
        choice: tuple = jax.nn.one_hot(steps.action, task.action_size), policy.logits, legal
    else:
        choice = (steps.action - policy.mean()) / policy.distribution.scale, None, None
    return state._replace(model_moments=moments), Slice(*seen, steps.done, *choice)


def evidence(model: Params, data: Slice) -> tuple[jax.Array, jax.Array]:
    """How P departs from π, given the own step [outputs, T, 1] and a later one [outputs, T, T]."""

    def relu(x: jax.Array) -> jax.Array:  # leaky, or the many pairs that are noise kill units
        return jax.nn.leaky_relu(x, 0.2)

    for_pairs, for_own = jnp.split(data.state @ model["state"] + model["bias"], 2, axis=-1)
    outcome = data.change @ model["change"] + data.paid @ model["paid"]
    own = relu(for_own + outcome) @ model["own"]
    now = (relu(for_pairs) @ model["now"]).reshape(len(own), -1, PAIR_WIDTH).swapaxes(0, 1)
    later = (1 + relu(outcome) @ model["later"]) / PAIR_WIDTH**0.5
    # The lags learn ten times as fast, so that one lag in a hundred can stand out in time.
    return own.T[..., None], by_lag(2 * jax.nn.softplus(10 * model["lag"])) * (now @ later.T)


def dependence(evidence: jax.Array, data: Slice) -> jax.Array:
    """χ²(P ‖ π) to second order, as if π were uniform: under π it fades as the policy sharpens."""
    if data.legal is None:
        return (evidence**2).sum(0)
    uniform = (data.legal / data.legal.sum(-1, keepdims=True)).T[..., None]
    return (uniform * (evidence - (uniform * evidence).sum(0)) ** 2).sum(0)


def log_posterior(evidence: jax.Array, data: Slice) -> jax.Array:
    """log P(aₜ) up to a constant. The evidence adds to π's logits, or moves and scales N(0, 1)."""
    action = data.action.T[..., None]
    if data.log_policy is not None:
        logits = data.log_policy.T[..., None] + evidence
        return (action * evidence).sum(0) - jax.nn.logsumexp(logits, axis=0)
    mean, spread = jnp.split(evidence, 2)
    log_std = jnp.clip(spread / 2**0.5, -2, 1)
    return (-(((action - mean) * jnp.exp(-log_std)) ** 2) / 2 - log_std).sum(0)


def gates(config: Config, model: Params, data: Slice) -> tuple[jax.Array, jax.Array]:
    """Those of the actions' own steps [T], and of later ones [T, T]."""
    own, later = (gate(dependence(x, data), config.gate) for x in evidence(model, data))
    return own[:, 0], later * later_steps(data.done)


def slices_a_step(config: Config) -> int:
    return min(-(-config.num_envs // MODEL_STEPS), max(64 // config.num_steps, 1))


def improve_model(config: Config, state: State, slices: Slice, key: jax.Array) -> State:
    """Maximum likelihood on a sample of the slices [envs], so that a large batch costs no more."""

    def slice_loss(model: Params, data: Slice) -> jax.Array:
        own, later = (log_posterior(x, data) for x in evidence(model, data))
        return -(own[:, 0] + (later * later_steps(data.done)).sum(-1)).mean()

    def loss(model: Params, slices: Slice) -> tuple[jax.Array, common.Metrics]:
        return jax.vmap(slice_loss, (None, 0))(model, slices).mean(), {}

    shuffled = common.minibatches(key, config.num_envs, config.model_epochs, 1)
    order = jnp.resize(shuffled, (config.model_epochs * MODEL_STEPS, slices_a_step(config)))
    model, opt_state, _ = common.descend(
        loss,
        make_optimizer(config, config.model_lr),
        state.model,
        state.model_opt_state,
        slices,
        order,
    )
    cut = SPARSITY * config.model_lr * len(order)
    model["change"] -= model["change"].clip(-cut, cut)
    return state._replace(model=model, model_opt_state=opt_state)


def hindsight_advantage(
    config: Config, state: State, slices: Slice, gae: jax.Array, payoff: jax.Array
) -> tuple[jax.Array, common.Metrics]:
    """IAE [envs, T] at GAE's spread, and what it found."""
    own, later = jax.vmap(lambda data: gates(config, state.model, data))(slices)
    # Where a third of the actions show at once, gates save little noise, and add their own.
    kept = jnp.clip(3 * own.mean(), LEAST_GAE, 1)
    credit = later * (1 - kept) if config.condition_on == "transition" else later
    weight = kept + (1 - kept) * own
    centred = gae - gae.mean()  # or the critic's lag, times a gate, would be a steady push
    estimate = jax.vmap(iae, (0, 0, 0, 0, None, None))
    ours = estimate(centred, payoff, weight, credit, config.gamma, config.gae_lambda)
    ours *= gae.std() / (ours.std() + 1e-12)
    # The first gates are noise, which a large batch would pay dearly for: let the model see one.
    is_ready = (state.updates + 1) * MODEL_STEPS * slices_a_step(config) >= config.num_envs
    advantage = gae + config.hindsight * is_ready * (ours - gae)

    reach = jnp.where(later > 0.5, by_lag(jnp.arange(gae.shape[1])), 0).max(-1)
    matters = (own > 0.5) | (reach > 0)
    return advantage, {
        "actions_that_matter": matters.mean(),
        "credit_reach": common.Pooled(reach.sum(), matters.sum()),
        "advantage_shift": (advantage - gae).var() / (2 * gae.var() + 1e-12),
    }


def init(config: Config, key: jax.Array) -> State:
    task = make_task(config)
    network_key, reset_key, key, model_key = jax.random.split(key, 4)
    model = init_model(config, model_key)
    size = len(model["state"])
    params = init_network(config, network_key) | common.init_spread(task, config.init_std)
    return State(
        params=params,
        opt_state=make_optimizer(config, config.lr).init(params),
        model=model,
        model_opt_state=make_optimizer(config, config.model_lr).init(model),
        model_moments=[common.Moments.start((n,)) for n in (size, size, 1, 1)],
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
        # Where staying alive pays, the limit is a cliff that the critic cannot see. So every
        # episode gets the same pension, due at the limit however early it ends.
        wait = jnp.maximum(task.time_limit - steps.age, 1)
        reward += steps.done * config.gamma**wait * jax.nn.relu(scale.moments.mean)
    return state._replace(reward_moments=recent, return_scale=scale), scale.scale(reward)


def time_limit_value(config: Config, state: State, steps: common.Step) -> jax.Array:
    """V(final_obs) where an episode is cut short and its future counts, else 0, as [T]."""
    task = make_task(config)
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
    remaining = 1 - state.updates / config.num_updates if config.anneal_lr else 1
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
    paid = reward
    reward += config.gamma * jax.vmap(lambda steps: time_limit_value(config, state, steps))(steps)

    policy, value = actor_critic(config, state, steps.obs)
    value = jnp.column_stack([value, actor_critic(config, state, state.episodes.obs)[1]])
    estimate = jax.vmap(gae, (0, 0, 0, None, None))
    advantage = estimate(reward, steps.done, value, config.gamma, config.gae_lambda)
    value_target = advantage + value[:, :-1]

    td_error = reward + config.gamma * ~steps.done * value[:, 1:] - value[:, :-1]
    payoff = paid if config.condition_on == "reward" else td_error - td_error.mean()
    state, slices = make_slices(config, state, steps, policy)
    # Scored before the model is fitted to it, or it would find the dependence that it memorised.
    advantage, found = hindsight_advantage(config, state, slices, advantage, payoff)
    state = improve_model(config, state, slices, jax.random.fold_in(shuffle_key, 1))

    log_prob = policy.log_prob(steps.action)
    batch = Batch(steps.obs, steps.action, log_prob, value[:, :-1], advantage, value_target)
    if config.norm_obs:  # before the epochs, so that they train the policy that will act
        features = make_task(config).features(steps.obs)
        state = state._replace(obs_scale=state.obs_scale.including(features))
    state, metrics = improve_policy(config, state, batch, shuffle_key)
    state = state._replace(updates=state.updates + 1, key=key)
    return state, common.episode_metrics(steps) | metrics | found


act, train = common.actor(policy_step), common.trainer(init, update)

if __name__ == "__main__":
    sweep.main(Config, init, update, act)
