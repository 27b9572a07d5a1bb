"""ppo_gae.py with no flag, on tasks whose shapes can be read in two ways. The best return is 1."""

import argparse
from typing import Any

import numpy as np

from algos import ppo_gae
from experiments import comparing, harness

DESIGNED_ON = {"Column12": 50_000, "Mirror8": 50_000, "Stock10": 100_000}
DESIGNED_ON |= {"Walk3x6x7": 20_000, "Walk48": 20_000}
SET_ASIDE = {"Column6": 50_000, "Next16": 50_000, "Stock20": 100_000, "Crowd8x5x9": 100_000}
SET_ASIDE |= {"Walk4x32x64": 20_000, "Walk2x36x44": 20_000}
STEPS = DESIGNED_ON | SET_ASIDE


def score(args: argparse.Namespace, name: str) -> dict[str, Any]:
    own = {"env": f"experiments.structure.lookalikes:{name}", "total_steps": STEPS[name]}
    own |= harness.fresh_seeds(args) | harness.small_ppo(args) | {"log_points": 10}
    run = harness.train(ppo_gae, args.out / name, own, wave_size=args.seeds)
    (finals,) = comparing.values(run, "final_return")
    row = {"task": name, "set_aside": name in SET_ASIDE, "steps": own["total_steps"]}
    row["network"] = run.policy().task.network
    return row | {"median": np.median(finals), "worst": finals.min()}


def experiment(args: argparse.Namespace) -> None:
    harness.save_table(args, "structure_readings", [score(args, name) for name in args.only])


if __name__ == "__main__":
    harness.main(experiment, seeds=3, parts=STEPS)
