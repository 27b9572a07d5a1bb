"""IAE beside its placebo and three tuned baselines, where noise hides an action's result.

IAE and its placebo run as they ship. Each baseline gets a search of 12 trials on 4 seeds, and
its best by AUC is scored. `headline` draws the README's figure, and needs SeenNoise-40 and every
Umbrella.
"""

import argparse
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from algos import ppo_gae, ppo_iae
from experiments import comparing, harness
from experiments.credit import picture, reward_model

RANGES = {"lr": [1e-3, 3e-3, 1e-2], "ent_coef": [0.005, 0.08]}
BASELINES: dict[str, tuple[ModuleType, dict[str, Any]]] = {
    "GAE": (ppo_gae, RANGES | {"gae_lambda": [0.3, 0.95]}),
    "Monte Carlo": (ppo_gae, RANGES | {"gae_lambda": [1.0], "gamma": [0.98, 1.0]}),
    "reward model": (reward_model, RANGES | {"gae_lambda": [0.3, 1.0], "gamma": [1.0]}),
}


class Task(NamedTuple):
    settings: dict[str, Any]
    score: str = "success"


UMBRELLA = {"env": f"{Path(__file__).with_name('tasks.py')}:Umbrella"}
UMBRELLA |= ppo_gae.Config.tuned["UmbrellaChain-bsuite"]
LENGTHS = (10, 40, 70, 100)
TASKS = {
    "SeenNoise": Task({"env": "SeenNoise"}),
    "SeenNoise-40": Task(
        {"env": "SeenNoise", "env_params": {"length": 40}, "total_steps": 150_000}
    ),
    "Aim": Task({"env": "Aim"}),
    "DelayedEffect": Task({"env": "DelayedEffect"}),
    "KeyToDoor": Task({"env": "KeyToDoor"}),
} | {
    f"Umbrella-{n}": Task(UMBRELLA | {"env_params": {"chain_length": n}}, "last_reward")
    for n in LENGTHS
}
SHOWN = ("gamma", "gae_lambda", "lr", "ent_coef", "total_steps")


def lines(args: argparse.Namespace, name: str) -> comparing.Lines:
    task, out = TASKS[name], args.out / name
    shared, seeds = task.settings | harness.small_ppo(args), harness.fresh_seeds(args)
    ours = harness.train(ppo_iae, out / "IAE", shared, **seeds, sweep={"hindsight": [1, 0]})
    found = {"IAE": (ours, 0), "placebo": (ours, 1)}
    if name == "KeyToDoor" or name.startswith("Umbrella"):  # a later state shows the action
        other = "transition" if ours.cells[0]["condition_on"] == "reward" else "reward"
        run = harness.train(ppo_iae, out / f"{other}s", shared, seeds, condition_on=other)
        found[f"IAE on {other}s"] = run, 0
    for method, (module, ranges) in BASELINES.items():
        by = {"search_metric": f"{task.score}_auc", "search_seeds": 4}
        found[method] = harness.search(args, module, out / method, shared | seeds | by, ranges), 0
    return dict(sorted(found.items(), key=lambda line: "IAE on" in line[0]))  # colours stay put


def draw_task(args: argparse.Namespace, axes: Any, name: str) -> list[dict[str, Any]]:
    own = lines(args, name)
    rows = comparing.compare(axes, own, TASKS[name].score)
    axes.set_title(f"{name}: {args.seeds} seeds, 95% band")
    return [
        {"task": name}
        | row
        | {"final_median": np.median(comparing.values(run, f"{TASKS[name].score}_final")[cell])}
        | {"final_return": comparing.values(run, "final_return")[cell].mean()}
        | {key: run.cells[cell][key] for key in SHOWN}
        | picture.late_logs(run, cell)
        for row, (run, cell) in zip(rows, own.values(), strict=True)
    ]


def draw_lengths(args: argparse.Namespace, axes: Any) -> None:
    by_length = [lines(args, f"Umbrella-{length}") for length in LENGTHS]
    for method in by_length[0]:
        cells = [own[method] for own in by_length]
        finals = [comparing.values(run, "last_reward_final")[cell] for run, cell in cells]
        comparing.draw_mean(axes, LENGTHS, np.transpose(finals), method, marker=".")
    axes.set(title="UmbrellaChain-bsuite", xlabel="chain_length", ylabel="final return")
    axes.legend(loc="upper center", ncols=3, fontsize=7)
    axes.set_ylim(top=1.35)  # room for the legend


def experiment(args: argparse.Namespace) -> None:
    if names := [name for name in TASKS if name in args.only]:
        with harness.figure(args, "credit_tasks", panels=len(names), size=(4.4, 3.1)) as panels:
            pairs = zip(panels, names, strict=True)
            rows = [row for axes, name in pairs for row in draw_task(args, axes, name)]
        harness.save_table(args, "credit_tasks", rows)
    if "headline" in args.only:
        with harness.figure(args, "credit_assignment", panels=3, size=(4.2, 3.2)) as panels:
            draw_task(args, panels[0], "SeenNoise-40")
            panels[0].legend(loc=(0.62, 0.45), fontsize=7)
            draw_lengths(args, panels[1])
            picture.draw_gates(panels[2], lines(args, "SeenNoise-40")["IAE"][0], 0)


if __name__ == "__main__":
    harness.main(experiment, seeds=16, parts=[*TASKS, "headline"])
