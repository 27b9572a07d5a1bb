"""Hedging a call option that has been sold, with the rule of Black and Scholes (1973)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from jax.scipy.stats import norm

from envs.applied.counts import at_least
from envs.applied.smooth import Smooth

STRIKE = 100.0


@struct.dataclass
class EnvParams(environment.EnvParams):
    volatility: float = at_least(0.01, 1e-4)  # a day
    fee: float = at_least(0.001, 0)  # as a share of a trade's value
    max_steps_in_episode: int = 30


class Hedging(Smooth):
    """The levels are the price, the shares held, the gains so far and the days left.

    The action is the shares to hold. Each trade costs its fee, and the last day costs the square of
    what the premium and the gains miss the option's payment by.
    """

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def start(self, params: EnvParams) -> Any:
        return [STRIKE, 0.0, 0.0, params.max_steps_in_episode]

    def move(self, key: jax.Array, levels: jax.Array, action: Any, params: EnvParams) -> tuple:
        price, held, gains, days = levels
        shares, volatility = action[0], params.volatility
        later = price * jnp.exp(volatility * jax.random.normal(key) - volatility**2 / 2)
        gains += shares * (later - price)
        premium = STRIKE * (2 * norm.cdf(volatility * params.max_steps_in_episode**0.5 / 2) - 1)
        miss = premium + gains - jnp.maximum(later - STRIKE, 0)
        cost = params.fee * price * jnp.abs(shares - held) + (days == 1) * miss**2
        return jnp.stack([later, shares, gains, days - 1]), -cost

    def action_space(self, params: EnvParams) -> spaces.Box:
        return spaces.Box(0, 1, (1,))

    def rule(self, obs: jax.Array, params: EnvParams) -> jax.Array:
        """It ignores the fee, so it is not quite the optimum."""
        deviation = params.volatility * jnp.sqrt(obs[3:])
        return norm.cdf(jnp.log(obs[0] / STRIKE) / deviation + deviation / 2)
