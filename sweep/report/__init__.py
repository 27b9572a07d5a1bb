"""Comparing run folders. `compare` returns DataFrames and figures; `main` is its command line."""

from collections.abc import Sequence
from typing import Any

__all__ = ["compare", "main"]


# These import pandas late, so that training's --help does not pay for it.
def compare(runs: Any, **options: Any) -> Any:
    """A `Report` on a list of folders or `Run`s, or on a dict from labels to them.

    The options are those of the command line. `task_names` and `lines` are dicts.
    """
    from sweep.report.study import Report

    return Report(runs, **options)


def main(argv: Sequence[str] | None = None) -> None:
    from sweep.report import cli

    cli.main(argv)
