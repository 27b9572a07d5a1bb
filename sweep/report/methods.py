"""Run folders as methods and tasks, and all their runs as the rows of one table."""

import collections
import contextlib
import functools
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from envs.errors import hint
from sweep.messages import UsageError
from sweep.report import selection, stats
from sweep.report.selection import Cell, Selection
from sweep.store import changes
from sweep.store.digest import Digest, agree
from sweep.store.log import VALIDATION, point_scores
from sweep.store.manifest import ENV_PREFIX, canonical_env, settings_of
from sweep.store.run import Run, each_seed


class Pool:
    """`rows` has a row a run, by `cell` and then by seed. A `cell` there indexes `cells`.

    A run's `merit` is what picks among cells, and higher is better.
    """

    def __init__(
        self, given: Sequence[tuple[str | None, Run]], metric: str, sign: int, chosen: Selection
    ) -> None:
        self.notes, self.cells, self.sign = list[str](), list[Cell](), sign
        self.metric, self.selection = metric, chosen
        self.runs = [run for _, run in given]
        self.tests = {run: run.tests for run in self.runs}
        self._names, self._paths = dict[tuple[str, str], str](), dict[str, str]()
        self.defaults: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        steps = collections.defaultdict(set)
        for run in itertools.chain(self.runs, *self.tests.values()):
            if run.manifest.is_searching:
                raise UsageError(f"{run.path} has no winner: it was stopped, or every trial failed")
            for env, defaults in run.manifest.env_defaults.items():
                self.defaults[self._name(run, env)] |= defaults
            for cell in (x for x in run.cells if not x.get("is_rule")):
                steps[self._name(run, cell["env"])].add(_steps(run, cell))
        self._uneven = [env for env, own in steps.items() if max(own) > 1.05 * min(own)]
        if "total_steps" in chosen.split_by:
            self._uneven = []
        self.notes += [f"each number of steps on {x} is a task of its own" for x in self._uneven]
        groups = [self._cells(label, runs) for label, runs in self._group(given).items()]
        self.methods, places = chosen.methods(groups), dict[str, int]()
        frames = [
            self._rows(list(cells), places)
            for own in self.methods.values()
            for _, cells in itertools.groupby(own, lambda cell: cell.run)
        ]
        if (rows := pd.concat(frames, ignore_index=True)).empty:
            raise UsageError("no run has been trained far enough to have a score")
        again = rows.duplicated(["cell", "seed"])
        for name, count in rows["method"][again].value_counts().items():
            self.notes.append(f"{name} repeats {count:,} run(s) in its folders; each counts once")
        rows = rows[~again].sort_values(["cell", "seed"], ignore_index=True)
        self.rows = stats.with_failures(rows, sign)
        self.swept = functools.cache(lambda method: selection.swept(self.methods[method]))
        self.tuned = functools.cache(lambda method: selection.tuned(self.methods[method]))
        self.tuned_kinds = functools.cache(lambda method: selection.kinds(self.methods[method]))
        self._note_differences()

    def validation(self, method: str) -> dict[str, Any] | None:
        """The parameters of the world whose last return picks its cells, if they all have one."""
        first, *others = (x.run.cells[x.number].get("eval_params") for x in self.methods[method])
        is_asked_for = self.metric.startswith("eval_")
        return None if is_asked_for or any(x != first for x in others) else first

    def scored_by(self, rows: pd.DataFrame, metric: str) -> pd.DataFrame:
        """Some of `rows` with another metric's score, where their folder has one."""
        parts = []
        for folder, own in rows.groupby("folder"):
            run = self.runs[folder]
            with contextlib.suppress(UsageError):
                parts.append(own.assign(score=scores_of(run, metric)[own["row"]]))
        if not parts:
            scores_of(self.runs[0], metric)  # its error names the nearest
        return stats.with_failures(pd.concat(parts).sort_index(), self.sign)

    def task(self, run: Run, cell: dict[str, Any]) -> dict[str, Any]:
        env = self._name(run, cell["env"])
        steps = {"total_steps": _steps(run, cell)} if env in self._uneven else {}
        params = self.params(run, cell)
        for name in self._split_params(cell):
            params.pop(name.removeprefix(ENV_PREFIX), None)
        return {"env": env, **params, **steps}

    def params(self, run: Run, cell: dict[str, Any]) -> dict[str, Any]:
        """With the default of each that any folder sets."""
        return self.defaults[self._name(run, cell["env"])] | cell["env_params"]

    def _split_params(self, cell: dict[str, Any]) -> list[str]:
        """The environment's parameters that make methods, and so are no part of a task."""
        return [name for name in self.selection.split_by if name not in cell]

    def _cells(self, label: str, runs: list[Run]) -> list[Cell]:
        cells = []
        for run in runs:
            for number, own in enumerate(run.cells):
                params = self.params(run, own)
                moved = {x: params.get(x.removeprefix(ENV_PREFIX)) for x in self._split_params(own)}
                cells.append(Cell(label, self.task(run, own), _settings(own) | moved, run, number))
        return cells

    def _name(self, run: Run, env: str) -> str:
        """Without its file, unless another file has another environment of that name."""
        short, path = env.rpartition(":")[2], canonical_env(env)
        digest = run.manifest.env_digests.get(env)
        alike = (x for name, x in self._names if digest and name == short and agree(digest, x))
        if (key := (short, next(alike, digest or path))) not in self._names:
            self._names[key] = short if self._paths.setdefault(short, path) == path else path
        return self._names[key]

    def _group(self, given: Sequence[tuple[str | None, Run]]) -> dict[str, list[Run]]:
        """Folders of one label; or with none, those that compute alike and differ only in grids."""
        groups: dict[tuple, list[Run]] = {}
        for label, run in given:
            key = (label, "", 0) if label else ("", self._fixed(run), 0)
            while not label and not all(self._agree(run, x) for x in groups.get(key, ())):
                both = f"{run.path} and {groups[key][0].path}"
                self.notes.append(f"{both} stay apart: their code, data or libraries differ")
                key = (*key[:2], key[2] + 1)
            for other in groups.get(key, ()) if label else ():
                self._require_one_method(label, run, other)
            groups.setdefault(key, []).append(run)
        names = [key[0] or _shared_name([run.path for run in own]) for key, own in groups.items()]
        methods: dict[str, list[Run]] = collections.defaultdict(list)
        for name, (key, own) in zip(names, groups.items(), strict=True):
            methods[name if key[0] or names.count(name) == 1 else str(own[0].path)] += own
        return dict(methods)

    def _require_one_method(self, label: str | None, run: Run, other: Run) -> None:
        """On one task, the folders of a label are pooled, or compete as settings of one method."""
        tasks = [{self._name(x, cell["env"]) for cell in x.cells} for x in (run, other)]
        settings = [_settings(x.cells[0]).keys() for x in (run, other)]
        if not tasks[0] & tasks[1] or (settings[0] == settings[1] and self._agree(run, other)):
            return
        both = f"{other.path} and {run.path} share the label {label}"
        if settings[0] != settings[1] or run.manifest.algorithm != other.manifest.algorithm:
            raise UsageError(f"{both}, but are different algorithms; give each its own label")
        self.notes.append(f"{both}, though their code, data or libraries differ")

    def _fixed(self, run: Run) -> str:
        own = run.manifest
        swept = {name.removeprefix(ENV_PREFIX): None for name in own.swept if name != "env"}
        cells = (self.task(run, cell) | _settings(cell) | swept for cell in own.cells)
        fixed = sorted({json.dumps(cell, sort_keys=True) for cell in cells})
        search = own.search and own.search.digest
        return repr((fixed, own.algorithm, own.log_points, own.init_from, search))

    def _agree(self, one: Run, other: Run) -> bool:
        """By the digests of the programs that both ran. With none in common, by their sources."""
        if not changes.have_same_data(one.manifest, other.manifest):
            return False
        envs = [[*run.manifest.env_digests.values()] for run in (one, other)]
        if len(envs[0]) != len(envs[1]) or not all(map(agree, *envs)):
            return False
        ours, theirs = self._digests(one), self._digests(other)
        same = [agree(ours[name], theirs[name]) for name in ours.keys() & theirs.keys()]
        return all(same) if same else one.manifest.code == other.manifest.code

    def _digests(self, run: Run) -> dict[str, Digest]:
        """By all the settings but the floats."""
        digests = {}
        for block in run.manifest.blocks:
            cell = run.cells[block.cells[0]]
            own = _settings(cell) | cell["env_params"] | {"env": self._name(run, cell["env"])}
            digests[repr(sorted((k, type(x) is float or x) for k, x in own.items()))] = block.digest
        return digests

    def _rows(self, cells: list[Cell], places: dict[str, int]) -> pd.DataFrame:
        """Of one method's cells in one folder."""
        method, run, each = cells[0].method, cells[0].run, []
        for cell in cells:
            place = places.setdefault(json.dumps(cell[:3], sort_keys=True), len(places))
            self.cells += [cell] * (place == len(self.cells))
            own = {"task": task_name(cell.task), "cell": place, "row": run.rows(cell.number).start}
            each.append(own | {"steps": run.cells[cell.number]["steps_run"]})
        rows = each_seed(pd.DataFrame(each), run.manifest.seeds)
        rows["row"] += rows.index % run.manifest.seeds
        score = scores_of(run, self.metric)
        merit = scores_of(run, VALIDATION) if self.validation(method) else self.sign * score
        known = run.summary[["seed", "diverged", "stuck"]].assign(score=score, merit=merit)
        rows = rows.join(known, on="row").assign(method=method, folder=self.runs.index(run))
        if not run.partial:
            return rows
        rows = rows[rows["score"].notna() | (rows["diverged"] + rows["stuck"] > 0)]
        done = f"{run.summary['progress'].mean():.0%} of its steps are trained"
        self.notes.append(f"{run.path} is partial: {done}, and {len(rows):,} run(s) have a score")
        return rows

    def _note_differences(self) -> None:
        """What makes scores on one task less comparable than they look."""
        digests = collections.defaultdict(set)
        for run in self.runs:
            for env, digest in run.manifest.env_digests.items():
                digests[self._name(run, env), run.manifest.traced_on].add(digest)
        for (env, _), found in digests.items():
            if not all(agree(min(found), digest) for digest in found):
                self.notes.append(f"the code or the defaults of {env} differ between the folders")
        examples = {run.manifest.scoring: run.path for run in self.runs}
        if len(examples) > 1:
            each = ", and ".join(f"{path} by its {unit}" for unit, path in examples.items())
            self.notes.append(f"scores of two definitions are compared: {each}")


def curve_of(metric: str, run: Run) -> str | None:
    """The curve that a metric sums up. None is whichever scores the task."""
    name = metric if metric in run.curves else metric.removesuffix("_auc").removesuffix("_final")
    return name if name in run.curves else None


def episode_score(metric: str) -> str:
    """What a metric of training is in a test, which has no curve to sum up."""
    name = metric.removesuffix("_auc").removesuffix("_final")
    return "return" if name in ("auc", "final_return", "eval_return") else name


def scores_of(run: Run, metric: str) -> np.ndarray:
    for column in ("auc" if metric == "return" else metric, f"{metric}_auc"):
        if column in run.summary and run.summary[column].dtype.kind in "if":
            return run.summary[column].to_numpy(float)
    if name := curve_of(metric, run):
        return point_scores(run.curves[name])[metric == f"{name}_final"]
    known = sorted({"auc", "final_return", "episodes", *run.curves} - {"steps"})
    raise UsageError(f"--metric: {run.path} has no {metric}; {hint(metric, known)}")


def _steps(run: Run, cell: dict[str, Any]) -> int:
    """Of an unfinished folder, the fewest of any run that has begun."""
    progress = run.summary["progress"].where(lambda x: x > 0).min() if run.partial else 1
    return round(cell["total_steps"] * np.nan_to_num(progress))


def _settings(cell: dict[str, Any]) -> dict[str, Any]:
    return {
        k: v for k, v in settings_of(cell).items() if k not in ("env", "env_params", "eval_params")
    }


def task_name(task: dict[str, Any], without: Sequence[str] = ()) -> str:
    # Not `label`: it rounds, and two close values are two tasks.
    names = sorted(task.keys() - {"env", "", *without})
    return " ".join([task["env"], *(f"{x}={task[x]}" for x in names), task.get("", "")]).strip()


def _shared_name(paths: list[Path]) -> str:
    """`ipg` for `ipg-0` and `ipg-1`, and also for `ipg/0` and `ipg/1`."""
    paths = [Path(os.path.abspath(path)) for path in paths]
    if len({*(names := [path.name for path in paths])}) == 1:
        return names[0]
    stem = os.path.commonprefix(names).rstrip("0123456789").rstrip("-_. ")
    return stem or (paths[0].parent.name if names[0].isdigit() else names[0])
