"""A wave of runs on disk: its training state, and its log so far."""

import dataclasses
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from common import select
from sweep.store import files
from sweep.store.digest import joined, name_of, named_leaves
from sweep.store.manifest import Block

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Wave:
    """Runs `start` to `stop - 1` of a block, in a run folder."""

    folder: Path
    block: Block
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def path(self) -> Path:
        return self.folder / f"{self.block.waves}_{self.start}_{self.stop}.npz"

    @property
    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        return self.block.locate(self.start, self.stop)

    @property
    def updates(self) -> int:
        """Those that its checkpoint has done."""
        with files.reading(self.path):
            return int(files.read_arrays(self.path, "log/updates")[""]) if self.path.exists() else 0

    @classmethod
    def saved(cls, folder: Path, *blocks: Block) -> list[Self]:
        whole: list[Self] = []
        for block in blocks:
            with files.reading(folder / "checkpoint"):
                paths = folder.glob(f"{block.waves}_*[0-9]_*[0-9].npz")
                spans = [[*map(int, path.stem.split("_")[-2:])] for path in paths]
            end = 0  # A kill during `split` leaves a wave beside some of its parts, and it counts.
            for start, stop in sorted(spans, key=lambda span: (span[0], -span[1])):
                if start >= end:
                    whole.append(cls(folder, block, start, end := stop))
        return whole

    @classmethod
    def planned(cls, folder: Path, block: Block) -> list[Self]:
        """Those with a checkpoint keep their runs, and the gaps get new ones."""
        waves, start = [], 0
        for saved in [*cls.saved(folder, block), cls(folder, block, block.runs, block.runs)]:
            gap = cls(folder, block, start, saved.start)
            waves += [*gap.parts(block.wave_size or block.runs), saved]
            start = saved.stop
        return waves[:-1]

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


def take(waves: Iterable[Wave], cells: Any, seeds: Any) -> Arrays:
    """The arrays of those runs, in that order, as one wave's. A missing run raises `KeyError`."""
    wanted, parts, found = (np.asarray(cells, np.int64) << 32) + seeds, [], []
    for wave in waves:
        own = (wave.runs[0] << 32) + wave.runs[1]
        if len(rows := np.flatnonzero(np.isin(own, wanted))):
            arrays = files.read_arrays(wave.path)
            parts.append({k: x.take(rows, _axis(k)) if x.ndim else x for k, x in arrays.items()})
            parts[-1]["log/seconds"] *= len(rows) / len(wave)
            found += own[rows].tolist()
    places = {run: place for place, run in enumerate(found)}
    order, joined = [places[run] for run in wanted.tolist()], {}
    for name in set.intersection(*map(set, parts)):
        own = [part[name] for part in parts]
        axis = _axis(name)
        joined[name] = np.concatenate(own, axis).take(order, axis) if own[0].ndim else min(own)
    return joined | {"log/seconds": np.sum([part["log/seconds"] for part in parts])}


def _axis(name: str) -> int:
    return int(name.startswith(("log/sums/", "log/windows/")))


def save(path: Path, log: Arrays, states: list) -> None:
    arrays, runs = dict(log), len(log["log/episodes"])
    for name, rows in named_leaves({"state": select(joined(states), slice(runs))}).items():
        arrays[name] = rows.astype("f4") if rows.dtype.kind == "V" else rows  # npz has no bfloat16
    files.write_arrays(path, arrays)


def keep_only(path: Path, leaves: Collection[str]) -> None:
    """Drop all of a saved state but those leaves."""
    arrays = files.read_arrays(path)
    kept = {k: x for k, x in arrays.items() if k[:4] == "log/" or k.partition("/")[2] in leaves}
    if len(kept) < len(arrays):
        files.write_arrays(path, kept)


def restore(arrays: Arrays, like: Any, rows: Any, place: Callable[[np.ndarray], Any]) -> Any:
    """`like`, with `place(array[rows])` for each leaf that a wave's `arrays` hold."""

    def one(keys: Any, leaf: Any) -> Any:
        if (array := arrays.get(f"state/{name_of(keys)}")) is None:
            return leaf
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(place(array[rows]), dtype=leaf.dtype)
        return place(array[rows].astype(leaf.dtype))

    return jax.tree.map_with_path(one, like)
