"""Starting JAX on every core, device and machine, and asking how much memory there is."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from sweep.messages import UsageError, blaming, say
from sweep.train.options import Running

UNKNOWN_CARD_BYTES = 2**35
GROUPS, GROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def start() -> None:
    """Must come before JAX's first computation, and so before gymnax is imported."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        _use_cache(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "purepg"))
    set_by_xla_flags = "device_count" in os.environ.get("XLA_FLAGS", "")
    if set_by_xla_flags or jax.config.values["jax_num_cpu_devices"] > 0:
        return
    # One CPU device a core: these programs are too small to spread over cores by themselves.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    try:
        jax.config.update("jax_num_cpu_devices", cores)
    except RuntimeError:
        _say_it_had_started(cores)


@functools.cache  # so that it is said once
def _say_it_had_started(cores: int) -> None:
    hint = f"set JAX_NUM_CPU_DEVICES={cores} to use every core"
    say(f"note: JAX had already started (importing gymnax does that); {hint}")


def _use_cache(folder: Path) -> None:
    """Unless it cannot be written, since XLA's autotuner would then abort the process."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # JAX keeps only what took a second, which the first states' program may not.
        least = "jax_persistent_cache_min_compile_time_secs"
        jax.config.update(least, min(jax.config.values[least], 0.2))


def join(options: Running) -> None:
    """Connect to the other processes, if there are any."""
    if not options.distributed or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    details: dict[str, Any] = {"local_device_ids": options.gpu}
    if options.gpu is None:
        details["local_device_ids"] = _cards_of_a_slurm_task()
    if options.coordinator:
        details["cluster_detection_method"] = "deactivate"
        # A machine's own name may resolve to loopback there, so any other name listens on all.
        if options.coordinator.startswith(("127.", "localhost:", "[::1]")):
            details["coordinator_bind_address"] = options.coordinator
    hint = "outside Slurm, give --coordinator, --num-processes and --process-id"
    with blaming(f"--distributed ({hint})", (ValueError, RuntimeError)):
        place = options.coordinator, options.num_processes, options.process_id
        jax.distributed.initialize(*place, **details)
    from_first_process(0)  # on CPU the first meeting times out in 30 s, and later ones wait


def _cards_of_a_slurm_task() -> list[int] | None:
    """All that it can see, if it has its machine to itself. JAX would give it only one."""
    tasks, cards = os.environ.get("SLURM_NTASKS"), os.environ.get("CUDA_VISIBLE_DEVICES")
    if cards and tasks and tasks == os.environ.get("SLURM_STEP_NUM_NODES"):
        return list(range(len(cards.split(","))))
    return None


def on_first_process(action: Callable[[], Any]) -> bool:
    """Once every process is here, act in process 0 alone, and give all of them its answer."""
    from_first_process(0)
    answer = -1
    try:
        answer = bool(action()) if jax.process_index() == 0 else -1
    finally:
        answer = from_first_process(answer)
    if answer < 0:
        raise UsageError("process 0 could not go on; its log says why")
    return bool(answer)


def from_first_process(number: int) -> int:
    """Process 0's number. Every process must call this, and each waits for the others."""
    if jax.process_count() == 1:
        return number
    # One device of each process, since they need not have equally many.
    own = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    mesh = jax.sharding.Mesh(own, "processes")
    rows = jax.make_array_from_process_local_data(
        jax.NamedSharding(mesh, jax.P("processes")), np.array([number], np.int32)
    )
    everywhere = jax.jit(lambda rows: rows, out_shardings=jax.NamedSharding(mesh, jax.P()))
    return np.asarray(everywhere(rows).addressable_data(0))[0].item()


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def host_memory() -> int:
    """The machine's, or what a container or Slurm allows by a cgroup that holds this process."""
    limits = [psutil.virtual_memory().total]
    for line in GROUPS.read_text().splitlines() if GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, or 2
        for level in (Path(group), *Path(group).parents):
            file = GROUP_ROOT / controllers / level.relative_to("/") / name
            if file.exists() and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)


def host_budget() -> int:
    """Half of what is free, since a checkpoint holds two copies of a wave."""
    spare = host_memory() - psutil.Process().memory_info().rss
    return max(min(psutil.virtual_memory().available, spare), 0) // 2


def memory_budget() -> int:
    """The bytes that a wave may take, over all local devices."""
    if on_cpu():
        return host_budget()
    # `bytes_limit` is JAX's share of a card. Its platform allocator keeps no statistics, and then
    # only running out of memory can tell.
    stats = [device.memory_stats() or {} for device in jax.local_devices()]
    return int(0.95 * sum(own.get("bytes_limit", UNKNOWN_CARD_BYTES) for own in stats))
