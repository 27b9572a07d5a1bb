"""Traps in what a batch holds: rare rewards, a sentinel, and one phase of a long episode."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment

from experiments.traps.game import Game, State, Turn


@struct.dataclass
class Params(environment.EnvParams):
    chance: float = 0.1
    size: float = 1e4


class Shortcut(Game):
    """Action 1 pays 1, but once in 500 it loses 2,000. Action 0 pays nothing, and is `safe`."""

    default_params = Params(chance=0.002, size=2000.0)

    def play(self, key: jax.Array, state: State, action: Any, params: Params) -> Turn:
        loss = params.size * jax.random.bernoulli(key, params.chance)
        return Turn(state.board, action * (1 - loss), scores={"safe": 1.0 - action})


class Glitch(Game):
    """Naming the cue is `right`, and pays 1. A rare loss of a million comes whatever is done."""

    default_params = Params(chance=1e-4, size=1e6)

    def play(self, key: jax.Array, state: State, action: Any, params: Params) -> Turn:
        right = 1.0 * (action == state.board[0])
        loss = params.size * jax.random.bernoulli(key, params.chance)
        return Turn(state.board, right - loss, scores={"right": right})


class NothingInSight(Game):
    """Say whether a distance in [0, 1] is under a half, for 1. Some readings are a sentinel."""

    default_params = Params()

    def deal(self, key: jax.Array, params: Params) -> jax.Array:
        distance, luck = jax.random.uniform(key, (2, 1))
        return jnp.where(luck < params.chance, params.size, distance)

    def play(self, key: jax.Array, state: State, action: Any, params: Params) -> Turn:
        return Turn(state.board, 1.0 * (action == (state.board[0] < 0.5)))


class Seasons(Game):
    """Name the cue in two quarters of a long episode, and its opposite in the others: 1 at best."""

    default_params = Params(max_steps_in_episode=8000)

    def show(self, state: State, params: Params) -> jax.Array:
        return jnp.append(state.board, state.time / params.max_steps_in_episode)

    def play(self, key: jax.Array, state: State, action: Any, params: Params) -> Turn:
        steps = params.max_steps_in_episode
        wanted = (state.board[0] + 4 * state.time // steps) % 2
        return Turn(self.deal(key, params), (action == wanted) / steps)
