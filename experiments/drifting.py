"""Tasks in which a feature's spread grows far past that of an episode's first steps."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class State(environment.EnvState):
    obs: jax.Array


class Drifting(environment.Environment):
    """It ends only at its time limit. A subclass gives `start`, and `move` with its reward."""

    steps, features, actions = 400, 6, 2

    def start(self, key: jax.Array) -> jax.Array:
        raise NotImplementedError

    def move(self, obs: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        raise NotImplementedError

    @property
    def default_params(self) -> environment.EnvParams:
        return environment.EnvParams(max_steps_in_episode=self.steps)

    def reset_env(self, key: jax.Array, params: Any) -> tuple[jax.Array, State]:
        obs = self.start(key)
        return obs, State(jnp.int32(0), obs)

    def step_env(self, key: jax.Array, state: State, action: Any, params: Any) -> Any:
        obs, reward = self.move(state.obs, action)
        return obs, State(state.time + 1, obs), reward, jnp.bool(False), {}

    def action_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-1, 1, (self.actions,))

    def observation_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-jnp.inf, jnp.inf, (self.features,))


class PointMass(Drifting):
    """Accelerate to a goal in a plane with no walls or friction. The cost is the distance."""

    def start(self, key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, (6,), minval=-1, maxval=1).at[2:4].set(0)

    def move(self, obs: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        velocity, goal = obs[2:4] + 0.1 * action, obs[4:]
        place = obs[:2] + 0.1 * velocity
        return jnp.hstack([place, velocity, goal]), -jnp.linalg.norm(place - goal)


class SparsePointMass(PointMass):
    """It pays 1 a step within 0.5 of the goal."""

    def move(self, obs: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        obs, minus_distance = super().move(obs, action)
        return obs, 1.0 * (minus_distance > -0.5)


class Stock(Drifting):
    """Raise a stock, one unit a step, to a target of 50 to 200. Here the far values matter."""

    steps, features, actions = 500, 2, 1

    def start(self, key: jax.Array) -> jax.Array:
        return jnp.array([0, jax.random.uniform(key, minval=50, maxval=200)])

    def move(self, obs: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        return obs.at[0].add(action[0]), -abs(obs[0] - obs[1]) / 100
