"""A linear system with noise and a quadratic cost, which Riccati's equation solves."""

from typing import Any

import jax
import numpy as np
import scipy.linalg
from flax import struct
from gymnax.environments import environment, spaces

from envs.applied.counts import at_least
from envs.applied.smooth import Smooth
from envs.reading.task import NO_TIME_LIMIT

STEP = 0.2  # seconds
# Three masses in a row, on springs with a little friction. Only the outer two can be pushed.
SPRINGS = np.array([[-2, 1, 0], [1, -2, 1], [0, 1, -2]])
_RATES = np.block([[np.zeros((3, 3)), np.eye(3)], [SPRINGS, -0.05 * np.eye(3)]])
DRIFT = scipy.linalg.expm(STEP * _RATES)
PUSH = STEP * np.eye(6)[:, [3, 5]]
MOST_PUSH = 5  # the optimal rule almost never asks for more


@struct.dataclass
class EnvParams(environment.EnvParams):
    noise: float = at_least(0.1, 0)  # the deviation that a step adds to each level
    effort: float = at_least(0.5, 0)  # the cost of a squared push, beside 1 for a squared level
    max_steps_in_episode: int = NO_TIME_LIMIT


class Regulator(Smooth):
    """The levels are the three positions, and then the velocities."""

    continuing = True

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def start(self, params: EnvParams) -> Any:
        return [0.0] * 6

    def move(self, key: jax.Array, levels: jax.Array, action: Any, params: EnvParams) -> tuple:
        later = (DRIFT * levels).sum(1) + (PUSH * action).sum(1)
        cost = (levels**2).sum() + params.effort * (action**2).sum()
        return later + params.noise * jax.random.normal(key, levels.shape), -cost

    def action_space(self, params: EnvParams) -> spaces.Box:
        return spaces.Box(-MOST_PUSH, MOST_PUSH, (2,))

    def riccati(self, params: EnvParams) -> tuple[np.ndarray, np.ndarray]:
        """P of the cost to go x·Px, and the gain K of the best push −Kx."""
        effort = params.effort * np.eye(2)
        to_go = scipy.linalg.solve_discrete_are(DRIFT, PUSH, np.eye(6), effort)
        return to_go, np.linalg.solve(effort + PUSH.T @ to_go @ PUSH, PUSH.T @ to_go @ DRIFT)

    def rule(self, obs: jax.Array, params: EnvParams) -> jax.Array:
        return -self.riccati(params)[1] @ obs

    def best_score(self, params: EnvParams) -> float:
        return -float(params.noise**2 * np.trace(self.riccati(params)[0]))
