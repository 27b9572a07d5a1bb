"""Tasks whose shapes can be read in two ways. Each is one step long, and its best return is 1."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments import environment, spaces

from experiments.traps.game import Game, State, Turn

MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))


class Quiz(Game):
    """`ask(key)` gives an observation, and which actions are right."""

    default_params = environment.EnvParams()

    def __init__(self, ask: Callable, space: Any = None) -> None:
        self.ask = ask
        self.space = space
        (self.actions,) = jax.eval_shape(ask, jax.random.key(0))[1].shape

    def deal(self, key: jax.Array, params: Any) -> Any:
        return self.ask(key)

    def show(self, state: State, params: Any) -> Any:
        return state.board[0]

    def play(self, key: jax.Array, state: State, action: Any, params: Any) -> Turn:
        return Turn(state.board, 1.0 * state.board[1][action])

    def observation_space(self, params: Any) -> Any:
        return self.space


def stone(side: int, answer: Callable, planes: tuple[int, ...] = ()) -> Quiz:
    """A board with one stone, beside a fee for each column that does not matter."""

    def ask(key: jax.Array) -> tuple:
        stone_key, fee_key = jax.random.split(key)
        row, column = jax.random.randint(stone_key, (2,), 0, side)
        board = jnp.zeros((side, side, *planes)).at[row, column].set(1)
        obs = {"board": board, "fees": jax.random.uniform(fee_key, (side,))}
        return obs, jnp.arange(side) == answer(row, column)

    return Quiz(ask)


def stock(rows: int, products: int) -> Quiz:
    """Counts up to the rows of a table that does not matter. Name the lower of the last two."""

    def ask(key: jax.Array) -> tuple:
        table_key, count_key = jax.random.split(key)
        counts = jax.random.randint(count_key, (products,), 0, rows + 1)
        obs = {"customers": jax.random.normal(table_key, (rows, 3)), "stock": counts}
        return obs, counts[-2:] == counts[-2:].min()

    return Quiz(ask, spaces.Dict({"stock": spaces.Box(0, rows, (products,), jnp.int32)}))


def walk(shape: tuple[int, int, int], channels: int, dtype: Any = float) -> Quiz:
    """Step to the goal beside the player. They have a plane each, along the axis `channels`."""
    sides = [side for axis, side in enumerate(shape) if axis != channels]

    def ask(key: jax.Array) -> tuple:
        place_key, move_key = jax.random.split(key)
        player = jax.random.randint(place_key, (2,), 1, jnp.array(sides) - 1)
        move = jax.random.randint(move_key, (), 0, len(MOVES))
        goal = player + jnp.array(MOVES)[move]
        planes = jnp.zeros((shape[channels], *sides)).at[0, *player].set(1).at[1, *goal].set(1)
        return jnp.moveaxis(planes, 0, channels).astype(dtype), jnp.arange(len(MOVES)) == move

    return Quiz(ask)


def crowd(kinds: int, rows: int, columns: int) -> Quiz:
    """One plane for each kind of piece, first. Name a cell with most of kind 0 around it."""

    def ask(key: jax.Array) -> tuple:
        pieces = jax.random.randint(key, (rows, columns), 0, kinds)
        planes = jax.nn.one_hot(pieces, kinds, axis=0)
        near = jax.scipy.signal.convolve2d(planes[0], jnp.ones((3, 3)), "same").ravel()
        return planes, near == near.max()

    return Quiz(ask)


# The readings were designed on these,
Column12 = stone(12, lambda row, column: column)
Mirror8 = stone(8, lambda row, column: 7 - column)
Stock10 = stock(10, 10)
Walk3x6x7 = walk((3, 6, 7), 0)
Walk48 = walk((48, 48, 3), 2, bool)
# and these were set aside.
Column6 = stone(6, lambda row, column: column, planes=(2,))
Next16 = stone(16, lambda row, column: (row + 1) % 16)
Stock20 = stock(20, 7)
Crowd8x5x9 = crowd(8, 5, 9)
Walk4x32x64 = walk((4, 32, 64), 0, jnp.uint8)
Walk2x36x44 = walk((2, 36, 44), 0)
