"""`config.json`: what a run is. Only this module reads or writes it."""

import dataclasses
import functools
import importlib.metadata
import json
import os
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import jax

from envs.registry import suite_of
from sweep.messages import UsageError
from sweep.store import files, migration
from sweep.store.digest import Digest
from sweep.store.installed import LIBRARIES
from sweep.store.trials import Search

FORMAT_VERSION = 6
ENV_PREFIX = "env_params."  # only needed for a parameter that shares a name with a Config field
# A cell holds these beside its settings: the last three only where they apply.
_DERIVED = "steps_run", "updates", "continuing", "env_scores", "geometric_means", "is_rule", "test"

Cell = dict[str, Any]


@dataclasses.dataclass
class Block:
    """Cells that share their programs, times a range of seeds. What it trained never changes."""

    cells: list[int]
    first_seed: int
    seeds: int
    digest: Digest  # of its programs
    waves: str  # how the paths of its checkpoints begin
    wave_size: int | None = None

    @property
    def runs(self) -> int:
        return len(self.cells) * self.seeds

    @property
    def share(self) -> int:
        """Of its runs, for each process."""
        return -(-self.runs // jax.process_count())


@dataclasses.dataclass(kw_only=True)
class Manifest:
    """docs/run-folder.md says what each field means. The first two are not stored."""

    path: Path
    within: str = ""  # the folder of a growth, which has its manifest and code until it is finished
    format_version: int = FORMAT_VERSION
    began_in_format: int = FORMAT_VERSION
    scoring: str = "windows"
    algorithm: str = ""
    finished: bool = False
    seeds: int
    first_seed: int
    log_points: int
    swept: list[str]
    init_from: dict[str, Any] | None = None
    eval_episodes: int = 0
    search: Search | None = None
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    devices: list[str] = dataclasses.field(default_factory=list)
    x64: bool = False
    traced_on: str = ""  # with none, nothing is compared
    backend: str = ""
    began_at: float = 0.0  # in seconds since 1970
    compile_seconds: float = 0.0
    run_seconds: float = 0.0
    resumed_from_step: int = 0
    env_defaults: dict[str, dict[str, Any]]
    env_digests: dict[str, Digest] = dataclasses.field(default_factory=dict)
    env_copies: dict[str, str] = dataclasses.field(default_factory=dict)
    names: list[str] = dataclasses.field(default_factory=list)  # of the parts in algorithm.py
    code: dict[str, str] = dataclasses.field(default_factory=dict)
    origins: dict[str, str] = dataclasses.field(default_factory=dict)  # none if from a notebook
    first_path: str = ""  # where the folder was written, since `origins` are relative to that
    data: dict[str, str] | None = None  # digests of the files that the user's code read, by path
    uncompared: list[str] = dataclasses.field(default_factory=list)  # see `Digest`
    has_source: bool = True
    blocks: list[Block] = dataclasses.field(default_factory=list)
    cells: list[Cell]

    @classmethod
    def read(cls, path: Path, within: str = "") -> Self:
        if not (file := path / within / "config.json").exists():
            raise UsageError(f"{path} is not a run folder: it has no config.json")
        with files.reading(file):
            record = json.loads(file.read_bytes())
            if (found := record["format_version"]) > FORMAT_VERSION:
                formats = f"format {found}, and this purepg reads {FORMAT_VERSION}"
                raise UsageError(f"{path} is from a newer purepg ({formats}); upgrade to open it")
            record = migration.manifest(record, within) | {"path": path, "within": within}
            stored = functools.partial(Digest.stored, run=path)
            record["blocks"] = [
                Block(**x | {"digest": stored(x["digest"])}) for x in record["blocks"]
            ]
            record["env_digests"] = {env: stored(x) for env, x in record["env_digests"].items()}
            record["search"] = record.get("search") and Search(**record["search"])
            return cls(**{name: record[name] for name in record.keys() & cls.__dataclass_fields__})

    @classmethod
    def find(cls, path: Path, within: str = "") -> Self | None:
        return cls.read(path, within) if (path / within / "config.json").exists() else None

    def as_dict(self) -> dict[str, Any]:
        record = {name: x for name, x in vars(self).items() if name not in ("path", "within")}
        search = self.search and vars(self.search)
        return record | {"blocks": [*map(vars, self.blocks)], "search": search}

    def write(self) -> None:
        self.format_version = FORMAT_VERSION
        files.write_json(self.path / self.within / "config.json", self.as_dict())
        for digest in (*(block.digest for block in self.blocks), *self.env_digests.values()):
            if isinstance(digest, Digest):
                digest.store(self.path)

    @property
    def runs(self) -> int:
        return len(self.cells) * self.seeds

    @property
    def all_seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)

    @property
    def is_searching(self) -> bool:
        """Its cells are then all the trials, and its blocks hold those that go on."""
        return bool(self.search and not self.search.winners)

    @property
    def env_scores(self) -> list[str]:
        return list(dict.fromkeys(name for cell in self.cells for name in cell["env_scores"]))

    def block_of(self, cell: int) -> Block:
        """The first that a cell was trained in."""
        return next(block for block in self.blocks if cell in block.cells)

    def keep_winners(self, search: Search) -> None:
        """Become the run of its winners, on their own seeds."""
        self.first_seed, self.seeds = search.final_seeds
        self.cells = [self.cells[cell] for cell in search.winners]

    def locate(self, relative: str) -> Path:
        """A file by its path from the folder: as the folder lies now, or else as it first did."""
        homes = self.path, self.first_path or self.path
        here, before_moving = (Path(os.path.abspath(Path(home, relative))) for home in homes)
        return before_moving if before_moving.parent.exists() and not here.exists() else here

    def swept_values(self, cell: int) -> dict[str, Any]:
        own = self.cells[cell]
        params = self.env_defaults.get(own["env"], {}) | own["env_params"]
        return {x: own.get(x, params.get(x.removeprefix(ENV_PREFIX))) for x in self.swept}


def versions(envs: Iterable[str]) -> dict[str, str]:
    names = "purepg", *LIBRARIES, *sorted({*filter(None, map(suite_of, envs))})
    return {name: _version(name) for name in names} | {"python": platform.python_version()}


@functools.cache
def _version(name: str) -> str:
    return next((x.version for x in importlib.metadata.distributions(name=name)), "none")


def tracer(envs: Iterable[str]) -> str:
    """All that shapes a trace, but for the code and its data."""
    flags = "enable_x64 default_matmul_precision default_prng_impl threefry_partitionable"
    settings = [jax.config.values[f"jax_{name}"] for name in flags.split()]
    return files.digest((FORMAT_VERSION, versions(envs), settings))


def canonical_env(env: str) -> str:
    """One name for `study/env.py:E`, `./study/env.py:E` and its absolute path."""
    source, _, name = env.rpartition(":")
    return f"{os.path.relpath(source)}:{name}" if source.endswith(".py") else str(env)


def as_stored(value: Any, name_of: Any = None) -> Any:
    """As `config.json` gives it back. `name_of` makes text of what JSON cannot hold."""
    return json.loads(json.dumps(value, default=name_of))


def settings_of(cell: Cell) -> dict[str, Any]:
    return {name: value for name, value in cell.items() if name not in _DERIVED}
