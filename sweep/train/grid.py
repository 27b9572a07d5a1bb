"""Settings, given as values or as text, made into a checked grid before anything is compiled."""

import contextlib
import dataclasses
import itertools
import math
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
from sweep.train import devices
from sweep.train.options import Options

MAX_RUNS = 10_000_000
MAX_POINTS = 1_000_000
BYTES_A_POINT = 16  # steps, two curves, and room to summarise them
TRIAL_STEPS = 256


@dataclasses.dataclass(frozen=True)
class Request:
    """Each value is of its setting's type, or is text as on the command line."""

    settings: Mapping[str, Any]
    env_params: Mapping[str, Any]
    sweep: Mapping[str, Any]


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


@dataclasses.dataclass(frozen=True)
class Grid:
    cells: list[Cell]
    groups: list[Group]
    seeds: range


def make_grid(algorithm: Algorithm, request: Request, options: Options) -> Grid:
    config_type, types = algorithm.Config, algorithm.Config.field_types()
    settings, swept = {}, request.sweep
    for name, value in request.settings.items():
        with _blaming(flag(name)):
            if name not in types:
                raise ValueError(f"no such setting{suggest(name, [*types, *Options.kinds()])}")
            settings[name] = values.read(value, types[name])
    env_names = [settings.pop("env", algorithm.default_env)]
    if "env" in swept:
        with _blaming("--sweep env"):
            env_names = values.read_list(swept["env"], str)

    axes: dict[str, list[Any]] = {}
    env_params: dict[str, dict[str, Any]] = {}
    for env in env_names:
        with _blaming("--sweep env" if "env" in swept else "--env"):
            envs.make(env)
        with _blaming("--env-params"):
            envs.make(env, **dict.fromkeys(request.env_params))
        env_params[env] = {}
        for name, value in request.env_params.items():
            with _blaming(f"--env-params {name}"):
                env_params[env][name] = values.read(value, _parameter_type(env, name))
        for name, listed in swept.items():
            with _blaming(f"--sweep {name}"):
                axes[name] = values.read_list(listed, _swept_type(name, types, env))

    runs = options.seeds * math.prod(map(len, axes.values()))
    if runs > MAX_RUNS:
        culprit = "--seeds times --sweep" if axes else "--seeds"
        raise UsageError(f"{culprit}: {runs:,} runs is past the limit of {MAX_RUNS:,}")
    if options.first_seed + options.seeds > 2**31:
        raise UsageError(f"--first-seed: seeds must stay below {2**31}")

    cells: list[Cell] = []
    by_structure: dict[Any, list[int]] = {}
    fields = {env: _parameter_fields(env) for env in env_names}
    with _naming_the_setting(swept):
        for combination in itertools.product(*axes.values()):
            point = dict(zip(axes, combination, strict=True))
            overrides = settings | {name: point[name] for name in point if name in types}
            env = overrides.pop("env", env_names[0])
            parameters = {n.removeprefix(ENV_PREFIX): point[n] for n in point if n not in types}
            config = config_type.for_env(env, env_params=env_params[env] | parameters, **overrides)
            _check(config, fields[env])
            by_structure.setdefault(jax.tree.structure(config), []).append(len(cells))
            cells.append(Cell(config, point))
        _check_room(runs, min(options.log_points, max(c.config.num_updates for c in cells)))
        groups = [_group(algorithm, cells, indices) for indices in by_structure.values()]
        for config in {cell.config.env: cell.config for cell in cells}.values():
            _try_out(algorithm.task(config), config.env)
    return Grid(cells, groups, range(options.first_seed, options.first_seed + options.seeds))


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


def _group(algorithm: Algorithm, cells: list[Cell], indices: list[int]) -> Group:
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
    return Group(indices, algorithm.task(config).continuing, list(scores))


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
def _naming_the_setting(swept: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        name = error.field.removeprefix(ENV_PREFIX)
        if name in swept or error.field in swept:
            source = f"--sweep {name}"
        else:
            source = flag(name) if name == error.field else f"--env-params {name}"
        raise UsageError(f"{source}: {error.cause}") from error
