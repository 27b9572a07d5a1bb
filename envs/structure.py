"""Finding the sets or the board in an observation, and reading it in that form.

The guess rests on shapes and spaces alone. docs/networks.md states its rules.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from envs.actions import MOST_JOINT_ACTIONS, Actions
from envs.errors import SettingError
from envs.spaces import NATURE_SIDE, Entry, Observations

BOARD, OTHERS = "board", "others"
FEWEST_ITEMS = 3
FEWEST_IN_VECTORS = 5  # shorter ones are more often positions and velocities
FEWEST_UNPICKED = 8  # fewer rows that no action picks are more often readings than items
SMALL_BOARD = 100  # numbers; up to here an MLP learns as well, and sooner
MOST_SYMBOLS = 32
MOST_POINTERS = 4  # a longer list of indices is read as an order

Groups = dict[str, list[Entry]]


class Axis(NamedTuple):
    """One axis of the policy's outputs, and the group whose places give them, if any does."""

    size: int
    group: str | None = None
    has_spare: bool = False  # one more action than places, such as a pass


class Structure:
    """An observation as groups of features: a board or some sets, and the other numbers.

    A set is [items, columns] and a board is [rows, columns, channels]. A set's first columns are
    its `marks`: the items that an action may pick, and those that an index points to.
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
        if BOARD in groups and _picks_cells(groups[BOARD][0], actions):
            self.actions = Actions(actions.space, heads=False)  # a row and a column are one choice
        self.axes = self._axes(_output_shape(self.actions))
        self.picked = [axis for axis in self.axes if axis.group]
        marks = jax.eval_shape(self._marks, example)
        self.marks = {group: sum(x.shape[-1] for x in own) for group, own in marks.items()}
        self.shape = {group: x.shape for group, x in jax.eval_shape(self.features, example).items()}

    def places(self, group: str) -> tuple[int, ...]:
        first = self.groups[group][0]
        return _board_sides(first) if group == BOARD else first.shape[:1]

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
                columns = [_channels(entry, x) for entry, x in own]
            else:
                columns = [self._columns(entry, x, marks) for entry, x in own]
            features[group] = jnp.concatenate(marks + columns, -1)
        others = [self._flat(entry, arrays[entry.name]) for entry in self._others]
        return features | ({OTHERS: jnp.concatenate(others, -1)} if others else {})

    def _marks(self, obs: Any) -> dict[str, list[jax.Array]]:
        batch = self.observations.batch_shape(obs)
        mask, marks = self.actions.mask(obs, batch), {}
        for group in self.groups:
            places = self.places(group)
            marks[group] = [x.reshape(*batch, *places, 1) for x in self._legal(group, mask)]
            for entry, x in self.observations.arrays(obs):
                if group != BOARD and _points_into(entry, *places):
                    marks[group].append(_pointed_at(entry, x, *places))
        return marks

    def strays(self, obs: Any) -> dict[str, jax.Array]:
        """For each board of symbols, whether it holds one that its Box leaves out."""
        on_board, found = {entry.name for entry in self.groups.get(BOARD, [])}, {}
        for entry, x in self.observations.arrays(obs):
            if entry.name in on_board and _symbols(entry) and not entry.categories:
                first, last = entry.levels.first, entry.levels.first + entry.levels.count - 1
                cause = f"has a symbol outside its space, which runs from {first} to {last}"
                symbols = entry.levels.of(x)
                found[f"{entry.name} {cause}"] = ((symbols < first) | (symbols > last)).any()
        return found

    def describe(self) -> str:
        """What was found, in words."""
        parts = []
        for group, entries in self.groups.items():
            size = "×".join(map(str, self.places(group)))
            kind = f"a board of {size}" if group == BOARD else f"{size} items"
            is_picked = any(axis.group == group for axis in self.axes)
            names = ", ".join(entry.name for entry in entries)
            parts.append(f"{kind} in {names}" + ", from which the action picks" * is_picked)
        return "; and ".join(parts)

    @property
    def _others(self) -> list[Entry]:
        """A long list of indices is left out, since its marks say what it holds."""
        grouped = {entry.name for entries in self.groups.values() for entry in entries}
        return [
            entry
            for entry in self.observations.entries
            if entry.name not in grouped
            if math.prod(entry.shape) <= MOST_POINTERS or not self._is_index(entry)
        ]

    def _is_index(self, entry: Entry) -> bool:
        counts = [self.places(group)[0] for group in self.groups if group != BOARD]
        return any(_points_into(entry, count) for count in counts)

    def _flat(self, entry: Entry, x: jax.Array) -> jax.Array:
        """An index is also a magnitude, in case its range only happens to match the items."""
        if not self._is_index(entry):
            return entry.read(x, as_image=False)
        share = entry.levels.of(x) / entry.levels.count
        return share.reshape(*x.shape[: x.ndim - len(entry.shape)], -1)

    def _columns(self, entry: Entry, x: jax.Array, marks: list[jax.Array]) -> jax.Array:
        batch, count = x.shape[: x.ndim - len(entry.shape)], entry.shape[0]
        columns = self._flat(entry, x).reshape(*batch, count, -1)
        if entry.shape == (count, count) and count >= FEWEST_UNPICKED:  # links between the items
            return columns @ _means(marks, columns)
        if self.distances and entry.shape[1:] in ((2,), (3,)) and not entry.levels:  # points
            centres = _means(marks, columns).swapaxes(-1, -2) @ columns
            gaps = [columns[..., [i]] - centres[..., None, :, i] for i in range(entry.shape[1])]
            return jnp.concatenate([columns, jnp.sqrt(sum(gap**2 for gap in gaps))], -1)
        return columns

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


def find(entries: Sequence[Entry], actions: Actions, network: str) -> Groups:
    """The board or the sets. `network` is "set", "grid" or "auto", which may find nothing."""
    is_forced = network != "auto"
    board = _board(entries, actions, is_forced) if network != "set" else []
    sets = _sets(entries, actions, is_forced) if network != "grid" else {}
    if is_forced and not (board or sets):
        needs = {"grid": "a board of 3×3 or more", "set": "an entry of 3 rows or more"}[network]
        found = ", ".join(f"{entry.name} {entry.shape}" for entry in entries)
        raise SettingError("network", f"{network} needs {needs}, and it has {found}")
    if is_forced or not board:
        return {BOARD: board} if board else sets

    picked = [x for own in sets.values() if _is_picked(own[0].shape[0], actions) for x in own]
    picks_cells = _picks_cells(board[0], actions)
    if picks_cells and not any(len(entry.shape) == 1 for entry in picked):
        return {BOARD: board}
    if sum(entry.size for entry in picked) >= board[0].size:
        return sets
    is_picture = min(_board_sides(board[0])) >= NATURE_SIDE and not _symbols(board[0])
    numbers = sum(math.prod(entry.shape) * (_symbols(entry) or 1) for entry in board)
    return {} if is_picture or numbers <= SMALL_BOARD else {BOARD: board}


def _picks_cells(board: Entry, actions: Actions) -> bool:
    sides, cells = _board_sides(board), math.prod(_board_sides(board))
    if actions.choices[:2] == sides:
        return math.prod(actions.choices) <= MOST_JOINT_ACTIONS
    return actions.choices in ((cells,), (cells + 1,))


def _board(entries: Sequence[Entry], actions: Actions, is_forced: bool) -> list[Entry]:
    """The largest entry that looks like a board, and the others with its sides."""

    def looks_like_one(entry: Entry) -> bool:
        sides = _board_sides(entry)
        if not sides or len(entry.shape) > 2 or is_forced or _picks_cells(entry, actions):
            return bool(sides)
        has_one_unit = entry.levels or entry.is_fraction or sides[0] == sides[1]
        return bool(has_one_unit) and max(sides) <= 3 * min(sides)

    largest = max(filter(looks_like_one, entries), key=lambda entry: entry.size, default=None)
    return [x for x in entries if largest and _board_sides(x) == _board_sides(largest)]


def _sets(entries: Sequence[Entry], actions: Actions, is_forced: bool) -> Groups:
    """Entries by their first axis, where that looks like one of items."""

    def looks_like_one(own: list[Entry]) -> bool:
        count, tables = own[0].shape[0], [entry for entry in own if len(entry.shape) > 1]
        for board in filter(_board_sides, own):
            is_large = min(board.shape) >= NATURE_SIDE and count not in actions.choices
            is_image = len(board.shape) > 2 or is_large
            if len(own) == 1 and (is_image or board.shape[1] in (count, *actions.choices)):
                return False
            if is_image and count < FEWEST_UNPICKED:  # its first axis is one of channels or frames
                return False
        if not _is_picked(count, actions):
            is_tall = any(len(x.shape) == 2 and x.shape[1] < count for x in tables)
            return is_tall and count >= FEWEST_UNPICKED
        if tables:
            return True
        is_most = 2 * sum(entry.size for entry in own) >= sum(entry.size for entry in entries)
        return count >= FEWEST_IN_VECTORS and len(entries) > 1 and (len(own) > 1 or is_most)

    counts = dict.fromkeys(entry.shape[0] for entry in entries if entry.shape)
    found = [[x for x in entries if x.shape[:1] == (n,)] for n in counts if n >= FEWEST_ITEMS]
    sets = [own for own in found if is_forced or looks_like_one(own)]
    return {f"set{index}": own for index, own in enumerate(sets)}


def _is_picked(count: int, actions: Actions) -> bool:
    """Whether an action chooses among so many, with or without a spare, or has so many parts."""
    if not actions.choices:
        return False
    return count == len(actions.choices) or bool({count, count + 1} & {*actions.choices})


def _output_shape(actions: Actions) -> tuple[int, ...]:
    if actions.has_heads:
        return len(actions.choices), max(actions.choices)
    return actions.choices or tuple(getattr(actions.space, "shape", None) or ())


def _board_sides(entry: Entry) -> tuple[int, ...]:
    shape = entry._replace(categories=None).image_shape
    return shape[:2] if shape else ()


def _symbols(entry: Entry) -> int:
    """How many categories a board's number has, or 0 if it is a magnitude or a flag."""
    count = entry.levels.count if entry.levels else 0
    return count if entry.categories or 2 < count <= MOST_SYMBOLS else 0


def _channels(entry: Entry, x: jax.Array) -> jax.Array:
    if not _symbols(entry):
        return entry.read(x, as_image=True)
    bare = Entry(entry.name, entry.shape, None, None)
    planes = bare.read(entry.levels.of(x) - entry.levels.first, as_image=True)
    is_symbol = planes[..., None] == jnp.arange(_symbols(entry))
    return is_symbol.reshape(*planes.shape[:-1], -1).astype(planes.dtype)


def _means(marks: list[jax.Array], columns: jax.Array) -> jax.Array:
    """Weights [..., items, marks + 1] of a mean over each mark's items, and of one over all."""
    weights = jnp.concatenate([*marks, jnp.ones_like(columns[..., :1])], -1)
    return weights / jnp.maximum(weights.sum(-2, keepdims=True), 1)


def _points_into(entry: Entry, count: int) -> bool:
    """Its values are those of an index, perhaps with −1 or `count` for no item."""
    if not entry.levels or len(entry.shape) > 1:
        return False
    last = entry.levels.first + entry.levels.count - 1
    return entry.levels.first in (-1, 0) and last in (count - 1, count)


def _pointed_at(entry: Entry, x: jax.Array, count: int) -> jax.Array:
    """[..., count, marks]: one for each index, or for a long list its first and all of it."""
    index = entry.levels.of(x if entry.shape else x[..., None])
    is_at = (index[..., None, :] == jnp.arange(count)[:, None]).astype(float)
    if index.shape[-1] <= MOST_POINTERS:
        return is_at
    return jnp.stack([is_at[..., 0], is_at.max(-1)], -1)
