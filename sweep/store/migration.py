"""Folders of formats 1 and 2, handed on as today's. No other module knows of an old format.

Reading changes nothing on disk. Neither format had `scores.npz`. Format 1 also scored a run by
its curve's points, had groups of cells for blocks, and kept no copy of `common` or `envs`.
"""

import types
from pathlib import Path
from typing import Any

import numpy as np

import common
from envs.spaces import NATURE_SIDE, Entry, Observations
from sweep.store import files, tables
from sweep.store.log import WINDOWS, Log, finite_mean


def manifest(record: dict[str, Any]) -> dict[str, Any]:
    """`config.json` of any format, with the keys of today's."""
    if "scoring" in record:
        return record
    groups: dict[int, list[int]] = {}
    cells = [dict(cell) for cell in record["cells"]]
    for index, cell in enumerate(cells):
        groups.setdefault(cell.pop("group", 0), []).append(index)
        batch = cell.get("num_envs", 1) * cell.get("num_steps", 1)
        cell.setdefault("updates", cell["steps_run"] // batch)
        cell.setdefault("env_scores", [])
    if "blocks" not in record:  # a group has all the seeds, so its checkpoints keep their names
        sizes, copies = record["wave_sizes"] or [None] * len(groups), record["env_copies"] or {}
        seeds = {"first_seed": record["first_seed"], "seeds": record["seeds"]}
        record = record | {
            "began_in_format": 1,
            "blocks": [seeds | {"cells": groups[g], "wave_size": sizes[g]} for g in sorted(groups)],
            "env_copies": copies,
            "env_code": {env: [copy] for env, copy in copies.items()},
            "env_rules": {env: {} for env in record["env_defaults"]},
        }
    if record["began_in_format"] == 1:  # only digests tell one version of its library from another
        library = [name for name in record["code"] if name.startswith("common/")]
        record = record | {"scoring": "points", "algorithm_code": ["algorithm.py", *library]}
    return {"scoring": "windows"} | record | {"cells": cells}


def lay_out(log: Log, goal: int, points: int) -> None:
    """Format 1 kept no goal, and format 2 let it rise: each old span is shared by its overlap."""
    old_goal, log.goal = log.goal, goal
    if old_goal in (0, goal):
        return
    old, new = (common.point_ends(updates, WINDOWS) for updates in (old_goal, goal))
    starts = np.maximum.outer(np.append(0, old[:-1]), np.append(0, new[:-1]))
    overlap = np.maximum(np.minimum.outer(old.clip(max=log.updates), new) - starts, 0)
    shares = overlap / np.maximum(overlap.sum(1, keepdims=True), 1)
    log.windows = {name: pair @ shares for name, pair in log.windows.items()}

    old, new = (common.point_ends(updates, points) for updates in (old_goal, goal))
    for name, curve in log.curves.items():
        log.curves[name] = np.full((len(curve), len(new)), np.nan, np.float32)
        for index in range(np.searchsorted(new, log.updates) + 1):
            first = np.searchsorted(old, new[index - 1] if index else 0, side="right")
            last = np.searchsorted(old, new[index])
            log.curves[name][:, index] = finite_mean(curve[:, first : last + 1], 1)


def exported_scores(folder: Path, keys: Any, columns: list[str]) -> dict[str, np.ndarray]:
    """From `summary.csv`, the only record once the checkpoints are deleted, in the keys' order."""
    with files.reading(folder / "summary.csv"):
        numbers = [*keys.select_dtypes("number"), *(name for name in columns if name != "stuck")]
        table = tables.read(folder / "summary.csv", list(keys), numbers)
        if "stuck" not in table:
            table["stuck"] = (table["auc"].isna() & (table["diverged"] == 0)).astype(int)
        wanted, found = (
            frame[list(keys)].map(_as_key).apply(tuple, axis=1) for frame in (keys, table)
        )
        if found.duplicated().any() or set(wanted) - set(found):
            raise ValueError("it should have one row for each setting and seed in config.json")
        table = table.set_index(found).loc[wanted]
        return {name: table[name].to_numpy(float) for name in columns}


def _as_key(value: Any) -> str:
    """Format 1 wrote a list as a tuple, and a spreadsheet keeps 15 digits and capitalises."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:.12g}"
    return str(value).lower().strip("()[],")


def missing_modules(code: dict[str, str]) -> dict[str, types.ModuleType]:
    """For a folder with no copy of `common`: today's, reading and scaling as format 1 did."""
    if "code/common.py" in code:
        return {}
    library = types.ModuleType("common")
    vars(library).update(vars(common), Task=_Task, Moments=_Moments, ReturnScale=_ReturnScale)
    parts = "config descent loop networks normalise online policies task trees"
    return dict.fromkeys(["common", *(f"common.{part}" for part in parts.split())], library)


class _Observations(Observations):
    """Every uint8 was divided by 255, no Box was rescaled, and a stray value passed."""

    def _entry(self, path: tuple, leaf: Any, space: Any) -> Entry:
        entry = super()._entry(path, leaf, space)
        scale = 1 / 255 if leaf.dtype == np.uint8 else None
        return entry if entry.categories else entry._replace(scale=scale, first=None)

    def strays(self, obs: Any) -> dict[str, Any]:
        return {}


class _Task(common.Task):
    def read_observations(self, example: Any, space: Any, network: str) -> Observations:
        is_image = len(example.shape) == 3 and min(example.shape[:2]) >= NATURE_SIDE
        return _Observations(example, space, "auto" if is_image else "mlp")

    def past_the_limit(self, key: Any, state: Any, action: Any, done: Any, obs: Any) -> tuple:
        return done, obs


class _Moments(common.Moments):
    def including(self, samples: Any, least_weight: float = 0.0) -> common.Moments:
        return _Moments(*super().including(samples, least_weight))

    def scale(self, x: Any) -> Any:
        return (x / (self.variance + 1e-8) ** 0.5).clip(-10, 10)

    def standardise(self, x: Any) -> Any:
        return self.scale(x - self.mean)


class _ReturnScale(common.ReturnScale):
    def scale(self, reward: Any) -> Any:
        return _Moments(*self.moments).scale(reward)
