"""Tasks whose step hides or misstates its gradient, each in one way. `Bidding` has a threshold."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from envs.applied.inventory import Inventory
from envs.applied.regulator import Regulator
from envs.applied.smooth import Smooth


class Detached(Regulator):
    """No gradient passes from one step to the next."""

    def move(self, key: jax.Array, levels: jax.Array, action: Any, params: Any) -> tuple:
        later, reward = super().move(key, levels, action, params)
        return jax.lax.stop_gradient(later), reward


class Brittle(Regulator):
    """Its gradient is NaN whenever the first mass is far to the left."""

    def move(self, key: jax.Array, levels: jax.Array, action: Any, params: Any) -> tuple:
        later, reward = super().move(key, levels, action, params)
        return later, reward + 0 * jnp.sqrt((levels[0] + 0.8) * (levels[0] > -0.8))


class Rounded(Inventory):
    """Orders are whole numbers."""

    def move(self, key: jax.Array, levels: jax.Array, action: Any, params: Any) -> tuple:
        return super().move(key, levels, jnp.round(action), params)


@struct.dataclass
class CliffParams(environment.EnvParams):
    max_steps_in_episode: int = 50


class Cliff(Smooth):
    """A step pays its distance from the start, but past 1 the episode is over."""

    @property
    def default_params(self) -> CliffParams:
        return CliffParams()

    def start(self, params: Any) -> Any:
        return [0.0]

    def move(self, key: jax.Array, levels: jax.Array, action: Any, params: Any) -> tuple:
        later = jnp.maximum(levels + 0.3 * action + 0.03 * jax.random.normal(key), -1)
        return later, later[0]

    def step_env(self, key: jax.Array, state: Any, action: Any, params: Any) -> tuple:
        obs, state, reward, _, info = super().step_env(key, state, action, params)
        return obs, state, reward, obs[0] > 1, info

    def action_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-1, 1, (1,))


class Fence(Cliff):
    """Past 1 the episode goes on, but each step there is fined."""

    def step_env(self, key: jax.Array, state: Any, action: Any, params: Any) -> tuple:
        obs, state, reward, is_past, info = super().step_env(key, state, action, params)
        return obs, state, jnp.minimum(reward, 1) - 2 * is_past, jnp.bool(False), info
