"""The IPG paper's AdaptChain: left pays -1, right pays 0, and leaving on the right pays 10."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment

from envs.tabular import NO_TIME_LIMIT, EnvState, Tables, TabularEnvironment

LEFT, RIGHT = 0, 1


@struct.dataclass
class EnvParams(environment.EnvParams):
    left_reward: float = -1.0
    goal_reward: float = 10.0
    length: int = struct.field(pytree_node=False, default=50, metadata={"at_least": 1})
    max_steps_in_episode: int = NO_TIME_LIMIT


class AdaptChain(TabularEnvironment):
    continuing = False  # random play may never reach the end of a long chain

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def num_states(self, params: EnvParams) -> int:
        return params.length

    def step_env(
        self, key: jax.Array, state: EnvState, action: Any, params: EnvParams
    ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict]:
        position = state.position + jnp.where(action == RIGHT, 1, -1)
        terminated = position == params.length
        reward = jnp.where(action == RIGHT, params.goal_reward * terminated, params.left_reward)
        obs, state = self.moved_to(jnp.clip(position, 0, params.length - 1), state)
        return obs, state, reward, terminated, {}

    def tables(self, params: EnvParams) -> Tables:
        left = jnp.eye(params.length, k=-1).at[0, 0].set(1)
        right = jnp.eye(params.length, k=1)
        reward = jnp.zeros((params.length, 2)).at[:, LEFT].set(params.left_reward)
        reward = reward.at[-1, RIGHT].set(params.goal_reward)
        return Tables(jnp.stack([left, right], axis=1), reward, self.start(params))
