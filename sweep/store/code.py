"""The source files that decide a run's result: finding them, and telling whether they changed."""

import ast
import functools
import importlib.util
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path

import psutil

import envs.registry
from sweep.store.files import digest

LIBRARY = ("code/common.py", "code/envs/")
# It lists every environment, so the rules that it gives a run's own are compared in its place.
_REGISTRY = "code/envs/registry.py"
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))

Sources = dict[str, Path]  # by the name of the copy in a run folder


def of_algorithm(file: Path) -> Sources:
    found = {"algorithm.py": file}
    _add_imports(found, file, "", file.parent, "code")
    _add_module(found, "common", None, "")
    return found


def of_environment(env: str, folder: str) -> Sources:
    """Its own file comes first. A `path.py` and the helpers beside it are copied to `folder`."""
    source, found = envs.registry.source_of(env), Sources()
    if source.endswith(".py"):
        file = found[f"{folder}/{Path(source).name}"] = Path(source)
        _add_imports(found, file, "", file.parent, folder)
    elif source:
        spec = importlib.util.find_spec(source)
        _add_module(found, source, None, "")
        own = [name for name, file in found.items() if spec and str(file) == spec.origin]
        if own:
            found = {own[0]: found[own[0]]} | found
        elif spec and spec.origin and spec.origin.endswith(".py"):
            found[f"{folder}/{Path(spec.origin).name}"] = Path(spec.origin)  # an installed one
    return found


def meanings(folder: Path, names: Iterable[str]) -> dict[str, str | None]:
    """Of a run's copies. They are worked out anew, since each Python has its own syntax trees."""
    return {name: meaning(folder / name) for name in names if name != _REGISTRY}


def changed(folder: Path, names: Iterable[str], now: Sources) -> list[str]:
    """Those of a run's copies that differ from today's files in more than comments."""
    saved = meanings(folder, names)
    return [name for name in saved if name not in now or saved[name] != meaning(now[name])]


def edited_since_import(sources: Sources) -> list[Path]:
    """The files that no longer hold the functions that this process took from them."""
    began, edited = psutil.Process().create_time(), []
    recent = {str(file) for file in sources.values() if file.stat().st_mtime > began}
    for module in list(sys.modules.values()) if recent else ():
        if (file := getattr(module, "__dict__", {}).get("__file__")) in recent:
            now = _steps(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True))
            held = [x for x in vars(module).values() if isinstance(x, types.FunctionType)]
            codes = [x.__code__ for x in held if x.__code__.co_filename == file]
            if any(not _steps(code) <= now for code in codes):
                edited.append(Path(file))
    return edited


def _steps(code: types.CodeType) -> set[tuple]:
    """What it and the code inside it do, wherever their lines stand."""
    inner = [x for x in code.co_consts if isinstance(x, types.CodeType)]
    numbers = tuple(x for x in code.co_consts if isinstance(x, int | float))
    return {(code.co_code, code.co_names, numbers)}.union(*map(_steps, inner))


def meaning(file: Path) -> str | None:
    """A digest that ignores comments, docstrings and layout. None for a missing file."""
    return _meaning(file.read_bytes()) if file.is_file() else None


@functools.lru_cache(256)
def _meaning(text: bytes) -> str:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return digest(text)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                line
                for line in body
                if not (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
            ]
    return digest(ast.dump(tree).encode())


def _add_imports(found: Sources, file: Path, package: str, beside: Path | None, to: str) -> None:
    for module in _imported(file, package):
        _add_module(found, module, beside, to)


def _imported(file: Path, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _add_module(found: Sources, module: str, beside: Path | None, to: str) -> None:
    """Add a module and the packages above it, if they are the user's or ours."""
    top, *below = parts = module.split(".")
    if top in ("sweep", "__main__"):
        return
    is_ours = top in ("common", "envs")
    spec = None if is_ours or not beside else PathFinder.find_spec(top, [str(beside)])
    if spec is None:
        beside, to = None, "code"
        try:
            spec = importlib.util.find_spec(top)
        except ValueError:  # a module that was made in memory
            return
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    if not places or not places[0] or not Path(places[0]).exists():
        return
    if places[0].startswith(_INSTALLED) and not (is_ours or top == "algos"):
        return
    root = Path(places[0]).parent
    for depth in range(1, len(below) + 2):
        stem = root.joinpath(*parts[:depth])
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            name = f"{to}/{file.relative_to(root).as_posix()}"
            if file.is_file() and name not in found:
                found[name] = file
                package = ".".join(file.relative_to(root).parent.parts)
                _add_imports(found, file, package, beside, to)
