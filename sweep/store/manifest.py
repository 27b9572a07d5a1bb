"""`config.json`: what a run is. Only this module reads or writes it."""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any, Self

import numpy as np

from common import point_ends
from sweep.errors import UsageError
from sweep.store import files, migration
from sweep.store.log import WINDOWS
from sweep.store.trials import Search

FORMAT_VERSION = 3
ENV_PREFIX = "env_params."  # only needed for a parameter that shares a name with a Config field
# A cell holds these beside its settings.
_DERIVED = ("steps_run", "updates", "continuing", "env_scores", "geometric_means")

Cell = dict[str, Any]


@dataclasses.dataclass
class Block:
    """Cells that share a compilation, times a range of seeds. A run that grows gains blocks."""

    cells: list[int]
    first_seed: int
    seeds: int
    wave_size: int | None = None

    @property
    def runs(self) -> int:
        return len(self.cells) * self.seeds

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
    names: list[str]
    finished: bool = False
    seeds: int
    first_seed: int
    log_points: int
    swept: list[str]
    init_from: dict[str, Any] | None = None
    eval_episodes: int = 0
    search: Search | None = None
    programs: dict[str, str] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    devices: list[str] = dataclasses.field(default_factory=list)
    x64: bool
    compile_seconds: float = 0.0
    run_seconds: float = 0.0
    resumed_from_step: int = 0
    env_defaults: dict[str, dict[str, Any]]
    env_rules: dict[str, dict[str, Any]]
    env_copies: dict[str, str]
    env_code: dict[str, list[str]]
    algorithm_code: list[str]
    code: dict[str, str]
    blocks: list[Block]
    cells: list[Cell]

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        if not path.exists():
            raise UsageError(f"{folder} is not a run folder: it has no config.json")
        with files.reading(path):
            record = json.loads(path.read_bytes())
            if (found := record["format_version"]) > FORMAT_VERSION:
                formats = f"format {found}, and this purepg reads {FORMAT_VERSION}"
                raise UsageError(f"{folder} is from a newer purepg ({formats}); upgrade to open it")
            return cls.from_dict(record)

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        record, names = migration.manifest(record), {f.name for f in dataclasses.fields(cls)}
        known = {name: value for name, value in record.items() if name in names}
        known["blocks"] = [Block(**block) for block in record["blocks"]]
        known["search"] = record.get("search") and Search(**record["search"])
        return cls(**known)

    def as_dict(self) -> dict[str, Any]:
        record = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        search = self.search and vars(self.search)
        return record | {"blocks": [vars(block) for block in self.blocks], "search": search}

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

    def keep_winners(self) -> None:
        """Become the run of the search's winners, on their own seeds."""
        assert self.search
        winners, blocks = self.search.winners, []
        self.first_seed, self.seeds = first, seeds = self.search.final_seeds
        for block in self.blocks:
            own = Block([winners.index(c) for c in block.cells if c in winners], first, seeds)
            # The search's program serves again, unless its waves would be many.
            own.wave_size = block.wave_size if own.runs <= 4 * (block.wave_size or 0) else None
            blocks += [own] * bool(own.cells)
        self.blocks, self.cells = blocks, [self.cells[cell] for cell in winners]

    def waves_in(self, folder: Path) -> Path:
        return (
            folder / f"round-{self.search.round}" if self.search and self.is_searching else folder
        )

    def updates_due(self, updates: int) -> int:
        """Of a run of so many, those that are to be trained now."""
        search = self.search
        tenths = search.rounds[search.round] if search and self.is_searching else WINDOWS
        ends = point_ends(updates, WINDOWS)
        return int(ends[-(-tenths * len(ends) // WINDOWS) - 1])

    def swept_values(self, cell: int) -> dict[str, Any]:
        own = self.cells[cell]
        params = self.env_defaults.get(own["env"], {}) | own["env_params"]
        return {
            name: own.get(name, params.get(name.removeprefix(ENV_PREFIX))) for name in self.swept
        }

    @functools.cached_property
    def env_scores(self) -> list[str]:
        return list(dict.fromkeys(name for c in self.cells for name in c["env_scores"]))


def canonical_env(env: str) -> str:
    """One name for `study/env.py:E`, `./study/env.py:E` and its absolute path."""
    source, _, name = env.rpartition(":")
    return f"{os.path.relpath(source)}:{name}" if source.endswith(".py") else env


def settings_of(cell: Cell) -> dict[str, Any]:
    return {name: value for name, value in cell.items() if name not in _DERIVED}


def score_name(cell: Cell) -> str:
    return "mean_reward" if cell["continuing"] else "return"
