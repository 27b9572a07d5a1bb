"""An optimiser's flat vectors, kept as their leaves.

`optax.flatten` compiles sooner, but joining the gradients and splitting the changes moves all the
weights twice more at each step. A vector's pieces are a tuple here, so that loops can carry them.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

LEAST_BYTES = 2**23  # of a vector over all seeds; under that, the launches saved are worth more
ELEMENTWISE = {
    *"add sub mul div neg abs sign max min sqrt rsqrt square integer_pow".split(),  # noqa: SIM905
    *"select_n lt le gt ge eq ne convert_element_type copy".split(),  # noqa: SIM905
}


def all_steps(program: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for step in program.eqns:
        yield step
        for inner in core.jaxprs_in_params(step.params):
            yield from all_steps(inner)


class Leaves:
    """The large vectors that a program splits, each known by its length."""

    def __init__(self, program: core.Jaxpr, seeds: int) -> None:
        steps: list[Any] = [*all_steps(program)]
        reshaped = {id(x.invars[0]): x.outvars[0] for x in steps if x.primitive.name == "reshape"}
        self._shapes = {}
        for step in (x for x in steps if x.primitive.name == "split"):
            whole = step.invars[0].aval
            if whole.ndim == 1 and seeds * whole.size * whole.dtype.itemsize >= LEAST_BYTES:
                self._shapes[whole.shape] = [
                    reshaped.get(id(x), x).aval.shape for x in step.outvars
                ]

    def split(self, value: Any) -> Any:
        """XLA cancels this against a join."""
        if not (shapes := self._shapes.get(getattr(value, "shape", None))):
            return value
        pieces = jax.lax.split(value, [*map(math.prod, shapes)])
        return tuple(map(jnp.reshape, pieces, shapes))

    def piecewise(self, step: core.JaxprEqn, operands: list[Any]) -> list[Any] | None:
        """The step's results, if it can be taken a piece at a time."""
        counts = [len(x) for x in operands if isinstance(x, tuple)]
        if not counts:
            return None
        if step.primitive.name == "reduce_sum" and step.params["axes"]:
            return [sum(piece.sum(dtype=piece.dtype) for piece in operands[0])]
        if step.primitive.name not in ELEMENTWISE:
            return None
        if any(np.ndim(x) for x in operands if not isinstance(x, tuple)):
            return None
        columns = [x if isinstance(x, tuple) else [x] * counts[0] for x in operands]
        pieces = zip(*columns, strict=True)
        return [tuple(step.primitive.bind(*own, **step.params) for own in pieces)]


def joined(value: Any) -> Any:
    return jnp.concatenate([*map(jnp.ravel, value)]) if isinstance(value, tuple) else value
