"""Run folders as the methods of a report: a job array's folders merge, and the rest stay apart."""

import collections
import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sweep.results import Run
from sweep.text import say


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """Folders of the same code and settings. Arrays over seeds are in order of seed."""

    label: str
    runs: list[Run]
    kept: np.ndarray  # for each distinct seed, its place among all the folders' seeds
    scores: np.ndarray  # [cells, seeds]
    diverged: np.ndarray  # [cells, seeds]
    tasks: list[dict[str, Any]]  # each cell's environment and its parameters

    def score_curves(self, cell: int) -> tuple[np.ndarray, np.ndarray]:
        steps, curves = zip(*(run.score_curves(cell) for run in self.runs), strict=True)
        return steps[0], np.concatenate(curves)[self.kept]


def merge(runs: Sequence[Run], metric: str) -> list[Method]:
    """The methods, in the order that their first folders were given."""
    alike: dict[str, list[Run]] = {}
    env_defaults: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for run in runs:
        identity = [run.config[key] for key in ("code", "cells", "log_points", "x64")]
        alike.setdefault(json.dumps(identity, sort_keys=True), []).append(run)
        for env, defaults in run.config["env_defaults"].items():
            env_defaults[env] |= defaults
    groups = list(alike.values())
    return [
        _method(label, group, metric, env_defaults)
        for label, group in zip(_labels(groups), groups, strict=True)
    ]


def _method(label: str, runs: list[Run], metric: str, env_defaults: dict[str, dict]) -> Method:
    cells = runs[0].cells

    def by_cell(column: str) -> np.ndarray:
        return np.hstack([run.summary[column].to_numpy().reshape(len(cells), -1) for run in runs])

    seeds = by_cell("seed")[0]
    kept = np.unique(seeds, return_index=True)[1]
    if repeats := len(seeds) - len(kept):
        say(f"note: {label} repeats {repeats:,} seed(s) among its folders; each counts once")
    tasks = [{"env": c["env"], **env_defaults[c["env"]], **c["env_params"]} for c in cells]
    return Method(label, runs, kept, by_cell(metric)[:, kept], by_cell("diverged")[:, kept], tasks)


def _labels(groups: list[list[Run]]) -> list[str]:
    """Folder names, or paths where two methods would share a name."""
    names = [_shared_name([Path(os.path.abspath(run.path)) for run in runs]) for runs in groups]
    paths = [str(runs[0].path) for runs in groups]
    return [
        name if names.count(name) == 1 and name not in paths else path
        for name, path in zip(names, paths, strict=True)
    ]


def _shared_name(paths: list[Path]) -> str:
    """`ipg` for `ipg-0` and `ipg-1`, and also for `ipg/0` and `ipg/1`."""
    names = [path.name for path in paths]
    if len(set(names)) == 1:
        return names[0]
    if stem := os.path.commonprefix(names).rstrip("0123456789").rstrip("-_. "):
        return stem
    return paths[0].parent.name if names[0].isdigit() else names[0]
