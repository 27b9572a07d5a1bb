"""A run folder as a `Run`: its tables, which are worked out from its waves, and its policies."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from common import select
from sweep.messages import UsageError, label, say
from sweep.store import changes, checkpoint, files, migration, snapshot
from sweep.store.contract import Algorithm
from sweep.store.files import Arrays
from sweep.store.log import COUNTS, score_columns, score_name
from sweep.store.manifest import Cell, Manifest, settings_of
from sweep.store.policy import Policy

if TYPE_CHECKING:
    import pandas as pd

TESTED = "tested"  # among a test's `env_digests`, that of the world it played


class Run:
    """A run folder. `summary` and each of `curves` have a row a run: by cell, then by seed.

    `config` is its `config.json`, and `search` has a search's trials, as in `search.csv`. It is
    `partial` while training is unfinished, and `summary` then has each run's `progress`.
    """

    def __init__(self, manifest: Manifest) -> None:
        import pandas as pd

        self.manifest, self.swept = manifest, manifest.swept_values
        self.path, self.cells, self.partial = manifest.path, manifest.cells, not manifest.finished
        self.search = manifest.search.table() if manifest.search else None
        cells = pd.DataFrame(map(self.swept, range(len(self.cells))), range(len(self.cells)))
        keys = each_seed(cells.map(lambda x: str(x) if isinstance(x, list) else x), manifest.seeds)
        keys["seed"] = manifest.first_seed + keys.index % manifest.seeds
        auc, final, *others = score_columns(manifest.env_scores)
        self.columns = ["episodes", auc, final, "diverged", "stuck", *others]
        self.scores, self.curves = _gather(manifest, self.columns)
        if manifest.finished and self.scores["progress"].min() < 1:  # its checkpoints were deleted
            self.curves = files.read_arrays(self.path / "curves.npz")
            self.scores = migration.scores(self.path, manifest.began_in_format, keys, self.columns)
        shown = {name: self.scores[name] for name in self.columns + ["progress"] * self.partial}
        self.summary = keys.assign(**shown).astype(dict.fromkeys(COUNTS, int))

    def __repr__(self) -> str:
        size = f"{len(self.cells):,} cell(s) × {self.manifest.seeds:,} seed(s)"
        return f"<Run of {self.manifest.algorithm} in {self.path}: {size}>\n{self.summary}"

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return self.manifest.as_dict()

    @functools.cached_property
    def algorithm(self) -> Algorithm:
        return snapshot.stored_algorithm(self.manifest)

    @property
    def tests(self) -> list[Run]:
        """What `sweep.play` has kept of the policies that it now has, in order of their worlds."""
        own = {block.waves for block in self.manifest.blocks}
        found = [
            Manifest.read(file.parent) for file in sorted(self.path.glob("tests/*/config.json"))
        ]
        found.sort(key=lambda test: _in_order(test.cells[0]["env_params"]))
        return [Run(test) for test in found if test.cells[0]["test"].get("of") in own]

    def tested_cell(self, test: Run) -> int | None:
        """Found by its settings, since a growth may renumber the cells."""
        tested = test.cells[0]
        for block in (x for x in self.manifest.blocks if x.waves == tested["test"]["of"]):
            for number in block.cells:
                cell = self.cells[number]
                names = settings_of(cell).keys() - {"env", "env_params"}
                homes = trained_with(cell, True), trained_with(cell, False)
                if all(tested.get(x) == cell[x] for x in names) and tested["trained_with"] in homes:
                    return number
        return None

    def each_episode(self, name: str) -> np.ndarray | None:
        """Of a test: `return` or one of the environment's scores, [seeds, episodes], if kept."""
        if not (file := self.path / "episodes.npz").exists():
            return None
        return files.read_arrays(file, name if name == "return" else f"scores/{name}").get("")

    def rows(self, cell: int) -> slice:
        return slice(cell * self.manifest.seeds, (cell + 1) * self.manifest.seeds)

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
        arrays = self.final_arrays(cell, seeds := seeds or self.manifest.all_seeds)
        changes.require_unchanged(self.manifest, self.algorithm, self.manifest.block_of(cell))
        programs = self.algorithm.programs(config := self.algorithm.config(self.cells[cell]))
        # --policies-only keeps no more than acting reads.
        if lacking := programs.policy_leaves - files.under(arrays, "state/").keys():
            raise UsageError(f"{self.path / 'checkpoint'} is damaged: it lacks {min(lacking)}")
        shapes = programs.init.shapes
        blank = jax.tree.map(lambda x: jnp.zeros((len(seeds), *x.shape), x.dtype), shapes)
        state = checkpoint.restore(arrays, blank, slice(None), jax.device_put)
        return Policy(config, state, self.algorithm, self.algorithm.task(config))

    def final_arrays(self, cell: int, seeds: Sequence[int]) -> Arrays:
        if not {*seeds} <= {*(known := self.manifest.all_seeds)}:
            raise UsageError(f"--seed: {self.path} has seeds {known[0]} to {known[-1]}")
        if not 0 <= cell < len(self.cells):
            raise UsageError(f"--cell: {self.path} has cells 0 to {len(self.cells) - 1}")
        blocks = [block for block in self.manifest.blocks if cell in block.cells]
        waves = (wave for wave in checkpoint.saved(self.manifest, blocks) if cell in wave.runs[0])
        finished = (wave for wave in waves if wave.updates == wave.cell["updates"])
        try:
            return checkpoint.take(finished, cell, seeds)
        except KeyError as error:
            cause = f"the checkpoint of seed {error.args[0] % 2**32} is missing or unfinished"
            raise UsageError(f"{self.path}: {cause}; repeat its command with --resume") from None


def load(path: str | Path) -> Run:
    """Open a run folder, finished or not. This reads data only; `Run.policy` runs code."""
    run = Run(Manifest.read(Path(path).expanduser()))
    if run.partial:
        share = run.scores["progress"].mean()
        say(f"note: {path} is partial: {share:.0%} of its steps are trained")
    return run


def trained_with(cell: Cell, is_home: bool) -> str:
    """How a test names the world of its cell's training."""
    return label(({} if is_home else {"env": cell["env"]}) | cell["env_params"])


def _in_order(params: dict[str, Any]) -> list[tuple]:
    """A parameter may be a number in one test, and drawn in another."""
    pairs = sorted(params.items())
    return [(k, x, "") if isinstance(x, int | float) else (k, np.inf, str(x)) for k, x in pairs]


def each_seed(cells: pd.DataFrame, seeds: int) -> pd.DataFrame:
    """A row for each cell, as a row for each run."""
    return cells.loc[cells.index.repeat(seeds)].reset_index(drop=True)


def _gather(manifest: Manifest, columns: list[str]) -> tuple[Any, Arrays]:
    """The scores and curves of all the runs. What no wave has is NaN, or 0 if it is a count."""
    parts = []
    for wave in checkpoint.saved(manifest):
        rows = wave.runs[0] * manifest.seeds + wave.runs[1] - manifest.first_seed
        parts.append((rows, *wave.log().results(wave.cell, manifest.log_points)))
    shape = manifest.runs, max([1, *(own["steps"].shape[1] for *_, own in parts)])
    scores = {name: np.full(manifest.runs, np.nan) for name in (*columns, "earned")}
    scores |= {name: np.zeros(manifest.runs) for name in (*COUNTS, "progress", "seconds")}
    curves: Any = collections.defaultdict(lambda: np.full(shape, np.nan, np.float32))
    curves["steps"] = np.zeros(shape, np.int32)
    for rows, own_scores, own_curves in parts:
        for name, values in own_scores.items():
            scores[name][rows] = values
        for name, values in own_curves.items():
            curves[name][rows, : values.shape[1]] = values
    return scores, {name: curves[name] for name in ("return", "mean_reward", *curves)}
