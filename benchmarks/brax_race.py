"""Seconds from a command's start until one seed scores 1,500 on Brax's hopper, beside Brax's PPO.

    python benchmarks/brax_race.py

Both have the positional back end and an empty cache. Ours is the whole command, on a budget that is
enough for the score. Brax ships no PPO settings for the hopper, so it has the quickest of five that
were tried on a CPU, and is charged for an evaluation of 16 episodes after each 250,000 steps. Both
choices were made on seed 0. Brax is stopped at `PATIENCE` times our time. Keep the machine idle.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

SCORE, BUDGET, PATIENCE = 1500, 2_000_000, 3
SEEDS = (100, 101, 102)
TUNED: dict[str, Any] = {"num_envs": 128, "batch_size": 16, "unroll_length": 20}
TUNED |= {"num_minibatches": 16, "num_updates_per_batch": 4, "learning_rate": 3e-4}
TUNED |= {"discounting": 0.99, "entropy_cost": 1e-3, "reward_scaling": 10}


def ours(seed: int) -> tuple[float, float]:
    """The seconds, and the final return."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--env brax/hopper --env-params backend=positional --total-steps {BUDGET}"
        flags += f" --seeds 1 --first-seed {seed}"
        command = [sys.executable, "-m", "algos.ppo_gae", *flags.split()]
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
        start = time.time()
        subprocess.run([*command, "--out", f"{folder}/run"], env=variables, check=True)
        wall = time.time() - start
        import pandas as pd

        return wall, pd.read_csv(f"{folder}/run/summary.csv")["final_return"].median()


class Stopped(Exception):
    pass


def brax(seed: int, start: float, limit: float) -> tuple[float, float, int]:
    """The seconds, the best score so far, and the steps."""
    import brax_apg  # noqa: F401  it supplies a function that Brax calls, and that JAX has removed
    import jax
    from brax import envs
    from brax.training.agents.ppo.train import train

    jax.config.update("jax_enable_compilation_cache", False)
    scores = {0: 0.0}

    def progress(steps: int, metrics: dict[str, Any]) -> None:
        scores[steps] = float(metrics["eval/episode_reward"])
        if scores[steps] > SCORE or time.time() - start > limit:
            raise Stopped

    size: dict[str, Any] = {"num_timesteps": 50_000_000, "num_evals": 201, "num_eval_envs": 16}
    size |= {"episode_length": 1000, "normalize_observations": True, "seed": seed}
    with contextlib.suppress(Stopped):
        train(
            envs.get_environment("hopper", backend="positional"),
            progress_fn=progress,
            **size,
            **TUNED,
        )
    return time.time() - start, max(scores.values()), max(scores)


if __name__ == "__main__":
    for seed in SEEDS:
        seconds, score = ours(seed)
        print(f"seed {seed}: purepg has {score:,.0f} at {seconds:.0f} s", flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peer = process.submit(brax, seed, time.time(), PATIENCE * seconds).result()
        print("Brax's PPO has {1:,.0f} at {0:.0f} s, and step {2:,}".format(*peer), flush=True)
