"""Exact values, advantages and dependency factors of the grid, by dynamic programming.

A position is what a picture shows, numbered `agent * (cells + 1) + goal`; a goal of `cells` has
been reached. The picture shows no clock, so several results are averaged over it.
"""

import jax
import numpy as np

from envs.iae.pixel_grid import BLUE, MOVES, YELLOW, EnvParams, move, picture


def pictures(params: EnvParams) -> jax.Array:
    """[positions, height, width, 3]: the picture of every position, to tabulate a policy."""
    cells = params.size**2
    agent, goal = np.divmod(np.arange(cells * (cells + 1)), cells + 1)
    return jax.vmap(picture, (0, 0, None))(agent, goal, params)


def position_of(obs: jax.Array | np.ndarray, params: EnvParams) -> np.ndarray:
    """The position that each picture in `obs` [..., height, width, 3] shows."""
    cells = params.size**2
    corners = np.asarray(obs)[..., :: params.cell_pixels, :: params.cell_pixels, :]
    colours = corners.reshape(*corners.shape[:-3], cells, 3)
    is_goal = (colours == YELLOW).all(-1)
    goal = np.where(is_goal.any(-1), is_goal.argmax(-1), cells)
    return (colours == BLUE).all(-1).argmax(-1) * (cells + 1) + goal


class ExactGrid:
    """The grid under a policy [positions, actions], which defaults to the uniform one."""

    def __init__(self, params: EnvParams, policy: np.ndarray | None = None) -> None:
        self.params = params
        cells = params.size**2
        agent, goal = np.divmod(np.arange(cells * (cells + 1))[:, None], cells + 1)
        moved = np.asarray(move(agent, np.arange(len(MOVES)), params.size))
        arrived = moved == goal
        self.successor = moved * (cells + 1) + np.where(arrived, cells, goal)
        self.reward = np.where(arrived, 1.0, -params.step_penalty * (goal != cells))
        self.start = ((agent != goal) & (goal != cells))[:, 0] / (cells * (cells - 1))
        self.policy = np.full(moved.shape, 1 / len(MOVES)) if policy is None else policy

        one_round = [self.start]
        for _ in range(params.round_steps - 1):
            one_round.append(self._step_forward(one_round[-1]))
        # [time, positions]: the chance of each position at each step of an episode.
        self.occupancy = np.tile(one_round, (params.rounds, 1))[: params.max_steps_in_episode]

    def _step_forward(self, chance: np.ndarray) -> np.ndarray:
        flow = chance[:, None] * self.policy
        return np.bincount(self.successor.ravel(), flow.ravel(), len(chance))

    def action_values(self, gamma: float) -> np.ndarray:
        """Q[time, position, action]."""
        q = np.zeros((len(self.occupancy), *self.policy.shape))
        value = np.zeros(len(self.start))
        for time in reversed(range(len(q))):
            new_round = (time + 1) % self.params.round_steps == 0
            q[time] = self.reward + gamma * (
                self.start @ value if new_round else value[self.successor]
            )
            value = (self.policy * q[time]).sum(-1)
        return q

    def values(self, gamma: float) -> np.ndarray:
        """V[time, position]."""
        return (self.policy * self.action_values(gamma)).sum(-1)

    def advantages(self, gamma: float) -> np.ndarray:
        """A[time, position, action]."""
        return self.action_values(gamma) - self.values(gamma)[..., None]

    def posterior(self, position: int, k: int) -> np.ndarray:
        """P(aₜ | sₜ = position, sₜ₊ₖ) as [later position, action], for k ≥ 1, over all clocks.

        A later position that cannot be reached gets the policy.
        """
        same_round = np.zeros(self.policy.shape)
        for action, successor in enumerate(self.successor[position]):
            same_round[successor, action] = 1
            for _ in range(min(k, self.params.round_steps) - 1):
                same_round[:, action] = self._step_forward(same_round[:, action])

        time = np.arange(len(self.occupancy) - k)
        clock = self.occupancy[time, position]
        crosses = time % self.params.round_steps + k >= self.params.round_steps
        later_round = clock[crosses] @ self.occupancy[time[crosses] + k]
        likelihood = clock[~crosses].sum() * same_round + later_round[:, None]
        likelihood[~likelihood.any(-1)] = 1
        joint = likelihood * self.policy[position]
        return joint / joint.sum(-1, keepdims=True)

    def dependency_factor(self, position: int, k: int) -> np.ndarray:
        """C of equation 2, as [later position, action]."""
        return self.posterior(position, k) / self.policy[position] - 1
