"""Comparing run folders. `compare` returns DataFrames and figures; `main` is its command line."""

from sweep.report.cli import main
from sweep.report.study import Report as compare

__all__ = ["compare", "main"]
