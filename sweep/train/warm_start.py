"""`--init-from`: starting runs from another run's policies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import BaseConfig
from sweep.errors import UsageError
from sweep.store import checkpoint, files
from sweep.store.contract import Algorithm
from sweep.store.manifest import Manifest
from sweep.store.policy import final_arrays


def parent_of(folder: Path, cell: int) -> dict[str, Any]:
    """With a digest of what made its policies, so that a run never takes from two parents."""
    try:
        manifest = Manifest.read(folder)
    except UsageError as error:
        raise UsageError(f"--init-from: {error}") from error
    if cell >= len(manifest.cells):
        raise UsageError(f"--init-cell: {folder} has cells 0 to {len(manifest.cells) - 1}")
    made_by = (manifest.cells[cell], manifest.first_seed, manifest.seeds, manifest.init_from)
    code = [manifest.code[name] for name in manifest.algorithm_code]
    return {
        "run": str(folder),
        "cell": cell,
        "digest": files.digest(repr((made_by, code)).encode()),
    }


def inherited(
    parent: dict[str, Any], algorithm: Algorithm, config: BaseConfig, seeds: Sequence[int]
) -> dict[str, np.ndarray]:
    """The leaves that those seeds take over: all that acting reads, and their siblings that fit.

    So PPO's critic comes along with its actor, but no optimiser, trace or counter does.
    """
    folder, cell = Path(parent["run"]), parent["cell"]
    now = parent_of(folder, cell)["digest"]
    try:
        if parent.get("digest", now) != now:
            raise UsageError(
                f"cell {cell} of {folder} has changed since this run began; use a new --out"
            )
        manifest = Manifest.read(folder)
        first = manifest.first_seed
        donors = [first + (seed - first) % manifest.seeds for seed in seeds]
        arrays = final_arrays(folder, manifest, cell, donors)
    except UsageError as error:
        raise UsageError(f"--init-from: {error}") from error

    shapes = {
        k: x.shape for k, x in checkpoint.named_leaves(algorithm.state_shapes(config)).items()
    }
    fitting = {name for name, x in arrays.items() if x.shape[1:] == shapes.get(name)}
    needed = algorithm.policy_leaves(config)
    fields = {name.partition("/")[0] for name in needed}
    parts = {name.rpartition("/")[0].rpartition("/")[0] for name in needed}
    # A deeper network has layers beside the needed ones that this one has no place for.
    spare = {n for n in arrays.keys() - shapes if "/" in (p := n.rsplit("/", 2)[0]) and p in parts}
    for name in sorted((needed - fitting) | spare):
        theirs = arrays[name].shape[1:] if name in arrays else "missing"
        cause = f"{name} is {theirs} there, and {shapes.get(name, 'missing')} here"
        raise UsageError(f"--init-from: the policy of {folder} does not fit: {cause}")
    return {name: arrays[name] for name in fitting if name.partition("/")[0] in fields}
