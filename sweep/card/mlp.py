"""Finding an MLP with two tanh layers, feeding it to the kernels, and checking what they give."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from sweep.card.graph import Block, Graph, is_plain_product

# Where the kernels were found right on an H100, and quicker than XLA.
WIDTHS = (64, 128)
MOST_FEATURES = 200
MOST_OUTPUTS = 20
LEAST_ROWS = 64
LEAST_SEEDS = 64
ROWS_FOR_A_SEED = 8  # one block takes a seed's rows in turn, so many rows need many seeds

LARGEST = 2.0**15  # of what float16 is given
MOST_UNIT = 2.0**10
SLOPE_TOTAL = 2.0**7
TOLERANCE = 0.01  # of an array's largest entry; rounding gives a tenth of this


class Shape(NamedTuple):
    rows: int
    features: int
    width: int
    outputs: int

    def suits(self, seeds: int) -> bool:
        is_tried = self.width in WIDTHS and self.features <= MOST_FEATURES
        is_tried &= self.outputs <= MOST_OUTPUTS
        fills_the_card = seeds >= LEAST_SEEDS and LEAST_ROWS <= self.rows <= ROWS_FOR_A_SEED * seeds
        return is_tried and fills_the_card


class Kernel(NamedTuple):
    """All that decides what is compiled."""

    shape: Shape
    is_backward: bool
    with_dx: bool = False


def plain(x: Any, w1: Any, b1: Any, w2: Any, b2: Any, w3: Any) -> jax.Array:
    """What is looked for. A bias has as many axes as x, and the last is left to the program."""
    return jnp.tanh(jnp.tanh(x @ w1 + b1) @ w2 + b2) @ w3


def find(graph: Graph, last: core.JaxprEqn) -> tuple[Block, Shape] | None:
    """The MLP that ends in this product, if one does."""
    inputs: list[Any] = [*last.invars]
    for _ in range(2):
        activation = graph.maker(inputs[0], "tanh")
        total = activation and graph.maker(activation.invars[0], "add")
        product = total and graph.maker(total.invars[0], "dot_general")
        if not (product and is_plain_product(product)):
            return None
        inputs[:1] = [*product.invars, total.invars[1]]

    x, w1, b1, w2, b2, w3 = (variable.aval.shape for variable in inputs)
    width = w1[1]
    is_even = w2 == (width, width) and b1 == b2 == (1,) * (len(x) - 1) + (width,)
    if not is_even or any(variable.aval.dtype != jnp.float32 for variable in inputs):
        return None
    shape = Shape(math.prod(x[:-1]), x[-1], width, w3[1])
    return Block(inputs, last, plain, forward, backward), shape


class _Operands(NamedTuple):
    arrays: tuple[jax.Array, ...]  # as the kernels take them
    units: jax.Array  # that each feature was divided by
    last_unit: jax.Array  # and w3


def _operands(x: Any, w1: Any, b1: Any, w2: Any, b2: Any, w3: Any) -> _Operands:
    """Scaled into float16's range, and padded to whole tiles.

    A large feature is divided by a unit that its weights are multiplied by, which changes nothing.
    A row that is still too large, with an entry over 3·10⁷, saturates every tanh. So it is shrunk
    as a whole, which keeps their signs and leaves the other rows alone.
    """
    from sweep.card.kernels import TILE

    x = x.reshape(-1, len(w1))
    sizes = jnp.where(jnp.isnan(x), 0, jnp.abs(x))  # a NaN spoils its own row only
    units = jnp.clip(sizes.max(0) / LARGEST, 1, MOST_UNIT)
    shrinking = jnp.maximum(sizes.max(1, keepdims=True) / (LARGEST * MOST_UNIT), 1)
    x = jnp.column_stack([x / units / shrinking, jnp.ones(len(x), x.dtype)])
    w1 = jnp.vstack([w1 * units[:, None], b1.ravel()]).clip(-LARGEST, LARGEST)
    last_unit = _never_zero(jnp.abs(w3).max())
    arrays = _padded(x, TILE), _padded(w1.T), w2, b2.ravel(), _padded(w3 / last_unit)
    return _Operands(arrays, units, last_unit)


def _padded(matrix: jax.Array, rows: int = 1) -> jax.Array:
    padding = [(0, -len(matrix) % rows), (0, -matrix.shape[1] % 16)]
    return jnp.pad(matrix, padding).astype(jnp.float16)


def _never_zero(size: jax.Array) -> jax.Array:
    return jnp.maximum(size, 1e-30)


def forward(x: Any, *weights: Any) -> jax.Array:
    from sweep.card import kernels  # late, since it needs jax 0.11

    operands = _operands(x, *weights)
    rows, outputs = math.prod(x.shape[:-1]), weights[-1].shape[1]
    y = kernels.forward(*operands.arrays)[:rows, :outputs]
    return operands.last_unit * y.reshape(*x.shape[:-1], outputs)


def backward(with_dx: bool, dy: Any, x: Any, *weights: Any) -> list[Any]:
    from sweep.card import kernels

    operands = _operands(x, *weights)
    dy = dy.reshape(-1, dy.shape[-1])
    # With this total, and no weight of w3 over 1, no sum over the rows can overflow.
    slope_unit = _never_zero(jnp.abs(dy).sum()) / SLOPE_TOTAL
    slopes = _padded(dy / slope_unit, kernels.TILE)
    results = kernels.backward(with_dx, slopes, *operands.arrays)
    dw1, dw2, db2, dw3, *dx = (result.astype(jnp.float32) for result in results)

    unit, features, bias_shape = slope_unit * operands.last_unit, x.shape[-1], weights[1].shape
    return [
        (unit * dx[0][: len(dy), :features] / operands.units).reshape(x.shape) if dx else None,
        (unit * dw1[:, :features] * operands.units).T,
        unit * dw1[:, features].reshape(bias_shape),
        unit * dw2,
        unit * db2[:, features].reshape(bias_shape),
        slope_unit * dw3[:, : dy.shape[1]],
    ]


def examples(shape: Shape, seeds: int = 2) -> list[np.ndarray]:
    """Random values of dy and of the inputs, for so many seeds."""
    rows, features, width, outputs = shape
    weights = [(features, width), (1, width), (width, width), (1, width), (width, outputs)]
    draw = np.random.default_rng(0).standard_normal
    batches = [draw((seeds, rows, outputs), np.float32), draw((seeds, rows, features), np.float32)]
    return batches + [draw((seeds, *size), np.float32) / size[0] ** 0.5 for size in weights]


def disagreement(kernel: Kernel) -> Callable:
    """Of `examples`: how far each result is from the plain one, over its largest entry."""

    def one_seed(dy: jax.Array, *inputs: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            y, back = jax.vjp(plain, *inputs)
            wanted = back(dy) if kernel.is_backward else [y]
        found = backward(kernel.with_dx, dy, *inputs) if kernel.is_backward else [forward(*inputs)]
        pairs = [(a, b) for a, b in zip(found, wanted, strict=True) if a is not None]
        return jnp.array([jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in pairs])

    return jax.vmap(one_seed)
