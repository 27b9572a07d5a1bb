"""Finding a convolution that is written as a product over patches, and giving it to cuDNN."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

import common
from sweep.card.graph import Block, Graph

LEAST_PATCH_BYTES = 2**24  # of one seed; under that, one launch for all the seeds is quicker
SEEDS_UNROLLED = 4


def find(graph: Graph, last: core.JaxprEqn) -> Block | None:
    """The large convolution that ends in this product, if one does."""
    patches: Any = last.invars[0]
    joining = graph.maker(patches, "concatenate")
    slicing = joining and graph.maker(joining.invars[0], "slice")
    if not slicing or patches.aval.ndim < 4:
        return None
    images, matrix = slicing.invars[0], last.invars[1]
    span = math.isqrt(len(joining.invars))
    is_large = patches.aval.size * patches.aval.dtype.itemsize >= LEAST_PATCH_BYTES
    if not is_large or span**2 * images.aval.shape[-1] != patches.aval.shape[-1]:
        return None
    if span > min(images.aval.shape[-3:-1]):
        return None
    plain = functools.partial(common.product_over_patches, span)
    return Block([images, matrix], last, plain, forward, backward)


def _convolve(images: jax.Array, matrix: jax.Array) -> jax.Array:
    channels = images.shape[-1]
    span = math.isqrt(len(matrix) // channels)
    filters = matrix.reshape(span, span, channels, -1)
    layout = "NHWC", "HWIO", "NHWC"
    batch = images.reshape(-1, *images.shape[-3:])
    y = jax.lax.conv_general_dilated(batch, filters, (1, 1), "VALID", dimension_numbers=layout)
    return y.reshape(*images.shape[:-3], *y.shape[1:])


def _seed_by_seed(function: Callable, *arguments: jax.Array) -> Any:
    """`vmap` would make a grouped convolution, which loses cuDNN's quick kernels."""
    each = jax.custom_batching.custom_vmap(function)

    @each.def_vmap
    def _(seeds: int, is_batched: list[bool], *arrays: jax.Array) -> tuple[Any, Any]:
        def one_seed(seed: Any) -> Any:
            pairs = zip(arrays, is_batched, strict=True)
            return function(*(x[seed] if has_seeds else x for x, has_seeds in pairs))

        if seeds <= SEEDS_UNROLLED:
            results = jax.tree.map(lambda *x: jnp.stack(x), *map(one_seed, range(seeds)))
        else:
            results = jax.lax.map(one_seed, jnp.arange(seeds))
        return results, jax.tree.map(lambda _: True, results)

    return each(*arguments)


def forward(images: jax.Array, matrix: jax.Array) -> jax.Array:
    return _seed_by_seed(_convolve, images, matrix)


def backward(with_dx: bool, dy: jax.Array, images: jax.Array, matrix: jax.Array) -> list[Any]:
    def gradients(dy: jax.Array, *inputs: jax.Array) -> list[Any]:
        by_images, by_matrix = jax.vjp(_convolve, *inputs)[1](dy)
        return [by_images if with_dx else None, by_matrix]

    return _seed_by_seed(gradients, dy, images, matrix)
