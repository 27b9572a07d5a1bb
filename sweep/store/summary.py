"""Each run's scores and curves, gathered from the waves."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common import point_ends
from sweep.store import checkpoint, migration
from sweep.store.checkpoint import Wave
from sweep.store.log import WINDOWS, Log, Scores, point_scores
from sweep.store.manifest import Manifest, score_name

if TYPE_CHECKING:
    import pandas as pd

Arrays = dict[str, np.ndarray]
SCORES = ("auc", "final_return")
_COUNTS = ("episodes", "diverged", "stuck")


def gather(folder: Path, manifest: Manifest) -> tuple[Arrays, Arrays, float]:
    """The scores, with each run's `progress`, the curves, and the seconds spent training."""
    columns = {name: np.full(manifest.runs, np.nan) for name in _columns(manifest)}
    columns |= {name: np.zeros(manifest.runs) for name in (*_COUNTS, "progress")}
    points = min(manifest.log_points, max(cell["updates"] for cell in manifest.cells))
    curves = {"steps": np.zeros((manifest.runs, points), np.int32)}
    seconds = 0.0

    def curve(name: str) -> np.ndarray:
        if name not in curves:
            curves[name] = np.full((manifest.runs, points), np.nan, np.float32)
        return curves[name]

    curve("return"), curve("mean_reward")
    for wave in Wave.saved_in(folder := manifest.waves_in(folder)):
        cells, seeds = manifest.blocks[wave.block].locate(wave.start, wave.stop)
        rows, cell = cells * manifest.seeds + seeds - manifest.first_seed, manifest.cells[cells[0]]
        log = checkpoint.load_log(wave.path(folder))
        migration.lay_out(log, cell["updates"], manifest.log_points)
        ends = point_ends(log.goal, manifest.log_points)
        done = np.searchsorted(ends, log.updates, side="right")
        log.curves = {name: values[:, :done] for name, values in log.curves.items()}

        for name, prefix in cell.get("geometric_means", {}).items():
            log.add_geometric_mean(name, prefix)
        scores = _scores(log, score_name(cell), manifest)
        own = dict(zip((*SCORES, "stuck"), scores, strict=True))
        for name in cell["env_scores"]:
            own[f"{name}_auc"], own[f"{name}_final"], _ = _scores(log, name, manifest)
        own |= {"episodes": log.episodes, "diverged": log.diverged}
        for name, values in (own | {"progress": log.updates / log.goal}).items():
            columns[name][rows] = values
        if scores.stuck.any() and log.curves:
            _end_stuck_curves(log, scores.stuck, ends[:done])
        curves["steps"][rows, :done] = ends[:done] * (cell["steps_run"] // log.goal)
        for name, values in log.curves.items():
            curve(name)[rows, :done] = values
        seconds += log.seconds
    used = max(int(curves["steps"].any(0).sum()), 1)
    return columns, {k: v[:, :used] for k, v in curves.items()}, seconds


def score_columns(env_scores: list[str]) -> list[str]:
    return [*SCORES, *(f"{name}_{kind}" for name in env_scores for kind in ("auc", "final"))]


def _columns(manifest: Manifest) -> list[str]:
    return ["episodes", *SCORES, "diverged", "stuck", *score_columns(manifest.env_scores)[2:]]


def table(manifest: Manifest, scores: Arrays) -> "pd.DataFrame":
    return keys(manifest).assign(**scores).astype(dict.fromkeys(_COUNTS, int))


def _scores(log: Log, name: str, manifest: Manifest) -> Scores:
    if manifest.scoring == "windows":
        return log.scores(name)
    auc, final, _ = point_scores(log.curves.get(name, np.empty((len(log.episodes), 0))))
    return Scores(auc, final, np.isnan(auc) & ~log.diverged & (log.updates == log.goal))


def _end_stuck_curves(log: Log, stuck: np.ndarray, ends: np.ndarray) -> None:
    """A curve repeats its last return between episodes, but not once they have stopped."""
    for name in log.windows.keys() & log.curves.keys():
        last = (point_ends(log.goal, WINDOWS) * (log.windows[name][1] > 0)).max(1)
        log.curves[name][stuck[:, None] & (np.append(0, ends[:-1]) >= last[:, None])] = np.nan


def keys(manifest: Manifest) -> "pd.DataFrame":
    """The swept values and the seed of every run."""
    import pandas as pd

    cells = range(len(manifest.cells))
    values = [{k: _scalar(v) for k, v in manifest.swept_values(cell).items()} for cell in cells]
    rows = pd.DataFrame(values, index=cells)
    rows = rows.loc[rows.index.repeat(manifest.seeds)].reset_index(drop=True)
    return rows.assign(seed=manifest.first_seed + np.arange(manifest.runs) % manifest.seeds)


def _scalar(value: Any) -> Any:
    return str(value) if isinstance(value, list) else value
