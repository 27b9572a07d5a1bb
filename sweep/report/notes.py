"""What a report's reader must be told of how its numbers were made."""

import collections

import pandas as pd

from sweep.messages import label
from sweep.report import printing, stats
from sweep.report.methods import Pool

MOST_NAMED = 8


def on_scores(pool: Pool, table: pd.DataFrame, metrics: list[str]) -> list[str]:
    """`table` has the rows of the first metric."""
    training = printing.of_stage(table, "training")
    reused = ", ".join(training["method"][training["reused"]].unique())
    is_split = ((training["picked_on"] > 0) & ~training["reused"]).any()
    elsewhere = pool.rows["failed"].sum() - training["failed"].sum()
    notes = {
        f"the score is {metrics[0]}{', and lower is better' * (pool.sign < 0)}": True,
        f"{metrics[0]} alone ranks runs": len(metrics) > 1,
        "intervals are 95%, over seeds": True,
        stats.TOO_FEW: table["too_few_seeds"].any(),
        "settings were picked on the first half of the seeds and scored on the rest": is_split,
        f"with one seed, picked and scored on the same run, so too high: {reused}": reused,
        "each method has one setting for all tasks": pool.selection.one_setting,
        "a failed run loses every comparison": table["failed"].any(),
        f"{elsewhere:,} more run(s) failed in other cells or while picking": elsewhere,
    }
    return [*filter(notes.get, notes), *_validation(pool, training), *_unequal_budgets(training)]


def on_tuned_kinds(pool: Pool) -> list[str]:
    """For the table, and for every figure: tuning over these may hide an ablation."""
    kinds = {method: pool.tuned_kinds(method) for method in pool.methods}
    return [f"{k} is tuned over {' and '.join(names)}" for k, names in kinds.items() if names]


def _validation(pool: Pool, training: pd.DataFrame) -> list[str]:
    picking = training["method"][training["best_of"] > 1].unique()
    worlds = {x: pool.validation(x) for x in picking}
    return [f"{k} was picked by its last return at {label(x)}" for k, x in worlds.items() if x]


def _unequal_budgets(table: pd.DataFrame) -> list[str]:
    """Of the tasks on which one method had over a tenth more trials or steps than another."""
    tasks = collections.defaultdict(list)
    for task, own in table.groupby("task", sort=False):
        if any(own[name].max() > 1.1 * own[name].min() for name in ("trials", "budget")):
            spent = "; ".join(f"{row.method}: {printing.budget(row)}" for row in own.itertuples())
            tasks[spent].append(task)
    notes = [f"tuning budgets differ on {_listed(own)} ({spent})" for spent, own in tasks.items()]
    if more := sum(map(len, [*tasks.values()][MOST_NAMED:])):
        return [*notes[:MOST_NAMED], f"tuning budgets differ on {more:,} more tasks"]
    return notes


def _listed(names: list[str]) -> str:
    more = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
