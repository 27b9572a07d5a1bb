"""An algorithm compiled for a wave of runs, spread over the local devices."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import common
from common import BaseConfig, Metrics, Pooled, select
from sweep.errors import UsageError
from sweep.store.contract import Algorithm
from sweep.store.digest import joined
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


def _options_to_run_once() -> dict[str, Any]:
    """On CPU these compile in a third of the time. jaxlib 0.11 lost the second."""
    hasty: dict[str, Any] = {"xla_backend_optimization_level": 0}
    hasty |= {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return common.compiler_options(hasty if devices.on_cpu() else {})


class Lanes:
    """The one rule for spreading runs: in turns, each of which gives every device a tile of them.

    The host takes the turns, since a compiled loop over them would add a kernel for every array.
    """

    def __init__(self, runs: int, tile_for: Callable[[int], int]) -> None:
        local = jax.local_devices()
        per_device = _ceil_div(runs, len(local))
        self.devices, self.tile = local[: _ceil_div(runs, per_device)], tile_for(per_device)
        self.count = len(self.devices) * self.tile
        self.sharding = NamedSharding(Mesh(self.devices, "runs"), PartitionSpec("runs"))

    def turns(self, runs: int) -> np.ndarray:
        """The run in each lane, as [turns, lanes]. Spare lanes repeat the last."""
        return np.arange(runs + -runs % self.count).clip(max=runs - 1).reshape(-1, self.count)

    def place(self, lanes: Any) -> Any:
        return jax.device_put(lanes, self.sharding)

    def split(self, tree: Any) -> list[Any]:
        """Arrays with a row for each run, as a tree on the devices for each turn."""
        runs = len(jax.tree.leaves(tree)[0])
        return [self.place(select(tree, rows)) for rows in self.turns(runs)]

    def shaped(self, tree: Any) -> Any:
        """The shapes of a turn, from those of one run."""
        by_lane = functools.partial(jax.ShapeDtypeStruct, sharding=self.sharding)
        return jax.tree.map(lambda x: by_lane((self.count, *x.shape), x.dtype), tree)

    def spread(self, function: Callable) -> Callable:
        """`function(shared, *one_run)` as `function(shared, *one_turn)`."""

        def on_one_device(shared: Any, lanes: tuple) -> Any:
            if self.tile > 1:
                return jax.vmap(functools.partial(function, shared))(*lanes)
            # A tile of one has no batch axis, so that its products stay plain ones.
            return select(jax.tree.map(jnp.asarray, function(shared, *select(lanes, 0))), None)

        mesh, by_run = self.sharding.mesh, self.sharding.spec
        specs: Any = {"in_specs": (PartitionSpec(), by_run), "out_specs": by_run}
        sharded = jax.shard_map(on_one_device, mesh=mesh, check_vma=False, **specs)
        return lambda shared, *lanes: sharded(shared, lanes)


class Program:
    """Traced programs, compiled for up to `size` runs and so many `episodes` of evaluation.

    Its `inputs` and `states` are lists, with an entry for each turn of its lanes.
    """

    def __init__(
        self, algorithm: Algorithm, config: BaseConfig, size: int, episodes: int = 0
    ) -> None:
        self.size, self.lanes = size, Lanes(size, functools.partial(tile_size, algorithm, config))
        traced, lanes, options = algorithm.programs(config), self.lanes, compiler_options(config)
        self._outcome = jax.tree.structure(traced.advance.shapes[1:])

        def advance(updates: jax.Array, inputs: tuple, state: Any) -> tuple:
            state, *outcome = traced.advance(updates, inputs[0], state)
            return state, jnp.array(jax.tree.leaves(outcome), float)  # one array is one transfer

        init = lanes.spread(lambda _, inputs: traced.init(inputs[0], jax.random.key(inputs[1])))
        init.__name__ = "first_states"
        inputs = lanes.shaped(jax.eval_shape(lambda: select(_stacked([config], [0]), 0)))
        self.state_shapes = lanes.shaped(traced.init.shapes)
        shapes = np.int32(1), inputs, self.state_shapes
        with ThreadPoolExecutor(1) as background:
            lowered = jax.jit(init).lower(None, inputs)
            compiling = background.submit(lowered.compile, _options_to_run_once())
            lowered = jax.jit(lanes.spread(advance), donate_argnums=2).lower(*shapes)
            self._advance, self._init = lowered.compile(options), compiling.result()
        usage: list[Any] = [self._advance.memory_analysis()]
        if episodes:
            evaluate = jax.jit(lanes.spread(functools.partial(_evaluate, algorithm, episodes)))
            self._evaluate = evaluate.lower(*shapes).compile(options)
            usage.append(self._evaluate.memory_analysis())
        copies = 2 * len(lanes.turns(size))  # twice the state, since a checkpoint copies it
        most = max(copies * x.argument_size_in_bytes + x.temp_size_in_bytes for x in usage)
        self.memory = len(lanes.devices) * most

    def inputs(self, configs: Sequence[BaseConfig], seeds: Any) -> list:
        return self.lanes.split(_stacked(configs, seeds))

    def init(self, inputs: list) -> list:
        return [self._init(None, own) for own in inputs]

    def advance(self, inputs: list, states: list, updates: int) -> tuple[list, Metrics, Any]:
        """The new states (the old are consumed), and on the host the sums and the diverged."""
        turns = self._each(self._advance, inputs, states, updates)
        sums, diverged = jax.tree.unflatten(self._outcome, joined([row for _, row in turns]).T)
        return [state for state, _ in turns], sums, diverged > 0

    def evaluate(self, inputs: list, states: list, updates: int) -> Metrics:
        return joined(self._each(self._evaluate, inputs, states, updates))

    def _each(self, compiled: Callable, inputs: list, states: list, updates: int) -> list:
        # XLA returns an empty array, as MuJoCo's state has, whole on every device.
        states = jax.tree.map(lambda leaf: leaf if leaf.size else self.lanes.place(leaf), states)
        return [compiled(np.int32(updates), *turn) for turn in zip(inputs, states, strict=True)]


def _stacked(configs: Sequence[BaseConfig], seeds: Any) -> tuple[BaseConfig, np.ndarray]:
    return jax.tree.map(lambda *x: np.array(x, float), *configs), np.array(seeds, np.int32)


def _evaluate(
    algorithm: Algorithm, episodes: int, updates: Any, inputs: tuple, state: Any
) -> Metrics:
    """On episodes of a key that no training has. A file with no `policy_step` can only sample."""
    config, seed = inputs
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
