"""A digest of what a traced function computes, which sees what no copy of its source can.

That is data read from a file, a value patched in a notebook, or a module older than its file.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from sweep.store.files import digest


def of(*programs: core.ClosedJaxpr) -> str:
    """In sorted order, since Python's hashing may reorder a trace from one process to the next."""
    return digest(" ".join(sorted(part for own in programs for part in _parts(own))).encode())


def _parts(program: Any) -> Iterator[str]:
    yield from map(_constant, getattr(program, "consts", ()))
    for step in getattr(program, "jaxpr", program).eqns:
        numbers = [_constant(x.val) for x in step.invars if isinstance(x, core.Literal)]
        yield f"{step.primitive.name}{numbers}{[getattr(x.aval, 'shape', 0) for x in step.outvars]}"
        for inner in jax.tree.leaves([x for x in step.params.values() if not isinstance(x, dict)]):
            if isinstance(inner, core.ClosedJaxpr | core.Jaxpr):
                yield from _parts(inner)


def _constant(value: Any) -> str:
    is_key = jax.dtypes.issubdtype(getattr(value, "dtype", np.float32), jax.dtypes.prng_key)
    with jax.ensure_compile_time_eval():
        return digest(np.asarray(jax.random.key_data(value) if is_key else value).tobytes())
