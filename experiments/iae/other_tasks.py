"""IAE and GAE as they ship, on tasks that no setting of IAE's own was chosen on."""

import argparse

import numpy as np

from algos import ppo_gae, ppo_iae
from experiments import comparing, harness

TASKS = {
    "Catch-bsuite": 50_000,
    "Acrobot-v1": 100_000,
    "FrozenLake-misc": 100_000,
    "LostSales": 100_000,
    "Pricing": 100_000,
    "UmbrellaChain-bsuite": 100_000,
}


def experiment(args: argparse.Namespace) -> None:
    rows = []
    for env in args.only:
        settings = {"env": env, "total_steps": TASKS[env]}
        settings |= harness.fresh_seeds(args) | harness.small_ppo(args)
        lines = {
            name: (harness.train(module, args.out / env / name, settings), 0)
            for name, module in {"IAE": ppo_iae, "GAE": ppo_gae}.items()
        }
        for row, (run, cell) in zip(comparing.scores(lines), lines.values(), strict=True):
            finals = comparing.values(run, "final_return")[cell]
            rows.append({"task": env} | row | {"median": np.median(finals), "worst": finals.min()})
    harness.save_table(args, "iae_other_tasks", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=8, parts=TASKS)
