"""Comparing run folders. `compare` returns DataFrames and figures; `main` is its command line."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Late, since training imports this package too, and a report's libraries load slowly."""
    if name == "main":
        from sweep.report.cli import main

        return main
    if name == "compare":
        from sweep.report.study import Report

        return Report
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
