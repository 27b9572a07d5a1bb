"""Folders of earlier formats, handed on as today's. Reading changes nothing on disk.

Formats 1 to 5 kept no constants, so their digests agree only with equal ones. Formats 1 to 3 had no
digest of their programs, and formats 1 and 2 no `scores.npz`. Format 1 scored a run by its curve's
points, had groups of cells for blocks, and kept no copy of `common` or `envs`.
"""

import importlib
import sys
import types
from collections.abc import Container
from pathlib import Path
from typing import Any

import jax
import numpy as np

import common
from envs.reading.spaces import NATURE_SIDE, Entry, Observations
from sweep.store import files, tables
from sweep.store.log import WINDOWS, Log, Scores, finite_mean, point_scores

_MOVED_IN_FORMAT_6 = {
    "iae": "pixel_grid three_state",
    "ipg": "adapt_chain switch_stay",
    "classic": "access_control river_swim cart_pole endless_pendulum",
    "diagnostic": "delayed_effect seen_noise key_to_door memory",
}


def manifest(record: dict[str, Any], within: str) -> dict[str, Any]:
    """`config.json` of any format, with the keys of today's."""
    if "traced_on" not in record:
        record = _as_format_4(record, within)
    return _without_libraries(record)


def _without_libraries(record: dict[str, Any]) -> dict[str, Any]:
    """Up to format 5, parts of any library on `PYTHONPATH` were copied, and they cannot run."""
    origins, jax_itself = record.get("origins", {}), "jax/__init__.py"
    if not (site := origins.get(f"code/{jax_itself}", "").removesuffix(jax_itself)):
        return record
    copied = {name for name, x in origins.items() if x == site + name.removeprefix("code/")}
    copied = {name for name in copied if not name.startswith(("code/common.py", "code/envs/"))}
    return record | {
        field: {name: x for name, x in record[field].items() if name not in copied}
        for field in ("code", "origins")
    }


def _as_format_4(record: dict[str, Any], within: str) -> dict[str, Any]:
    groups: dict[int, list[int]] = {}
    for index, cell in enumerate(record["cells"]):
        groups.setdefault(cell.pop("group", 0), []).append(index)
        batch = cell.get("num_envs", 1) * cell.get("num_steps", 1)
        cell.setdefault("updates", cell["steps_run"] // batch)
        cell.setdefault("env_scores", [])
    if "blocks" not in record:  # a group has all the seeds, so its checkpoints keep their names
        sizes = record["wave_sizes"] or [None] * len(groups)
        seeds = {"first_seed": record["first_seed"], "seeds": record["seeds"]}
        record["blocks"] = [
            seeds | {"cells": x, "wave_size": sizes[g]} for g, x in sorted(groups.items())
        ]
    began = record.setdefault("began_in_format", 1)
    record.setdefault("scoring", "points" if began == 1 else "windows")

    def digest(names: Any, *more: Any) -> str:
        """The source stands in for the programs. `traced_on` keeps it from meeting a real one."""
        return files.digest(([record["code"].get(x) for x in sorted(names)], more))

    if (search := record.get("search")) and not search["winners"]:
        within = f"round-{search['round']}"
    own, copies = record.get("algorithm_code", record["code"]), record["env_copies"] or {}
    for index, block in enumerate(record["blocks"]):
        block |= {"waves": Path(within, "checkpoint", str(index)).as_posix(), "digest": digest(own)}
    parent, envs = record.get("init_from"), record.get("env_code", {}).items()
    return record | {
        "traced_on": "source",
        "init_from": parent and {"run": parent["run"], "cell": parent["cell"]},
        "env_digests": {env: digest({*x} - {*own}, record["env_rules"][env]) for env, x in envs},
        "env_copies": {env: copy for env, copy in copies.items() if ".py:" in env},
        "code": {k: x for k, x in record["code"].items() if not k.startswith(("common/", "envs/"))},
    }


def log(arrays: dict[str, Any], goal: int, points: int, scoring: str) -> Log:
    """A wave's log. Format 1 kept no goal, and format 2 let it rise."""
    kind = Log if scoring == "windows" else _ScoredByPoints
    own = kind.from_arrays({"goal": np.array(goal)} | arrays)
    if own.goal not in (0, goal):
        _lay_out(own, own.goal, goal, points)
    own.goal = goal
    return own


class _ScoredByPoints(Log):
    def scores(self, name: str) -> Scores:
        auc, final = point_scores(self.curves.get(name, np.empty((len(self.episodes), 0))))
        return auc, final, np.isnan(auc) & ~self.diverged & (self.updates == self.goal)


def _lay_out(log: Log, old_goal: int, goal: int, points: int) -> None:
    """Each old window and point is shared among the new ones that it overlaps."""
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


def scores(folder: Path, began_in_format: int, keys: Any, columns: list[str]) -> dict:
    """`scores.npz`, or in an older folder the same columns of `summary.csv`."""
    if began_in_format > 2 or (folder / "scores.npz").exists():
        return files.read_arrays(folder / "scores.npz")
    with files.reading(folder / "summary.csv"):
        numbers = [*keys.select_dtypes("number"), *columns]
        numbers = [name for name in numbers if name != "stuck" or began_in_format > 1]
        table = tables.read(folder / "summary.csv", dict.fromkeys([*keys, *numbers]), numbers)
        table["stuck"] = table.get("stuck", table["auc"].isna() & (table["diverged"] == 0))
        wanted, found = (x[list(keys)].map(_as_key).apply(tuple, axis=1) for x in (keys, table))
        if found.duplicated().any() or set(wanted) - set(found):
            raise ValueError("it should have one row for each setting and seed in config.json")
        return {x: table.set_index(found).loc[wanted][x].to_numpy(float) for x in columns}


def _as_key(value: Any) -> str:
    """Format 1 wrote a list as a tuple, and a spreadsheet keeps 15 digits and capitalises."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:.12g}"
    return str(value).lower().strip("()[],")


def find_moved_tasks(began_in_format: int) -> None:
    """A folder has no copy of a task that it did not train on, and seeks it where it then was."""
    for package, modules in _MOVED_IN_FORMAT_6.items() if began_in_format < 6 else ():
        for name in modules.split():
            sys.modules[f"envs.{name}"] = importlib.import_module(f"envs.{package}.{name}")


def missing_modules(code: Container[str]) -> dict[str, types.ModuleType]:
    """For a folder with no copy of `common`: today's, reading and scaling as format 1 did."""
    if "code/common.py" in code:
        return {}
    library = types.ModuleType("common")
    vars(library).update(vars(common), Task=_Task, Moments=_Moments, ReturnScale=_ReturnScale)
    vars(library).update(init_encoder=_init_encoder, encode=_encode)
    parts = "config descent loop networks normalise online policies task trees"
    return dict.fromkeys(["common", *(f"common.{part}" for part in parts.split())], library)


def _init_encoder(key: Any, task: common.Task, width: int, depth: int) -> tuple:
    torso = common.NATURE if task.network == "nature" else common.Torso((), (width,) * depth, "")
    return torso.init(key, task.feature_shape)


def _encode(encoder: Any, x: Any, activation: str, dtype: str = "float32") -> Any:
    torso = common.NATURE if encoder["convolutions"] else common.Torso((), (), activation)
    return torso.apply(encoder, x, dtype)


class _Observations(Observations):
    """Every uint8 was divided by 255, no Box was rescaled, and a stray value passed."""

    def _entry(self, path: tuple, leaf: Any, space: Any) -> Entry:
        entry = super()._entry(path, leaf, space)
        scale = 1 / 255 if leaf.dtype == np.uint8 else None
        return entry if entry.categories else entry._replace(scale=scale, first=None)

    def strays(self, obs: Any) -> dict[str, Any]:
        return {}


class _Task(common.Task):
    def __init__(self, env: Any, params: Any, network: str = "auto") -> None:
        obs = jax.eval_shape(lambda: env.reset(jax.random.key(0), params)[0])
        is_image = len(obs.shape) == 3 and min(obs.shape[:2]) >= NATURE_SIDE
        super().__init__(env, params, "auto" if is_image else "mlp")
        self.observations = _Observations(obs, env.observation_space(params), self.network)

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
