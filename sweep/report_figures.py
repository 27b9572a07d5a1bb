"""A report's figures, drawn from its tables: a panel a task, and one colour a method."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sweep import plots
from sweep.text import say

MOST_PANELS = 12
MOST_MARKERS = 30
MOST_TICKS = 7
LINES = ("-", "--", ":", "-.")


def draw_curves(out: Path, curves: pd.DataFrame, table: pd.DataFrame, labels: list[str]) -> None:
    chosen = table.set_index(["task", "method"]).sort_index()
    with _panels(out, "curves", curves) as panels:
        for axes, task, lines in panels:
            for method, line in lines.groupby("method", sort=False):
                row = chosen.loc[task, method]
                notes = [row["settings"]] if row["best_of"] > 1 else []
                notes += [f"{row['seeds']:,} seed(s)", *_failures(row)]
                name = f"{method} ({', '.join(notes)})"
                _band(axes, line["steps"], line, name, labels.index(str(method)))
            plots.steps_axis(axes)
            axes.set_ylabel(lines["score"].iloc[0])
            axes.legend()


def draw_sensitivity(out: Path, points: pd.DataFrame, metric: str, labels: list[str]) -> None:
    for field, of_field in points.groupby("field", sort=False):
        with _panels(out, f"sensitivity-{field}", of_field) as panels:
            for axes, _, lines in panels:
                _log_axis(axes, np.unique(lines["value"]))
                for method, line in lines.groupby("method", sort=False):
                    line = line.sort_values("value")
                    failures = ", ".join(_failures(line[["diverged", "unscored"]].sum()))
                    name = f"{method} ({failures})" if failures else str(method)
                    marker = "o" if len(line) <= MOST_MARKERS else ""
                    _band(axes, line["value"], line, name, labels.index(str(method)), marker)
                axes.set(xlabel=field, ylabel=metric)
                axes.legend()


@contextlib.contextmanager
def _panels(out: Path, name: str, rows: pd.DataFrame) -> Iterator[Sequence[tuple]]:
    by_task = rows.groupby("task", sort=False)
    tasks = list(itertools.islice(by_task, MOST_PANELS))
    if by_task.ngroups > len(tasks):
        say(f"note: {name}.png shows {len(tasks)} of {by_task.ngroups:,} tasks; the CSV has all")
    columns = 2 if len(tasks) == 4 else min(len(tasks), 3)
    files = (out / f"{name}.png", out / f"{name}.pdf")
    with plots.figure(*files, rows=-(-len(tasks) // columns), columns=columns) as axes:
        for spare in axes[len(tasks) :]:
            spare.remove()
        for panel, (task, _) in zip(axes, tasks, strict=False):
            panel.set_title(task)
        yield [(panel, *task) for panel, task in zip(axes, tasks, strict=False)]


def _band(axes: Any, x: Any, line: pd.DataFrame, name: str, index: int, marker: str = "") -> None:
    style = {"color": f"C{index % 10}", "linestyle": LINES[index // 10 % len(LINES)]}
    plots.band(axes, x, line["mean"], line["low"], line["high"], name, marker=marker, **style)


def _failures(counts: Any) -> list[str]:
    return [f"{counts[name]:,} {name}" for name in ("diverged", "unscored") if counts[name]]


def _log_axis(axes: Any, values: np.ndarray) -> None:
    if values.min() > 0:
        axes.set_xscale("log")
    else:  # linear only from zero to the nearest value, so that zero has a place
        axes.set_xscale("symlog", linthresh=np.abs(values[values != 0]).min(), linscale=0.6)
    plots.plain_ticks(axes.xaxis)
    if len(values) <= MOST_TICKS or 0 < values.max() < 30 * values.min():
        spaced = np.linspace(0, len(values) - 1, min(len(values), MOST_TICKS))
        axes.xaxis.set_ticks(values[np.rint(spaced).astype(int)])
        axes.xaxis.set_ticks([], minor=True)
