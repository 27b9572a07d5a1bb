"""Steps a second, compile time and peak memory, beside the peers, on CPU or GPU.

    python benchmarks/speed.py                    # ppo, ipg and pixels
    python benchmarks/speed.py ppo --seeds 64
    python benchmarks/speed.py convolutions       # ways to run the Nature CNN over seeds
    python benchmarks/speed.py structure          # a set and a grid; needs the extra jumanji

Each line is a fresh process with no compilation cache; a speed is the median of its timed calls.
A "tuned" peer is given what purepg gives itself: one CPU device a core, and the same compiler
options. "age" checks learning: how many steps the episodes in progress have lasted at the end. On
CartPole it grows with the return. Keep the machine idle.
"""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import contenders
import jax
import jax.numpy as jnp
import numpy as np

from algos import ipg, ppo_gae, ppo_iae
from sweep.arguments import Parser, argument
from sweep.messages import UsageError, one_line_errors
from sweep.train import devices

CARD_OVER_CPU = 64
HEADINGS = " seeds      steps/s  compile s  peak MB   kFLOP      kB  × floor   age"

contender: contenders.Call  # each worker process holds one


class Entry(NamedTuple):
    build: Callable[..., contenders.Call]
    module: Any
    config: Any


class Workload(NamedTuple):
    entries: dict[str, Entry]
    cpu_seeds: tuple[int, ...]
    gpu_seeds: tuple[int, ...]
    steps: int  # of all seeds together in one timed call on CPU, or at least one update


def beside(module: Any, env: str, name: str, peer: Callable) -> dict[str, Entry]:
    config = module.Config(env=env, total_steps=10**7)  # long enough to repay some unrolling
    return {
        "purepg": Entry(contenders.ours, module, config),
        name: Entry(partial(contenders.theirs, peer, False), module, config),
        f"{name}, tuned": Entry(partial(contenders.theirs, peer, True), module, config),
    }


def on_pixels(build: Callable, module: Any = ppo_gae, **settings: Any) -> Entry:
    return Entry(build, module, module.Config(env="PixelGrid", **settings))


SHORT: dict[str, Any] = {"num_steps": 16, "update_epochs": 1, "num_minibatches": 1}
WORKLOADS = {
    "ppo": Workload(
        beside(ppo_gae, "CartPole-v1", "rejax", contenders.rejax_ppo),
        (1, 64, 1024),
        (1, 64, 1024, 2048, 4096),
        2**18,
    ),
    "ipg": Workload(
        beside(ipg, "CartPole-v0", "plain", contenders.plain_ipg),
        (1, 64, 1024),
        (1, 64, 1024, 16_384),
        2**20,
    ),
    "pixels": Workload(
        {"ppo_gae": on_pixels(contenders.ours), "ppo_iae": on_pixels(contenders.ours, ppo_iae)},
        (2,),
        (4,),
        0,
    ),
    "board": Workload(
        {"Breakout": Entry(contenders.ours, ppo_gae, ppo_gae.Config(env="Breakout-MinAtar"))},
        (2,),
        (256,),
        2**16,
    ),
    "structure": Workload(
        {
            env.rpartition("/")[2][:15]: Entry(contenders.ours, ppo_gae, ppo_gae.Config(env=env))
            for env in ("jumanji/Knapsack-v1", "Breakout-MinAtar")
        },
        (2,),
        (64,),
        2**16,
    ),
    "convolutions": Workload(
        {
            "seed by seed": on_pixels(partial(contenders.with_tile, lambda *_: 1), **SHORT),
            "vmapped": on_pixels(partial(contenders.with_tile, lambda *a: a[-1]), **SHORT),
            "native": on_pixels(
                partial(contenders.with_convolution, contenders.convolve_natively), **SHORT
            ),
            "bfloat16": on_pixels(contenders.ours, compute_dtype="bfloat16", **SHORT),
        },
        (4,),
        (16,),
        0,
    ),
}


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def prepare(workload: str, name: str, seeds: int, backend: str) -> tuple[float, int, float, float]:
    """Build this process's contender: seconds to its first result, steps a call, least work."""
    global contender
    jax.config.update("jax_enable_compilation_cache", False)
    build, module, config = WORKLOADS[workload].entries[name]
    # A card needs longer calls, or they would time the host.
    steps = WORKLOADS[workload].steps * (1 if backend == "cpu" else CARD_OVER_CPU)
    updates = max(steps // (max(seeds, 16) * config.steps_per_update), 1)
    start = time.perf_counter()
    contender = build(module, config, seeds, updates)
    set_up = time.perf_counter() - start + time_contender()
    return set_up, seeds * updates * config.steps_per_update, *contenders.least_work(module, config)


def time_contender() -> float:
    return seconds(contender)


def mean_age() -> float:
    """Read from gymnax's own clock, so that no contender pays for keeping a score."""
    leaves = jax.tree.leaves_with_path(contender())
    return float(np.mean([x for path, x in leaves if jax.tree_util.keystr(path).endswith(".time")]))


def peak_bytes() -> int:
    if not devices.on_cpu():
        return sum(device.memory_stats()["peak_bytes_in_use"] for device in jax.local_devices())
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def hardware() -> tuple[str, float, float]:
    """The backend, and its operations and bytes a second on a large product and a large sum."""
    side = 2048 if devices.on_cpu() else 8192
    matrix, vector = jnp.ones((side, side)), [jnp.ones(2**27)]
    product, add = jax.jit(jnp.matmul), jax.jit(lambda x: x + 1, donate_argnums=0)

    def add_in_place() -> jax.Array:
        vector[0] = add(vector[0])
        return vector[0]

    multiply = min(seconds(lambda: product(matrix, matrix)) for _ in range(30))
    stream = min(seconds(add_in_place) for _ in range(30))
    count = jax.local_device_count()
    return jax.default_backend(), count * 2 * side**3 / multiply, count * 8 * 2**27 / stream


def fresh_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def race(workload: str, names: list[str], seeds: int, repeats: int, machine: tuple) -> None:
    """The contenders take turns, so that a machine whose speed drifts favours none of them."""
    backend, flops, bandwidth = machine
    with ExitStack() as stack:
        processes = [stack.enter_context(fresh_process()) for _ in names]
        built = [
            process.submit(prepare, workload, name, seeds, backend).result()
            for process, name in zip(processes, names, strict=True)
        ]
        turns = [[p.submit(time_contender).result() for p in processes] for _ in range(repeats)]
        peaks = [process.submit(peak_bytes).result() for process in processes]
        ages = [process.submit(mean_age).result() for process in processes]
    for name, median, peak, age, (set_up, steps, operations, traffic) in zip(
        names, np.median(turns, axis=0), peaks, ages, built, strict=True
    ):
        floor = steps * max(operations / flops, traffic / bandwidth)
        print(
            f"{name:16}{seeds:6}{steps / median:13,.0f}{set_up - median:11.1f}{peak / 1e6:9,.0f}"
            f"{operations / 1e3:8.0f}{traffic / 1e3:8.1f}{median / floor:9.1f}{age:6.0f}",
            flush=True,
        )


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["ppo", "ipg", "pixels"])
    parser.add_argument("--seeds", type=argument(int, at_least=1), nargs="+")
    parser.add_argument("--repeats", type=argument(int, at_least=1), default=9, help="timed calls")
    args = parser.parse(None)
    if unknown := set(args.workloads) - WORKLOADS.keys():
        raise UsageError(f"{unknown.pop()}: the workloads are {', '.join(WORKLOADS)}")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the contenders share a GPU
    with fresh_process() as process:
        backend, flops, bandwidth = machine = process.submit(hardware).result()
    print(f"{backend}: {flops / 1e9:,.0f} GFLOP/s and {bandwidth / 1e9:,.0f} GB/s at best")

    for workload in args.workloads:
        entries, cpu_seeds, gpu_seeds, _ = WORKLOADS[workload]
        print(f"\n{workload:16}{HEADINGS}")
        for seeds in args.seeds or (cpu_seeds if backend == "cpu" else gpu_seeds):
            race(workload, list(entries), seeds, args.repeats, machine)


if __name__ == "__main__":
    with one_line_errors():
        main()
