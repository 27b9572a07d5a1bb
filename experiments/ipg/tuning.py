"""The step sizes with the best AUC on one environment, for the online files' tuned tables.

ipg_omega.py takes those of ipg.py. All other settings are the files' own for the environment.
"""

import argparse

import numpy as np

import common
import envs
from algos import ac_lambda, ipg, reinforce
from experiments import comparing, harness


def experiment(args: argparse.Namespace) -> None:
    task, rows = common.Task(*envs.make(args.env)), []
    actor, critic = (range(-11, 0, 2), (-9, -6, -3))
    if not task.num_states:
        actor, critic = range(-19, -4, 2), (-16, -12, -8)
    for module in (ipg, reinforce, ac_lambda)[: 1 if args.quick else None]:
        if module is reinforce and task.continuing:
            continue
        settings = {"env": args.env, "seeds": args.seeds, "search_seeds": args.seeds}
        settings |= {"total_steps": 200} if args.quick else {}
        grid = {"lr": comparing.powers_of_two(actor)}
        grid |= {"critic_lr": comparing.powers_of_two(critic)} if module is ac_lambda else {}
        for optimizer in ("sgd", "adam"):
            out = args.out / args.env / module.__name__ / optimizer
            run = harness.search(args, module, out, settings, grid, optimizer=optimizer)
            rows.append(
                {"algorithm": module.__name__, "optimizer": optimizer}
                | dict(run.summary[["auc", "final_return", "diverged"]].mean())
                | {f"log2_{name}": np.log2(value) for name, value in run.swept(0).items()}
            )
    harness.save_table(args, f"ipg_tuning_{args.env}", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=8, env="CartPole-v0")
