"""Running a snapshot apart from all in memory: what it reads, and whether it is what runs."""

import contextlib
import functools
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.extend import core

import common
from sweep.messages import UsageError, say
from sweep.store import data
from sweep.store.contract import Algorithm
from sweep.store.digest import Traced, agree
from sweep.store.manifest import Cell
from sweep.store.snapshot import LIBRARY, Snapshot

# Python was running by then. The system's own record of its start may be hours early.
RUNNING_SINCE = time.time() - time.thread_time()
LONGEST_WAIT = 60  # in seconds: imports also wait for the disk, so it began a little earlier
_READS_FILES = re.compile(rb"\b(open|load\w*|read_\w+|fromfile|genfromtxt|memmap|File)\(")


class Rehearsal:
    """One fresh run of the source, since a module that is imported already reads nothing again."""

    def __init__(self, snapshot: Snapshot, home: Mapping[str, Any]) -> None:
        """`home` is the namespace that handed the algorithm over."""
        self.snapshot, self.manifest, self.home = snapshot, snapshot.manifest, home
        self.times = {x: x.stat().st_mtime for x in map(snapshot.origin, self.manifest.origins)}

    def data_files(self) -> dict[str, str]:
        """Those that are read when the user's files are run, and their environments step."""
        if not self._has_users_code():
            return {}
        # Whether it can run at all is for `is_what_runs` to say.
        with data.reading() as digests, contextlib.suppress(Exception):
            algorithm = self._algorithm
            for cell in _worlds(self.manifest.cells):
                step = _first_step(algorithm.task(algorithm.config(cell)))
                # A trace reads all that a step does, except in a callback.
                if not step.program.effects and _has_callback(step.program.jaxpr):
                    vars(self).pop("_algorithm", None)  # which the callback may now change
                    jax.block_until_ready(jax.jit(step)(jax.random.key(0)))
        return digests

    def is_what_runs(self) -> bool:
        """Whether it gives the digests of the manifest's blocks."""
        manifest, same = self.manifest, None
        earliest = max(psutil.Process().create_time(), RUNNING_SINCE - LONGEST_WAIT)
        if self._is_command() and max(self.times.values()) < min(earliest, RUNNING_SINCE):
            return True  # it has only just read these very files
        with contextlib.suppress(Exception):
            configs = (self._algorithm.config(manifest.cells[x.cells[0]]) for x in manifest.blocks)
            digests = [self._algorithm.programs(config).digest for config in configs]
            same = all(map(agree, digests, (block.digest for block in manifest.blocks)))
        if same:
            return True
        edited = [(at, file) for file, at in self.times.items() if at > RUNNING_SINCE]
        if edited and (same is False or len(manifest.origins) == len(manifest.code)):
            cause = "may have been edited after it was imported"
            raise UsageError(f"{max(edited)[1]} {cause}; reload it, or restart Python")
        say("note: this run will not play: the source of what it trains could not be recovered")
        return False

    @functools.cached_property
    def _algorithm(self) -> Algorithm:
        return self.snapshot.run()

    def _is_command(self) -> bool:
        if self.home.get("__name__") != "__main__" or "algorithm.py" not in self.manifest.origins:
            return False
        return self.snapshot.origin("algorithm.py").samefile(self.home["__file__"])

    def _has_users_code(self) -> bool:
        """A file among our algorithms is a user's work if it reads files, as none of ours does."""
        if any(":" in env for env in self.manifest.env_defaults):
            return True
        ours, snapshot = Path(common.__file__).parent / "algos", self.snapshot
        return any(
            not snapshot.origin(x).is_relative_to(ours) or _READS_FILES.search(snapshot.texts[x])
            for x in self.manifest.origins
            if not x.startswith(LIBRARY)
        )


def _worlds(cells: list[Cell]) -> list[Cell]:
    """A cell for each world that is trained or validated in. No float chooses a file."""
    worlds = {}
    for cell in cells:
        for params in (cell["env_params"], cell["env_params"] | cell.get("eval_params", {})):
            fixed = {name: x for name, x in params.items() if not isinstance(x, float)}
            worlds[repr((cell["env"], fixed))] = cell | {"env_params": params}
    return list(worlds.values())


def _first_step(task: common.Task) -> Traced:
    key = jax.eval_shape(jax.random.key, 0)
    return Traced(lambda key: task.step(key, task.reset(key), task.any_action), key)


def _has_callback(program: core.Jaxpr) -> bool:
    is_here = any("callback" in step.params for step in program.eqns)
    return is_here or any(map(_has_callback, core.subjaxprs(program)))
