"""Reading and writing a run folder's files, so that a kill or a full disk never damages one."""

import contextlib
import csv
import errno
import hashlib
import itertools
import json
import os
import time
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from sweep.errors import UsageError
from sweep.text import say

LOCK = ".lock"
PARTIAL = ".partial"
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, csv.Error)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{path} is damaged or unreadable: {cause}") from error


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file that replaces `path` only once it is whole and on disk."""
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as file:
        file.write(content)


def digest(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def make_room(path: Path, *ours: str | None) -> None:
    """Move a file aside, unless it has one of those digests."""
    if path.is_file() and digest(path.read_bytes()) not in ours:
        names = (path.with_stem(f"{path.stem}-kept-{n}") for n in itertools.count(1))
        kept = path.rename(next(name for name in names if not name.exists()))
        say(f"note: {path} was not as purepg wrote it, so it is kept as {kept.name}")


def replace(folder: Path, contents: Mapping[str, bytes | None], before: Mapping[str, str]) -> None:
    """Write files, or with None delete them. `before` has their digests as we last wrote them."""
    with writing(folder):
        for name, content in contents.items():
            make_room(folder / name, before.get(name), digest(content or b""))
            if content is None:
                (folder / name).unlink(missing_ok=True)
            else:
                write_bytes(folder / name, content)


def export(folder: Path, contents: Mapping[str, bytes | None], as_a_set: bool = False) -> None:
    """`replace`, with a record of its own. A set replaces the folder's last set."""
    record = folder / (".exports.json" if as_a_set else ".written.json")
    with reading(record):
        before = dict(json.loads(record.read_bytes())) if record.exists() else {}
    gone = {name: None for name in before if as_a_set and Path(name).name == name}
    replace(folder, {**gone, **contents}, before)
    now = {name: digest(content) for name, content in contents.items() if content is not None}
    write_bytes(record, json.dumps(now if as_a_set else before | now).encode())


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with atomic(path) as file:
        np.savez(file, **arrays)


def read_arrays(path: Path, prefix: str = "") -> dict[str, np.ndarray]:
    with reading(path), np.load(path) as file:
        return under(file, prefix)


def new_folder(name: str) -> Path:
    with writing(Path("runs")):
        os.makedirs("runs", exist_ok=True)
        stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in itertools.count():
            with contextlib.suppress(FileExistsError):
                (folder := Path("runs", f"{stem}-{attempt}" if attempt else stem)).mkdir()
                break
    return folder


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, which the system releases when this process dies."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in folder.iterdir() if path.suffix != PARTIAL} - {LOCK}
        if names and "config.json" not in names:
            raise UsageError(f"--out: {folder} is not empty, and has no config.json of a run")
        # The marker file that filelock would fall back on outlives a killed job, for ever.
        lock = filelock.FileLock(folder / LOCK, blocking=False, fallback_to_soft=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"--out: another process is writing {folder}") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            say(f"note: this file system has no locks; never run two commands in {folder} at once")
    try:
        yield
    finally:
        lock.release()


def under(arrays: Mapping[str, Any], prefix: str) -> dict[str, np.ndarray]:
    """The arrays whose names start with `prefix`, by the rest of their names."""
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}
