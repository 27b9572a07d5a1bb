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
    """For a folder with no copy of `common`: today's, reading observations as format 1 did."""
    if "code/common.py" in code:
        return {}
    library = types.ModuleType("common")
    vars(library).update(vars(common), Task=_Task)
    parts = "config descent loop networks normalise online policies task trees"
    return dict.fromkeys(["common", *(f"common.{part}" for part in parts.split())], library)


class _Observations(Observations):
    """Every uint8 was divided by 255, and a value outside its space passed."""

    def _entry(self, path: tuple, leaf: Any, space: Any) -> Entry:
        entry = super()._entry(path, leaf, space)
        return entry if entry.scale is None else entry._replace(scale=1 / 255)

    def strays(self, obs: Any) -> dict[str, Any]:
        return {}


class _Task(common.Task):
    def read_observations(self, example: Any, space: Any, network: str) -> Observations:
        is_image = len(example.shape) == 3 and min(example.shape[:2]) >= NATURE_SIDE
        return _Observations(example, space, "auto" if is_image else "mlp")
