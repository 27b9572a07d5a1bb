"""The IAE paper's Pixel Grid World: independent rounds of walking to a goal, seen as an image."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])  # up, down, left, right as (row, column)
BLUE = np.array([0, 0, 255], np.uint8)
YELLOW = np.array([255, 255, 0], np.uint8)


@struct.dataclass
class EnvParams(environment.EnvParams):
    step_penalty: float = 0.03
    size: int = struct.field(pytree_node=False, default=8, metadata={"at_least": 2})
    cell_pixels: int = struct.field(pytree_node=False, default=16, metadata={"at_least": 1})
    round_steps: int = struct.field(pytree_node=False, default=30, metadata={"at_least": 1})
    max_steps_in_episode: int = struct.field(pytree_node=False, default=150)

    @property
    def rounds(self) -> int:
        return -(-self.max_steps_in_episode // self.round_steps)


@struct.dataclass
class EnvState(environment.EnvState):
    agent: jax.Array  # cell, counted row by row
    goal: jax.Array  # cell, or size² once it has been reached
    starts: jax.Array  # [rounds, 2] agent and goal, drawn at reset so that a step needs no noise


def move(cell: Any, action: Any, size: int) -> jax.Array:
    step = jnp.asarray(MOVES, jnp.int32)[action]
    row = jnp.clip(cell // size + step[..., 0], 0, size - 1)
    column = jnp.clip(cell % size + step[..., 1], 0, size - 1)
    return row * size + column


def picture(agent: Any, goal: Any, params: EnvParams) -> jax.Array:
    """The uint8 image of one position. A goal of size² is not drawn."""
    line = np.arange(params.size * params.cell_pixels) // params.cell_pixels
    cell = (line[:, None] * params.size + line)[..., None]
    return jnp.where(cell == agent, BLUE, jnp.where(cell == goal, YELLOW, np.uint8(0)))


class PixelGrid(environment.Environment[EnvState, EnvParams]):
    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def reset_env(self, key: jax.Array, params: EnvParams) -> tuple[jax.Array, EnvState]:
        cells = params.size**2
        pair = jax.random.randint(key, (params.rounds,), 0, cells * (cells - 1), jnp.int32)
        agent = pair % cells
        starts = jnp.stack([agent, (agent + 1 + pair // cells) % cells], axis=1)
        state = EnvState(time=jnp.int32(0), agent=starts[0, 0], goal=starts[0, 1], starts=starts)
        return self.get_obs(state, params), state

    def step_env(
        self, key: jax.Array, state: EnvState, action: Any, params: EnvParams
    ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict]:
        no_goal = params.size**2
        agent = move(state.agent, action, params.size)
        arrived = agent == state.goal
        reward = jnp.where(arrived, 1.0, -params.step_penalty * (state.goal != no_goal))
        goal = jnp.where(arrived, no_goal, state.goal)

        time = state.time + 1
        terminated = time >= params.max_steps_in_episode
        new_round = (time % params.round_steps == 0) & ~terminated
        start = state.starts[time // params.round_steps]
        agent, goal = jnp.where(new_round, start, jnp.stack([agent, goal]))
        state = EnvState(time=time, agent=agent, goal=goal, starts=state.starts)
        return self.get_obs(state, params), state, reward, terminated, {}

    def get_obs(self, state: EnvState, params: Any = None, key: Any = None) -> jax.Array:
        return picture(state.agent, state.goal, params)

    def draw(self, state: EnvState, params: EnvParams) -> np.ndarray:
        return np.asarray(self.get_obs(state, params.replace(cell_pixels=32)))

    @property
    def num_actions(self) -> int:
        return len(MOVES)

    def action_space(self, params: EnvParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(len(MOVES))

    def observation_space(self, params: EnvParams) -> spaces.Box:
        side = params.size * params.cell_pixels
        return spaces.Box(0, 255, (side, side, 3), jnp.uint8)
