"""What the Python function of a callback computes with, since no trace can see inside it."""

import dataclasses
import functools
import site
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


def parts(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Its code as bytes, and the numbers, arrays and text that it can reach."""
    seen = set() if seen is None else seen
    if isinstance(value, float | np.ndarray | np.generic | jax.Array):
        yield value
    elif value is None or isinstance(value, int | str | bytes):
        yield repr(value).encode()
    elif id(value) not in seen:
        for member in _members(value):
            yield from parts(member, seen | {id(value)})


def _members(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.FunctionType):
        return _of_function(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.ModuleType | type):
        return [value.__name__]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    methods = [x for x in vars(type(value)).values() if _is_users(x)]
    attributes = getattr(value, "__dict__", {}) if methods else {}
    return [getattr(value, "__name__", type(value).__name__), attributes, methods]


def _of_function(function: types.FunctionType) -> list[Any]:
    """An installed one is known by its name, and by what it wraps."""
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    if not _is_users(function):
        return [function.__qualname__, [x for x in enclosed if callable(x)]]
    names = sorted(_names(function.__code__))
    reached = [function.__globals__[name] for name in names if name in function.__globals__]
    for module in [x for x in reached if isinstance(x, types.ModuleType)]:
        if not (getattr(module, "__file__", None) or INSTALLED[0]).startswith(INSTALLED):
            reached += [vars(module)[name] for name in names if name in vars(module)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, enclosed, reached]


def _is_users(value: Any) -> bool:
    is_function = isinstance(value, types.FunctionType)
    return is_function and not value.__code__.co_filename.startswith((*INSTALLED, "<frozen"))


def _names(code: types.CodeType) -> set[str]:
    inner = [_names(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return set(code.co_names).union(*inner)
