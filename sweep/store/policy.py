"""Trained policies, read from a run folder's checkpoints."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from common import Task
from sweep.errors import UsageError
from sweep.store import checkpoint, files
from sweep.store.checkpoint import Wave
from sweep.store.contract import Algorithm
from sweep.store.copies import saved_config
from sweep.store.manifest import Manifest


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """One trained run. Call it as `policy(obs, key)`; it composes with `jit` and `vmap`.

    Its actions are as training applied them: shaped, and clipped to their space.
    """

    config: Any
    state: Any
    algorithm: Algorithm
    task: Task

    def __call__(self, obs: Any, key: jax.Array) -> Any:
        if self._first_carry is not None:
            raise UsageError("this policy has memory: call policy.step(carry, obs, key) instead")
        return self.step(None, obs, key)[1]

    def step(self, carry: Any, obs: Any, key: jax.Array, greedy: bool = False) -> tuple[Any, Any]:
        """The next carry and an action. An episode's first carry is `first_carry()`."""
        carry, action = self.choose(carry, obs, key, greedy)
        return carry, self.task.actions.applied(action)

    def choose(self, carry: Any, obs: Any, key: jax.Array, greedy: bool) -> tuple[Any, jax.Array]:
        """`step`, with the action as `Task.step` takes it."""
        return self._choose(self.state, carry, obs, key, greedy=greedy)

    @functools.cached_property
    def _choose(self) -> Any:
        choose = functools.partial(self.algorithm.choose, self.config)
        return jax.jit(choose, static_argnames="greedy")

    def first_carry(self) -> Any:
        return jax.tree.map(jnp.zeros_like, self._first_carry)

    @functools.cached_property
    def _first_carry(self) -> Any:
        def carry(key: jax.Array) -> Any:
            return self.choose(None, self.task.reset(key).obs, key, greedy=False)[0]

        return jax.eval_shape(carry, jax.random.key(0))


def final_arrays(
    folder: Path, manifest: Manifest, cell: int, seeds: Sequence[int]
) -> dict[str, np.ndarray]:
    """The leaves of those runs' last states, with a row for each seed."""
    rows: dict[int, dict[str, np.ndarray]] = {}
    blocks = {index for index, block in enumerate(manifest.blocks) if cell in block.cells}
    for wave in (wave for wave in Wave.saved_in(folder) if wave.block in blocks):
        cells, own_seeds = manifest.blocks[wave.block].locate(wave.start, wave.stop)
        wanted = np.flatnonzero((cells == cell) & np.isin(own_seeds, seeds))
        if len(wanted):
            if checkpoint.updates_done(wave.path(folder)) < manifest.cells[cell]["updates"]:
                cause = f"seed {own_seeds[wanted[0]]} is unfinished"
                raise UsageError(f"{folder}: {cause}; repeat its command with --resume")
            arrays = {
                name: x[wanted] for name, x in checkpoint.load_arrays(wave.path(folder)).items()
            }
            for row, seed in enumerate(own_seeds[wanted]):
                rows[seed] = {name: array[row] for name, array in arrays.items()}
    if missing := set(seeds) - rows.keys():
        cause = f"the checkpoint of seed {min(missing)} is missing"
        raise UsageError(f"{folder}: {cause}; repeat its command with --resume")
    names = set.intersection(*map(set, rows.values()))
    return {name: np.stack([rows[seed][name] for seed in seeds]) for name in names}


def load_policies(
    folder: Path, manifest: Manifest, algorithm: Algorithm, cell: int, seeds: Sequence[int]
) -> Policy:
    """Those seeds' policies as one, whose state has a leading axis over them."""
    config = saved_config(folder, manifest, algorithm, manifest.cells[cell])
    arrays = final_arrays(folder, manifest, cell, seeds)
    shapes = algorithm.state_shapes(config)
    dropped = checkpoint.named_leaves(shapes).keys() - arrays.keys()  # by --policies-only
    with files.reading(folder / "checkpoint"):
        if dropped and (needed := dropped & algorithm.policy_leaves(config)):
            raise KeyError(min(needed))
        state = jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else jnp.zeros((len(seeds), *x.shape), x.dtype),
            checkpoint.restore(arrays, shapes, jax.device_put),
        )
    return Policy(config, state, algorithm, algorithm.task(config))
