"""What the tasks of real numbers share. Each has a `rule`, which is its optimum if one is known."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class EnvState(environment.EnvState):
    levels: jax.Array


class Smooth(environment.Environment):
    """The observation is the state."""

    def start(self, params: Any) -> Any:
        raise NotImplementedError

    def move(self, key: jax.Array, levels: jax.Array, action: Any, params: Any) -> tuple[Any, Any]:
        """The next levels, and the reward."""
        raise NotImplementedError

    def reset_env(self, key: jax.Array, params: Any) -> tuple[jax.Array, EnvState]:
        levels = jnp.asarray(self.start(params), float)
        return levels, EnvState(time=jnp.int32(0), levels=levels)

    def step_env(self, key: jax.Array, state: EnvState, action: Any, params: Any) -> tuple:
        levels, reward = self.move(key, state.levels, action, params)
        return levels, EnvState(time=state.time + 1, levels=levels), reward, jnp.bool(False), {}

    def observation_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-jnp.inf, jnp.inf, (len(self.start(params)),))
