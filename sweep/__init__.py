"""All that touches the outside: `train` runs a grid, `store` keeps it, and `report` compares."""

import sys
from typing import Any

import common

if not hasattr(common, "BaseConfig"):
    sys.exit(f"error: {common.__file__ or [*common.__path__][0]} hides purepg's common; rename it")

from sweep.cli import main
from sweep.launch import run
from sweep.messages import UsageError
from sweep.play import play
from sweep.store.run import Run, load

__all__ = ["Run", "UsageError", "load", "main", "play", "run", "uniform"]


def uniform(obs: Any, key: Any) -> None:
    """The rule that plays any legal action, as every rule does where it returns None."""
