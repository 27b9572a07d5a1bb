"""An environment whose parameters are drawn afresh for each episode."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from envs.resets import reset_if

REDRAW_STEPS = 1000  # on a task that has no episodes
_OWN_KEY = 2**31 - 1  # folded into a key that the environment uses too


class Draw(NamedTuple):
    """Written `LOW:HIGH`, `log:LOW:HIGH` or `A,B,C`. With `@N` it is also drawn every N steps."""

    values: tuple[float, ...]
    is_range: bool
    is_log: bool = False
    every: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        values, _, every = text.partition("@")
        is_range = ":" in values
        words = values.removeprefix("log:").split(":" if is_range else ",")
        numbers = tuple(map(float, words))
        if is_range and not (len(numbers) == 2 and numbers[0] < numbers[1]):
            raise ValueError("a range is LOW:HIGH")
        return cls(numbers, is_range, values.startswith("log:"), int(every) if every else None)

    def __str__(self) -> str:
        values = (":" if self.is_range else ",").join(f"{x:.12g}" for x in self.values)
        return "log:" * self.is_log + values + (f"@{self.every}" if self.every else "")

    def sample(self, key: jax.Array, kind: type) -> jax.Array:
        """Whole numbers each get a full share of a range, the ends too."""
        if not self.is_range:
            return jax.random.choice(key, jnp.asarray(self.values, kind))
        low, high = self.values
        stop = high if kind is float else high + 1
        share = jax.random.uniform(key)
        value = low * (stop / low) ** share if self.is_log else low + share * (stop - low)
        return (value if kind is float else jnp.floor(value)).clip(low, high).astype(kind)


class Drawn(NamedTuple):
    """The state of a `Randomised` environment."""

    env_state: Any
    values: dict[str, jax.Array]
    steps: jax.Array

    @property
    def time(self) -> Any:
        return self.env_state.time


class Randomised:
    """`kinds` has each drawn parameter's type, and `widest` the values that its spaces are of."""

    def __init__(
        self,
        env: Any,
        draws: dict[str, Draw],
        kinds: dict[str, type],
        widest: dict[str, Any],
        continuing: bool,
    ) -> None:
        self._env = env
        self._kinds = kinds
        self._widest = widest
        self.continuing = continuing
        usual = REDRAW_STEPS if continuing else None
        self.draws = {name: x._replace(every=x.every or usual) for name, x in draws.items()}

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_env"), name)

    def action_space(self, params: Any) -> Any:
        return self._env.action_space(dataclasses.replace(params, **self._widest))

    def observation_space(self, params: Any) -> Any:
        return self._env.observation_space(dataclasses.replace(params, **self._widest))

    def with_transition_gradients(self) -> "Randomised":
        env = self._env.with_transition_gradients()
        return Randomised(env, self.draws, self._kinds, self._widest, self.continuing)

    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Drawn]:
        return self._begin(self._env.reset, key, params)

    def reset_env(self, key: jax.Array, params: Any) -> tuple[Any, Drawn]:
        return self._begin(self._env.reset_env, key, params)

    def step_env(self, key: jax.Array, state: Drawn, action: Any, params: Any) -> tuple:
        return self._advance(self._env.step_env, key, state, action, params)

    def step(self, key: jax.Array, state: Drawn, action: Any, params: Any) -> tuple:
        """The environment's own reset would begin the next episode under the last one's values."""
        obs, state, reward, *ends, info = self._advance(self._env.step, key, state, action, params)
        going_on = jax.tree.map(jnp.asarray, (obs, state))

        def reset(key: jax.Array) -> tuple:
            fresh = self.reset(jax.random.fold_in(key, _OWN_KEY - len(self.draws)), params)
            return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), fresh, going_on)

        done = jnp.any(jnp.array(ends))
        return *reset_if(done, reset, key, going_on), reward, *ends, info

    def _sample(self, name: str, key: jax.Array) -> jax.Array:
        own_key = jax.random.fold_in(key, _OWN_KEY - sorted(self.draws).index(name))
        return self.draws[name].sample(own_key, self._kinds[name])

    def _begin(self, reset: Any, key: jax.Array, params: Any) -> tuple[Any, Drawn]:
        values = {name: self._sample(name, key) for name in self.draws}
        obs, env_state = reset(key, dataclasses.replace(params, **values))
        return obs, Drawn(env_state, values, jnp.int32(0))

    def _advance(self, step: Any, key: jax.Array, state: Drawn, action: Any, params: Any) -> tuple:
        params = dataclasses.replace(params, **state.values)
        if hasattr(space := self._env.action_space(params), "low"):  # it may be a narrower one
            action = jnp.clip(action, space.low, space.high).astype(jnp.result_type(action))
        obs, env_state, *outcome = step(key, state.env_state, action, params)
        values, steps = dict(state.values), state.steps + 1
        for name, draw in self.draws.items():
            if draw.every:
                redraw = functools.partial(self._sample, name)
                values[name] = reset_if(steps % draw.every == 0, redraw, key, values[name])
        return obs, Drawn(env_state, values, steps), *outcome


def drawn_values(env_state: Any) -> list[jax.Array]:
    """Wherever a wrapper has put them."""
    nodes = jax.tree.leaves(env_state, is_leaf=lambda node: isinstance(node, Drawn))
    return jax.tree.leaves([node.values for node in nodes if isinstance(node, Drawn)])


def is_draw(value: Any, default: Any) -> bool:
    """Text in place of a number."""
    return isinstance(value, str) and isinstance(default, int | float)
