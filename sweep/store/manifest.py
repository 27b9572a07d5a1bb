"""`config.json`: what a run is. Only this module reads or writes it."""

import dataclasses
import functools
import importlib.metadata
import json
import os
import platform
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from common import BaseConfig
from envs.registry import suite_of
from sweep.errors import UsageError
from sweep.store import files, migration
from sweep.store.log import WINDOWS
from sweep.store.trials import Search

FORMAT_VERSION = 4
ENV_PREFIX = "env_params."  # only needed for a parameter that shares a name with a Config field
LIBRARIES = "purepg jax jaxlib optax distrax gymnax numpy flax chex"
# A cell holds these beside its settings.
_DERIVED = {"steps_run", "updates", "continuing", "env_scores"}
_DERIVED |= {"geometric_means", "is_rule", "test"}  # only where they apply

Cell = dict[str, Any]


@dataclasses.dataclass
class Block:
    """Cells that share their programs, times a range of seeds. What it trained never changes."""

    cells: list[int]
    first_seed: int
    seeds: int
    digest: str  # of its programs
    waves: str = ""  # how the paths of its checkpoints begin
    wave_size: int | None = None

    @property
    def runs(self) -> int:
        return len(self.cells) * self.seeds

    @property
    def results(self) -> str:
        return f"results/{self.waves.removeprefix('checkpoint/').replace('/', '-')}.npz"

    def locate(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The cells and seeds of some runs, which are counted cell by cell, then seed by seed."""
        places, seeds = np.divmod(np.arange(start, stop), self.seeds)
        cells = np.array(self.cells[places[0] : places[-1] + 1])
        return cells[places - places[0]], self.first_seed + seeds


@dataclasses.dataclass(kw_only=True)
class Manifest:
    """docs/run-folder.md says what each field means."""

    format_version: int = FORMAT_VERSION
    began_in_format: int = FORMAT_VERSION
    scoring: str = "windows"
    algorithm: str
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
    traced_on: str = ""
    compile_seconds: float = 0.0
    run_seconds: float = 0.0
    resumed_from_step: int = 0
    env_defaults: dict[str, dict[str, Any]]
    env_digests: dict[str, str] = dataclasses.field(default_factory=dict)
    env_copies: dict[str, str] = dataclasses.field(default_factory=dict)
    names: list[str] = dataclasses.field(default_factory=list)
    code: dict[str, str] = dataclasses.field(default_factory=dict)
    origins: dict[str, str] = dataclasses.field(default_factory=dict)
    has_source: bool = True
    blocks: list[Block]
    cells: list[Cell]

    @classmethod
    def read(cls, folder: Path, within: str = "") -> Self:
        """`within` names the folder of a growth, whose blocks lie in `folder` with the others."""
        if not (path := folder / within / "config.json").exists():
            raise UsageError(f"{folder} is not a run folder: it has no config.json")
        with files.reading(path):
            record = json.loads(path.read_bytes())
            if (found := record["format_version"]) > FORMAT_VERSION:
                formats = f"format {found}, and this purepg reads {FORMAT_VERSION}"
                raise UsageError(f"{folder} is from a newer purepg ({formats}); upgrade to open it")
            record = migration.manifest(record, within)
            record["blocks"] = [Block(**block) for block in record["blocks"]]
            record["search"] = record.get("search") and Search(**record["search"])
            return cls(**{name: record[name] for name in record.keys() & cls.__dataclass_fields__})

    def as_dict(self) -> dict[str, Any]:
        record = {name: getattr(self, name) for name in self.__dataclass_fields__}
        search = self.search and vars(self.search)
        return record | {"blocks": [*map(vars, self.blocks)], "search": search}

    def write(self, folder: Path) -> None:
        self.format_version = FORMAT_VERSION
        text = json.dumps(self.as_dict(), indent=1)
        files.write_bytes(folder / "config.json", text.encode() + b"\n")

    @property
    def runs(self) -> int:
        return len(self.cells) * self.seeds

    @property
    def is_searching(self) -> bool:
        """Its cells are then all the trials, and its blocks hold those that go on."""
        return bool(self.search and not self.search.winners)

    @property
    def all_seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)

    def block_of(self, cell: int) -> Block:
        """The first that a cell was trained in."""
        return next(block for block in self.blocks if cell in block.cells)

    @property
    def is_comparable(self) -> bool:
        """Whether the same code and data would give its digests here."""
        return self.traced_on == tracer(self.env_defaults)

    def keep_winners(self) -> None:
        """Become the run of the search's winners, on their own seeds."""
        assert self.search
        self.first_seed, self.seeds = self.search.final_seeds
        self.cells = [self.cells[cell] for cell in self.search.winners]

    def updates_due(self, block: Block) -> int:
        """The updates that each of its runs is to have by the end of this round."""
        tenths = self.search.tenths if self.search else WINDOWS
        updates = self.cells[block.cells[0]]["updates"]
        windows = min(updates, WINDOWS)
        return -(-tenths * windows // WINDOWS) * updates // windows

    def config(self, cell: int, kind: Any, envs: Mapping[str, str]) -> BaseConfig:
        own = _tupled(self.cells[cell])
        fields = {name: own[name] for name in kind.field_types()}
        return kind(**fields | {"env": envs[own["env"]], "env_params": own["env_params"]})

    def swept_values(self, cell: int) -> dict[str, Any]:
        own = self.cells[cell]
        params = self.env_defaults.get(own["env"], {}) | own["env_params"]
        return {
            name: own.get(name, params.get(name.removeprefix(ENV_PREFIX))) for name in self.swept
        }

    @property
    def env_scores(self) -> list[str]:
        return list(dict.fromkeys(name for c in self.cells for name in c["env_scores"]))


def versions(envs: Iterable[str]) -> dict[str, str]:
    names = *LIBRARIES.split(), *sorted({*filter(None, map(suite_of, envs))})
    return {name: _version(name) for name in names} | {"python": platform.python_version()}


@functools.cache
def _version(name: str) -> str:
    return next((x.version for x in importlib.metadata.distributions(name=name)), "none")


def tracer(envs: Iterable[str]) -> str:
    """All that shapes a trace, but for the code and its data. Digests compare only under one."""
    flags = "enable_x64 default_matmul_precision default_prng_impl threefry_partitionable"
    settings = [jax.config.values[f"jax_{name}"] for name in flags.split()]
    machine = jax.default_backend(), platform.machine(), platform.system()
    return files.digest(repr((FORMAT_VERSION, versions(envs), settings, machine)).encode())


def canonical_env(env: str) -> str:
    """One name for `study/env.py:E`, `./study/env.py:E` and its absolute path."""
    source, _, name = env.rpartition(":")
    return f"{os.path.relpath(source)}:{name}" if source.endswith(".py") else str(env)


def settings_of(cell: Cell) -> dict[str, Any]:
    return {name: value for name, value in cell.items() if name not in _DERIVED}


def score_name(cell: Cell) -> str:
    return "mean_reward" if cell["continuing"] else "return"


def _tupled(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _tupled(x) for name, x in value.items()}
    return tuple(map(_tupled, value)) if isinstance(value, list) else value
