"""ppo_twins.py with its defaults on the applied tasks, beside GAE after a search of 32 trials.

`lead` is the twins' lead in final return, in standard errors. `best` is the exact optimum.
"""

import argparse

import numpy as np
from scipy.stats import sem

import envs
from algos import ppo_twins
from experiments import bed, comparing, harness, unseen
from sweep.report.stats import mean_interval

TASKS = ("Perishable", "LostSales", "Dispatch", "Storage", "Pricing")
STEPS = bed.steps(bed.DESIGN | bed.EXAM)


def experiment(args: argparse.Namespace) -> None:
    rows = []
    for name in args.only:
        ours = harness.train(
            ppo_twins, args.out / name / "twins", unseen.untuned(args, name, STEPS[name])
        )
        runs = ours, *unseen.both(args, name, STEPS[name])
        env, params = envs.make(name)
        best = env.best_score(params) if hasattr(env, "best_score") else np.nan
        finals = [comparing.values(run, "final_return")[0] for run in runs]
        for method, run, own in zip(("twins", "GAE", "GAE, searched"), runs, finals, strict=True):
            (mean, spread), error = mean_interval(own), np.hypot(sem(finals[0]), sem(own))
            row = {"task": name, "steps": STEPS[name], "best": best, "method": method}
            row |= {"final": mean, "final_ci": spread, "median": np.median(own), "worst": own.min()}
            row |= {"lead": (finals[0].mean() - mean) / error}
            rows.append(row | {"gradient_noise": comparing.gradient_noise(run)})
    harness.save_table(args, "twins_applied", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=8, parts=TASKS)
