"""Mistakes that end a command with one line and no traceback."""

import argparse
import contextlib
import difflib
import io
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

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


def suggest(wrong: str, options: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(wrong, list(options), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


class Parser(argparse.ArgumentParser):
    """Raises `UsageError`, suggests the nearest flag, and reads `--a_b` as `--a-b`."""

    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse takes -1e-3 for a flag

    def error(self, message: str) -> NoReturn:
        raise UsageError(message.removeprefix("argument "))

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        words = sys.argv[1:] if argv is None else argv
        words = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), w) for w in words]
        args, unknown = self.parse_known_args(words)
        if unknown:
            word = unknown[0].partition("=")[0]
            raise UsageError(
                f"{word}: unknown argument{suggest(word, self._option_string_actions)}"
            )
        return args
