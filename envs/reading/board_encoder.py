"""The layers that the cells of a board share. `encoder` is an `Encoder`."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs.reading.layers import Params, Places, dense, each, init_dense, mark_shares, pool, stored
from envs.reading.structure import BOARD, OTHERS


def init(encoder: Any, keys: Iterator[jax.Array], shape: dict) -> tuple[Params, int]:
    (rows, columns, channels), filters = shape[BOARD], encoder.width // 2
    pooled = (channels + 1) * (filters + rows + columns) + sum(shape.get(OTHERS, ()))
    return {
        "convolution": init_dense(next(keys), 9 * channels + 3, filters)["w"],
        "summary": init_dense(next(keys), pooled, 4 * encoder.width, scale=1.0),
    }, 4 * encoder.width


def encode(encoder: Any, params: Params, features: dict) -> tuple[jax.Array, Places]:
    """A 3×3 convolution, averaged over the cells of each channel, and where those cells lie.

    If a channel holds the player, its average is what surrounds the player, wherever that is.
    """
    board = features[BOARD]
    batch, rows, columns, channels = board.shape
    row, column = np.indices((rows, columns)).reshape(2, -1)
    where_is = np.stack([2 * row / (rows - 1) - 1, 2 * column / (columns - 1) - 1], -1)
    constants = jnp.column_stack([encoder.place * where_is, np.ones(rows * columns)])
    constants = jnp.broadcast_to(constants.reshape(rows, columns, 3), (batch, rows, columns, 3))
    cells = convolve_board(_with_edges(board), constants, params["convolution"])
    cells = jax.nn.relu(cells.reshape(batch, rows * columns, -1))

    shares = mark_shares(board.reshape(batch, -1, channels))
    lines = np.hstack([np.eye(rows)[row], np.eye(columns)[column]])
    profiles = 3 * encoder.place * each(shares, stored(jnp.asarray(lines, board.dtype)))
    pooled = [pool(shares, cells), profiles.reshape(batch, -1)]
    pooled += [features[OTHERS]] if OTHERS in features else []
    summary = jax.nn.standardize(dense(params["summary"], jnp.hstack(pooled)))
    around = _patches(_with_edges(cells.reshape(batch, rows, columns, -1)))
    return jax.nn.relu(summary), {BOARD: around.reshape(batch, rows * columns, -1)}


def convolve_board(padded: jax.Array, constants: jax.Array, weights: jax.Array) -> jax.Array:
    """[batch × cells, filters], from each cell's neighbourhood and its own constants."""
    return _patches(padded, constants).reshape(-1, len(weights)) @ weights


def _with_edges(board: jax.Array) -> jax.Array:
    """Zeros all around. It is not `jnp.pad`, which jax2onnx cannot take of a batch."""
    for axis in (1, 2):
        edge = jnp.zeros_like(jax.lax.slice_in_dim(board, 0, 1, axis=axis))
        board = jnp.concatenate([edge, jnp.concatenate([board, edge], axis)], axis)
    return board


def _patches(padded: jax.Array, *more: jax.Array) -> jax.Array:
    """Each cell's 3×3 neighbourhood, as [batch, rows, columns, features]."""
    rows, columns = padded.shape[1] - 2, padded.shape[2] - 2
    padded = stored(padded)
    strips = stored(jnp.concatenate([padded[:, :, j : j + columns] for j in range(3)], -1))
    return jnp.concatenate([*(strips[:, i : i + rows] for i in range(3)), *more], -1)
