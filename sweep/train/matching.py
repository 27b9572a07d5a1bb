"""Comparing what a command asks for with what a folder holds. A difference raises `ValueError`."""

import collections
import dataclasses
import json
import os
from typing import Any

from sweep.errors import flag
from sweep.store.manifest import Cell, Manifest, settings_of


def follow_search(saved: Manifest, asked: Manifest) -> None:
    """A search never changes. Once it is over, what is asked for is its winners."""
    old, new = saved.search, asked.search
    if (old and old.identity) != (new and new.identity):
        raise ValueError("holds a search of other settings or ranges" if old else "holds no search")
    if old and new:
        asked.search = dataclasses.replace(old, final_seeds=new.final_seeds)
        asked.first_seed, asked.seeds = saved.first_seed, saved.seeds
        if old.winners:
            asked.keep_winners()


def places(saved: Manifest, asked: Manifest) -> list[int]:
    """Where each saved cell is among the asked ones. A run may grow, but never lose or alter."""

    def of_run(own: Manifest) -> dict[str, Any]:
        first = max(own.first_seed, saved.first_seed)
        seeds = min(own.all_seeds.stop, saved.all_seeds.stop) - first
        parent = own.init_from and (os.path.abspath(own.init_from["run"]), own.init_from["cell"])
        fixed = {name: getattr(own, name) for name in ("log_points", "eval_episodes", "x64")}
        return fixed | {"first_seed": first, "seeds": seeds, "init_from": parent}

    def of_cell(cell: Cell) -> dict[str, Any]:
        """With the environment's defaults spelled out, so that naming one changes nothing."""
        params = asked.env_defaults.get(cell["env"], {}) | cell["env_params"]
        return settings_of(cell) | {"env_params": params}

    def key(cell: Cell) -> str:
        steps = cell["total_steps"] if "total_steps" in asked.swept else None
        return json.dumps(of_cell(cell) | {"total_steps": steps}, sort_keys=True)

    free, found, old, new = collections.defaultdict(list), [], of_run(saved), of_run(asked)
    for index, cell in enumerate(asked.cells):  # a list of cells may repeat one
        free[key(cell)].append(index)
    for index, cell in enumerate(saved.cells):
        same = free[key(cell)]
        other = asked.cells[same[0] if same else min(index, len(asked.cells) - 1)]
        if not same or other["total_steps"] < cell["total_steps"]:
            old, new = old | of_cell(cell), new | of_cell(other)
            break
        found.append(same.pop(0))
    if len(found) < len(saved.cells) or old != new:
        names = [name for name in old | new if old.get(name) != new.get(name)]
        causes = "; ".join(f"{flag(x)} was {old.get(x)}, now {new.get(x)}" for x in names)
        raise ValueError(f"has other settings: {causes or 'more cells'}")
    return found
