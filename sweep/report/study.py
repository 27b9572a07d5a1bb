"""A whole report: its tables, figures and notes, and writing them to a folder."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from envs.errors import hint
from sweep.messages import UsageError
from sweep.report import aggregate, choices, figures, latex, notes, plots, printing, request
from sweep.report.choices import BY
from sweep.report.finals import Finals
from sweep.report.held_out import HeldOut
from sweep.report.methods import Pool, curve_of
from sweep.report.selection import Selection
from sweep.store import files, tables, trials

_TABLES = "table curves tests instances diagnostics sensitivity heatmaps search aggregate profiles"
_OF_TESTS = ["episodes", "instances", "difference", "difference_ci"]


class Report:
    """On a list of folders or `Run`s, or on a dict from labels to them.

    The options are those of the command line, where `where`, `lines` and the new names are dicts,
    and `metric` may be a list. Each name in `_TABLES` is a DataFrame, which is empty where it does
    not apply.
    """

    def __init__(
        self,
        runs: Any,
        metric: Any = "auc",
        lower_is_better: bool = False,
        reference: str | Path | None = None,
        diagnostics: Sequence[str] = (),
        task_names: Mapping[str, str] = {},
        **options: Any,
    ) -> None:
        picking = [x.name for x in dataclasses.fields(Selection) if x.name in options]
        selection = Selection(**{name: options.pop(name) for name in picking})
        self._look = figures.Look(**options)
        metrics = list(dict.fromkeys(request.listed(metric)))
        pool = Pool(request.folders(runs), metrics[0], -1 if lower_is_better else 1, selection)
        chosen = self._add_training(pool, metrics)
        held_out = HeldOut(pool, chosen)
        finals = Finals(pool, held_out.tests)
        tested = self._add_tests(finals, metrics)
        self.methods = list(self.table["method"].unique())
        self._add_diagnostics(pool, chosen, metrics[1:], request.listed(diagnostics))
        self.sensitivity = choices.against(pool, {"value": "field"}, metrics[0])
        self.heatmaps = choices.against(pool, {"x": "x_field", "y": "y_field"}, metrics[0])

        stages = {"training": chosen, "test": tested}
        self.aggregate, self.profiles, across = aggregate.by_stage(stages, reference, pool.sign)
        self._tuned_kinds = notes.on_tuned_kinds(pool)
        told = notes.on_scores(pool, self.table[self.table["metric"] == metrics[0]], metrics)
        told += [*self._tuned_kinds, *held_out.notes, *finals.notes, *across, *pool.notes]
        self.notes = list(dict.fromkeys(told))
        self._rename(task_names)

    def _add_training(self, pool: Pool, metrics: list[str]) -> pd.DataFrame:
        """Return the runs that score the picked cells."""
        chosen, table = choices.best(pool)
        table = choices.compared(table, chosen, next(iter(pool.methods)))
        table = table.assign(metric=metrics[0], stage="training", greedy=False)
        table[_OF_TESTS] = np.nan
        self.search = choices.trials(pool)
        if len(self.search):  # its budget takes the place of that of a choice among cells
            spent = self.search.groupby(BY).agg(trials=("trial", "size"), budget=("budget", "max"))
            table.update(table[BY].join(spent, on=BY))
        more = [choices.also(pool, table, chosen, name) for name in metrics[1:]]
        self.table = pd.concat([table, *more], ignore_index=True)
        self.curves = choices.curves(pool, chosen, metrics[0])
        return chosen

    def _add_tests(self, finals: Finals, metrics: list[str]) -> pd.DataFrame:
        """Return the tested runs, as the first metric scores them."""
        training = self.table[self.table["metric"] == metrics[0]]
        scored = {metric: finals.scored(metric) for metric in metrics}
        parts, instances = [self.table], [pd.DataFrame()]
        for metric, rows in scored.items():
            if len(rows):
                parts.append(finals.table(rows, metric, training))
                instances.append(finals.instances(rows, metric))
        self.table = pd.concat(parts, ignore_index=True)
        self.instances = pd.concat(instances, ignore_index=True)
        self.tests = finals.along(self.table)
        return scored[metrics[0]]

    def _add_diagnostics(
        self, pool: Pool, chosen: pd.DataFrame, metrics: list[str], asked: list[str]
    ) -> None:
        drawn = {curve_of(name, run): name for name in metrics for run in pool.runs}
        drawn.pop(None, None)
        self.diagnostics = pd.DataFrame()
        for name in [*drawn.values(), *(x for x in asked if x not in drawn)]:
            logged = [index for index, run in enumerate(pool.runs) if curve_of(name, run)]
            if (own := chosen[chosen["folder"].isin(logged)]).empty:
                known = hint(name, sorted({x for run in pool.runs for x in run.curves}))
                raise UsageError(f"--diagnostics: no run logged {name}; {known}")
            bands = choices.curves(pool, pool.scored_by(own, name), name)
            self.diagnostics = pd.concat([self.diagnostics, bands])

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
        return latex.tabular(self.table, self.aggregate, self.notes)

    @property
    def figures(self) -> dict[str, Any]:
        """Matplotlib figures, by the names of their files."""
        return {name: drawn.figure for name, drawn in self._drawn.items()}

    @property
    def captions(self) -> dict[str, str]:
        """What a reader of each figure must be told, which is never drawn into it."""
        return {k: "; ".join([x.caption, *self._tuned_kinds]) for k, x in self._drawn.items()}

    @functools.cached_property
    def _drawn(self) -> dict[str, Any]:
        methods, look, first = self.methods, self._look, self.table["metric"][0]
        table, plain = self.table[self.table["metric"] == first], figures.Look(size=look.size)
        training = printing.of_stage(table, "training")
        drawn = {"curves": figures.curves(self.curves, methods, training, look)}
        for (name,), own in _groups(self.diagnostics, "score"):
            own_look = plain._replace(xlim=look.xlim)
            drawn[f"diagnostic-{name}"] = figures.curves(own, methods, training, own_look)
        tests = printing.of_stage(table, "test")
        if len(alone := tests[~tests["task"].isin(self.tests.get("task", []))]):
            drawn["test"] = figures.finals(alone, methods, plain._replace(ylabel=look.ylabel))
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
        for (stage,), own in _groups(self.aggregate, "stage"):
            name = "aggregate" if stage == "training" else "aggregate-test"
            drawn[name] = figures.aggregate(
                own, methods, printing.of_stage(self.profiles, stage), plain
            )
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


def _groups(frame: pd.DataFrame, *by: str) -> Any:
    return frame.groupby(list(by), sort=False) if len(frame) else ()
