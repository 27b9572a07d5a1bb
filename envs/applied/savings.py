"""Consumption and saving at a risky return, as solved by Samuelson (1969)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

from envs.applied.counts import at_least
from envs.applied.smooth import Smooth


@struct.dataclass
class EnvParams(environment.EnvParams):
    growth: float = 0.02  # the mean of the return's logarithm
    risk: float = at_least(0.15, 0)  # and its deviation
    max_steps_in_episode: int = 40


class Savings(Smooth):
    """The levels are wealth and the years left. Consuming a share of wealth pays its root."""

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def start(self, params: EnvParams) -> Any:
        return [1.0, params.max_steps_in_episode]

    def move(self, key: jax.Array, levels: jax.Array, action: Any, params: EnvParams) -> tuple:
        wealth, years = levels
        consumed = action[0] * wealth
        gain = jnp.exp(params.growth + params.risk * jax.random.normal(key))
        return jnp.stack([(wealth - consumed) * gain, years - 1]), jnp.sqrt(consumed)

    def action_space(self, params: EnvParams) -> spaces.Box:
        return spaces.Box(0, 1, (1,))

    def _worth(self, years: Any, params: EnvParams) -> Any:
        """k, where the best return from a wealth of w is √(k·w). The best share is 1/k."""
        ratio = np.exp(params.growth + params.risk**2 / 4)  # E[√gain]²
        return years if ratio == 1 else (ratio**years - 1) / (ratio - 1)

    def rule(self, obs: jax.Array, params: EnvParams) -> jax.Array:
        return 1 / self._worth(obs[1:], params)

    def best_score(self, params: EnvParams) -> float:
        return float(np.sqrt(self._worth(params.max_steps_in_episode, params)))
