"""Live logs of a wave, to TensorBoard and to Weights & Biases. One that fails is dropped."""

import contextlib
import importlib.util
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sweep.errors import UsageError
from sweep.store.log import finite_mean
from sweep.text import say
from sweep.train.options import Options

Cells = dict[str, dict[str, Any]]  # by each cell's label: its settings, or its metrics


class TensorBoard:
    """It writes in this thread: a `SummaryWriter`'s own dies on a full disk, and hangs us."""

    def __init__(self, folder: Path, wave: str, first_step: int, cells: Cells) -> None:
        from tensorboardX import event_file_writer  # slow to import, and seldom wanted

        (folder := folder / "tensorboard" / wave).mkdir(parents=True, exist_ok=True)
        self._writer = event_file_writer.EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        self._event, self.close = event_file_writer.event_pb2.Event, self._writer.close
        # This hides what a killed job logged after its last checkpoint.
        self._writer.write_event(self._event(step=first_step + 1, session_log={"status": "START"}))

    def add(self, step: int, means: Cells) -> None:
        values = [
            {"tag": f"{name}/{cell}".rstrip("/"), "simple_value": mean}
            for cell, own in means.items()
            for name, mean in own.items()
        ]
        event = self._event(wall_time=time.time(), step=step, summary={"value": values})
        self._writer.write_event(event)
        self._writer.flush()


class WeightsAndBiases:
    """A run for each cell. The folders of a job array, which are numbers, share a group."""

    def __init__(self, folder: Path, wave: str, first_step: int, cells: Cells) -> None:
        import wandb

        name = Path(os.path.relpath(folder))
        self._runs = {
            cell: wandb.init(
                project=os.environ.get("WANDB_PROJECT", "purepg"),
                group=str(name.parent if name.name.isdigit() else name)[-128:],
                name=f"{name}/{wave} {cell}".strip(),
                dir=folder,
                config=settings,
                reinit="create_new",
                settings=wandb.Settings(quiet=True, console="off"),
            )
            for cell, settings in cells.items()
        }

    def add(self, step: int, means: Cells) -> None:
        for cell, run in self._runs.items():
            run.log(means[cell], step=step)

    def close(self) -> None:
        for run in self._runs.values():
            run.finish()


def chosen(options: Options) -> list[Callable]:
    if options.wandb and importlib.util.find_spec("wandb") is None:
        raise UsageError("--wandb: needs a package; install it with: pip install wandb")
    return [TensorBoard] * options.tensorboard + [WeightsAndBiases] * options.wandb


class Loggers:
    """Each metric's mean over the seeds of each cell. A kind that fails leaves `kinds`."""

    def __init__(self, kinds: list[Callable], runs: list[tuple[str, dict]], *wave: Any) -> None:
        """`runs` has the label and the settings of each run's cell."""
        self._kinds, self._open = kinds, dict[Callable, Any]()
        self._cells, self._cell_of = np.unique([label for label, _ in runs], return_inverse=True)
        self._each(lambda kind: self._open.update({kind: kind(*wave, dict(runs))}))

    def add(self, step: int, point: dict[str, np.ndarray]) -> None:
        means = {}
        for index, cell in enumerate(self._cells.tolist()):
            own = {name: float(finite_mean(x[self._cell_of == index])) for name, x in point.items()}
            means[cell] = {name: mean for name, mean in own.items() if np.isfinite(mean)}
        self._each(lambda kind: self._open[kind].add(step, means))

    def close(self) -> None:
        self._each(lambda kind: self._open[kind].close())

    def _each(self, action: Callable[[Callable], None]) -> None:
        for kind in list(self._kinds):
            try:
                action(kind)
            except Exception as error:
                say(f"note: training goes on without {kind.__name__}, which failed: {error}")
                self._kinds.remove(kind)
                with contextlib.suppress(Exception):
                    self._open[kind].close()
