"""Small operations on pytrees and keys."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")


def where(condition: Any, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def select(tree: Tree, index: Any) -> Tree:
    """`leaf[index]` for every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def fast_key(key: jax.Array) -> jax.Array:
    """A Philox key drawn from `key`. On CPU the default, Threefry, runs as a slow inner loop."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="philox4x32")
