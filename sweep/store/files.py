"""Reading and writing a run folder's files, so that a kill or a full disk never damages one."""

import contextlib
import csv
import errno
import hashlib
import itertools
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from sweep.messages import UsageError, blaming, say

Arrays = dict[str, np.ndarray]
LOCK, PARTIAL = ".lock", ".partial"
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, csv.Error)


def writing(path: Path) -> Any:
    return blaming(f"cannot write {path}", OSError)


def reading(path: Path) -> Any:
    return blaming(f"{path} is damaged or unreadable", _UNREADABLE)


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


def digest(content: Any) -> str:
    """Of bytes, whatever their line ends, or of anything else by its `repr`."""
    content = content if isinstance(content, bytes) else repr(content).encode()
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def unused(path: Path) -> Path:
    """`path` with the first number after its stem that is free."""
    names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def replace(folder: Path, contents: Mapping[str, bytes | None], before: Mapping[str, str]) -> None:
    """Write files, or with None delete them. `before` has their digests as we last wrote them."""
    for name, content in contents.items():
        with writing(path := folder / name):
            ours = before.get(name), digest(content or b"")
            if path.is_file() and digest(path.read_bytes()) not in ours:
                kept = path.rename(unused(path.with_stem(f"{path.stem}-kept")))
                say(f"note: {path} was not as purepg wrote it, so it is kept as {kept.name}")
            if content is None:
                path.unlink(missing_ok=True)
                continue
        with atomic(path) as file:
            file.write(content)


def export(folder: Path, contents: Mapping[str, bytes | None], as_a_set: bool = False) -> None:
    """`replace`, with a record of its own. A set replaces the folder's last set."""
    with reading(record := folder / (".exports.json" if as_a_set else ".written.json")):
        before = dict(json.loads(record.read_bytes())) if record.exists() else {}
    gone = {name: None for name in before if as_a_set and Path(name).name == name}
    replace(folder, {**gone, **contents}, before)
    now = {name: digest(content) for name, content in contents.items() if content is not None}
    write_json(record, now if as_a_set else before | now)


def write_json(path: Path, record: Any) -> None:
    with atomic(path) as file:
        file.write(json.dumps(record, indent=1).encode() + b"\n")


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """As `np.savez` does, which would take an array named `file` for its own argument."""
    with atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asanyarray(array), allow_pickle=False)


def read_arrays(path: Path, prefix: str = "") -> Arrays:
    with reading(path), np.load(path) as file:
        return under(file, prefix)


def under(arrays: Mapping[str, Any], prefix: str) -> Arrays:
    """The arrays whose names start with `prefix`, by the rest of their names."""
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def claim(folder: Path) -> contextlib.AbstractContextManager:
    """Take the folder's lock, which the system releases when this process dies."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in folder.iterdir() if path.suffix != PARTIAL} - {LOCK}
        if names and "config.json" not in names:
            raise UsageError(f"--out: {folder} is not empty, and has no config.json of a run")
        try:  # The marker file that filelock would fall back on outlives a killed job, for ever.
            return filelock.FileLock(folder / LOCK, fallback_to_soft=False).acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(f"--out: another process is writing {folder}") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
    say(f"note: this file system has no locks; never run two commands in {folder} at once")
    return contextlib.nullcontext()
