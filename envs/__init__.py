"""JAX-native environments with gymnax's interface, and `make`, which finds one by name."""

from envs.registry import NAMES, UnknownEnvironment, make

__all__ = ["NAMES", "UnknownEnvironment", "make"]
