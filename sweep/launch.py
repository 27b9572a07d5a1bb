"""A sweep from start to end: check the request, open the folder, train, and close it."""

import contextlib
import inspect
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

import envs
from common import LONG_RUN
from envs.reading import fields, older
from envs.reading.draws import draws_of
from envs.reading.fields import LIMIT, NO_TIME_LIMIT
from envs.reading.privileged import has_privileged
from envs.reading.spaces import PRIVILEGED
from envs.reading.statements import STATEMENT
from sweep import closing, search
from sweep.messages import label, say
from sweep.store import files
from sweep.store.contract import PARTS, Algorithm, homes
from sweep.store.manifest import Manifest
from sweep.store.run import Run
from sweep.train import devices, opening
from sweep.train.grid import Grid
from sweep.train.options import Options
from sweep.train.runner import Job
from sweep.train.warm_start import Parent

Names = Mapping[str, Any]


def run(algorithm: Any, /, **settings: Any) -> Run:
    """Train an algorithm, and return its run folder as `sweep.load` does.

    `algorithm` is a module, a dict or an object with a module's names, or a rule. Each flag of the
    command line is a keyword, such as `seeds=3` or `total_steps=1e6`. `env_params` is a dict,
    `sweep` and `randomise` map names to lists of values or to ranges, and `cells` is a list of
    dicts of settings. A mistake raises `UsageError`. Ctrl-C saves, and raises `KeyboardInterrupt`.
    """
    names: Names = {name: getattr(algorithm, name) for name in PARTS if hasattr(algorithm, name)}
    names = algorithm if isinstance(algorithm, Mapping) else names
    home: Names = vars(algorithm) if inspect.ismodule(algorithm) else homes(names)[0]
    if inspect.isfunction(algorithm):
        names, home = {"rule": algorithm}, {"__file__": algorithm.__name__}
    elif home.get("__name__") == "__main__":  # running such a script again would start a sweep
        home = {"__file__": home.get("__file__")}
    jax.clear_caches()  # or JAX would keep what it traced before an edit
    return start(Algorithm.of(names), home, settings)


def start(algorithm: Algorithm, home: Names, request: dict[str, Any]) -> Run:
    names = (request.keys() & Options.kinds()) - algorithm.Config.field_types().keys()
    options = Options.read({name: request.pop(name) for name in sorted(names)})
    devices.start()
    devices.join(options)
    envs.registry.forget()
    grid = Grid(algorithm, request, options)
    if options.init_from:
        parent = Parent(options.init_from, options.init_cell)
        needed = parent.acting_settings(grid.configs[0])
        if taken := {name: x for name, x in needed.items() if name not in request}:
            grid = Grid(algorithm, taken | request, options)
            say(f"taken from the parent: {label(taken)}")
        for config in {jax.tree.structure(x): x for x in grid.configs}.values():
            parent.require_spaces(algorithm.task(config))
        if differences := label(parent.differences(grid.configs[0])):
            say(f"unlike this run, its parent had {differences}")
        grid.manifest.init_from = parent.record
    asked = grid.manifest
    asked.algorithm = Path(home.get("__file__") or "notebook").stem
    path = asked.path = options.out or _new_folder(asked.algorithm)
    with contextlib.ExitStack() as held:
        devices.on_first_process(lambda: held.enter_context(files.claim(path)))
        grows = devices.on_first_process(lambda: opening.open_run(asked, algorithm, home, options))
        _announce_choices(algorithm, grid.configs)
        return train(Job(algorithm, Manifest.read(path, opening.GROWTH * grows), options))


def train(job: Job) -> Run:
    """With the folder claimed and opened."""
    manifest, own = job.manifest, jax.devices()
    size = f"{len(manifest.cells):,} cell(s) × {manifest.seeds:,} seed(s)"
    say(f"{manifest.algorithm}: {size} on {len(own)} × {own[0].device_kind}, in {manifest.path}")
    for asked, steps in sorted({(c["total_steps"], c["steps_run"]) for c in manifest.cells}):
        if asked != steps:
            say(f"--total-steps {asked:,} is rounded down to {steps:,}, whole updates")
    search.halve(job)
    job.train()
    closed: list[Run] = []
    devices.on_first_process(lambda: closed.append(closing.close(job.manifest)))
    return closed[0] if closed else Run(Manifest.read(manifest.path))


def _announce_choices(algorithm: Algorithm, configs: list[Any]) -> None:
    """What was chosen for the user, on each environment."""
    for config in {(x.env, x.total_steps): x for x in configs}.values():
        own = {name: getattr(config, name) for name in config.following_length}
        if own and config.total_steps > LONG_RUN:
            say(f"a run of {config.total_steps:,} steps on {config.env} has {label(own)}")
    for env, config in {config.env: config for config in configs}.items():
        row = config.row_for(vars(config))
        if row := {name: value for name, value in row.items() if getattr(config, name) == value}:
            say(f"the tuned row for {env} sets {label(row)}")
        if ":" in env:
            _announce_ends(algorithm.task(config), env, config.env_params)
        _announce_draws(algorithm.task(config), config)
        if hasattr(config, "see_reward"):
            _announce_feedback(config)
        _announce_reading(algorithm.task(config), env, getattr(config, "network", None) == "auto")


def _announce_draws(task: Any, config: Any) -> None:
    """How often parameters are drawn, and who sees what is hidden from the actor."""
    for name, draw in draws_of(envs.make(config.env, **config.env_params)[0]).items():
        when = ["for each episode"] * (not task.continuing)
        when += [f"every {draw.every:,} steps"] if draw.every else []
        say(f"{name} is drawn from {draw._replace(every=None)} {' and '.join(when)}")
    obs = jax.eval_shape(lambda: task.env.reset(jax.random.key(0), task.params)[0])
    if has_privileged(obs) and not task.privileged:
        say(f"note: no network of this run reads the {PRIVILEGED} of {config.env}")


def _announce_feedback(config: Any) -> None:
    """What a policy with memory is shown of its last step."""
    action = "its last action" if getattr(config, "see_action", False) else "no last action"
    if config.see_reward:
        say(f"the policy sees {action}, and its last reward, which it will need in play too")
    else:
        say(f"the policy sees {action}, and no reward; --see-reward shows it the last one")


def _announce_ends(task: Any, env: str, given: Names) -> None:
    """How a user's environment was read, where it could mean two things."""
    if older.has_default_limit(task.params) and LIMIT not in given:
        say(f"note: an episode of {env} is one step long, which is gymnax's default {LIMIT}")
        say("      if it should go on, set that, or give its class continuing = True")
    is_lifted = task.time_limit == NO_TIME_LIMIT and LIMIT not in given
    if is_lifted and older.has_default_limit(fields.defaults_of(task.env)):
        say(f"note: {env} goes on past gymnax's default {LIMIT} of 1, so it has no limit")
    if task.continuing and getattr(task.env, "continuing", None) is None:
        say(f"note: {env} counts as continuing, since random play ended no episode")


def _announce_reading(task: Any, env: str, is_auto: bool) -> None:
    """Which network was chosen, and how each entry is read where there is a choice in that."""
    if is_auto:
        say(f"--network is {task.network} for {env}; --help lists the others")
    entries, readings = task.observations.entries, task.readings()
    is_plain = len(entries) == 1 and len(entries[0].shape) < 2
    if is_plain or (task.network in ("mlp", "named") and not is_auto):
        return
    for reading in dict.fromkeys(readings.values()):
        say(f"  {', '.join(name for name in readings if readings[name] == reading)}: {reading}")
    if ":" in env and not all(entry.kind for entry in entries):
        say(f"  if that is wrong, give its class {STATEMENT}, as docs/networks.md shows")


def _new_folder(name: str) -> Path:
    folder = first = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    with files.writing(first.parent):
        first.parent.mkdir(exist_ok=True)
        while True:
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                return folder
            folder = files.unused(first)
