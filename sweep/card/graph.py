"""Finding, in a traced program, the steps that compute a given plain function and its gradient."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core


class Block(NamedTuple):
    """A function that ends in a matrix product, and a quicker way to compute it."""

    inputs: list[Any]  # the program's variables; all but the first are weights
    last: core.JaxprEqn  # the product
    plain: Callable  # of the inputs
    forward: Callable  # the same
    backward: Callable  # of (with_dx, dy, *inputs), to the gradient of each input


class Substitute(NamedTuple):
    """`function(*inputs)` gives `outputs`, of which None is one that the program has no use for."""

    function: Callable
    inputs: list[Any]
    outputs: list[Any]


class Graph:
    """A program with no dead steps, and who makes and reads each of its variables."""

    def __init__(self, program: core.Jaxpr) -> None:
        self.steps = program.eqns
        self._results = {id(x) for x in program.outvars}
        self._makers = {id(x): step for step in self.steps for x in step.outvars}
        self._readers = collections.defaultdict(list)
        for step in self.steps:
            for x in step.invars:
                self._readers[id(x)].append(step)

    def maker(self, variable: Any, operation: str) -> Any:
        """The step that makes it, if that is such an operation."""
        step = self._makers.get(id(variable))
        return step if step and step.primitive.name == operation else None

    def source(self, variable: Any, *operations: str) -> Any:
        """The first operand of its maker, of that one's maker, and so on, if they are these."""
        for operation in operations:
            step = self.maker(variable, operation)
            variable = step and step.invars[0]
        return variable

    def substitutes(self, block: Block) -> list[Substitute]:
        """For its value and any gradient. There are none if the program reads what is inside."""
        forward = Substitute(lambda *x: [block.forward(*x)], block.inputs, block.last.outvars)
        if self._find_whole(lambda *x: [block.plain(*x)], block.inputs) == forward.outputs:
            return [forward]

        def with_gradients(dy: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
            y, back = jax.vjp(block.plain, *inputs)
            return [y, *back(dy)]

        for dy in self._slopes(block.last):
            found = self._find_whole(with_gradients, [dy, *block.inputs])
            if found[:1] == forward.outputs:
                backward = functools.partial(block.backward, found[1] is not None)
                return [forward, Substitute(backward, [dy, *block.inputs], found[1:])]
        return []

    def _slopes(self, product: Any) -> list[Any]:
        """What may be the gradient of a product's result: it is multiplied by the same operand."""
        readers = self._readers[id(product.invars[0])]
        others: list[Any] = [
            step.invars[0] for step in readers if step.primitive.name == "dot_general"
        ]
        shape = product.outvars[0].aval.shape
        return [x for x in others if x is not product.invars[0] and x.aval.shape == shape]

    def _find_whole(self, function: Callable, inputs: Sequence[Any]) -> list[Any]:
        """Its results' variables, or None for each that is not computed. Empty if they leak."""
        shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in inputs]
        pattern = jax.make_jaxpr(function)(*shapes).jaxpr
        known = {id(x): own for x, own in zip(pattern.invars, inputs, strict=True)}
        found = {}
        for wanted in pattern.eqns:
            operands = [known.get(id(x), x) for x in wanted.invars]
            near = [step for x in operands for step in self._readers.get(id(x), [])]
            if step := next((x for x in near if _is_same(x, wanted, operands)), None):
                known |= zip(map(id, wanted.outvars), step.outvars, strict=True)
                found[id(step)] = step

        results = [known.get(id(x)) for x in pattern.outvars]
        inside = {id(x) for step in found.values() for x in step.outvars} - {*map(id, results)}
        readers = {id(step) for x in inside for step in self._readers[x]}
        return [] if inside & self._results or readers - found.keys() else results


def _is_same(step: core.JaxprEqn, wanted: core.JaxprEqn, operands: list[Any]) -> bool:
    if step.primitive is not wanted.primitive or len(step.invars) != len(operands):
        return False
    return all(map(_is_same_operand, step.invars, operands)) and step.params == wanted.params


def _is_same_operand(one: Any, other: Any) -> bool:
    if isinstance(one, core.Literal) and isinstance(other, core.Literal):
        return np.array_equal(one.val, other.val)
    return one is other


def is_plain_product(step: Any) -> bool:
    """Whether it is x·w for a matrix w, at the default precision."""
    if step.primitive.name != "dot_general" or step.params["precision"] is not None:
        return False
    x, w = (operand.aval for operand in step.invars)
    over_the_last_axis = (((x.ndim - 1,), (0,)), ((), ()))
    return w.ndim == 2 and step.params["dimension_numbers"] == over_the_last_axis
