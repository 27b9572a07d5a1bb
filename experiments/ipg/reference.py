"""The four online files beside figures from an independent implementation, row by row.

reference.csv holds them: 1,000 runs of AdaptChain, and 100 of CartPole-v0. The program that
made them is not published. Its AUC averages the last ten episodes' return at each step, and so
lags ours by about five episodes. `errors` is the difference in standard errors of the difference.
"""

import argparse
import importlib
from pathlib import Path

import numpy as np
import pandas as pd

from experiments import harness


def settings(flags: str) -> dict[str, str | bool]:
    pairs = (flag.strip().partition(" ") for flag in flags.split("--")[1:])
    return {
        name.removeprefix("no-").replace("-", "_"): value or not name.startswith("no-")
        for name, _, value in pairs
    }


def experiment(args: argparse.Namespace) -> None:
    table, rows = pd.read_csv(Path(__file__).with_suffix(".csv")), []
    for index, row in enumerate(table.to_dict("records")[: 1 if args.quick else None]):
        seeds = args.seeds if row["score"] == "episodes" else max(args.seeds // 10, 2)
        module = importlib.import_module(f"algos.{row['algorithm']}")
        run = harness.train(module, args.out / str(index), settings(row["flags"]), seeds=seeds)
        scores = run.summary[row["score"]]
        errors = (scores.mean() - row["reference"]) / np.hypot(scores.sem(), row["reference_se"])
        rows.append(row | {"ours": scores.mean(), "ours_se": scores.sem(), "errors": errors})
    harness.save_table(args, "ipg_reference", rows)


if __name__ == "__main__":
    harness.main(experiment, seeds=500)
