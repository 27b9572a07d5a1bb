"""ppo_gae.py with each of its departures from ppo.py left out in turn, on fresh seeds.

The table has a row for each task and departure, with the median and the worst final score, and the
mean score over the run. A flag that needs a compilation of its own is left out on a few tasks.
"""

import argparse
from typing import Any

import numpy as np

from algos import ppo_gae
from experiments import bed, comparing, harness

TRAPS = {
    "ends:Guarded": 150_000,
    "ends:Switched": 100_000,
    "ends:OutOfBounds": 100_000,
    "ends:Skipping": 100_000,
    "ends:Lease": 200_000,
    "ends:Corridor": 200_000,
    "scales:Shortcut": 500_000,
    "scales:NothingInSight": 100_000,
    "scales:Seasons": 500_000,
    "taxi:Taxi": 300_000,
}
HALVES = {
    "traps": {f"experiments.traps.{name}": steps for name, steps in TRAPS.items()},
    "design": bed.steps(bed.DESIGN) | {"LunarLander": 400_000},
}
OWN_SCORES = {"Shortcut": "safe"}
# Each as ppo.py has it.
OFF: dict[str, Any] = {
    "centring": 0.0,
    "gamma": 0.99,
    "first_gamma": 1.0,
    "detail": 0.0,
    "fade_in": 0.0,
    "novelty": 0.0,
    "adv_memory": 0.0,
    "barrier": 0.0,
    "ent_decay": 0.0,
    "stagger": 0.0,
    "max_grad_norm": 0.5,
}
SWITCHES = {
    "norm_reward": ("Switched", "Pendulum-v1"),
    "norm_obs": ("NothingInSight", "SparsePointMass"),
    "half_ranges": ("Pendulum-v1",),
}


def task_rows(args: argparse.Namespace, env: str, steps: int) -> list[dict[str, Any]]:
    task = env.rpartition(":")[2]
    changes = OFF | {flag: False for flag, tasks in SWITCHES.items() if task in tasks}
    cells = [{"lr": ppo_gae.Config.lr}, *({flag: value} for flag, value in changes.items())]
    own = {"env": env, "total_steps": steps, "cells": cells, "log_points": 10}
    own |= harness.fresh_seeds(args) | harness.small_ppo(args) | {"wave_size": 8}
    run = harness.train(ppo_gae, args.out / task, own)
    score = OWN_SCORES.get(task)
    finals = comparing.values(run, f"{score}_final" if score else "final_return")
    aucs = comparing.values(run, f"{score}_auc" if score else "auc")
    return [
        {"task": task, "steps": steps, "without": flag}
        | {"median": np.median(final), "worst": final.min(), "auc": auc.mean()}
        for flag, final, auc in zip(["nothing", *changes], finals, aucs, strict=True)
    ]


def experiment(args: argparse.Namespace) -> None:
    tasks = [task for half in args.only for task in HALVES[half].items()]
    tasks = tasks[2:3] if args.quick else tasks
    harness.save_table(args, "departures", [x for task in tasks for x in task_rows(args, *task)])


if __name__ == "__main__":
    harness.main(experiment, seeds=4, parts=HALVES)
