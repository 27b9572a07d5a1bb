"""A sweep from start to end: check the request, open the folder, train, and write the results."""

import contextlib
import dataclasses
import inspect
import itertools
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

import envs
from sweep import search
from sweep.errors import UsageError
from sweep.report import overview
from sweep.store import files, results, tables
from sweep.store.checkpoint import Wave
from sweep.store.contract import PARTS, Algorithm, homes
from sweep.store.manifest import Manifest
from sweep.store.run import Run, Source, load
from sweep.store.snapshot import Snapshot
from sweep.text import label, say
from sweep.train import devices, loggers
from sweep.train.grid import Request, make_grid
from sweep.train.opening import Opening, name_of, places_among
from sweep.train.options import Options
from sweep.train.progress import announce
from sweep.train.runner import Job
from sweep.train.warm_start import Parent

EXPORTS = ("summary.csv", "search.csv", "curves.png")
ARRAYS = ("scores.npz", "curves.npz")


def run(
    algorithm: Any,
    /,
    *,
    env_params: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Any] | None = None,
    cells: Any = None,
    **settings: Any,
) -> Run:
    """Train an algorithm, and return its run folder as `sweep.load` does.

    `algorithm` is a module, or a dict or an object with the same names, or a rule. Each flag of the command
    line is a keyword, such as `seeds=3` or `total_steps=1e6`. `sweep` maps names to lists of values
    or to ranges, and `cells` is a list of dicts of settings. A mistake raises `UsageError`. Ctrl-C
    saves, and then raises `KeyboardInterrupt`.
    """
    if inspect.isfunction(algorithm):
        names, home = {"rule": algorithm}, {"__file__": algorithm.__name__}
    else:
        names = (
            algorithm
            if isinstance(algorithm, Mapping)
            else {x: getattr(algorithm, x) for x in PARTS if hasattr(algorithm, x)}
        )
        home = vars(algorithm) if inspect.ismodule(algorithm) else homes(names)[0]
    if home.get("__name__") == "__main__":  # running such a script again would start a sweep
        home = {"__file__": home.get("__file__")}
    jax.clear_caches()  # or JAX would keep what it traced before an edit
    path, finished = start(
        Algorithm.of(names), home, Request(settings, env_params or {}, sweep or {}, cells)
    )
    return finished or load(path)


def start(
    algorithm: Algorithm, home: Mapping[str, Any], request: Request
) -> tuple[Path, Run | None]:
    """The folder, and in the first process its results. A name of both is the algorithm's."""
    names = Options.kinds().keys() - algorithm.Config.field_types().keys()
    options = Options.read({name: x for name, x in request.settings.items() if name in names})
    request = request._replace(
        settings={name: x for name, x in request.settings.items() if name not in names}
    )
    loggers.chosen(options)
    devices.start(options)
    envs.registry.forget()
    grid, parent = make_grid(algorithm, request, options), None
    if options.init_from:
        parent = Parent(options.init_from, options.init_cell)
        if (taken := parent.acting_settings(grid.configs[0])).keys() - request.settings.keys():
            grid = make_grid(
                algorithm, request._replace(settings=taken | dict(request.settings)), options
            )
            say(
                f"taken from the parent: {label({k: x for k, x in taken.items() if k not in request.settings})}"
            )
        for config in {jax.tree.structure(x): x for x in grid.configs}.values():
            parent.require_spaces(algorithm.task(config))
        if differences := label(parent.differences(grid.configs[0])):
            say(f"unlike this run, its parent had {differences}")
    path = options.out or files.new_folder(name_of(home))
    opening = Opening(path, algorithm, home, grid, options, parent and parent.record)
    with contextlib.ExitStack() as held:
        growth = _claim(held, path, opening.open)
        manifest = Manifest.read(path, growth)
        return path, _train(Job(algorithm, opening.config, manifest, path, growth, options))


def finish(path: Path, options: Options) -> Run | None:
    """Finish a run, or its latest growth, with its own copies of the code."""
    devices.start(options)

    def latest_growth() -> int:
        for file in sorted(path.glob("growing-*/config.json"), key=os.path.getmtime, reverse=True):
            with contextlib.suppress(ValueError):  # the run may have grown past it since
                places_among(Manifest.read(path), Manifest.read(path, file.parent.name))
                say(f"finishing the growth in {file.parent}; to give it up, delete that folder")
                return int(file.parent.name.removeprefix("growing-"))
        return 0

    Manifest.read(path)  # before claiming could make a folder
    with contextlib.ExitStack() as held:
        growth = _claim(held, path, latest_growth)
        source = Source(path, manifest := Manifest.read(path, growth), growth)
        if manifest.x64 != jax.config.values["jax_enable_x64"]:
            raise UsageError(f"{path} ran with JAX_ENABLE_X64={int(manifest.x64)}; set that again")
        return _train(Job(source.algorithm, source.config_of, manifest, path, growth, options))


def _claim(held: contextlib.ExitStack, path: Path, open_run: Callable[[], int]) -> str:
    """Lock and open the folder in the first process. Returns the name of a growth's folder."""
    number = devices.on_first_process(
        lambda: held.enter_context(files.claim(path)) or open_run(), path
    )
    return f"growing-{number}" if number else ""


def _train(job: Job) -> Run | None:
    announce(
        job.algorithm,
        [job.config_of(job.manifest, x.cells[0]) for x in job.manifest.blocks],
        job.manifest,
        job.path,
    )
    search.halve(job)
    job.train()
    devices.from_first_process([0])  # the others must have stopped reading what may now be moved
    if jax.process_index():
        return None
    path, manifest = job.path, job.manifest
    # Exports go before the manifest changes and come after it, so a stop leaves none stale.
    if not manifest.finished:
        before = Manifest.read(path)
        replaced = [
            x for x in before.blocks if x.waves not in {own.waves for own in manifest.blocks}
        ]
        if {x["updates"] for x in before.cells} - {x["updates"] for x in manifest.cells}:
            _keep_shorter(path, before)
        files.export(path, dict.fromkeys(EXPORTS))
        for name in ARRAYS:
            (path / name).unlink(missing_ok=True)
        if job.within:
            Snapshot.read(path, manifest, job.within).write(path, before.code)
        manifest.finished, manifest.run_seconds = (
            True,
            results.gather(path, manifest)[0]["seconds"].sum(),
        )
        manifest.write(path)
        for file in [
            *(x.path for x in Wave.saved(path, *replaced)),
            *(path / x.results for x in replaced),
        ]:
            file.unlink(missing_ok=True)
        if job.within:
            (path / job.within / "config.json").unlink()
            Snapshot().write(path / job.within, manifest.code)
            for folder, _, _ in os.walk(path / job.within, topdown=False):
                with contextlib.suppress(OSError):  # it holds a file of the user's
                    os.rmdir(folder)
    return _export(load(path))


def _keep_shorter(path: Path, manifest: Manifest) -> None:
    """Our arrays are replaced and never edited, so they can be shared where links exist."""
    kept = next(
        x
        for x in (path / f"shorter-{n}" for n in itertools.count(1))
        if not (x / "config.json").exists()
    )
    waves = [str(x.path.relative_to(path)) for x in Wave.saved(path, *manifest.blocks)]
    with files.writing(kept):
        for name in [
            *manifest.code,
            *waves,
            *(x.results for x in manifest.blocks),
            *ARRAYS,
            *EXPORTS,
        ]:
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                (kept / name).unlink(missing_ok=True)
                try:
                    (os.link if name.endswith(".npz") else shutil.copy)(path / name, kept / name)
                except OSError:
                    shutil.copy(path / name, kept / name)
    dataclasses.replace(
        manifest, origins={name: os.path.join("..", x) for name, x in manifest.origins.items()}
    ).write(kept)
    say(f"the shorter run is kept in {kept}")


def _export(run: Run) -> Run:
    """Write those that are missing. Any that is there is of this result, or is the user's."""
    scores = {name: run.summary[name].to_numpy(float) for name in results.columns(run.manifest)}
    for name, arrays in zip(ARRAYS, (scores, run.curves), strict=True):
        if not (run.path / name).exists():
            files.write_arrays(run.path / name, arrays)
    for name, table in zip(EXPORTS, (run.summary, run.search, run), strict=True):
        if table is not None and not (run.path / name).exists():
            files.export(
                run.path,
                {
                    name: overview.picture(run)
                    if table is run
                    else tables.as_csv(table, na_rep="nan")
                },
            )
    return run
