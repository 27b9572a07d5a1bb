"""Run folders as methods and tasks, and all their runs as the rows of one table."""

import collections
import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from envs.errors import hint
from sweep.messages import UsageError
from sweep.report import stats
from sweep.store.digest import agree
from sweep.store.log import point_scores
from sweep.store.manifest import ENV_PREFIX, canonical_env, settings_of
from sweep.store.run import Run, each_seed


class Cell(NamedTuple):
    """Settings of a method on a task, where they were first met."""

    method: str
    task: dict[str, Any]
    settings: dict[str, Any]
    run: Run
    number: int

    def value(self, field: str) -> Any:
        return self.settings.get(field, self.task.get(field.removeprefix(ENV_PREFIX)))


class Pool:
    """`rows` has a row a run, by `cell` and then by seed. A `cell` there indexes `cells`."""

    def __init__(self, given: Sequence[tuple[str | None, Run]], metric: str, sign: int) -> None:
        self.notes, self.cells, self.sign = list[str](), list[Cell](), sign
        tests = {run: [x for x in run.tests if has(x, metric)] for _, run in given}
        self.runs = [own for _, run in given for own in (run, *tests[run])]
        self._names, self._paths = dict[tuple[str, str], str](), dict[str, str]()
        self.defaults: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        steps = collections.defaultdict(set)
        for run in self.runs:
            if run.manifest.is_searching:
                raise UsageError(f"{run.path} has no winner: it was stopped, or every trial failed")
            for env, defaults in run.manifest.env_defaults.items():
                self.defaults[self._name(run, env)] |= defaults
            for cell in (x for x in run.cells if not x.get("is_rule")):
                steps[self._name(run, cell["env"])].add(_steps(run, cell))
        self._uneven = [env for env, own in steps.items() if max(own) > 1.05 * min(own)]
        self.notes += [f"each number of steps on {x} is a task of its own" for x in self._uneven]
        self.methods, places, frames = self._group(given), dict[str, int](), []
        for name, run in ((name, run) for name, own in self.methods.items() for run in own):
            frames += [self._rows(name, x, metric, places) for x in (run, *tests[run])]
        if (rows := pd.concat(frames, ignore_index=True)).empty:
            raise UsageError("no run has been trained far enough to have a score")
        again = rows.duplicated(["cell", "seed"])
        for name, count in rows["method"][again].value_counts().items():
            self.notes.append(f"{name} repeats {count:,} run(s) in its folders; each counts once")
        rows = rows[~again].sort_values(["cell", "seed"], ignore_index=True)
        self.rows = stats.with_failures(rows, sign)
        self._note_differences()

    def swept(self, method: str) -> list[str]:
        """The settings that a method swept, or that differ between its folders on one task."""
        names = [name for run in self.methods[method] for name in run.manifest.swept]
        first: dict[str, dict] = {}
        for cell in (x for x in self.cells if x.method == method and len(self.methods[method]) > 1):
            other = first.setdefault(task_name(cell.task), cell.settings)
            names += [name for name, x in cell.settings.items() if other.get(name) != x]
        return list(dict.fromkeys(names))

    def scored_by(self, rows: pd.DataFrame, metric: str) -> pd.DataFrame:
        """Some of `rows` with another metric's score, where their folder has one."""
        parts = []
        for folder, own in rows.groupby("folder"):
            run = self.runs[folder]
            with contextlib.suppress(UsageError):
                if has(run, metric):
                    parts.append(own.assign(score=_scores(run, metric)[own["row"]]))
        if not parts:
            _scores(self.runs[0], metric)  # its error names the nearest
        return stats.with_failures(pd.concat(parts).sort_index(), self.sign)

    def task(self, run: Run, cell: dict[str, Any]) -> dict[str, Any]:
        env = self._name(run, cell["env"])
        steps = {"total_steps": _steps(run, cell)} if env in self._uneven else {}
        test = {"": f"({'greedy ' * cell['test']['greedy']}test)"} if "test" in cell else {}
        return {"env": env, **self.defaults[env], **cell["env_params"], **steps, **test}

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
        envs = [[*run.manifest.env_digests.values()] for run in (one, other)]
        if len(envs[0]) != len(envs[1]) or not all(map(agree, *envs)):
            return False
        ours, theirs = self._digests(one), self._digests(other)
        same = [agree(ours[name], theirs[name]) for name in ours.keys() & theirs.keys()]
        return all(same) if same else one.manifest.code == other.manifest.code

    def _digests(self, run: Run) -> dict[str, str]:
        """By all the settings but the floats."""
        digests = {}
        for block in run.manifest.blocks:
            cell = run.cells[block.cells[0]]
            own = _settings(cell) | cell["env_params"] | {"env": self._name(run, cell["env"])}
            digests[repr(sorted((k, type(x) is float or x) for k, x in own.items()))] = block.digest
        return digests

    def _rows(self, label: str, run: Run, metric: str, places: dict) -> pd.DataFrame:
        each = []
        for index, own in enumerate(run.cells):
            cell = Cell(label, self.task(run, own), _settings(own), run, index)
            place = places.setdefault(json.dumps(cell[:3], sort_keys=True), len(places))
            self.cells += [cell] * (place == len(self.cells))
            each.append({"task": task_name(cell.task), "cell": place, "steps": own["steps_run"]})
        rows = each_seed(pd.DataFrame(each), run.manifest.seeds).reset_index(names="row")
        rows = rows.join(run.summary[["seed", "diverged", "stuck"]])
        rows = rows.assign(method=label, score=_scores(run, metric), folder=self.runs.index(run))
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
            if cut := run.cells[0].get("test", {}).get("cut"):
                self.notes.append(f"{cut:.0%} of the episodes of {run.path} were cut short")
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


def has(run: Run, metric: str) -> bool:
    """A test has the return and the environment's scores, but nothing that training logged."""
    own = metric.removesuffix("_auc").removesuffix("_final")
    is_kept = metric in ("auc", "final_return", "return") or own in run.cells[0]["env_scores"]
    return is_kept or "test" not in run.cells[0]


def _scores(run: Run, metric: str) -> np.ndarray:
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
    return {k: v for k, v in settings_of(cell).items() if k not in ("env", "env_params")}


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
