"""All that touches the outside: `train` runs a grid, `store` keeps it, and `report` compares."""

import sys

from sweep.cli import main
from sweep.errors import UsageError
from sweep.launch import run
from sweep.store.results import Run, load
from sweep.train import program

__all__ = ["Run", "UsageError", "load", "main", "run"]

sys.modules["sweep.program"] = program  # where programs know COMPILER_OPTIONS from
