"""Jumanji's tasks that have one reward. The observation is a dict of its arrays."""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from gymnax.environments import spaces
from jumanji import specs

from envs.errors import UnknownEnvironment, require_known
from envs.reading.spaces import MASK, Levels
from envs.reading.task import NO_TIME_LIMIT
from envs.suites.adapter import Adapter, Outcome


class Jumanji(Adapter):
    def __init__(self, env: Any) -> None:
        # Jumanji reports its time limit as a termination, so a copy without one does the stepping.
        endless = copy.copy(env)
        endless.time_limit = NO_TIME_LIMIT
        limit = getattr(env, "time_limit", NO_TIME_LIMIT)
        super().__init__(endless, _action_space(env.action_spec), limit)
        self.observation_spec = env.observation_spec

    def begin(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        state, timestep = self.env.reset(key)
        return timestep.observation, state

    def advance(self, key: jax.Array, state: Any, action: Any, params: Any) -> Outcome:
        spec = self.env.action_spec
        state, now = self.env.step(state, jnp.asarray(action, spec.dtype).reshape(spec.shape))
        return Outcome(now.observation, state, now.reward, now.last(), now.extras or {})

    def read(self, obs: Any) -> dict[str, jax.Array]:
        """Whole numbers are divided by their bound, or else go on a log scale where 99 is 1."""
        entries = {}
        for path, x in jax.tree.leaves_with_path(obs):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            is_whole = jnp.issubdtype(jnp.result_type(x), jnp.integer) and name != MASK
            if is_whole and (bounds := self._whole_bounds(name)):
                x = x / _divisor(bounds)
            elif is_whole:
                x = jnp.sign(x) * jnp.log10(1 + jnp.abs(x)) / 2
            entries[name] = jnp.asarray(x)
        return entries

    def observation_space(self, params: Any) -> spaces.Dict:
        """It says which fractions stand for whole numbers, so that an index is known as one."""
        for name, space in self._unbounded.spaces.items():
            if bounds := self._whole_bounds(name):
                space.levels = Levels(bounds[0], bounds[1] - bounds[0] + 1, 1 / _divisor(bounds))
        return self._unbounded

    def _whole_bounds(self, name: str) -> tuple[int, int] | None:
        spec = functools.reduce(getattr, name.split("."), self.observation_spec)
        if isinstance(spec, specs.BoundedArray) and jnp.issubdtype(spec.dtype, jnp.integer):
            return int(np.asarray(spec.minimum).min()), int(np.asarray(spec.maximum).max())
        return None


def _divisor(bounds: tuple[int, int]) -> int:
    return max(*map(abs, bounds), 1)


def _action_space(spec: Any) -> Any:
    if isinstance(spec, specs.DiscreteArray):
        return spaces.Discrete(spec.num_values)
    if isinstance(spec, specs.MultiDiscreteArray):
        return spaces.Tuple([spaces.Discrete(int(n)) for n in np.ravel(spec.num_values)])
    if jnp.issubdtype(spec.dtype, jnp.integer) and not np.any(spec.minimum):
        highest = np.broadcast_to(spec.maximum, spec.shape).ravel()
        return spaces.Tuple([spaces.Discrete(int(n) + 1) for n in highest])
    return spaces.Box(spec.minimum, spec.maximum, spec.shape, spec.dtype)


def make(task: str) -> Jumanji:
    require_known(task, sorted(jumanji.registered_environments()), "jumanji")
    env = jumanji.make(task)
    if jax.eval_shape(env.reset, jax.random.key(0))[1].reward.shape:
        raise UnknownEnvironment(f"jumanji/{task} pays several agents, and purepg trains one")
    return Jumanji(env)
