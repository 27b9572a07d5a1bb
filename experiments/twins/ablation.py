"""ppo_twins.py with each of its parts left out in turn, on tasks that it was designed on."""

import argparse
from typing import Any

import numpy as np

from algos import ppo_twins
from experiments import comparing, harness
from experiments.twins import credit

OFF: dict[str, Any] = {
    "twins": 1,
    "spike": 1e9,
    "calm_power": 1.0,
    "hindsight": 0.0,
    "calm_critic": 0.0,
    "calm_std_step": 1.0,
}
TASKS = {name: credit.TASKS[name] for name in ("SeenNoise-40", "Aim", "Umbrella-70")}
TASKS["Glitch"] = credit.Task("experiments.traps.scales:Glitch", 100_000, score="right")
TASKS["PixelGrid-mini"] = credit.Task("PixelGrid-mini", 50_000, score="")


def task_rows(args: argparse.Namespace, name: str) -> list[dict[str, Any]]:
    settings = TASKS[name]._asdict()
    score = settings.pop("score")
    cells = [{"lr": ppo_twins.Config.lr}, *({flag: value} for flag, value in OFF.items())]
    settings |= harness.small_ppo(args) | harness.fresh_seeds(args)
    run = harness.train(ppo_twins, args.out / name, settings, cells=cells, log_points=10)
    finals = comparing.values(run, f"{score}_final" if score else "final_return")
    aucs = comparing.values(run, f"{score}_auc" if score else "auc")
    return [
        {"task": name, "without": flag}
        | {"median": np.median(final), "worst": final.min(), "auc": auc.mean()}
        for flag, final, auc in zip(["nothing", *OFF], finals, aucs, strict=True)
    ]


def experiment(args: argparse.Namespace) -> None:
    rows = [row for name in args.only for row in task_rows(args, name)]
    harness.save_table(args, "twins_ablation", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=4, parts=TASKS)
