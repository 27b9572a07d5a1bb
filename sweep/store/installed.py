"""Telling installed code, which a run folder only names, from a user's, which it copies."""

import functools
import os
import sys
import sysconfig
from pathlib import Path

OURS = ("common", "envs", "algos", "sweep")
LIBRARIES = ("jax", "jaxlib", "optax", "distrax", "gymnax", "numpy", "flax", "chex")
_SITES = {"site-packages", "dist-packages"}
_STANDARD = Path(sysconfig.get_path("stdlib"))


def is_standard(file: str) -> bool:
    """Whether it is part of Python."""
    parts = Path(file).parts
    is_inside = parts[: len(_STANDARD.parts)] == _STANDARD.parts
    return file.startswith("<frozen") or (is_inside and _SITES.isdisjoint(parts))


def is_installed(file: str) -> bool:
    """Whether Python or an installer put it there. A user's project may be on the path too."""
    if is_standard(file) or not _SITES.isdisjoint(Path(file).parts):
        return True
    for folder in map(os.path.abspath, sys.path):
        if file.startswith(folder + os.sep):
            top = Path(file).relative_to(folder).parts[0]
            if top in LIBRARIES or top in _recorded(folder, os.path.getmtime(folder)):
                return True
    return False


@functools.cache
def _recorded(folder: str, changed_at: float) -> set[str]:
    """The files and packages that an installer has listed as its own."""
    lines = (x for file in Path(folder).glob("*.dist-info/RECORD") for x in file.open("rb"))
    return {os.fsdecode(line.partition(b",")[0].partition(b"/")[0]) for line in lines}
