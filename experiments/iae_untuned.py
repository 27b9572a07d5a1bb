"""ppo_iae.py beside ppo_gae.py on gymnax's small discrete tasks, both with their general defaults.

The two control tasks get 300,000 steps. The others get 100,000, and a quarter of the seeds.
"""

import argparse

import comparing
import harness

from algos import ppo_gae, ppo_iae

CONTROL = ("CartPole-v1", "Acrobot-v1")
BSUITE = ("Catch", "DeepSea", "DiscountingChain", "MemoryChain", "SimpleBandit", "UmbrellaChain")
MISC = ("BernoulliBandit", "FourRooms", "FrozenLake", "GaussianBandit", "MetaMaze", "Pong", "Snake")
TASKS = [*CONTROL, "MountainCar-v0", *(f"{name}-bsuite" for name in BSUITE)]
TASKS += [f"{name}-misc" for name in MISC]
QUICK = {"total_steps": 1024, "hidden_size": 4, "hidden_layers": 1}


def experiment(args: argparse.Namespace) -> None:
    rows = []
    for env in args.only:
        size = {"total_steps": 300_000, "seeds": args.seeds}
        if env not in CONTROL:
            size = {"total_steps": 100_000, "seeds": max(args.seeds // 4, 2)}
        size |= QUICK if args.quick else {}
        lines = {
            method: (harness.train(module, args.out / env / method, size, env=env), 0)
            for method, module in {"IAE": ppo_iae, "GAE": ppo_gae}.items()
        }
        rows += [{"task": env} | row for row in comparing.scores(lines)]
    harness.save_table(args, "iae_untuned", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=16, parts=TASKS)
