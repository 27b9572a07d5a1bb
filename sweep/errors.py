"""Mistakes that end a command with one line and no traceback."""

import argparse
import contextlib
import difflib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn


class UsageError(Exception):
    """Something the user can mend. The message names the flag or file, and the cause."""


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        print("error:", " ".join(str(error).split("\n")), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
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
