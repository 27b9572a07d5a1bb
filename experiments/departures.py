"""ppo_gae.py beside a plain PPO, and with each of its departures left out, on fresh seeds.

design, traps  every setting on each task; a second table counts the tasks on which it differs
switches       the flags that need a compilation of their own, on a few tasks
"""

import argparse
from typing import Any

import pandas as pd
from scipy import stats

from algos import ppo, ppo_gae
from experiments import bed, comparing, harness
from sweep.arguments import argument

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
    "taxi:Taxi": 500_000,
}
HALVES = {
    "design": bed.steps(bed.DESIGN) | {"LunarLander": 300_000},
    # `Guarded` is Pendulum again.
    "traps": {f"experiments.traps.{x}": steps for x, steps in TRAPS.items() if x != "ends:Guarded"},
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
USUAL = OFF | {"adam_eps": 1e-5}
PLAIN = USUAL | {"ent_coef": ppo.Config.ent_coef, "gae_lambda": ppo.Config.gae_lambda}
PLAIN_STEP_SIZES = (2.5e-4, 1e-3, 3.2e-3)


def without(*flags: str) -> dict[str, dict[str, Any]]:
    return {f"no {', '.join(flags)}": {flag: USUAL[flag] for flag in flags}}


SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {},
    **{f"no {flag}": {flag: value} for flag, value in USUAL.items()},
    **without("fade_in", "detail"),
    **without("fade_in", "detail", "novelty"),
    **without("fade_in", "adam_eps", "max_grad_norm"),
    "constant entropy 0.01": {"ent_coef": 0.01, "ent_decay": 0.0, "barrier": 0.0},
    "constant barrier 0.01": {"ent_coef": 0.01, "ent_decay": 0.0},
    "ent_coef 0.03": {"ent_coef": 0.03},
    "lr 1e-3": {"lr": 1e-3},
    "lr 6e-3": {"lr": 6e-3},
    "gae_lambda 0.8": {"gae_lambda": 0.8},
    "init_std 0.5": {"init_std": 0.5},
    "gamma 0.999": {"gamma": 0.999},
    "clip_coef 0.3": {"clip_coef": 0.3},
    **{f"plain, lr {lr:g}": PLAIN | {"lr": lr} for lr in PLAIN_STEP_SIZES},
}


def task_rows(args: argparse.Namespace, part: str, env: str, settings: dict) -> list[dict]:
    task, steps = env.rpartition(":")[2], (HALVES["design"] | HALVES["traps"])[env]
    cells = {name: {"adam_eps": args.adam_eps} | own for name, own in settings.items()}
    cells = {name: x for name, x in cells.items() if name == "defaults" or x != cells["defaults"]}
    own = {"env": env, "total_steps": steps, "cells": [*cells.values()], "log_points": 10}
    own |= harness.fresh_seeds(args) | harness.small_ppo(args)
    run = harness.train(ppo_gae, args.out / part / task, own)
    score = OWN_SCORES.get(task)
    finals = comparing.values(run, f"{score}_final" if score else "final_return")
    return [
        {"task": task, "steps": steps, "setting": name, "seeds": len(final)}
        | {"final": final.mean(), "final_se": stats.sem(final), "worst": final.min()}
        for name, final in zip(cells, finals, strict=True)
    ]


def counts(table: pd.DataFrame) -> pd.DataFrame:
    """On how many tasks each setting is worse than the defaults, and on how many better.

    A gap counts at p < 0.005 in Welch's test, if it is over 2% of the range of the task's means.
    """

    def sample(row: pd.Series) -> tuple:
        return row["final"], row["final_se"] * row["seeds"] ** 0.5, row["seeds"]

    found = []
    for _, rows in table.set_index("setting").groupby("task"):
        plain = rows[rows.index.str.startswith("plain")]
        best_plain = plain.loc[plain["final"].idxmax()]
        defaults, least = rows.loc["defaults"], 0.02 * (rows["final"].max() - rows["final"].min())
        for name, row in [*rows.drop("defaults").iterrows(), ("the best plain", best_plain)]:
            test = stats.ttest_ind_from_stats(*sample(row), *sample(defaults), equal_var=False)
            gap = (row["final"] - defaults["final"]) * (test.pvalue < 0.005)
            found.append({"setting": name, "worse": gap < -least, "better": gap > least})
    return pd.DataFrame(found).groupby("setting", sort=False, as_index=False).sum()


def switch_rows(args: argparse.Namespace) -> list[dict]:
    rows = []
    for env in HALVES["design"] | HALVES["traps"]:
        flags = [flag for flag, tasks in SWITCHES.items() if env.rpartition(":")[2] in tasks]
        if flags:
            off = {f"no {flag}": {flag: False} for flag in flags}
            rows += task_rows(args, "switches", env, {"defaults": {}, **off})
    return rows


def experiment(args: argparse.Namespace) -> None:
    envs = [env for half in args.only for env in HALVES.get(half, ())][: 1 if args.quick else None]
    if rows := [row for env in envs for row in task_rows(args, "settings", env, SETTINGS)]:
        harness.save_table(args, "departures", rows, show=False)
        harness.save_table(args, "departures_counts", counts(pd.DataFrame(rows)))
    if "switches" in args.only:
        harness.save_table(args, "departures_switches", switch_rows(args))


if __name__ == "__main__":
    epsilon = {"type": argument(float, above=0), "default": ppo_gae.Config.adam_eps}
    epsilon["help"] = "of every setting that does not name it; version 0.5.0 had 1e-3"
    harness.main(experiment, seeds=32, parts=[*HALVES, "switches"], flags={"--adam-eps": epsilon})
