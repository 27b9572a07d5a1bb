"""Single matrix products that can move fewer bytes."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from sweep.card.graph import Graph, is_plain_product

LEAST_CAST_BYTES = 2**22  # of a matrix over all seeds; a smaller one costs only its launch
MOST_TERMS = 6


def casts(constants: Sequence[Any], seeds: int) -> dict[int, tuple[jax.Array, jax.Array]]:
    """A loop's large matrices in float16, with their units, by id. XLA drops those unused."""
    found = {}
    for matrix in constants:
        is_matrix = getattr(matrix, "ndim", 0) == 2 and matrix.dtype == jnp.float32
        if is_matrix and seeds * 4 * matrix.size >= LEAST_CAST_BYTES:
            unit = jnp.maximum(jnp.abs(matrix).max(), 1e-30)
            half = (matrix / unit).astype(jnp.float16)
            # Without the barrier, XLA would cast it again inside each product.
            found[id(matrix)] = jax.lax.optimization_barrier(half), unit
    return found


def follows_tanh(graph: Graph, step: core.JaxprEqn) -> bool:
    """Whether it is a product whose left side is bounded, and so fits in float16."""
    return is_plain_product(step) and _is_float32(step) and graph.maker(step.invars[0], "tanh")


def in_half(x: jax.Array, matrix: jax.Array, unit: jax.Array) -> jax.Array:
    return unit * jnp.matmul(x.astype(jnp.float16), matrix, preferred_element_type=jnp.float32)


def is_thin(step: core.JaxprEqn) -> bool:
    """Whether it is a product that sums only a few terms."""
    if step.primitive.name != "dot_general" or step.params["precision"] is not None:
        return False
    (summed, _), _ = step.params["dimension_numbers"]
    left: Any = step.invars[0].aval
    return _is_float32(step) and len(summed) == 1 and 0 < left.shape[summed[0]] <= MOST_TERMS


def term_by_term(step: core.JaxprEqn, left: jax.Array, right: jax.Array) -> jax.Array:
    """As multiplications and additions, which share a kernel with what reads them."""
    ((left_axis,), (right_axis,)), (left_batch, right_batch) = step.params["dimension_numbers"]
    left_batch = [axis - (axis > left_axis) for axis in left_batch]
    right_batch = [axis - (axis > right_axis) for axis in right_batch]
    outer = ((), ()), (left_batch, right_batch)
    pairs = zip(jnp.unstack(left, axis=left_axis), jnp.unstack(right, axis=right_axis), strict=True)
    return functools.reduce(operator.add, (jax.lax.dot_general(*pair, outer) for pair in pairs))


def _is_float32(step: Any) -> bool:
    return all(x.aval.dtype == jnp.float32 for x in (*step.invars, *step.outvars))
