"""Tasks whose state is a few counts, and their exact solution by dynamic programming."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jax.scipy.special import gammaln, xlogy

from envs.reading.task import ENDLESS

TOLERANCE, MOST_SWEEPS = 1e-7, 100_000


@struct.dataclass
class EnvState(environment.EnvState):
    counts: jax.Array


def at_least(default: float, least: float, **more: float) -> Any:
    """A parameter with its bounds. A whole number sets a shape, so it is static."""
    is_real = isinstance(default, float)
    return struct.field(is_real, default=default, metadata={"at_least": least, **more})


def poisson(mean: Any, most: int) -> jax.Array:
    """The chances of 0 to `most`. Anything larger counts as `most`."""
    below = jnp.arange(most, dtype=float)
    chances = jnp.exp(xlogy(below, mean) - mean - gammaln(below + 1))
    return jnp.append(chances, jnp.maximum(1 - chances.sum(), 0))


class Counts(environment.Environment):
    """The observation is the state. A step draws its luck, whatever the action, and then moves."""

    def sizes(self, params: Any) -> tuple[int, ...]:
        """How many values each count takes, from 0."""
        raise NotImplementedError

    def start(self, params: Any) -> Any:
        raise NotImplementedError

    def chances(self, params: Any) -> jax.Array:
        """Of each value of the luck, from 0."""
        raise NotImplementedError

    def move(self, counts: jax.Array, action: Any, luck: Any, params: Any) -> tuple[Any, Any]:
        """The next counts, and the reward."""
        raise NotImplementedError

    def reset_env(self, key: jax.Array, params: Any) -> tuple[jax.Array, EnvState]:
        counts = jnp.asarray(self.start(params), jnp.int32)
        return counts.astype(float), EnvState(time=jnp.int32(0), counts=counts)

    def step_env(self, key: jax.Array, state: EnvState, action: Any, params: Any) -> tuple:
        luck = (jax.random.uniform(key) >= jnp.cumsum(self.chances(params))[:-1]).sum()
        counts, reward = self.move(state.counts, action, luck, params)
        state = EnvState(time=state.time + 1, counts=counts.astype(jnp.int32))
        return counts.astype(float), state, reward, jnp.bool(False), {}

    def observation_space(self, params: Any) -> spaces.Box:
        sizes = np.array(self.sizes(params))
        return spaces.Box(0, sizes - 1, sizes.shape)

    def observations(self, params: Any) -> np.ndarray:
        """Every one, as [*sizes, counts]. A policy is its chances there, as [*sizes, actions]."""
        return np.moveaxis(np.indices(self.sizes(params), np.float32), 0, -1)

    def best_score(self, params: Any) -> float:
        """The most reward a step in the long run or, with a time limit, the best return."""
        with jax.enable_x64():
            return self._score(params, lambda action_values: action_values.max(-1))

    def score(self, params: Any, policy: Any) -> float:
        """The same of a policy [*sizes, actions]."""
        with jax.enable_x64():
            policy = jnp.asarray(policy, float)
            policy /= policy.sum(-1, keepdims=True)  # float32's rounding would add up
            return self._score(params, lambda values, own: (own * values).sum(-1), policy)

    def action_values(self, values: jax.Array, params: Any) -> jax.Array:
        """E[R + V(next)] as [*sizes, actions], from V [*sizes]."""
        chances = self.chances(params)

        def of_action(counts: jax.Array, action: jax.Array) -> jax.Array:
            move = jax.vmap(lambda luck: self.move(counts, action, luck, params))
            later, reward = move(jnp.arange(len(chances)))
            return (chances * (reward + values[*later.T])).sum()

        states = jnp.asarray(self.observations(params), int).reshape(values.size, -1)
        each = jax.vmap(jax.vmap(of_action, (None, 0)), (0, None))
        return each(states, jnp.arange(self.action_space(params).n)).reshape(*values.shape, -1)

    def _score(self, params: Any, choose: Callable, *policy: jax.Array) -> float:
        start, values = tuple(self.start(params)), jnp.zeros(self.sizes(params))
        back_up = jax.jit(lambda values, *own: choose(self.action_values(values, params), *own))
        if params.max_steps_in_episode < ENDLESS:
            for _ in range(params.max_steps_in_episode):
                values = back_up(values, *policy)
            return float(values[start])
        gains = values
        for _ in range(MOST_SWEEPS):
            gains, last = back_up(values, *policy) - values, gains
            if abs(gains - last).max() < TOLERANCE:
                return float(gains[start])
            values += 0.9 * gains  # a full step would cycle on a periodic chain
        raise ArithmeticError(f"value iteration did not settle in {MOST_SWEEPS:,} sweeps")
