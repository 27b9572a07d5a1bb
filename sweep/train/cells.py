"""The settings that vary in a sweep: a list of cells, a grid, or a search's draws."""

import itertools
import json
import math
import os
import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

from sweep.store import files, tables
from sweep.values import Range

Point = dict[str, Any]
Axes = Mapping[str, list[Any] | Range]


def listed(cells: Any, fields: Container[str]) -> list[Point]:
    """From dicts, a DataFrame, or a JSON or CSV file of them. A blank leaves a default alone."""
    if isinstance(cells, str | os.PathLike):
        path = Path(cells).expanduser()
        with files.reading(path):
            is_json = path.suffix.lower() == ".json"
            cells = json.loads(path.read_bytes()) if is_json else tables.read(path, [], [], str)
    if hasattr(cells, "to_dict"):
        cells = [row.dropna().to_dict() for _, row in cells.astype(object).iterrows()]
    cells = list(cells) if isinstance(cells, Sequence) else []
    if not cells or not all(isinstance(cell, Mapping) for cell in cells):
        raise ValueError('needs a list of settings, such as [{"lr": 0.1}, {"lr": 0.01}]')

    def name(heading: Any) -> str:
        own = re.sub("[- ]", "_", str(heading).strip("- "))
        return own.lower() if own.lower() in fields else own

    return [{name(k): x for k, x in cell.items() if x is not None} for cell in cells]


def count(axes: Axes) -> float:
    return math.prod(math.inf if isinstance(axis, Range) else len(axis) for axis in axes.values())


def combinations(axes: Mapping[str, Any]) -> list[Point]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def draws(axes: Axes, trials: int) -> list[Point]:
    """The first distinct points of a scrambled Sobol sequence, or all of a grid no larger."""
    from scipy.stats import qmc

    if count(axes) <= trials:
        return combinations(axes)
    points = {}
    for shares in qmc.Sobol(len(axes), rng=0).random_base2(trials.bit_length() + 3):
        point = {
            name: axis.at(share) if isinstance(axis, Range) else axis[int(share * len(axis))]
            for (name, axis), share in zip(axes.items(), shares, strict=True)
        }
        points[repr(point)] = point
        if len(points) == trials:
            break
    return list(points.values())
