"""What `sweep` knows of an algorithm file, and loading one from a run folder's copies."""

import contextlib
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.interpreters import partial_eval

import common
import envs
from common import BaseConfig, Metrics
from envs.spaces import NATURE_SIDE, Entry, Observations
from sweep.errors import UsageError
from sweep.store import checkpoint, code, files
from sweep.store.manifest import Cell, Manifest

_loads = itertools.count()


class Algorithm(NamedTuple):
    config_type: type[BaseConfig]
    init: Callable[[Any, Any], Any]
    update: Callable[[Any, Any], tuple[Any, Metrics]]
    act: Callable[[Any, Any, Any, Any], Any]
    # The modules that it was loaded with, which may be a run folder's.
    common: Any = common
    envs: Any = envs

    @property
    def default_env(self) -> str:
        return str(self.config_type.__dataclass_fields__["env"].default)

    @property
    def path(self) -> Path:
        return Path(inspect.getfile(inspect.unwrap(self.update)))

    @property
    def policy_step(self) -> Callable | None:
        """The optional function of that name in `act`'s file."""
        return getattr(inspect.unwrap(self.act), "__globals__", {}).get("policy_step")

    def task(self, config: Any) -> common.Task:
        env = self.envs.make(config.env, **config.env_params)
        network = getattr(config, "network", "auto")
        return self.common.Task(*env, network if network in ("mlp", "cnn", "nature") else "auto")

    def state_shapes(self, config: BaseConfig) -> Any:
        return jax.eval_shape(lambda config: self.init(config, jax.random.key(0)), config)

    def policy_leaves(self, config: BaseConfig) -> set[str]:
        """The names of the leaves of its state that acting reads."""

        def acting(state: Any) -> Any:
            key = jax.random.key(0)
            obs = self.task(config).reset(key).obs
            carry = self.policy_step(config, state, None, obs)[0] if self.policy_step else None
            later = carry is not None and self.policy_step(config, state, carry, obs)[0]  # type: ignore[misc]
            return self.act(config, state, obs, key), later

        shapes = self.state_shapes(config)
        program = jax.make_jaxpr(acting)(shapes).jaxpr
        _, is_read = partial_eval.dce_jaxpr(program, [True] * len(program.outvars))
        return set(itertools.compress(checkpoint.named_leaves(shapes), is_read))


def saved_algorithm(folder: Path, manifest: Manifest) -> Algorithm:
    """Run a folder's `algorithm.py`, with its copies of whatever has changed since."""
    source = folder / "algorithm.py"
    module = types.ModuleType(f"purepg_run_{next(_loads)}")
    module.__file__ = str(source)
    sys.modules[module.__name__] = module  # dataclasses looks a class's module up there
    with files.reading(source), _copies_first(folder, manifest):
        try:
            exec(compile(source.read_bytes(), source, "exec"), vars(module))
            modules = __import__("common"), __import__("envs")
        except (SyntaxError, ImportError) as error:
            raise UsageError(f"cannot run {source}: {error}") from error
        algorithm = Algorithm(*[vars(module)[name] for name in manifest.names], *modules)  # type: ignore[call-arg]
        for env in {cell["env"] for cell in manifest.cells}:
            try:
                algorithm.envs.make(_saved_env(folder, manifest, env))
            except algorithm.envs.UnknownEnvironment as error:
                raise UsageError(f"{folder} needs its environment: {error}") from error
    return algorithm


def saved_config(folder: Path, manifest: Manifest, algorithm: Algorithm, cell: Cell) -> BaseConfig:
    fields = {name: _tupled(cell[name]) for name in algorithm.config_type.field_types()}
    fields["env"] = _saved_env(folder, manifest, cell["env"])
    env_params = {name: _tupled(value) for name, value in cell["env_params"].items()}
    return algorithm.config_type(**fields, env_params=env_params)


def _saved_env(folder: Path, manifest: Manifest, env: str) -> str:
    source, _, name = env.rpartition(":")
    return f"{folder / manifest.env_copies[env]}:{name}" if source.endswith(".py") else env


@contextlib.contextmanager
def _copies_first(folder: Path, manifest: Manifest) -> Iterator[None]:
    """While this lasts, an import finds the folder's modules in place of the installed ones."""
    names = [name.removeprefix("code/") for name in manifest.code if name.startswith("code/")]
    installed = Path(common.__file__).parent
    tops = {name.partition("/")[0].removesuffix(".py") for name in names}
    # An unchanged library is kept, so that a policy's state is made of the caller's own classes.
    library = [name for name in names if f"code/{name}".startswith(code.LIBRARY)]
    modules = [env.rpartition(":")[0] for env in manifest.env_copies]
    if all(code.meaning(folder / "code" / n) == code.meaning(installed / n) for n in library):
        tops -= {"common", "envs"}
    if any(module.partition(".")[0] in tops for module in modules):
        tops |= {"common", "envs"}  # the installed `envs.make` may have cached today's module
    stand_ins = {}
    if manifest.began_in_format == 1:
        shim = types.ModuleType("common")
        vars(shim).update(vars(common), Task=_Format1Task)
        stand_ins = {name: shim for name in sys.modules if name.partition(".")[0] == "common"}
        tops = {"common"}

    def take() -> dict[str, Any]:
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] in tops}

    hidden, path, writes_bytecode = take(), sys.path.copy(), sys.dont_write_bytecode
    sys.modules.update(stand_ins)
    sys.path.insert(0, str(folder.resolve() / "code"))
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        take()
        sys.modules.update(hidden)
        sys.path[:], sys.dont_write_bytecode = path, writes_bytecode


class _Format1Observations(Observations):
    """Format 1 divided every uint8 by 255, and knew only images with their channels last."""

    def __init__(self, example: Any, space: Any, network: str) -> None:
        is_image = len(example.shape) == 3 and min(example.shape[:2]) >= NATURE_SIDE
        super().__init__(example, space, "auto" if is_image else "mlp")

    def _entry(self, path: tuple, leaf: Any, space: Any) -> Entry:
        entry = super()._entry(path, leaf, space)
        return entry if entry.scale is None else entry._replace(scale=1 / 255)

    def strays(self, obs: Any) -> dict[str, jax.Array]:
        return {}


class _Format1Task(common.Task):
    observations_type = _Format1Observations


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value
