"""The data files that a user's code reads, by which a run is known when its digest cannot be."""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

_NOT_DATA = (".py", ".pyc", ".so")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")
_recordings: list[set[str]] = []


@contextlib.contextmanager
def reading(ignored: Collection[str]) -> Iterator[dict[str, str]]:
    """Afterwards, the digest of each file that Python read meanwhile, but in `ignored` folders."""
    _listen()
    opened, digests = set[str](), dict[str, str]()
    _recordings.append(opened)
    try:
        yield digests
    finally:
        _recordings.pop()
    for path in sorted(opened):
        is_data = not path.endswith(_NOT_DATA) and not path.startswith((*ignored, *_SYSTEM))
        if is_data and os.path.isfile(path):
            digests[path] = digest(Path(path))


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@functools.cache
def _listen() -> None:
    """A hook cannot be removed, so none is added until a user's code runs."""

    def hook(event: str, arguments: Any) -> None:
        if _recordings and event == "open":
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                _recordings[-1].add(os.path.abspath(os.fsdecode(path)))

    sys.addaudithook(hook)
