"""The source of a run, read once: taking it, storing it, and running it by itself."""

import ast
import contextlib
import dataclasses
import importlib.util
import itertools
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, Self

import common
from envs import registry
from sweep.messages import UsageError, blaming
from sweep.store import files, migration, notebook
from sweep.store.contract import PARTS, Algorithm, homes
from sweep.store.installed import OURS, is_installed
from sweep.store.manifest import Manifest

LIBRARY = ("code/common.py", "code/envs/")
_UNRUNNABLE = (SyntaxError, ImportError, OSError, ValueError, KeyError)
_loads = itertools.count()
# Finding the imports is many times quicker than parsing whole files.
_IMPORT = re.compile(
    r"(?:^|[;:])[ \t]*((?:from\b[\w. \t]+?)?import\b[ \t]*"
    r"(?:\((?:#.*\n|[^)#])*\)|(?:\\\n|[^\n;#])*))",
    re.MULTILINE,
)


def stored_algorithm(manifest: Manifest) -> Algorithm:
    if not manifest.has_source:
        cause = "it was trained from objects in memory, whose source could not be recovered"
        raise UsageError(f"{manifest.path} cannot run: {cause}; its scores and curves still load")
    with blaming(f"cannot run the code in {manifest.path}", _UNRUNNABLE):
        snapshot = Snapshot.read(manifest)
        migration.find_moved_tasks(manifest.began_in_format)
        # An unchanged library is kept, so that a policy's state has the caller's own classes.
        if snapshot.has_installed_library():
            snapshot.texts = {k: x for k, x in snapshot.texts.items() if not k.startswith(LIBRARY)}
        algorithm = snapshot.run()
    sys.meta_path.append(snapshot)  # for an import inside a function
    return algorithm


def _names_in_file(module: Mapping[str, Any], algorithm: Algorithm) -> list[str]:
    """What a module calls the parts that `sweep.main` takes. Empty if it lacks one, or a file."""
    by_identity = {id(value): name for name, value in module.items()}
    parts = algorithm.Config, algorithm.init, algorithm.update, algorithm.act
    names = [by_identity.get(id(part), "") for part in parts if part]
    return names if all(names) and os.path.isfile(module.get("__file__") or "") else []


def _imported(source: bytes, package: str) -> Iterator[str]:
    """Each name that it imports, in full. One that a docstring imports only adds a file."""
    for statement in _IMPORT.findall(importlib.util.decode_source(source)):
        with contextlib.suppress(SyntaxError, ImportError):
            node: Any = ast.parse(statement).body[0]
            relative = "." * getattr(node, "level", 0) + (getattr(node, "module", None) or "")
            stem = importlib.util.resolve_name(relative, package or "__main__")
            yield from (f"{stem}.{alias.name}".lstrip(".") for alias in node.names)


@dataclasses.dataclass(eq=False)
class Snapshot:
    """Files by their names in a manifest's folder. It is also the importer that serves them."""

    manifest: Manifest
    texts: dict[str, bytes] = dataclasses.field(default_factory=dict)
    folder: Path | None = None  # that it was read from
    _roots: tuple[str, ...] = ()

    def take(self, algorithm: Algorithm, home: Mapping[str, Any]) -> None:
        """`home` is the namespace that handed the algorithm over."""
        self._add_algorithm(algorithm, home)
        self._add_module("common", None, "code")
        for number, env in enumerate(self.manifest.env_defaults):
            self._add_environment(env, algorithm.objects[env], f"environments/{number}")

    def _add_algorithm(self, algorithm: Algorithm, home: Mapping[str, Any]) -> None:
        """The first file that holds all the parts, or else source recovered from a notebook."""
        parts = {name: getattr(algorithm, name) for name in PARTS}
        modules = [x for x in (*homes(parts), vars(common)) if x.get("__name__") != "__main__"]
        patches = {
            (module["__name__"], name): value
            for module in modules
            for name, value in module.items()
            if notebook.holds(value)
        }
        candidates = [home, *modules]
        if patches:  # only a script makes them again when it is run
            candidates = [home] if home.get("__name__") == "__main__" else []
        for module in candidates:
            if names := _names_in_file(module, algorithm):
                self.manifest.names = names
                return self._add("algorithm.py", Path(module["__file__"]), "code")
        if algorithm.rule:
            parts = {"rule": algorithm.rule}
        return self._add("algorithm.py", notebook.source(parts, patches), "code")

    def _add_environment(self, env: str, pinned: str, folder: str) -> None:
        source, name = registry.source_of(env), env.rpartition(":")[2]
        maker, found = getattr(pinned, "maker", None), getattr(sys.modules.get(source), name, None)
        if source.endswith(".py"):
            copy = self.manifest.env_copies[env] = f"{folder}/{Path(source).name}"
            self._add(copy, Path(source), folder)
        elif maker is not None and (source == "__main__" or found is not maker):
            copy = self.manifest.env_copies[env] = f"{folder}/notebook.py"
            self._add(copy, notebook.source({name: maker}, {}), folder)
        elif source:
            self._add_module(source, None, "code")

    def _add(self, name: str, source: Any, to: str, package: str = "", beside: Any = None) -> None:
        """Add a file or bytes, and the modules that it imports. Those beside it go into `to`."""
        if isinstance(source, Path):
            self.manifest.origins[name] = os.path.relpath(source, self.manifest.path)
            beside = beside if package or name.startswith("code/") else source.absolute().parent
            source = source.read_bytes()
        self.texts[name], self.manifest.code[name] = source, files.digest(source)
        for module in _imported(source, package):
            self._add_module(module, beside, to)

    def _add_module(self, module: str, beside: Path | None, to: str) -> None:
        """Add a module and the packages above it, if they are the user's or ours."""
        if (top := (parts := module.split("."))[0]) in ("sweep", "__main__"):
            return
        is_ours = top in OURS
        spec = PathFinder.find_spec(top, [str(beside)]) if beside and not is_ours else None
        if not spec:
            beside, to = None, "code"
            with contextlib.suppress(ValueError):  # a module that was made in memory
                spec = importlib.util.find_spec(top)
        place = [*(spec.submodule_search_locations or [spec.origin or ""])][0] if spec else ""
        if not os.path.isabs(place) or (not is_ours and is_installed(place)):
            return
        for stem in itertools.accumulate(parts, lambda a, b: f"{a}/{b}"):
            for name in (f"{stem}/__init__.py", f"{stem}.py"):
                file = Path(place).parent / name
                if file.is_file() and f"{to}/{name}" not in self.texts:
                    self._add(f"{to}/{name}", file, to, ".".join(Path(name).parent.parts), beside)

    @classmethod
    def read(cls, manifest: Manifest) -> Self:
        with files.reading(folder := manifest.path / manifest.within):
            texts = {name: (folder / name).read_bytes() for name in manifest.code}
        return cls(manifest, texts, folder)

    def write(self, folder: Path, before: Mapping[str, str]) -> None:
        """In place of the files that have the digests `before`."""
        files.replace(folder, {**dict.fromkeys(before), **self.texts}, before)

    def has_installed_library(self) -> bool:
        root, names = Path(common.__file__).parent, (x for x in self.texts if x.startswith(LIBRARY))
        pairs = ((root / name.removeprefix("code/"), self.texts[name]) for name in names)
        return all(file.is_file() and file.read_bytes() == text for file, text in pairs)

    def origin(self, name: str) -> Path:
        """Where a file came from, and so where its data is."""
        return self.manifest.locate(self.manifest.origins.get(name, name))

    def run(self) -> Algorithm:
        with self._importing("code", migration.missing_modules(self.manifest.code)):
            names = self._names_of("algorithm.py")
            modules = (__import__("common"), __import__("envs"))
            pinned = {env: self._environment(env) for env in self.manifest.env_defaults}
            for env in pinned.values():
                modules[1].make(env)
        parts = {part: names[name] for part, name in zip(PARTS, self.manifest.names, strict=False)}
        algorithm = Algorithm.of(names | {"act": None} | parts if parts else names, *modules)
        return dataclasses.replace(algorithm, objects=pinned)

    def _environment(self, env: str) -> str:
        if not (copy := self.manifest.env_copies.get(env)):
            return registry.pin(env)
        with self._importing(os.path.dirname(copy), {}):
            name, file = env.rpartition(":")[2], Path(self.folder or "", copy)
            return registry.Pinned(f"{file}:{name}", self._names_of(copy)[name])

    @contextlib.contextmanager
    def _importing(self, root: str, stand_ins: dict[str, Any]) -> Iterator[None]:
        """While this lasts, an import finds the files under `root` in place of any others."""
        below = [x.removeprefix(f"{root}/") for x in self.texts if x.startswith(f"{root}/")]
        tops = {name.split("/")[0].removesuffix(".py") for name in below} | stand_ins.keys()

        def take() -> dict[str, Any]:
            return {x: sys.modules.pop(x) for x in list(sys.modules) if x.split(".")[0] in tops}

        hidden, self._roots = take(), (root, *self._roots)
        sys.modules.update(stand_ins)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            take()
            sys.modules.update(hidden)

    def _names_of(self, name: str) -> dict[str, Any]:
        module = types.ModuleType(f"purepg_run_{next(_loads)}")
        sys.modules[module.__name__] = module  # dataclasses looks a class's module up there
        self.exec_module(module, name)
        return vars(module).get("_parts", vars(module))

    def find_spec(self, module: str, *_: Any) -> ModuleSpec | None:
        for stem in (f"{root}/{module.replace('.', '/')}" for root in self._roots):
            is_package = any(name.startswith(f"{stem}/") for name in self.texts)
            if is_package or f"{stem}.py" in self.texts:
                name = f"{stem}/__init__.py" if is_package else f"{stem}.py"
                spec = ModuleSpec(module, self, loader_state=name)  # type: ignore[arg-type]
                file = self.folder / name if self.folder else self.origin(name)
                spec.submodule_search_locations = [str(file.parent)] if is_package else None
                return spec
        return None

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any, name: str = "") -> None:
        module.__file__ = str(self.origin(name := name or module.__spec__.loader_state))
        copy = Path(self.folder or "", name)
        exec(compile(self.texts.get(name, b""), copy, "exec", dont_inherit=True), vars(module))
