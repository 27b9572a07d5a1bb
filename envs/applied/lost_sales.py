"""Inventory control with lost sales and a lead time: the test bed of Zipkin (2008)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from envs.applied.counts import Counts, at_least, poisson
from envs.reading.task import NO_TIME_LIMIT

MOST_DEMAND = 40


@struct.dataclass
class EnvParams(environment.EnvParams):
    lead_time: int = at_least(4, 1)
    penalty: float = at_least(9.0, 0)  # for a unit of demand that is lost
    holding: float = at_least(1.0, 0)  # for a unit that is left over
    demand: float = at_least(5.0, 0, at_most=MOST_DEMAND / 2)  # the mean of a Poisson
    max_order: int = at_least(12, 1)
    max_stock: int = at_least(60, 1)  # what does not fit is thrown away
    max_steps_in_episode: int = NO_TIME_LIMIT


class LostSales(Counts):
    """The counts are the stock, and then the orders on their way, the soonest first."""

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def sizes(self, params: EnvParams) -> tuple[int, ...]:
        return params.max_stock + 1, *[params.max_order + 1] * (params.lead_time - 1)

    def start(self, params: EnvParams) -> Any:
        return [0] * params.lead_time

    def chances(self, params: EnvParams) -> jax.Array:
        return poisson(params.demand, MOST_DEMAND)

    def move(self, counts: jax.Array, action: Any, luck: Any, params: EnvParams) -> tuple:
        left, lost = jnp.maximum(counts[0] - luck, 0), jnp.maximum(luck - counts[0], 0)
        coming = jnp.append(counts[1:], action)
        counts = jnp.append(jnp.minimum(left + coming[0], params.max_stock), coming[1:])
        return counts, -params.holding * left - params.penalty * lost

    def action_space(self, params: EnvParams) -> spaces.Discrete:
        return spaces.Discrete(params.max_order + 1)

    def action_values(self, values: jax.Array, params: EnvParams) -> jax.Array:
        """Demand meets only the stock and the next delivery, so one small table serves."""
        chances, size = self.chances(params), params.max_stock + 1

        def outcome(stock: jax.Array, delivery: jax.Array) -> tuple:
            move = jax.vmap(lambda luck: self.move(stock[None], delivery, luck, params))
            later, reward = move(jnp.arange(len(chances)))
            return jnp.zeros(size).at[later[:, 0]].add(chances), (chances * reward).sum()

        each = jax.vmap(jax.vmap(outcome, (None, 0)), (0, None))
        transition, reward = each(jnp.arange(size), jnp.arange(params.max_order + 1))
        later = transition @ values.reshape(size, -1)
        return (reward[..., None] + later).reshape(*values.shape, -1)


def base_stock(obs: jax.Array, level: Any, cap: Any) -> jax.Array:
    """Order up to `level`, counting what is on its way, but never more than `cap` at once."""
    return jnp.clip(level - obs.sum(-1), 0, cap).astype(int)
