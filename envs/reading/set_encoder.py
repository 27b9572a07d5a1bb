"""The layers that the items of sets share. `encoder` is an `Encoder`."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs.reading.layers import Params, Places, init_place_layer, mark_shares, place_layer, pool
from envs.reading.structure import OTHERS

PLACE_WAVES = 7
LINE_WEIGHT = 0.1  # of an item's row and column of a square, which in a graph are mostly noise


def init(encoder: Any, keys: Iterator[jax.Array], shape: dict) -> tuple[Params, int]:
    width, marks = encoder.width, encoder.structure.marks
    context = sum(shape.get(OTHERS, ())) + sum((n + 1) * shape[x][1] for x, n in marks.items())
    pooled = sum((n + 2) * width for n in marks.values())
    params = {
        group: {
            "first": init_place_layer(next(keys), shape[group][1] + PLACE_WAVES, context, width),
            "second": init_place_layer(next(keys), width, pooled, width, scale=1.0),
        }
        for group in marks
    }
    return params, context + pooled


def encode(encoder: Any, params: Params, features: dict) -> tuple[jax.Array, Places]:
    """Two layers for each item. Before each, every item is shown what all the sets pool to."""
    marks = encoder.structure.marks
    for group, count in encoder.structure.lines.items():
        if count:
            is_line = np.arange(features[group].shape[-1])[::-1] < count
            features[group] *= jnp.where(is_line, LINE_WEIGHT * encoder.place, 1)
    shares = {group: mark_shares(features[group][..., :count]) for group, count in marks.items()}

    def pooled(items: Places) -> jax.Array:
        means = [pool(shares[group], x) for group, x in items.items()]
        peaks = [x.max(1) for x in items.values()]
        # Standardised, or they grow and saturate a tanh.
        return jax.nn.standardize(jnp.hstack(means + peaks)) / 2

    means = [pool(shares[group], features[group]) for group in marks]
    context = jnp.hstack(means + [features[OTHERS]] if OTHERS in features else means)
    items = {}
    for group in marks:
        inputs = _beside(features[group], encoder.place * _waves(features[group].shape[1]))
        items[group] = place_layer(params[group]["first"], inputs, context)
    seen = pooled(items)
    items = {name: x + place_layer(params[name]["second"], x, seen) for name, x in items.items()}
    return jnp.hstack([context, pooled(items)]), items


def _waves(count: int) -> np.ndarray:
    """Cosines of an item's place in its set, for items that nothing else tells apart."""
    phases = np.outer((np.arange(count) + 0.5) / count, np.arange(1, PLACE_WAVES + 1))
    return 0.3 * np.cos(np.pi * phases)


def _beside(places: jax.Array, constants: Any) -> jax.Array:
    constants = jnp.broadcast_to(constants, (len(places), *constants.shape))
    return jnp.concatenate([places, constants.astype(places.dtype)], -1)
