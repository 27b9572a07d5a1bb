"""PPO's general defaults on tasks that they were designed on. `unseen` has the others.

scores    the final return of fresh seeds
long      runs far longer than the task needs, and how many seeds lose what they had learned
"""

import argparse
from typing import Any

import numpy as np

import sweep
from algos import ppo_gae, ppo_gru
from experiments import comparing, harness

STEPS = {
    "CartPole-v1": 100_000,
    "Acrobot-v1": 100_000,
    "Pendulum-v1": 200_000,
    "LunarLander": 1_000_000,
    "PixelGrid-mini": 50_000,
    "Swimmer-misc": 100_000,
    "experiments.drifting:SparsePointMass": 200_000,
    "experiments.cases:Wage": 30_000,
    "experiments.cases:Inventory": 100_000,
}
# The file, its steps, its share of --seeds, and the return that counts as solved.
LONG = {
    "experiments.cases:SpareMotor": (ppo_gae, 3_000_000, 0.5, 0.9),
    "MemoryChain-bsuite": (ppo_gru, 200_000, 4, 0.9),
}


def train(args: argparse.Namespace, module: Any, env: str, name: str, **own: Any) -> sweep.Run:
    usual = {"env": env, "total_steps": STEPS.get(env)} | harness.fresh_seeds(args)
    out = args.out / name / env.rpartition(":")[2]
    return harness.train(module, out, usual, own, harness.small_ppo(args))


def finals(run: sweep.Run, cell: int = 0) -> dict[str, Any]:
    own, settings = comparing.values(run, "final_return")[cell], run.cells[cell]
    row = {"task": settings["env"], "steps": settings["total_steps"], "seeds": len(own)}
    names = ("worst", "low", "median", "high")
    return row | dict(zip(names, np.percentile(own, [0, 25, 50, 75]), strict=True))


def scores(args: argparse.Namespace, first: slice) -> list[dict[str, Any]]:
    return [finals(train(args, ppo_gae, env, "scores")) for env in list(STEPS)[first]]


def long(args: argparse.Namespace, first: slice) -> list[dict[str, Any]]:
    rows = []
    for env, (module, steps, share, bar) in list(LONG.items())[first]:
        size = {"total_steps": steps, "seeds": max(int(share * args.seeds), 2), "log_points": 20}
        run = train(args, module, env, "long", **size)
        curves = run.score_curves(0)[1]
        had_solved = np.maximum.accumulate(curves, axis=1) > bar
        dips = np.where(had_solved, curves, bar)
        row = {"solved": had_solved[:, -1].sum(), "lost": (dips[:, -1] < bar).sum()}
        rows.append(finals(run) | row | {"deepest_dip": dips.min()})
    return rows


PARTS = {part.__name__: part for part in (scores, long)}


def experiment(args: argparse.Namespace) -> None:
    for name in args.only:
        rows = PARTS[name](args, slice(1 if args.quick else None))
        harness.save_table(args, f"defaults_{name}", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=16, parts=PARTS)
