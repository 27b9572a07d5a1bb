"""JAX-native environments, `make`, which finds one by name, and `Task`, which reads any."""

from envs.errors import UnknownEnvironment
from envs.registry import NAMES, make
from envs.task import Task

__all__ = ["NAMES", "Task", "UnknownEnvironment", "make"]
