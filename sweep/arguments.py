"""argparse, as every command of ours uses it."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from envs.errors import hint
from sweep.errors import UsageError
from sweep.values import read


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
            raise UsageError(f"{word}: unknown argument; {hint(word, self._option_string_actions)}")
        return args


def argument(
    kind: Any, at_least: float | None = None, at_most: int | None = None
) -> Callable[[str], Any]:
    """`values.read` as the `type` of an argparse argument."""

    def convert(text: str) -> Any:
        try:
            value = read(text, kind)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if at_least is not None and not value >= at_least:
            raise argparse.ArgumentTypeError(f"must be at least {at_least}, not {text}")
        if at_most is not None and value > at_most:
            raise argparse.ArgumentTypeError(f"must be at most {at_most:,}, not {text}")
        return value

    return convert
