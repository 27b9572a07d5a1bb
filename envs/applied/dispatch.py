"""Sending jobs to servers of different speeds, after the load balancer of Mao et al. (2019)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

from envs.applied.counts import at_least
from envs.reading.task import NO_TIME_LIMIT

TAIL = 2.5  # a job's size is Pareto, with a mean of 1


@struct.dataclass
class EnvParams(environment.EnvParams):
    servers: int = at_least(4, 2)
    load: float = at_least(0.7, 0.01)  # the work that arrives, as a share of all the speeds
    longest_wait: float = at_least(100.0, 0)  # a queue sheds work beyond this
    max_steps_in_episode: int = NO_TIME_LIMIT


@struct.dataclass
class EnvState(environment.EnvState):
    size: jax.Array
    waits: jax.Array


def speeds(servers: int) -> np.ndarray:
    return np.linspace(0.25, 1, servers)


class Dispatch(environment.Environment):
    """A step is one job. It sees its size and each queue's wait, and costs its time to finish."""

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def reset_env(self, key: jax.Array, params: EnvParams) -> tuple[jax.Array, EnvState]:
        state = EnvState(time=jnp.int32(0), size=jnp.ones(()), waits=jnp.zeros(params.servers))
        return self.get_obs(state), state

    def step_env(self, key: jax.Array, state: EnvState, action: Any, params: EnvParams) -> tuple:
        speed, (gap, log_size) = speeds(params.servers), jax.random.exponential(key, (2,))
        chosen = jax.nn.one_hot(action, params.servers)
        finish = state.waits + chosen * state.size / speed
        waits = jnp.clip(finish - gap / (params.load * speed.sum()), 0, params.longest_wait)
        size = jnp.exp(log_size / TAIL) * (TAIL - 1) / TAIL
        state = EnvState(time=state.time + 1, size=size, waits=waits)
        return self.get_obs(state), state, -(chosen * finish).sum(), jnp.bool(False), {}

    def get_obs(self, state: EnvState, params: Any = None, key: Any = None) -> jax.Array:
        return jnp.append(state.size, state.waits)

    def action_space(self, params: EnvParams) -> spaces.Discrete:
        return spaces.Discrete(params.servers)

    def observation_space(self, params: EnvParams) -> spaces.Box:
        return spaces.Box(0, jnp.inf, (params.servers + 1,))


def soonest_finish(obs: jax.Array) -> jax.Array:
    """The rule that sends each job where it would finish first."""
    return jnp.argmin(obs[..., 1:] + obs[..., :1] / speeds(obs.shape[-1] - 1), axis=-1)
