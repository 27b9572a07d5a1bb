"""A wave of runs on disk: its training state, and its log so far."""

import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from sweep.store import files
from sweep.store.log import Log
from sweep.store.manifest import Block

_TABLES = ("sums", "curves", "windows")


@dataclasses.dataclass(frozen=True, order=True)
class Wave:
    """Runs `start` to `stop - 1` of a block."""

    block: int
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def path(self, run_folder: Path) -> Path:
        return run_folder / "checkpoint" / f"{self.block}_{self.start}_{self.stop}.npz"

    @classmethod
    def saved_in(cls, run_folder: Path) -> list[Self]:
        paths = (run_folder / "checkpoint").glob("[0-9]*_[0-9]*_[0-9]*.npz")
        with files.reading(run_folder / "checkpoint"):
            waves = [cls(*map(int, path.stem.split("_"))) for path in paths]
        # A kill during `split` leaves a wave beside some of its parts. The whole one counts.
        whole: list[Self] = []
        for wave in sorted(waves, key=lambda wave: (wave.block, wave.start, -wave.stop)):
            if not whole or (wave.block, wave.start) >= (whole[-1].block, whole[-1].stop):
                whole.append(wave)
        return whole


def plan(own: Block, block: int, saved: Collection[Wave]) -> list[Wave]:
    """A block's waves. Those with a checkpoint keep their runs, and the gaps get new ones."""
    waves, start, size = [w for w in saved if w.block == block], 0, own.wave_size or own.runs
    for taken in [*waves, Wave(block, own.runs, own.runs)]:
        starts = range(start, taken.start, size)
        waves += [Wave(block, first, min(first + size, taken.start)) for first in starts]
        start = taken.stop
    return sorted(waves)


def save(path: Path, log: Log, states: Any, only: Collection[str] | None = None) -> None:
    """Write a wave, with all of its state or `only` the leaves of those names."""
    arrays = {f"log/{name}": value for name, value in vars(log).items() if name not in _TABLES}
    arrays |= {f"log/{t}/{name}": x for t in _TABLES for name, x in getattr(log, t).items()}
    for name, leaf in named_leaves(states).items():
        if only is None or name in only:
            array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
            if array.dtype.kind == "V":  # npz has no bfloat16; float32 holds it exactly
                array = array.astype(np.float32)
            arrays[f"state/{name}"] = array[: len(log.episodes)]
    files.write_arrays(path, arrays | {"policies_only": only is not None})


def keep_only(path: Path, names: Collection[str]) -> None:
    """Drop all of a saved state but the leaves of those names."""
    arrays = {f"log/{name}": x for name, x in files.read_arrays(path, "log/").items()}
    arrays |= {f"state/{name}": x for name, x in load_arrays(path).items() if name in names}
    files.write_arrays(path, arrays | {"policies_only": True})


def split(run_folder: Path, wave: Wave, size: int) -> list[Wave]:
    """A wave as waves of at most `size` runs, its checkpoint too if it has one."""
    starts = range(wave.start, wave.stop, size)
    parts = [Wave(wave.block, start, min(start + size, wave.stop)) for start in starts]
    if len(parts) > 1 and (path := wave.path(run_folder)).exists():
        arrays = files.read_arrays(path)
        for part in parts:
            rows = np.arange(part.start, part.stop) - wave.start
            files.write_arrays(part.path(run_folder), _joined([(arrays, rows)]))
        path.unlink()
    return parts


def regroup(source: Path, old: list[Block], to: Path, new: list[Block]) -> None:
    """Write the waves of the `new` blocks, whose runs are among those of the `old`."""

    def runs(blocks: list[Block], wave: Wave) -> np.ndarray:
        cells, seeds = blocks[wave.block].locate(wave.start, wave.stop)
        return (cells << 32) + seeds

    saved = {wave: runs(old, wave) for wave in Wave.saved_in(source)}
    for wave in (wave for index, block in enumerate(new) for wave in plan(block, index, ())):
        wanted = runs(new, wave)
        rows = {donor: np.flatnonzero(np.isin(own, wanted)) for donor, own in saved.items()}
        parts = [(files.read_arrays(w.path(source)), own) for w, own in rows.items() if len(own)]
        files.write_arrays(wave.path(to), _joined(parts))


def _joined(parts: list[tuple[dict[str, np.ndarray], np.ndarray]]) -> dict[str, Any]:
    """One wave's arrays, from some rows of each of several."""
    joined: dict[str, Any] = dict(parts[0][0])
    for name in (name for name, array in parts[0][0].items() if array.ndim):
        axis = int(name.startswith(("log/sums/", "log/windows/")))
        joined[name] = np.concatenate([own[name].take(rows, axis) for own, rows in parts], axis)
    shares = [own["log/seconds"] * len(rows) / len(own["log/episodes"]) for own, rows in parts]
    return joined | {"log/seconds": sum(shares)}


def has_policies_only(path: Path) -> bool:
    return bool(files.read_arrays(path, "policies_only").get("", False))


def updates_done(path: Path) -> int:
    with files.reading(path):
        return int(files.read_arrays(path, "log/updates")[""])


def load_log(path: Path) -> Log:
    arrays = files.read_arrays(path, "log/")
    tables = [
        {k.removeprefix(f"{table}/"): v for k, v in arrays.items() if k.startswith(f"{table}/")}
        for table in _TABLES
    ]
    with files.reading(path):
        counts = (arrays["episodes"], arrays["diverged"], int(arrays.get("goal", 0)))
        return Log(int(arrays["updates"]), float(arrays["seconds"]), *counts, *tables)


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """The saved leaves by name, with a row for each run."""
    return files.read_arrays(path, "state/")


def restore(arrays: dict[str, np.ndarray], like: Any, place: Callable[[np.ndarray], Any]) -> Any:
    """`like`, with `place(array)` for each leaf that `arrays` names."""

    def one(keys: Any, leaf: Any) -> Any:
        if (array := arrays.get(_name(keys))) is None:
            return leaf
        if _is_key(leaf):
            return jax.random.wrap_key_data(place(array), dtype=leaf.dtype)
        return place(array.astype(leaf.dtype))

    return jax.tree.map_with_path(one, like)


def load_states(path: Path, shapes: Any, place: Callable[[np.ndarray], Any]) -> Any:
    """The whole saved state, in the structure of `shapes`."""
    arrays = load_arrays(path)
    with files.reading(path):
        return restore({name: arrays[name] for name in named_leaves(shapes)}, shapes, place)


def named_leaves(state: Any) -> dict[str, Any]:
    return {_name(keys): leaf for keys, leaf in jax.tree.leaves_with_path(state)}


def _name(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
