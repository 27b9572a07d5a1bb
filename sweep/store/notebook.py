"""Source text for what exists only in a notebook's cells, or in the script that calls `sweep.run`.

It is a best effort. Whoever uses it checks that the text traces as the objects do.
"""

import ast
import base64
import contextlib
import dis
import functools
import linecache
import sys
import types
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from sweep.store.digest import as_array

_HEADER = '''"""Recovered from a notebook or a script."""
import base64 as _base64
import functools as _functools
import zlib as _zlib
import jax as _jax
import numpy as _numpy
from math import inf, nan

def _rebuilt(kind, attributes):
    vars(made := object.__new__(kind)).update(attributes)
    return made
'''


def holds(value: Any) -> bool:
    """Whether a function, a class or an instance of one was defined there."""
    return getattr(value, "__module__", None) == "__main__"


def source(names: Mapping[str, Any], patches: Mapping[tuple[str, str], Any]) -> bytes:
    """A module that binds `names`, and sets the attributes of modules that `patches` names."""
    writer = _Writer()
    with contextlib.suppress(LookupError, AttributeError, TypeError, RecursionError):
        for (module, name), value in patches.items():
            writer.add(f"{writer.text(sys.modules[module])}.{name} = {writer.text(value)}")
        # Together, since the notebook may use one of these names for something else.
        writer.add(f"_parts = {writer.text(dict(names))}")
    return "\n".join([_HEADER, *writer.lines, ""]).encode()


class _Writer:
    def __init__(self) -> None:
        self.names = vars(sys.modules["__main__"])
        self.lines = dict[str, None]()
        self.begun = set[str]()
        cells = [x[2] for x in list(linecache.cache.values()) if len(x) == 4 and not x[1]]
        script = linecache.getlines(self.names.get("__file__", ""))
        texts = *cells, script, *self.names.get("In", ())
        self.history = [statement for text in texts for statement in _parsed(text)]

    def add(self, line: str) -> None:
        self.lines[line] = None

    def text(self, value: Any) -> str:
        """An expression for a value, once the lines that it needs have been added."""
        kind = type(value)
        if value is None or kind in (bool, int, float, str, bytes, range):
            return repr(value)
        if kind in (list, tuple):
            return f"{kind.__name__}([{', '.join(map(self.text, value))}])"
        if kind is dict:
            return f"dict({self.text([*value.items()])})"
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            array = _array_text(as_array(value))
            wrap = "random.wrap_key_data" if "key" in str(value.dtype) else "numpy.asarray"
            return f"_jax.{wrap}({array})" if isinstance(value, jax.Array) else array
        if kind is types.ModuleType:
            alias = "_" + value.__name__.replace(".", "_")
            self.add(f"import {value.__name__} as {alias}")
            return alias
        if isinstance(value, tuple):
            return f"{self.text(kind)}(*{self.text([*value])})"
        if kind is functools.partial:
            arguments = self.text([value.func, *value.args])
            return f"_functools.partial(*{arguments}, **{self.text(value.keywords)})"
        if not isinstance(value, type) and not hasattr(value, "__qualname__"):
            return f"_rebuilt({self.text(kind)}, {self.text(vars(value))})"
        return self._named(value)

    def _named(self, value: Any) -> str:
        """A function or a class: from its module, or else by the notebook's name for it."""
        modules = [sys.modules.get(value.__module__), *list(sys.modules.values())]
        for module in modules if not holds(value) else ():
            names = getattr(module, "__dict__", {})
            if names is not self.names and (found := [k for k, x in names.items() if x is value]):
                return f"{self.text(module)}.{found[0]}"
        for name in sorted(self.names, key=lambda name: name != value.__name__):
            if self.names[name] is value:
                self._define(name, by_value=False)
                return name
        code, cell = value.__code__, _parsed(linecache.getlines(value.__code__.co_filename))
        nodes = [x for statement in cell for x in ast.walk(statement) if isinstance(x, ast.Lambda)]
        return self._code([x for x in nodes if x.lineno == code.co_firstlineno][0])

    def _define(self, name: str, by_value: bool = True) -> None:
        """Bind a name of the notebook: to its value, or else by the last statement that did."""
        if name not in self.names or name in self.begun:
            return
        value = self.names[name]
        if by_value:
            with contextlib.suppress(LookupError, AttributeError, TypeError):
                text = self.text(value)
                return None if name in self.begun else self.add(f"{name} = {text}")
        self.begun.add(name)
        self.add(self._code([x for x in self.history if name in _bound(x)][-1]))

    def _code(self, node: ast.AST) -> str:
        text = ast.unparse(node)
        for name in sorted(_globals_read(compile(text, "<notebook>", "exec"))):
            self._define(name)
        return text


def _array_text(array: np.ndarray) -> str:
    """A large one as text of its bytes, since Python needs gigabytes to parse a million numbers."""
    if array.size <= 100:
        return f"_numpy.array({array.tolist()}, '{array.dtype}')[()]"
    packed = base64.b64encode(zlib.compress(array.tobytes()))
    content = f"bytearray(_zlib.decompress(_base64.b64decode({packed!r})))"
    return f"_numpy.frombuffer({content}, '{array.dtype}').reshape({array.shape})"


def _parsed(lines: Any) -> list[ast.stmt]:
    try:
        return ast.parse("".join(lines)).body
    except (SyntaxError, ValueError):
        return []


def _bound(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    nodes = ast.walk(statement) if isinstance(statement, ast.Assign | ast.AnnAssign) else ()
    return [x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]


def _globals_read(code: types.CodeType) -> set[str]:
    own = {x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_NAME", "LOAD_GLOBAL")}
    return own.union(*(_globals_read(x) for x in code.co_consts if isinstance(x, types.CodeType)))
