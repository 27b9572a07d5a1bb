"""An observation as the features of a board or of sets.

Whatever is only guessed of an entry adds features, and takes none away. So two observations that
differ never get the same features, however wrong the guess.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from envs.actions import Actions
from envs.errors import SettingError
from envs.guess import Groups
from envs.images import picks_cells, symbols
from envs.spaces import BOARD, Entry, Observations
from envs.statements import INDEX, LINKS, PADDING, PRESENT, STATEMENT

OTHERS = "others"
MOST_POINTERS = 4  # a longer list of indices is read as an order


class Axis(NamedTuple):
    """One axis of the policy's outputs, and the group whose places give them, if any does."""

    size: int
    group: str | None = None
    has_spare: bool = False  # one more action than places, such as a pass


class Structure:
    """An observation as groups of features: a board or some sets, and the other numbers.

    A set is [items, columns] and a board is [rows, columns, channels]. A set's first columns are
    its `marks`: the items that an action may pick, that an index points to, and that are present.
    Its last columns are its `lines`: the rows and the columns of any entry of items by items.
    """

    def __init__(
        self,
        groups: Groups,
        observations: Observations,
        actions: Actions,
        example: Any,
        distances: bool,
    ) -> None:
        self.distances = distances
        self.observations, self.actions, self.groups = observations, actions, groups
        self.network = "grid" if BOARD in groups else "set"
        if BOARD in groups and picks_cells(groups[BOARD][0], actions):
            self.actions = Actions(actions.space, heads=False)  # a row and a column are one choice
        self.axes = self._axes(_output_shape(self.actions))
        self.picked = [axis for axis in self.axes if axis.group]
        marks = jax.eval_shape(self._marks, example)
        self.marks = {group: sum(x.shape[-1] for x in own) for group, own in marks.items()}
        self.lines = {
            group: sum(2 * x.size // x.shape[0] for x in own if _is_square(x))
            for group, own in groups.items()
            if group != BOARD
        }
        self.shape = {group: x.shape for group, x in jax.eval_shape(self.features, example).items()}

    def places(self, group: str) -> tuple[int, ...]:
        first = self.groups[group][0]
        return first.sides if group == BOARD else first.shape[:1]

    def _axes(self, sizes: tuple[int, ...]) -> tuple[Axis, ...]:
        if BOARD in self.groups and sizes[:2] == self.places(BOARD):
            sizes = (sizes[0] * sizes[1], *sizes[2:])
        elif BOARD in self.groups and len(sizes) > 1:
            return ()
        free = {math.prod(self.places(group)): group for group in self.groups}
        axes = []
        for size in sizes:
            has_spare = bool(self.actions.choices) and size not in free and size - 1 in free
            axes.append(Axis(size, free.pop(size - has_spare, None), has_spare))
        return tuple(axes) if sum(axis.group is not None for axis in axes) in (1, 2) else ()

    def features(self, obs: Any) -> dict[str, jax.Array]:
        arrays = {entry.name: x for entry, x in self.observations.arrays(obs)}
        features = {}
        for group, marks in self._marks(obs).items():
            own = [(entry, arrays[entry.name]) for entry in self.groups[group]]
            if group == BOARD:
                features[group] = jnp.concatenate(marks + [_channels(*x) for x in own], -1)
            else:
                features[group] = self._items(own, marks)
        others = [self._flat(entry, arrays[entry.name]) for entry in self._others]
        return features | ({OTHERS: jnp.concatenate(others, -1)} if others else {})

    def _marks(self, obs: Any) -> dict[str, list[jax.Array]]:
        batch = self.observations.batch_shape(obs)
        mask, marks = self.actions.mask(obs, batch), {}
        for group in self.groups:
            places = self.places(group)
            marks[group] = [x.reshape(*batch, *places, 1) for x in self._legal(group, mask)]
            for entry, x in self.observations.arrays(obs):
                if group in self._pointed_into(entry):
                    marks[group].append(_pointed_at(entry, x, *places))
                elif entry.kind in (PADDING, PRESENT) and entry.shape == places:
                    marks[group].append(_is_real(entry, x).astype(float))
        return marks

    def strays(self, obs: Any) -> dict[str, jax.Array]:
        """For each board of symbols, whether it holds one that its Box leaves out."""
        on_board, found = {entry.name for entry in self.groups.get(BOARD, [])}, {}
        for entry, x in self.observations.arrays(obs):
            if entry.name in on_board and symbols(entry) and not entry.categories:
                first, last = entry.levels.first, entry.levels.first + entry.levels.count - 1
                cause = f"has a symbol outside its space, which runs from {first} to {last}"
                held = entry.levels.of(x)
                found[f"{entry.name} {cause}"] = ((held < first) | (held > last)).any()
        return found

    def readings(self) -> dict[str, str]:
        """How each entry is read, in words, unless that is as plain numbers."""
        found = {}
        for group, entries in self.groups.items():
            picks = ", from which the action picks" * any(x.group == group for x in self.axes)
            for entry in entries:
                own = _as_board(entry) if group == BOARD else self._as_items(entry)
                found[entry.name] = own + picks
        for entry in self.observations.entries:
            for group in self._pointed_into(entry):
                own = found.get(entry.name) or (None if entry.kind else "numbers")
                index = f"an index into {self.places(group)[0]} items"
                found[entry.name] = f"{own}; and {index}" if own else index
        return found

    def _as_items(self, entry: Entry) -> str:
        items = f"{entry.shape[0]} items"
        if entry.kind in (PADDING, PRESENT):
            return f"which of {items} are {entry.kind}"
        if entry.kind == LINKS:
            return f"links between {items}"
        if _is_square(entry):
            return f"a row and a column for each of {items}"
        return f"a point for each of {items}" if self._has_points(entry) else items

    @property
    def _others(self) -> list[Entry]:
        grouped = {entry.name for entries in self.groups.values() for entry in entries}
        rest = [entry for entry in self.observations.entries if entry.name not in grouped]
        return [entry for entry in rest if not (entry.kind and self._pointed_into(entry))]

    def _pointed_into(self, entry: Entry) -> list[str]:
        """The sets whose items its values may name."""
        sets = [group for group in self.groups if group != BOARD]
        if entry.kind not in (None, INDEX) or not sets:
            return []
        found = [group for group in sets if _has_range_of(entry, *self.places(group))]
        if entry.kind and not found and len(sets) > 1:
            cause = f"calls {entry.name} an index, but its space's bounds fit none of the sets"
            raise SettingError("env", f"its {STATEMENT} {cause}")
        return found or (sets if entry.kind else [])

    def _flat(self, entry: Entry, x: jax.Array) -> jax.Array:
        """An index is also a magnitude, in case its range only happens to match the items."""
        if not self._pointed_into(entry):
            return entry.read(x, as_image=False)
        share = entry.levels.of(x) / entry.levels.count
        return share.reshape(*x.shape[: x.ndim - len(entry.shape)], -1)

    def _items(self, own: list[tuple[Entry, jax.Array]], marks: list[jax.Array]) -> jax.Array:
        """[..., items, columns]. Padding is all zeros, whatever the observation holds there."""
        flags = [_is_real(entry, x) for entry, x in own if entry.kind in (PADDING, PRESENT)]
        is_real = jnp.stack(flags).all(0) if flags else None
        marks = [_without_padding(mark, is_real) for mark in marks]
        rest = [(entry, x) for entry, x in own if entry.kind not in (PADDING, PRESENT)]
        columns = [self._columns(entry, x, marks, is_real) for entry, x in rest]
        lines = [_lines(self._pairs(entry, x, is_real)) for entry, x in own if _is_square(entry)]
        return _without_padding(jnp.concatenate(marks + columns + lines, -1), is_real)

    def _columns(
        self, entry: Entry, x: jax.Array, marks: list[jax.Array], is_real: jax.Array | None
    ) -> jax.Array:
        rows = self._rows(entry, x, is_real)
        if entry.kind == LINKS or _is_square(entry):
            pairs, means = self._pairs(entry, x, is_real), _means(marks, rows, is_real)
            return jnp.concatenate([pairs[..., i] @ means for i in range(pairs.shape[-1])], -1)
        if self._has_points(entry):
            centres = _means(marks, rows, is_real).swapaxes(-1, -2) @ rows
            gaps = [rows[..., [i]] - centres[..., None, :, i] for i in range(entry.shape[1])]
            return jnp.concatenate([rows, jnp.sqrt(sum(gap**2 for gap in gaps))], -1)
        return rows

    def _rows(self, entry: Entry, x: jax.Array, is_real: jax.Array | None) -> jax.Array:
        batch = x.shape[: x.ndim - len(entry.shape)]
        return _without_padding(self._flat(entry, x).reshape(*batch, entry.shape[0], -1), is_real)

    def _pairs(self, entry: Entry, x: jax.Array, is_real: jax.Array | None) -> jax.Array:
        """[..., items, items, channels]."""
        rows = self._rows(entry, x, is_real)
        pairs = rows.reshape(*rows.shape[:-1], entry.shape[0], -1)
        return pairs if is_real is None else jnp.where(is_real[..., None, :, :], pairs, 0)

    def _has_points(self, entry: Entry) -> bool:
        is_short = entry.shape[1:] in ((2,), (3,)) and entry.kind != LINKS
        return self.distances and is_short and not entry.levels

    def _legal(self, group: str, mask: jax.Array | None) -> list[jax.Array]:
        """Columns [..., places, 1] that mark the places in some legal action."""
        groups = [axis.group for axis in self.axes]
        if mask is None or group not in groups:
            return []
        mask = mask.reshape(*mask.shape[:-1], *(axis.size for axis in self.axes))
        other_axes = [at - len(groups) for at, name in enumerate(groups) if name != group]
        legal = mask.astype(float).max(tuple(other_axes))[..., None]
        if legal.shape[-2] == math.prod(self.places(group)):
            return [legal]
        return [legal[..., :-1, :], legal[..., 1:, :]]  # the spare action may be last or first


def _output_shape(actions: Actions) -> tuple[int, ...]:
    if actions.has_heads:
        return len(actions.choices), max(actions.choices)
    return actions.choices or tuple(getattr(actions.space, "shape", None) or ())


def _channels(entry: Entry, x: jax.Array) -> jax.Array:
    if not symbols(entry):
        return entry.read(x, as_image=True)
    bare = Entry(entry.name, entry.shape, None, None, channels_first=entry.channels_first)
    planes = bare.read(entry.levels.of(x) - entry.levels.first, as_image=True)
    is_symbol = planes[..., None] == jnp.arange(symbols(entry))
    return is_symbol.reshape(*planes.shape[:-1], -1).astype(planes.dtype)


def _as_board(entry: Entry) -> str:
    holds = f", with {symbols(entry)} symbols" if symbols(entry) else ""
    return f"a board of {entry.described_sides}{holds}"


def _is_square(entry: Entry) -> bool:
    """Whether it may be links between the items, or a board whose rows or columns they are."""
    return not entry.kind and entry.shape[1:2] == entry.shape[:1]


def _lines(pairs: jax.Array) -> jax.Array:
    """Each item's row, and then its column."""
    return jnp.concatenate([pairs, pairs.swapaxes(-2, -3)], -2).reshape(*pairs.shape[:-2], -1)


def _is_real(entry: Entry, x: jax.Array) -> jax.Array:
    return (x == 0 if entry.kind == PADDING else x != 0)[..., None]


def _without_padding(columns: jax.Array, is_real: jax.Array | None) -> jax.Array:
    return columns if is_real is None else jnp.where(is_real, columns, 0)


def _means(marks: list[jax.Array], columns: jax.Array, is_real: jax.Array | None) -> jax.Array:
    """Weights [..., items, marks + 1] of a mean over each mark's items, and of one over all."""
    every = _without_padding(jnp.ones_like(columns[..., :1]), is_real)
    weights = jnp.concatenate([*marks, every], -1)
    return weights / jnp.maximum(weights.sum(-2, keepdims=True), 1)


def _has_range_of(entry: Entry, count: int) -> bool:
    """Its values are those of an index, perhaps with −1 or `count` for no item."""
    if not entry.levels or len(entry.shape) > 1:
        return False
    last = entry.levels.first + entry.levels.count - 1
    return entry.levels.first in (-1, 0) and last in (count - 1, count)


def _pointed_at(entry: Entry, x: jax.Array, count: int) -> jax.Array:
    """[..., count, marks]: one for each index, or for a long list its first and all of it."""
    index = x if entry.shape else x[..., None]
    index = entry.levels.of(index) if entry.levels else index
    is_at = (index[..., None, :] == jnp.arange(count)[:, None]).astype(float)
    if index.shape[-1] <= MOST_POINTERS:
        return is_at
    return jnp.stack([is_at[..., 0], is_at.max(-1)], -1)
