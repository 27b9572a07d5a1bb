"""What a run is: its programs, traced once, and one digest of them and their constants.

The digest sees what no copy of the source can, such as data from a file or a value set in a
notebook. It ignores names, comments, code that has no effect, and how a program is made fast.
"""

import collections
import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.extend import core, linear_util

import envs
from sweep.store import callbacks, constants, files
from sweep.store.constants import Constant

# Options of an operation that name it, or say only where and how it is compiled.
_IGNORED = {
    *("name", "origin", "debug", "debug_info", "name_and_src_info", "metadata"),
    *("unroll", "inline", "compiler_options_kvs", "devices", "srcs"),
}
_PLAIN = (int, float, str, type(None), np.dtype, np.generic)


class Digest(str):
    """A hash of the operations, and one of the constants, as `OPERATIONS:CONSTANTS`.

    Equal text is the same program to the last bit, and `agree` also forgives rounding. It has its
    constants at hand if it was just traced, and otherwise looks for them in its run folder.
    """

    run: Path | None = None
    uncompared: frozenset[str] = frozenset()  # types of objects in callbacks that show no values

    @classmethod
    def of(cls, operations: Any, own: list[Constant], uncompared: Iterable[str]) -> Self:
        digest = cls(f"{files.digest(operations)}:{files.digest([x[:-1] for x in own])}")
        digest.constants, digest.uncompared = own, frozenset(uncompared)
        return digest

    @classmethod
    def of_all(cls, parts: list[Self]) -> Self:
        own = [constant for part in parts for constant in part.constants or ()]
        uncompared = (name for part in parts for name in part.uncompared)
        return cls.of([part.operations for part in parts], own, uncompared)

    @classmethod
    def stored(cls, text: str, run: Path) -> Self:
        digest = cls(text)
        digest.run = run
        return digest

    def __str__(self) -> Self:
        return self

    @property
    def operations(self) -> str:
        return self.partition(":")[0]

    @functools.cached_property
    def constants(self) -> list[Constant] | None:
        return constants.read(self.run, self.partition(":")[2]) if self.run else None

    def store(self, run: Path) -> None:
        if not self.run and self.constants is not None:
            constants.write(run, self.partition(":")[2], self.constants)

    def change_to(self, now: Self) -> str:
        """How its constants differ by more than rounding, as far as they can be compared."""
        if self == now or self.constants is None or now.constants is None:
            return ""
        compare = (
            constants.change if self.operations == now.operations else constants.replaced_table
        )
        return compare(self.constants, now.constants)


def agree(one: str, other: str) -> bool:
    """Whether two digests are of one program, but for the last bits of each constant."""
    if one == other or not (isinstance(one, Digest) and isinstance(other, Digest)):
        return one == other
    if one.operations != other.operations or one.constants is None or other.constants is None:
        return False
    return not one.change_to(other)


class Traced:
    """A function traced on some shapes. Calling it runs that trace, and none of its Python."""

    def __init__(self, function: Callable, *shapes: Any) -> None:
        self.program, outputs = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*shapes)
        self.shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs)

    def __call__(self, *arguments: Any) -> Any:
        leaves = core.jaxpr_as_fun(self.program)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)

    def digest(self, inputs: Sequence[str] = ()) -> Digest:
        """`inputs` names the leaves of its arguments, which are otherwise known by their places."""
        reader = _Reader()
        operations, arrays = reader.program(self.program, inputs)
        outputs = [*named_leaves(self.shapes)]
        return Digest.of((operations, outputs), _as_constants(arrays), reader.uncompared)


def environment_digest(env: Any, params: Any) -> Digest:
    """Of a reset and a step, so that a report can tell if two methods met one task."""
    with contextlib.suppress(ValueError):  # an algorithm's wrapper may be what makes it readable
        task, key = envs.Task(env, params, "mlp", heads=True), jax.eval_shape(jax.random.key, 0)
        traced = Traced(lambda *x: task.step(x[0], task.reset(x[0]), x[1]), key, task.any_action)
        return traced.digest()
    return Digest()


def named_leaves(tree: Any, is_leaf: Any = None) -> dict[str, Any]:
    return {name_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def name_of(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def as_array(leaf: Any) -> np.ndarray:
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def joined(trees: list[Any]) -> Any:
    """Trees of some rows each, as one on the host. A key becomes its data."""
    return jax.tree.map(lambda *parts: np.concatenate([*map(as_array, parts)]), *trees)


class _Result(NamedTuple):
    """A value that a program computes, by the places of its step and of it among the results."""

    step: int
    place: int


class _Reader:
    """Writes programs out as text, and lists their constants in the order of that text."""

    def __init__(self) -> None:
        self.uncompared = set[str]()
        self._programs: dict[int, tuple[str, list[np.ndarray]]] = {}
        self._arrays: dict[int, np.ndarray] = {}

    def program(self, closed: Any, inputs: Sequence[str] = ()) -> tuple[str, list[np.ndarray]]:
        """It is read back from its results, so the order of its steps does not matter."""
        program = getattr(closed, "jaxpr", closed)
        operands, results = _sources(closed, inputs)
        needed, numbers = list[int](), dict[int, int]()
        arrays: list[np.ndarray] = []

        def operand(source: Any) -> str:
            if isinstance(source, _Result):
                if source.step not in numbers:
                    numbers[source.step] = len(needed)
                    needed.append(source.step)
                return f"{numbers[source.step]}.{source.place}"
            return source if isinstance(source, str) else self._constant(source, arrays)

        words = [*map(operand, results)]
        for index in needed:  # which grows meanwhile
            step = program.eqns[index]
            words += ["\n", step.primitive.name, self._option(step.params, arrays)]
            words += map(operand, operands[index])
        return files.digest(" ".join(words).encode()), arrays

    def _constant(self, value: Any, arrays: list[np.ndarray]) -> str:
        if id(value) not in self._arrays:
            self._arrays[id(value)] = as_array(value[...] if isinstance(value, jax.Ref) else value)
        arrays.append(array := self._arrays[id(value)])
        return f"{_dtype_name(array.dtype)}{array.shape}"

    def _option(self, value: Any, arrays: list[np.ndarray]) -> str:
        if isinstance(value, _PLAIN):
            return str(value)
        if isinstance(value, tuple | list):
            return f"({','.join([self._option(x, arrays) for x in value])})"
        if isinstance(value, Mapping):
            own = sorted(value.keys() - _IGNORED, key=str)
            read = {"callback": self._callback}
            return ",".join([f"{x}={read.get(x, self._option)(value[x], arrays)}" for x in own])
        if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            if id(value) not in self._programs:
                self._programs[id(value)] = self.program(value)
            text, own = self._programs[id(value)]
            arrays += own
            return text
        if isinstance(value, np.ndarray | jax.Array):
            return self._constant(value, arrays)
        if callable(value) or isinstance(value, jax.sharding.Sharding | linear_util.WrappedFun):
            return ""
        if dataclasses.is_dataclass(value):  # a kernel's `repr` leaves out the programs in it
            fields = {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
            return f"{type(value).__name__}({self._option(fields, arrays)})"
        return re.sub(" at 0x[0-9a-f]+", "", repr(value))

    def _callback(self, function: Any, arrays: list[np.ndarray]) -> str:
        reach = callbacks.Reach(function)
        self.uncompared |= reach.uncompared
        own = [*map(as_array, reach.arrays)]
        arrays += own
        return files.digest((reach.words, [(x.dtype.name, x.shape) for x in own]))


def _sources(closed: Any, inputs: Sequence[str]) -> tuple[list[list], list]:
    """Each step's operands, and the results. Each is an input's name, a constant or a `_Result`."""
    program = getattr(closed, "jaxpr", closed)
    given = [*program.invars, *program.constvars]
    names = [*inputs, *range(len(inputs), len(given))]
    known: dict[Any, Any] = {
        x: f"<{name} {_kind(x.aval)}>" for x, name in zip(given, names, strict=True)
    }
    for x, value in zip(program.constvars, getattr(closed, "consts", ()), strict=False):
        if not isinstance(value, jax.core.Tracer):  # a kernel's parts are given those as operands
            known[x] = value

    def sources(variables: Iterable) -> list:
        return [x.val if isinstance(x, core.Literal) else known[x] for x in variables]

    operands = []
    for index, step in enumerate(program.eqns):
        operands.append(sources(step.invars))
        # A step that is given a reference may write to it.
        for place, x in enumerate([*step.outvars, *_references(step.invars)]):
            known[x] = _Result(index, place)
    return operands, sources([*program.outvars, *_references(given)])


def _references(variables: Iterable) -> list:
    return [x for x in variables if isinstance(x.aval, jax.ref.AbstractRef)]


def _kind(aval: Any) -> str:
    return f"{_dtype_name(getattr(aval, 'dtype', ''))}{getattr(aval, 'shape', '')}"


_dtype_name = functools.cache(str)  # NumPy works it out anew, slowly


def _as_constants(arrays: list[np.ndarray]) -> list[Constant]:
    """The tables in their order, and then the single numbers of each type together."""
    singles, tables = collections.defaultdict(list), {}
    for array in arrays:
        if array.size == 1 and array.dtype != jax.float0:
            singles[array.dtype].append(array.item())
        elif id(array) not in tables:
            tables[id(array)] = Constant.of(array)
    gathered = [Constant.of(np.array(own, dtype), False) for dtype, own in singles.items()]
    return [tables[id(array)] for array in arrays if id(array) in tables] + gathered
