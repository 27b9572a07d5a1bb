"""A stand-in for Pallas and Mosaic GPU, so that the kernels' own bodies run on a CPU.

JAX's interpreter cannot run them, since it wants both operands of a product in shared memory. This
one holds a body to the card's rules on types, shapes and committed memory.
"""

from types import SimpleNamespace
from unittest import mock

import jax.numpy as jnp

_uncommitted = set()


class Ref:
    def __init__(self, value, is_shared=False, base=None):
        self.value, self.is_shared, self.base = value, is_shared, base or self
        self.shape, self.dtype = value.shape, value.dtype

    def __getitem__(self, index):
        return self.value[index]

    def __setitem__(self, index, new):
        assert new.dtype == self.dtype and new.shape == self.value[index].shape
        self.value = new if index is ... else self.value.at[index].set(new)
        if self.is_shared:
            _uncommitted.add(self)

    @property
    def T(self):
        return Ref(self.value.T, self.is_shared, self)

    @property
    def at(self):
        return _Views(self)


class _Views:
    def __init__(self, ref):
        self.ref = ref

    def __getitem__(self, index):
        return Ref(self.ref[index])


def _unwritten(shape, dtype, **options):
    return Ref(jnp.full(shape, jnp.nan, dtype), **options)


def _wgmma(total, left, right):
    refs = [x for x in (left, right) if isinstance(x, Ref)]
    assert right in refs and all(x.is_shared and x.base not in _uncommitted for x in refs)
    assert left.dtype == right.dtype == jnp.float16
    assert left.shape[0] % 64 == left.shape[1] % 16 == right.shape[1] % 8 == 0
    assert right.shape[1] <= 256
    total[...] += jnp.matmul(left[...].astype(jnp.float32), right[...].astype(jnp.float32))


def _loop(first, stop, init_carry=None):
    def run(body):
        carry = init_carry
        for turn in range(first, stop):
            carry = body(turn) if init_carry is None else body(turn, carry)
        return carry

    return run


def _kernel(body, out_type, scratch_types, compiler_params):
    def call(*operands):
        types = out_type if isinstance(out_type, list) else [out_type]
        results = [_unwritten(x.shape, x.dtype) for x in types]
        shared = [_unwritten(*x, is_shared=True) for x in scratch_types]
        body(*(Ref(jnp.asarray(x)) for x in operands), *results, *shared)
        return [x.value for x in results] if isinstance(out_type, list) else results[0].value

    return call


pl = SimpleNamespace(
    loop=_loop,
    ds=lambda start, size: slice(start, start + size),
    run_scoped=lambda body, ref: body(ref),
)
plgpu = mock.Mock(
    kernel=_kernel,
    wgmma=_wgmma,
    load=lambda ref, **_: ref[...],
    layout_cast=lambda x, _: x,
    commit_smem=_uncommitted.clear,
    SMEM=lambda shape, dtype, transforms: (shape, dtype),
    ACC=lambda shape, dtype: Ref(jnp.zeros(shape, dtype)),
)
