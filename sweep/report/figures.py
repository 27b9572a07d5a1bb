"""A report's figures, drawn from its tables: a panel a task, and one colour a method."""

import contextlib
import itertools
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sweep.report import latex, plots, stats

COLUMN = (3.3, 2.6)  # inches: a panel fills one column of a two-column paper
MOST_MARKERS = 30
MOST_TICKS = 7
FAILED = "× marks failed runs, and a mean there is of those with a score"
LINES = ("-", "--", ":", "-.")


class Look(NamedTuple):
    """How the learning curves are drawn."""

    xlim: Sequence[float] | None = None
    ylim: Sequence[float] | None = None
    log_scale: bool = False
    lines: Mapping[str, float] = {}  # levels to mark, by their labels


def curves(bands: pd.DataFrame, table: pd.DataFrame, labels: list[str], look: Look) -> Any:
    chosen = table.set_index(["task", "method"]).sort_index()
    seeds = " to ".join(f"{x:,}" for x in table["seeds"].agg(["min", "max"]).unique())
    with _panels(bands, "task", table, f"means of {seeds} seeds, ± 95%") as (canvas, panels):
        for axes, task, lines in panels:
            axes.set_ylabel(lines["score"].iloc[0].replace("_", " "))
            for method, line in lines.groupby("method", sort=False):
                failures = ", ".join(_failures(chosen.loc[task, method]))
                name, index = f"{method} ({failures})" if failures else method, labels.index(method)
                if lines["method"].is_unique:  # a test of final policies has one point for each
                    error, colour = line["high"] - line["mean"], _style(index)["color"]
                    axes.errorbar([name], line["mean"], error, fmt="o", color=colour)
                    axes.margins(x=0.25)
                else:
                    _band(axes, line["steps"], line, name, index)
            if not lines["method"].is_unique:
                _dress(axes, lines, look)
    return canvas


def _dress(axes: Any, lines: pd.DataFrame, look: Look) -> None:
    for name, level in look.lines.items():
        axes.axhline(level, color="0.3", linestyle=":", label=name)
    late = lines[lines["steps"] >= lines.groupby("method")["steps"].transform("max") / 2]
    levels = pd.Series([*late["mean"], *late["low"], *late["high"], *look.lines.values()])
    (low, high), span = axes.get_ylim(), levels.max() - levels.min()
    if look.log_scale:
        axes.set_yscale("log" if lines["mean"].min() > 0 else "symlog")
        plots.plain_ticks(axes.yaxis)
    elif lines["method"].nunique() + len(look.lines) > 1 and span > 0:
        # The second half of the curves gets about a quarter of the height, or more.
        below, above = (3, 0.3) if levels.min() - low > high - levels.max() else (0.3, 3)
        axes.set_ylim(max(low, levels.min() - below * span), min(high, levels.max() + above * span))
    plots.steps_axis(axes)
    axes.set(xlim=look.xlim, ylim=look.ylim)
    axes.legend()


def sensitivity(points: pd.DataFrame, field: str, metric: str, labels: list[str]) -> Any:
    key = f"95% bands; {FAILED}" if points["failed"].any() else "95% bands"
    with _panels(points, "task", points, key) as (canvas, panels):
        for axes, _, lines in panels:
            _log_axis(axes, np.unique(lines["value"]))
            for method, line in lines.groupby("method", sort=False):
                line = line.sort_values("value")
                failures = ", ".join(_failures(line[["diverged", "stuck"]].sum()))
                name = f"{method} ({failures})" if failures else str(method)
                marker = "o" if len(line) <= MOST_MARKERS else ""
                mean, spread = line["scored_mean"], line["scored_ci"]
                line = line.assign(mean=mean, low=mean - spread, high=mean + spread)
                _band(axes, line["value"], line, name, labels.index(method), marker)
                axes.plot(*line[line["failed"] > 0][["value", "mean"]].to_numpy().T, "rx")
            axes.set(xlabel=field, ylabel=metric)
            axes.legend()
    return canvas


def heat_map(points: pd.DataFrame, x: str, y: str, metric: str) -> Any:
    points = points.assign(panel=points["method"] + ": " + points["task"])
    with _panels(points, "panel", points, FAILED) as (canvas, panels):
        for axes, _, own in panels:
            grid = own.pivot(index="y", columns="x", values="scored_mean")
            picture = axes.imshow(grid, origin="lower", aspect="auto", interpolation="nearest")
            canvas.colorbar(picture, ax=axes, label=metric)
            rows, columns = np.nonzero(own.pivot(index="y", columns="x", values="failed") > 0)
            axes.plot(columns, rows, "rx", markersize=4)
            for axis, values in ((axes.xaxis, grid.columns), (axes.yaxis, grid.index)):
                places = _spaced(len(values), 5)
                axis.set_ticks(places, [f"{value:.3g}" for value in values[places]])
            axes.set(xlabel=x, ylabel=y)
            axes.grid(False)
    return canvas


def best_so_far(rows: pd.DataFrame, labels: list[str]) -> Any:
    with _panels(rows, "task", None, "on the search's own seeds, so too high") as (canvas, panels):
        for axes, _, lines in panels:
            for method, line in lines.groupby("method", sort=False):
                style = _style(labels.index(method)) | {"drawstyle": "steps-post"}
                axes.plot(line["budget"], line["best"], label=f" {method}", **style)
            plots.steps_axis(axes)
            axes.set(xlabel="steps of all trials", ylabel=f"best {lines['metric'].iloc[0]} so far")
            axes.legend()
    return canvas


def trials(rows: pd.DataFrame, field: str, labels: list[str]) -> Any:
    """A panel for each length, since a score after few steps is not one after many."""
    rows = rows.dropna(subset=field).sort_values(["task", "steps"], ascending=[True, False])
    is_number = all(type(x) in (int, float) for x in rows[field].tolist())
    rows["x"] = rows[field].astype(float if is_number else str)
    rows["panel"] = rows["task"] + rows["steps"].map(", {:,} steps".format)
    with _panels(rows, "panel", None, "trials by where they stopped; × failed") as (canvas, panels):
        for axes, _, own in panels:
            level = np.full(len(rows), own["score"].mean())
            axes.plot(rows["x"], level, alpha=0)  # so that every panel has the same range
            if is_number and rows[field].max() > 10 * rows[field].min() > 0:
                axes.set_xscale("log")
                plots.plain_ticks(axes.xaxis)
            for method, dots in own.groupby("method", sort=False):
                colour = _style(labels.index(method))["color"]
                lost = dots["x"][dots["score"].isna()]
                axes.scatter(dots["x"], dots["score"], 12, colour, label=f" {method}")
                along_the_foot = {"transform": axes.get_xaxis_transform(), "color": colour}
                axes.plot(lost, [0.02] * len(lost), "x", **along_the_foot)
            axes.set(xlabel=field, ylabel=own["metric"].iloc[0])
            axes.legend(frameon=True)  # or its dots would pass for trials
    return canvas


def aggregate(rows: pd.DataFrame, profiles: pd.DataFrame, labels: list[str]) -> Any:
    """A panel for each statistic, and one for the performance profiles."""
    statistics = list(rows.groupby("statistic", sort=False))
    size = (2.25, max(1.8, 0.25 * len(labels)))
    with plots.figure(panels=len(statistics) + 1, size=size, style=plots.PAPER) as panels:
        for axes, (statistic, own) in zip(panels, statistics, strict=False):
            for row in own.itertuples():
                place = labels.index(row.method)
                colour = _style(place)["color"]
                axes.plot([row.low, row.high], [place] * 2, color=colour, linewidth=6, alpha=0.5)
                axes.plot(row.value, place, "|", color=colour, markersize=11, markeredgewidth=2)
            lost = dict(zip(own["method"], own["diverged"] + own["stuck"], strict=True))
            names = [
                f"{name} ({lost[name]:,} failed)" if lost.get(name) else name for name in labels
            ]
            axes.set_yticks(range(len(labels)), names)
            axes.set(title=latex.TITLES[str(statistic)], ylim=(len(labels) - 0.5, -0.5))
            is_chance = statistic == "p_improvement"
            axes.set_xlabel(f"over {labels[0]}" if is_chance else "normalised score")
        for method, line in profiles.groupby("method", sort=False):
            line = line.rename(columns={"value": "mean"})
            _band(panels[-1], line["threshold"], line, str(method), labels.index(method))
        panels[-1].set(title="Profile", xlabel="normalised score", ylabel="share of runs above")
    return panels[0].figure


@contextlib.contextmanager
def _panels(
    rows: pd.DataFrame, by: str, table: pd.DataFrame | None, key: str = "95% bands"
) -> Iterator[tuple[Any, Sequence[tuple]]]:
    groups = rows.groupby(by, sort=False)
    shown = list(itertools.islice(groups, plots.MOST_PANELS))
    notes = {
        key: True,
        "settings picked on half the seeds, drawn from the rest": table is not None
        and (table["picked_on"] > 0).any(),
        stats.TOO_FEW: table is not None and table["too_few_seeds"].any(),
        f"{len(shown)} of {groups.ngroups:,} panels": groups.ngroups > len(shown),
    }
    with plots.figure(panels=len(shown), size=COLUMN, style=plots.PAPER) as axes:
        for panel, (title, _) in zip(axes, shown, strict=True):
            panel.set_title(textwrap.fill(re.sub(r"(=\d+)\.0\b", r"\1", str(title)), 45))
        canvas = axes[0].figure
        caption = textwrap.fill(
            "; ".join(filter(notes.get, notes)), int(20 * canvas.get_figwidth())
        )
        canvas.supxlabel(caption, fontsize=6)
        yield canvas, [(panel, *group) for panel, group in zip(axes, shown, strict=True)]


def _style(index: int) -> dict[str, str]:
    return {"color": f"C{index % 10}", "linestyle": LINES[index // 10 % len(LINES)]}


def _band(axes: Any, x: Any, line: pd.DataFrame, name: str, index: int, marker: str = "") -> None:
    plots.band(
        axes, x, line["mean"], line["low"], line["high"], name, marker=marker, **_style(index)
    )


def _failures(counts: Any) -> list[str]:
    return [f"{counts[name]:,} {name}" for name in ("diverged", "stuck") if counts[name]]


def _spaced(count: int, most: int) -> np.ndarray:
    return np.rint(np.linspace(0, count - 1, min(count, most))).astype(int)


def _log_axis(axes: Any, values: np.ndarray) -> None:
    if values.min() > 0:
        axes.set_xscale("log")
    elif values.any():  # linear only from zero to the nearest value, so that zero has a place
        axes.set_xscale("symlog", linthresh=np.abs(values[values != 0]).min(), linscale=0.6)
    plots.plain_ticks(axes.xaxis)
    if len(values) <= MOST_TICKS or 0 < values.max() < 30 * values.min():
        axes.xaxis.set_ticks(values[_spaced(len(values), MOST_TICKS)])
        axes.xaxis.set_ticks([], minor=True)
