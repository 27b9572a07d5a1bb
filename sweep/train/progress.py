"""Live output: a bar on a terminal or lines in a job's log, TensorBoard, and Weights & Biases."""

import contextlib
import os
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from sweep.messages import label, number, say
from sweep.store import files
from sweep.store.checkpoint import Wave
from sweep.store.log import finite_mean, score_name
from sweep.store.manifest import settings_of
from sweep.train.options import Running

LOG_LINE_SECONDS = 15
FORMAT = "{percentage:3.0f}% {bar}{n_fmt}/{total_fmt} steps, {rate_noinv_fmt}, {remaining} left"
FORMAT += "{postfix}"
Logger = Generator[None, tuple[int, dict], None]  # it is sent a step, and metrics by cell


class Progress(contextlib.AbstractContextManager):
    """Of some waves. A logger that fails is dropped."""

    def __init__(self, waves: list[Wave], options: Running) -> None:
        steps = [wave.updates * wave.batch for wave in waves]
        self.furthest = max(steps, default=0)
        self._total = sum(len(wave) * wave.batch * wave.due for wave in waves)
        self._first = self._done = sum(len(x) * n for x, n in zip(waves, steps, strict=True))
        self._style = {"unit": " steps", "unit_scale": True, "initial": self._first}
        self._bar = tqdm(total=self._total, bar_format=FORMAT, disable=None, **self._style)
        self._kinds = [tensorboard] * options.tensorboard + [wandb] * options.wandb
        self._loggers, self._score = dict[Callable, Logger](), ""

    def begin(self, wave: Wave, updates: int) -> None:
        """The clock starts at the first step, or the first estimate would count the compilation."""
        if self._done == self._first:
            self._start = self._last_line = time.monotonic()
            self._bar.unpause()
        self._each(lambda logger: logger.close())
        self._wave, manifest = wave, wave.manifest
        if self._kinds and not manifest.is_searching:
            self._labels = [label(manifest.swept_values(cell)) for cell in wave.runs[0]]
            settings = (settings_of(manifest.cells[cell]) for cell in wave.runs[0])
            cells = dict(zip(self._labels, settings, strict=True))
            self._loggers = {kind: kind(wave, cells, updates * wave.batch) for kind in self._kinds}
            self._each(next)

    def log(self, step: int, point: dict[str, np.ndarray]) -> None:
        mean = finite_mean(point[name := score_name(self._wave.cell)])
        self._score = f"{name} {number(mean)}" if np.isfinite(mean) else ""
        if self._loggers:
            import pandas as pd

            means = pd.DataFrame(point, self._labels).where(np.isfinite).groupby(level=0).mean()
            by_cell = {cell: row.dropna().to_dict() for cell, row in means.iterrows()}
            self._each(lambda logger: logger.send((step, by_cell)))

    def add(self, steps: int) -> bool:
        """False once nobody is reading, as after `| head`."""
        self._done, now = self._done + steps, time.monotonic()
        self._bar.set_postfix_str(self._score, refresh=False)
        self._bar.update(steps)
        is_first_or_last = self._done in (self._first + steps, self._total)
        if self._bar.disable and (is_first_or_last or now - self._last_line > LOG_LINE_SECONDS):
            self._last_line, form = now, FORMAT.replace("{bar}", "")
            style = self._style | {"bar_format": form, "postfix": self._score}
            return say(tqdm.format_meter(self._done, self._total, now - self._start, **style))
        return True

    def __exit__(self, *_: Any) -> None:
        self._each(lambda logger: logger.close())
        self._bar.close()

    def _each(self, action: Callable[[Logger], Any]) -> None:
        for kind in list(self._loggers):
            try:
                action(self._loggers[kind])
            except Exception as error:
                say(f"note: training goes on without --{kind.__name__}, which failed: {error}")
                del self._loggers[kind]
                self._kinds.remove(kind)


def tensorboard(wave: Wave, cells: dict[str, dict], step: int) -> Logger:
    """It writes in this thread: a `SummaryWriter`'s own dies on a full disk, and hangs us."""
    from tensorboardX.event_file_writer import EventsWriter, event_pb2  # slow to import

    folder = wave.manifest.path / "tensorboard" / wave.path.stem
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(EventsWriter(str(folder / "events"), f".{time.time_ns()}")) as writer:
        # This hides what a killed job logged after its last checkpoint.
        event: dict = {"step": step + 1, "session_log": {"status": "START"}}
        while True:
            writer.write_event(event_pb2.Event(wall_time=time.time(), **event))
            writer.flush()
            step, means = yield
            tagged = {f"{name}/{cell}": x for cell in means for name, x in means[cell].items()}
            values = [{"tag": tag.rstrip("/"), "simple_value": x} for tag, x in tagged.items()]
            event = {"step": step, "summary": {"value": values}}


def wandb(wave: Wave, cells: dict[str, dict], step: int) -> Logger:
    """A run for each cell. The folders of a job array, which are numbers, share a group."""
    from wandb import Settings, init

    folder = Path(os.path.relpath(wave.manifest.path))
    shared: Any = {"project": os.environ.get("WANDB_PROJECT", "purepg"), "dir": folder}
    shared["group"] = str(folder.parent if folder.name.isdigit() else folder)[-128:]
    shared |= {"reinit": "create_new", "settings": Settings(quiet=True, console="off")}
    with contextlib.ExitStack() as finish:
        runs = {}
        for cell, config in cells.items():
            name = f"{folder}/{wave.path.stem} {cell}".strip()
            # The same after a resume, but not in a new folder at the same path.
            identity = files.digest((wave.manifest.began_at, name))
            runs[cell] = init(name=name, id=identity, resume="allow", config=config, **shared)
            finish.callback(runs[cell].finish)
        while True:
            step, means = yield
            for cell, run in runs.items():
                run.log(means[cell], step=step)
