"""The time and memory of a test of a data set and of its report, as instances and seeds grow.

    python benchmarks/data_set.py

Each command is a new process with no cached programs, so starting and compiling are counted.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

from envs import instances

ROOT = Path(__file__).resolve().parents[1]
SIZES = (100, 16), (10_000, 16), (2_500, 64), (5_000, 64), (10_000, 64)  # instances, and seeds
STEPS, FEATURES = 10, 8
QUIET: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@struct.dataclass
class Params(environment.EnvParams):
    size: int = struct.field(pytree_node=False, default=64)
    instance: int = instances.ANY
    max_steps_in_episode: int = STEPS


@struct.dataclass
class State(environment.EnvState):
    offers: jax.Array


class Offers(environment.Environment):
    """An instance is ten rows of offers, and each step earns the one that it takes."""

    default_params = Params()

    def instances_in_split(self, params: Params) -> int:
        return params.size

    def reset_env(self, key: jax.Array, params: Params) -> tuple[jax.Array, State]:
        every = np.random.default_rng(0).random((params.size, STEPS, FEATURES), np.float32)
        offers = jnp.asarray(every)[instances.pick(key, self, params)]
        return offers[0], State(time=jnp.int32(0), offers=offers)

    def step_env(self, key: jax.Array, state: State, action: Any, params: Params) -> tuple:
        later = State(time=state.time + 1, offers=state.offers)
        obs = state.offers[later.time % STEPS]
        return obs, later, state.offers[state.time, action], False, {}

    def action_space(self, params: Params) -> spaces.Discrete:
        return spaces.Discrete(FEATURES)

    def observation_space(self, params: Params) -> spaces.Box:
        return spaces.Box(0, 1, (FEATURES,))


def measured(command: str, folder: str) -> str:
    """Its seconds on the clock and on the cores, and its peak memory."""
    with tempfile.TemporaryDirectory() as cache:
        variables = {"JAX_COMPILATION_CACHE_DIR": cache, "PYTHONPATH": str(ROOT)}
        words, start = [sys.executable, "-m", *command.split()], time.perf_counter()
        with subprocess.Popen(words, cwd=folder, env=os.environ | variables, **QUIET) as child:
            _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"python -m {command} failed")
    clock, cores = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{clock:5.1f} s, {cores:5.1f} core-s, {usage.ru_maxrss / 1e3:4.0f} MB"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        own = "--env benchmarks.data_set:Offers --total-steps 512"
        measured(f"sweep.rule {own} --seeds 2 --out rule", folder)
        for seeds in sorted({seeds for _, seeds in SIZES}):
            measured(f"algos.ppo_gae {own} --network mlp --seeds {seeds} --out {seeds}", folder)
        for size, seeds in SIZES:
            for earlier in Path(folder).glob("*/tests"):
                shutil.rmtree(earlier)
            measured(f"sweep.play rule --env-params size={size}", folder)
            test = measured(f"sweep.play {seeds} --env-params size={size} --greedy", folder)
            report = measured(f"sweep.report rule {seeds} --out report", folder)
            kept = sum(file.stat().st_size for file in Path(folder).glob(f"{seeds}/tests/*/*"))
            print(f"{size:6,} instances on {seeds} seeds: test {test}, {kept / 1e6:.1f} MB kept")
            print(f"{'':28}report {report}")
