"""A sweep from start to end: check the request, open the folder, train, and write the results."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from common import BaseConfig
from sweep import search
from sweep.errors import UsageError
from sweep.report import overview
from sweep.store import files, results, tables
from sweep.store.contract import Algorithm
from sweep.store.copies import saved_algorithm, saved_config
from sweep.store.manifest import Manifest
from sweep.store.results import Run
from sweep.train import devices, growth, loggers, opening, warm_start
from sweep.train.grid import Request, make_grid
from sweep.train.options import Options
from sweep.train.runner import Job


def run(
    algorithm: Any,
    /,
    *,
    env_params: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Any] | None = None,
    cells: Any = None,
    **settings: Any,
) -> Run:
    """Train an algorithm's module, and return its run folder as `sweep.load` does.

    Each flag of the command line is a keyword, such as `seeds=3` or `total_steps=1e6`. `sweep`
    maps names to lists of values or to ranges, and `cells` is a list of dicts of settings. A
    mistake raises `UsageError`. Ctrl-C saves, and then raises `KeyboardInterrupt`.
    """
    parts = Algorithm.of(*(getattr(algorithm, name, None) for name in Algorithm._fields[:4]))
    own, options = split(parts, settings)
    request = Request(own, env_params or {}, sweep or {}, cells)
    path, finished = start(parts, request, options)
    return finished or results.load(path)


def split(algorithm: Algorithm, given: Mapping[str, Any]) -> tuple[dict[str, Any], Options]:
    """The algorithm's settings, and the sweep's options. A name of both is the algorithm's."""
    names = Options.kinds().keys() - algorithm.Config.field_types().keys()
    options = Options.read({name: value for name, value in given.items() if name in names})
    return {name: value for name, value in given.items() if name not in names}, options


def start(algorithm: Algorithm, request: Request, options: Options) -> tuple[Path, Run | None]:
    """The folder, and in the first process its results."""
    if not algorithm.path.is_file():
        raise UsageError("an algorithm must be in a file, so that its run folder can keep a copy")
    loggers.chosen(options)
    devices.start()
    devices.join(options)
    saved = opening.earlier_run(options.out) if options.out and options.resume else None
    grid = make_grid(algorithm, request, options)
    if options.init_from and not (saved and saved.finished):
        parent = warm_start.parent_of(options.init_from, options.init_cell)
        for group in grid.groups:
            warm_start.inherited(parent, algorithm, grid.cells[group.cells[0]].config, [0])
    path = options.out or files.new_folder(algorithm.path.stem)
    configs = [cell.config for cell in grid.cells]
    open_run = lambda: opening.open_run(path, algorithm, grid, options)  # noqa: E731
    return path, _train(path, algorithm, configs, options, open_run)


def finish(path: Path, options: Options) -> Run | None:
    """Finish a run with its own copies of the code, whatever has changed since it began."""
    devices.start()
    devices.join(options)
    manifest = Manifest.read(path)
    if manifest.x64 != jax.config.values["jax_enable_x64"]:
        raise UsageError(f"{path} ran with JAX_ENABLE_X64={int(manifest.x64)}; set that again")
    algorithm = saved_algorithm(path, manifest)
    configs = [saved_config(path, manifest, algorithm, cell) for cell in manifest.cells]

    def reopen() -> int:
        if Manifest.read(path).runs != manifest.runs:
            raise UsageError(f"another process is writing {path}")
        return 0

    return _train(path, algorithm, configs, options, reopen)


def _train(
    path: Path,
    algorithm: Algorithm,
    configs: list[BaseConfig],
    options: Options,
    open_run: Callable[[], int],
) -> Run | None:
    with contextlib.ExitStack() as held:

        def claim_and_open() -> int:
            held.enter_context(files.claim(path))
            return open_run()

        folder = growth.folder(path, devices.on_first_process(claim_and_open, path))
        job = Job(algorithm, configs, Manifest.read(folder), folder, options)
        search.halve(job)
        job.train()
        if folder != path:
            devices.from_first_process([0])  # the others must have stopped reading it
        if jax.process_index():
            return None
        if folder != path:
            job.manifest.finished = False
            growth.adopt(path, folder, job.manifest)
        is_new = not job.manifest.finished
        finished = results.finish(path, job.manifest)
        _export(finished, is_new)
        return finished


def _export(run: Run, is_new: bool) -> None:
    """The files for people. Those of an old result are left as the user has them."""
    makers = {
        "summary.csv": lambda: tables.as_csv(run.summary, na_rep="nan"),
        "curves.png": lambda: overview.picture(run),
    }
    if (trials := run.search) is not None:
        makers["search.csv"] = lambda: tables.as_csv(trials, na_rep="nan")
    due = [name for name in makers if is_new or not (run.path / name).exists()]
    files.export(run.path, {name: makers[name]() for name in due})
