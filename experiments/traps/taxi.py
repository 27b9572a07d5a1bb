"""Dietterich's taxi (JAIR 13, 2000), as Gymnasium scores it. The best mean return is 7.93."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import environment, spaces

from experiments.traps.game import Game, State, Turn

STANDS = np.array([[0, 0], [0, 4], [4, 0], [4, 3]])
MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1], [0, 0], [0, 0]])
PICK_UP, DROP_OFF, ABOARD = 4, 5, 4
SIZES = (5, 5, 5, 4)  # row, column, the passenger's stand or ABOARD, and the goal's stand
WALL_TO_THE_EAST = np.zeros((5, 5), bool)
WALL_TO_THE_EAST[:2, 1] = WALL_TO_THE_EAST[3:, 0] = WALL_TO_THE_EAST[3:, 2] = True


class Taxi(Game):
    """A wrong pick-up or drop-off costs 10, so a policy stops trying before it finds the fare."""

    default_params = environment.EnvParams(max_steps_in_episode=200)
    actions = 6

    def deal(self, key: jax.Array, params: Any) -> jax.Array:
        place_key, stands_key = jax.random.split(key)
        stands = jax.random.randint(stands_key, (2,), 0, jnp.array([4, 3]))
        goal = (stands.sum() + 1) % 4  # any stand but the passenger's
        return jnp.hstack([jax.random.randint(place_key, (2,), 0, 5), stands[0], goal])

    def show(self, state: State, params: Any) -> jax.Array:
        return jnp.ravel_multi_index(tuple(state.board), SIZES, "clip")

    def play(self, key: jax.Array, state: State, action: Any, params: Any) -> Turn:
        place, passenger, goal = state.board[:2], state.board[2], state.board[3]
        ahead = (place + jnp.asarray(MOVES)[action]).clip(0, 4)
        by_wall = jnp.asarray(WALL_TO_THE_EAST)[place[0], jnp.minimum(place[1], ahead[1])]
        ahead = jnp.where(by_wall & (ahead[1] != place[1]), place, ahead)

        is_here = (place == STANDS).all(1)
        at_stand, stand = is_here.any(), is_here.argmax()
        picks_up = (action == PICK_UP) & at_stand & (passenger == stand)
        drops_off = (action == DROP_OFF) & at_stand & (passenger == ABOARD)
        passenger = jnp.where(picks_up, ABOARD, jnp.where(drops_off, stand, passenger))

        arrives = passenger == goal
        is_wrong = (action >= PICK_UP) & ~picks_up & ~drops_off
        reward = jnp.where(arrives, 20.0, jnp.where(is_wrong, -10.0, -1.0))
        return Turn(jnp.hstack([ahead, passenger, goal]), reward, arrives)

    def observation_space(self, params: Any) -> Any:
        return spaces.Discrete(500)
