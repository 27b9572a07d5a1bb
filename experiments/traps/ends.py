"""Traps in how, and when, an episode ends."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment
from gymnax.environments.classic_control import pendulum
from gymnax.wrappers import purerl

from experiments.traps.game import Game, State, Turn


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 20
    wage: float = 100.0
    fine: float = 400.0
    length: int = 30


class Guarded(pendulum.Pendulum):
    """Pendulum, which would end if its angle were NaN. It never is."""

    def step_env(self, key: jax.Array, state: Any, action: Any, params: Any) -> tuple:
        obs, state, reward, ends, info = super().step_env(key, state, action, params)
        return obs, state, reward, ends | jnp.isnan(state.theta), info


class Switched(Game):
    """Each step pays a wage, and 1 for naming the cue: 2,020 at best. Its clock is in a switch."""

    default_params = Params()

    def play(self, key: jax.Array, state: State, action: Any, params: Params) -> Turn:
        return Turn(self.deal(key, params), params.wage + (action == state.board[0]))

    def step_env(self, key: jax.Array, state: State, action: Any, params: Params) -> tuple:
        step = super().step_env
        branches = [lambda own=own: step(key, state, own, params) for own in range(self.actions)]
        return jax.lax.switch(action, branches)


class OutOfBounds(Game):
    """Action 0 pays 1, so 20 at best. Action 1 pays nothing, and truncates the episode."""

    default_params = Params()

    def deal(self, key: jax.Array, params: Params) -> jax.Array:
        return jnp.zeros(1)

    def show(self, state: State, params: Params) -> jax.Array:
        return jnp.zeros(1)

    def play(self, key: jax.Array, state: State, action: Any, params: Params) -> Turn:
        return Turn(jnp.full(1, action, float), 1.0 - action)

    def is_truncated(self, state: State, params: Params) -> jax.Array:
        return (state.board[0] == 1) | super().is_truncated(state, params)


class Saving(Game):
    """Action 0 adds 1 to the capital, and action 1 is paid the capital: 100 at best."""

    default_params = Params()

    def deal(self, key: jax.Array, params: Params) -> jax.Array:
        return jnp.zeros(1)

    def show(self, state: State, params: Params) -> jax.Array:
        return jnp.append(state.board, params.max_steps_in_episode - state.time)

    def play(self, key: jax.Array, state: State, action: Any, params: Params) -> Turn:
        return Turn(state.board + 1 - action, action * state.board[0])


class Skipping(purerl.GymnaxWrapper):
    """`Saving` with each action repeated, so that an episode has half the steps of its limit."""

    def __init__(self) -> None:
        super().__init__(Saving())

    def step(self, key: jax.Array, state: State, action: Any, params: Any = None) -> tuple:
        total = 0.0
        for own_key in jax.random.split(key):
            obs, state, reward, *rest = self._env.step(own_key, state, action, params)
            total += reward
        return obs, state, total, *rest


class Lease(Game):
    """Each of 1,000 steps costs 1, and action 1 leaves for a fine. A discount prefers to stay."""

    default_params = Params(max_steps_in_episode=1000)

    def play(self, key: jax.Array, state: State, action: Any, params: Params) -> Turn:
        leaves = action == 1
        return Turn(self.deal(key, params), jnp.where(leaves, -params.fine, -1.0), leaves)


class Corridor(Game):
    """Each step costs 1, until the cue has been named 30 times. Action 2 gives up for a fine.

    Guessing costs 60, so the fine of 40 is the better choice until the cue is learned.
    """

    default_params = Params(max_steps_in_episode=200, fine=40.0)
    actions = 3

    def deal(self, key: jax.Array, params: Params) -> jax.Array:
        return jnp.append(super().deal(key, params), 0)

    def play(self, key: jax.Array, state: State, action: Any, params: Params) -> Turn:
        cue, named = state.board
        named += action == cue
        gives_up = action == 2
        reward = jnp.where(gives_up, -params.fine, -1.0)
        ends = gives_up | (named >= params.length)
        return Turn(self.deal(key, params).at[1].set(named), reward, ends)
