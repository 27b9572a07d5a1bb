"""Inventory with real orders, a lead time and backlogs, where a base-stock rule is optimal."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from jax.scipy.stats import norm

from envs.applied.counts import at_least
from envs.applied.smooth import Smooth
from envs.reading.task import NO_TIME_LIMIT

MEAN_DEMAND, MOST_ORDER, MOST_LEVEL = 10.0, 25.0, 100.0


@struct.dataclass
class EnvParams(environment.EnvParams):
    lead_time: int = at_least(3, 1)
    penalty: float = at_least(9.0, 0)  # a step, for a unit that is owed
    holding: float = at_least(1.0, 0)  # and for one that is left over
    spread: float = at_least(2.5, 0, at_most=MEAN_DEMAND / 4)  # of a normal demand
    max_steps_in_episode: int = NO_TIME_LIMIT


class Inventory(Smooth):
    """The levels are the stock, less what is owed, and then the orders on their way."""

    continuing = True

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def start(self, params: EnvParams) -> Any:
        return [MEAN_DEMAND] * params.lead_time

    def move(self, key: jax.Array, levels: jax.Array, action: Any, params: EnvParams) -> tuple:
        left = levels[0] - MEAN_DEMAND - params.spread * jax.random.normal(key)
        cost = jnp.maximum(params.holding * left, -params.penalty * left)
        coming = jnp.append(levels[1:], action)
        return coming.at[0].add(left.clip(-MOST_LEVEL, MOST_LEVEL)), -cost

    def action_space(self, params: EnvParams) -> spaces.Box:
        return spaces.Box(0, MOST_ORDER, (1,))

    def _newsvendor(self, params: EnvParams) -> tuple[Any, Any]:
        """The deviation of the demand that an order must meet, and how many of those to hold."""
        deviation = params.spread * (params.lead_time + 1) ** 0.5
        return deviation, norm.ppf(params.penalty / (params.penalty + params.holding))

    def rule(self, obs: jax.Array, params: EnvParams) -> jax.Array:
        deviation, safety = self._newsvendor(params)
        return (params.lead_time + 1) * MEAN_DEMAND + safety * deviation - obs.sum(keepdims=True)

    def best_score(self, params: EnvParams) -> float:
        deviation, safety = self._newsvendor(params)
        return -float((params.penalty + params.holding) * deviation * norm.pdf(safety))
