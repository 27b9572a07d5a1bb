"""A finished run: writing its results from the checkpoints, and loading it again."""

import dataclasses
import functools
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from common.loop import point_ends
from sweep import checkpoint, folder, plots
from sweep.algorithm import Algorithm
from sweep.checkpoint import Wave
from sweep.errors import UsageError
from sweep.grid import ENV_PREFIX
from sweep.stats import finite_mean, mean_interval

if TYPE_CHECKING:
    import pandas as pd

MOST_TABLE_ROWS = 40
MOST_CURVES = 10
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
        return _swept(self.config, self.cells[cell])

    def score_curves(self, cell: int) -> tuple[np.ndarray, np.ndarray]:
        """A cell's steps [points], and the curves that score it [seeds, points]."""
        steps = self.curves["steps"][self.rows(cell).start]
        return steps[steps > 0], self.curves[score_name(self.cells[cell])][
            self.rows(cell), steps > 0
        ]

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
                code = compile(source.read_bytes(), source, "exec")
            except SyntaxError as error:
                raise ValueError(error) from error
            exec(code, vars(module))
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


def write(path: Path, record: dict[str, Any]) -> Run:
    """Gather the waves into `summary.csv`, `curves.npz` and `curves.png`, and mark the run done."""
    import pandas as pd

    cells, seeds = record["cells"], record["seeds"]
    runs, group_of_cell = len(cells) * seeds, np.array([cell["group"] for cell in cells])
    columns = {name: np.zeros(runs, float if name in SCORES else int) for name in _COLUMNS}
    columns["seed"] = record["first_seed"] + np.arange(runs) % seeds
    logs = {wave: checkpoint.load_log(wave.path(path)) for wave in Wave.saved_in(path)}
    shape = (runs, max(log.curves["return"].shape[1] for log in logs.values()))
    curves: dict[str, np.ndarray] = {"steps": np.zeros(shape, np.int64)}

    for wave, log in logs.items():
        cell_in_group, seed = np.divmod(np.arange(wave.start, wave.stop), seeds)
        cell = np.flatnonzero(group_of_cell == wave.group)[cell_in_group]
        rows, settings = cell * seeds + seed, cells[cell[0]]
        ends = point_ends(log.updates, record["log_points"])
        curves["steps"][rows, : len(ends)] = ends * (settings["steps_run"] // log.updates)
        for name, curve in log.curves.items():
            if name not in curves:
                curves[name] = np.full(shape, np.nan, np.float32)
            curves[name][rows, : len(ends)] = curve
        columns["auc"][rows], columns["final_return"][rows] = scores(
            log.curves[score_name(settings)]
        )
        columns["episodes"][rows], columns["diverged"][rows] = log.episodes, log.diverged

    swept = pd.DataFrame([_swept(record, cell) for cell in cells], index=range(len(cells)))
    summary = swept.loc[swept.index.repeat(seeds)].reset_index(drop=True).assign(**columns)
    run = Run(path, record, summary, curves)
    folder.write_bytes(path / "summary.csv", summary.to_csv(index=False, na_rep="nan").encode())
    folder.write_arrays(path / "curves.npz", curves)
    _plot(run)
    record |= {"finished": True, "run_seconds": sum(log.seconds for log in logs.values())}
    folder.write_manifest(path, record)
    return run


_COLUMNS = ("seed", "episodes", *SCORES, "diverged")


def scores(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For curves [runs, points]: the mean of the finite points, and of their last tenth."""
    finite = np.isfinite(curves)
    from_end = np.cumsum(finite[:, ::-1], axis=1)[:, ::-1]
    last_tenth = from_end <= np.maximum(finite.sum(1, keepdims=True) // 10, 1)
    return finite_mean(curves, 1), finite_mean(np.where(last_tenth, curves, np.nan), 1)


def score_name(cell: dict[str, Any]) -> str:
    return "mean_reward" if cell["continuing"] else "return"


def label(settings: dict[str, Any]) -> str:
    return " ".join(f"{k}={v:.6g}" if type(v) is float else f"{k}={v}" for k, v in settings.items())


def table(run: Run) -> str:
    """Each cell's means with 95% intervals, and the runs that diverged or have no score."""
    import pandas as pd

    shown, lines = _best_cells(run, MOST_TABLE_ROWS), []
    for cell in shown:
        rows = run.summary[run.rows(cell)]
        line = {"cell": cell, "settings": label(run.swept(cell))} if run.config["swept"] else {}
        line["seeds"] = len(rows)
        for name in (*SCORES, "episodes"):
            mean, half_width = mean_interval(rows[name].to_numpy(float))
            line[name] = f"{mean:.4g}" + (f" ± {half_width:.2g}" if half_width >= 0 else "")
        lines.append(
            line | {"diverged": rows["diverged"].sum(), "unscored": rows["auc"].isna().sum()}
        )
    notes = ["± is the 95% interval of the mean over seeds"] if run.config["seeds"] > 1 else []
    if len(shown) < len(run.cells):
        diverged = f"{run.summary['diverged'].sum():,} runs diverged in all"
        notes.append(f"the best {len(shown)} of {len(run.cells):,} cells by auc; {diverged}")
    if any(cell["continuing"] for cell in run.cells):
        notes.append("a continuing task is scored by its mean reward")
    if run.summary["auc"].isna().any():
        notes.append("unscored runs ended no episode, or diverged first; the means leave them out")
    return "\n".join([pd.DataFrame(lines).to_string(index=False), *notes])


def _best_cells(run: Run, most: int) -> list[int]:
    auc = finite_mean(run.summary["auc"].to_numpy().reshape(len(run.cells), -1), axis=1)
    return sorted(np.argsort(-auc, kind="stable")[:most].tolist())


def _plot(run: Run) -> None:
    shown = _best_cells(run, MOST_CURVES)
    title = f"{run.config['algorithm']}, {run.config['seeds']:,} seed(s), 95% band"
    if "env" not in run.config["swept"]:
        title = f"{run.cells[0]['env']}: {title}"
    if len(shown) < len(run.cells):
        title += f"; best {len(shown)} of {len(run.cells):,} cells"
    with plots.figure(run.path / "curves.png", size=(7, 4.4)) as (axes,):
        for cell in shown:
            steps, curves = run.score_curves(cell)
            mean, spread = mean_interval(curves)
            diverged = run.summary["diverged"][run.rows(cell)].sum()
            name = label(run.swept(cell)) + (f" ({diverged} diverged)" if diverged else "")
            plots.band(axes, steps, mean, mean - spread, mean + spread, name)
        axes.set(title=title, ylabel=" or ".join(sorted({score_name(run.cells[c]) for c in shown})))
        plots.steps_axis(axes)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()


def _swept(record: dict[str, Any], cell: dict[str, Any]) -> dict[str, Any]:
    return {
        name: cell[name] if name in cell else cell["env_params"][name.removeprefix(ENV_PREFIX)]
        for name in record["swept"]
    }


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value
