"""Resetting only the environments that need it. Under `vmap`, a plain branch would reset all."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

COSTLY = 1000  # operations; a smaller reset is quicker than finding out who needs it
TURNS = 8  # a costly reset runs on this share of the lanes at a time


def reset_if(needed: jax.Array, reset: Callable[[jax.Array], Any], key: jax.Array, old: Any) -> Any:
    """`reset(key)` if it is needed, and else `old`, which has the same types."""
    program = jax.make_jaxpr(reset)(key)
    if operations(program.jaxpr) >= COSTLY:
        return _in_turns(needed, program, key, old)

    def everywhere() -> Any:
        new = core.jaxpr_as_fun(program)(key)
        chosen = [jnp.where(needed, *pair) for pair in zip(new, jax.tree.leaves(old), strict=True)]
        return jax.tree.unflatten(jax.tree.structure(old), chosen)

    # On an accelerator, a branch would take more launches than the reset does.
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(_in_any_lane(needed), everywhere, lambda: old),
        default=everywhere,
    )


def operations(program: core.Jaxpr) -> int:
    """How many it is sure to run, counting the largest of any branches."""
    total = 0
    for step in program.eqns:
        inner = [operations(part) for part in core.jaxprs_in_params(step.params)]
        if step.primitive.name == "while":  # its body may never run
            inner = [operations(step.params["cond_jaxpr"].jaxpr)]
        total += max(inner, default=1) * step.params.get("length", 1)
    return total


@jax.custom_batching.custom_vmap
def _in_any_lane(flag: jax.Array) -> jax.Array:
    """`flag`, reduced over every enclosing `vmap`, so that a `cond` on it stays a real branch."""
    return flag


@_in_any_lane.def_vmap
def _(lanes: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_lane(flags.any()), False


def _in_turns(needed: jax.Array, program: core.ClosedJaxpr, key: jax.Array, old: Any) -> Any:
    """Gather the lanes of every enclosing `vmap` that need a reset, a few at a time."""
    # A swept parameter differs from lane to lane, so it must be an argument.
    swept = {i: x for i, x in enumerate(program.consts) if isinstance(x, jax.core.Tracer)}

    def reset(key: jax.Array, swept: dict) -> list:
        constants = [swept.get(index, x) for index, x in enumerate(program.consts)]
        return jax.core.eval_jaxpr(program.jaxpr, constants, key)

    @jax.custom_batching.custom_vmap
    def reset_lanes(needed: jax.Array, inputs: tuple, leaves: list) -> list:
        count = len(needed)

        def turn(carry: tuple) -> tuple:
            waiting, leaves = carry
            (lanes,) = jnp.nonzero(waiting, size=-(-count // TURNS), fill_value=count)
            fresh = jax.vmap(reset)(*jax.tree.map(lambda x: x[lanes % count], inputs))
            leaves = jax.tree.map(lambda x, new: x.at[lanes].set(new, mode="drop"), leaves, fresh)
            return waiting.at[lanes].set(False, mode="drop"), leaves

        return jax.lax.while_loop(lambda carry: carry[0].any(), turn, (needed, leaves))[1]

    @reset_lanes.def_vmap
    def _(size: int, batched: list, *arguments: Any) -> tuple[list, list]:
        def merged(x: jax.Array, is_batched: bool) -> jax.Array:
            x = x if is_batched else jnp.broadcast_to(x, (size, *x.shape))
            return jax.lax.collapse(x, 0, 2)

        leaves = reset_lanes(*jax.tree.map(merged, list(arguments), batched))
        return [x.reshape(size, len(x) // size, *x.shape[1:]) for x in leaves], [True] * len(leaves)

    @jax.custom_jvp
    def chosen(needed: jax.Array, key: jax.Array, swept: dict, leaves: list) -> list:
        one_lane = jax.tree.map(lambda x: jnp.expand_dims(x, 0), (needed, (key, swept), leaves))
        return [x[0] for x in reset_lanes(*one_lane)]

    @chosen.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[list, list]:
        """A gradient cannot go back through the loop."""
        needed, key, swept, _ = primals
        fresh = jax.jvp(lambda swept: reset(key, swept), (swept,), (tangents[2],))[1]
        pairs = zip(fresh, tangents[3], strict=True)
        slopes = [x if x.dtype == jax.float0 else jnp.where(needed, new, x) for new, x in pairs]
        return chosen(*primals), slopes

    leaves = chosen(needed, key, swept, jax.tree.leaves(old))
    return jax.tree.unflatten(jax.tree.structure(old), leaves)
