"""A wave of runs on disk: its whole training state, and its curves so far."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from common.loop import next_point

from common import Metrics, Pooled
from sweep import folder


@dataclasses.dataclass(frozen=True, order=True)
class Wave:
    """Runs `start` to `stop - 1` of a group, which are counted cell by cell, then seed by seed."""

    group: int
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def path(self, run_folder: Path) -> Path:
        return run_folder / "checkpoint" / f"{self.group}_{self.start}_{self.stop}.npz"

    @classmethod
    def saved_in(cls, run_folder: Path) -> list[Self]:
        paths = (run_folder / "checkpoint").glob("[0-9]*_[0-9]*_[0-9]*.npz")
        with folder.reading(run_folder / "checkpoint"):
            return sorted(cls(*map(int, path.stem.split("_"))) for path in paths)


@dataclasses.dataclass
class Log:
    """What the host keeps of a wave. Sums are float64, so that a long point loses nothing."""

    updates: int
    seconds: float
    episodes: np.ndarray  # [runs]
    diverged: np.ndarray  # [runs]
    sums: dict[str, np.ndarray]  # [2, runs]: totals and events since the last point
    curves: dict[str, np.ndarray]  # [runs, points]

    @classmethod
    def start(cls, runs: int) -> Self:
        return cls(0, 0.0, np.zeros(runs, np.int64), np.zeros(runs, bool), {}, {})

    def add(self, updates: int, sums: Metrics, diverged: np.ndarray) -> None:
        runs = len(self.episodes)
        self.updates += updates
        self.diverged |= diverged[:runs]
        with np.errstate(invalid="ignore"):
            for name, pooled in sums.items():
                self.sums[name] = self.sums.get(name, 0) + np.array(pooled, np.float64)[:, :runs]

    def close_point(self, index: int, points: int) -> dict[str, np.ndarray]:
        if not self.curves:
            shape = (len(self.episodes), points)
            self.curves = {name: np.full(shape, np.nan, np.float32) for name in self.sums}
        last = {name: curve[:, index - 1] for name, curve in self.curves.items()}
        sums = {name: Pooled(*pair) for name, pair in self.sums.items()}
        with np.errstate(invalid="ignore", over="ignore"):
            point = next_point(sums, last, self.diverged, np)
            for name, value in point.items():
                self.curves[name][:, index] = value
        self.episodes += np.where(self.diverged, 0, sums["return"].events).astype(np.int64)
        self.sums = {}
        return point


def save(path: Path, log: Log, states: Any) -> None:
    arrays = {f"log/{name}": getattr(log, name) for name in _PLAIN_FIELDS}
    arrays |= {f"log/sums/{name}": array for name, array in log.sums.items()}
    arrays |= {f"log/curves/{name}": array for name, array in log.curves.items()}
    for keys, leaf in jax.tree.leaves_with_path(states):
        array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        if array.dtype.kind == "V":  # npz has no bfloat16; float32 holds it exactly
            array = array.astype(np.float32)
        arrays[f"state/{_name(keys)}"] = array[: len(log.episodes)]
    folder.write_arrays(path, arrays)


def load_log(path: Path) -> Log:
    arrays = folder.read_arrays(path, "log/")

    def under(prefix: str) -> dict[str, np.ndarray]:
        return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}

    with folder.reading(path):
        updates, seconds, episodes, diverged = (arrays[name] for name in _PLAIN_FIELDS)
    return Log(int(updates), float(seconds), episodes, diverged, under("sums/"), under("curves/"))


def load_states(path: Path, shapes: Any, place: Callable[[np.ndarray], Any]) -> Any:
    """The saved states in the structure of `shapes`; `place` gets each array, a row a run."""
    arrays = folder.read_arrays(path, "state/")

    def restore(keys: Any, shape: Any) -> jax.Array:
        array = arrays[_name(keys)]
        if _is_key(shape):
            return jax.random.wrap_key_data(place(array), dtype=shape.dtype)
        return place(array.astype(shape.dtype))

    with folder.reading(path):
        return jax.tree.map_with_path(restore, shapes)


_PLAIN_FIELDS = ("updates", "seconds", "episodes", "diverged")


def _name(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
