"""Steps a second, compile time and peak memory, beside the peers, on CPU or GPU.

    python benchmarks/speed.py                    # ppo, ipg and pixels
    python benchmarks/speed.py ppo --seeds 64
    python benchmarks/speed.py convolutions       # ways to run the Nature CNN over seeds

Each line is a fresh process with no compilation cache; a speed is the median of its timed calls.
A "sharded" peer is given one CPU device a core, as purepg gives itself. Keep the machine idle.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import contenders
import jax
import jax.numpy as jnp

from algos import ipg, ppo_gae, ppo_iae
from common.networks import convolve_by_patches, convolve_natively
from sweep import devices
from sweep.errors import Parser, UsageError, one_line_errors
from sweep.values import argument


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
    config = module.Config.for_env(env)
    return {
        "purepg": Entry(contenders.ours, module, config),
        name: Entry(partial(peer, False), module, config),
        f"{name}, sharded": Entry(partial(peer, True), module, config),
    }


def on_pixels(build: Callable, module: Any = ppo_gae, **settings: Any) -> Entry:
    return Entry(build, module, module.Config.for_env("PixelGrid", **settings))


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
        (1, 64, 1024, 4096),
        2**20,
    ),
    "pixels": Workload(
        {"ppo_gae": on_pixels(contenders.ours), "ppo_iae": on_pixels(contenders.ours, ppo_iae)},
        (2,),
        (16,),
        0,
    ),
    "convolutions": Workload(
        {
            "seed by seed": on_pixels(partial(contenders.with_tile, lambda *_: 1), **SHORT),
            "vmapped": on_pixels(partial(contenders.with_tile, lambda *a: a[-1]), **SHORT),
            "native": on_pixels(partial(contenders.with_convolution, convolve_natively), **SHORT),
            "patches": on_pixels(
                partial(contenders.with_convolution, convolve_by_patches), **SHORT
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


def measure(workload: str, name: str, seeds: int, repeats: int) -> tuple[float, ...]:
    """Steps a second, seconds to compile, peak bytes, and one step's least work."""
    jax.config.update("jax_enable_compilation_cache", False)
    build, module, config = WORKLOADS[workload].entries[name]
    updates = max(WORKLOADS[workload].steps // (max(seeds, 16) * config.steps_per_update), 1)
    start = time.perf_counter()
    call = build(module, config, seeds, updates)
    set_up = time.perf_counter() - start + seconds(call)
    median = statistics.median(seconds(call) for _ in range(repeats))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    if not devices.on_cpu():
        peak = sum(device.memory_stats()["peak_bytes_in_use"] for device in jax.local_devices())
    rate = seeds * updates * config.steps_per_update / median
    return rate, set_up - median, peak, *contenders.least_work(module, config)


def hardware() -> tuple[str, float, float]:
    """The backend, and its operations and bytes a second on a large product and a large sum."""
    side = 2048 if devices.on_cpu() else 8192
    matrix, vector = jnp.ones((side, side)), [jnp.ones(2**27)]
    product, add = jax.jit(jnp.matmul), jax.jit(lambda x: x + 1, donate_argnums=0)

    def add_in_place() -> jax.Array:
        vector[0] = add(vector[0])
        return vector[0]

    multiply = min(seconds(lambda: product(matrix, matrix)) for _ in range(5))
    stream = min(seconds(add_in_place) for _ in range(5))
    count = jax.local_device_count()
    return jax.default_backend(), count * 2 * side**3 / multiply, count * 8 * 2**27 / stream


def in_fresh_process(function: Callable, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["ppo", "ipg", "pixels"])
    parser.add_argument("--seeds", type=argument(int, 1), nargs="+")
    parser.add_argument("--repeats", type=argument(int, 1), default=3, help="timed calls")
    args = parser.parse(None)
    if unknown := set(args.workloads) - WORKLOADS.keys():
        raise UsageError(f"{unknown.pop()}: the workloads are {', '.join(WORKLOADS)}")
    backend, flops, bandwidth = in_fresh_process(hardware)
    print(f"{backend}: {flops / 1e9:,.0f} GFLOP/s and {bandwidth / 1e9:,.0f} GB/s at best")

    for workload in args.workloads:
        entries, cpu_seeds, gpu_seeds, _ = WORKLOADS[workload]
        print(f"\n{workload:16} seeds      steps/s  compile s  peak MB   kFLOP      kB  × floor")
        for seeds in args.seeds or (cpu_seeds if backend == "cpu" else gpu_seeds):
            for name in entries:
                if name.endswith("sharded") and (backend != "cpu" or seeds == 1):
                    continue
                result = in_fresh_process(measure, workload, name, seeds, args.repeats)
                rate, compile_seconds, peak, operations, traffic = result
                floor = max(operations / flops, traffic / bandwidth)
                print(
                    f"{name:16}{seeds:6}{rate:13,.0f}{compile_seconds:11.1f}{peak / 1e6:9,.0f}"
                    f"{operations / 1e3:8.0f}{traffic / 1e3:8.1f}{1 / rate / floor:9.1f}",
                    flush=True,
                )


if __name__ == "__main__":
    with one_line_errors():
        main()
