"""An environment bound to its parameters, with the episode bookkeeping around it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from common.config import MAX_STEPS, SettingError
from common.loop import Metrics, Pooled
from common.trees import where


class Episode(NamedTuple):
    """Where one environment stands."""

    obs: jax.Array
    env_state: Any
    age: jax.Array  # steps taken so far
    score: jax.Array  # undiscounted return so far


class Step(NamedTuple):
    """One transition."""

    obs: jax.Array
    action: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array  # may be true beside `terminated`
    final_obs: jax.Array  # what the action led to, before any reset
    age: jax.Array  # the episode's, at `obs`
    score: jax.Array  # the episode's return, this reward included

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated


class Task:
    """Built inside a trace, as `Task(*envs.make(...))`. Every method is for one environment."""

    def __init__(self, env: Any, params: Any) -> None:
        from gymnax.environments import environment, spaces  # late: it starts JAX's backend

        self.env, self.params = env, params
        self.action_space = space = env.action_space(params)
        if not isinstance(space, spaces.Discrete | spaces.Box):
            kind = type(space).__name__
            raise SettingError("env", f"its actions are a {kind}; they must be Discrete or Box")
        self.discrete = isinstance(space, spaces.Discrete)
        # The number of logits, or of a Gaussian's means.
        self.action_size = int(space.n) if self.discrete else math.prod(space.shape)

        obs = jax.eval_shape(lambda: env.reset(jax.random.key(0), params)[0])
        if not hasattr(obs, "shape"):
            raise SettingError("env", f"its observation is a {type(obs).__name__}, not one array")
        obs_space = env.observation_space(params)
        self.num_states = int(obs_space.n) if isinstance(obs_space, spaces.Discrete) else None
        self._obs_shape = obs.shape
        is_large_image = len(obs.shape) == 3 and min(obs.shape[:2]) >= 36
        # The shape of what `features` makes of one observation.
        self.feature_shape = obs.shape if is_large_image else (self.num_states or obs.size,)

        self._plain_step = all(
            getattr(type(env), name, None) is getattr(environment.Environment, name)
            for name in ("step", "is_truncated")
        )

    @property
    def time_limit(self) -> int:
        return int(self.params.max_steps_in_episode)

    @property
    def continuing(self) -> bool:
        """Whether no episode ever ends."""
        return getattr(self.env, "never_terminates", False) and self.time_limit > MAX_STEPS

    def most_truncations(self, steps: int) -> int:
        """How many of so many steps in a row can be truncated."""
        return -(-steps // self.time_limit) if self._plain_step else steps

    def features(self, obs: jax.Array) -> jax.Array:
        """Observations [..., *obs] as floats [..., *feature_shape]: one-hot, flat or an image."""
        if self.num_states:
            return jax.nn.one_hot(obs, self.num_states)
        floats = obs * (1 / 255) if obs.dtype == jnp.uint8 else obs
        batch = obs.shape[: obs.ndim - len(self._obs_shape)]
        return floats.astype(jnp.result_type(float)).reshape(batch + self.feature_shape)

    def reset(self, key: jax.Array) -> Episode:
        obs, env_state = _strongly_typed(self.env.reset(key, self.params))
        return Episode(obs, env_state, jnp.int32(0), jnp.zeros(()))

    def step(self, key: jax.Array, episode: Episode, action: jax.Array) -> tuple[Episode, Step]:
        """Act, and reset if the episode ends. A continuous action is clipped to its space."""
        applied = action
        if not self.discrete:
            space = self.action_space
            applied = jnp.clip(action.reshape(space.shape), space.low, space.high)
        step_env = self._step_and_reset_lazily if self._plain_step else self.env.step
        obs, env_state, reward, terminated, truncated, info = step_env(
            key, episode.env_state, applied, self.params
        )
        obs, env_state = _cast_like((obs, env_state), (episode.obs, episode.env_state))
        reward = jnp.asarray(reward, episode.score.dtype).reshape(())
        terminated, truncated = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
        score, final_obs = episode.score + reward, info["final_observation"]
        step = Step(
            episode.obs, action, reward, terminated, truncated, final_obs, episode.age, score
        )
        age, score = jnp.where(step.done, 0, episode.age + 1), jnp.where(step.done, 0, score)
        return Episode(obs, env_state, age, score), step

    def _step_and_reset_lazily(self, key: jax.Array, state: Any, action: Any, params: Any) -> tuple:
        """gymnax's `step`, except that on CPU a reset is computed only when one is needed."""
        stepped = self.env.step_env(jax.random.fold_in(key, 0), state, action, params)
        final_obs, state, reward, terminated, _ = stepped
        truncated = self.env.is_truncated(state, params)
        done = jnp.logical_or(terminated, truncated)
        going_on = _strongly_typed((final_obs, state))

        def reset_if_done() -> tuple:
            fresh = self.env.reset_env(jax.random.fold_in(key, 1), params)
            return where(done, _cast_like(fresh, going_on), going_on)

        # On an accelerator a branch would make the host wait for the device at every step.
        obs, state = jax.lax.platform_dependent(
            cpu=lambda: jax.lax.cond(_in_any_lane(done), reset_if_done, lambda: going_on),
            default=reset_if_done,
        )
        return obs, state, reward, terminated, truncated, {"final_observation": final_obs}


def episode_metrics(steps: Step) -> Metrics:
    """The two metrics that every `update` must return, from steps of any batch shape."""
    returns = Pooled(jnp.where(steps.done, steps.score, 0).sum(), steps.done.sum())
    return {"return": returns, "mean_reward": steps.reward.mean()}


@jax.custom_batching.custom_vmap
def _in_any_lane(flag: jax.Array) -> jax.Array:
    """`flag`, reduced over every enclosing `vmap`, so that a `cond` on it stays a real branch."""
    return flag


@_in_any_lane.def_vmap
def _(lanes: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_lane(flags.any()), False


def _strongly_typed(tree: Any) -> Any:
    """Environments return Python numbers here and there; a loop's carry needs settled types."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tree)


def _cast_like(tree: Any, model: Any) -> Any:
    return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), tree, model)
