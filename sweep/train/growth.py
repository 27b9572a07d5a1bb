"""A run grows in a folder of its own, and takes the old run's place only once it is finished."""

import dataclasses
import itertools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from sweep.store import files
from sweep.store.checkpoint import Wave
from sweep.store.manifest import Manifest
from sweep.text import say


def folder(path: Path, number: int) -> Path:
    """Where growth of that number is trained; 0 is none."""
    return path / f"growing-{number}" if number else path


def begin(path: Path, saved: Manifest, grown: Manifest, to: Path) -> None:
    """Lend it the old run's code, and its waves unless they were laid out for fewer steps."""
    _link(path, [*saved.code, *([] if is_longer(saved, grown) else _waves(path))], to)


def is_longer(saved: Manifest, grown: Manifest) -> bool:
    old, new = ([m.cells[b.cells[0]]["updates"] for b in m.blocks] for m in (saved, grown))
    return old != new[: len(old)]


def adopt(path: Path, source: Path, grown: Manifest) -> None:
    """After each step `path` is a sound run, so a kill costs at most some training."""
    saved = Manifest.read(path)
    with files.writing(path):
        if is_longer(saved, grown):
            names = (path / f"shorter-{number}" for number in itertools.count(1))
            kept = next(name for name in names if not name.exists())
            results = ["scores.npz", "curves.npz", "summary.csv", "config.json"]
            _link(path, [*saved.code, *_waves(path), *results], kept)
            say(f"the shorter run is kept in {kept}")
            for name in _waves(path):
                (path / name).unlink()
        for name in grown.code.keys() - saved.code.keys():
            files.make_room(path / name, grown.code[name])
            _link(source, [name], path)
        dataclasses.replace(grown, finished=False).write(path)
        for name in set(_waves(path)) - set(_waves(source)):
            (path / name).unlink()
        _link(source, _waves(source), path)
        shutil.rmtree(source)


def _waves(path: Path) -> list[str]:
    return [str(wave.path(Path())) for wave in Wave.saved_in(path)]


def _link(source: Path, names: Iterable[str], to: Path) -> None:
    """Our arrays are replaced and never edited, so they can be shared where links exist."""
    with files.writing(to):
        for name in (name for name in names if (source / name).exists()):
            (to / name).parent.mkdir(parents=True, exist_ok=True)
            partial = to / (name + files.PARTIAL)
            try:
                (os.link if name.endswith(".npz") else shutil.copy)(source / name, partial)
            except OSError:
                shutil.copy(source / name, partial)
            partial.replace(to / name)
            partial.unlink(missing_ok=True)  # a rename onto the same file does nothing
