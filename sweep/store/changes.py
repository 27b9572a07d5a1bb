"""Whether a run's data is still what it was trained on.

A `require_` function that takes no algorithm raises `ValueError` with the cause alone, since a
resume and a policy word their refusals differently.
"""

import os
import shlex
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import jax

from sweep.messages import blaming
from sweep.store import data
from sweep.store.contract import Algorithm
from sweep.store.digest import Digest
from sweep.store.manifest import Block, Manifest, tracer

SAME_DATA = "PUREPG_SAME_DATA"  # names a folder for whose data its user vouches


def require_unchanged(run: Manifest, algorithm: Algorithm, block: Block) -> None:
    """Refuse stored code that would not compute, on today's data, what a block was trained with."""
    with _refusing(run):
        require_same_files(run, {})
    require_same_programs(run, algorithm, block)


def require_same_programs(run: Manifest, algorithm: Algorithm, block: Block) -> None:
    if not run.traced_on:
        return
    now = algorithm.programs(algorithm.config(run.cells[block.cells[0]])).digest
    with _refusing(run):
        if now.operations != block.digest.operations and not may_trace_otherwise(run):
            raise ValueError("its copies, or data or a package that they use, have changed")
        require_same_constants(run, block, now, {})


def may_trace_otherwise(run: Manifest) -> bool:
    """Whether its code may give other operations here. A user's may ask for the backend."""
    here = tracer(run.env_defaults), jax.default_backend()
    return (run.traced_on, run.backend) != here or _is_vouched_for(run)


def require_same_files(run: Manifest, read: Mapping[str, str]) -> None:
    """`read` has the digests of those that today's code has read, wherever they are now."""
    for path, then in (run.data or {}).items():
        if then in read.values():
            continue
        file = Path(_namesake(path, read) or run.locate(os.path.relpath(path, run.first_path)))
        if file.is_file() and data.digest(file) != then:
            _doubt(run, f"{file} has changed", "its numbers are the same")


def require_same_constants(
    run: Manifest, block: Block, now: Digest, read: Mapping[str, str]
) -> None:
    """If a block's were not kept, the record of its files must serve."""
    if change := block.digest.change_to(now):
        _doubt(run, change, "only a device's arithmetic has changed")
    if now == block.digest or block.digest.constants is not None:
        return
    if not may_trace_otherwise(run):
        _doubt(run, "a constant has changed", "that is only rounding")
    if unrecorded := [path for path, own in read.items() if own not in (run.data or {}).values()]:
        _doubt(run, f"it has no record of what {unrecorded[0]} held", "that is unchanged")


def require_comparable(run: Manifest, uncompared: Collection[str]) -> None:
    """Such types bar training on, but not playing."""
    if uncompared:
        cause = f"a callback uses a {min(uncompared)}, whose contents cannot be compared"
        _doubt(run, cause, "they are unchanged")


def have_same_data(one: Manifest, other: Manifest) -> bool:
    """As far as digests cannot tell: by the files of one name that both have read."""
    if one.uncompared or other.uncompared:
        return False
    ours, theirs = one.data or {}, other.data or {}
    return not any(_namesake(path, theirs) for path, x in ours.items() if x not in theirs.values())


def _refusing(run: Manifest) -> AbstractContextManager:
    return blaming(f"{run.path} no longer computes what was trained")


def _doubt(run: Manifest, cause: str, unless: str) -> None:
    if not _is_vouched_for(run):
        raise ValueError(f"{cause} (if {unless}, set {SAME_DATA}={shlex.quote(str(run.path))})")


def _is_vouched_for(run: Manifest) -> bool:
    named = os.environ.get(SAME_DATA, "")
    return bool(named) and os.path.realpath(named) == os.path.realpath(run.path)


def _namesake(path: str, paths: Iterable[str]) -> str | None:
    """That very path, or else one to a file of the same name."""
    alike = [x for x in paths if os.path.basename(x) == os.path.basename(path)]
    return path if path in alike else next(iter(alike), None)
