"""What the adapters share. The time limit and the resets are gymnax's, and never the suite's."""

import copy
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class EnvState(environment.EnvState):
    own: Any  # the suite's state


class Outcome(NamedTuple):
    obs: Any
    state: Any
    reward: jax.Array
    terminated: jax.Array
    info: dict[str, Any]


class Adapter(environment.Environment):
    """A subclass gives `begin` and `advance`, which is never called after a termination."""

    continuing = False

    def __init__(self, env: Any, actions: Any, time_limit: int) -> None:
        self.env, self._actions, self._time_limit = env, actions, time_limit

    def begin(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        raise NotImplementedError

    def advance(self, key: jax.Array, state: Any, action: Any, params: Any) -> Outcome:
        raise NotImplementedError

    def read(self, obs: Any) -> Any:
        """The suite's own observation, as a learner is shown it."""
        return obs

    def raw(self) -> "Adapter":
        """A copy that shows the suite's own observations."""
        unread: Any = copy.copy(self)
        unread.read = lambda obs: obs
        return unread

    @property
    def default_params(self) -> environment.EnvParams:
        return environment.EnvParams(max_steps_in_episode=self._time_limit)

    def reset_env(self, key: jax.Array, params: Any) -> tuple[Any, EnvState]:
        with jax.default_matmul_precision("highest"):  # a card would run physics in TF32
            obs, own = self.begin(key, params)
        return self.read(obs), EnvState(time=jnp.int32(0), own=own)

    def step_env(self, key: jax.Array, state: EnvState, action: Any, params: Any) -> tuple:
        with jax.default_matmul_precision("highest"):
            obs, own, *rest = self.advance(key, state.own, action, params)
        return self.read(obs), EnvState(time=state.time + 1, own=own), *rest

    def action_space(self, params: Any) -> Any:
        return self._actions

    def observation_space(self, params: Any) -> Any:
        return self._unbounded

    @functools.cached_property
    def _unbounded(self) -> Any:
        def space(obs: Any) -> Any:
            if isinstance(obs, dict):
                return spaces.Dict({name: space(entry) for name, entry in obs.items()})
            return spaces.Box(-jnp.inf, jnp.inf, obs.shape, obs.dtype)

        return space(
            jax.eval_shape(lambda: self.reset_env(jax.random.key(0), self.default_params)[0])
        )
