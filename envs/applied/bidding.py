"""First-price auctions. Winning is a step in the bid, so the reward's derivative misleads."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from envs.applied.counts import at_least
from envs.applied.smooth import Smooth


@struct.dataclass
class EnvParams(environment.EnvParams):
    rivals: int = at_least(2, 1)
    max_steps_in_episode: int = 50


class Bidding(Smooth):
    """The level is what an item is worth. That, and each rival's bid, is uniform on [0, 1]."""

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def start(self, params: EnvParams) -> Any:
        return [0.0]

    def move(self, key: jax.Array, levels: jax.Array, action: Any, params: EnvParams) -> tuple:
        draws = jax.random.uniform(key, (1 + params.rivals,))
        wins = action[0] > draws[1:].max()
        return draws[:1], jnp.where(wins, levels[0] - action[0], 0)

    def action_space(self, params: EnvParams) -> spaces.Box:
        return spaces.Box(0, 1, (1,))

    def rule(self, obs: jax.Array, params: EnvParams) -> jax.Array:
        return obs * params.rivals / (params.rivals + 1)

    def best_score(self, params: EnvParams) -> float:
        """The first item is worth nothing."""
        rivals = params.rivals
        each = (rivals / (rivals + 1)) ** rivals / (rivals + 1) / (rivals + 2)
        return (params.max_steps_in_episode - 1) * each
