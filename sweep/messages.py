"""What a user reads: numbers, notes, and mistakes that end a command with one line."""

import contextlib
import io
import math
import sys
from collections.abc import Iterator
from typing import Any

MOST_ROWS = 40  # of a printed table


class UsageError(Exception):
    """Something the user can mend. The message names the flag or file, and the cause."""


@contextlib.contextmanager
def blaming(what: str, kinds: Any = ValueError) -> Iterator[None]:
    """Turn errors of those kinds into a `UsageError` about `what`."""
    try:
        yield
    except kinds as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{what}: {getattr(error, 'cause', cause)}") from error


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every locale has λ and ±
        sys.stdout.reconfigure(errors="replace")
    try:
        yield
    except BrokenPipeError:
        sys.exit(141)
    except UsageError as error:
        say("error: " + " ".join(str(error).split("\n")))
        sys.exit(2)
    except KeyboardInterrupt as stop:
        say(str(stop) or "interrupted")
        sys.exit(128 + getattr(stop, "signal", 2))


def say(line: str) -> bool:
    """Progress and notes go to stderr, which leaves stdout to the results. False once closed."""
    try:
        print(line, file=sys.stderr, flush=True)
    except OSError as error:
        return not isinstance(error, BrokenPipeError)
    return True


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def label(settings: dict[str, Any]) -> str:
    return " ".join(f"{k}={v:.6g}" if type(v) is float else f"{k}={v}" for k, v in settings.items())


def number(value: float, digits: int = 4) -> str:
    """At least `digits` significant digits, with an exponent only at the extremes."""
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:.{digits}g}"


def plus_minus(mean: float, half_width: float) -> str:
    """Both as the half-width justifies; the mean alone if there is none."""
    if math.isnan(half_width):
        return number(mean)
    if not _is_plain(half_width):
        return f"{number(mean)} ± {number(half_width, 2)}"
    return f"{justified(mean, half_width)} ± {justified(half_width, half_width)}"


def justified(value: float, half_width: float) -> str:
    """Rounded at the second digit of its interval's half-width."""
    if not (_is_plain(half_width) and math.isfinite(value)):
        return number(value)
    decimals = 1 - math.floor(math.log10(float(f"{half_width:.2g}")))
    return f"{round(value, decimals):z,.{max(decimals, 0)}f}"


def _is_plain(half_width: float) -> bool:
    return 1e-5 <= half_width < 1e12


def beside_failures(score: str, failed: int, unscored: int, runs: int) -> str:
    """A score of the runs that have one. Those that have none come first."""
    if unscored:
        return f"{failed:,} of {runs:,} failed" + (f"; the rest {score}" if unscored < runs else "")
    return f"{score} ({failed:,} of {runs:,} failed)" if failed else score
