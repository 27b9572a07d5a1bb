"""For each task of the exam and of the structured bed: random play, and the best score known to us.

That is an exact optimum, a standard rule or a published score, and never a result of ours.
experiments/yardsticks.csv is a copy of this table. This needs every suite's extra but playground's.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd

import envs
from envs import tabular
from experiments import comparing, harness, rules

PGX = "Pgx's PPO at 20 million steps, read from a plot in arXiv:2303.17503"


def solved(env: str, steps: int) -> float:
    made, params = envs.make(env)
    if hasattr(made, "tables"):
        return float(tabular.best_average_reward(made.tables(params)))
    return float(made.best_score(params))


def played(rule: Callable, env: str, steps: int) -> float:
    return comparing.rule_return(env, {}, rule, steps)


def coloured(env: str, steps: int) -> float:
    made, params = envs.make(env)
    keys = jax.random.split(jax.random.key(0), steps // 20)
    graphs = jax.vmap(lambda key: made.reset(key, params)[0]["adj_matrix"])(keys)
    return -float(np.mean([rules.fewest_colours(graph) for graph in np.asarray(graphs)]))


def rule(function: Callable, name: str) -> tuple:
    return functools.partial(played, function), "a rule", name


# A score or a function that finds it, a few words for a figure, and its source.
BEST: dict[str, tuple] = {
    "Dispatch": rule(rules.soonest_finish, "the server that would finish soonest"),
    "AccessControl": (solved, "the optimum", "value iteration"),
    "Storage": (solved, "the optimum", "dynamic programming"),
    "Pricing": (solved, "the optimum", "dynamic programming"),
    "Catch-bsuite": (1, "the optimum", "every ball can be caught"),
    "Reacher-misc": rule(rules.reach, "inverse kinematics and bang-bang control"),
    "PointRobot-misc": (10, "published", "an LSTM by evolution, in gymnax's README"),
    "brax/reacher": rule(rules.reach_in_brax, "inverse kinematics and PD control"),
    "jumanji/CVRP-v1": (-6.10, "the optimum", "Gurobi, in Kool et al., arXiv:1803.08475"),
    "jumanji/BinPack-v2": (1, "the optimum", "the items are cut from a full container"),
    "jumanji/JobShop-v0": rule(rules.most_work_remaining, "most work remaining"),
    "jumanji/GraphColoring-v1": (coloured, "the optimum", "chromatic numbers, by backtracking"),
    "jumanji/Minesweeper-v0": rule(rules.single_point, "single-point deduction"),
    "navix/Navix-DoorKey-8x8-v0": (1, "the optimum", "the goal can always be reached"),
    "jumanji/Knapsack-v1": rule(rules.value_over_weight, "value over weight"),
    "jumanji/TSP-v1": (-3.83, "the optimum", "Concorde, in Kool et al., arXiv:1803.08475"),
    "Asterix-MinAtar": (25, "published PPO at 20M", PGX),
    "Breakout-MinAtar": (50, "published PPO at 20M", PGX),
    "Freeway-MinAtar": (63, "published PPO at 20M", PGX),
    "SpaceInvaders-MinAtar": (150, "published PPO at 20M", PGX),
}


def load() -> pd.DataFrame:
    return pd.read_csv(harness.FOLDER / "yardsticks.csv", index_col="task")


def measure(env: str, steps: int) -> dict[str, Any]:
    best, label, source = BEST[env]
    row = {"task": env, "random": comparing.random_return(env, {}, steps)}
    row["best"] = best(env, steps) if callable(best) else best
    return row | {"label": label, "source": source}


def experiment(args: argparse.Namespace) -> None:
    rows = [measure(env, 100 if args.quick else 10_000) for env in args.only]
    harness.save_table(args, "yardsticks", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=8, parts=BEST)
