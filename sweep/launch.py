"""A sweep from start to end: check the request, open the folder, train, and write the results."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from common import BaseConfig
from sweep.errors import UsageError
from sweep.report import overview
from sweep.store import files, results
from sweep.store.contract import Algorithm
from sweep.store.copies import saved_algorithm, saved_config
from sweep.store.manifest import Manifest
from sweep.store.results import Run
from sweep.train import devices, loggers, opening, warm_start
from sweep.train.grid import Request, make_grid
from sweep.train.options import Options
from sweep.train.runner import Job


def run(
    algorithm: Any,
    /,
    *,
    env_params: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Run:
    """Train an algorithm's module, and return its run folder as `sweep.load` does.

    Each flag of the command line is a keyword, such as `seeds=3` or `total_steps=1e6`. `sweep`
    maps names to lists of values. A mistake raises `UsageError`. Ctrl-C saves, and then raises
    `KeyboardInterrupt`.
    """
    parts = Algorithm.of(*(getattr(algorithm, name, None) for name in Algorithm._fields[:4]))
    own, options = split(parts, settings)
    request = Request(own, env_params or {}, sweep or {})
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
        parent = {"run": options.init_from, "cell": options.init_cell}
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

    def reopen() -> Manifest:
        if Manifest.read(path).runs != manifest.runs:
            raise UsageError(f"another process is writing {path}")
        return manifest

    return _train(path, algorithm, configs, options, reopen)


def _train(
    path: Path,
    algorithm: Algorithm,
    configs: list[BaseConfig],
    options: Options,
    open_run: Callable[[], Manifest],
) -> Run | None:
    leads = jax.process_index() == 0
    with contextlib.ExitStack() as held:
        opened = 0
        try:
            if leads:
                held.enter_context(files.claim(path))
                manifest = open_run()
                opened = 1
        finally:
            (opened,) = devices.from_first_process([opened])
        if not opened:
            raise UsageError(f"--out: process 0 could not open {path}; its log says why")
        if not leads:
            manifest = Manifest.read(path)
        Job(algorithm, configs, manifest, path, options).train()
        if not leads:
            return None
        finished = results.finish(path, manifest)
        overview.draw(finished)
        return finished
