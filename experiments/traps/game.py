"""The gymnax plumbing that the traps share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class State(environment.EnvState):
    board: jax.Array


class Turn(NamedTuple):
    board: Any
    reward: Any
    ends: Any = False
    scores: dict[str, Any] = {}


class Game(environment.Environment):
    """The state is a vector of numbers, the board. A subclass gives `play`."""

    actions = 2

    def deal(self, key: jax.Array, params: Any) -> jax.Array:
        """The first board: by default, a cue of 0 or 1."""
        return jax.random.bernoulli(key, shape=(1,)).astype(float)

    def play(self, key: jax.Array, state: State, action: Any, params: Any) -> Turn:
        raise NotImplementedError

    def show(self, state: State, params: Any) -> jax.Array:
        return state.board

    def reset_env(self, key: jax.Array, params: Any) -> tuple[jax.Array, State]:
        state = State(jnp.int32(0), self.deal(key, params))
        return self.show(state, params), state

    def step_env(self, key: jax.Array, state: State, action: Any, params: Any) -> tuple:
        turn = self.play(key, state, action, params)
        state = State(state.time + 1, turn.board)
        return self.show(state, params), state, turn.reward, turn.ends, turn.scores

    def action_space(self, params: Any) -> Any:
        return spaces.Discrete(self.actions)

    def observation_space(self, params: Any) -> Any:
        obs, _ = jax.eval_shape(lambda: self.reset_env(jax.random.key(0), params))
        return spaces.Box(-jnp.inf, jnp.inf, obs.shape)
