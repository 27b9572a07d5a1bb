"""Running a folder's own copies of the code, beside whatever is installed today."""

import contextlib
import itertools
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import common
from common import BaseConfig
from sweep.errors import UsageError
from sweep.store import code, files, migration
from sweep.store.contract import Algorithm
from sweep.store.manifest import Cell, Manifest

_loads = itertools.count()


def saved_algorithm(folder: Path, manifest: Manifest) -> Algorithm:
    """Run a folder's `algorithm.py`, with its copies of whatever has changed since."""
    source = folder / "algorithm.py"
    module = types.ModuleType(f"purepg_run_{next(_loads)}")
    module.__file__ = str(source)
    sys.modules[module.__name__] = module  # dataclasses looks a class's module up there
    with files.reading(source), _copies_first(folder, manifest):
        try:
            exec(compile(source.read_bytes(), source, "exec"), vars(module))
            library, envs = __import__("common"), __import__("envs")
        except (SyntaxError, ImportError) as error:
            raise UsageError(f"cannot run {source}: {error}") from error
        for env in {cell["env"] for cell in manifest.cells}:
            try:
                envs.make(_saved_env(folder, manifest, env))
            except envs.UnknownEnvironment as error:
                raise UsageError(f"{folder} needs its environment: {error}") from error
        config, init, update, *act = (vars(module)[name] for name in manifest.names)
    return Algorithm.of(config, init, update, next(iter(act), None), (library, envs))


def saved_config(folder: Path, manifest: Manifest, algorithm: Algorithm, cell: Cell) -> BaseConfig:
    fields = {name: _tupled(cell[name]) for name in algorithm.Config.field_types()}
    fields["env"] = _saved_env(folder, manifest, cell["env"])
    env_params = {name: _tupled(value) for name, value in cell["env_params"].items()}
    return algorithm.Config(**fields, env_params=env_params)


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
    stand_ins = migration.missing_modules(manifest.code)
    tops |= stand_ins.keys()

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


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value
