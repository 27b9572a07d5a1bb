"""A whole report: its tables, figures and notes, and writing them to a folder."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from envs.errors import hint
from sweep.messages import UsageError
from sweep.report import aggregate, choices, figures, plots, printing, stats
from sweep.report.methods import Pool, curve_of, has
from sweep.store import files, tables, trials
from sweep.store.run import Run, load

_TABLES = "table curves tests diagnostics sensitivity heatmaps search aggregate profiles"


class Report:
    """On a list of folders or `Run`s, or on a dict from labels to them.

    The options are those of the command line, where `task_names` and `lines` are dicts, and
    `metric` may be a list. Each name in `_TABLES` is a DataFrame, which is empty where it does not
    apply.
    """

    def __init__(
        self,
        runs: Any,
        metric: Any = "auc",
        lower_is_better: bool = False,
        reference: str | Path | None = None,
        diagnostics: Sequence[str] = (),
        task_names: Mapping[str, str] = {},
        **look: Any,
    ) -> None:
        self._look, sign = figures.Look(**look), -1 if lower_is_better else 1
        metric, *others = dict.fromkeys(_listed(metric))
        pool, by = Pool(_labelled(runs), metric, sign), ["task", "method"]
        chosen, table = choices.choose(pool, pool.rows, by)
        self.methods, first = list(chosen["method"].unique()), next(iter(pool.methods))
        self.table = table = choices.compared(table, chosen, first).assign(metric=metric)
        self.search = choices.trials(pool)
        if len(self.search):  # its budget takes the place of that of a choice among cells
            spent = self.search.groupby(by).agg(trials=("trial", "size"), budget=("budget", "max"))
            table.update(table[by].join(spent, on=by))
        more = [choices.also(pool, table, chosen, name) for name in others]
        self.table = pd.concat([table, *more], ignore_index=True)
        self.tests = choices.tests(pool, self.table, chosen)
        self.curves = choices.curves(pool, chosen, metric)
        self.diagnostics = self.aggregate = self.profiles = pd.DataFrame()
        drawn = {curve_of(name, run): name for name in others for run in pool.runs}
        drawn.pop(None, None)
        for name in [*drawn.values(), *(x for x in _listed(diagnostics) if x not in drawn)]:
            logged = [index for index, run in enumerate(pool.runs) if curve_of(name, run)]
            if (own := chosen[chosen["folder"].isin(logged)]).empty:
                known = hint(name, sorted({x for run in pool.runs for x in run.curves}))
                raise UsageError(f"--diagnostics: no run logged {name}; {known}")
            if len(own := own[own["folder"].map(lambda x, name=name: has(pool.runs[x], name))]):
                bands = choices.curves(pool, pool.scored_by(own, name), name)
                self.diagnostics = pd.concat([self.diagnostics, bands])
        self.sensitivity = choices.against(pool, {"value": "field"}, metric)
        self.heatmaps = choices.against(pool, {"x": "x_field", "y": "y_field"}, metric)

        own = chosen[chosen.groupby("task")["method"].transform("nunique") == len(self.methods)]
        shared, tasks, flat = own["task"].nunique(), chosen["task"].nunique(), ""
        if shared > (not reference):
            own = own.assign(normalised=aggregate.normalise(own, reference, sign))
            flat = ", ".join(own["task"][own["normalised"].isna()].unique())
            if len(own := own.dropna(subset="normalised")):
                self.aggregate, self.profiles = aggregate.across_tasks(own)

        reused, across = ", ".join(table["method"][table["reused"]].unique()), len(self.aggregate)
        elsewhere = pool.rows["failed"].sum() - table["failed"].sum()
        is_split = ((table["picked_on"] > 0) & ~table["reused"]).any()
        is_infinite = across and table["unscored"].any()
        is_short = shared < tasks and (across or reference)
        notes = {
            f"the score is {metric}{', and lower is better' * lower_is_better}": True,
            f"{metric} alone picks settings and ranks runs": others,
            "intervals are 95%": True,
            stats.TOO_FEW: table["too_few_seeds"].any(),
            f"P(improves) is the chance that a run beats one of {first}": len(self.methods) > 1,
            "settings were picked on the first half of the seeds and scored on the rest": is_split,
            f"with one seed, picked and scored on the same run, so too high: {reused}": reused,
            "a failed run loses every comparison": table["failed"].any(),
            "a run with no score is worse than any, so a mean over it is infinite": is_infinite,
            f"with equal scores and no --reference, left out of aggregates: {flat}": flat,
            (unequal := _unequal_budgets(table)): unequal,
            f"{elsewhere:,} more run(s) failed in other cells or while picking": elsewhere,
            f"aggregates are of the {shared:,} of {tasks:,} tasks that every method has": is_short,
            "aggregates are normalised by the lowest and highest scores seen, so they change with "
            "the methods compared; --reference fixes the scale": across and not reference,
        }
        self.notes = [*filter(notes.get, notes), *pool.notes]
        self._rename(task_names)

    def _rename(self, names: Mapping[str, str]) -> None:
        """A whole task, or an environment in each of its tasks."""
        tasks = dict.fromkeys(self.table["task"])
        for name in names.keys() - tasks.keys() - {task.partition(" ")[0] for task in tasks}:
            raise UsageError(f"--task-names: no task {name}; {hint(name, tasks)}")

        def renamed(task: str) -> str:
            env, gap, rest = task.partition(" ")
            return names.get(task, names.get(env, env) + gap + rest)

        for frame in (getattr(self, name) for name in _TABLES.split()):
            for column in frame.columns.intersection(["task", "group"]):
                frame[column] = [*map(renamed, frame[column])]

    def __repr__(self) -> str:
        return printing.text(self.table, self.aggregate, self.notes)

    @property
    def latex(self) -> str:
        return printing.latex(self.table, self.aggregate, self.notes)

    @property
    def figures(self) -> dict[str, Any]:
        """Matplotlib figures, by the names of their files."""
        return {name: drawn.figure for name, drawn in self._drawn.items()}

    @property
    def captions(self) -> dict[str, str]:
        """What a reader of each figure must be told, which is never drawn into it."""
        return {name: drawn.caption for name, drawn in self._drawn.items()}

    @functools.cached_property
    def _drawn(self) -> dict[str, Any]:
        methods, look, first = self.methods, self._look, self.table["metric"][0]
        table, plain = self.table[self.table["metric"] == first], figures.Look(size=look.size)
        on_a_curve = self.tests["task"] if len(self.tests) else []

        def in_time(bands: pd.DataFrame, look: Any) -> Any:
            return figures.curves(bands[~bands["task"].isin(on_a_curve)], methods, table, look)

        drawn = {"curves": in_time(self.curves, look)}
        for (name,), own in _groups(self.diagnostics, "score"):
            drawn[f"diagnostic-{name}"] = in_time(own, plain._replace(xlim=look.xlim))
        for (field, metric), own in _groups(self.tests, "field", "metric"):
            name, own_look = f"test-{field}", plain._replace(xlabel=look.test_xlabel)
            if metric == first:
                own_look = own_look._replace(ylabel=look.ylabel)
            drawn[name if metric == first else f"{name}-{metric}"] = figures.tests(
                own, methods, own_look
            )
        for (field,), own in _groups(self.sensitivity, "field"):
            drawn[f"sensitivity-{field}"] = figures.sensitivity(own, methods, plain)
        for (x, y), own in _groups(self.heatmaps, "x_field", "y_field"):
            drawn[f"heatmap-{x}-{y}"] = figures.heat_map(own, methods, plain)
        if len(self.search):
            drawn["search"] = figures.best_so_far(self.search, methods, plain)
        for field in self.search.columns.difference(trials.COLUMNS.split()):
            drawn[f"search-{field}"] = figures.trials(self.search, methods, field, plain)
        if len(self.aggregate):
            drawn["aggregate"] = figures.aggregate(self.aggregate, methods, self.profiles, plain)
        return {name.replace("/", "_"): own for name, own in drawn.items()}

    def write(self, out: str | Path) -> None:
        """Replace an earlier report, once every table and figure of this one has been made."""
        out, contents = Path(out).expanduser(), {"table.tex": self.latex.encode()}
        if (out / "config.json").exists() or (out / "summary.csv").exists():
            raise UsageError(f"--out: {out} is a run folder, whose curves.png would be overwritten")
        for name in _TABLES.split():
            if len(frame := getattr(self, name)):
                contents[f"{name}.csv"] = tables.as_csv(frame, float_format="%.8g")
        for name, figure in self.figures.items():
            for kind in ("png", "pdf"):
                contents[f"{name}.{kind}"] = plots.rendered(figure, kind, plots.PAPER)
        captions = (f"{name}: {caption}\n" for name, caption in self.captions.items())
        contents["captions.txt"] = "".join(captions).encode()
        files.export(out, contents, as_a_set=True)


def _unequal_budgets(table: pd.DataFrame) -> str:
    """A note, if on some task one method had over a tenth more trials or steps than another."""
    for task, own in table.groupby("task", sort=False):
        if any(own[name].max() > 1.1 * own[name].min() for name in ("trials", "budget")):
            spent = "; ".join(f"{row.method}: {printing.budget(row)}" for row in own.itertuples())
            return f"tuning budgets differ on {task} ({spent})"
    return ""


def _labelled(runs: Any) -> list[tuple[str | None, Run]]:
    pairs = list(runs.items()) if isinstance(runs, Mapping) else _listed(runs)
    pairs = [pair if isinstance(pair, tuple) else (None, pair) for pair in pairs]
    return [(k, x if isinstance(x, Run) else load(x)) for k, own in pairs for x in _listed(own)]


def _listed(items: Any) -> list:
    return [items] if isinstance(items, str | os.PathLike | Run) else list(items)


def _groups(frame: pd.DataFrame, *by: str) -> Any:
    return frame.groupby(list(by), sort=False) if len(frame) else ()
