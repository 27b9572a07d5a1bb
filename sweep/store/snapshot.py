"""The source of a run, read once: taking it, storing it, and running it by itself."""

import ast
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, Self

import common
from envs import registry
from sweep.store import files, migration, notebook
from sweep.store.contract import PARTS, Algorithm, homes
from sweep.store.manifest import Manifest

_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
LIBRARY = ("code/common.py", "code/envs/")
_loads = itertools.count()
_parse = functools.lru_cache(256)(ast.parse)  # the library is the same for every sweep


@dataclasses.dataclass(eq=False)
class Snapshot:
    """Files by their names in a run folder. It is also the importer that serves them."""

    texts: dict[str, bytes] = dataclasses.field(default_factory=dict)
    origins: dict[str, Path] = dataclasses.field(default_factory=dict)  # none if from a notebook
    names: list[str] = dataclasses.field(default_factory=list)  # of the parts in algorithm.py
    env_copies: dict[str, str] = dataclasses.field(default_factory=dict)
    folder: Path | None = None
    _roots: tuple[str, ...] = ()

    @classmethod
    def take(cls, algorithm: Algorithm, home: Mapping[str, Any], envs: Iterable[str]) -> Self:
        """algorithm.py is the first file that holds all the parts, `home` before the others."""
        snapshot, parts = cls(), {name: getattr(algorithm, name) for name in PARTS}
        spaces = [x for x in (*homes(parts), vars(common)) if x.get("__name__") != "__main__"]
        patches = {(x["__name__"], k): v for x in spaces for k, v in x.items() if notebook.holds(v)}
        is_script = home.get("__name__") == "__main__"  # running it again makes its patches again
        for own in [home] * is_script if patches else [home, *spaces]:
            by_value = {id(x): name for name, x in own.items()}
            names = [by_value.get(id(part), "") for part in [*parts.values()][:4] if part]
            if all(names) and os.path.isfile(own.get("__file__") or ""):
                snapshot.names = names
                snapshot._add("algorithm.py", Path(own["__file__"]), "code")
                break
        else:
            parts = {"rule": algorithm.rule} if algorithm.rule else parts
            snapshot._add("algorithm.py", notebook.source(parts, patches), "code")
        snapshot._add_module("common", None, "code")
        for number, env in enumerate(envs):
            snapshot._add_environment(env, f"environments/{number}")
        return snapshot

    def _add_environment(self, env: str, folder: str) -> None:
        source, name = registry.source_of(env), env.rpartition(":")[2]
        maker, found = getattr(env, "maker", None), getattr(sys.modules.get(source), name, None)
        if source.endswith(".py"):
            self.env_copies[str(env)] = f"{folder}/{Path(source).name}"
            self._add(self.env_copies[env], Path(source), folder)
        elif maker is not None and (source == "__main__" or found is not maker):
            self.env_copies[str(env)] = f"{folder}/notebook.py"
            self._add(self.env_copies[env], notebook.source({name: maker}, {}), folder)
        elif source:
            self._add_module(source, None, "code")

    def _add(
        self, name: str, source: Path | bytes, to: str, package: str = "", beside: Any = None
    ) -> None:
        """Add a file, and the modules that it imports. Those beside it are copied into `to`."""
        if isinstance(source, Path):
            self.origins[name], source = source.absolute(), source.read_bytes()
            beside = beside if package or name.startswith("code/") else self.origins[name].parent
        self.texts[name] = source
        for node in ast.walk(_parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, stem = getattr(node, "level", 0), getattr(node, "module", None) or ""
                stem = importlib.util.resolve_name("." * level + stem, package or "__main__")
                for alias in node.names:
                    self._add_module(f"{stem}.{alias.name}".lstrip("."), beside, to)

    def _add_module(self, module: str, beside: Path | None, to: str) -> None:
        """Add a module and the packages above it, if they are the user's or ours."""
        if (top := (parts := module.split("."))[0]) in ("sweep", "__main__"):
            return
        is_ours = top in ("common", "envs", "algos")
        spec = PathFinder.find_spec(top, [str(beside)]) if beside and not is_ours else None
        if not spec:
            beside, to = None, "code"
            with contextlib.suppress(ValueError):  # a module that was made in memory
                spec = importlib.util.find_spec(top)
        place = [*(spec.submodule_search_locations or [spec.origin or ""])][0] if spec else ""
        if not os.path.isabs(place) or (place.startswith(_INSTALLED) and not is_ours):
            return
        for stem in itertools.accumulate(parts, lambda a, b: f"{a}/{b}"):
            for name in (f"{stem}/__init__.py", f"{stem}.py"):
                file = Path(place).parent / name
                if file.is_file() and f"{to}/{name}" not in self.texts:
                    self._add(f"{to}/{name}", file, to, ".".join(Path(name).parent.parts), beside)

    @classmethod
    def read(cls, folder: Path, manifest: Manifest, within: str = "") -> Self:
        texts = {}
        for name in manifest.code:
            with files.reading(folder / within / name):
                texts[name] = (folder / within / name).read_bytes()
        origins = {k: Path(os.path.abspath(folder / x)) for k, x in manifest.origins.items()}
        return cls(texts, origins, manifest.names, manifest.env_copies, folder / within)

    def write(self, folder: Path, before: Mapping[str, str]) -> None:
        """In place of the files that have the digests `before`."""
        files.replace(folder, {**dict.fromkeys(before), **self.texts}, before)

    def run(self, envs: Iterable[str]) -> tuple[Algorithm, dict[str, str]]:
        """The algorithm, and each of those environments under the name to give its `Config`."""
        stand_ins = migration.missing_modules(self.texts)
        library = {name for name in self.texts if name.startswith(LIBRARY)}
        # An unchanged library is kept, so that a policy's state has the caller's own classes.
        if self.folder and all(map(self.is_installed, library)):
            self.texts = {name: text for name, text in self.texts.items() if name not in library}
        with self._importing("code", stand_ins):
            names = self._names_of("algorithm.py")
            modules = (__import__("common"), __import__("envs"))
            pinned = {env: self._environment(env) for env in envs}
            for env in pinned.values():
                modules[1].make(env)
        if self.folder:
            sys.meta_path.append(self)  # for an import inside a function
        parts = {part: names[name] for part, name in zip(PARTS, self.names, strict=False)}
        return Algorithm.of(names | {"act": None} | parts if parts else names, *modules), pinned

    def is_installed(self, name: str) -> bool:
        file = Path(common.__file__).parent / name.removeprefix("code/")
        return file.is_file() and file.read_bytes() == self.texts[name]

    def _environment(self, env: str) -> str:
        if not (copy := self.env_copies.get(env)):
            return registry.pin(str(env))
        with self._importing(os.path.dirname(copy), {}):
            name = env.rpartition(":")[2]
            maker = self._names_of(copy)[name]
            return registry.Pinned(f"{Path(self.folder or '', copy)}:{name}", maker)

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
                place = self.folder / name if self.folder else self.origins.get(name, Path(name))
                spec.submodule_search_locations = [str(place.parent)] if is_package else None
                return spec
        return None

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any, name: str = "") -> None:
        """`__file__` is where the file came from, so that it finds its data."""
        copy = Path(self.folder or "", name := name or module.__spec__.loader_state)
        module.__file__ = str(self.origins.get(name, copy))
        exec(compile(self.texts.get(name, b""), copy, "exec", dont_inherit=True), vars(module))
