"""ppo.py beside the returns that CleanRL publishes for the same settings.

discrete    its ppo.py, on gymnax's versions of the same three tasks
continuous  its ppo_continuous_action.py, on Brax's version of one MuJoCo task; needs that extra

Theirs are from docs/rl-algorithms/ppo.md and docs/benchmark/ppo_continuous_action.md in
github.com/vwxyzjn/cleanrl. Ours are over the last tenth of each run.
"""

import argparse
from typing import Any

from algos import ppo
from experiments import comparing, harness

CONTINUOUS: dict[str, Any] = {
    "total_steps": 1_000_000,
    "lr": 3e-4,
    "num_envs": 1,
    "num_steps": 2048,
    "num_minibatches": 32,
    "update_epochs": 10,
    "ent_coef": 0.0,
    "norm_obs": True,
    "norm_reward": True,
}
# The settings, and each task's published mean and deviation over seeds.
PARTS: dict[str, tuple[dict[str, Any], dict[str, tuple[float, float]]]] = {
    "discrete": (
        {},
        {"CartPole-v1": (490.04, 6.12), "Acrobot-v1": (-86.36, 1.32), "MountainCar-v0": (-200, 0)},
    ),
    "continuous": (CONTINUOUS, {"brax/inverted_pendulum": (963.09, 22.2)}),
}


def experiment(args: argparse.Namespace) -> None:
    rows = []
    for settings, published in map(PARTS.__getitem__, args.only):
        for env in list(published)[: 1 if args.quick else None]:
            size = {"total_steps": 2048, "hidden_size": 4} if args.quick else {}
            out = args.out / env.replace("/", "-")
            run = harness.train(ppo, out, settings, size, harness.fresh_seeds(args), env=env)
            finals = comparing.values(run, "final_return")[0]
            row = {"task": env, "seeds": len(finals), "mean": finals.mean()}
            row |= {"deviation": finals.std(ddof=1), "worst": finals.min()}
            rows.append(row | dict(zip(("cleanrl", "its_deviation"), published[env], strict=True)))
    harness.save_table(args, "reference", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=8, parts=PARTS)
