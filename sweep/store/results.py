"""A run folder as a `Run`: loading one, and writing its results when training ends."""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common import select
from sweep.errors import UsageError
from sweep.store import files, migration, summary
from sweep.store.contract import Algorithm
from sweep.store.copies import saved_algorithm
from sweep.store.manifest import Manifest, score_name
from sweep.store.policy import Policy, load_policies
from sweep.text import say

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True)
class Run:
    """A run folder. `summary` and each of `curves` have a row a run: by cell, then by seed."""

    path: Path
    config: dict[str, Any]  # config.json
    summary: "pd.DataFrame"
    curves: dict[str, np.ndarray]

    @functools.cached_property
    def manifest(self) -> Manifest:
        return Manifest.from_dict(self.config)

    @property
    def cells(self) -> list[dict[str, Any]]:
        return self.manifest.cells

    @property
    def partial(self) -> bool:
        """Whether training is unfinished. `summary` then has each run's `progress`, from 0 to 1."""
        return not self.manifest.finished

    @property
    def search(self) -> "pd.DataFrame | None":
        """A search's trials, as in `search.csv`."""
        return self.manifest.search.table() if self.manifest.search else None

    def rows(self, cell: int) -> slice:
        return slice(cell * self.manifest.seeds, (cell + 1) * self.manifest.seeds)

    def swept(self, cell: int) -> dict[str, Any]:
        return self.manifest.swept_values(cell)

    def score_curves(self, cell: int, name: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """A cell's steps [points], and curves [seeds, points]: by default those that score it."""
        steps = self.curves["steps"][self.rows(cell)].max(0)
        points = np.count_nonzero(steps)
        curves = self.curves[name or score_name(self.cells[cell])]
        return steps[:points], curves[self.rows(cell), :points]

    def policy(self, seed: int | None = None, cell: int = 0) -> Policy:
        """A final policy; by default the first seed's. This runs the folder's code."""
        policy = self.policies(cell, [self.manifest.first_seed if seed is None else seed])
        return dataclasses.replace(policy, state=select(policy.state, 0))

    def policies(self, cell: int = 0, seeds: list[int] | None = None) -> Policy:
        """A cell's final policies as one, whose `state` has a leading axis over the seeds."""
        own = range(self.manifest.first_seed, self.manifest.first_seed + self.manifest.seeds)
        if any(seed not in own for seed in seeds or ()):
            raise UsageError(f"--seed: {self.path} has seeds {own[0]} to {own[-1]}")
        if not 0 <= cell < len(self.cells):
            raise UsageError(f"--cell: {self.path} has cells 0 to {len(self.cells) - 1}")
        return load_policies(self.path, self.manifest, self._algorithm, cell, seeds or own)

    @functools.cached_property
    def _algorithm(self) -> Algorithm:
        return saved_algorithm(self.path, self.manifest)


def load(path: str | Path) -> Run:
    """Open a run folder, finished or not. This reads data only; `Run.policy` runs code."""
    path = Path(path).expanduser()
    manifest = Manifest.read(path)
    if not manifest.finished:
        scores, curves, _ = summary.gather(path, manifest)
        say(f"note: {path} is partial: {scores['progress'].mean():.0%} of its steps are trained")
        return Run(path, manifest.as_dict(), summary.table(manifest, scores), curves)
    curves = files.read_arrays(path / "curves.npz")
    with files.reading(path / "curves.npz"):
        if any(len(curves[name]) != manifest.runs for name in ("steps", "return", "mean_reward")):
            raise ValueError(f"it should have {manifest.runs} rows")
    with files.reading(path / "scores.npz"):
        table = summary.table(manifest, _final_scores(path, manifest))
    return Run(path, manifest.as_dict(), table, curves)


def _final_scores(path: Path, manifest: Manifest) -> summary.Arrays:
    """From the first of their three records that the folder has."""
    if (path / "scores.npz").exists():
        return files.read_arrays(path / "scores.npz")
    scores = summary.gather(path, manifest)[0]
    if (scores.pop("progress") == 1).all():
        return scores
    return migration.exported_scores(path, summary.keys(manifest), list(scores))


def finish(path: Path, manifest: Manifest) -> Run:
    """Gather the waves into `scores.npz` and `curves.npz`, unless that is done already."""
    if not (
        manifest.finished and (path / "scores.npz").exists() and (path / "curves.npz").exists()
    ):
        scores, curves, manifest.run_seconds = summary.gather(path, manifest)
        del scores["progress"]
        files.write_arrays(path / "scores.npz", scores)
        files.write_arrays(path / "curves.npz", curves)
    manifest.finished = True
    manifest.write(path)
    return load(path)
