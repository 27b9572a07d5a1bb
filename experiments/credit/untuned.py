"""ppo_iae.py beside its placebo, which is GAE, with the general defaults on tasks new to it.

Three are of the kind that it is for, and get 200,000 steps. The others are gymnax's small tasks,
with 100,000 steps and half of the seeds.
"""

import argparse
from pathlib import Path

from algos import ppo_iae
from experiments import comparing, harness
from experiments.credit import picture

FILE = Path(__file__).with_name("tasks.py")
OF_ITS_KIND = {
    "BlurredEffect": "success",
    "LateLanding": "success",
    "umbrella_with_distractors": "last_reward",
}
BSUITE = ("Catch", "DeepSea", "DiscountingChain", "MemoryChain", "SimpleBandit")
MISC = ("BernoulliBandit", "FourRooms", "GaussianBandit", "MetaMaze", "PointRobot")
TASKS = [*OF_ITS_KIND, *(f"{x}-bsuite" for x in BSUITE), *(f"{x}-misc" for x in MISC)]
# Its best chain pays a tenth more, but too late for a γ of 0.99 to prefer it.
UNDISCOUNTED = {"env": "DiscountingChain-bsuite", "gamma": 1.0}
TASKS.append("DiscountingChain-undiscounted")


def experiment(args: argparse.Namespace) -> None:
    rows = []
    for name in args.only:
        size = {"env": f"{FILE}:{name}", "total_steps": 200_000} | harness.fresh_seeds(args)
        if name not in OF_ITS_KIND:
            size |= {"env": name, "total_steps": 100_000, "seeds": max(args.seeds // 2, 2)}
        if name == TASKS[-1]:
            size |= UNDISCOUNTED | harness.fresh_seeds(args)
        both = {"sweep": {"hindsight": [1, 0]}}
        run = harness.train(ppo_iae, args.out / name, size, harness.small_ppo(args), both)
        scores = comparing.scores({"IAE": (run, 0), "placebo": (run, 1)}, OF_ITS_KIND.get(name))
        rows += [{"task": name} | row | picture.late_logs(run, i) for i, row in enumerate(scores)]
    harness.save_table(args, "credit_untuned", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=16, parts=TASKS)
