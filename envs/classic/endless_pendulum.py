"""gymnax's Pendulum with no time limit: swing it up once, and hold it there."""

from typing import Any

import jax
from flax import struct
from gymnax.environments.classic_control import pendulum

from envs.reading.task import NO_TIME_LIMIT


@struct.dataclass
class EnvParams(pendulum.EnvParams):
    max_steps_in_episode: int = NO_TIME_LIMIT
    reward_offset: float = 0.0


class EndlessPendulum(pendulum.Pendulum):
    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def step_env(self, key: jax.Array, state: Any, action: Any, params: EnvParams) -> tuple:
        obs, state, reward, *rest = super().step_env(key, state, action, params)
        # The angle would otherwise wind up until float32 could not resolve a step.
        state = state.replace(theta=pendulum.angle_normalize(state.theta))
        return obs, state, reward + params.reward_offset, *rest
