"""Pricing a stock that is worthless after a deadline, after Gallego and van Ryzin (1994)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from envs.applied.counts import Counts, at_least

PRICES, CUSTOMERS = 10, 100


@struct.dataclass
class EnvParams(environment.EnvParams):
    stock: int = at_least(8, 1)
    mean_worth: float = at_least(3.0, 0)  # a customer's highest price is exponential
    max_steps_in_episode: int = at_least(50, 1, at_most=10_000)


class Pricing(Counts):
    """The counts are the stock and the days left. A day has a customer and a price of 1 to 10."""

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def sizes(self, params: EnvParams) -> tuple[int, ...]:
        return params.stock + 1, params.max_steps_in_episode + 1

    def start(self, params: EnvParams) -> Any:
        return params.stock, params.max_steps_in_episode

    def chances(self, params: EnvParams) -> jax.Array:
        return jnp.full(CUSTOMERS, 1 / CUSTOMERS)

    def move(self, counts: jax.Array, action: Any, luck: Any, params: EnvParams) -> tuple:
        (stock, days), price = counts, action + 1.0
        worth = -params.mean_worth * jnp.log((luck + 0.5) / CUSTOMERS)
        sold = (worth >= price) & (stock > 0)
        return jnp.stack([stock - sold, jnp.maximum(days - 1, 0)]), sold * price

    def action_space(self, params: EnvParams) -> spaces.Discrete:
        return spaces.Discrete(PRICES)
