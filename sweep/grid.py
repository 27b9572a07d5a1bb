"""The flags of a command as a checked grid of configs, before anything is compiled."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
from common.config import check_bounds

import envs
from common import BaseConfig, SettingError, Task
from sweep import values
from sweep.algorithm import Algorithm
from sweep.errors import UsageError, flag, suggest

ENV_PREFIX = "env_params."  # only needed for a parameter that shares a name with a Config field


@dataclasses.dataclass(frozen=True)
class Cell:
    config: BaseConfig
    swept: dict[str, Any]

    @property
    def steps_run(self) -> int:
        return self.config.num_updates * self.config.steps_per_update


@dataclasses.dataclass(frozen=True)
class Group:
    """Cells that differ only in floats, and so share a compilation."""

    cells: list[int]
    continuing: bool


@dataclasses.dataclass(frozen=True)
class Grid:
    cells: list[Cell]
    groups: list[Group]
    seeds: range


def make_grid(algorithm: Algorithm, settings: dict[str, Any], args: argparse.Namespace) -> Grid:
    config_type, types = algorithm.config_type, algorithm.config_type.field_types()
    with _blaming("--sweep"):
        swept = values.assignments(args.sweep)
    with _blaming("--env-params"):
        fixed = values.assignments(args.env_params)
    env_names = [settings.pop("env", algorithm.default_env)]
    if "env" in swept:
        with _blaming("--sweep env"):
            env_names = values.parse_list(swept["env"], str)

    axes: dict[str, list[Any]] = {}
    env_params: dict[str, dict[str, Any]] = {}
    for env in env_names:
        with _blaming("--sweep env" if "env" in swept else "--env"):
            envs.make(env)
        with _blaming("--env-params"):
            envs.make(env, **dict.fromkeys(fixed))
        env_params[env] = {}
        for name, text in fixed.items():
            with _blaming(f"--env-params {name}"):
                env_params[env][name] = values.parse(text, _parameter_type(env, name))
        for name, text in swept.items():
            with _blaming(f"--sweep {name}"):
                axes[name] = values.parse_list(text, _swept_type(name, types, env))

    runs = args.seeds * math.prod(map(len, axes.values()))
    if runs > values.MAX_RUNS:
        culprit = "--seeds times --sweep" if axes else "--seeds"
        raise UsageError(f"{culprit}: {runs:,} runs is past the limit of {values.MAX_RUNS:,}")
    if args.first_seed + args.seeds > 2**31:
        raise UsageError(f"--first-seed: seeds must stay below {2**31}")

    cells: list[Cell] = []
    by_structure: dict[Any, list[int]] = {}
    for combination in itertools.product(*axes.values()):
        point = dict(zip(axes, combination, strict=True))
        overrides = settings | {name: point[name] for name in point if name in types}
        env = overrides.pop("env", env_names[0])
        parameters = {n.removeprefix(ENV_PREFIX): point[n] for n in point if n not in types}
        config = config_type.for_env(env, env_params=env_params[env] | parameters, **overrides)
        with _naming_the_setting(swept):
            _check(config)
        by_structure.setdefault(jax.tree.structure(config), []).append(len(cells))
        cells.append(Cell(config, point))

    with _naming_the_setting(swept):
        groups = [_group(algorithm, cells, indices) for indices in by_structure.values()]
    return Grid(cells, groups, range(args.first_seed, args.first_seed + args.seeds))


def _swept_type(name: str, config_types: dict[str, Any], env: str) -> Any:
    if name in config_types:
        return config_types[name]
    if name in ("seed", "seeds"):
        raise ValueError("seeds are set by --seeds and --first-seed")
    if name.removeprefix(ENV_PREFIX) not in _parameter_fields(env):
        hint = suggest(name, [*config_types, *_parameter_fields(env)])
        raise ValueError(f"no such setting, nor a parameter of {env}{hint}")
    return _parameter_type(env, name.removeprefix(ENV_PREFIX))


@functools.cache
def _parameter_fields(env: str) -> dict[str, dataclasses.Field]:
    return {field.name: field for field in dataclasses.fields(envs.make(env)[1])}


def _parameter_type(env: str, name: str) -> type:
    if name == "max_steps_in_episode":  # one gymnax environment declares it a float
        return int
    default = getattr(envs.make(env)[1], name)
    if not isinstance(default, int | float | str | tuple):
        raise ValueError("only numbers, text and tuples can be set here; subclass the environment")
    return float if _parameter_fields(env)[name].type in (float, "float") else type(default)


def _check(config: BaseConfig) -> None:
    config.check()
    for name, value in config.env_params.items():
        bounds: Any = _parameter_fields(config.env)[name].metadata
        if name == "max_steps_in_episode":
            bounds = {"at_least": 1, "below": 2**31}
        check_bounds(ENV_PREFIX + name, value, bounds)


def _group(algorithm: Algorithm, cells: list[Cell], indices: list[int]) -> Group:
    config = cells[indices[0]].config
    # Tracing `init` raises what only the algorithm knows, such as an action space it cannot take.
    jax.eval_shape(lambda config: algorithm.init(config, jax.random.key(0)), config)
    return Group(indices, Task(*envs.make(config.env, **config.env_params)).continuing)


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{what}: {error}") from error


@contextlib.contextmanager
def _naming_the_setting(swept: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        name = error.field.removeprefix(ENV_PREFIX)
        if name in swept or error.field in swept:
            source = f"--sweep {name}"
        else:
            source = flag(name) if name == error.field else f"--env-params {name}"
        raise UsageError(f"{source}: {error.cause}") from error
