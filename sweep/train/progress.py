"""Live output: what is run, then a bar on a terminal, and plain lines in a job's log."""

import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from sweep.store.contract import Algorithm
from sweep.store.manifest import Manifest
from sweep.text import label, say
from sweep.train import devices

LOG_LINE_SECONDS = 15
FORMAT = (
    "{percentage:3.0f}% {bar}{n_fmt}/{total_fmt} steps, {rate_noinv_fmt}, {remaining} left{postfix}"
)


def announce(manifest: Manifest, path: Path) -> None:
    kinds = devices.describe()
    size = f"{len(manifest.cells):,} cell(s) × {manifest.seeds:,} seed(s)"
    say(f"{manifest.algorithm}: {size} on {len(kinds)} × {kinds[0]}, in {path}")
    for asked, steps in sorted({(c["total_steps"], c["steps_run"]) for c in manifest.cells}):
        if asked != steps:
            say(f"--total-steps {asked:,} is rounded down to {steps:,}, whole updates")


def announce_choices(algorithm: Algorithm, configs: list[Any]) -> None:
    """What was chosen for the user, on each environment."""
    for env, config in {config.env: config for config in configs}.items():
        row = config.row_for(vars(config))
        if row := {name: value for name, value in row.items() if getattr(config, name) == value}:
            say(f"the tuned row for {env} sets {label(row)}")
        if getattr(config, "network", None) == "auto":
            task = algorithm.task(config)
            shape = "×".join(map(str, task.feature_shape))
            say(f"--network is {task.network} for {env}, on inputs of {shape}")


class Progress:
    def __init__(self, total_steps: int, steps_done: int) -> None:
        self._total, self._first, self._done = total_steps, steps_done, steps_done
        self._start = self._last_line = time.monotonic()
        self.score = ""
        self._style = {"unit": " steps", "unit_scale": True, "initial": steps_done}
        self._bar = tqdm(total=total_steps, bar_format=FORMAT, disable=None, **self._style)

    def start(self) -> None:
        """The clock begins at the first step, or the first estimate would count the compilation."""
        if self._done == self._first:
            self._start = time.monotonic()
            self._bar.unpause()

    def add(self, steps: int) -> bool:
        """False once nobody is reading, as after `| head`."""
        self._done += steps
        self._bar.set_postfix_str(self.score, refresh=False)
        self._bar.update(steps)
        now = time.monotonic()
        first_or_last = self._done in (self._first + steps, self._total)
        if self._bar.disable and (first_or_last or now - self._last_line > LOG_LINE_SECONDS):
            self._last_line = now
            style = self._style | {"bar_format": FORMAT.replace("{bar}", ""), "postfix": self.score}
            line = tqdm.format_meter(self._done, self._total, now - self._start, **style)
            return say(line)
        return True

    def close(self) -> None:
        self._bar.close()
