"""What `--search 64` saves and loses, beside running every trial, and beside Optuna.

    python benchmarks/searching.py halving    # steps spent, and the winner's gain on fresh seeds
    python benchmarks/searching.py optuna     # seconds; keep the machine idle

A gain is the AUC above that of a policy that does not learn. Optuna takes one trial at a time, of
the same steps and seeds: through `sweep.run`, and through our loop compiled only once.
"""

import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import sweep
from algos import ppo_gae
from sweep.train import devices, grid, program

TASKS = {"CartPole-v1": 30_000, "Acrobot-v1": 50_000, "Pendulum-v1": 100_000}
RANGES = {"lr": "log:1e-5:1e-1", "gamma": "0.9:0.999", "gae_lambda": "0.5:1"}
TRIALS, SEEDS = 64, 2
TIMED: dict[str, Any] = {"env": "CartPole-v1", "total_steps": TASKS["CartPole-v1"]}


def halving(folder: Path) -> None:
    for env, steps in TASKS.items():
        own: dict[str, Any] = {"env": env, "total_steps": steps, "log_points": 10, "wave_size": 16}
        found = sweep.run(ppo_gae, **own, search=TRIALS, sweep=RANGES, out=folder / env / "search")
        assert found.search is not None
        same_seeds: dict[str, Any] = {"first_seed": grid.FIRST_SEARCH_SEED, "seeds": SEEDS}
        cells = found.search[list(RANGES)]
        whole = sweep.run(ppo_gae, **own, **same_seeds, cells=cells, out=folder / env / "whole")
        best = whole.summary["auc"].to_numpy().reshape(TRIALS, SEEDS).mean(1)
        rivals = [found.swept(0), whole.swept(int(jax.numpy.nanargmax(best))), {"lr": 0}]
        fresh = sweep.run(ppo_gae, **own, cells=rivals, seeds=16, out=folder / env / "fresh")
        ours, theirs, untrained = fresh.summary["auc"].to_numpy().reshape(3, -1).mean(1)
        spent = found.search["steps"].sum() / (TRIALS * whole.cells[0]["steps_run"])
        kept = (ours - untrained) / (theirs - untrained)
        print(f"{env}: {spent:.0%} of the steps, {kept:.0%} of the gain ({ours:.1f}, {theirs:.1f})")


def ours(folder: Path) -> None:
    sweep.run(ppo_gae, **TIMED, search=TRIALS, sweep=RANGES, seeds=SEEDS, out=folder)


def one_at_a_time(score: Callable[[int, dict[str, float]], float]) -> None:
    import optuna

    def objective(trial: optuna.Trial) -> float:
        trial.suggest_float("lr", 1e-5, 1e-1, log=True)
        trial.suggest_float("gamma", 0.9, 0.999)
        trial.suggest_float("gae_lambda", 0.5, 1)
        return score(trial.number, trial.params)

    optuna.create_study(direction="maximize").optimize(objective, TRIALS)


def optuna_on_sweep_run(folder: Path) -> None:
    def score(number: int, settings: dict[str, Any]) -> float:
        run = sweep.run(ppo_gae, **TIMED, **settings, seeds=SEEDS, out=folder / str(number))
        return run.summary["auc"].mean()

    one_at_a_time(score)


def optuna_on_one_compilation(_: Path) -> None:
    devices.start()
    lanes, config = program.Lanes(SEEDS, lambda _: 1), ppo_gae.Config(**TIMED)
    spread = lanes.spread(lambda config, seed: ppo_gae.train(config, jax.random.key(seed))[1])
    train = jax.jit(spread, compiler_options=program.compiler_options(config))
    turns = lanes.split(np.arange(SEEDS))

    def score(_: int, settings: dict[str, Any]) -> float:
        config = ppo_gae.Config(**TIMED, **settings)
        return float(np.nanmean([train(config, seeds)["return"] for seeds in turns]))

    one_at_a_time(score)


def seconds(contender: Callable[[Path], None], folder: Path) -> float:
    jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
    start = time.perf_counter()
    contender(folder / "runs")
    return time.perf_counter() - start


def race(folder: Path) -> None:
    for contender in (ours, optuna_on_one_compilation, optuna_on_sweep_run):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            taken = process.submit(seconds, contender, folder / contender.__name__).result()
        print(f"{contender.__name__}: {taken:.1f} s", flush=True)


if __name__ == "__main__":
    if not (part := {"halving": halving, "optuna": race}.get(" ".join(sys.argv[1:]))):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        part(Path(scratch))
