"""How much sooner shac.py has the final score of the better PPO file, for the median of 8 seeds.

    python benchmarks/shac_speed.py [TASK ...]

Each command is timed from its start, with an empty cache. Its schedules follow its length, so
shac.py runs again with twice the steps until it has that score. Keep the machine idle.
"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from commands import timed

import sweep
from experiments.shac import compare

STEPS = 500_000


class Result(NamedTuple):
    score: float
    steps: int
    wall: float
    training: float
    file: str


def measure(file: str, task: str, steps: int) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        command = f"{file} --env {task} --total-steps {steps} --first-seed 100 --seeds 8"
        wall, _ = timed(command, Path(scratch, "run"), Path(scratch, "cache"))
        run = sweep.load(Path(scratch, "run"))
        score = float(np.median(compare.played(run, task)))
    return Result(score, steps, wall, run.config["run_seconds"], file)


def main() -> None:
    pairs = []
    for task in sys.argv[1:] or compare.DESIGN:
        ppo = max(measure(file, task, STEPS) for file in ("ppo_gae", "ppo_twins"))
        for halvings in range(4, -1, -1):
            if (own := measure("shac", task, STEPS // 2**halvings)).score >= ppo.score:
                break
        else:
            print(f"{task}: shac.py never has that score, so its time is a lower bound")
        print(task, ppo, own, sep="\n  ", flush=True)
        pairs.append((ppo, own))
    for cost in ("wall", "training", "steps"):
        ratio = statistics.geometric_mean(getattr(x, cost) / getattr(y, cost) for x, y in pairs)
        print(f"{cost}: PPO needs {ratio:.2f} times as much, by the geometric mean")


if __name__ == "__main__":
    main()
