"""An environment whose parameters are drawn afresh for each episode."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from envs.reading import fields
from envs.reading.actions import within
from envs.reading.resets import reset_if
from envs.reading.spaces import hull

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

    def sample(self, key: jax.Array, kind: type, shape: tuple[int, ...] = ()) -> jax.Array:
        """Whole numbers each get a full share of a range, the ends too."""
        if not self.is_range:
            return jax.random.choice(key, jnp.asarray(self.values, kind), shape)
        low, high = self.values
        stop = high if kind is float else high + 1
        share = jax.random.uniform(key, shape)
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
    """Its spaces hold those at all its `extremes`, each of which has a value for every draw.

    `defaults` are the environment's parameters, which give each draw its type and its shape.
    """

    def __init__(
        self,
        env: Any,
        draws: dict[str, Draw],
        defaults: Any,
        extremes: list[dict[str, Any]],
        continuing: bool,
    ) -> None:
        self._env = env
        self._defaults = defaults
        self._extremes = extremes
        self.continuing = continuing
        usual = REDRAW_STEPS if continuing else None
        self.draws = {name: x._replace(every=x.every or usual) for name, x in draws.items()}

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_env"), name)

    def action_space(self, params: Any) -> Any:
        return hull([self._env.action_space(fields.replaced(params, x)) for x in self._extremes])

    def observation_space(self, params: Any) -> Any:
        each = (fields.replaced(params, x) for x in self._extremes)
        return hull([self._env.observation_space(own) for own in each])

    def with_transition_gradients(self) -> "Randomised":
        env = self._env.with_transition_gradients()
        return Randomised(env, self.draws, self._defaults, self._extremes, self.continuing)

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
        kind = fields.element(fields.kind(self._defaults, name))
        return self.draws[name].sample(own_key, kind, np.shape(fields.value(self._defaults, name)))

    def _begin(self, reset: Any, key: jax.Array, params: Any) -> tuple[Any, Drawn]:
        values = {name: self._sample(name, key) for name in self.draws}
        obs, env_state = reset(key, fields.replaced(params, values))
        return obs, Drawn(env_state, values, jnp.int32(0))

    def _advance(self, step: Any, key: jax.Array, state: Drawn, action: Any, params: Any) -> tuple:
        params = fields.replaced(params, state.values)
        action = within(self._env.action_space(params), action)
        obs, env_state, *outcome = step(key, state.env_state, action, params)
        values, steps = dict(state.values), state.steps + 1
        for name, draw in self.draws.items():
            if draw.every:
                redraw = functools.partial(self._sample, name)
                values[name] = reset_if(steps % draw.every == 0, redraw, key, values[name])
        return obs, Drawn(env_state, values, steps), *outcome


def draws_of(env: Any) -> dict[str, Draw]:
    """Through any wrapper that passes attributes on. An environment's own `draws` is none."""
    found = getattr(env, "draws", None)
    named = found.items() if isinstance(found, dict) else ()
    return {name: draw for name, draw in named if isinstance(draw, Draw)}


def drawn_values(env_state: Any) -> list[jax.Array]:
    """Wherever a wrapper has put them."""
    nodes = jax.tree.leaves(env_state, is_leaf=lambda node: isinstance(node, Drawn))
    return jax.tree.leaves([node.values for node in nodes if isinstance(node, Drawn)])


def is_draw(value: Any, kind: Any) -> bool:
    """Text in place of a number, or of a vector of them."""
    return isinstance(value, str) and fields.element(kind) in (int, float, bool)
