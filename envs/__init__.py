"""JAX-native environments, `make`, which finds one by name, and `Task`, which reads any."""

import importlib.util
import sys

from envs.errors import UnknownEnvironment
from envs.reading.task import Task
from envs.registry import NAMES, make

__all__ = ["NAMES", "Task", "UnknownEnvironment", "make"]

# Python looks beside a copied algorithm first, and importing a user's own sweep.py would run it.
if (_sweep := importlib.util.find_spec("sweep")) and not _sweep.submodule_search_locations:
    sys.exit(f"error: {_sweep.origin} hides purepg's sweep; rename it")
