"""The settings that vary in a sweep: a list of cells, a grid, or a search's draws."""

import itertools
import json
import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from sweep.store import files, tables
from sweep.store.manifest import Cell
from sweep.values import Range


def listed(cells: Any, fields: Collection[str]) -> list[Cell]:
    """From dicts, a DataFrame, or a JSON or CSV file of them. A blank leaves a default alone."""
    if isinstance(cells, str | os.PathLike):
        with files.reading(path := Path(cells).expanduser()):
            if path.suffix.lower() == ".json":
                cells = json.loads(path.read_bytes())
            else:
                table = tables.read(path, fields)
                cells = table.mask(table == "")
    if hasattr(cells, "to_dict"):
        cells = [row.dropna().to_dict() for _, row in cells.astype(object).iterrows()]
    if not (isinstance(cells, Sequence) and cells and all(isinstance(x, Mapping) for x in cells)):
        raise ValueError('needs a list of settings, such as [{"lr": 0.1}, {"lr": 0.01}]')
    names = {key: tables.spelled(str(key), fields) for key in {k for cell in cells for k in cell}}
    return [{names[k]: x for k, x in cell.items() if x is not None} for cell in cells]


def count(axes: Mapping[str, Any]) -> Any:
    return math.prod(math.inf if isinstance(axis, Range) else len(axis) for axis in axes.values())


def combinations(axes: Mapping[str, Any]) -> list[Cell]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def trials(axes: Mapping[str, Any], most: int) -> list[Cell]:
    """The defaults, and then a scrambled Sobol sequence, or all of a grid that is no larger.

    A setting that is given one value has it in the first trial too.
    """
    from scipy.stats import qmc

    points = {"": {name: axis[0] for name, axis in axes.items() if len(axis) == 1}}
    if count(axes) <= most:
        return [points[""], *combinations(axes)]
    for shares in qmc.Sobol(len(axes), rng=0).random_base2(most.bit_length() + 3):
        if len(points) == most:
            break
        pairs = zip(axes.items(), shares, strict=True)
        point = {k: x.at(u) if isinstance(x, Range) else x[int(u * len(x))] for (k, x), u in pairs}
        points[repr(point)] = point
    return list(points.values())
