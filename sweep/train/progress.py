"""Live output: a bar on a terminal, and plain lines in a job's log."""

import time

from tqdm import tqdm

from sweep.text import say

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
