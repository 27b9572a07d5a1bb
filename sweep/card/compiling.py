"""Compiling a rewritten program, with the kernels only if they prove right on this card."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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
    compiled: Any
    plan: Plan  # that it follows
    updates_a_turn: int


def takes_kernels(device: Any) -> bool:
    """They need Hopper's matrix instructions, and Mosaic's interface changes with each release."""
    is_hopper = getattr(device, "compute_capability", None) == "9.0"
    return is_hopper and jax.__version_info__[:2] == (0, 11)


def compiled(plain: Any, plan: Plan, lower: Callable, options: dict, device: Any) -> Result:
    """`lower` takes a program that computes what `plain` does. The checks compile beside it."""
    with ThreadPoolExecutor() as pool:
        try:
            rewritten = Rewriter(plain, plan)
            untried = rewritten.kernels - _TRUSTED
            checks = [pool.submit(_check, *_trial(kernel, device)) for kernel in untried]
            compiling = pool.submit(lower(rewritten.program).compile, options)
            for check in checks:
                check.result()
        except Exception as error:  # a fault that is not the kernels' comes again without them
            if not plan.has_kernels:
                raise
            cause = str(error).strip().partition("\n")[0]
            say(f"note: the fused MLP is off, since it failed its check on this card: {cause}")
        else:
            _TRUSTED.update(untried)
            return Result(compiling.result(), plan, rewritten.updates_a_turn)
    return compiled(plain, dataclasses.replace(plan, has_kernels=False), lower, options, device)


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
