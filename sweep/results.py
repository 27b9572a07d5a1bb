"""Loading a finished run folder, and the policies in it."""

import dataclasses
import functools
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

import envs
from sweep import checkpoint, folder
from sweep.algorithm import Algorithm
from sweep.checkpoint import Wave
from sweep.errors import UsageError
from sweep.grid import ENV_PREFIX

if TYPE_CHECKING:
    import pandas as pd

SCORES = ("auc", "final_return")


@dataclasses.dataclass(frozen=True)
class Policy:
    """One trained run. Call it as `policy(obs, key)`; it composes with `jit` and `vmap`."""

    config: Any
    state: Any
    act: Callable[..., jax.Array]

    def __call__(self, obs: Any, key: jax.Array) -> jax.Array:
        return self.act(self.config, self.state, obs, key)


@dataclasses.dataclass(frozen=True)
class Run:
    """A run folder. `summary` and each of `curves` have a row a run: by cell, then by seed."""

    path: Path
    config: dict[str, Any]  # config.json
    summary: "pd.DataFrame"
    curves: dict[str, np.ndarray]

    @property
    def cells(self) -> list[dict[str, Any]]:
        return self.config["cells"]

    def rows(self, cell: int) -> slice:
        return slice(cell * self.config["seeds"], (cell + 1) * self.config["seeds"])

    def swept(self, cell: int) -> dict[str, Any]:
        return swept_values(self.config, self.cells[cell])

    def score_curves(self, cell: int) -> tuple[np.ndarray, np.ndarray]:
        """A cell's steps [points], and the curves that score it [seeds, points]."""
        steps = self.curves["steps"][self.rows(cell).start]
        curves = self.curves[score_name(self.cells[cell])][self.rows(cell)]
        return steps[steps > 0], curves[:, steps > 0]

    def policy(self, seed: int | None = None, cell: int = 0) -> Policy:
        """A final policy; by default the first seed's. This runs the folder's `algorithm.py`."""
        first, seeds = self.config["first_seed"], self.config["seeds"]
        seed = first if seed is None else seed
        if not first <= seed < first + seeds:
            raise UsageError(f"--seed: {self.path} has seeds {first} to {first + seeds - 1}")
        if not 0 <= cell < len(self.cells):
            raise UsageError(f"--cell: {self.path} has cells 0 to {len(self.cells) - 1}")
        settings, algorithm = self.cells[cell], self._algorithm
        fields = {name: _tupled(settings[name]) for name in algorithm.config_type.field_types()}
        if copy := self.config["env_copies"].get(fields["env"]):
            source, _, class_name = fields["env"].rpartition(":")
            if source.endswith(".py"):
                fields["env"] = f"{self.path / copy}:{class_name}"
        env_params = {name: _tupled(value) for name, value in settings["env_params"].items()}
        config = algorithm.config_type(**fields, env_params=env_params)
        try:
            envs.make(config.env, **env_params)
        except envs.UnknownEnvironment as error:
            raise UsageError(f"{self.path} needs its environment: {error}") from error

        group = settings["group"]
        run = sum(other["group"] == group for other in self.cells[:cell]) * seeds + seed - first
        waves = [
            w for w in Wave.saved_in(self.path) if w.group == group and w.start <= run < w.stop
        ]
        if not waves:
            raise UsageError(f"{self.path} is damaged: the checkpoint of seed {seed} is missing")
        shapes = jax.eval_shape(algorithm.init, config, jax.random.key(0))
        state = checkpoint.load_states(
            waves[0].path(self.path),
            shapes,
            lambda rows: jax.device_put(rows[run - waves[0].start]),
        )
        return Policy(config, state, jax.jit(algorithm.act))

    @functools.cached_property
    def _algorithm(self) -> Algorithm:
        source = self.path / "algorithm.py"
        module = types.ModuleType(f"purepg_run_{id(self)}")
        module.__file__ = str(source)
        sys.modules[module.__name__] = module  # dataclasses looks a class's module up there
        with folder.reading(source):
            try:
                exec(compile(source.read_bytes(), source, "exec"), vars(module))
            except (SyntaxError, ImportError) as error:
                raise UsageError(f"cannot run {source}: {error}") from error
            return Algorithm(*(vars(module)[name] for name in self.config["names"]))


def load(path: str | Path) -> Run:
    """Open a finished run folder. This reads data only; `Run.policy` runs code."""
    import pandas as pd

    path = Path(path).expanduser()
    record = folder.read_manifest(path)
    if not record["finished"]:
        raise UsageError(f"{path} is unfinished; repeat its command with --resume")
    runs = len(record["cells"]) * record["seeds"]
    with folder.reading(path / "summary.csv"):
        summary = pd.read_csv(path / "summary.csv", float_precision="round_trip")
        scores = summary[["seed", "episodes", *SCORES, "diverged"]].astype(float)
        if len(summary) != runs or scores["diverged"].isna().any():
            raise ValueError(f"it should have {runs} whole rows")
    curves = folder.read_arrays(path / "curves.npz")
    with folder.reading(path / "curves.npz"):
        if any(len(curves[name]) != runs for name in ("steps", "return", "mean_reward")):
            raise ValueError(f"it should have {runs} rows")
    return Run(path, record, summary, curves)


def score_name(cell: dict[str, Any]) -> str:
    return "mean_reward" if cell["continuing"] else "return"


def swept_values(record: dict[str, Any], cell: dict[str, Any]) -> dict[str, Any]:
    return {
        name: cell[name] if name in cell else cell["env_params"][name.removeprefix(ENV_PREFIX)]
        for name in record["swept"]
    }


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value
