"""Layers and encoders over plain pytrees."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from common.task import Task

Params = Any

ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu}
NATURE_CONVOLUTIONS = ((8, 4, 32), (4, 2, 64), (3, 1, 64))  # kernel, stride, channels
NATURE_WIDTH = 512


def init_dense(key: jax.Array, inputs: int, outputs: int, scale: float = math.sqrt(2)) -> Params:
    """Orthogonal weights of the given scale, and zero biases."""
    if not scale:
        # Zeros that the compiler cannot see: on CPU, a product with a constant matrix that is then
        # reduced reads uninitialised memory (jaxlib 0.10.2 and 0.11.2).
        return {"w": 0 * jax.random.uniform(key, (inputs, outputs)), "b": jnp.zeros(outputs)}

    # One seed at a time: on CPU a batched QR waits for the thread pool that it runs on, and a
    # few of them at once hang the process.
    @jax.custom_batching.sequential_vmap
    def orthogonal(key: jax.Array) -> jax.Array:
        return jax.nn.initializers.orthogonal(scale)(key, (inputs, outputs))

    return {"w": orthogonal(key), "b": jnp.zeros(outputs)}


def dense(layer: Params, x: jax.Array) -> jax.Array:
    """x·w + b in the precision of x, so that float32 parameters serve bfloat16 compute."""
    y = x @ layer["w"].astype(x.dtype)
    return y + layer["b"].astype(x.dtype) if "b" in layer else y


def init_encoder(key: jax.Array, task: Task, width: int, depth: int) -> tuple[Params, int]:
    """An MLP, or the Nature CNN for an image of 36×36 or more. Also returns its output size."""
    keys = iter(jax.random.split(key, len(NATURE_CONVOLUTIONS) + depth + 1))
    shape: tuple[int, ...] = task.feature_shape
    convolutions = []
    if len(shape) == 3:
        for kernel, stride, channels in NATURE_CONVOLUTIONS:
            convolutions.append(init_dense(next(keys), kernel * kernel * shape[2], channels))
            shape = (*((side - kernel) // stride + 1 for side in shape[:2]), channels)
        width, depth = NATURE_WIDTH, 1
    sizes = [math.prod(shape)] + [width] * depth
    layers = [init_dense(next(keys), size, width) for size in sizes[:-1]]
    return {"convolutions": convolutions, "layers": layers}, sizes[-1]


def encode(encoder: Params, x: jax.Array, activation: str, dtype: str = "float32") -> jax.Array:
    """Features [..., *feature_shape] to [..., size]. `dtype` is the precision inside."""
    outer_dtype = x.dtype
    if dtype != "float32":
        x = x.astype(dtype)
    if encoder["convolutions"]:
        batch, x = x.shape[:-3], x.reshape(-1, *x.shape[-3:])
        for layer, (kernel, stride, _) in zip(
            encoder["convolutions"], NATURE_CONVOLUTIONS, strict=True
        ):
            x = jax.nn.relu(_convolve(layer, x, kernel, stride))
        x, activation = x.reshape(*batch, -1), "relu"
    for layer in encoder["layers"]:
        x = ACTIVATIONS[activation](dense(layer, x))
    return x.astype(outer_dtype)


def _convolve(layer: Params, x: jax.Array, kernel: int, stride: int) -> jax.Array:
    weights = layer["w"].reshape(kernel, kernel, x.shape[-1], -1).astype(x.dtype)
    # Inside a loop on CPU, the gradient of XLA's convolution is many times slower than a product.
    y = jax.lax.platform_dependent(
        cpu=lambda: convolve_by_patches(x, weights, stride),
        default=lambda: convolve_natively(x, weights, stride),
    )
    return y + layer["b"].astype(x.dtype)


def convolve_natively(x: jax.Array, weights: jax.Array, stride: int) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, weights, (stride, stride), "VALID", None, None, layout)


def convolve_by_patches(x: jax.Array, weights: jax.Array, stride: int) -> jax.Array:
    """The same, for a kernel that the stride divides. Each stride × stride block is one pixel."""

    def blocks(images: jax.Array) -> jax.Array:
        count, rows, columns = len(images), images.shape[1] // stride, images.shape[2] // stride
        images = images[:, : rows * stride, : columns * stride]
        images = images.reshape(count, rows, stride, columns, -1)
        return images.swapaxes(2, 3).reshape(count, rows, columns, -1)

    x, filters = blocks(x), blocks(jnp.moveaxis(weights, -1, 0))
    span = filters.shape[1]
    rows, columns = x.shape[1] - span + 1, x.shape[2] - span + 1
    patches = [x[:, i : i + rows, j : j + columns] for i in range(span) for j in range(span)]
    return jnp.concatenate(patches, axis=-1) @ filters.reshape(len(filters), -1).T
