"""An algorithm compiled for a wave of runs, spread over the local devices."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from common import BaseConfig, Metrics, Pooled
from sweep.errors import UsageError
from sweep.store import evaluation
from sweep.store.contract import Algorithm
from sweep.store.policy import Policy
from sweep.train import devices, fingerprint

TILE_BYTES = 2**20  # a core trains this much state at a time, so that it stays in its cache
ONLINE_TILE_BYTES = 2**23  # an update of one step is so small that launching it costs more
MAX_TILE = 256
CONTINUING_EVAL_STEPS = 1000
CPU_WAVE_BYTES = 2**27  # for each core; a larger wave is no faster, and slower to checkpoint
MAX_CPU_WAVE = 1024  # for each core, so that a signal is answered within seconds
WORKING_MEMORY_GUESS = 16  # times the state, until the compiler has said
COMPILER_OPTIONS: dict[str, Any] = {
    # Without it, XLA copies the parameters and the trace at every step of an online loop.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_prefer_vector_width": 512,
    # YNNPACK for products alone: its sums over a short axis take most of an update of IAE.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # Loops go inside CUDA graphs, or each turn of one of unknown length would wait for the host.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE",
    # A loop that holds this pass's copies cannot go inside a graph.
    "xla_disable_hlo_passes": "fusion-dynamic-memcpy-rewriter",
}


def compile_effort(config: BaseConfig) -> dict[str, Any]:
    """On CPU, LLVM's first level compiles in little over half the time. It slows online loops."""
    level = "xla_backend_optimization_level"
    is_free = devices.on_cpu() and config.steps_per_update > 1
    return {level: 1} if is_free and level not in os.environ.get("XLA_FLAGS", "") else {}


class Lanes:
    """The one rule for spreading runs: evenly over the local devices, and there in tiles."""

    def __init__(self, runs: int, tile_for: Callable[[int], int]) -> None:
        local = jax.local_devices()
        per_device = _ceil_div(runs, len(local))
        self.devices, self.tile = local[: _ceil_div(runs, per_device)], tile_for(per_device)
        self.count = len(self.devices) * _ceil_div(per_device, self.tile) * self.tile
        self.sharding = NamedSharding(Mesh(self.devices, "runs"), PartitionSpec("runs"))

    def place(self, rows: np.ndarray) -> jax.Array:
        """An array with a row for each run, on the devices. Spare lanes repeat its last row."""
        return jax.device_put(rows[np.minimum(np.arange(self.count), len(rows) - 1)], self.sharding)

    def spread(self, function: Callable) -> Callable:
        """`function(shared, *one_run)` as `function(shared, *all_lanes)`."""

        def on_one_device(shared: Any, lanes: tuple) -> Any:
            # A tile of one has no batch axis, so that its products stay plain ones.
            tile = self.tile if self.tile > 1 else None
            return jax.lax.map(lambda lane: function(shared, *lane), lanes, batch_size=tile)

        mesh, by_run = self.sharding.mesh, self.sharding.spec
        specs: Any = {"in_specs": (PartitionSpec(), by_run), "out_specs": by_run}
        sharded = jax.shard_map(on_one_device, mesh=mesh, check_vma=False, **specs)
        return lambda shared, *lanes: sharded(shared, lanes)


def over_seeds(function: Callable[..., Any], seeds: Sequence[int], *shared: Any) -> Any:
    """`function(*shared, key)` for each seed, over all devices, stacked into numpy arrays."""
    lanes = Lanes(len(seeds), lambda _: 1)
    spread = lanes.spread(lambda shared, seed: function(*shared, jax.random.key(seed)))
    results = jax.jit(spread)(shared, lanes.place(np.array(seeds, np.int32)))
    return jax.tree.map(lambda x: np.asarray(x)[: len(seeds)], results)


class Program:
    """`init` and `advance` for `size` runs."""

    def __init__(self, algorithm: Algorithm, config: BaseConfig, size: int) -> None:
        self.size, lanes = size, Lanes(size, functools.partial(tile_size, algorithm, config))
        self.place, traces = lanes.place, []

        def one_init(_: None, config: BaseConfig, seed: jax.Array) -> Any:
            init, key = jax.jit(algorithm.init, inline=True), jax.random.key(seed)
            traces.append(init.trace(config, key).jaxpr)
            return init(config, key)

        def one_advance(updates: jax.Array, config: BaseConfig, state: Any) -> tuple:
            traces.append(jax.jit(algorithm.update, inline=True).trace(config, state).jaxpr)
            state, sums = algorithm.library.advance(algorithm.update, config, state, updates)
            return state, sums, algorithm.library.has_diverged(state, sums)

        def evaluate(episodes: int, updates: jax.Array, configs: Any, *rest: Any) -> jax.Array:
            one = functools.partial(_mean_return, algorithm, episodes)
            return lanes.spread(one)(updates, configs, *rest)

        self._evaluate = jax.jit(evaluate, static_argnums=0)
        init, step = lanes.spread(one_init), lanes.spread(one_advance)
        configs, seeds = self.stack([config]), self.place(np.zeros(1, np.int32))
        with ThreadPoolExecutor(1) as background:
            lowered = jax.jit(init).lower(None, configs, seeds)
            compiling = background.submit(lowered.compile, compile_effort(config))
            self.state_shapes = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=lanes.sharding),
                lowered.out_info,
            )
            lowered = jax.jit(step, donate_argnums=2).lower(np.int32(1), configs, self.state_shapes)
            self._advance = lowered.compile(compile_effort(config) | COMPILER_OPTIONS)
            self._init = compiling.result()
        self.fingerprint = fingerprint.of(traces[0], traces[-1])
        usage: Any = self._advance.memory_analysis()
        # Twice the state: a checkpoint copies it.
        self.memory = len(lanes.devices) * (
            2 * usage.argument_size_in_bytes + usage.temp_size_in_bytes
        )

    def stack(self, configs: Sequence[BaseConfig]) -> BaseConfig:
        return jax.tree.map(lambda *floats: self.place(np.array(floats, float)), *configs)

    def init(self, configs: BaseConfig, seeds: Sequence[int]) -> Any:
        return self._init(None, configs, self.place(np.array(seeds, np.int32)))

    def advance(self, configs: BaseConfig, states: Any, updates: int) -> tuple[Any, Metrics, Any]:
        """The new states (the old are consumed), and on the host the sums and the diverged."""
        states, sums, diverged = self._advance(np.int32(updates), configs, states)
        return states, *jax.device_get((sums, diverged))

    def evaluate(
        self, configs: Any, states: Any, seeds: Any, updates: int, episodes: int
    ) -> Pooled:
        seeds = self.place(np.array(seeds, np.int32))
        means = np.asarray(self._evaluate(episodes, np.int32(updates), configs, states, seeds))
        return Pooled(means, np.ones_like(means))


def _mean_return(
    algorithm: Algorithm, episodes: int, updates: Any, config: Any, state: Any, seed: Any
) -> jax.Array:
    """On episodes of a key that no training has. A file with no `policy_step` can only sample."""
    key = jax.random.fold_in(
        jax.random.fold_in(jax.random.key(np.uint32(2**31 + 1)), seed), updates
    )
    policy = Policy(config, state, algorithm, task := algorithm.task(config))
    cap = CONTINUING_EVAL_STEPS if task.continuing else evaluation.step_cap(task)
    scores, steps, _ = evaluation.play(policy, key, episodes, cap, bool(algorithm.policy_step))
    return (scores / steps if task.continuing else scores).mean()


def fit_program(algorithm: Algorithm, config: BaseConfig, runs: int) -> Program:
    """The program for the fewest waves of even size that fit in memory."""
    budget, state = devices.memory_budget(), state_bytes(algorithm, config)
    _require_room(2 * state, budget)
    most = budget // (WORKING_MEMORY_GUESS * state)
    if devices.on_cpu():
        per_core = int(np.clip(CPU_WAVE_BYTES // state, 1, MAX_CPU_WAVE))
        most = min(most, per_core * jax.local_device_count())
    else:  # the guess is cautious, and a card should be full
        trial = _compiled(algorithm, config, runs, most)
        most = trial.size * budget // trial.memory
        if most and even_wave_size(runs, most) == trial.size:
            return trial
    while True:
        program = _compiled(algorithm, config, runs, most)
        if program.memory <= budget:
            return program
        if program.size == 1:
            _require_room(program.memory, budget)
        most = min(program.size * budget // program.memory, program.size - 1)


def _require_room(one_run: int, budget: int) -> None:
    if one_run > budget:
        need = f"one run needs {one_run / 1e9:,.1f} GB, of {budget / 1e9:.1f} GB to spare"
        raise UsageError(f"--wave-size: {need}; shrink it, or try anyway with --wave-size 1")


def _compiled(algorithm: Algorithm, config: BaseConfig, runs: int, most: int) -> Program:
    """Compiling tries kernels out on a card, and so can exhaust it."""
    size = even_wave_size(runs, max(most, 1))
    try:
        return Program(algorithm, config, size)
    except Exception as error:
        devices.require_smaller_may_fit(error, size)
    return _compiled(algorithm, config, runs, size // 2)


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
    state = algorithm.state_shapes(config)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
