"""Live logs of a wave, to TensorBoard and to Weights & Biases. One that fails is dropped."""

import contextlib
import importlib.util
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sweep.errors import UsageError
from sweep.store.log import finite_mean
from sweep.text import say
from sweep.train.options import Options

Cells = dict[str, dict[str, Any]]  # by each cell's label: its settings, or its metrics


class TensorBoard:
    """It writes in this thread: tensorboardX's own thread dies on a full disk, and hangs us."""

    def __init__(self, folder: Path, wave: str, first_step: int, cells: Cells) -> None:
        from tensorboardX.proto import event_pb2  # slow to import, and seldom wanted
        from tensorboardX.record_writer import RecordWriter

        folder = folder / "tensorboard" / wave
        folder.mkdir(parents=True, exist_ok=True)
        self._event = event_pb2.Event
        self._records = RecordWriter(str(folder / f"events.out.tfevents.{time.time():.6f}"))
        self._flushed = time.monotonic()
        self._write(file_version="brain.Event:2")
        # This hides what a killed job logged after its last checkpoint.
        self._write(step=first_step + 1, session_log={"status": "START"})

    def add(self, step: int, means: Cells) -> None:
        values = [
            {"tag": f"{name}/{cell}" if cell else name, "simple_value": mean}
            for cell, own in means.items()
            for name, mean in own.items()
        ]
        self._write(step=step, summary={"value": values})
        if time.monotonic() - self._flushed > 5:
            self._records.flush()
            self._flushed = time.monotonic()

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())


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

    def __init__(self, kinds: list[Callable], cell_of_run: Sequence[str], *wave: Any) -> None:
        self._kinds, self._open = kinds, dict[Callable, Any]()
        self._runs: dict[str, list[int]] = {}
        for run, cell in enumerate(cell_of_run):
            self._runs.setdefault(cell, []).append(run)
        for kind in list(kinds):
            with self._guarding(kind):
                self._open[kind] = kind(*wave)

    def add(self, step: int, point: dict[str, np.ndarray]) -> None:
        for kind, logger in list(self._open.items()):
            with self._guarding(kind):
                logger.add(step, {cell: _means(point, runs) for cell, runs in self._runs.items()})

    def close(self) -> None:
        for kind, logger in list(self._open.items()):
            with self._guarding(kind):
                logger.close()

    @contextlib.contextmanager
    def _guarding(self, kind: Callable) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            say(f"note: training goes on without {kind.__name__}, which failed: {error}")
            self._kinds.remove(kind)
            with contextlib.suppress(Exception):
                self._open.pop(kind).close()


def _means(point: dict[str, np.ndarray], runs: list[int]) -> dict[str, float]:
    means = {name: float(finite_mean(values[runs])) for name, values in point.items()}
    return {name: mean for name, mean in means.items() if np.isfinite(mean)}
