"""Each run's scores and curves. A finished block's are written once, and tables come from those."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common import point_ends
from sweep.store import files, migration
from sweep.store.checkpoint import Arrays, Wave
from sweep.store.digest import named_leaves
from sweep.store.log import COUNTS, Log
from sweep.store.manifest import Block, Manifest, score_name

if TYPE_CHECKING:
    import pandas as pd


def score_columns(env_scores: list[str]) -> list[str]:
    own = (f"{name}_{kind}" for name in env_scores for kind in ("auc", "final"))
    return ["auc", "final_return", *own]


def load_log(wave: Wave, manifest: Manifest) -> Log:
    goal = manifest.cells[wave.block.cells[0]]["updates"]
    with files.reading(wave.path):
        arrays = files.read_arrays(wave.path, "log/")
        return migration.log(arrays, goal, manifest.log_points, manifest.scoring)


def of_block(folder: Path, manifest: Manifest, block: Block) -> Arrays:
    """Its arrays under `scores/` and `curves/`, a row for each run, as far as it is trained."""
    if (folder / block.results).exists():
        return files.read_arrays(folder / block.results)
    cell, parts = manifest.cells[block.cells[0]], []
    for wave in Wave.saved(folder, block):
        log = load_log(wave, manifest)
        ends = point_ends(log.goal, manifest.log_points)
        done = ends[ends <= log.updates]
        scores, curves = log.results(done, score_name(cell), cell)
        curves["steps"] *= cell["steps_run"] // log.goal
        arrays = named_leaves({"scores": scores, "curves": curves})
        parts.append((np.arange(wave.start, wave.stop), arrays))
    return _stacked(block.runs, parts)


def gather(folder: Path, manifest: Manifest) -> tuple[Arrays, Arrays]:
    """The scores, with each run's `progress` and `seconds`, and the curves."""
    names = *columns(manifest), "progress", "seconds", "earned"
    blank = {f"scores/{name}": np.empty(0) for name in names}
    blank |= {f"curves/{name}": np.empty((0, 1), "f4") for name in ("return", "mean_reward")}
    parts = [(np.arange(0), blank | {"curves/steps": np.empty((0, 1), "i4")})]
    for block in manifest.blocks:
        cells, seeds = block.locate(0, block.runs)
        rows = cells * manifest.seeds + seeds - manifest.first_seed
        parts.append((rows, of_block(folder, manifest, block)))
    with files.reading(folder / "results"):
        arrays = _stacked(manifest.runs, parts)
    return files.under(arrays, "scores/"), files.under(arrays, "curves/")


def _stacked(runs: int, parts: list[tuple[np.ndarray, Arrays]]) -> Arrays:
    """Arrays for some rows each, as arrays for all. What none has is NaN, or 0 if it is a count."""
    whole: dict[str, Any] = {}
    for name in dict.fromkeys(name for _, arrays in parts for name in arrays):
        own = [(rows, arrays[name]) for rows, arrays in parts if name in arrays]
        is_count = name.partition("/")[2] in (*COUNTS, "steps", "progress", "seconds")
        shape = runs, *max(x.shape[1:] for _, x in own)
        whole[name] = np.full(shape, 0 if is_count else np.nan, own[0][1].dtype)
        for rows, x in own:
            whole[name][rows, *map(slice, x.shape[1:])] = x
    return whole


def columns(manifest: Manifest) -> list[str]:
    auc, final, *others = score_columns(manifest.env_scores)
    return ["episodes", auc, final, "diverged", "stuck", *others]


def table(manifest: Manifest, scores: Arrays) -> "pd.DataFrame":
    names = columns(manifest) + ["progress"] * (not manifest.finished)
    return keys(manifest).assign(**{x: scores[x] for x in names}).astype(dict.fromkeys(COUNTS, int))


def keys(manifest: Manifest) -> "pd.DataFrame":
    """The swept values and the seed of every run."""
    import pandas as pd

    def plain(value: Any) -> Any:
        return str(value) if isinstance(value, list) else value

    cells = range(len(manifest.cells))
    values = [{k: plain(x) for k, x in manifest.swept_values(cell).items()} for cell in cells]
    rows = pd.DataFrame(values, cells)
    rows = rows.loc[rows.index.repeat(manifest.seeds)].reset_index(drop=True)
    return rows.assign(seed=manifest.first_seed + np.arange(manifest.runs) % manifest.seeds)
