"""Stock that spoils at a fixed age and is sold oldest first, after Nahmias (1975)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from envs.applied.counts import Counts, at_least, poisson
from envs.reading.task import NO_TIME_LIMIT

MOST_DEMAND = 24


@struct.dataclass
class EnvParams(environment.EnvParams):
    lifetime: int = at_least(3, 1)
    demand: float = at_least(4.0, 0, at_most=MOST_DEMAND / 3)  # the mean of a Poisson
    # Each cost is for one unit.
    price: float = at_least(3.0, 0)
    penalty: float = at_least(9.0, 0)
    waste: float = at_least(7.0, 0)
    holding: float = at_least(1.0, 0)
    max_order: int = at_least(10, 1)
    max_steps_in_episode: int = NO_TIME_LIMIT


class Perishable(Counts):
    """The counts are the stock of each age, the oldest first. An order arrives the next day."""

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def sizes(self, params: EnvParams) -> tuple[int, ...]:
        return (params.max_order + 1,) * params.lifetime

    def start(self, params: EnvParams) -> Any:
        return [0] * params.lifetime

    def chances(self, params: EnvParams) -> jax.Array:
        return poisson(params.demand, MOST_DEMAND)

    def move(self, counts: jax.Array, action: Any, luck: Any, params: EnvParams) -> tuple:
        left = jnp.clip(jnp.cumsum(counts) - luck, 0, counts)
        cost = params.price * action + params.penalty * jnp.maximum(luck - counts.sum(), 0)
        cost += params.waste * left[0] + params.holding * left[1:].sum()
        return jnp.append(left[1:], action), -cost

    def action_space(self, params: EnvParams) -> spaces.Discrete:
        return spaces.Discrete(params.max_order + 1)
