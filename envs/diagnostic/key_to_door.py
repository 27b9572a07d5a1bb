"""Linear Key-to-Door, after Meulemans et al. (2023): a key, apples of random worth, a treasure.

The agent passes one cell a step. The key is in the first cell, the door in the last but one, and
the treasure in the last. The key stays in view once it is taken.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from envs.reading.task import NO_TIME_LIMIT

TAKE_KEY, TAKE_LEFT, TAKE_RIGHT, OPEN_DOOR = range(4)
# A cell's type is the action that suits it, or one of these.
EMPTY, TREASURE, NO_TREASURE = 4, 5, 6
APPLE_CHANCE, APPLE_WORTH, TREASURE_WORTH = 0.8, 0.5, 0.2
UNSCALED_LENGTH = 23


@struct.dataclass
class EnvParams(environment.EnvParams):
    noise: float = struct.field(default=0.4, metadata={"at_least": 0})  # an apple pays 0.5 ± this
    length: int = struct.field(pytree_node=False, default=23, metadata={"at_least": 3})
    max_steps_in_episode: int = NO_TIME_LIMIT


@struct.dataclass
class EnvState(environment.EnvState):
    cell: jax.Array
    has_key: jax.Array


class KeyToDoor(environment.Environment):
    """The observation is the position from 0 to 1, the cell's type one-hot, and the key."""

    continuing = False

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def reset_env(self, key: jax.Array, params: EnvParams) -> tuple[jax.Array, EnvState]:
        state = EnvState(time=jnp.int32(0), cell=jnp.int32(TAKE_KEY), has_key=jnp.bool(False))
        return self.get_obs(state, params), state

    def step_env(
        self, key: jax.Array, state: EnvState, action: Any, params: EnvParams
    ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict]:
        worth_draw, apple_draw = jax.random.uniform(key, (2,))
        suits, success = action == state.cell, state.cell == TREASURE
        picks = suits & ((action == TAKE_LEFT) | (action == TAKE_RIGHT))
        apple = APPLE_WORTH + jnp.where(worth_draw < 0.5, params.noise, -params.noise)
        reward = (picks * apple + success * TREASURE_WORTH) * UNSCALED_LENGTH / params.length

        time, has_key = state.time + 1, state.has_key | (suits & (action == TAKE_KEY))
        cell = jnp.where(apple_draw < APPLE_CHANCE, TAKE_LEFT + time % 2, EMPTY)
        cell = jnp.where(time == params.length - 2, OPEN_DOOR, cell)
        behind_door = jnp.where(suits & has_key, TREASURE, NO_TREASURE)
        cell = jnp.where(time >= params.length - 1, behind_door, cell).astype(jnp.int32)
        state = EnvState(time=time, cell=cell, has_key=has_key)
        terminated = time >= params.length
        return self.get_obs(state, params), state, reward, terminated, {"success": success}

    def get_obs(self, state: EnvState, params: Any = None, key: Any = None) -> jax.Array:
        cell = jax.nn.one_hot(state.cell, NO_TREASURE + 1)
        return jnp.hstack([state.time / params.length, cell, state.has_key])

    def action_space(self, params: EnvParams) -> spaces.Discrete:
        return spaces.Discrete(4)

    def observation_space(self, params: EnvParams) -> spaces.Box:
        return spaces.Box(0, 1, (NO_TREASURE + 3,))
