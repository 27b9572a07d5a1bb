"""What tuning cost each method, and what its search saw."""

from typing import Any

import numpy as np
import pandas as pd

from sweep.report.methods import Pool, task_name


def trials(pool: Pool) -> pd.DataFrame:
    """A row for each trial on each task, in the order that they ended.

    `budget` is the steps of all the trials so far, and `best` is their best score.
    """
    frames, seen = [], set()
    for method, runs in pool.methods.items():
        for run in runs:
            search = run.manifest.search
            if not search or not search.winners or (method, search.digest) in seen:
                continue
            seen.add((method, search.digest))
            rows = search.settings_table().drop(columns="env", errors="ignore")
            tasks = {cell["env"]: task_name(pool.task(run, cell)) for cell in run.cells}
            keys = pd.DataFrame({"task": [tasks[env] for env in search.envs] * search.trials})
            keys = keys.assign(method=method, trial=keys.index // len(search.envs))
            outcome = {"metric": search.metric, "score": np.array(search.scores, float)}
            rematch = np.multiply(search.rematch_steps or 0, search.rematch_seeds)
            keys["spent"] = np.multiply(search.steps, search.seeds) + rematch
            keys["best"] = search.sign
            frames.append(keys.assign(**outcome, steps=search.steps, seeds=search.seeds).join(rows))
    if not frames:
        return pd.DataFrame()
    rows = pd.concat(frames).sort_values("steps", kind="stable", ignore_index=True)
    by = [rows["task"], rows["method"]]
    sign = rows.pop("best")
    best = sign * (sign * rows["score"]).groupby(by).cummax().groupby(by).ffill()
    budget = rows.pop("spent").groupby(by).cumsum()
    return rows.assign(budget=budget, best=best)


def settings(rows: pd.DataFrame) -> list[str]:
    """The columns of `trials` that were searched."""
    return list(rows.columns[list(rows).index("seeds") + 1 : -2]) if len(rows) else []


def with_budgets(table: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """A search's budget takes the place of that of a choice among the report's own cells."""
    if rows.empty:
        return table
    spent = rows.groupby(["task", "method"]).agg(trials=("trial", "size"), budget=("budget", "max"))
    own = table[["task", "method"]].join(spent, on=["task", "method"])
    return table.assign(**{name: own[name].fillna(table[name]).astype(int) for name in spent})


def budget(row: Any) -> str:
    return f"{row.trials:,} trials, {row.budget:,} steps in all" if row.budget else "none"


def differing(table: pd.DataFrame) -> str:
    """A note, if on some task one method had over a tenth more trials or steps than another."""
    for task, own in table.groupby("task", sort=False):
        if any(own[name].max() > 1.1 * own[name].min() for name in ("trials", "budget")):
            spent = "; ".join(f"{row.method}: {budget(row)}" for row in own.itertuples())
            return f"tuning budgets differ on {task} ({spent})"
    return ""
