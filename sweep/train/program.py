"""An algorithm compiled for a wave of runs, spread over the local devices."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import common
from common import BaseConfig, Metrics, Pooled
from sweep.errors import UsageError
from sweep.store.contract import Algorithm
from sweep.store.policy import Policy
from sweep.train import devices

TILE_BYTES = 2**20  # a core trains this much state at a time, so that it stays in its cache
ONLINE_TILE_BYTES = 2**23  # an update of one step is so small that launching it costs more
MAX_TILE = 256
CONTINUING_EVAL_STEPS = 1000
EVAL_KEY = np.uint32(2**31 + 1)
CPU_WAVE_BYTES = 2**27  # for each core; a larger wave is no faster, and slower to checkpoint
MAX_CPU_WAVE = 1024  # for each core, so that a signal is answered within seconds
WORKING_MEMORY_GUESS = 16  # times the state, until the compiler has said


def compiler_options(config: BaseConfig) -> dict[str, Any]:
    """On CPU, LLVM's first level compiles in little over half the time. It slows online loops."""
    is_free = devices.on_cpu() and config.steps_per_update > 1
    return common.compiler_options({"xla_backend_optimization_level": 1} if is_free else {})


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


class Program:
    """Traced programs, compiled for `size` runs and so many `episodes` of evaluation."""

    def __init__(
        self, algorithm: Algorithm, config: BaseConfig, size: int, episodes: int = 0
    ) -> None:
        self.size, self.lanes = size, Lanes(size, functools.partial(tile_size, algorithm, config))
        traced, lanes, options = algorithm.programs(config), self.lanes, compiler_options(config)
        self.place = lanes.place
        init = lanes.spread(lambda _, config, seed: traced.init(config, jax.random.key(seed)))
        init.__name__ = "first_states"
        configs, seeds = self.stack([config]), self.place(np.zeros(1, np.int32))
        by_lane = functools.partial(jax.ShapeDtypeStruct, sharding=lanes.sharding)
        self.state_shapes = jax.tree.map(
            lambda x: by_lane((lanes.count, *x.shape), x.dtype), traced.init.shapes
        )
        with ThreadPoolExecutor(1) as background:
            lowered = jax.jit(init).lower(None, configs, seeds)
            compiling = background.submit(lowered.compile, options)
            advance = jax.jit(lanes.spread(traced.advance), donate_argnums=2)
            self._advance = advance.lower(np.int32(1), configs, self.state_shapes).compile(options)
            self._init = compiling.result()
        usage: list[Any] = [self._advance.memory_analysis()]
        if episodes:
            evaluate = jax.jit(lanes.spread(functools.partial(_evaluate, algorithm, episodes)))
            lowered = evaluate.lower(np.int32(1), configs, self.state_shapes, seeds)
            self._evaluate = lowered.compile(options)
            usage.append(self._evaluate.memory_analysis())
        # Twice the state: a checkpoint copies it.
        most = max(2 * x.argument_size_in_bytes + x.temp_size_in_bytes for x in usage)
        self.memory = len(lanes.devices) * most

    def stack(self, configs: Sequence[BaseConfig]) -> BaseConfig:
        return jax.tree.map(lambda *floats: self.place(np.array(floats, float)), *configs)

    def init(self, configs: BaseConfig, seeds: Any) -> Any:
        return self._init(None, configs, self.place(np.array(seeds, np.int32)))

    def advance(self, configs: BaseConfig, states: Any, updates: int) -> tuple[Any, Metrics, Any]:
        """The new states (the old are consumed), and on the host the sums and the diverged."""
        states, sums, diverged = self._advance(np.int32(updates), configs, self._laid(states))
        return states, *jax.device_get((sums, diverged))

    def evaluate(self, configs: Any, states: Any, seeds: Any, updates: int) -> Metrics:
        seeds = self.place(np.array(seeds, np.int32))
        return jax.device_get(self._evaluate(np.int32(updates), configs, self._laid(states), seeds))

    def _laid(self, states: Any) -> Any:
        """XLA returns an empty array, as MuJoCo's state has, whole on every device."""
        put = functools.partial(jax.device_put, device=self.lanes.sharding)
        return jax.tree.map(lambda leaf: leaf if leaf.size else put(leaf), states)


def _evaluate(
    algorithm: Algorithm, episodes: int, updates: Any, config: Any, state: Any, seed: Any
) -> Metrics:
    """On episodes of a key that no training has. A file with no `policy_step` can only sample."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(EVAL_KEY), seed), updates)
    policy = Policy(config, state, algorithm, algorithm.task(config))
    cap = CONTINUING_EVAL_STEPS if policy.task.continuing else policy.step_cap
    scores, _, is_cut = policy.play(key, episodes, cap, bool(algorithm.policy_step))
    return {"eval_return": Pooled(scores.mean(), 1), "eval_cut": Pooled(is_cut.mean(), 1)}


def fit_program(algorithm: Algorithm, config: BaseConfig, runs: int, episodes: int = 0) -> Program:
    """The program for the fewest waves of even size that fit in memory."""
    budget, state = devices.memory_budget(), state_bytes(algorithm, config)
    _require_room(2 * state, budget)
    most = budget // (WORKING_MEMORY_GUESS * state)
    if devices.on_cpu():
        per_core = int(np.clip(CPU_WAVE_BYTES // state, 1, MAX_CPU_WAVE))
        most = min(most, per_core * jax.local_device_count())
    may_grow = not devices.on_cpu()  # the guess is cautious, and a card should be full
    while True:
        size = even_wave_size(runs, max(most, 1))
        try:
            program = Program(algorithm, config, size, episodes)
        except Exception as error:  # compiling tries kernels out on a card, and so can exhaust it
            devices.require_smaller_may_fit(error, size)
            most, may_grow = size // 2, False
            continue
        _require_room(program.memory * (size == 1), budget)
        most = size * budget // program.memory
        if most >= size and not (may_grow and even_wave_size(runs, most) > size):
            return program
        may_grow = False


def _require_room(one_run: int, budget: int) -> None:
    if one_run > budget:
        need = f"one run needs {one_run / 1e9:,.1f} GB, of {budget / 1e9:.1f} GB to spare"
        raise UsageError(f"--wave-size: {need}; shrink it, or try anyway with --wave-size 1")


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
    state = algorithm.programs(config).init.shapes
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
