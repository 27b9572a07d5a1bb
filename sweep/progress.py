"""Live output: a bar on a terminal, plain lines in a job's log, and TensorBoard."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from sweep.stats import finite_mean

LOG_LINE_SECONDS = 15
FORMAT = (
    "{percentage:3.0f}% {bar}{n_fmt}/{total_fmt} steps, {rate_noinv_fmt}, {remaining} left{postfix}"
)


class Progress:
    def __init__(self, total_steps: int, steps_done: int) -> None:
        self._total, self._first, self._done = total_steps, steps_done, steps_done
        self._start = self._last_line = time.monotonic()
        self.score = ""
        self._style = {"unit": " steps", "unit_scale": True, "initial": steps_done}
        self._bar = tqdm(total=total_steps, bar_format=FORMAT, disable=None, **self._style)

    def add(self, steps: int) -> None:
        self._done += steps
        self._bar.set_postfix_str(self.score, refresh=False)
        self._bar.update(steps)
        now = time.monotonic()
        first_or_last = self._done in (self._first + steps, self._total)
        if self._bar.disable and (first_or_last or now - self._last_line > LOG_LINE_SECONDS):
            self._last_line = now
            style = self._style | {"bar_format": FORMAT.replace("{bar}", ""), "postfix": self.score}
            line = tqdm.format_meter(self._done, self._total, now - self._start, **style)
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()


class Board:
    """One wave's TensorBoard log: each metric's mean over the seeds of each cell."""

    def __init__(self, path: Path, cell_of_run: Sequence[str], first_step: int) -> None:
        from tensorboardX import SummaryWriter  # slow to import, and seldom wanted

        # purge_step hides what a killed job logged after its last checkpoint.
        self._writer = SummaryWriter(str(path), purge_step=first_step + 1, flush_secs=5)
        self._runs: dict[str, list[int]] = {}
        for run, cell in enumerate(cell_of_run):
            self._runs.setdefault(cell, []).append(run)

    def add(self, step: int, point: dict[str, np.ndarray]) -> None:
        for cell, runs in self._runs.items():
            for name, values in point.items():
                if np.isfinite(mean := finite_mean(values[runs])):
                    self._writer.add_scalar(f"{name}/{cell}" if cell else name, mean, step)

    def close(self) -> None:
        self._writer.close()
