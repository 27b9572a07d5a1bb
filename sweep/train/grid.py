"""Settings, given as values or as text, made into a checked manifest before anything compiles."""

import dataclasses
import itertools
import json
from pathlib import Path
from typing import Any

import jax

import envs
from common import BaseConfig, SettingError
from envs import instances
from envs.errors import hint
from envs.reading import checks, fields
from envs.reading.draws import Draw, is_draw
from envs.registry import Pinned, pin
from sweep import values
from sweep.messages import UsageError, blaming, flag
from sweep.store import files
from sweep.store.contract import Algorithm
from sweep.store.log import VALIDATION, score_columns
from sweep.store.manifest import ENV_PREFIX, Cell, Manifest, as_stored, canonical_env
from sweep.store.policy import Policy
from sweep.store.trials import ROUNDS, Search
from sweep.train import cells as points
from sweep.train import devices, evaluation, parameters
from sweep.train.options import Options
from sweep.train.program import state_bytes

MAX_RUNS = 10_000_000
MAX_CELLS = 1_000_000  # each takes about 3 kB, in memory and in config.json
FIRST_SEARCH_SEED = 2**30
_PLAIN = (bool, int, float, str, tuple, type(None))
BYTES_A_POINT = 16  # steps, two curves, and room to summarise them


class Grid:
    """A request, whose names are those of `sweep.run`, as `configs` and as their `manifest`."""

    def __init__(self, algorithm: Algorithm, request: dict[str, Any], options: Options) -> None:
        usual = VALIDATION if options.eval_params else "auc"
        options = dataclasses.replace(options, search_metric=options.search_metric or usual)
        self.algorithm, self.options = algorithm, options
        self._validation_sizes: list[int] = []
        self.types, path = algorithm.Config.field_types(), options.out or Path()
        saved = options.out and Manifest.find(path)
        self.spelling = {canonical_env(env): env for env in saved.env_defaults} if saved else {}
        settings: Any = {"env": algorithm.Config.__dataclass_fields__["env"].default} | request
        env_params, sweep = (settings.pop(name, None) or {} for name in ("env_params", "sweep"))
        listed = settings.pop("cells", None)
        randomise = settings.pop("randomise", None) or {}
        for name, value in settings.items():
            with blaming(flag(name)):
                if name not in self.types:
                    raise ValueError(f"no such setting; {hint(name, self.types | Options.kinds())}")
                is_replaced = name == "env" and "env" in sweep
                settings[name] = None if is_replaced else self._read(name, value, "")
        varied = self._points(sweep, listed, settings["env"])
        swept = list(dict.fromkeys(name for point in varied for name in point))
        fixed: dict[str, dict] = {point.get("env", settings["env"]): {} for point in varied}
        for env, (name, value) in itertools.product(fixed, env_params.items()):
            with blaming(f"--env-params {name}"):
                fixed[env][name] = values.read(value, parameters.kind(env, name))
        given = {*env_params, *(x.removeprefix(ENV_PREFIX) for x in swept if x not in self.types)}
        for env, (name, value) in itertools.product(fixed, randomise.items()):
            with blaming(f"--randomise {name}"):
                if name in given:
                    raise ValueError("it is also set or swept")
                fixed[env][name] = str(parameters.read_draw(value, parameters.kind(env, name)))
        try:
            self.configs = [self._config(settings | point, fixed) for point in varied]
            self.manifest = self._manifest(path, swept)
            for field in (x for x in swept if x not in self.types):
                self._require_read(field.removeprefix(ENV_PREFIX))
            for name in randomise:
                self._require_read(name)
        except SettingError as error:
            name = error.field.removeprefix(ENV_PREFIX)
            source = flag(name) if name == error.field else f"--env-params {name}"
            if error.field.startswith(ENV_PREFIX) and name in randomise:
                source = f"--randomise {name}"
            elif names := {name, error.field} & {*swept}:
                source = f"{'--sweep' if names & {*sweep} else '--cells'} {name}"
            raise UsageError(f"{source}: {error.cause}") from error

    def _require_read(self, name: str) -> None:
        """By each environment, under at least one of the other settings."""
        for env in dict.fromkeys(x.env for x in self.configs if name in x.env_params):
            own = [x for x in self.configs if x.env == env and name in x.env_params]
            kind = parameters.kind(env, name)
            tried = [x.env_params[name] for x in own]
            if is_draw(tried[0], kind):
                tried = [*map(fields.element(kind), Draw.parse(tried[0]).values)]
            others = (dataclasses.replace(x, env_params={**x.env_params, name: 0}) for x in own)
            kinds = {jax.tree.structure(x): x for x in others}.values()
            if not any(parameters.is_read(self.algorithm, x, name, tried) for x in kinds):
                raise SettingError(ENV_PREFIX + name, parameters.UNREAD)

    def _config(self, settings: Cell, env_params: dict[str, dict]) -> BaseConfig:
        """Any of `settings` that is not a field of `Config` is the environment's."""
        params = dict(env_params[settings["env"]])
        for name in [name for name in settings if name not in self.types]:
            params[name.removeprefix(ENV_PREFIX)] = settings.pop(name)
        parameters.check(config := self.algorithm.Config(**settings, env_params=params))
        return config

    def _read(self, name: str, value: Any, env: str) -> Any:
        if name != "env":
            return values.read(value, self._type(name, env))
        if type(value) is str:  # a folder keeps its first spelling of a path
            value = self.spelling.get(canonical_env(value.strip()), value.strip())
        envs.make(env := pin(value))
        for own in itertools.chain([str(env)], (f"{env}-{n}" for n in itertools.count(2))):
            named = Pinned(own, env.maker) if isinstance(env, Pinned) else env
            if self.algorithm.objects.setdefault(own, named) == named:  # two instances, two names
                return named

    def _type(self, name: str, env: str) -> Any:
        if name in ("seed", "seeds") and name not in self.types:
            raise ValueError("seeds are set by --seeds and --first-seed")
        own = name.removeprefix(ENV_PREFIX)
        return self.types.get(name) or parameters.kind(env, own, *self.types)

    def _points(self, sweep: dict[str, Any], cells: Any, env: str) -> list[Cell]:
        """What varies in each cell, as values of the right types."""
        search, params = self.options.search, env and envs.make(env)[1]
        with blaming("--cells"):
            names = [*self.types, *fields.names(params)]
            listed = [{}] if cells is None else points.listed(cells, names)
            if both := {name for cell in listed for name in cell} & sweep.keys():
                raise ValueError(f"{both.pop()} is in --sweep too")
        with blaming("--sweep env"):
            tasks = [self._read("env", x, "") for x in values.items(sweep.get("env", [env]))]
        for cell in listed:
            for name in sorted(cell, key="env".__ne__):
                with blaming(f"--cells {name}"):
                    for own in [cell["env"]] if "env" in cell else tasks:
                        cell[name] = self._read(name, cell[name], own)
        axes: dict[str, Any] = dict.fromkeys(sweep, tasks := list(dict.fromkeys(tasks)))
        used = {cell["env"] for cell in listed if "env" in cell} or tasks
        for own, name in itertools.product(used, axes.keys() - {"env"}):
            with blaming(f"--sweep {name}"):
                axes[name] = values.read_list(sweep[name], self._type(name, own))
                if isinstance(axes[name], values.Range) and not search:
                    raise ValueError("a range needs a count, FIRST:LAST:COUNT, or --search N")
                if search and name not in self.types:
                    raise ValueError("a search would pick the easiest task; use --env-params")
        if not search:
            _check_size(len(listed) * points.count(axes), self.options.seeds)
            return [cell | point for cell in listed for point in points.combinations(axes)]
        each = points.combinations({"env": axes.pop("env")} if "env" in axes else {})
        if cells is not None or not axes:
            raise UsageError("--search: draws from --sweep alone, as in --sweep lr=log:1e-5:1e-1")
        if search * len(each) > MAX_CELLS:
            raise UsageError(f"--search: {search:,} trials is past the limit of {MAX_CELLS:,}")
        _check_size(search * len(each), self.options.search_seeds)
        _check_size(len(each), self.options.seeds)
        return [task | point for point in points.trials(axes, search) for task in each]

    def _manifest(self, path: Path, swept: list[str]) -> Manifest:
        """With no blocks or code yet."""
        options = self.options
        limit = FIRST_SEARCH_SEED if options.search else 2**31
        if options.first_seed + options.seeds > limit:
            raise UsageError(f"--first-seed: seeds must stay below {limit}")
        seeds = options.search_seeds if options.search else options.seeds
        self._require_room_for_curves(seeds)
        cells, env_defaults = as_stored(self._cells(), self._named)
        manifest = Manifest(
            path=path,
            cells=cells,
            swept=swept,
            env_defaults=env_defaults,
            first_seed=FIRST_SEARCH_SEED if options.search else options.first_seed,
            seeds=seeds,
            log_points=options.log_points,
            eval_episodes=options.eval_episodes or min(self._validation_sizes, default=0),
        )
        if options.search:
            manifest.search = _search(manifest, options, options.search)
        return manifest

    def _require_room_for_curves(self, seeds: int) -> None:
        """They are gathered in memory when training ends, which is too late to find out."""
        winners = len({config.env for config in self.configs})
        runs = max(len(self.configs) * seeds, winners * self.options.seeds)
        length = min(self.options.log_points, max(config.num_updates for config in self.configs))
        need = runs * length * BYTES_A_POINT
        if need > devices.host_memory():
            size = f"{runs:,} curves of {length:,} points need {need / 1e9:,.0f} GB"
            raise UsageError(f"--log-points: {size}, more than this machine has; ask for fewer")

    def _cells(self) -> tuple[list[Cell], dict[str, dict]]:
        """Each config as a cell, and each environment's defaults of the parameters that are set."""
        cells = []
        derived: dict[Any, Cell] = {}
        env_defaults: dict[str, dict] = {}
        for config in self.configs:
            structure = jax.tree.structure(config)
            if structure not in derived:
                derived[structure] = self._derived(config)
                defaults = {x: parameters.default(config.env, x) for x in config.env_params}
                env_defaults.setdefault(config.env, {}).update(defaults)
            settings = {x.name: getattr(config, x.name) for x in dataclasses.fields(config)}
            cells.append(settings | derived[structure])
        return cells, env_defaults

    def _named(self, value: Any) -> str:
        self.algorithm.objects[repr(value)] = value
        return repr(value)

    def _derived(self, config: BaseConfig) -> Cell:
        """What cells that differ only in floats have in common."""
        task, options = self.algorithm.task(config), self.options
        means = getattr(task.env, "geometric_means", {})
        scores = ["eval_return"] * bool(options.eval_episodes or options.eval_params)
        scores += [*means, *checks.own_scores(task)]
        if (name := options.search_metric) not in (known := [*score_columns(scores), "episodes"]):
            raise UsageError(f"--search-metric: {name} is not one of {', '.join(known)}")
        if ":" in config.env:
            checks.try_out(task)
        # Tracing also raises what only the algorithm knows, such as actions that it cannot take.
        is_rule = not self.algorithm.programs(config).policy_leaves
        _require_room(self.algorithm, config)
        own: Cell = {"updates": config.num_updates}
        own["steps_run"] = config.num_updates * config.steps_per_update
        optional = {"geometric_means": means, "is_rule": is_rule}
        optional["eval_params"] = options.eval_params and self._validation(config, task)
        optional = {name: value for name, value in optional.items() if value}
        for name in self.types.keys() - {"env"}:  # JSON would make a named tuple or an enum plain
            if self.types[name] is not float and type(x := getattr(config, name)) not in _PLAIN:
                own[name] = self._named(x)
        return own | {"continuing": task.continuing, "env_scores": scores} | optional

    def _validation(self, config: BaseConfig, task: Any) -> Cell:
        """`--eval-params` as values, once the policy is known to fit that world."""
        algorithm, params = self.algorithm, {}
        for name, given in (self.options.eval_params or {}).items():
            with blaming(f"--eval-params {name}"):
                params[name] = values.read(given, parameters.kind(config.env, name))
                parameters.check(evaluation.with_params(config, params))
        played = evaluation.with_params(config, params)
        policy = Policy(config, algorithm.programs(config).init.shapes, algorithm, task)
        with blaming("--eval-params", evaluation.WORLD_ERRORS):
            evaluation.require_fit(policy, played)
        for name, value in params.items():
            with blaming(f"--eval-params {name}"):
                evaluation.require_read(algorithm, config, name, [value])
        size = instances.count(algorithm.task(played))
        self._validation_sizes.append(size or evaluation.EPISODES)
        return params


def _search(manifest: Manifest, options: Options, trials: int) -> Search:
    return Search(
        metric=str(options.search_metric),
        each_env=options.search_each_env,
        seeds=manifest.seeds,
        final_seeds=[options.first_seed, options.seeds],
        settings=[manifest.swept_values(cell) for cell in range(len(manifest.cells))],
        envs=list(manifest.env_defaults),
        digest=files.digest(json.dumps(manifest.cells).encode()),
        rounds=list(ROUNDS[-1:] if options.search_in_full else ROUNDS),
        sign=-1 if options.lower_is_better else 1,
        # As many as keep a search within half the steps of running every trial in full.
        rematch_seeds=manifest.seeds * max(trials, 16) // 16,
    )


def _require_room(algorithm: Algorithm, config: BaseConfig) -> None:
    need, budget = state_bytes(algorithm, config), devices.host_memory()
    if need > budget:
        sizes = f"one run needs {need / 1e9:,.0f} GB, and this machine has {budget / 1e9:,.0f}"
        raise UsageError(f"{sizes}; make its network or its batch smaller")


def _check_size(cells: int, seeds: int) -> None:
    if (runs := cells * seeds) > MAX_RUNS:
        culprit = "--seeds times --sweep" if cells > 1 else "--seeds"
        raise UsageError(f"{culprit}: {runs:,} runs is past the limit of {MAX_RUNS:,}")
    if cells > MAX_CELLS:
        raise UsageError(f"--sweep: {cells:,} cells is past {MAX_CELLS:,}; use --search")
