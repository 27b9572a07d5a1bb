"""What a run is: its programs, traced once, and one digest of them and their constants.

The digest sees what no copy of the source can, such as data from a file or a value set in a
notebook. It ignores names, comments and code that has no effect.
"""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from sweep.store import files


class Traced:
    """A function traced on some shapes. Calling it runs that trace, and none of its Python."""

    def __init__(self, function: Callable, *shapes: Any) -> None:
        self.program, outputs = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*shapes)
        self.shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs)

    def __call__(self, *arguments: Any) -> Any:
        leaves = core.jaxpr_as_fun(self.program)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)

    def digest(self, inputs: list[str] | None = None) -> str:
        """`inputs` names the leaves of its arguments, which are otherwise known by their places."""
        return files.digest((_of_program(self.program, {}, inputs), [*named_leaves(self.shapes)]))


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


def _of_program(closed: Any, seen: dict[int, str], inputs: list[str] | None = None) -> str:
    """Each value is known by how it is computed, so the order of the steps does not matter."""
    program = getattr(closed, "jaxpr", closed)
    variables, constants = [*program.invars, *program.constvars], getattr(closed, "consts", ())
    known = {x: str(index) for index, x in enumerate(variables)}
    known |= dict(zip(program.invars, inputs or (), strict=False))
    known |= {x: _of_constant(c) for x, c in zip(program.constvars, constants, strict=False)}

    def read(x: Any) -> str:
        own = _of_constant(x.val) if isinstance(x, core.Literal) else known[x]
        return f"{own}{getattr(x.aval, 'shape', '')}{getattr(x.aval, 'dtype', '')}"

    def option(x: Any) -> str:
        if isinstance(x, core.ClosedJaxpr | core.Jaxpr):
            return seen.get(id(x)) or seen.setdefault(id(x), _of_program(x, seen))
        if isinstance(x, np.ndarray | jax.Array):
            return _of_constant(x)
        return "" if callable(x) else re.sub(" at 0x[0-9a-f]+", "", repr(x))

    for step in program.eqns:
        options = {k: [*map(option, jax.tree.leaves(x))] for k, x in sorted(step.params.items())}
        operands = [*map(read, step.invars)]
        made = files.digest((step.primitive.name, options | {"name": None}, operands))
        known |= {x: f"{made}.{index}" for index, x in enumerate(step.outvars)}
    return files.digest(tuple(map(read, program.outvars)))


def _of_constant(value: Any) -> str:
    return files.digest(as_array(value).tobytes().hex().encode())
