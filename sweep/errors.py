"""Mistakes that end a command with one line and no traceback."""

import contextlib
import io
import sys
from collections.abc import Iterator

from sweep.text import say


class UsageError(Exception):
    """Something the user can mend. The message names the flag or file, and the cause."""


class Stopped(KeyboardInterrupt):
    """A signal stopped training, and its checkpoint is saved."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every locale has λ and ±
        sys.stdout.reconfigure(errors="replace")
    try:
        yield
    except Stopped as stop:
        say(str(stop))
        sys.exit(128 + stop.signal)
    except BrokenPipeError:
        sys.exit(141)
    except UsageError as error:
        say("error: " + " ".join(str(error).split("\n")))
        sys.exit(2)
    except KeyboardInterrupt:
        say("interrupted")
        sys.exit(130)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")
