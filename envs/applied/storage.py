"""Storing a commodity whose price wanders about its mean, after Secomandi (2010)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

from envs.applied.counts import Counts, at_least
from envs.reading.task import NO_TIME_LIMIT

PRICES, LOWEST_PRICE, DRAWS = 21, 20, 40


@struct.dataclass
class EnvParams(environment.EnvParams):
    capacity: int = at_least(10, 1)
    rate: int = at_least(2, 1)  # the most units in or out at a step
    fee: float = at_least(0.5, 0)  # for each unit moved
    max_steps_in_episode: int = NO_TIME_LIMIT


class Storage(Counts):
    """The counts are the stock, and the price less 20. Action 0 sells the most, the last buys."""

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def sizes(self, params: EnvParams) -> tuple[int, ...]:
        return params.capacity + 1, PRICES

    def start(self, params: EnvParams) -> Any:
        return 0, PRICES // 2

    def chances(self, params: EnvParams) -> jax.Array:
        return jnp.full(DRAWS, 1 / DRAWS)

    def move(self, counts: jax.Array, action: Any, luck: Any, params: EnvParams) -> tuple:
        stock, price = counts
        bought = jnp.clip(action - params.rate, -stock, params.capacity - stock)
        # In tenths: a pull of a tenth of the way to the mean, and a shock of up to ±4.
        shock = jnp.asarray(np.linspace(-39, 39, DRAWS).round(), price.dtype)[luck]
        later = jnp.clip((9 * price + PRICES // 2 + shock + 5) // 10, 0, PRICES - 1)
        reward = -bought * (LOWEST_PRICE + price) - params.fee * jnp.abs(bought)
        return jnp.stack([stock + bought, later]), reward

    def action_space(self, params: EnvParams) -> spaces.Discrete:
        return spaces.Discrete(2 * params.rate + 1)
