"""`--init-from`: starting runs from another run's policies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import BaseConfig
from sweep.errors import UsageError
from sweep.store import checkpoint
from sweep.store.contract import Algorithm
from sweep.store.manifest import Manifest
from sweep.store.policy import final_arrays


def inherited(
    parent: dict[str, Any], algorithm: Algorithm, config: BaseConfig, seeds: Sequence[int]
) -> dict[str, np.ndarray]:
    """The leaves that those seeds take over: all that acting reads, and their siblings that fit.

    So PPO's critic comes along with its actor, but no optimiser, trace or counter does.
    """
    folder, cell = Path(parent["run"]), parent["cell"]
    try:
        manifest = Manifest.read(folder)
        if cell >= len(manifest.cells):
            raise UsageError(f"{folder} has cells 0 to {len(manifest.cells) - 1} for --init-cell")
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
