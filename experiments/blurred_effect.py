"""A task of DelayedEffect's kind as another user might write it, to see that nothing hangs on ours.

It is longer, has three cues, and shows a dense code with noise in it, beside the time.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces

from envs.delayed_effect import DelayedEffect, EnvParams, EnvState

CODE_SIZE, BLUR = 10, 0.3


class BlurredEffect(DelayedEffect):
    @property
    def default_params(self) -> EnvParams:
        return EnvParams(length=20, cues=3, noise=1.5)

    def reset_env(self, key: jax.Array, params: EnvParams) -> tuple[jax.Array, EnvState]:
        obs, state = super().reset_env(key, params)
        return self._blurred(key, obs, state, params), state

    def step_env(self, key: jax.Array, state: EnvState, action: Any, params: EnvParams) -> Any:
        obs, state, *outcome = super().step_env(key, state, action, params)
        return self._blurred(key, obs, state, params), state, *outcome

    def observation_space(self, params: EnvParams) -> spaces.Box:
        return spaces.Box(-jnp.inf, jnp.inf, (CODE_SIZE + 1,))

    def _blurred(self, key: jax.Array, obs: jax.Array, state: EnvState, params: Any) -> jax.Array:
        codes = np.random.default_rng(0).normal(size=(len(obs), CODE_SIZE))
        blur = BLUR * jax.random.normal(jax.random.fold_in(key, 1), (CODE_SIZE,))
        return jnp.append(obs @ codes + blur, state.time / params.length)
