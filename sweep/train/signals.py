"""Catching the signals that ask training to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
BROKEN_PIPE = 13


class Stop:
    code = 0  # until a signal arrives

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        def stop_after_this_segment(code: int, frame: Any) -> None:
            self.code = code
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C leaves now

        codes = [getattr(signal, name) for name in STOP_SIGNALS if hasattr(signal, name)]
        if threading.current_thread() is not threading.main_thread():
            codes = []
        previous = {code: signal.getsignal(code) for code in codes}
        previous = {code: handler for code, handler in previous.items() if handler is not None}
        for code, handler in previous.items():
            if handler != signal.SIG_IGN or code != signal.SIGHUP:  # nohup means it
                signal.signal(code, stop_after_this_segment)
        try:
            yield
        finally:
            for code, handler in previous.items():
                signal.signal(code, handler)
