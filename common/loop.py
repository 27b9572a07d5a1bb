"""Repeating an algorithm's `update`, and pooling its metrics into the points of a curve."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from common.config import BaseConfig

POINTS = 100


class Pooled(NamedTuple):
    """A metric that is averaged over events, such as episodes, and not over updates."""

    total: Any
    events: Any


Metrics = dict[str, Any]  # scalars, or `Pooled`
Curves = dict[str, Any]
Update = Callable[[Any, Any], tuple[Any, Metrics]]


def point_ends(num_updates: int, points: int = POINTS) -> np.ndarray:
    """How many updates are done at each point of a curve."""
    points = min(points, num_updates)
    return np.arange(1, points + 1) * num_updates // points


def advance(update: Update, config: BaseConfig, state: Any, updates: Any) -> tuple[Any, Metrics]:
    """Apply `update` so many times. Return the state, and every metric as a `Pooled` sum."""
    update = jax.jit(update, inline=True)  # so that its shape and the loop share one trace

    def add_one(_: Any, carry: tuple[Any, Metrics]) -> tuple[Any, Metrics]:
        state, metrics = update(config, carry[0])
        return state, jax.tree.map(jnp.add, carry[1], metrics)

    shapes = jax.eval_shape(update, config, state)[1]
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.result_type(x.dtype, 0.0)), shapes)
    state, sums = jax.lax.fori_loop(0, updates, add_one, (state, zeros))
    count = jnp.asarray(updates, float)
    return state, {k: v if isinstance(v, Pooled) else Pooled(v, count) for k, v in sums.items()}


def has_diverged(state: Any, sums: Metrics) -> jax.Array:
    """Whether the state holds a NaN, or the rewards were not finite."""
    leaves = [leaf for leaf in jax.tree.leaves(state) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    flags = [jnp.isnan(leaf).any() for leaf in leaves]
    return jnp.stack([*flags, ~jnp.isfinite(sums["mean_reward"].total)]).any()


def next_point(sums: Metrics, last: Curves, diverged: Any, xp: Any = jnp) -> Curves:
    """The means of `sums`. A metric keeps its last value with no events, or after divergence."""
    return {
        name: xp.where((events > 0) & ~diverged, total / xp.maximum(events, 1), last[name])
        for name, (total, events) in sums.items()
    }


def run(update: Update, config: BaseConfig, state: Any, points: int = POINTS) -> tuple[Any, Curves]:
    """Train for `config.total_steps`. Return the last state and the curves, each [points]."""
    ends = point_ends(config.num_updates, points)
    update = jax.jit(update, inline=True)

    def one_point(carry: tuple, updates: jax.Array) -> tuple[tuple, Curves]:
        state, point, diverged = carry
        state, sums = advance(update, config, state, updates)
        diverged |= has_diverged(state, sums)
        point = next_point(sums, point, diverged)
        episodes = jnp.where(diverged, 0, sums["return"].events)
        return (state, point, diverged), point | {"episodes": episodes, "diverged": diverged}

    before_first = dict.fromkeys(jax.eval_shape(update, config, state)[1], jnp.full((), jnp.nan))
    carry = (state, before_first, jnp.bool(False))
    (state, _, _), curves = jax.lax.scan(one_point, carry, jnp.diff(ends, prepend=0))
    return state, curves | {"steps": jnp.asarray(ends * config.steps_per_update)}
