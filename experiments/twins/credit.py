"""The twins beside three tuned baselines, where noise hides an action's result.

The twins have the general defaults. Each baseline gets a search of 12 trials on 2 seeds, and its
winner by AUC is scored. The twins were not designed on the last two tasks.
"""

import argparse
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from algos import ppo_gae, ppo_twins
from experiments import comparing, harness
from experiments.twins import reward_model

RANGES = {"lr": "log:5e-4:1e-2", "ent_coef": "log:0.003:0.2"}
BASELINES: dict[str, tuple[ModuleType, dict[str, Any]]] = {
    "GAE": (ppo_gae, RANGES | {"gae_lambda": "0.3:0.98"}),
    "Monte Carlo": (ppo_gae, RANGES | {"gae_lambda": [1.0], "gamma": "0.98:1"}),
    "reward model": (reward_model, RANGES | {"gae_lambda": "0.8:1", "gamma": [1.0]}),
}


class Task(NamedTuple):
    env: str
    total_steps: int
    env_params: dict[str, Any] = {}
    score: str = "success"


OWN = "experiments.twins.tasks"
TASKS = {
    "SeenNoise-40": Task("SeenNoise", 150_000, {"length": 40}),
    "Aim": Task("Aim", 100_000),
    "LateLanding": Task(f"{OWN}:LateLanding", 200_000),
    "Umbrella-70": Task(f"{OWN}:Umbrella", 200_000, {"chain_length": 70}, "last_reward"),
    "KeyToDoor": Task("KeyToDoor", 100_000),
    "BlurredEffect": Task(f"{OWN}:BlurredEffect", 50_000),
    "distractors": Task(f"{OWN}:umbrella_with_distractors", 50_000, score="last_reward"),
}
SHOWN = ("gamma", "gae_lambda", "lr", "ent_coef", "total_steps")


def lines(args: argparse.Namespace, name: str) -> comparing.Lines:
    shared, out = TASKS[name]._asdict(), args.out / name
    by = {"search_metric": f"{shared.pop('score')}_auc"}
    shared |= harness.small_ppo(args) | harness.fresh_seeds(args) | {"log_points": 25}
    found = {"twins": (harness.train(ppo_twins, out / "twins", shared), 0)}
    for method, (module, ranges) in BASELINES.items():
        found[method] = harness.search(args, module, out / method, shared | by, ranges, 12), 0
    return found


def draw_task(args: argparse.Namespace, axes: Any, name: str) -> list[dict[str, Any]]:
    own, rows = lines(args, name), []
    scores = comparing.compare(axes, own, TASKS[name].score)
    axes.set_title(f"{name}: {args.seeds} seeds, 95% band")
    axes.get_legend().remove()
    for row, (run, cell) in zip(scores, own.values(), strict=True):
        finals = np.sort(comparing.values(run, f"{TASKS[name].score}_final")[cell])
        row |= {"median": np.median(finals), "worst": finals[0]}
        row |= {key: run.cells[cell][key] for key in SHOWN}
        rows.append({"task": name} | row | {"gradient_noise": comparing.gradient_noise(run, cell)})
    return rows


def experiment(args: argparse.Namespace) -> None:
    with harness.figure(args, "twins_credit", panels=len(args.only) + 1, size=(4, 2.8)) as panels:
        pairs = zip(panels, args.only, strict=False)
        rows = [row for axes, name in pairs for row in draw_task(args, axes, name)]
        panels[-1].legend(*panels[0].get_legend_handles_labels(), loc="center")
        panels[-1].set_axis_off()
    harness.save_table(args, "twins_credit", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=8, parts=TASKS)
