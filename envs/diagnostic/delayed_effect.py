"""Name a cue, wait through noisy steps that all look alike, then see the result and be paid.

After Harutyunyan et al. (2019). Only the first action matters, and no discount can tell its
result from the noise, because the noise comes first.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from envs.reading.task import NO_TIME_LIMIT


@struct.dataclass
class EnvParams(environment.EnvParams):
    noise: float = struct.field(default=2.0, metadata={"at_least": 0})
    length: int = struct.field(pytree_node=False, default=12, metadata={"at_least": 2})
    cues: int = struct.field(pytree_node=False, default=4, metadata={"at_least": 2})
    max_steps_in_episode: int = NO_TIME_LIMIT


@struct.dataclass
class EnvState(environment.EnvState):
    cue: jax.Array
    won: jax.Array


class DelayedEffect(environment.Environment):
    """The observation is one-hot: a cue, waiting, lost or won."""

    continuing = False

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def reset_env(self, key: jax.Array, params: EnvParams) -> tuple[jax.Array, EnvState]:
        cue = jax.random.randint(key, (), 0, params.cues, jnp.int32)
        state = EnvState(time=jnp.int32(0), cue=cue, won=jnp.bool(False))
        return self.get_obs(state, params), state

    def step_env(
        self, key: jax.Array, state: EnvState, action: Any, params: EnvParams
    ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict]:
        chooses, is_paid = state.time == 0, state.time == params.length - 1
        won = jnp.where(chooses, action == state.cue, state.won)
        noise = jnp.where(chooses, 0, params.noise * jax.random.normal(key))
        state = EnvState(time=state.time + 1, cue=state.cue, won=won)
        reward = jnp.where(is_paid, won, noise)
        return self.get_obs(state, params), state, reward, is_paid, {"success": won}

    def get_obs(self, state: EnvState, params: Any = None, key: Any = None) -> jax.Array:
        later = params.cues + (state.time >= params.length - 1) * (1 + state.won)
        return jax.nn.one_hot(jnp.where(state.time == 0, state.cue, later), params.cues + 3)

    def action_space(self, params: EnvParams) -> spaces.Discrete:
        return spaces.Discrete(params.cues)

    def observation_space(self, params: EnvParams) -> spaces.Box:
        return spaces.Box(0, 1, (params.cues + 3,))
