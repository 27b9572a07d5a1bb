"""Making a trained run, or its growth, the folder's result.

Exports are removed before the manifest changes, and written after it. So a stop leaves none stale.
"""

import contextlib
import dataclasses
import itertools
import os
import shutil
from pathlib import Path

from sweep.report import overview
from sweep.store import files, results, tables
from sweep.store.checkpoint import Wave
from sweep.store.manifest import Block, Manifest
from sweep.store.run import Run, load
from sweep.store.snapshot import Snapshot
from sweep.text import say

EXPORTS = ("summary.csv", "search.csv", "curves.png")
ARRAYS = ("scores.npz", "curves.npz")


def close(path: Path, manifest: Manifest, growth: str) -> Run:
    if not manifest.finished:
        before = Manifest.read(path)
        if {x["updates"] for x in before.cells} - {x["updates"] for x in manifest.cells}:
            _keep_shorter(path, before)
        files.export(path, dict.fromkeys(EXPORTS))
        _delete(path, *ARRAYS)
        if growth:
            Snapshot.read(path, manifest, growth).write(path, before.code)
        manifest.run_seconds = results.gather(path, manifest)[0]["seconds"].sum()
        manifest.finished = True
        manifest.write(path)
        kept = {block.waves for block in manifest.blocks}
        _delete(path, *_files_of(path, [x for x in before.blocks if x.waves not in kept]))
    if growth:
        _delete(path / growth, "config.json")
        Snapshot().write(path / growth, manifest.code)
        for folder, _, _ in os.walk(path / growth, topdown=False):
            with contextlib.suppress(OSError):  # it still holds a file
                os.rmdir(folder)
    return _export(load(path))


def _files_of(path: Path, blocks: list[Block]) -> list[str]:
    waves = [str(wave.path.relative_to(path)) for wave in Wave.saved(path, *blocks)]
    return waves + [block.results for block in blocks]


def _delete(path: Path, *names: str) -> None:
    for name in names:
        (path / name).unlink(missing_ok=True)


def _keep_shorter(path: Path, manifest: Manifest) -> None:
    """Our arrays are replaced and never edited, so they can be shared where links exist."""
    names = [*manifest.code, *_files_of(path, manifest.blocks), *ARRAYS, *EXPORTS]
    shutil.rmtree(copy := path / f"shorter{files.PARTIAL}", ignore_errors=True)
    with files.writing(copy):
        for name in (name for name in names if (path / name).exists()):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                (os.link if name.endswith(".npz") else shutil.copy)(path / name, copy / name)
            except OSError:
                shutil.copy(path / name, copy / name)
        origins = {name: os.path.join("..", x) for name, x in manifest.origins.items()}
        dataclasses.replace(manifest, origins=origins).write(copy)
        free = (x for n in itertools.count(1) if not (x := path / f"shorter-{n}").exists())
        say(f"the shorter run is kept in {copy.rename(next(free))}")


def _export(run: Run) -> Run:
    """Write those that are missing. Any that is there is of this result, or is the user's."""
    scores = {name: run.summary[name].to_numpy(float) for name in results.columns(run.manifest)}
    for name, arrays in zip(ARRAYS, (scores, run.curves), strict=True):
        if not (run.path / name).exists():
            files.write_arrays(run.path / name, arrays)
    for name, table in zip(EXPORTS, (run.summary, run.search, run), strict=True):
        if table is not None and not (run.path / name).exists():
            content = overview.picture(run) if table is run else tables.as_csv(table, na_rep="nan")
            files.export(run.path, {name: content})
    return run
