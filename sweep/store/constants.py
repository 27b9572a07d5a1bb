"""The constants of a program, compared number by number, and kept once in a run folder.

A hash tells whether two arrays are the same. Real ones are also kept, since another machine may
compute them with other last bits.
"""

import contextlib
import functools
import hashlib
import json
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from sweep.store import files

FOLDER = "constants"
SHARED_BYTES = 2**12  # a larger array has a file of its own, which all programs share
MOST_BYTES = 2**28  # a larger array is not kept, so it must be the same to the last bit
# How far each number may move, as a share of itself. A shorter type may move by one step.
ROUNDING = {"float32": 1e-6, "float64": 1e-13}
FLUSHED = np.finfo(np.float32).tiny  # a CPU makes zero of what is smaller, and a card does not
AT_ONCE = 2**20
_in_memory = weakref.WeakValueDictionary[str, np.ndarray]()


class Constant(NamedTuple):
    """A flat array. `read` gives its numbers, or None if they are not kept."""

    dtype: str
    size: int
    hash: str
    is_table: bool  # if not, it gathers a program's single numbers
    read: Callable[[], np.ndarray | None]

    @classmethod
    def of(cls, array: np.ndarray, is_table: bool = True) -> Self:
        flat, kept = array.ravel(), None
        content = hashlib.sha256(flat.dtype.name.encode())
        content.update(flat.view(np.uint8).data if flat.nbytes else b"")
        name = content.hexdigest()[:32]
        if jnp.issubdtype(flat.dtype, jnp.inexact) and flat.nbytes <= MOST_BYTES:
            # A copy, since its owner may change it, but only one for all the programs.
            kept = _in_memory.get(name)
            kept = _in_memory[name] = flat.copy() if kept is None else kept
        return cls(flat.dtype.name, flat.size, name, is_table, lambda: kept)

    def change_to(self, now: Self) -> str:
        """How it differs by more than rounding, or nothing."""
        if self.hash == now.hash:
            return ""
        if self.size != now.size:
            return f"a table of {self.size:,} numbers has {now.size:,} now"
        old, new = self.read(), now.read()
        if old is None or new is None:
            return (
                f"a table of {self.size:,} numbers changed" if self.is_table else "a number changed"
            )
        limits = jnp.finfo(old.dtype)
        share = ROUNDING.get(limits.dtype.name, float(limits.eps))
        wide = complex if old.dtype.kind == "c" else float
        for start in range(0, self.size, AT_ONCE):
            one, other = (x[start : start + AT_ONCE].astype(wide) for x in (old, new))
            if not (is_near := np.isclose(one, other, share, FLUSHED, equal_nan=True)).all():
                index = start + is_near.argmin()
                return f"a number that was {old[index]!s} is {new[index]!s} now"
        return ""


def change(old: Sequence[Constant], new: Sequence[Constant]) -> str:
    """The first between two programs of the same operations, or nothing."""
    pairs = {(x.hash, y.hash): (x, y) for x, y in zip(old, new, strict=True)}
    return next(filter(None, (x.change_to(y) for x, y in pairs.values())), "")


def replaced_table(old: Sequence[Constant], new: Sequence[Constant]) -> str:
    """The change in a table that has given way to another, or nothing.

    This is for programs that other libraries traced, whose constants do not line up. A library
    adds or drops single numbers and short lists of indices, but it does not rewrite a table.
    """

    def unmatched(own: Sequence[Constant], others: Sequence[Constant]) -> list[Constant]:
        tables = {x.hash: x for x in own if x.is_table and (x.size > 8 or x.read() is not None)}
        return [
            table
            for table in tables.values()
            if all(table.change_to(x) for x in others if x.dtype == table.dtype)
        ]

    gone, come = unmatched(old, new), unmatched(new, old)
    pairs = [(x, y) for x in gone for y in come if x.dtype == y.dtype]
    pairs.sort(key=lambda pair: abs(pair[0].size - pair[1].size))
    return pairs[0][0].change_to(pairs[0][1]) if pairs else ""


def write(run: Path, name: str, constants: Sequence[Constant]) -> None:
    folder = _folder(run)
    if (folder / f"{name}.npz").exists():
        return
    arrays = {"list": np.frombuffer(json.dumps([x[:-1] for x in constants]).encode(), np.uint8)}
    for constant in constants:
        if (numbers := constant.read()) is None:
            continue
        entry = {constant.hash: numbers.view(np.uint8)}  # npz has no bfloat16
        if numbers.nbytes <= SHARED_BYTES:
            arrays |= entry
        elif not (shared := folder / f"{constant.hash}.npz").exists():
            files.write_arrays(shared, entry)
    files.write_arrays(folder / f"{name}.npz", arrays)


def read(run: Path, name: str) -> list[Constant] | None:
    """None if the folder does not have them."""
    folder = _folder(run)
    if not (file := folder / f"{name}.npz").exists():
        return None
    arrays = files.read_arrays(file)

    def numbers(dtype: str, hash: str) -> np.ndarray | None:
        shared = folder / f"{hash}.npz"
        with contextlib.suppress(KeyError):
            return (files.read_arrays(shared) if shared.exists() else arrays)[hash].view(dtype)
        return None

    with files.reading(file):
        return [
            Constant(dtype, size, hash, is_table, functools.partial(numbers, dtype, hash))
            for dtype, size, hash, is_table in json.loads(arrays["list"].tobytes())
        ]


def _folder(run: Path) -> Path:
    """A test, or a shorter run, shares that of the run that it lies in."""
    outer = run.parent.parent if run.parent.name == "tests" else run.parent
    is_inside = run.parent.name == "tests" or run.name.startswith("shorter")
    return _folder(outer) if is_inside and (outer / "config.json").exists() else run / FOLDER
