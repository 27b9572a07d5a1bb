"""What a run is: its programs, traced once, and one digest of them and their constants.

The digest sees what no copy of the source can, such as data from a file or a value set in a
notebook. It ignores names, comments and code that has no effect. It has two parts: a hash of the
operations, and a weighted sum of the real constants, whose last bits differ from CPU to CPU.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from sweep.store import callbacks, files

ROUNDING = 1e-5  # how far the sum may move; a change in one number moves it by about its share


class Digest(NamedTuple):
    operations: str
    constants: float

    def __str__(self) -> str:
        return f"{self.operations}:{self.constants:.9f}"

    @classmethod
    def of_all(cls, parts: list[Self]) -> Self:
        weighted = (_weight(index) * part.constants for index, part in enumerate(parts))
        return cls(files.digest([part.operations for part in parts]), math.fsum(weighted))


def agree(one: str, other: str) -> bool:
    """Whether two digests are of one program, but for rounding in its constants."""
    operations, _, constants = one.partition(":")
    other_operations, _, other_constants = other.partition(":")
    if operations != other_operations:
        return False
    return constants == other_constants or abs(float(constants) - float(other_constants)) < ROUNDING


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
        program = _of_program(self.program, {}, inputs)
        outputs = files.digest((program.operations, [*named_leaves(self.shapes)]))
        return Digest(outputs, program.constants)


def named_leaves(tree: Any, is_leaf: Any = None) -> dict[str, Any]:
    return {name_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def name_of(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def as_array(leaf: Any) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", np.float32), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def joined(trees: list[Any]) -> Any:
    """Trees of some rows each, as one on the host. A key becomes its data."""
    return jax.tree.map(lambda *parts: np.concatenate([*map(as_array, parts)]), *trees)


def _of_program(closed: Any, seen: dict[int, Digest], inputs: Sequence[str] = ()) -> Digest:
    """Each value is known by how it is computed, so the order of the steps does not matter."""
    program = getattr(closed, "jaxpr", closed)
    known = {x: str(index) for index, x in enumerate([*program.invars, *program.constvars])}
    known |= dict(zip(program.invars, inputs, strict=False))
    constants = dict(zip(program.constvars, getattr(closed, "consts", ()), strict=False))

    def operand(x: Any) -> Digest:
        if isinstance(x, core.Literal) or x in constants:
            part = _of_constant(x.val if isinstance(x, core.Literal) else constants[x])
        else:
            part = Digest(known[x], 0.0)
        kind = f"{getattr(x.aval, 'shape', '')}{getattr(x.aval, 'dtype', '')}"
        return Digest(part.operations + kind, part.constants)

    def option(name: str, x: Any) -> Digest:
        if isinstance(x, core.ClosedJaxpr | core.Jaxpr):
            return seen.get(id(x)) or seen.setdefault(id(x), _of_program(x, seen))
        if isinstance(x, np.ndarray | jax.Array):
            return _of_constant(x)
        if name == "callback":
            return Digest.of_all([*map(_of_constant, callbacks.parts(x))])
        text = "" if callable(x) or name == "name" else re.sub(" at 0x[0-9a-f]+", "", repr(x))
        return Digest(f"{name}={text}", 0.0)

    terms = []
    for step in _needed(program):
        parts = [Digest(step.primitive.name, 0.0)]
        for name, value in sorted(step.params.items()):
            parts += [option(name, leaf) for leaf in jax.tree.leaves(value)]
        made = Digest.of_all(parts + [operand(x) for x in step.invars])
        if made.constants:
            terms.append(_weight(made.operations) * made.constants)
        for index, x in enumerate([*step.outvars, *_references(step.invars)]):
            known[x] = f"{made.operations}.{index}"
    results = Digest.of_all([*map(operand, [*program.outvars, *_references(program.invars)])])
    return Digest(results.operations, results.constants + math.fsum(terms))


def _needed(program: core.Jaxpr) -> list[core.JaxprEqn]:
    """The steps that a result depends on. One that is given a reference may write to it."""
    needed = {id(x) for x in (*program.outvars, *_references(program.invars))}
    steps = []
    for step in reversed(program.eqns):
        if any(id(x) in needed for x in (*step.outvars, *_references(step.invars))):
            needed.update(map(id, step.invars))
            steps.append(step)
    return steps[::-1]


def _references(variables: list) -> list:
    return [x for x in variables if isinstance(x.aval, jax.ref.AbstractRef)]


def _of_constant(value: Any) -> Digest:
    """Real numbers count by their size and their direction, and all else exactly."""
    array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else as_array(value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return Digest(files.digest(array.tobytes().hex().encode()), 0.0)
    numbers = array.astype(float).ravel()
    is_finite = np.isfinite(numbers)
    others = files.digest(np.where(is_finite, 0, np.nan_to_num(numbers, nan=1)).tobytes())
    numbers = np.where(is_finite, numbers, 0)
    if not (largest := np.abs(numbers).max(initial=0)):
        return Digest(f"zeros {others}", 0.0)
    numbers /= largest
    size = np.linalg.norm(numbers)
    waves = np.cos(np.arange(len(numbers)) ** 2 * 0.618)  # so that no two entries cancel
    return Digest(others, float(np.log(largest) + np.log(size) + waves @ numbers / size))


@functools.lru_cache(1024)
def _weight(name: Any) -> float:
    """Near 1, but not the same for all, so that constants that swap places change the sum."""
    return 0.8 + 0.4 * int(files.digest(name), 16) / 16**16
