"""Settings, given as values or as text, made into a checked grid before anything is compiled."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import envs
from common import BaseConfig, SettingError, Task, check_bounds
from sweep import values
from sweep.errors import UsageError, flag, suggest
from sweep.store.contract import Algorithm
from sweep.store.manifest import ENV_PREFIX
from sweep.store.summary import score_columns
from sweep.text import say
from sweep.train import cells as points
from sweep.train import devices
from sweep.train.options import Options

MAX_RUNS = 10_000_000
MAX_CELLS = 1_000_000  # each takes about 3 kB, in memory and in config.json
MAX_POINTS = 1_000_000
FIRST_SEARCH_SEED = 2**30
BYTES_A_POINT = 16  # steps, two curves, and room to summarise them
TRIAL_STEPS = 256


@dataclasses.dataclass(frozen=True)
class Request:
    """Each value is of its setting's type, or is text as on the command line."""

    settings: Mapping[str, Any]
    env_params: Mapping[str, Any]
    sweep: Mapping[str, Any]
    cells: Any = None


@dataclasses.dataclass(frozen=True)
class Cell:
    config: BaseConfig
    swept: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Group:
    """Cells that differ only in floats, and so share a compilation."""

    cells: list[int]
    continuing: bool
    env_scores: list[str]
    geometric_means: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Grid:
    cells: list[Cell]
    groups: list[Group]
    seeds: range  # of the trials, in a search


def make_grid(algorithm: Algorithm, request: Request, options: Options) -> Grid:
    config_type, types = algorithm.Config, algorithm.Config.field_types()
    settings = {}
    for name, value in request.settings.items():
        with _blaming(flag(name)):
            if name not in types:
                raise ValueError(f"no such setting{suggest(name, [*types, *Options.kinds()])}")
            settings[name] = values.read(value, types[name])
    default_env = settings.pop("env", algorithm.default_env)
    varied = _points(request, options, types, default_env)
    env_params = {
        env: _env_params(env, request.env_params)
        for env in dict.fromkeys(point.get("env", default_env) for point in varied)
    }
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    if seeds.stop > (limit := FIRST_SEARCH_SEED if options.search else 2**31):
        raise UsageError(f"--first-seed: seeds must stay below {limit}")
    if options.search:
        seeds = range(FIRST_SEARCH_SEED, FIRST_SEARCH_SEED + options.search_seeds)

    cells: list[Cell] = []
    by_structure: dict[Any, list[int]] = {}
    fields = {env: _parameter_fields(env) for env in env_params}
    sources = {name: "--cells" for point in varied for name in point if request.cells is not None}
    with _naming_the_setting(sources | dict.fromkeys(request.sweep, "--sweep")):
        for point in varied:
            overrides = settings | {name: point[name] for name in point if name in types}
            env = overrides.pop("env", default_env)
            parameters = {n.removeprefix(ENV_PREFIX): point[n] for n in point if n not in types}
            config = config_type.for_env(env, env_params=env_params[env] | parameters, **overrides)
            _check(config, fields[env])
            by_structure.setdefault(jax.tree.structure(config), []).append(len(cells))
            cells.append(Cell(config, point))
        most = min(options.log_points, max(cell.config.num_updates for cell in cells))
        _check_room(len(cells) * len(seeds), most)
        groups = [_group(algorithm, cells, own, options) for own in by_structure.values()]
        for config in {cell.config.env: cell.config for cell in cells}.values():
            _try_out(algorithm.task(config), config.env)
    return Grid(cells, groups, seeds)


def _points(request: Request, options: Options, types: dict, env: str) -> list[points.Point]:
    """What varies in each cell, as values of the right types."""
    with _blaming("--cells"):
        listed = [{}] if request.cells is None else points.listed(request.cells, types)
        if both := {name for cell in listed for name in cell} & request.sweep.keys():
            raise ValueError(f"{both.pop()} is in --sweep too")
    with _blaming("--sweep env"):
        names = values.read_list(request.sweep.get("env", [env]), str)
    for name in dict.fromkeys(cell.get("env", own) for cell in listed for own in names):
        source = "--sweep env" if "env" in request.sweep else "--env" if name == env else "--cells"
        with _blaming(source):
            envs.make(str(name).strip())

    axes: dict[str, Any] = {}
    for cell in listed:
        for own in [str(cell["env"]).strip()] if "env" in cell else names:
            for name, value in cell.items():
                with _blaming(f"--cells {name}"):
                    cell[name] = values.read(value, _swept_type(name, types, own))
            for name, given in request.sweep.items():
                with _blaming(f"--sweep {name}"):
                    axes[name] = values.read_list(given, _swept_type(name, types, own))
                    if isinstance(axes[name], values.Range) and not options.search:
                        raise ValueError("a range needs a count, FIRST:LAST:COUNT, or --search N")

    if not options.search:
        _check_size(len(listed) * int(points.count(axes)), options.seeds)
        return [cell | point for cell in listed for point in points.combinations(axes)]
    tasks = points.combinations({"env": axes.pop("env")} if "env" in axes else {})
    if request.cells is not None or not axes:
        raise UsageError("--search: draws from --sweep alone, as in --sweep lr=log:1e-5:1e-1")
    _check_size(options.search * len(tasks), options.search_seeds)
    _check_size(len(tasks), options.seeds)
    return [task | point for point in points.draws(axes, options.search) for task in tasks]


def _check_size(cells: int, seeds: int) -> None:
    if (runs := cells * seeds) > MAX_RUNS:
        culprit = "--seeds times --sweep" if cells > 1 else "--seeds"
        raise UsageError(f"{culprit}: {runs:,} runs is past the limit of {MAX_RUNS:,}")
    if cells > MAX_CELLS:
        raise UsageError(
            f"--sweep: {cells:,} cells is past the limit of {MAX_CELLS:,}; use --search"
        )
    if cells > MAX_CELLS // 50:
        say(f"checking {cells:,} cells")


def _env_params(env: str, given: Mapping[str, Any]) -> dict[str, Any]:
    with _blaming("--env-params"):
        envs.make(env, **dict.fromkeys(given))
    read = {}
    for name, value in given.items():
        with _blaming(f"--env-params {name}"):
            read[name] = values.read(value, _parameter_type(env, name))
    return read


def _swept_type(name: str, config_types: dict[str, Any], env: str) -> Any:
    if name in config_types:
        return config_types[name]
    if name in ("seed", "seeds"):
        raise ValueError("seeds are set by --seeds and --first-seed")
    if name.removeprefix(ENV_PREFIX) not in _parameter_fields(env):
        hint = suggest(name, [*config_types, *_parameter_fields(env)])
        raise ValueError(f"no such setting, nor a parameter of {env}{hint}")
    return _parameter_type(env, name.removeprefix(ENV_PREFIX))


def _parameter_fields(env: str) -> dict[str, dataclasses.Field]:
    return getattr(envs.make(env)[1], "__dataclass_fields__", {})


def _parameter_type(env: str, name: str) -> type:
    if name == "max_steps_in_episode":  # one gymnax environment declares it a float
        return int
    default = getattr(envs.make(env)[1], name)
    if not isinstance(default, int | float | str | tuple):
        raise ValueError("only numbers, text and tuples can be set here; subclass the environment")
    return float if _parameter_fields(env)[name].type in (float, "float") else type(default)


def _check(config: BaseConfig, fields: dict[str, dataclasses.Field]) -> None:
    config.check()
    for name, value in config.env_params.items():
        bounds: Any = fields[name].metadata
        if name == "max_steps_in_episode":
            bounds = {"at_least": 1, "below": 2**31}
        check_bounds(ENV_PREFIX + name, value, bounds)


def _check_room(runs: int, points: int) -> None:
    """The curves are gathered in memory when training ends, which is too late to find out."""
    if points > MAX_POINTS:
        raise UsageError(f"--log-points: {points:,} is past the limit of {MAX_POINTS:,}")
    if (need := runs * points * BYTES_A_POINT) > devices.host_memory():
        size = f"{runs:,} curves of {points:,} points need {need / 1e9:,.0f} GB"
        raise UsageError(f"--log-points: {size}, more than this machine has; ask for fewer")


def _group(algorithm: Algorithm, cells: list[Cell], indices: list[int], options: Options) -> Group:
    config = cells[indices[0]].config

    def one_step(config: BaseConfig, key: jax.Array) -> Any:
        task = algorithm.task(config)
        try:
            episode = task.reset(key)
            task.mask(episode.obs)
            return task.step(key, episode, task.any_action)[1].scores
        except SettingError:
            raise
        except Exception as error:
            raise SettingError("env", f"it cannot step: {envs.errors.located(error)}") from error

    scores = jax.eval_shape(one_step, config, jax.random.key(0))
    # Tracing `init` raises what only the algorithm knows, such as an action space it cannot take.
    algorithm.state_shapes(config)
    devices.forget_programs()
    task = algorithm.task(config)
    means = getattr(task.env, "geometric_means", {})
    scores = ["eval_return"] * bool(options.eval_episodes) + [*means, *scores]
    if options.search and (name := options.search_metric) not in (known := score_columns(scores)):
        raise UsageError(f"--search-metric: {name} is not one of {', '.join(known)}")
    return Group(indices, task.continuing, scores, means)


def _try_out(task: Task, env: str) -> None:
    """Act at random in a user's environment, to see that its observations can be acted on."""
    has_mask = jax.eval_shape(lambda key: task.mask(task.reset(key).obs), jax.random.key(0))
    is_whole = any(entry.categories for entry in task.observations.entries)
    if ":" not in env or not (is_whole or has_mask is not None):
        return

    def step(episode: Any, key: jax.Array) -> tuple[Any, Any]:
        scores = jax.random.normal(key, (task.action_size,))
        faults = task.observations.strays(episode.obs)
        if (mask := task.mask(episode.obs)) is not None:
            faults["action_mask allows no action in some state; allow one there"] = ~mask.any()
            scores = jnp.where(mask, scores, -jnp.inf)
        action = scores.argmax() if task.discrete else scores
        return task.step(key, episode, action)[0], faults

    @jax.jit
    def trial(key: jax.Array) -> dict[str, jax.Array]:
        return jax.lax.scan(step, task.reset(key), jax.random.split(key, TRIAL_STEPS))[1]

    for cause, strayed in jax.device_get(trial(jax.random.key(0))).items():
        if strayed.any():
            raise SettingError("env", f"its {cause}")


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{what}: {error}") from error


@contextlib.contextmanager
def _naming_the_setting(sources: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        name = error.field.removeprefix(ENV_PREFIX)
        if varying := sources.get(name) or sources.get(error.field):
            source = f"{varying} {name}"
        else:
            source = flag(name) if name == error.field else f"--env-params {name}"
        raise UsageError(f"{source}: {error.cause}") from error
