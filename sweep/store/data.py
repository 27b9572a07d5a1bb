"""The data files that a user's code reads, and their hashes."""

import contextlib
import functools
import hashlib
import inspect
import os
import sys
import time
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from sweep.store.installed import LIBRARIES, OURS, is_installed, is_standard

_NOT_DATA = (".py", ".pyc", ".so")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")
_CLOCK_TICK = 2  # in seconds, of the coarsest file systems
_RESUMES = inspect.CO_GENERATOR | inspect.CO_COROUTINE  # each step of these counts as a call
_recordings: list[dict[str, bool]] = []  # whether each file was only read


@contextlib.contextmanager
def reading() -> Iterator[dict[str, str]]:
    """Afterwards, the digest of each data file that was read meanwhile, by its path."""
    _listen()
    opened, digests = dict[str, bool](), dict[str, str]()
    _recordings.append(opened)
    try:
        with _watching_calls():
            yield digests
    finally:
        _recordings.pop()
    cache = jax.config.values["jax_compilation_cache_dir"]
    ignored = (*_SYSTEM, os.path.abspath(cache) + os.sep) if cache else _SYSTEM
    for path in sorted(path for path, is_only_read in opened.items() if is_only_read):
        is_data = not path.endswith(_NOT_DATA) and not path.startswith(ignored)
        if is_data and os.path.isfile(path) and not is_installed(path):
            digests[path] = digest(Path(path))


def digest(path: Path) -> str:
    """Every block asks for it, so it is remembered once an edit would show in the file's times."""
    status = path.stat()
    if time.time() - status.st_ctime < _CLOCK_TICK:
        return _digest.__wrapped__(path)
    return _digest(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.cache
def _digest(path: Path, *status: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _note(path: Any, is_read: bool = True) -> None:
    path = os.path.abspath(os.fsdecode(path))
    for opened in _recordings:
        opened[path] = is_read and opened.get(path, True)


@functools.cache
def _listen() -> None:
    """A hook cannot be removed, so none is added until a user's code runs."""

    def hook(event: str, arguments: Any) -> None:
        if not _recordings:
            return
        if event == "open" and not isinstance(arguments[0], int):
            _note(arguments[0], not arguments[2] & (os.O_WRONLY | os.O_CREAT))
        elif event == "sqlite3.connect":
            _note(arguments[0])

    sys.addaudithook(hook)


@contextlib.contextmanager
def _watching_calls() -> Iterator[None]:
    """Python cannot see a library such as h5py open a file from C, but sees it get the path."""

    authors: dict[str, str] = {}

    def author(frame: types.FrameType) -> str:
        if (file := frame.f_code.co_filename) not in authors:
            authors[file] = _author(file, str(frame.f_globals.get("__name__")))
        return authors[file]

    def on_call(frame: types.FrameType, event: str, _: Any) -> None:
        if event != "call" or not frame.f_back or frame.f_code.co_flags & _RESUMES:
            return
        if author(frame.f_back) == "user" and author(frame) == "library":
            for value in _arguments(frame):
                if isinstance(value, str | Path) and os.path.isfile(value):
                    _note(value)

    if sys.getprofile():  # a profiler's, or that of a recording around this one
        yield
        return
    sys.setprofile(on_call)
    try:
        yield
    finally:
        sys.setprofile(None)


def _author(file: str, module: str) -> str:
    """Neither, if it is known to open files only through Python."""
    package = module.partition(".")[0]
    if is_standard(file) or package in LIBRARIES:
        return ""
    return "library" if is_installed(file) and package not in OURS else "user"


def _arguments(frame: types.FrameType) -> list[Any]:
    names, more, keywords, values = inspect.getargvalues(frame)
    named = [values.get(name) for name in names]
    return [*named, *values.get(more or "", ()), *values.get(keywords or "", {}).values()]
