"""Two tasks that need memory: one of a moment ago, and one of several items."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from envs.applied.counts import at_least
from envs.classic.cart_pole import CartPole


class BlindCartPole(CartPole):
    """CartPole-v1 that shows the cart's position and the pole's angle, and neither velocity."""

    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> jax.Array:
        return jnp.array([state.x, state.theta])

    def observation_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-jnp.inf, jnp.inf, (2,))


@struct.dataclass
class EnvState(environment.EnvState):
    items: jax.Array


@struct.dataclass
class EnvParams(environment.EnvParams):
    items: int = at_least(3, 1)
    symbols: int = at_least(4, 2)
    pause: int = at_least(2, 0)
    max_steps_in_episode: int = 1000


class Recall(environment.Environment):
    """Shows symbols, one a step. After a pause it pays 1 / `items` for each repeated in turn."""

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def reset_env(self, key: jax.Array, params: EnvParams) -> tuple[jax.Array, EnvState]:
        state = EnvState(time=0, items=jax.random.randint(key, (params.items,), 0, params.symbols))
        return self.get_obs(state, params), state

    def step_env(self, key: jax.Array, state: EnvState, action: Any, params: EnvParams) -> tuple:
        asked = state.time - params.items - params.pause
        reward = ((asked >= 0) & (action == state.items[asked])) / params.items
        state = state.replace(time=state.time + 1)
        return self.get_obs(state, params), state, reward, asked == params.items - 1, {}

    def get_obs(self, state: EnvState, params: EnvParams, key: Any = None) -> jax.Array:
        """The symbol on show, if any, and the step."""
        shown = jax.nn.one_hot(state.items[state.time], params.symbols) * (
            state.time < params.items
        )
        return jnp.append(shown, jax.nn.one_hot(state.time, 2 * params.items + params.pause))

    def action_space(self, params: EnvParams) -> spaces.Discrete:
        return spaces.Discrete(params.symbols)

    def observation_space(self, params: EnvParams) -> spaces.Box:
        return spaces.Box(0, 1, (params.symbols + 2 * params.items + params.pause,))
