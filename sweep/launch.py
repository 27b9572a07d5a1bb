"""A sweep from start to end: check the request, open the folder, train, and close it."""

import contextlib
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

import envs
from sweep import closing, search
from sweep.errors import UsageError
from sweep.store import files
from sweep.store.contract import PARTS, Algorithm, homes
from sweep.store.manifest import Manifest
from sweep.store.run import Run, Source, load
from sweep.text import label, say
from sweep.train import devices, loggers, matching
from sweep.train.grid import Grid, Request, make_grid
from sweep.train.opening import Opening, name_of
from sweep.train.options import Options
from sweep.train.progress import announce, announce_choices
from sweep.train.runner import Job
from sweep.train.warm_start import Parent

Names = Mapping[str, Any]


def run(
    algorithm: Any,
    /,
    *,
    env_params: Names | None = None,
    sweep: Names | None = None,
    cells: Any = None,
    **settings: Any,
) -> Run:
    """Train an algorithm, and return its run folder as `sweep.load` does.

    `algorithm` is a module, a dict or an object with a module's names, or a rule. Each flag of the
    command line is a keyword, such as `seeds=3` or `total_steps=1e6`. `sweep` maps names to lists
    of values or to ranges, and `cells` is a list of dicts of settings. A mistake raises
    `UsageError`. Ctrl-C saves, and then raises `KeyboardInterrupt`.
    """
    names: Names = {name: getattr(algorithm, name) for name in PARTS if hasattr(algorithm, name)}
    names = algorithm if isinstance(algorithm, Mapping) else names
    home: Names = vars(algorithm) if inspect.ismodule(algorithm) else homes(names)[0]
    if inspect.isfunction(algorithm):
        names, home = {"rule": algorithm}, {"__file__": algorithm.__name__}
    elif home.get("__name__") == "__main__":  # running such a script again would start a sweep
        home = {"__file__": home.get("__file__")}
    jax.clear_caches()  # or JAX would keep what it traced before an edit
    request = Request(settings, env_params or {}, sweep or {}, cells)
    path, finished = start(Algorithm.of(names), home, request)
    return finished or load(path)


def start(algorithm: Algorithm, home: Names, request: Request) -> tuple[Path, Run | None]:
    """The folder, and in the first process its results."""
    settings, names = (
        dict(request.settings),
        Options.kinds().keys() - algorithm.Config.field_types(),
    )
    options = Options.read({name: settings.pop(name) for name in [*settings] if name in names})
    loggers.chosen(options)
    devices.start(options)
    envs.registry.forget()

    def grid_with(taken: dict[str, Any]) -> Grid:
        return make_grid(algorithm, request._replace(settings=taken | settings), options)

    grid, record = grid_with({}), None
    if options.init_from:
        parent = Parent(options.init_from, options.init_cell)
        record, needed = parent.record, parent.acting_settings(grid.configs[0])
        if taken := {name: x for name, x in needed.items() if name not in settings}:
            grid = grid_with(taken)
            say(f"taken from the parent: {label(taken)}")
        for config in {jax.tree.structure(x): x for x in grid.configs}.values():
            parent.require_spaces(algorithm.task(config))
        if differences := label(parent.differences(grid.configs[0])):
            say(f"unlike this run, its parent had {differences}")
    path = options.out or files.new_folder(name_of(home))
    opening = Opening(path, algorithm, home, grid, options, record)
    with contextlib.ExitStack() as held:
        manifest = Manifest.read(path, growth := _claim(held, path, opening.open))
        announce_choices(algorithm, grid.configs)
        return path, _train(Job(algorithm, opening.config, manifest, path, growth, options))


def finish(path: Path, options: Options) -> Run | None:
    """Finish a run, or its latest growth, with its own copies of the code."""
    devices.start(options)
    Manifest.read(path)  # before claiming could make a folder

    def latest_growth() -> int:
        for file in sorted(path.glob("growing-*/config.json"), key=os.path.getmtime, reverse=True):
            with contextlib.suppress(ValueError):  # the run may have grown past it since
                matching.places(Manifest.read(path), Manifest.read(path, file.parent.name))
                say(f"finishing the growth in {file.parent}; to give it up, delete that folder")
                return int(file.parent.name.removeprefix("growing-"))
        return 0

    with contextlib.ExitStack() as held:
        manifest = Manifest.read(path, growth := _claim(held, path, latest_growth))
        if manifest.x64 != jax.config.values["jax_enable_x64"]:
            raise UsageError(f"{path} ran with JAX_ENABLE_X64={int(manifest.x64)}; set that again")
        source = Source(path, manifest, growth)
        return _train(Job(source.algorithm, source.config_of, manifest, path, growth, options))


def _claim(held: contextlib.ExitStack, path: Path, open_run: Callable[[], int]) -> str:
    """Lock and open the folder in the first process. Returns the name of a growth's folder."""

    def claim_and_open() -> int:
        held.enter_context(files.claim(path))
        return open_run()

    return f"growing-{n}" if (n := devices.on_first_process(claim_and_open, path)) else ""


def _train(job: Job) -> Run | None:
    announce(job.manifest, job.path)
    search.halve(job)
    job.train()
    devices.from_first_process([0])  # the others must have stopped reading what may now be moved
    return None if jax.process_index() else closing.close(job.path, job.manifest, job.within)
