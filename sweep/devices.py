"""Starting JAX on every core, device and machine, and asking how much memory there is."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from sweep.errors import UsageError
from sweep.text import say


def start() -> None:
    """Must come before JAX's first computation, and so before gymnax is imported."""
    _use_all_cores()
    cache_compilations()


def cache_compilations() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "purepg")
        jax.config.update("jax_compilation_cache_dir", str(cache))


def join(args: argparse.Namespace) -> None:
    """Connect to the other processes, if the flags ask for that."""
    by_hand = (args.coordinator, args.num_processes, args.process_id)
    if any(value is not None for value in by_hand) and (None in by_hand or not args.distributed):
        raise UsageError(
            "--distributed, --coordinator, --num-processes and --process-id go together"
        )
    if args.distributed:
        _join_processes(*by_hand)


def _use_all_cores() -> None:
    """One CPU device a core: these programs are too small to spread over cores by themselves."""
    set_by_xla_flags = "device_count" in os.environ.get("XLA_FLAGS", "")
    if set_by_xla_flags or jax.config.values["jax_num_cpu_devices"] > 0:
        return
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    try:
        jax.config.update("jax_num_cpu_devices", cores)
    except RuntimeError:
        hint = f"set JAX_NUM_CPU_DEVICES={cores} to use every core"
        say(f"note: JAX had already started (importing gymnax does that); {hint}")


def _join_processes(coordinator: str | None, count: int | None, index: int | None) -> None:
    if count is not None and index is not None and index >= count:
        raise UsageError(f"--process-id: must be below --num-processes, {count}")
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    manual: dict[str, Any] = {
        "coordinator_bind_address": coordinator,
        "cluster_detection_method": "deactivate",
    }
    try:
        jax.distributed.initialize(coordinator, count, index, **(manual if coordinator else {}))
    except (ValueError, RuntimeError) as error:
        hint = "outside Slurm, give --coordinator, --num-processes and --process-id"
        raise UsageError(f"--distributed: {error} ({hint})") from error


def from_first_process(numbers: list[int]) -> list[int]:
    """Process 0's numbers. Every process must call this, and each waits for the others."""
    if jax.process_count() == 1:
        return numbers
    return multihost_utils.process_allgather(np.array(numbers, np.int32))[0].tolist()


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def memory_budget() -> int:
    """The bytes that a wave may take, over all local devices."""
    if on_cpu():
        return psutil.virtual_memory().available // 2
    return int(0.8 * sum(device.memory_stats()["bytes_limit"] for device in jax.local_devices()))


def describe() -> list[str]:
    return [device.device_kind for device in jax.devices()]
