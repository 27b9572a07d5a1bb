"""ppo_twins.py on UmbrellaChain at each length, for 150,000 steps. The best last reward is 1."""

import argparse

import numpy as np

from algos import ppo_twins
from experiments import comparing, harness

LENGTHS = range(10, 71, 10)


def experiment(args: argparse.Namespace) -> None:
    lengths = LENGTHS[: 1 if args.quick else None]
    settings = {"env": "experiments.twins.tasks:Umbrella", "total_steps": 150_000}
    settings |= harness.small_ppo(args) | harness.fresh_seeds(args)
    run = harness.train(ppo_twins, args.out / "twins", settings, sweep={"chain_length": [*lengths]})
    finals = np.sort(comparing.values(run, "last_reward_final"))
    rows = [
        {"length": length, "median": np.median(own), "second_worst": own[1], "worst": own[0]}
        for length, own in zip(lengths, finals, strict=True)
    ]
    harness.save_table(args, "twins_umbrella", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=8)
