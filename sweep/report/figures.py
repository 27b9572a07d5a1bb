"""A report's figures, drawn from its tables: a panel a task, and one colour a method."""

import itertools
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sweep.report import plots, stats
from sweep.report.aggregate import TITLES
from sweep.report.methods import episode_score

COLUMN = (3.3, 2.6)  # inches: a panel fills one column of a two-column paper
MOST_MARKERS, MOST_TICKS = 30, 7
FAILED = "× marks failed runs, and a mean there is of those with a score"
BAR = {"linewidth": 6, "alpha": 0.5, "solid_capstyle": "butt"}  # a cap would pass the interval
LINES = ("-", "--", ":", "-.")


class Look(NamedTuple):
    """How the learning curves are drawn. `size` holds for every figure."""

    xlim: Sequence[float] | None = None
    ylim: Sequence[float] | None = None
    log_scale: bool = False
    lines: Mapping[str, float] = {}  # levels to mark, by their labels
    xlabel: str | None = None
    ylabel: str | None = None  # of the tests too
    test_xlabel: str | None = None
    size: Sequence[float] | None = None  # of a panel, in inches


class Drawn(NamedTuple):
    figure: Any
    caption: str


def curves(bands: pd.DataFrame, methods: list[str], table: pd.DataFrame, look: Look) -> Drawn:
    def draw(axes: Any, panel: pd.DataFrame, lines: list[tuple]) -> None:
        axes.set_ylabel(panel["score"].iloc[0].replace("_", " "))
        if panel["method"].is_unique:  # a curve of one point has no line to draw
            return _side_by_side(axes, lines, "mean")
        for line, name, style in lines:
            plots.band(axes, line["steps"], line["mean"], line["low"], line["high"], name, **style)
        for name, level in look.lines.items():
            axes.axhline(level, color="0.3", linestyle=":", label=name)
        late = panel[panel["steps"] >= panel.groupby("method")["steps"].transform("max") / 2]
        levels = pd.Series([*late["mean"], *late["low"], *late["high"], *look.lines.values()])
        (low, high), least, most = axes.get_ylim(), levels.min(), levels.max()
        if look.log_scale:
            axes.set_yscale("log" if panel["mean"].min() > 0 else "symlog")
            plots.plain_ticks(axes.yaxis)
        elif len(lines) + len(look.lines) > 1 and (span := most - least) > 0:
            # The second half of the curves gets about a quarter of the height, or more.
            below, above = (3, 0.3) if least - low > high - most else (0.3, 3)
            axes.set_ylim(max(low, least - below * span), min(high, most + above * span))
        plots.steps_axis(axes)
        axes.set(xlim=look.xlim, ylim=look.ylim)

    seeds = " to ".join(f"{x:,}" for x in table["seeds"].agg(["min", "max"]).unique())
    counts = table[["task", "method", "diverged", "stuck", "picked_on", "too_few_seeds"]]
    bands = bands.merge(counts, "left")
    bands.loc[bands.duplicated(["task", "method"]), ["diverged", "stuck"]] = 0
    return _panels(bands, methods, draw, f"means of {seeds} seeds, with 95% bands", look)


def tests(points: pd.DataFrame, methods: list[str], look: Look) -> Drawn:
    def draw(axes: Any, panel: pd.DataFrame, lines: list[tuple]) -> None:
        if panel["value"].max() > 30 * panel["value"].min() > 0:
            _log_axis(axes, np.unique(panel["value"]))
        _against_value(axes, panel, lines)
        axes.set_ylabel(episode_score(panel["metric"].iloc[0]))
        ranges = panel[["trained_low", "trained_high"]].dropna().drop_duplicates()
        for low, high in ranges.itertuples(index=False):
            if low < high:
                axes.axvspan(low, high, color="0.5", alpha=0.15, linewidth=0, zorder=0)
            else:
                axes.axvline(low, color="0.5", alpha=0.3, linewidth=3, zorder=0)

    key = "final policies, with 95% bands; grey marks the values that were trained on"
    key += f"; {FAILED}" * bool(points["failed"].any())
    return _panels(points.assign(task=points["group"]), methods, draw, key, look)


def finals(rows: pd.DataFrame, methods: list[str], look: Look) -> Drawn:
    """The tests that lie on no curve."""

    def draw(axes: Any, panel: pd.DataFrame, lines: list[tuple]) -> None:
        axes.set_ylabel(episode_score(panel["metric"].iloc[0]))
        _side_by_side(axes, lines, "scored_mean")

    key = "final policies, with 95% intervals" + f"; {FAILED}" * bool(rows["failed"].any())
    return _panels(
        rows.assign(high=rows["scored_mean"] + rows["scored_ci"]), methods, draw, key, look
    )


def _side_by_side(axes: Any, lines: list[tuple], mean: str) -> None:
    """A point for each method, with its interval."""
    for place, (line, _, style) in enumerate(lines):
        spread = line["high"] - line[mean]
        axes.errorbar([place], line[mean], spread, fmt="o", color=style["color"])
        if np.any(line.get("failed", 0)):
            axes.plot([place], line[mean], "rx")
    names = [textwrap.fill(name, 48 // len(lines), break_long_words=False) for _, name, _ in lines]
    slant = {"rotation": 30, "ha": "right"} if len(lines) > 3 else {}
    axes.set_xticks(range(len(lines)), [x for _, x, _ in lines] if slant else names, **slant)
    axes.set_xlim(-0.5, len(lines) - 0.5)


def _against_value(axes: Any, panel: pd.DataFrame, lines: list[tuple]) -> None:
    for line, name, style in lines:
        shown = line.sort_values("value")[["value", "scored_mean", "scored_ci", "failed"]]
        x, mean, spread, failed = shown.to_numpy(float).T
        marker = "o" if len(line) <= MOST_MARKERS else ""
        plots.band(axes, x, mean, mean - spread, mean + spread, name, marker=marker, **style)
        if len(line) == 1:  # its band has no width
            axes.errorbar(x, mean, spread, color=style["color"])
        axes.plot(x[failed > 0], mean[failed > 0], "rx")
    axes.set(xlabel=panel["field"].iloc[0], ylabel=panel["metric"].iloc[0])


def sensitivity(points: pd.DataFrame, methods: list[str], look: Look) -> Drawn:
    def draw(axes: Any, panel: pd.DataFrame, lines: list[tuple]) -> None:
        _log_axis(axes, np.unique(panel["value"]))
        _against_value(axes, panel, lines)

    key = f"95% bands; {FAILED}" if points["failed"].any() else "95% bands"
    return _panels(points, methods, draw, key, look)


def heat_map(points: pd.DataFrame, methods: list[str], look: Look) -> Drawn:
    """The methods on one task share a scale, or the worse one would look as good."""
    from matplotlib.colors import Normalize

    def draw(axes: Any, panel: pd.DataFrame, _: list) -> None:
        wide = panel.pivot(index="y", columns="x", values=["scored_mean", "failed"])
        grid, failed = wide["scored_mean"], wide["failed"]
        scale = Normalize(panel["least"].iloc[0], panel["most"].iloc[0])
        picture = axes.imshow(grid, norm=scale, origin="lower", aspect="auto", interpolation="none")
        axes.figure.colorbar(picture, ax=axes, label=panel["metric"].iloc[0])
        axes.plot(*np.nonzero(failed > 0)[::-1], "rx", markersize=4)
        for axis, values in ((axes.xaxis, grid.columns), (axes.yaxis, grid.index)):
            axis.set_ticks(places := _spaced(len(values), 5), [f"{x:.3g}" for x in values[places]])
        axes.set(xlabel=panel["x_field"].iloc[0], ylabel=panel["y_field"].iloc[0])
        axes.grid(False)

    means = points.groupby("task")["scored_mean"]
    points = points.assign(least=means.transform("min"), most=means.transform("max"))
    points = points.assign(task=points["method"] + ": " + points["task"])
    return _panels(points, methods, draw, FAILED, look)


def best_so_far(rows: pd.DataFrame, methods: list[str], look: Look) -> Drawn:
    def draw(axes: Any, panel: pd.DataFrame, lines: list[tuple]) -> None:
        for line, name, style in lines:
            axes.step(line["budget"], line["best"], where="post", label=name, **style)
        plots.steps_axis(axes)
        axes.set(xlabel="steps of all trials", ylabel=f"best {panel['metric'].iloc[0]} so far")

    return _panels(rows, methods, draw, "on the search's own seeds, so too high", look)


def trials(rows: pd.DataFrame, methods: list[str], field: str, look: Look) -> Drawn:
    """A panel for each length, since a score after few steps is not one after many."""

    def draw(axes: Any, panel: pd.DataFrame, lines: list[tuple]) -> None:
        # So that every panel has the same range.
        axes.plot(rows["x"], np.full(len(rows), panel["score"].mean()), alpha=0)
        if is_number and rows[field].max() > 10 * rows[field].min() > 0:
            axes.set_xscale("log")
            plots.plain_ticks(axes.xaxis)
        for dots, name, style in lines:
            lost, colour = dots["x"][dots["score"].isna()], style["color"]
            axes.scatter(dots["x"], dots["score"], 12, colour, label=name)
            axes.plot(lost, [0.02] * len(lost), "x", c=colour, transform=axes.get_xaxis_transform())
        axes.set(xlabel=field, ylabel=panel["metric"].iloc[0])

    rows = rows.dropna(subset=field).sort_values(["task", "steps"], ascending=[True, False])
    is_number = all(type(x) in (int, float) for x in rows[field].tolist())
    rows["x"] = rows[field].astype(float if is_number else str)
    rows["task"] += rows["steps"].map(", {:,} steps".format)
    return _panels(rows, methods, draw, "trials by where they stopped; × failed", look)


def aggregate(rows: pd.DataFrame, methods: list[str], profiles: pd.DataFrame, look: Look) -> Drawn:
    """A panel for each statistic, and one for the performance profiles."""
    statistics = rows.groupby("statistic", sort=False)
    shown = list(rows["method"].unique())
    size = look.size or (2.25, max(1.8, len(shown) / 4))
    with plots.figure(panels=statistics.ngroups + 1, size=size, style=plots.PAPER) as panels:
        for axes, (statistic, own) in zip(panels, statistics, strict=False):
            for row in own.itertuples():
                colour, place = f"C{methods.index(row.method)}", shown.index(row.method)
                axes.plot([row.low, row.high], [place] * 2, color=colour, **BAR)
                axes.plot(row.value, place, "|", color=colour, markersize=11, markeredgewidth=2)
            axes.set_yticks(range(len(shown)), [textwrap.fill(name, 24) for name in shown])
            axes.tick_params(labelleft=axes.get_subplotspec().is_first_col())
            axes.locator_params("x", nbins=4)
            axes.set(title=TITLES[str(statistic)], ylim=(len(shown) - 0.5, -0.5))
            is_chance = statistic == "p_improvement"
            axes.set_xlabel(f"over {shown[0]}" if is_chance else "normalised score")
            axes.set_xlim((-0.05, 1.05) if is_chance else None)
        for line, name, style in _lines(profiles, methods):
            shares = line["value"], line["low"], line["high"]
            plots.band(panels[-1], line["threshold"], *shares, name, **style)
        panels[-1].set(title="Profile", xlabel="normalised score", ylabel="share of runs above")
    failures = _failures(rows.drop_duplicates("method"))
    return Drawn(panels[0].figure, "; ".join(["95% bootstrap intervals", *failures]))


def _panels(rows: pd.DataFrame, methods: list[str], draw: Callable, key: str, look: Look) -> Drawn:
    """`draw(axes, rows, lines)` for each task, and a caption that begins with `key`."""
    shown = list(itertools.islice(tasks := rows.groupby("task", sort=False), plots.MOST_PANELS))
    notes = {
        key: True,
        "settings picked on half the seeds, drawn from the rest": np.any(rows.get("picked_on", 0)),
        stats.TOO_FEW: np.any(rows.get("too_few_seeds", False)),
        f"{len(shown)} of {tasks.ngroups:,} panels": tasks.ngroups > len(shown),
        **dict.fromkeys(_failures(rows), True),
    }
    with plots.figure(panels=len(shown), size=look.size or COLUMN, style=plots.PAPER) as panels:
        for axes, (task, own) in zip(panels, shown, strict=True):
            axes.set_title(textwrap.fill(re.sub(r"(=\d+)\.0\b", r"\1", str(task)), 45))
            draw(axes, own, _lines(own, methods))
            for axis, text in ((axes.xaxis, look.xlabel), (axes.yaxis, look.ylabel)):
                if text is not None:
                    axis.set_label_text(text)
        _add_legend(panels)
    return Drawn(axes.figure, "; ".join(filter(notes.get, notes)))


def _add_legend(panels: Sequence[Any]) -> None:
    """Several panels share one, under them, where it hides nothing."""
    entries: dict[str, Any] = {}
    for axes in panels:
        handles, names = axes.get_legend_handles_labels()
        entries |= dict(zip(names, handles, strict=True))
    if entries and len(panels) > 1:
        place = {"loc": "outside lower center", "ncols": min(len(entries), 3)}
        axes.figure.legend(entries.values(), entries.keys(), **place)
    elif entries:
        axes.legend(frameon=True, edgecolor="0.9")  # with no frame, its dots would pass for data


def _failures(rows: pd.DataFrame) -> list[str]:
    named = {x: plots.named(str(x), own).strip() for x, own in rows.groupby("method", sort=False)}
    return [text for method, text in named.items() if text != str(method).strip()]


def _lines(rows: pd.DataFrame, methods: list[str]) -> list[tuple]:
    """Each method's rows, its name for a legend, and its style."""
    return [
        (
            own,
            plots.named(method, ()),
            {"color": f"C{i}", "linestyle": LINES[i // 10 % len(LINES)]},
        )
        for i, method in enumerate(methods)
        if len(own := rows[rows["method"] == method])
    ]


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
