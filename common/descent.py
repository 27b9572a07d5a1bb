"""Minibatch gradient descent on one batch of data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from common.loop import Metrics
from common.networks import Params
from common.trees import select


def minibatches(key: jax.Array, size: int, epochs: int, count: int) -> jax.Array:
    """Indices [epochs × count, size / count]: each epoch is a fresh shuffle of `range(size)`."""
    # Sorting one array is much quicker than `permutation`, which sorts keys beside values. The
    # index rides in the low bits of a random number, and breaks its ties.
    index_bits = max(size - 1, 1).bit_length()
    if index_bits > 14:  # too few random bits would remain
        order = jax.vmap(lambda k: jax.random.permutation(k, size))(jax.random.split(key, epochs))
    else:
        tags = jax.random.bits(key, (epochs, size), jnp.uint32) << index_bits
        tagged = jnp.sort(tags | jnp.arange(size, dtype=jnp.uint32), stable=False)
        order = (tagged & (2**index_bits - 1)).astype(jnp.int32)
    return order.reshape(epochs * count, size // count)


def descend(
    loss: Callable[[Params, Any], tuple[jax.Array, Metrics]],
    optimizer: optax.GradientTransformation,
    params: Params,
    opt_state: optax.OptState,
    data: Any,
    order: jax.Array,
) -> tuple[Params, optax.OptState, Metrics]:
    """One step on `loss(params, data[indices])` for each row of `order`. Metrics are averaged."""

    def step(carry: tuple, indices: jax.Array) -> tuple[tuple, Metrics]:
        params, opt_state = carry
        grads, metrics = jax.grad(loss, has_aux=True)(params, select(data, indices))
        changes, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, changes), opt_state), metrics

    (params, opt_state), metrics = jax.lax.scan(step, (params, opt_state), order)
    return params, opt_state, jax.tree.map(jnp.mean, metrics)
