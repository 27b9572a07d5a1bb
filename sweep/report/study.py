"""A whole report: its tables, figures and notes, and writing them to a folder."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from envs.errors import hint
from sweep.errors import UsageError
from sweep.report import aggregate, choices, figures, latex, plots, searches, stats
from sweep.report.methods import Pool
from sweep.report.metrics import curve_of
from sweep.store import files, tables
from sweep.store.run import Run, load

_TABLES = "table curves diagnostics sensitivity heatmaps search aggregate profiles"


class Report:
    """Each name in `_TABLES` is a DataFrame, which is empty where it does not apply."""

    def __init__(
        self,
        runs: Any,
        metric: str = "auc",
        lower_is_better: bool = False,
        reference: str | Path | None = None,
        diagnostics: Sequence[str] = (),
        task_names: Mapping[str, str] = {},
        **look: Any,
    ) -> None:
        self._look = figures.Look(**look)
        self.metric, sign = metric, -1 if lower_is_better else 1
        self._pool = pool = Pool(_labelled(runs), metric, sign)
        self._chosen = chosen = choices.choose(pool.rows, ["task", "method"], sign)
        self.methods = list(chosen["method"].unique())
        self.search = searches.trials(pool)
        self.table = searches.with_budgets(choices.table(pool, chosen), self.search)
        self.table["metric"] = metric
        self.curves = choices.curves(pool, chosen, metric)
        self.diagnostics = pd.concat([pd.DataFrame(), *map(self._diagnostic, _listed(diagnostics))])
        self.sensitivity = choices.sensitivity(pool).assign(metric=metric)
        self.heatmaps = choices.heat_maps(pool).assign(metric=metric)

        is_shared = chosen.groupby("task")["method"].transform("nunique") == len(self.methods)
        shared, tasks = chosen["task"][is_shared].nunique(), chosen["task"].nunique()
        self.aggregate = self.profiles = pd.DataFrame()
        flat = ""
        if shared > (not reference):
            file, runs = Path(reference).expanduser() if reference else None, chosen[is_shared]
            runs = runs.assign(normalised=aggregate.normalise(runs, file, sign))
            flat = ", ".join(runs["task"][runs["normalised"].isna()].unique())
            if len(runs := runs.dropna(subset="normalised")):
                self.aggregate, self.profiles = aggregate.across_tasks(runs, sign)

        table = self.table
        reused = ", ".join(table["method"][table["reused"]].unique())
        elsewhere = pool.rows["failed"].sum() - table["failed"].sum()
        notes = {
            f"the score is {metric}{', and lower is better' * lower_is_better}": True,
            "intervals are 95%": True,
            stats.TOO_FEW: table["too_few_seeds"].any(),
            f"P(improves) is the chance that a run beats one of {next(iter(pool.methods))}": (
                len(self.methods) > 1
            ),
            "settings were picked on the first half of the seeds and scored on the second": (
                ((table["picked_on"] > 0) & ~table["reused"]).any()
            ),
            f"with one seed, picked and scored on the same run, so too high: {reused}": reused,
            "a failed run loses every comparison": table["failed"].any(),
            "a run with no score counts as worse than any, so a mean over it is infinite": (
                table["unscored"].any() and len(self.aggregate)
            ),
            f"with equal scores and no --reference, left out of aggregates: {flat}": flat,
            (unequal := searches.differing(table)): unequal,
            f"{elsewhere:,} more run(s) failed in other cells or while picking": elsewhere,
            f"aggregates are over the {shared:,} of {tasks:,} tasks that every method has": (
                shared < tasks and (len(self.aggregate) or reference)
            ),
            "aggregates are normalised by the lowest and highest scores seen, so they change with "
            "the methods compared; --reference fixes the scale": len(self.aggregate)
            and not reference,
        }
        self._rename(task_names)
        self.notes = [*filter(notes.get, notes), *pool.notes]

    def _rename(self, names: Mapping[str, str]) -> None:
        """A whole task, or an environment in each of its tasks."""
        parts = {task: task.partition(" ") for task in self._chosen["task"].unique()}
        for name in names.keys() - parts.keys() - {env for env, _, _ in parts.values()}:
            raise UsageError(f"--task-names: no task {name}; {hint(name, parts)}")
        new = {
            x: names.get(x, names.get(env, env) + gap + rest)
            for x, (env, gap, rest) in parts.items()
        }
        for frame in (x for name in _TABLES.split() if "task" in (x := getattr(self, name))):
            frame["task"] = [new.get(task, names.get(task, task)) for task in frame["task"]]

    @property
    def latex(self) -> str:
        return latex.table(self.table, self.aggregate, self.notes)

    @functools.cached_property
    def figures(self) -> dict[str, Any]:
        """Matplotlib figures, by the names of their files."""
        drawn = {"curves": figures.curves(self.curves, self.table, self.methods, self._look)}
        for (name,), own in _groups(self.diagnostics, "score"):
            look = figures.Look(self._look.xlim)
            drawn[f"diagnostic-{name}"] = figures.curves(own, self.table, self.methods, look)
        for (field,), own in _groups(self.sensitivity, "field"):
            drawn[f"sensitivity-{field}"] = figures.sensitivity(
                own, field, self.metric, self.methods
            )
        for (x, y), own in _groups(self.heatmaps, "x_field", "y_field"):
            drawn[f"heatmap-{x}-{y}"] = figures.heat_map(own, x, y, self.metric)
        if len(self.search):
            drawn["search"] = figures.best_so_far(self.search, self.methods)
        for field in searches.settings(self.search):
            drawn[f"search-{field}"] = figures.trials(self.search, field, self.methods)
        if len(self.aggregate):
            drawn["aggregate"] = figures.aggregate(self.aggregate, self.profiles, self.methods)
        return {name.replace("/", "_"): figure for name, figure in drawn.items()}

    def write(self, out: str | Path) -> None:
        """Replace an earlier report, once every table and figure of this one has been made."""
        out = Path(out).expanduser()
        if (out / "config.json").exists() or (out / "summary.csv").exists():
            raise UsageError(f"--out: {out} is a run folder, whose curves.png would be overwritten")
        contents = {"table.tex": self.latex.encode()}
        for name in _TABLES.split():
            if len(frame := getattr(self, name)):
                contents[f"{name}.csv"] = tables.as_csv(frame, float_format="%.8g")
        for name, figure in self.figures.items():
            for kind in ("png", "pdf"):
                contents[f"{name}.{kind}"] = plots.rendered(figure, kind, plots.PAPER)
        files.export(out, contents, as_a_set=True)

    def _diagnostic(self, name: str) -> pd.DataFrame:
        folders = [i for i, run in enumerate(self._pool.runs) if curve_of(name, run)]
        chosen = self._chosen[self._chosen["folder"].isin(folders)]
        if chosen.empty:
            known = {name for run in self._pool.runs for name in run.curves}
            raise UsageError(
                f"--diagnostics: no run logged {name}, only {', '.join(sorted(known))}"
            )
        return choices.curves(self._pool, chosen, name)


def _labelled(runs: Any) -> list[tuple[str | None, Run]]:
    pairs = list(runs.items()) if isinstance(runs, Mapping) else _listed(runs)
    pairs = [pair if isinstance(pair, tuple) else (None, pair) for pair in pairs]
    return [
        (label, run if isinstance(run, Run) else load(run))
        for label, own in pairs
        for run in _listed(own)
    ]


def _listed(items: Any) -> list:
    return [items] if isinstance(items, str | os.PathLike | Run) else list(items)


def _groups(frame: pd.DataFrame, *by: str) -> Any:
    return frame.groupby(list(by), sort=False) if len(frame) else ()
