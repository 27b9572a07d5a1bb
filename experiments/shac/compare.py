"""shac.py beside ppo_gae.py and ppo_twins.py, each with its defaults, on fresh seeds.

A score is that of the final sampled policy, on episodes whose luck every method shares. `short` is
how far that falls below the task's own rule on the same episodes, in percent.
"""

import argparse
from typing import Any

import numpy as np

import envs
import sweep
from algos import ppo_gae, ppo_twins, shac
from experiments import harness
from sweep.report.stats import mean_interval

TRAPS = "experiments.shac.traps"
DESIGN = dict.fromkeys(["Regulator", "Savings", "Inventory", "Pendulum-v1"], 500_000)
FAULTY = dict.fromkeys(["Bidding", *(f"{TRAPS}:{x}" for x in ("Fence", "Cliff"))], 200_000)
FAULTY |= {f"{TRAPS}:{x}": 200_000 for x in ("Detached", "Rounded")}
# These were set aside, but a first look at them changed the horizon, init_std and critic_lr.
SEEN = {"Hedging": 500_000, "Reacher-misc": 100_000, "PointRobot-misc": 100_000}
# No choice rests on these. Whoever changes the file after a look must move them up.
SET_ASIDE = dict.fromkeys(["Swimmer-misc", "brax/reacher"], 100_000)
SET_ASIDE |= {f"playground/{x}": 100_000 for x in ("CartpoleBalance", "PendulumSwingup")}
ALL = DESIGN | FAULTY | SEEN | SET_ASIDE
TASKS = {name.rpartition(":")[2]: (name, x) for name, x in ALL.items()}


def played(run: sweep.Run, env: str, quick: bool = False) -> np.ndarray:
    """Each seed's score, on luck of its own. A suite's physics is slow, so it gets few episodes."""
    task = envs.Task(*envs.make(env))
    size: dict[str, Any] = {"episodes": 512}
    if task.continuing:
        size = {"episodes": 32, "max_steps": 2000}
    if envs.registry.suite_of(env) or quick:
        size["episodes"] = 8
    return sweep.play(run, env=env, **size)["return"].to_numpy()


def rule_scores(args: argparse.Namespace, env: str) -> np.ndarray | None:
    made, params = envs.make(env)
    if not hasattr(made, "rule"):
        return None
    settings = {"env": env, "total_steps": 100} | harness.fresh_seeds(args)
    run = harness.train(own_rule, args.out / env.rpartition(":")[2] / "rule", settings, task=env)
    return played(run, env, args.quick)


def own_rule(obs: Any, key: Any, task: str = "") -> Any:
    env, params = envs.make(task)
    return env.rule(obs, params)


def task_rows(args: argparse.Namespace, name: str) -> list[dict[str, Any]]:
    env, steps = TASKS[name]
    settings = {"env": env, "total_steps": 1024 if args.quick else steps}
    settings |= harness.fresh_seeds(args)
    rule, rows = rule_scores(args, env), []
    for module in (shac, ppo_twins) if args.quick else (shac, ppo_gae, ppo_twins):
        method = module.__name__.removeprefix("algos.")
        run = harness.train(module, args.out / name / method, settings, log_points=20)
        scores = played(run, env, args.quick)
        row = {"task": name, "steps": steps, "method": method}
        row |= {"median": np.median(scores), "worst": scores.min(), "ci": mean_interval(scores)[1]}
        row["auc"] = run.summary["auc"].mean()
        row["corrected"] = run.curves["corrected"].mean() if module is shac else 0.0
        if rule is not None:
            short = 100 * (rule - scores) / abs(rule)
            row |= {"rule": rule.mean(), "short": np.median(short), "worst_short": short.max()}
        rows.append(row)
    return rows


def experiment(args: argparse.Namespace) -> None:
    harness.save_table(args, "shac", [row for name in args.only for row in task_rows(args, name)])


if __name__ == "__main__":
    harness.main(experiment, seeds=8, parts=TASKS)
