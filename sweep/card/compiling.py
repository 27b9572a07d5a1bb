"""Compiling a rewritten program, with the kernels only if they prove right on this card."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import jax
import numpy as np

import common
from sweep.card import mlp
from sweep.card.rewrite import Plan, Rewriter
from sweep.messages import say

UNTUNED = {"xla_gpu_autotune_level": 0}  # compiles in two thirds of the time, and runs 9% slower
_TRUSTED: set[mlp.Kernel] = set()


class Result(NamedTuple):
    compiling: Future
    plan: Plan  # that it follows
    updates_a_turn: int


def takes_kernels(device: Any) -> bool:
    """They need Hopper's matrix instructions, and Mosaic's interface changes with each release."""
    is_hopper = getattr(device, "compute_capability", None) == "9.0"
    return is_hopper and jax.__version_info__[:2] == (0, 11)


def start(plain: Any, plan: Plan, begin: Callable, pool: Executor, device: Any) -> Result:
    """`begin` takes a program that computes what `plain` does, and starts compiling it.

    That goes on while the kernels are checked. If they fail, it begins again without them.
    """
    try:
        rewritten = Rewriter(plain, plan)
        untried = rewritten.kernels - _TRUSTED
        checks = [pool.submit(_check, *_trial(kernel, device)) for kernel in untried]
        compiling = begin(rewritten.program)
        for check in checks:
            check.result()
    except Exception as error:  # a fault that is not the kernels' comes again without them
        if not plan.has_kernels:
            raise
        cause = str(error).strip().partition("\n")[0]
        say(f"note: the fused MLP is off, since it failed its check on this card: {cause}")
        return start(plain, dataclasses.replace(plan, has_kernels=False), begin, pool, device)
    _TRUSTED.update(untried)
    return Result(compiling, plan, rewritten.updates_a_turn)


def _trial(kernel: mlp.Kernel, device: Any) -> tuple[Any, list[np.ndarray]]:
    examples = mlp.examples(kernel.shape)
    on_card = jax.sharding.SingleDeviceSharding(device)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_card) for x in examples]
    return jax.jit(mlp.disagreement(kernel)).lower(*shapes), examples


def _check(lowered: Any, examples: list[np.ndarray]) -> None:
    compare(lowered.compile(common.compiler_options(UNTUNED)), examples)


def compare(disagreement: Callable, examples: list[np.ndarray]) -> None:
    gap = np.max(disagreement(*examples))
    if not gap < mlp.TOLERANCE:  # as a NaN is not
        raise ArithmeticError(f"it is {gap:.2g} from the plain function")
