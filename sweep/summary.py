"""The end of a run: its checkpoints gathered into results, a figure and a printed table."""

from pathlib import Path
from typing import Any

import numpy as np
from common.loop import point_ends

from sweep import checkpoint, folder, plots
from sweep.checkpoint import Wave
from sweep.results import SCORES, Run, score_name, swept_values
from sweep.stats import finite_mean, mean_interval
from sweep.text import label, plus_minus

MOST_TABLE_ROWS = 40
MOST_CURVES = 10
_COLUMNS = ("seed", "episodes", *SCORES, "diverged")


def write(path: Path, record: dict[str, Any]) -> Run:
    """Gather the waves into `summary.csv`, `curves.npz` and `curves.png`, and mark the run done."""
    import pandas as pd

    cells, seeds = record["cells"], record["seeds"]
    runs, group_of_cell = len(cells) * seeds, np.array([cell["group"] for cell in cells])
    columns = {name: np.zeros(runs, float if name in SCORES else int) for name in _COLUMNS}
    columns["seed"] = record["first_seed"] + np.arange(runs) % seeds
    logs = {wave: checkpoint.load_log(wave.path(path)) for wave in Wave.saved_in(path)}
    shape = (runs, max(log.curves["return"].shape[1] for log in logs.values()))
    curves: dict[str, np.ndarray] = {"steps": np.zeros(shape, np.int64)}

    for wave, log in logs.items():
        cell_in_group, seed = np.divmod(np.arange(wave.start, wave.stop), seeds)
        cell = np.flatnonzero(group_of_cell == wave.group)[cell_in_group]
        rows, settings = cell * seeds + seed, cells[cell[0]]
        ends = point_ends(log.updates, record["log_points"])
        curves["steps"][rows, : len(ends)] = ends * (settings["steps_run"] // log.updates)
        for name, curve in log.curves.items():
            if name not in curves:
                curves[name] = np.full(shape, np.nan, np.float32)
            curves[name][rows, : len(ends)] = curve
        columns["auc"][rows], columns["final_return"][rows] = scores(
            log.curves[score_name(settings)]
        )
        columns["episodes"][rows], columns["diverged"][rows] = log.episodes, log.diverged

    swept = pd.DataFrame([swept_values(record, cell) for cell in cells], index=range(len(cells)))
    summary = swept.loc[swept.index.repeat(seeds)].reset_index(drop=True).assign(**columns)
    run = Run(path, record, summary, curves)
    folder.write_bytes(path / "summary.csv", summary.to_csv(index=False, na_rep="nan").encode())
    folder.write_arrays(path / "curves.npz", curves)
    _plot(run)
    record |= {"finished": True, "run_seconds": sum(log.seconds for log in logs.values())}
    folder.write_manifest(path, record)
    return run


def scores(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For curves [runs, points]: the mean of the finite points, and of their last tenth."""
    finite = np.isfinite(curves)
    from_end = np.cumsum(finite[:, ::-1], axis=1)[:, ::-1]
    last_tenth = from_end <= np.maximum(finite.sum(1, keepdims=True) // 10, 1)
    return finite_mean(curves, 1), finite_mean(np.where(last_tenth, curves, np.nan), 1)


def table(run: Run) -> str:
    """Each cell's means with 95% intervals, and the runs that diverged or have no score."""
    import pandas as pd

    shown, lines = _best_cells(run, MOST_TABLE_ROWS), []
    for cell in shown:
        rows = run.summary[run.rows(cell)]
        line = {"cell": cell, "settings": label(run.swept(cell))} if run.config["swept"] else {}
        line["seeds"] = len(rows)
        for name in (*SCORES, "episodes"):
            line[name] = plus_minus(*mean_interval(rows[name].to_numpy(float)))
        lines.append(
            line | {"diverged": rows["diverged"].sum(), "unscored": rows["auc"].isna().sum()}
        )
    notes = ["± is the 95% interval of the mean over seeds"] if run.config["seeds"] > 1 else []
    if len(shown) < len(run.cells):
        diverged = f"{run.summary['diverged'].sum():,} runs diverged in all"
        notes.append(f"the best {len(shown)} of {len(run.cells):,} cells by auc; {diverged}")
    if any(cell["continuing"] for cell in run.cells):
        notes.append("a continuing task is scored by its mean reward")
    if run.summary["auc"].isna().any():
        notes.append("unscored runs ended no episode, or diverged first; the means leave them out")
    return "\n".join([pd.DataFrame(lines).to_string(index=False), *notes])


def _best_cells(run: Run, most: int) -> list[int]:
    auc = finite_mean(run.summary["auc"].to_numpy().reshape(len(run.cells), -1), axis=1)
    return sorted(np.argsort(-auc, kind="stable")[:most].tolist())


def _plot(run: Run) -> None:
    shown = _best_cells(run, MOST_CURVES)
    title = f"{run.config['algorithm']}, {run.config['seeds']:,} seed(s), 95% band"
    if "env" not in run.config["swept"]:
        title = f"{run.cells[0]['env']}: {title}"
    if len(shown) < len(run.cells):
        title += f"; best {len(shown)} of {len(run.cells):,} cells"
    with plots.figure(run.path / "curves.png", size=(7, 4.4)) as (axes,):
        for cell in shown:
            steps, curves = run.score_curves(cell)
            mean, spread = mean_interval(curves)
            diverged = run.summary["diverged"][run.rows(cell)].sum()
            name = label(run.swept(cell)) + (f" ({diverged} diverged)" if diverged else "")
            plots.band(axes, steps, mean, mean - spread, mean + spread, name)
        axes.set(title=title, ylabel=" or ".join(sorted({score_name(run.cells[c]) for c in shown})))
        plots.steps_axis(axes)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
