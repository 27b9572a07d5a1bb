"""All that touches the outside: `train` runs a grid, `store` keeps it, and `report` compares."""

import sys

import common

if not hasattr(common, "BaseConfig"):
    sys.exit(f"error: {common.__file__ or [*common.__path__][0]} hides purepg's common; rename it")

from common import uniform
from sweep.cli import main
from sweep.launch import run
from sweep.messages import UsageError
from sweep.store.run import Run, load

__all__ = ["Run", "UsageError", "load", "main", "run", "uniform"]
