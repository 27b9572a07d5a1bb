"""Ordinary problems on which common defaults of PPO fail with no error."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from envs.applied import lost_sales


@struct.dataclass
class State(environment.EnvState):
    cue: jax.Array


class Wage(environment.Environment):
    """One step, which pays 10, and 1 more for naming the cue. A third feature never varies."""

    @property
    def default_params(self) -> environment.EnvParams:
        return environment.EnvParams(max_steps_in_episode=1)

    def get_obs(self, state: State, params: Any = None, key: Any = None) -> jax.Array:
        return jnp.array([1 - state.cue, state.cue, 9.81])

    def pay(self, cue: jax.Array, action: Any) -> jax.Array:
        return 10.0 + (action == cue)

    def reset_env(self, key: jax.Array, params: Any) -> tuple[jax.Array, State]:
        state = State(time=jnp.int32(0), cue=jax.random.randint(key, (), 0, 2))
        return self.get_obs(state), state

    def step_env(self, key: jax.Array, state: State, action: Any, params: Any) -> Any:
        return self.get_obs(state), state, self.pay(state.cue, action), jnp.bool(True), {}

    def action_space(self, params: Any) -> Any:
        return spaces.Discrete(2)

    def observation_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-jnp.inf, jnp.inf, (3,))


class SpareMotor(Wage):
    """Set the first motor to ±0.5, by the cue. The second does nothing. The best return is 1."""

    def pay(self, cue: jax.Array, action: Any) -> jax.Array:
        return 1 - jnp.abs(action[0] - (cue - 0.5))

    def action_space(self, params: Any) -> Any:
        return spaces.Box(-1.0, 1.0, (2,))


class Inventory(lost_sales.LostSales):
    """Episodes of 100 steps, whose end `step_env` reports. A base stock costs 5.2 a step."""

    @property
    def default_params(self) -> lost_sales.EnvParams:
        sizes = {"max_order": 20, "max_stock": 2000, "max_steps_in_episode": 100}
        return lost_sales.EnvParams(penalty=4.0, **sizes)

    def start(self, params: Any) -> Any:
        return [8] + [4] * (params.lead_time - 1)

    def step_env(self, key: jax.Array, state: Any, action: Any, params: Any) -> Any:
        obs, state, reward, _, info = super().step_env(key, state, action, params)
        return obs, state, reward, state.time >= params.max_steps_in_episode, info
