"""A run folder as a `Run`: its tables, and its policies."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from common import BaseConfig, select
from sweep.errors import UsageError
from sweep.store import checkpoint, files, migration, results
from sweep.store.checkpoint import Arrays, Wave
from sweep.store.contract import Algorithm
from sweep.store.manifest import Manifest, score_name
from sweep.store.policy import Policy
from sweep.store.snapshot import Snapshot
from sweep.text import say

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True)
class Source:
    """The code that a folder stores, ready to run. `within` names the folder of a growth."""

    path: Path
    manifest: Manifest
    within: str = ""

    @functools.cached_property
    def _loaded(self) -> tuple[Algorithm, dict[str, str]]:
        if not self.manifest.has_source:
            cause = "it was trained from objects in memory, whose source could not be recovered"
            raise UsageError(f"{self.path} cannot run: {cause}; its scores and curves still load")
        try:
            snapshot = Snapshot.read(self.path, self.manifest, self.within)
            return snapshot.run(self.manifest.env_defaults)
        except (SyntaxError, ImportError, OSError, ValueError, KeyError) as error:
            raise UsageError(f"cannot run the code in {self.path}: {error}") from error

    @property
    def algorithm(self) -> Algorithm:
        return self._loaded[0]

    def config_of(self, manifest: Manifest, cell: int) -> BaseConfig:
        return manifest.config(cell, self.algorithm.Config, self._loaded[1])

    def config(self, cell: int) -> BaseConfig:
        """Refused unless the code still computes what the cell was trained with."""
        config, manifest = self.config_of(self.manifest, cell), self.manifest
        trained = manifest.block_of(cell).digest
        if manifest.is_comparable and self.algorithm.programs(config).digest != trained:
            cause = "its copies, or data or a package that they use, have changed"
            raise UsageError(f"{self.path} no longer computes what was trained: {cause}")
        return config


@dataclasses.dataclass(frozen=True)
class Run:
    """A run folder. `summary` and each of `curves` have a row a run: by cell, then by seed."""

    path: Path
    manifest: Manifest
    summary: "pd.DataFrame"
    curves: Arrays

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """`config.json`."""
        return self.manifest.as_dict()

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

    @functools.cached_property
    def source(self) -> Source:
        return Source(self.path, self.manifest)

    @property
    def tests(self) -> list["Run"]:
        """What `sweep.play --env-params` found of the policies that it now has."""
        own = {block.waves for block in self.manifest.blocks}
        found = [load(file.parent) for file in self.path.glob("tests/*/config.json")]
        found.sort(key=lambda test: sorted(test.cells[0]["env_params"].items()))
        return [test for test in found if test.manifest.blocks[0].digest in own]

    def rows(self, cell: int) -> slice:
        return slice(cell * self.manifest.seeds, (cell + 1) * self.manifest.seeds)

    def swept(self, cell: int) -> dict[str, Any]:
        return self.manifest.swept_values(cell)

    def score_curves(self, cell: int, name: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """A cell's steps [points], and curves [seeds, points]: by default those that score it."""
        steps = self.curves["steps"][self.rows(cell)].max(0)
        points, curves = np.count_nonzero(steps), self.curves[name or score_name(self.cells[cell])]
        return steps[:points], curves[self.rows(cell), :points]

    def policy(self, seed: int | None = None, cell: int = 0) -> Policy:
        """A final policy; by default the first seed's. This runs the folder's code."""
        policy = self.policies(cell, [self.manifest.first_seed if seed is None else seed])
        return dataclasses.replace(policy, state=select(policy.state, 0))

    def policies(self, cell: int = 0, seeds: Sequence[int] | None = None) -> Policy:
        """A cell's final policies as one, whose `state` has a leading axis over the seeds."""
        seeds = seeds or self.manifest.all_seeds
        arrays, config = self.final_arrays(cell, seeds), self.source.config(cell)
        programs = self.source.algorithm.programs(config)
        # --policies-only keeps no more than acting reads.
        if lacking := programs.policy_leaves - files.under(arrays, "state/").keys():
            raise UsageError(f"{self.path / 'checkpoint'} is damaged: it lacks {min(lacking)}")
        shapes = programs.init.shapes
        blank = jax.tree.map(lambda x: jnp.zeros((len(seeds), *x.shape), x.dtype), shapes)
        state = checkpoint.restore(arrays, blank, slice(None), jax.device_put)
        return Policy(config, state, self.source.algorithm, self.source.algorithm.task(config))

    def final_arrays(self, cell: int, seeds: Sequence[int]) -> Arrays:
        if not {*seeds} <= {*(known := self.manifest.all_seeds)}:
            raise UsageError(f"--seed: {self.path} has seeds {known[0]} to {known[-1]}")
        if not 0 <= cell < len(self.cells):
            raise UsageError(f"--cell: {self.path} has cells 0 to {len(self.cells) - 1}")
        waves = Wave.saved(self.path, *(x for x in self.manifest.blocks if cell in x.cells))
        own = (x for x in waves if cell in x.runs[0] and x.updates == self.cells[cell]["updates"])
        try:
            return checkpoint.take(own, cell, np.array(seeds))
        except KeyError as error:
            cause = f"the checkpoint of seed {error.args[0] % 2**32} is missing or unfinished"
            raise UsageError(f"{self.path}: {cause}; repeat its command with --resume") from None


def load(path: str | Path) -> Run:
    """Open a run folder, finished or not. This reads data only; `Run.policy` runs code."""
    manifest = Manifest.read(path := Path(path).expanduser())
    scores, curves = results.gather(path, manifest)
    if not manifest.finished:
        say(f"note: {path} is partial: {scores['progress'].mean():.0%} of its steps are trained")
    elif (scores["progress"] < 1).any():
        wanted = results.keys(manifest), results.columns(manifest)
        scores, curves = migration.exported(path, manifest.began_in_format, *wanted)
    return Run(path, manifest, results.table(manifest, scores), curves)
