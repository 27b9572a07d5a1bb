"""What the twins cost where luck is a small part of the noise.

Both files run as they ship. `share` is the twins' gain over a random policy as a share of GAE's
gain, by AUC and by final return.
"""

import argparse
from typing import Any

from algos import ppo_gae, ppo_twins
from experiments import comparing, harness

TASKS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"total_steps": 100_000},
    "Acrobot-v1": {"total_steps": 100_000},
    "Pendulum-v1": {"total_steps": 200_000},
    "PixelGrid-mini": {},
    "FrozenLake-misc": {"total_steps": 100_000},
    "DiscountingChain-bsuite": {"total_steps": 100_000},
    "Reacher-misc": {"total_steps": 100_000},
}


def experiment(args: argparse.Namespace) -> None:
    rows = []
    for env in args.only:
        settings, out = {"env": env} | TASKS[env] | harness.small_ppo(args), args.out / env
        lines = {
            method: (harness.train(module, out / method, settings, harness.fresh_seeds(args)), 0)
            for method, module in {"twins": ppo_twins, "GAE": ppo_gae}.items()
        }
        chance = comparing.random_return(env, {}, 1000 if args.quick else 20_000)
        scores = comparing.scores(lines)
        for row, line in zip(scores, lines.values(), strict=True):
            share = {
                f"{x}_share": (row[x] - chance) / (scores[1][x] - chance) for x in ("auc", "final")
            }
            noise = {"gradient_noise": comparing.gradient_noise(*line)}
            rows.append({"task": env, "random_return": chance} | row | share | noise)
    harness.save_table(args, "twins_ordinary", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=8, parts=TASKS)
