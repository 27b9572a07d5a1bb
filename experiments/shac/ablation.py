"""shac.py with each of its departures left out in turn, on short runs of fresh seeds.

The table has the median and the worst final score, and the mean score over the run.
"""

import argparse
from typing import Any

import numpy as np

from algos import shac
from experiments import comparing, harness
from experiments.shac import compare

STEPS = 100_000
TASKS = (*compare.DESIGN, "Bidding", "Fence", "Cliff", "Detached")
CHANGES: dict[str, dict[str, Any]] = {
    "nothing": {"lr": shac.Config.lr},
    "never corrected": {"tolerance": 1.0},
    "always corrected": {"tolerance": 0.0},
    "wrong slopes kept whole": {"distrust": 0.0},
    "no pooling of checks": {"check_memory": 1.0},
    "no cap on slopes": {"slope_cap": 1e9},
    "outputs unscaled": {"output_scale": 1.0},
    "log_std at the usual step": {"std_step": 1.0},
    "no floor": {"least_std": 1e-9, "narrowing": 0.3},  # the same ceiling
    "no ceiling": {"narrowing": 0.0},
    "no close-up": {"detail": 0.0},
}
# Each needs a compilation of its own, so only the smooth tasks have them.
SWITCHES: dict[str, dict[str, Any]] = {
    "no checks": {"check_every": 0},
    "clipped actions": {"squash": False},
    "raw rewards": {"norm_reward": False},
    "bootstrap at the limit": {"bootstrap_limit": True},
}
ENDS = {"ends not compared": {"compare_ends": False}}  # only on Cliff do actions end episodes


def experiment(args: argparse.Namespace) -> None:
    rows = []
    for name in args.only:
        env = compare.TASKS[name][0]
        changes = CHANGES | (SWITCHES if env in compare.DESIGN and not args.quick else {})
        changes |= ENDS if name == "Cliff" else {}
        settings = {"env": env, "total_steps": 1024 if args.quick else STEPS, "log_points": 10}
        settings |= harness.fresh_seeds(args) | {"cells": list(changes.values()), "wave_size": 4}
        run = harness.train(shac, args.out / name, settings)
        finals, aucs = (comparing.values(run, score) for score in ("final_return", "auc"))
        for change, final, auc in zip(changes, finals, aucs, strict=True):
            scores = {"median": np.median(final), "worst": final.min(), "auc": auc.mean()}
            rows.append({"task": name, "change": change} | scores)
    harness.save_table(args, "shac_ablation", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=4, parts=TASKS)
