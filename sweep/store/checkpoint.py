"""A wave of runs on disk: its training state, and its log so far."""

import dataclasses
import shlex
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from common import point_ends, select
from sweep.messages import UsageError
from sweep.store import files, migration
from sweep.store.digest import joined, name_of, named_leaves
from sweep.store.files import Arrays
from sweep.store.log import WINDOWS, Log
from sweep.store.manifest import Block, Cell, Manifest


@dataclasses.dataclass(frozen=True)
class Wave:
    """Runs `start` to `stop - 1` of a block, which are counted cell by cell, then seed by seed."""

    manifest: Manifest
    block: Block
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def path(self) -> Path:
        return self.manifest.path / f"{self.block.waves}_{self.start}_{self.stop}.npz"

    @property
    def cell(self) -> Cell:
        """One that has all its settings but the floats."""
        return self.manifest.cells[self.block.cells[0]]

    @property
    def batch(self) -> int:
        """The steps of one update."""
        return self.cell["steps_run"] // self.cell["updates"]

    @property
    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """Their cells and seeds."""
        places, seeds = np.divmod(np.arange(self.start, self.stop), self.block.seeds)
        cells = np.array(self.block.cells[places[0] : places[-1] + 1])
        return cells[places - places[0]], self.block.first_seed + seeds

    @property
    def updates(self) -> int:
        """Those that its checkpoint has done."""
        with files.reading(self.path):
            return int(self.read("log/updates")[""]) if self.path.exists() else 0

    def read(self, prefix: str = "") -> Arrays:
        try:
            return files.read_arrays(self.path, prefix)
        except UsageError as error:
            finish = f"python -m sweep.finish {shlex.quote(str(self.manifest.path))}"
            remedy = f"to train its runs again, delete it and run: {finish}"
            raise UsageError(f"{error}; {remedy}") from error.__cause__

    @property
    def due(self) -> int:
        """The updates that it is to have by the end of this round."""
        search, ends = self.manifest.search, point_ends(self.cell["updates"], WINDOWS)
        tenths = search.tenths if search else 10
        return int(ends[(tenths * len(ends) - 1) // 10])

    def log(self) -> Log:
        with files.reading(self.path):
            arrays, own = self.read("log/"), self.manifest
            return migration.log(arrays, self.cell["updates"], own.log_points, own.scoring)

    def parts(self, size: int) -> list[Self]:
        starts = range(self.start, self.stop, size)
        return [dataclasses.replace(self, start=x, stop=min(x + size, self.stop)) for x in starts]

    def split(self, size: int) -> list[Self]:
        """`parts`, with their shares of its checkpoint if it has one."""
        if len(parts := self.parts(size)) > 1 and self.path.exists():
            for part in parts:
                files.write_arrays(part.path, take([self], *part.runs))
            self.path.unlink()
        return parts

    def keep_only(self, leaves: Collection[str]) -> None:
        """Drop all of its saved state but those leaves."""
        arrays, names = self.read(), {f"state/{name}" for name in leaves}
        kept = {name: x for name, x in arrays.items() if name.startswith("log/") or name in names}
        if len(kept) < len(arrays):
            files.write_arrays(self.path, kept)


def saved(manifest: Manifest, blocks: Iterable[Block] = ()) -> list[Wave]:
    """The waves that have a checkpoint, of some blocks or of all."""
    waves = []
    for block in blocks or manifest.blocks:
        with files.reading(manifest.path / "checkpoint"):
            paths = manifest.path.glob(f"{block.waves}_*[0-9]_*[0-9].npz")
            spans = [[*map(int, path.stem.split("_")[-2:])] for path in paths]
        end = 0  # A kill during `split` leaves a wave beside some of its parts, and it counts.
        for start, stop in sorted(spans, key=lambda span: (span[0], -span[1])):
            if start >= end:
                waves.append(Wave(manifest, block, start, end := stop))
    return waves


def planned(manifest: Manifest, block: Block) -> list[Wave]:
    """Those with a checkpoint keep their runs, and the gaps get new ones."""
    waves, start, size = [], 0, block.wave_size or block.share
    for wave in saved(manifest, [block]):
        waves += [*Wave(manifest, block, start, wave.start).parts(size), wave]
        start = wave.stop
    return waves + Wave(manifest, block, start, block.runs).parts(size)


def take(waves: Iterable[Wave], cells: Any, seeds: Any) -> Arrays:
    """The arrays of those runs, in that order, as one wave's. A missing run raises `KeyError`."""
    wanted, parts, found = (np.asarray(cells, np.int64) << 32) + seeds, [], []
    for wave in waves:
        own = (wave.runs[0] << 32) + wave.runs[1]
        if len(rows := np.flatnonzero(np.isin(own, wanted))):
            arrays = wave.read()
            parts.append({k: x.take(rows, _axis(k)) if x.ndim else x for k, x in arrays.items()})
            parts[-1]["log/seconds"] *= len(rows) / len(wave)
            found += own[rows].tolist()
    places = {run: place for place, run in enumerate(found)}
    order, whole = [places[run] for run in wanted.tolist()], {}
    for name in set.intersection(*map(set, parts)):
        own, axis = [part[name] for part in parts], _axis(name)
        whole[name] = np.concatenate(own, axis).take(order, axis) if own[0].ndim else min(own)
    return whole | {"log/seconds": np.sum([part["log/seconds"] for part in parts])}


def _axis(name: str) -> int:
    return int(name.startswith(("log/sums/", "log/windows/")))


def save(path: Path, log: Log, states: list) -> None:
    state = select(joined(states), slice(len(log.episodes)))
    arrays = named_leaves({"log": vars(log)})
    for name, x in named_leaves({"state": state}).items():
        arrays[name] = x.astype("f4") if x.dtype.kind == "V" else x  # npz has no bfloat16
    files.write_arrays(path, arrays)


def restore(arrays: Arrays, like: Any, rows: Any, place: Callable[[np.ndarray], Any]) -> Any:
    """`like`, with `place(array[rows])` for each leaf that a wave's `arrays` hold."""

    def one(keys: Any, leaf: Any) -> Any:
        if (array := arrays.get(f"state/{name_of(keys)}")) is None:
            return leaf
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(place(array[rows]), dtype=leaf.dtype)
        return place(array[rows].astype(leaf.dtype))

    return jax.tree.map_with_path(one, like)
