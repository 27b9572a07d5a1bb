"""What the Python function of a callback computes with, since no trace can see inside it."""

import collections
import contextlib
import copyreg
import functools
import hashlib
import io
import os
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import jax
import numpy as np

from sweep.store.installed import OURS, is_installed

_TEXT = (type(None), bool, int, complex, str, range, jax.tree_util.PyTreeDef, np.dtype)
_CACHED = type(functools.cache(abs))
# These hold no data. A generator's state moves with every call, and so differs at every start.
_BY_TYPE = (
    *(random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator),
    *(type(threading.Lock()), type(threading.RLock()), threading.local, jax.core.Tracer),
    *(weakref.ref, jax.Device, types.GetSetDescriptorType),
)
# What `pickle` would save of these holds unset memory, or caches that fill as they are used.
_CONTENTS: dict[tuple[str, str], Callable[[Any], list[Any]]] = {
    ("pandas", "DataFrame"): lambda x: [x.index, x.columns, *(y.to_numpy() for _, y in x.items())],
    ("pandas", "Series"): lambda x: [x.index, x.name, x.to_numpy()],
    ("pandas", "Index"): lambda x: [x.to_numpy()],
    ("scipy", "UnivariateSpline"): lambda x: [x.get_knots(), x.get_coeffs(), x.ext],
    ("scipy", "Delaunay"): lambda x: [x.points, x.simplices],
    ("scipy", "cKDTree"): lambda x: [x.data, x.boxsize],
    ("scipy", "_spbase"): lambda x: [x.shape, (entries := x.tocoo()).coords, entries.data],
}


class Reach:
    """All that a function can reach: its code and text as `words`, and its numbers as `arrays`.

    An object is known by the state that `pickle` would save, though nothing is pickled. The types
    of those that have none are `uncompared`.
    """

    def __init__(self, function: Any) -> None:
        self.words, self.arrays, self.uncompared = list[Any](), list[Any](), set[str]()
        self._floats = list[float]()
        self._seen: dict[int, tuple[int, Any]] = {}  # with the object, so that no id is reused
        queue = collections.deque([function])
        while queue:
            members = self._visit(queue.popleft())
            self.words.append(len(members))
            queue.extend(members)
        self.arrays.append(np.array(self._floats))

    def _visit(self, value: Any) -> list[Any]:
        """Note what it is, and return its members."""
        if isinstance(value, float):
            self._floats.append(value)
            self.words.append("float")
        elif isinstance(value, PurePath | str) and os.path.isabs(value) and os.path.lexists(value):
            self.words.append(_file_name(value))
        elif isinstance(value, _TEXT):
            self.words.append(repr(value))
        elif isinstance(value, bytes | bytearray):
            self.words.append(hashlib.sha256(value).hexdigest())
        elif isinstance(value, _BY_TYPE) or _is_output(value):
            self.words.append(type(value).__name__)
        elif type(value) is tuple:  # Python shares equal ones as it likes
            return list(value)
        elif isinstance(value, jax.Array) or _is_plain_array(value):
            self.arrays.append(value)
            self.words.append("array")
        elif id(value) in self._seen:
            self.words.append(f"as {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self.words.append(type(value).__name__)
            return self._members(value)
        return []

    def _members(self, value: Any) -> list[Any]:
        if type(value) is list:
            return list(value)
        if type(value) in (dict, types.MappingProxyType):
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, types.FunctionType):
            return _of_function(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, type):
            return _of_class(value)
        if isinstance(value, classmethod | staticmethod | jax.stages.Wrapped | _CACHED):
            return [value.__wrapped__]  # type: ignore[union-attr]
        # Any class may fail here in a way of its own.
        with contextlib.suppress(Exception):
            return _state(value)
        with contextlib.suppress(Exception):
            if hasattr(value, "__array__"):  # such as a data set in an open HDF5 file
                return [np.asarray(value)]
        self.uncompared.add(f"{type(value).__module__}.{type(value).__name__}")
        return []


def _is_plain_array(value: Any) -> bool:
    is_whole = type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)
    return is_whole and value.dtype.kind in "biufcmM"


def _file_name(path: PurePath | str) -> str:
    """A project may move, and what its files hold is checked by their hashes."""
    return "folder" if os.path.isdir(path) else os.path.basename(path)


def _is_output(value: Any) -> bool:
    if not isinstance(value, io.IOBase):
        return False
    return value in (sys.stdout, sys.stderr) or str(getattr(value, "mode", "r"))[0] in "wax"


def _state(value: Any) -> list[Any]:
    for kind in type(value).__mro__:
        if contents := _CONTENTS.get((kind.__module__.partition(".")[0], kind.__name__)):
            return contents(value)
    reduce = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # it is known by that name
        return [reduced]
    return [*reduced[:3], *(tuple(items or ()) for items in reduced[3:5])]


def _of_class(kind: type) -> list[Any]:
    """An installed one is known by its name."""
    module = sys.modules.get(kind.__module__)
    if module and not _is_users(vars(module)):
        return [kind.__qualname__]
    own = [
        (name, value)
        for name, value in vars(kind).items()
        if isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_"))
    ]
    return [kind.__bases__, own]


def _of_function(function: types.FunctionType) -> list[Any]:
    """An installed one is known by its name, and one that it made also by what that encloses."""
    enclosed = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # nothing has been put in it yet
            enclosed.append(cell.cell_contents)
    if not _is_users(function.__globals__):
        home = getattr(sys.modules.get(function.__module__), "__dict__", {})
        is_exported = home.get(function.__name__) is function and not _is_users(home)
        return [
            function.__name__,
            function.__code__.co_qualname,
            *(() if is_exported else enclosed),
        ]
    names = sorted(_names(function.__code__))
    reached = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [x for x in (*reached, *enclosed) if isinstance(x, types.ModuleType)]
    for module in modules:  # which grows by the modules inside a package
        if _is_users(vars(module)):
            own = [vars(module)[name] for name in names if name in vars(module)]
            modules += [x for x in own if isinstance(x, types.ModuleType) and x not in modules]
            reached += own
    return [function.__code__, function.__defaults__, function.__kwdefaults__, enclosed, reached]


def _is_users(module: Mapping[str, Any]) -> bool:
    """Ours must read alike whether it is installed, a clone, or a run folder's copy."""
    name = str(module.get("__name__"))
    package = name.partition(".")[0]
    if package in OURS:
        has_memos = name.startswith(("envs.registry", "envs.reading"))  # of this process's runs
        return package in ("algos", "envs") and not has_memos
    if file := module.get("__file__"):
        return not is_installed(file)
    return package not in sys.stdlib_module_names


def _names(code: types.CodeType) -> set[str]:
    inner = [_names(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return set(code.co_names).union(*inner)
