"""Run folders as methods and tasks, and all their runs as the rows of one table."""

import collections
import dataclasses
import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sweep.errors import UsageError
from sweep.report import metrics, overview, stats
from sweep.store import code
from sweep.store.manifest import ENV_PREFIX, canonical_env, settings_of
from sweep.store.results import Run


@dataclasses.dataclass(frozen=True, eq=False)
class Folder:
    run: Run
    label: str | None

    @functools.cached_property
    def code(self) -> dict[str, str]:
        """What its algorithm and library meant, by file."""
        manifest = self.run.manifest
        own = code.meanings(self.run.path, manifest.algorithm_code)
        return {name: meaning or manifest.code[name] for name, meaning in own.items()}

    def env_code(self, env: str) -> tuple:
        manifest = self.run.manifest
        meanings = code.meanings(self.run.path, manifest.env_code.get(env, ()))
        own = [meaning for name, meaning in meanings.items() if name not in manifest.algorithm_code]
        return *own, json.dumps(manifest.env_rules.get(env))


class Cell(NamedTuple):
    """Settings of a method on a task, where they were first met."""

    method: str
    task: dict[str, Any]
    settings: dict[str, Any]
    run: Run
    number: int


class Pool:
    """`rows` has a row a run, by `cell` and then by seed. A `cell` there indexes `cells`."""

    def __init__(self, given: Sequence[tuple[str | None, Run]], metric: str, sign: int) -> None:
        self.notes: list[str] = []
        self.cells: list[Cell] = []
        for run in (run for _, run in given if run.manifest.is_searching):
            raise UsageError(f"{run.path} is still searching; repeat its command with --resume")
        self.sign, self.folders = sign, [Folder(run, label) for label, run in given]
        self._env_names = self._name_environments()
        self._defaults: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for folder in self.folders:
            for env, defaults in folder.run.manifest.env_defaults.items():
                self._defaults[self._env_names[folder, env]] |= defaults
        self.methods = self._group()

        places: dict[str, int] = {}
        frames = [
            self._rows(label, folder, metric, places)
            for label, folders in self.methods.items()
            for folder in folders
        ]
        rows = pd.concat(frames, ignore_index=True)
        if rows.empty:
            raise UsageError("no run has been trained far enough to have a score")
        again = rows.duplicated(["cell", "seed"])
        for method, count in rows["method"][again].value_counts().items():
            self.notes.append(
                f"{method} repeats {count:,} run(s) among its folders; each counts once"
            )
        rows = rows[~again].sort_values(["cell", "seed"], ignore_index=True)
        self.rows = stats.with_failures(rows, sign)
        self._note_differences()

    def swept(self, method: str) -> list[str]:
        """The settings that a method swept, or that differ between its folders on one task."""
        names = [name for folder in self.methods[method] for name in folder.run.manifest.swept]
        if len(self.methods[method]) > 1:
            first: dict[str, dict] = {}
            for cell in (cell for cell in self.cells if cell.method == method):
                other = first.setdefault(task_name(cell.task), cell.settings)
                names += [name for name, x in cell.settings.items() if other.get(name) != x]
        return list(dict.fromkeys(names))

    def task_of(self, folder: Folder, cell: dict[str, Any]) -> str:
        return task_name(self._task(folder, cell))

    def _name_environments(self) -> dict[tuple[Folder, str], str]:
        """One file is one environment, however its path was spelled."""
        names, by_content = {}, dict[Any, str]()
        for folder in self.folders:
            manifest = folder.run.manifest
            for env in dict.fromkeys(cell["env"] for cell in manifest.cells):
                name = names[folder, env] = canonical_env(env)
                if env in manifest.env_copies and ".py:" in env:
                    content = (Path(name).name, *folder.env_code(env)[:-1])
                    names[folder, env] = by_content.setdefault(content, name)
        return names

    def _group(self) -> dict[str, list[Folder]]:
        """Folders of one label; or with none, those of the same code that differ only in grids."""
        groups: dict[tuple, list[Folder]] = {}
        for folder in self.folders:
            key = (folder.label,) if folder.label else (self._fixed(folder), str(folder.code))
            groups.setdefault(key, []).append(folder)
        names = [own[0].label or _shared_name([f.run.path for f in own]) for own in groups.values()]
        paths = [own[0].label or str(own[0].run.path) for own in groups.values()]
        labels = [
            n if names.count(n) == 1 and n not in paths else p
            for n, p in zip(names, paths, strict=True)
        ]
        methods: dict[str, list[Folder]] = {}
        alike: dict[str, tuple[str, Folder]] = {}
        for label, (key, own) in zip(labels, groups.items(), strict=True):
            methods.setdefault(label, []).extend(own)
            if len(key) > 1:
                other, first = alike.setdefault(key[0], (label, own[0]))
                if files := _differing(first.code, own[0].code):
                    self.notes.append(
                        f"{label} and {other} stay apart: {files} differs between them"
                    )
        return methods

    def _fixed(self, folder: Folder) -> str:
        manifest = folder.run.manifest
        fixed = set()
        for cell in manifest.cells:
            own = {**self._settings(cell), **self._task(folder, cell)}
            swept = {name.removeprefix(ENV_PREFIX) for name in manifest.swept} - {"env"}
            fixed.add(json.dumps({k: v for k, v in own.items() if k not in swept}, sort_keys=True))
        rules = {
            self._env_names[folder, env]: folder.env_code(env) for env in manifest.env_defaults
        }
        search = manifest.search and manifest.search.digest
        others = (manifest.algorithm, manifest.log_points, manifest.x64, manifest.init_from)
        return repr((sorted(fixed), sorted(manifest.swept), sorted(rules.items()), others, search))

    def _task(self, folder: Folder, cell: dict[str, Any]) -> dict[str, Any]:
        env = self._env_names[folder, cell["env"]]
        return {"env": env, **self._defaults[env], **cell["env_params"]}

    @staticmethod
    def _settings(cell: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in settings_of(cell).items() if k not in ("env", "env_params")}

    def _rows(self, label: str, folder: Folder, metric: str, places: dict) -> pd.DataFrame:
        run, cells, tasks = folder.run, [], []
        for index, own in enumerate(run.cells):
            cell = Cell(label, self._task(folder, own), self._settings(own), run, index)
            place = places.setdefault(json.dumps(cell[:3], sort_keys=True), len(places))
            if place == len(self.cells):
                self.cells.append(cell)
            cells.append(place)
            tasks.append(task_name(cell.task))
        seeds = run.manifest.seeds
        rows = pd.DataFrame(
            {"method": label, "task": np.repeat(np.array(tasks, object), seeds)}
            | {"cell": np.repeat(cells, seeds), "seed": run.summary["seed"]}
            | {"score": metrics.scores(run, metric), **overview.failures(run)}
            | {"folder": self.folders.index(folder), "row": np.arange(len(run.summary))}
            | {"steps": np.repeat([own["steps_run"] for own in run.cells], seeds)}
        )
        if not run.partial:
            return rows
        rows = rows[rows["score"].notna() | (rows["diverged"] + rows["stuck"] > 0)]
        done = f"{run.summary['progress'].mean():.0%} of its steps are trained"
        self.notes.append(f"{run.path} is partial: {done}, and {len(rows):,} run(s) have a score")
        return rows

    def _note_differences(self) -> None:
        """What makes scores on one task less comparable than they look."""
        seen: dict[tuple[str, str], set] = collections.defaultdict(set)
        for folder in self.folders:
            manifest = folder.run.manifest
            for env, steps in {(cell["env"], cell["steps_run"]) for cell in manifest.cells}:
                name = self._env_names[folder, env]
                seen["numbers of steps", name].add(steps)
                seen["numbers of log points", name].add(manifest.log_points)
                if manifest.env_rules.get(env):
                    seen["code", name].add(folder.env_code(env))
        for (what, env), found in seen.items():
            if len(found) > 1 and what == "code":
                self.notes.append(f"the code or the defaults of {env} differ between the folders")
            elif len(found) > 1:
                self.notes.append(
                    f"runs on {env} have other {what}: {min(found):,} to {max(found):,}"
                )
        old = [str(f.run.path) for f in self.folders if f.run.manifest.scoring == "points"]
        if 0 < len(old) < len(self.folders):
            self.notes.append(
                f"scores of two definitions are compared: those of {', '.join(old[:3])} are "
                "means of curve points, and the rest pool episodes in windows"
            )


def task_name(task: dict[str, Any], without: Sequence[str] = ()) -> str:
    # Not `label`: it rounds, and two close values are two tasks.
    names = sorted(task.keys() - {"env", *without})
    return " ".join([task["env"], *(f"{name}={task[name]}" for name in names)])


def _differing(one: dict[str, str], other: dict[str, str]) -> str:
    names = [name.removeprefix("code/") for name in one | other if one.get(name) != other.get(name)]
    return ", ".join(names[:3])


def _shared_name(paths: list[Path]) -> str:
    """`ipg` for `ipg-0` and `ipg-1`, and also for `ipg/0` and `ipg/1`."""
    paths = [Path(os.path.abspath(path)) for path in paths]
    names = [path.name for path in paths]
    if len(set(names)) == 1:
        return names[0]
    if stem := os.path.commonprefix(names).rstrip("0123456789").rstrip("-_. "):
        return stem
    return paths[0].parent.name if names[0].isdigit() else names[0]
