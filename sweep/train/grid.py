"""Settings, given as values or as text, made into a checked grid before anything is compiled."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

import envs
from common import BaseConfig, SettingError, check_bounds
from envs import checks
from envs.errors import hint
from envs.registry import Pinned, pin
from sweep import values
from sweep.errors import UsageError, flag
from sweep.store.contract import Algorithm
from sweep.store.manifest import ENV_PREFIX, Cell
from sweep.store.results import score_columns
from sweep.train import cells as points
from sweep.train import devices
from sweep.train.options import Options

MAX_RUNS = 10_000_000
MAX_CELLS = 1_000_000  # each takes about 3 kB, in memory and in config.json
FIRST_SEARCH_SEED = 2**30
BYTES_A_POINT = 16  # steps, two curves, and room to summarise them


class Request(NamedTuple):
    """Each value is of its setting's type, or is text as on the command line."""

    settings: Mapping[str, Any]
    env_params: Mapping[str, Any]
    sweep: Mapping[str, Any]
    cells: Any = None


class Grid(NamedTuple):
    configs: list[BaseConfig]
    cells: list[Cell]  # the same, as config.json has them
    swept: list[str]
    seeds: range  # of the trials, in a search


def make_grid(algorithm: Algorithm, request: Request, options: Options) -> Grid:
    reader, settings = Reader(algorithm.Config.field_types()), {"env": algorithm.default_env}
    for name, value in (settings | dict(request.settings)).items():
        with blaming(flag(name)):
            if name not in reader.types:
                nearest = hint(name, [*reader.types, *Options.kinds()])
                raise ValueError(f"no such setting; {nearest}")
            is_replaced = name == "env" and "env" in request.sweep
            settings[name] = None if is_replaced else reader.read(name, value, None)
    varied = _points(reader, request, options, settings["env"])
    first = FIRST_SEARCH_SEED if options.search else options.first_seed
    seeds = range(first, first + (options.search_seeds if options.search else options.seeds))
    limit = FIRST_SEARCH_SEED if options.search else 2**31
    if options.first_seed + options.seeds > limit:
        raise UsageError(f"--first-seed: seeds must stay below {limit}")
    env_params: dict[str, dict] = {point.get("env", settings["env"]): {} for point in varied}
    for env, own in env_params.items():
        for name, value in request.env_params.items():
            with blaming(f"--env-params {name}"):
                own[name] = reader.read(ENV_PREFIX + name, value, env)

    swept = list(dict.fromkeys(name for point in varied for name in point))
    configs, cells, derived = [], [], {}
    try:
        for point in varied:
            own = settings | {name: point[name] for name in point if name in reader.types}
            parameters = {x.removeprefix(ENV_PREFIX): point[x] for x in point if x not in own}
            configs.append(algorithm.Config(**own, env_params=env_params[own["env"]] | parameters))
            check(configs[-1])
        runs = max(len(configs) * len(seeds), len(env_params) * options.seeds)
        _check_room(runs, min(options.log_points, max(x.num_updates for x in configs)))
        for config in configs:
            if (structure := jax.tree.structure(config)) not in derived:
                derived[structure] = _derived(algorithm, config, options)
            fields = {x.name: getattr(config, x.name) for x in dataclasses.fields(config)}
            cells.append(fields | derived[structure])
    except SettingError as error:
        name = error.field.removeprefix(ENV_PREFIX)
        source = flag(name) if name == error.field else f"--env-params {name}"
        if own_names := {name, error.field} & {*swept}:
            source = f"{'--sweep' if own_names & request.sweep.keys() else '--cells'} {name}"
        raise UsageError(f"{source}: {error.cause}") from error
    return Grid(configs, json.loads(json.dumps(cells, default=repr)), swept, seeds)


@dataclasses.dataclass
class Reader:
    """Reads a value as the type of the setting, or of the environment's parameter, of its name."""

    types: dict[str, Any]
    makers: dict[str, list] = dataclasses.field(default_factory=dict)

    def read(self, name: str, value: Any, env: Any) -> Any:
        if name != "env":
            return values.read(value, self.type_of(name, env))
        envs.make(env := pin(value.strip() if type(value) is str else value))
        if not isinstance(env, Pinned):
            return env
        known = self.makers.setdefault(str(env), [])  # two instances need two names
        known += [env] * (env not in known)
        return Pinned(f"{env}-{place + 1}", env.maker) if (place := known.index(env)) else env

    def read_list(self, name: str, given: Any, env: Any) -> Any:
        listed = values.read_list(given, object if name == "env" else self.type_of(name, env))
        return [self.read(name, x, None) for x in listed] if name == "env" else listed

    def type_of(self, name: str, env: str) -> Any:
        if name in self.types:
            return self.types[name]
        if name in ("seed", "seeds"):
            raise ValueError("seeds are set by --seeds and --first-seed")
        params, own = envs.make(env)[1], name.removeprefix(ENV_PREFIX)
        if own not in (fields := getattr(params, "__dataclass_fields__", {})):
            nearest = hint(own, [*fields, *(self.types if own == name else ())])
            raise ValueError(f"no such setting, nor a parameter of {env}; {nearest}")
        if not isinstance(default := getattr(params, own), int | float | str | tuple):
            raise ValueError("only numbers, text and tuples can be set here; write a subclass")
        if own == "max_steps_in_episode":  # one gymnax environment declares it a float
            return int
        return float if fields[own].type in (float, "float") else type(default)


def _points(reader: Reader, request: Request, options: Options, env: str) -> list[points.Point]:
    """What varies in each cell, as values of the right types."""
    parameters = getattr(env and envs.make(env)[1], "__dataclass_fields__", ())
    with blaming("--cells"):
        names = [*reader.types, *parameters]
        listed = [{}] if request.cells is None else points.listed(request.cells, names)
        if both := {name for cell in listed for name in cell} & request.sweep.keys():
            raise ValueError(f"{both.pop()} is in --sweep too")
    with blaming("--sweep env"):
        tasks = reader.read_list("env", request.sweep.get("env", [env]), None)
    axes: dict[str, Any] = dict.fromkeys(request.sweep, tasks)
    for cell in listed:
        for name in sorted(cell, key="env".__ne__):
            with blaming(f"--cells {name}"):
                for own in [cell["env"]] if "env" in cell else tasks:
                    cell[name] = reader.read(name, cell[name], own)
    for own in {cell["env"] for cell in listed if "env" in cell} or tasks:
        for name in axes.keys() - {"env"}:
            with blaming(f"--sweep {name}"):
                axes[name] = reader.read_list(name, request.sweep[name], own)
                if isinstance(axes[name], values.Range) and not options.search:
                    raise ValueError("a range needs a count, FIRST:LAST:COUNT, or --search N")
                if options.search and name not in reader.types:
                    raise ValueError("a search would pick the easiest task; use --env-params")
    if not options.search:
        _check_size(len(listed) * int(points.count(axes)), options.seeds)
        return [cell | point for cell in listed for point in points.combinations(axes)]
    tasks = points.combinations({"env": axes.pop("env")} if "env" in axes else {})
    if request.cells is not None or not axes:
        raise UsageError("--search: draws from --sweep alone, as in --sweep lr=log:1e-5:1e-1")
    _check_size(options.search * len(tasks), options.search_seeds)
    _check_size(len(tasks), options.seeds)
    return [task | point for point in points.trials(axes, options.search) for task in tasks]


def _check_size(cells: int, seeds: int) -> None:
    if (runs := cells * seeds) > MAX_RUNS:
        culprit = "--seeds times --sweep" if cells > 1 else "--seeds"
        raise UsageError(f"{culprit}: {runs:,} runs is past the limit of {MAX_RUNS:,}")
    if cells > MAX_CELLS:
        raise UsageError(f"--sweep: {cells:,} cells is past {MAX_CELLS:,}; use --search")


def _check_room(runs: int, points: int) -> None:
    """The curves are gathered in memory when training ends, which is too late to find out."""
    if (need := runs * points * BYTES_A_POINT) > devices.host_memory():
        size = f"{runs:,} curves of {points:,} points need {need / 1e9:,.0f} GB"
        raise UsageError(f"--log-points: {size}, more than this machine has; ask for fewer")


def check(config: BaseConfig) -> None:
    config.check()
    for name, value in config.env_params.items():
        bounds = envs.make(config.env)[1].__dataclass_fields__[name].metadata
        limits = {"at_least": 1, "below": 2**31} if name == "max_steps_in_episode" else bounds
        check_bounds(ENV_PREFIX + name, value, limits)


def _derived(algorithm: Algorithm, config: BaseConfig, options: Options) -> Cell:
    """What cells that differ only in floats have in common."""
    task = algorithm.task(config)
    means = getattr(task.env, "geometric_means", {})
    scores = ["eval_return"] * bool(options.eval_episodes) + [*means, *checks.own_scores(task)]
    if options.search and (name := options.search_metric) not in (known := score_columns(scores)):
        raise UsageError(f"--search-metric: {name} is not one of {', '.join(known)}")
    if ":" in config.env:
        checks.try_out(task)
    # Tracing also raises what only the algorithm knows, such as actions that it cannot take.
    optional = {"geometric_means": means, "is_rule": not algorithm.programs(config).policy_leaves}
    own: Cell = {"updates": config.num_updates}
    own["steps_run"] = config.num_updates * config.steps_per_update
    own |= {"continuing": task.continuing, "env_scores": scores}
    return own | {name: x for name, x in optional.items() if x}


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{what}: {getattr(error, 'cause', error)}") from error
