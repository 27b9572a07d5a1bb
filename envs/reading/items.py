"""The features of a set's items, and the marks that indices put on them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from envs.reading.spaces import Entry
from envs.reading.statements import LINKS, PADDING, PRESENT

MOST_POINTERS = 4  # a longer list of indices is read as an order
FLAGS = (PADDING, PRESENT)


class Items(NamedTuple):
    """Entries with a row for each item. With `distances`, a point has those from the marks."""

    entries: list[Entry]
    distances: bool

    @property
    def lines(self) -> int:
        """How many of its last columns are the rows and the columns of squares."""
        return sum(2 * x.size // x.shape[0] for x in self.entries if _is_square(x))

    def features(self, flat: dict[str, jax.Array], marks: list[jax.Array]) -> jax.Array:
        """[..., items, columns], from each entry as [..., numbers]. Padding is all zeros."""
        count = self.entries[0].shape[0]
        rows = {name: x.reshape(*x.shape[:-1], count, -1) for name, x in flat.items()}
        flags = [is_real(x, rows[x.name]) for x in self.entries if x.kind in FLAGS]
        real = jnp.stack(flags).all(0) if flags else None
        marks = [_without_padding(mark, real) for mark in marks]
        columns, lines = [], []
        for entry in (x for x in self.entries if x.kind not in FLAGS):
            own = _without_padding(rows[entry.name], real)
            if entry.kind == LINKS or _is_square(entry):
                pairs, means = _pairs(own, real), _means(marks, own, real)
                columns += [pairs[..., channel] @ means for channel in range(pairs.shape[-1])]
                lines += [] if entry.kind else [own, pairs.swapaxes(-2, -3).reshape(own.shape)]
            elif self._has_points(entry):
                columns += [own, _distances(own, _means(marks, own, real))]
            else:
                columns.append(own)
        return _without_padding(jnp.concatenate(marks + columns + lines, -1), real)

    def reading(self, entry: Entry) -> str:
        items = f"{entry.shape[0]} items"
        if entry.kind in FLAGS:
            return f"which of {items} are {entry.kind}"
        if entry.kind == LINKS:
            return f"links between {items}"
        if _is_square(entry):
            return f"a row and a column for each of {items}"
        return f"a point for each of {items}" if self._has_points(entry) else items

    def _has_points(self, entry: Entry) -> bool:
        return self.distances and entry.shape[1:] in ((2,), (3,)) and not entry.levels


def is_real(entry: Entry, flags: jax.Array) -> jax.Array:
    return flags == 0 if entry.kind == PADDING else flags != 0


def has_range_of(entry: Entry, count: int) -> bool:
    """Its values are those of an index, perhaps with −1 or `count` for no item."""
    if not entry.levels or len(entry.shape) > 1:
        return False
    last = entry.levels.first + entry.levels.count - 1
    return entry.levels.first in (-1, 0) and last in (count - 1, count)


def pointed_at(entry: Entry, x: jax.Array, count: int) -> jax.Array:
    """[..., count, marks]: one for each index, or for a long list its first and all of it."""
    index = x if entry.shape else x[..., None]
    index = entry.levels.of(index) if entry.levels else index
    is_at = (index[..., None, :] == jnp.arange(count)[:, None]).astype(float)
    if index.shape[-1] <= MOST_POINTERS:
        return is_at
    return jnp.stack([is_at[..., 0], is_at.max(-1)], -1)


def _is_square(entry: Entry) -> bool:
    """Whether it may be links between the items, or a board whose rows or columns they are."""
    return not entry.kind and entry.shape[1:2] == entry.shape[:1]


def _pairs(rows: jax.Array, real: jax.Array | None) -> jax.Array:
    """[..., items, items, channels]."""
    pairs = rows.reshape(*rows.shape[:-1], rows.shape[-2], -1)
    return pairs if real is None else jnp.where(real[..., None, :, :], pairs, 0)


def _distances(points: jax.Array, means: jax.Array) -> jax.Array:
    centres = means.swapaxes(-1, -2) @ points
    gaps = [points[..., [i]] - centres[..., None, :, i] for i in range(points.shape[-1])]
    return jnp.sqrt(sum(gap**2 for gap in gaps))


def _means(marks: list[jax.Array], rows: jax.Array, real: jax.Array | None) -> jax.Array:
    """Weights [..., items, marks + 1] of a mean over each mark's items, and of one over all."""
    every = _without_padding(jnp.ones_like(rows[..., :1]), real)
    weights = jnp.concatenate([*marks, every], -1)
    return weights / jnp.maximum(weights.sum(-2, keepdims=True), 1)


def _without_padding(columns: jax.Array, real: jax.Array | None) -> jax.Array:
    return columns if real is None else jnp.where(real, columns, 0)
