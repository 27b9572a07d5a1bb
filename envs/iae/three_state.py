"""The four three-state MDPs of the IAE paper's table 1.

The paper gives Markov chains and no actions. Here the action matters in state 1 only: action 0
takes row 0 of the chain, and action 1 the row that makes the uniform policy follow row 1.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment

from envs.tabular import EnvState, Tables, TabularEnvironment

CONNECTED = np.array([[0.2, 0.5, 0.3], [0.5, 0.3, 0.2], [0.2, 0.2, 0.6]])
ISOLATED = np.array([[0.9, 0.05, 0.05], [0.45, 0.1, 0.45], [0.05, 0.05, 0.9]])


@struct.dataclass
class EnvParams(environment.EnvParams):
    reward_spread: float = 1.0  # the states pay 2 + spread, 2 and 2 - spread
    connected: bool = struct.field(pytree_node=False, default=True)
    max_steps_in_episode: int = 20


class ThreeState(TabularEnvironment):
    first_state = 1

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def num_states(self, params: EnvParams) -> int:
        return 3

    def step_env(
        self, key: jax.Array, state: EnvState, action: Any, params: EnvParams
    ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict]:
        tables = self.tables(params)
        reward = tables.reward[state.position, action]
        position = jax.random.choice(key, 3, p=tables.transition[state.position, action])
        obs, state = self.moved_to(position, state)
        return obs, state, reward, state.time >= params.max_steps_in_episode, {}

    def tables(self, params: EnvParams) -> Tables:
        chain = CONNECTED if params.connected else ISOLATED
        transition = np.stack([chain, chain], axis=1)
        transition[1] = chain[0], 2 * chain[1] - chain[0]
        reward = 2 + params.reward_spread * jnp.array([[1.0, 1.0], [0.0, 0.0], [-1.0, -1.0]])
        return Tables(jnp.asarray(transition), reward, self.start(params))
