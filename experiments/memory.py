"""ppo_gru.py with its defaults on three tasks that need memory: final returns of fresh seeds."""

import argparse
from typing import Any

import numpy as np

from algos import ppo_gru
from experiments import comparing, harness

TASKS: dict[str, dict[str, Any]] = {
    "CartPole-blind": {"total_steps": 200_000},
    "MemoryChain-bsuite": {"total_steps": 200_000, "env_params": {"memory_length": 30}},
    "Recall": {"total_steps": 100_000},
}


def experiment(args: argparse.Namespace) -> None:
    rows = []
    for env in args.only:
        own = TASKS[env] | harness.small_ppo(args)
        run = harness.train(ppo_gru, args.out / env, own, harness.fresh_seeds(args), env=env)
        finals = comparing.values(run, "final_return")[0]
        (row,) = comparing.scores({env: (run, 0)})
        rows.append(row | {"median": np.median(finals), "worst": finals.min()})
    harness.save_table(args, "memory", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=8, parts=TASKS)
