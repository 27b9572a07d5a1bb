"""Access-Control (Sutton and Barto, example 10.2): serve the next customer, or turn them away."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment

from envs.tabular import NO_TIME_LIMIT, EnvState, Tables, TabularEnvironment

REJECT, ACCEPT = 0, 1
PAYMENTS = (1.0, 2.0, 4.0, 8.0)


@struct.dataclass
class EnvParams(environment.EnvParams):
    max_steps_in_episode: int = NO_TIME_LIMIT
    servers: int = struct.field(pytree_node=False, default=10, metadata={"at_least": 1})
    free_chance: float = struct.field(default=0.06, metadata={"at_least": 0, "at_most": 1})
    reward_offset: float = 0.0


class AccessControl(TabularEnvironment):
    """The state is 4 × the busy servers, plus the index of what the customer pays."""

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def num_states(self, params: EnvParams) -> int:
        return (params.servers + 1) * len(PAYMENTS)

    def step_env(
        self, key: jax.Array, state: EnvState, action: Any, params: EnvParams
    ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict]:
        busy, reward = _serve(state.position, action, params)
        draws = jax.random.uniform(key, (params.servers + 1,))
        busy = ((draws[1:] >= params.free_chance) & (jnp.arange(params.servers) < busy)).sum()
        customer = (draws[0] * len(PAYMENTS)).astype(int)
        obs, state = self.moved_to(busy * len(PAYMENTS) + customer, state)
        return obs, state, reward, jnp.bool(False), {}

    def tables(self, params: EnvParams) -> Tables:
        states, counts = jnp.arange(self.num_states(params)), np.arange(params.servers + 1)
        busy, reward = _serve(states[:, None], jnp.arange(2), params)
        ways = np.array([[float(math.comb(n, k)) for k in counts] for n in counts])
        freed = np.maximum(counts[:, None] - counts, 0)
        stay = ways * (1 - params.free_chance) ** counts * params.free_chance**freed
        transition = jnp.repeat(jnp.asarray(stay)[busy], len(PAYMENTS), axis=-1) / len(PAYMENTS)
        return Tables(transition, reward, self.start(params))


def _serve(position: jax.Array, action: Any, params: EnvParams) -> tuple[jax.Array, jax.Array]:
    busy, customer = jnp.divmod(position, len(PAYMENTS))
    served = (action == ACCEPT) & (busy < params.servers)
    return busy + served, served * jnp.asarray(PAYMENTS)[customer] + params.reward_offset
