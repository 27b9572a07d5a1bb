"""An algorithm compiled for a wave of runs, spread over the local devices."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from common.loop import advance, has_diverged
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from common import BaseConfig, Metrics
from sweep import devices
from sweep.algorithm import Algorithm
from sweep.errors import UsageError

TILE_BYTES = 2**20  # a core trains this much state at a time, so that it stays in its cache
ONLINE_TILE_BYTES = 2**23  # an update of one step is so small that launching it costs more
MAX_TILE = 256
CPU_WAVE_BYTES = 2**27  # for each core; a larger wave is no faster, and slower to checkpoint
MAX_CPU_WAVE = 1024  # for each core, so that a signal is answered within seconds
WORKING_MEMORY_GUESS = 16  # times the state, until the compiler has said
COMPILER_OPTIONS: dict[str, Any] = {
    # Without it, XLA copies the parameters and the trace at every step of an online loop.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_prefer_vector_width": 512,
}


class Program:
    """`init` and `advance` for `size` runs. Lanes beyond a wave's runs repeat its last one."""

    def __init__(self, algorithm: Algorithm, config: BaseConfig, size: int) -> None:
        self.size = size
        local = jax.local_devices()
        per_device = _ceil_div(size, len(local))
        local = local[: _ceil_div(size, per_device)]
        tile = tile_size(algorithm, config, per_device)
        self.lanes = len(local) * _ceil_div(per_device, tile) * tile
        mesh, by_run = Mesh(local, "runs"), PartitionSpec("runs")
        self._sharding = NamedSharding(mesh, by_run)

        def one_init(config: BaseConfig, seed: jax.Array) -> Any:
            return algorithm.init(config, jax.random.key(seed))

        def one_advance(updates: jax.Array, config: BaseConfig, state: Any) -> tuple:
            state, sums = advance(algorithm.update, config, state, updates)
            return state, sums, has_diverged(state, sums)

        def all_advance(updates: jax.Array, configs: BaseConfig, states: Any) -> tuple:
            return _map_tiles(functools.partial(one_advance, updates), tile, configs, states)

        spread = functools.partial(jax.shard_map, mesh=mesh, out_specs=by_run, check_vma=False)
        init = spread(functools.partial(_map_tiles, one_init, tile), in_specs=by_run)
        step = spread(all_advance, in_specs=(PartitionSpec(), by_run, by_run))

        configs, seeds = self.stack([config]), self.place(np.zeros(1, np.int32))
        with ThreadPoolExecutor(1) as background:
            lowered = jax.jit(init).lower(configs, seeds)
            compiling = background.submit(lowered.compile)
            self.state_shapes = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._sharding),
                lowered.out_info,
            )
            lowered = jax.jit(step, donate_argnums=2).lower(np.int32(1), configs, self.state_shapes)
            self._advance = lowered.compile(COMPILER_OPTIONS)
            self._init = compiling.result()
        usage: Any = self._advance.memory_analysis()
        # Twice the state: a checkpoint copies it.
        self.memory = len(local) * (2 * usage.argument_size_in_bytes + usage.temp_size_in_bytes)

    def place(self, rows: np.ndarray) -> jax.Array:
        """An array with a row for each run, padded to the lanes and put on the devices."""
        lanes = np.minimum(np.arange(self.lanes), len(rows) - 1)
        return jax.device_put(rows[lanes], self._sharding)

    def stack(self, configs: Sequence[BaseConfig]) -> BaseConfig:
        return jax.tree.map(lambda *floats: self.place(np.array(floats, float)), *configs)

    def init(self, configs: BaseConfig, seeds: Sequence[int]) -> Any:
        return self._init(configs, self.place(np.array(seeds, np.int32)))

    def advance(self, configs: BaseConfig, states: Any, updates: int) -> tuple[Any, Metrics, Any]:
        """The new states (the old are consumed), and on the host the sums and the diverged."""
        states, sums, diverged = self._advance(np.int32(updates), configs, states)
        return states, *jax.device_get((sums, diverged))


def fit_program(algorithm: Algorithm, config: BaseConfig, runs: int) -> Program:
    """The program for the fewest waves of even size that fit in memory."""
    budget, state = devices.memory_budget(), state_bytes(algorithm, config)
    most = budget // (WORKING_MEMORY_GUESS * state)
    if devices.on_cpu():
        per_core = int(np.clip(CPU_WAVE_BYTES // state, 1, MAX_CPU_WAVE))
        most = min(most, per_core * jax.local_device_count())
    while True:
        program = Program(algorithm, config, even_wave_size(runs, max(most, 1)))
        if program.memory <= budget:
            return program
        if program.size == 1:
            need = f"one run needs {program.memory / 1e9:.1f} GB, of {budget / 1e9:.1f} GB to spare"
            raise UsageError(f"--wave-size: {need}; shrink it, or try anyway with --wave-size 1")
        most = min(program.size * budget // program.memory, program.size - 1)


def tile_size(algorithm: Algorithm, config: BaseConfig, runs: int) -> int:
    """How many of one device's runs are vmapped together."""
    if not devices.on_cpu():
        return runs
    budget = ONLINE_TILE_BYTES if config.steps_per_update == 1 else TILE_BYTES
    largest = int(np.clip(budget // state_bytes(algorithm, config), 1, MAX_TILE))
    return _ceil_div(runs, _ceil_div(runs, largest))


def even_wave_size(runs: int, most: int) -> int:
    """The size, at most `most`, that gives every process equally many and even waves."""
    share = _ceil_div(runs, jax.process_count())
    return _ceil_div(share, _ceil_div(share, most))


def state_bytes(algorithm: Algorithm, config: BaseConfig) -> int:
    state = jax.eval_shape(algorithm.init, config, jax.random.key(0))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))


def _map_tiles(function: Callable, tile: int, *lanes: Any) -> Any:
    """`vmap` within a tile, and one tile after another."""
    if tile == 1:  # no batch axis, so that the products stay plain ones
        return jax.lax.map(lambda lane: function(*lane), lanes)
    return jax.lax.map(lambda lane: function(*lane), lanes, batch_size=tile)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
