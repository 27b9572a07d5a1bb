"""Seconds from a command's start until the median of 64 seeds passes 475 on CartPole-v1.

    python benchmarks/time_to_solve.py

Each contender has the settings that it ships, a budget of 100,000 steps and an empty cache. Ours is
the whole command, less the training after its curve passes; the curve lags by an episode.
rejax is stopped when its policy passes, and is not charged for playing it. Keep the machine idle.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

SEEDS, STEPS, BAR = 64, 100_000, 475
REJAX = {"num_envs": 5, "num_steps": 100, "num_epochs": 5, "num_minibatches": 5}  # its own config
REJAX_FLOATS = {"learning_rate": 7.5e-4, "max_grad_norm": 0.5}


def ours() -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"-m algos.ppo_gae --env CartPole-v1 --seeds {SEEDS} --total-steps {STEPS} --out"
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
        start = time.time()
        command = [sys.executable, *flags.split(), f"{folder}/run"]
        subprocess.run(command, env=variables, check=True, capture_output=True)
        wall = time.time() - start
        import sweep  # late, so that rejax's process does not pay for it

        run = sweep.load(f"{folder}/run")
    steps, curves = run.score_curves(0)
    passed = steps[np.median(curves, 0) > BAR][0]
    return wall - run.config["run_seconds"] * (1 - passed / steps[-1]), passed


def rejax(start: float) -> tuple[float, int]:
    import gymnax
    import jax
    from gymnax.wrappers import LegacyStepAPIWrapper
    from rejax import PPO
    from rejax.evaluate import evaluate

    class FiveValues(LegacyStepAPIWrapper):
        def __deepcopy__(self, memo: dict) -> "FiveValues":
            return self

    env, params = gymnax.make("CartPole-v1")
    task = {"env": FiveValues(env), "env_params": params}
    peer = PPO.create(**task, agent_kwargs={"activation": "tanh"}, **REJAX, **REJAX_FLOATS)

    def train(state: Any) -> Any:
        return jax.lax.fori_loop(0, 2, lambda _, state: peer.train_iteration(state), state)

    def play(state: Any) -> jax.Array:
        return evaluate(peer.make_act(state), state.rng, *task.values(), 2, 500)[1].mean()

    states = jax.jit(jax.vmap(peer.init_state))(jax.random.split(jax.random.key(0), SEEDS))
    train_all, play_all = jax.jit(jax.vmap(train)), jax.jit(jax.vmap(play))
    for steps in range(1000, STEPS + 1, 1000):
        states = jax.block_until_ready(train_all(states))
        paused = time.time()
        if np.median(play_all(states)) > BAR:
            return paused - start, steps
        start += time.time() - paused
    return float("inf"), STEPS


if __name__ == "__main__":
    for _ in range(3):
        print("purepg: {:.1f} s, at step {:,}".format(*ours()), flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(rejax, time.time()).result()
        print("rejax: {:.1f} s, at step {:,}".format(*result), flush=True)
