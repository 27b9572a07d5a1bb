"""All that touches the outside: command line, grid, devices, checkpoints, results and plots."""

from sweep.cli import main
from sweep.errors import UsageError
from sweep.results import Run, load

__all__ = ["Run", "UsageError", "load", "main"]
