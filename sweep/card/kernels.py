"""An MLP with two tanh layers as two Mosaic GPU kernels, for a Hopper card and jax 0.11.

One block serves one seed, and takes its rows a tile at a time. No activation reaches the card's
memory: the backward kernel computes them again. Products take float16, which has TF32's ten bits,
and add in float32. `mlp.py` scales and pads the operands, which are:

    x [rows, features], whose last real column is of ones, so that w1 holds the first bias
    w1 [width, features], w2 [width, width], b2 [width], w3 [width, outputs], dy [rows, outputs]
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

HALF = jnp.float16
TILE = 64  # rows, which is what one product of the matrix units takes


def forward(x: jax.Array, w1: jax.Array, w2: jax.Array, b2: jax.Array, w3: jax.Array) -> jax.Array:
    """The outputs [rows, outputs], before their bias."""
    y = jax.ShapeDtypeStruct((len(x), w3.shape[1]), jnp.float32)
    return _kernel(_forward, y, [w1.shape, w2.shape, w3.shape])(x, w1, w2, b2, w3)


def backward(with_dx: bool, dy: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    """The gradients of w1, w2, b2 (in the column of x's ones) and w3, and perhaps that of x.

    Those that tanh bounds are written in float16, since Adam then reads half as much.
    """
    x, w1, w2, _, w3 = operands
    gradients = [jax.ShapeDtypeStruct(w1.shape, jnp.float32)]
    gradients += [jax.ShapeDtypeStruct(like.shape, HALF) for like in (w2, w1, w3)]
    gradients += [jax.ShapeDtypeStruct(x.shape, jnp.float32)] if with_dx else []
    tiles = [(TILE, x.shape[1]), (TILE, dy.shape[1]), (TILE, len(w2)), (TILE, len(w2))]
    kernel = _kernel(_backward, gradients, [w1.shape, w2.shape, w3.shape, *tiles])
    return kernel(dy, *operands)


def _kernel(body: Any, results: Any, shared_shapes: list[tuple[int, ...]]) -> Any:
    layout = plgpu.TilingTransform((8, 16)), plgpu.SwizzleTransform(32)
    shared = [plgpu.SMEM(shape, HALF, transforms=layout) for shape in shared_shapes]
    # With a warpgroup's semantics, Mosaic cannot infer these kernels' layouts.
    by_lane = plgpu.LoweringSemantics.Lane
    options = plgpu.CompilerParams(approx_math=True, lowering_semantics=by_lane)
    return plgpu.kernel(body, out_type=results, scratch_types=shared, compiler_params=options)


def _forward(x: Any, w1: Any, w2: Any, b2: Any, w3: Any, y: Any, *weights: Any) -> None:
    _share(weights, [_load(w1), _load(w2), _load(w3)])
    own_w1, own_w2, own_w3 = weights
    bias = _load(b2)

    @pl.loop(0, x.shape[0] // TILE)
    def _(tile: Any) -> None:
        rows = pl.ds(tile * TILE, TILE)
        _, h2 = _hidden(_load(x.at[rows]), own_w1, own_w2, bias)
        y[rows] = _product(h2.astype(HALF), own_w3)


def _backward(dy: Any, x: Any, w1: Any, w2: Any, b2: Any, w3: Any, *rest: Any) -> None:
    gradients, dx = rest[:4], rest[4:-7]
    own_w1, own_w2, own_w3, own_x, own_dy, left, right = rest[-7:]
    _share([own_w1, own_w2, own_w3], [_load(w1), _load(w2), _load(w3)])
    bias = _load(b2)
    zeros = [jnp.zeros(gradient.shape, jnp.float32) for gradient in gradients]
    zeros = [plgpu.layout_cast(zero, plgpu.Layout.WGMMA) for zero in zeros]

    @pl.loop(0, x.shape[0] // TILE, init_carry=tuple(zeros))
    def sums(tile: Any, so_far: tuple) -> tuple:
        rows = pl.ds(tile * TILE, TILE)
        inputs, slopes = _load(x.at[rows]), _load(dy.at[rows])
        h1, h2 = _hidden(inputs, own_w1, own_w2, bias)
        dz2 = (_product(slopes, own_w3.T) * (1 - h2 * h2)).astype(HALF)
        dz1 = (_product(dz2, own_w2.T) * (1 - h1 * h1)).astype(HALF)
        if dx:
            dx[0][rows] = _product(dz1, own_w1)

        # A sum over the rows transposes its operands, which only shared memory can do.
        dw1, dw2, db2, dw3 = so_far
        _share([own_x, own_dy, left, right], [inputs, slopes, h1, dz2])
        dw2 += _product(left.T, right)
        db2 += _product(right.T, own_x)
        _share([left, right], [dz1, h2])
        dw1 += _product(left.T, own_x)
        dw3 += _product(right.T, own_dy)
        return dw1, dw2, db2, dw3

    for gradient, total in zip(gradients, sums, strict=True):
        gradient[...] = total.astype(gradient.dtype)


def _hidden(x: jax.Array, w1: Any, w2: Any, b2: jax.Array) -> tuple[jax.Array, jax.Array]:
    h1 = jnp.tanh(_product(x, w1.T))
    bias = jax.lax.broadcast_in_dim(b2, h1.shape, (1,))
    return h1, jnp.tanh(_product(h1.astype(HALF), w2) + bias)


def _product(left: Any, right: Any) -> jax.Array:
    """`right` must be in shared memory."""

    def multiply(total: Any) -> jax.Array:
        plgpu.wgmma(total, left, right)
        return total[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def _share(places: Any, values: list[jax.Array]) -> None:
    for place, value in zip(places, values, strict=True):
        place[...] = value.astype(HALF)
    plgpu.commit_smem()


def _load(place: Any) -> jax.Array:
    """A matrix as the products take it, or a bias as one of its rows."""
    layout = plgpu.Layout.WGMMA if len(place.shape) == 2 else plgpu.Layout.WGMMA.reduce(0)
    return plgpu.load(place, layout=layout, optimized=False)  # type: ignore[call-arg]  # jax 0.10
