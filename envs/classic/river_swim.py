"""RiverSwim (Strehl and Littman, 2008), with the chances and rewards of Osband et al. (2013)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment

from envs.tabular import NO_TIME_LIMIT, EnvState, Tables, TabularEnvironment

LEFT, RIGHT = 0, 1
# Swimming right, the chances of being swept back, of staying and of advancing.
AT_THE_BANK, MIDSTREAM, AT_THE_SOURCE = (0.0, 0.4, 0.6), (0.05, 0.6, 0.35), (0.4, 0.6, 0.0)


@struct.dataclass
class EnvParams(environment.EnvParams):
    max_steps_in_episode: int = NO_TIME_LIMIT
    length: int = struct.field(pytree_node=False, default=6, metadata={"at_least": 2})
    bank_reward: float = 0.005
    source_reward: float = 1.0
    reward_offset: float = 0.0


class RiverSwim(TabularEnvironment):
    """Drifting left always works, and pays a little at the bank. The source pays for swimming."""

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def num_states(self, params: EnvParams) -> int:
        return params.length

    def step_env(
        self, key: jax.Array, state: EnvState, action: Any, params: EnvParams
    ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict]:
        chances, reward = _rules(state.position, action, params)
        move = (jax.random.uniform(key) >= jnp.cumsum(chances)[:2]).sum() - 1
        obs, state = self.moved_to(jnp.clip(state.position + move, 0, params.length - 1), state)
        return obs, state, reward, jnp.bool(False), {}

    def tables(self, params: EnvParams) -> Tables:
        states = jnp.arange(params.length)
        rules = jnp.vectorize(lambda s, a: _rules(s, a, params), signature="(),()->(3),()")
        chances, reward = rules(states[:, None], jnp.arange(2))
        reached = jnp.clip(states[:, None] + jnp.arange(-1, 2), 0, params.length - 1)
        transition = (chances[..., None] * jax.nn.one_hot(reached, params.length)[:, None]).sum(2)
        return Tables(transition, reward, self.start(params))


def _rules(position: jax.Array, action: Any, params: EnvParams) -> tuple[jax.Array, jax.Array]:
    at_bank, at_source, swims = position == 0, position == params.length - 1, action == RIGHT
    current = jnp.asarray([AT_THE_BANK, MIDSTREAM, AT_THE_SOURCE])[1 - at_bank + at_source]
    reward = jnp.where(swims, at_source * params.source_reward, at_bank * params.bank_reward)
    return jnp.where(swims, current, jnp.array([1.0, 0.0, 0.0])), reward + params.reward_offset
