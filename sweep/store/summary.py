"""`summary.csv` and the curves: gathering them from the waves, and reading them back by key."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common import point_ends
from sweep.store import checkpoint, files, tables
from sweep.store.checkpoint import Wave
from sweep.store.log import WINDOWS, Log, Scores, point_scores
from sweep.store.manifest import Manifest, score_name, updates_of

if TYPE_CHECKING:
    import pandas as pd

SCORES = ("auc", "final_return")
_COUNTS = ("episodes", "diverged", "stuck")
_TRUTH = dict.fromkeys(("true", "wahr", "vrai", "verdadero", "vero", "waar", "1"), True)
_TRUTH |= dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar", "0"), False)


def gather(folder: Path, manifest: Manifest) -> tuple["pd.DataFrame", dict[str, np.ndarray], float]:
    """The summary, with each run's `progress`, the curves, and the seconds spent training."""
    columns: dict[str, np.ndarray] = {
        name: np.zeros(manifest.runs, int) if name in _COUNTS else np.full(manifest.runs, np.nan)
        for name in _columns(manifest)
    }
    columns["progress"] = np.zeros(manifest.runs)
    points = min(manifest.log_points, max(map(updates_of, manifest.cells)))
    curves = {"steps": np.zeros((manifest.runs, points), np.int32)}
    seconds = 0.0

    def curve(name: str) -> np.ndarray:
        if name not in curves:
            curves[name] = np.full((manifest.runs, points), np.nan, np.float32)
        return curves[name]

    curve("return"), curve("mean_reward")
    for wave in Wave.saved_in(folder):
        cells, seeds = manifest.blocks[wave.block].locate(wave.start, wave.stop)
        rows, cell = cells * manifest.seeds + seeds - manifest.first_seed, manifest.cells[cells[0]]
        log = checkpoint.load_log(wave.path(folder))
        log.stretch(updates_of(cell), manifest.log_points)
        ends = point_ends(log.goal, manifest.log_points)
        done = np.searchsorted(ends, log.updates, side="right")
        log.curves = {name: values[:, :done] for name, values in log.curves.items()}

        scores = _scores(log, score_name(cell), manifest)
        own = dict(zip((*SCORES, "stuck"), scores, strict=True))
        for name in cell.get("env_scores", ()):
            own[f"{name}_auc"], own[f"{name}_final"], _ = _scores(log, name, manifest)
        own |= {"episodes": log.episodes, "diverged": log.diverged}
        for name, values in (own | {"progress": log.updates / log.goal}).items():
            if name in columns:
                columns[name][rows] = values
        if scores.stuck.any() and log.curves:
            _end_stuck_curves(log, scores.stuck, ends[:done])
        curves["steps"][rows, :done] = ends[:done] * (cell["steps_run"] // log.goal)
        for name, values in log.curves.items():
            curve(name)[rows, :done] = values
        seconds += log.seconds
    used = max(int(curves["steps"].any(0).sum()), 1)
    return _keys(manifest).assign(**columns), {k: v[:, :used] for k, v in curves.items()}, seconds


def read(path: Path, manifest: Manifest) -> "pd.DataFrame":
    """The summary in its first order, whatever a spreadsheet did to its rows and its numbers."""
    columns = _columns(manifest)
    with files.reading(path):
        sheet = tables.Sheet(path, [*manifest.swept, "seed", *columns])
        order = np.argsort(_rows(sheet, manifest))
        summary = _keys(manifest)
        for name in columns:
            values = sheet.numbers(name)
            if name in _COUNTS and (gaps := ~(values % 1 == 0)).any():
                raise ValueError(
                    f"line {sheet.columns[name].index[gaps][0]} has no count of {name}"
                )
            summary[name] = values[order].astype(int if name in _COUNTS else float)
        for name in sheet.columns.keys() - summary.keys():  # a user's own
            try:
                summary[name] = sheet.numbers(name)[order]
            except ValueError:
                summary[name] = sheet.text(name).to_numpy()[order]
    return summary


def _columns(manifest: Manifest) -> list[str]:
    own = [f"{name}_{kind}" for name in manifest.env_scores for kind in ("auc", "final")]
    return ["episodes", *SCORES, "diverged", *["stuck"] * (manifest.began_in_format > 1), *own]


def _scores(log: Log, name: str, manifest: Manifest) -> Scores:
    if manifest.began_in_format > 1:
        return log.scores(name)
    return point_scores(log.curves.get(name, np.empty((len(log.episodes), 0))))


def _end_stuck_curves(log: Log, stuck: np.ndarray, ends: np.ndarray) -> None:
    """A curve repeats its last return between episodes, but not once they have stopped."""
    for name, (_, episodes) in log.windows.items():
        last = (point_ends(log.goal, WINDOWS) * (episodes > 0)).max(1)
        log.curves[name][stuck[:, None] & (np.append(0, ends[:-1]) >= last[:, None])] = np.nan


def _keys(manifest: Manifest) -> "pd.DataFrame":
    """The swept values and the seed of every run."""
    import pandas as pd

    cells = range(len(manifest.cells))
    values = [{k: _scalar(v) for k, v in manifest.swept_values(cell).items()} for cell in cells]
    keys = pd.DataFrame(values, index=cells)
    keys = keys.loc[keys.index.repeat(manifest.seeds)].reset_index(drop=True)
    return keys.assign(seed=manifest.first_seed + np.arange(manifest.runs) % manifest.seeds)


def _scalar(value: Any) -> Any:
    return str(value) if isinstance(value, list) else value


def _rows(sheet: tables.Sheet, manifest: Manifest) -> np.ndarray:
    """Which run each of the sheet's rows is."""
    import pandas as pd

    keys = _keys(manifest)
    found = {name: _matched(sheet, name, keys[name].unique()) for name in manifest.swept}
    asked = pd.MultiIndex.from_frame(pd.DataFrame(found | {"seed": sheet.numbers("seed")}))
    rows = pd.MultiIndex.from_frame(keys.astype({"seed": float})).get_indexer(asked)
    lines = sheet.columns["seed"].index
    if (rows < 0).any():
        raise ValueError(f"line {lines[rows < 0][0]} is of no run in config.json")
    if (again := pd.Series(rows).duplicated().to_numpy()).any():
        raise ValueError(f"line {lines[again][0]} repeats the settings and seed of an earlier one")
    if len(rows) < len(keys):
        lacking = keys.drop(index=rows).iloc[:1].to_dict("records")[0]
        raise ValueError(f"it has no row for {' '.join(f'{k}={v}' for k, v in lacking.items())}")
    return rows


def _matched(sheet: tables.Sheet, name: str, known: Any) -> np.ndarray:
    """A swept column as the values that were run. A spreadsheet may have rounded them."""
    if known.dtype == bool:
        return sheet.text(name).str.lower().map(_TRUTH).to_numpy()
    if known.dtype.kind not in "if":
        as_json = sheet.text(name).replace({r"^\((.*?),?\)$": r"[\1]"}, regex=True)
        return as_json.map({str(value): value for value in known}).to_numpy()
    values, known = sheet.numbers(name), np.sort(known)
    nearest = known[np.searchsorted((known[1:] + known[:-1]) / 2, values)]
    return np.where(np.isclose(values, nearest, rtol=0.01, atol=0), nearest, values)
