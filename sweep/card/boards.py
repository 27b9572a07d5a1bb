"""Finding a board's convolution, and taking it for several cells of a row at once.

Neighbours share most of their patches, so one patch for five cells is under half the size of five.
Its weights form a band, whose zeros cost a card's matrix units nothing that matters.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from envs.reading.board_encoder import convolve_board
from sweep.card.graph import Block, Graph

MOST_CELLS = 7


def find(graph: Graph, last: core.JaxprEqn) -> Block | None:
    """The `convolve_board` that ends in this product, if one does."""
    patches = graph.maker(graph.source(last.invars[0], "reshape"), "concatenate")
    if not patches or len(patches.invars) != 4:
        return None
    steps = "slice", "optimization_barrier", "concatenate", "slice", "optimization_barrier"
    padded, constants = graph.source(patches.invars[0], *steps), patches.invars[3]
    if padded is None or constants.aval.ndim != 4 or _cells(constants.aval.shape[2]) == 1:
        return None
    inputs = [padded, constants, last.invars[1]]
    return Block(inputs, last, convolve_board, forward, backward)


def _cells(columns: int) -> int:
    return max(count for count in range(1, MOST_CELLS + 1) if columns % count == 0)


def forward(padded: jax.Array, constants: jax.Array, weights: jax.Array) -> jax.Array:
    batch, rows, columns, more = constants.shape
    cells, channels, filters = _cells(columns), padded.shape[-1], weights.shape[-1]
    places = np.arange(math.prod(padded.shape[1:])).reshape(padded.shape[1:])
    windows = np.lib.stride_tricks.sliding_window_view(places, (3, cells + 2, channels))
    windows = windows[:, ::cells].reshape(rows * columns // cells, -1)
    own = constants.reshape(batch, len(windows), -1)
    patches = jnp.concatenate([padded.reshape(batch, -1)[:, windows], own], -1)

    near = weights[:-more].reshape(3, 3, channels, filters)
    band = []
    for cell in range(cells):
        before, after = cell, cells - 1 - cell
        for_strips = jnp.pad(near, [(0, 0), (before, after), (0, 0), (0, 0)]).reshape(-1, filters)
        for_constants = jnp.pad(weights[-more:], [(before * more, after * more), (0, 0)])
        band.append(jnp.vstack([for_strips, for_constants]))
    return (patches.reshape(-1, patches.shape[-1]) @ jnp.hstack(band)).reshape(-1, filters)


def backward(with_dx: bool, dy: jax.Array, *inputs: jax.Array) -> list[Any]:
    """The compiler drops the gradients that are not used."""
    return [*jax.vjp(forward, *inputs)[1](dy)]
