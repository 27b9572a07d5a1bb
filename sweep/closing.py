"""Making a trained run, or its growth, the folder's result.

Exports are removed before the manifest changes, and written after it. So a stop leaves none stale.
"""

import contextlib
import dataclasses
import os
import shutil

from sweep.messages import say
from sweep.report import overview
from sweep.store import checkpoint, files, tables
from sweep.store.manifest import Manifest
from sweep.store.run import Run
from sweep.store.snapshot import Snapshot

EXPORTS, ARRAYS = ("summary.csv", "search.csv", "curves.png"), ("scores.npz", "curves.npz")


def close(trained: Manifest) -> Run:
    path, manifest = trained.path, dataclasses.replace(trained, within="", finished=True)
    run = Run(manifest)
    if not trained.finished:
        before = Manifest.read(path)
        if _is_longer(manifest, before):
            _keep_shorter(before)
        files.export(path, dict.fromkeys(EXPORTS))
        for name in ARRAYS:
            (path / name).unlink(missing_ok=True)
        if trained.within:
            Snapshot.read(trained).write(path, before.code)
        manifest.run_seconds = run.scores["seconds"].sum()
        manifest.write()
        kept = {wave.path for wave in checkpoint.saved(manifest)}
        for file in {wave.path for wave in checkpoint.saved(before)} - kept:
            file.unlink()
    if trained.within:
        (path / trained.within / "config.json").unlink()
        Snapshot(manifest).write(path / trained.within, manifest.code)
        for folder, _, _ in os.walk(path / trained.within, topdown=False):
            with contextlib.suppress(OSError):  # it still holds a file
                os.rmdir(folder)

    # Any export that is there is of this result, or is the user's.
    scores = {name: run.scores[name] for name in run.columns}
    for name, arrays in zip(ARRAYS, (scores, run.curves), strict=True):
        if not (path / name).exists():
            files.write_arrays(path / name, arrays)
    for name, table in zip(EXPORTS, (run.summary, run.search, run), strict=True):
        if table is not None and not (path / name).exists():
            content = overview.picture(run) if table is run else tables.as_csv(table, na_rep="nan")
            files.export(path, {name: content})
    return run


def _is_longer(manifest: Manifest, before: Manifest) -> bool:
    """Whether a cell of the run before has no cell of its own length now."""
    now, then = ({(x["updates"], x["steps_run"]) for x in run.cells} for run in (manifest, before))
    return bool(then - now)


def _keep_shorter(manifest: Manifest) -> None:
    """Our arrays are replaced and never edited, so they can be shared where links exist."""
    path = manifest.path
    waves = [str(wave.path.relative_to(path)) for wave in checkpoint.saved(manifest)]
    tested = (file for test in Run(manifest).tests for file in test.path.iterdir())
    tests = [str(file.relative_to(path)) for file in tested if file.is_file()]
    names = *manifest.code, *waves, *tests, *ARRAYS, *EXPORTS
    shutil.rmtree(copy := path / f"shorter{files.PARTIAL}", ignore_errors=True)
    with files.writing(copy):
        for name in (x for x in names if (path / x).exists()):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                (os.link if name.endswith(".npz") else shutil.copy)(path / name, copy / name)
            except OSError:
                shutil.copy(path / name, copy / name)
        origins = {name: os.path.join("..", x) for name, x in manifest.origins.items()}
        first_path = manifest.first_path and os.path.join(manifest.first_path, "shorter")
        dataclasses.replace(manifest, path=copy, origins=origins, first_path=first_path).write()
        say(f"the shorter run is kept in {copy.rename(files.unused(path / 'shorter'))}")
