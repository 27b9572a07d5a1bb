"""The IPG paper's SwitchStay: a continuing task of two states, the second paying 1 more."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment

from envs.tabular import NO_TIME_LIMIT, EnvState, Tables, TabularEnvironment

STAY, SWITCH = 0, 1
REWARD = ((1.0, -1.0), (2.0, 0.0))


@struct.dataclass
class EnvParams(environment.EnvParams):
    max_steps_in_episode: int = NO_TIME_LIMIT


class SwitchStay(TabularEnvironment):
    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def num_states(self, params: EnvParams) -> int:
        return 2

    def step_env(
        self, key: jax.Array, state: EnvState, action: Any, params: EnvParams
    ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict]:
        reward = jnp.asarray(REWARD)[state.position, action]
        obs, state = self.moved_to(state.position ^ (action == SWITCH), state)
        return obs, state, reward, jnp.bool(False), {}

    def tables(self, params: EnvParams) -> Tables:
        transition = jnp.stack([jnp.eye(2), 1 - jnp.eye(2)], axis=1)
        return Tables(transition, jnp.asarray(REWARD), self.start(params))
