"""Scores across tasks, after Agarwal et al. (2021), with a bootstrap within each task."""

import functools
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sweep.messages import UsageError
from sweep.report import stats
from sweep.store import files, tables

TITLES = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}
TITLES["p_improvement"] = "P(improves)"
PROFILE_POINTS = 101
_OWN_SCALE = (
    "aggregates are normalised by the lowest and highest scores seen, so they change with the "
    "methods compared; --reference fixes the scale"
)
_VALUE = r"(?<==)[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?(?!\S)"


def estimates(*tasks: np.ndarray, thresholds: Any = ()) -> np.ndarray:
    """Of each task's runs: the first four `TITLES`, and the share of runs above each threshold.

    Every task weighs the same, whatever its seeds. The median and the mean are of their means.
    """
    scores, sizes = np.concatenate(tasks), np.array([*map(len, tasks)])
    weights = np.repeat(1 / sizes / len(sizes), sizes)
    means = np.add.reduceat(scores, sizes.cumsum() - sizes) / sizes
    order, cut = np.argsort(scores), len(scores) // 4 / len(scores)
    below = np.append(0, weights[order].cumsum())
    kept = np.diff(below.clip(cut, 1 - cut))
    is_kept = kept > 1e-12  # a run with no score is −∞, and must not meet a weight of 0
    iqm = np.average(scores[order][is_kept], weights=kept[is_kept])
    above = below[-1] - below[np.searchsorted(scores[order], thresholds, "right")]
    return np.array([iqm, np.median(means), means.mean(), 1 - weights @ scores.clip(max=1), *above])


def _improvement(*tasks: np.ndarray) -> np.ndarray:
    """Averaged over tasks, for which a method's runs and the first method's come in turn."""
    return np.mean([*map(stats.probability_of_improvement, tasks[::2], tasks[1::2])], keepdims=True)


def bootstrap(statistic: Callable, tasks: list[np.ndarray]) -> pd.DataFrame:
    """Its values, and their 95% percentile intervals. Seeded. Many runs need fewer resamples."""
    import scipy.stats  # slow to import

    low = high = np.nan
    if min(map(len, tasks)) > 1:
        count = int(np.clip(10**7 // sum(map(len, tasks)), 200, 2000))
        options = {"vectorized": False, "method": "percentile", "batch": 100, "rng": 0}
        with warnings.catch_warnings(action="ignore"):  # scipy's own interval is NaN beside −∞
            found = scipy.stats.bootstrap(tasks, statistic, n_resamples=count, **options)
        low, high = np.percentile(found.bootstrap_distribution, [2.5, 97.5], -1, method="nearest")
    return pd.DataFrame({"value": statistic(*tasks), "low": low, "high": high})


def by_stage(
    stages: dict[str, pd.DataFrame], reference: Any, sign: int
) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """The aggregates and profiles of the runs of each stage apart, and notes on them."""
    aggregates, profiles, notes = [pd.DataFrame()], [pd.DataFrame()], []
    for stage, runs in ((stage, runs) for stage, runs in stages.items() if len(runs)):
        methods = runs.groupby("task")["method"].transform("nunique")
        own = runs[methods == runs["method"].nunique()]
        shared, tasks = own["task"].nunique(), runs["task"].nunique()
        is_enough = shared > (not reference)
        if shared < tasks and (is_enough or reference):
            share = f"the {shared:,} of {tasks:,} tasks that every method has"
            notes.append(f"{stage} aggregates are of {share}")
        if not is_enough:
            continue
        own = own.assign(normalised=normalise(own, reference, sign))
        if flat := ", ".join(own["task"][own["normalised"].isna()].unique()):
            notes.append(f"with equal scores and no --reference, left out of aggregates: {flat}")
        if (own := own.dropna(subset="normalised")).empty:
            continue
        for frames, frame in zip((aggregates, profiles), across_tasks(own), strict=True):
            frames.append(frame.assign(stage=stage))
        if np.isinf(runs["value"]).any():
            notes.append("a run with no score is worse than any, so a mean over it is infinite")
        if not reference:
            notes.append(_OWN_SCALE)
    return pd.concat(aggregates, ignore_index=True), pd.concat(profiles, ignore_index=True), notes


def across_tasks(chosen: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The aggregates and the profiles of `normalised` runs on tasks that every method has."""
    finite = chosen["normalised"][np.isfinite(chosen["normalised"])]
    thresholds = np.linspace(min([0, *finite]), max([1, *finite]), PROFILE_POINTS)
    rows, profiles, first = [], [], list[np.ndarray]()
    for method, own in chosen.groupby("method", sort=False):
        by_task = own.groupby("task")
        scores, ranks = ([x.to_numpy() for _, x in by_task[k]] for k in ("normalised", "standing"))
        bands = bootstrap(functools.partial(estimates, thresholds=thresholds), scores)
        profiles.append(bands[4:].assign(method=method, threshold=thresholds))
        pairs = [x for pair in zip(ranks, first, strict=False) for x in pair]
        bands = pd.concat([bands[:4], bootstrap(_improvement, pairs) if first else None])
        counts = {"tasks": len(scores), "runs": len(own), **own[["diverged", "stuck"]].sum()}
        rows.append(bands.assign(method=method, statistic=[*TITLES][: len(bands)], **counts))
        first = first or ranks
    aggregate = pd.concat(rows).set_index(["method", "statistic"]).reset_index()
    return aggregate, pd.concat(profiles).set_index(["method", "threshold"]).reset_index()


def normalise(chosen: pd.DataFrame, reference: Any, sign: int) -> pd.Series:
    """0 at a task's low and 1 at its high: the reference's, or else the worst and best seen.

    NaN on a task where those two are the same.
    """
    if reference:
        known, ends = {_as_key(k): x for k, x in read_reference(reference).items()}, {}
        for task in chosen["task"].unique():
            if not (own := known.get(_as_key(task)) or known.get(_as_key(task.split(" ")[0]))):
                raise UsageError(f"--reference: {reference} has no row for the task {task}")
            ends[task] = sorted(own)[::sign]  # the better end scores 1, whichever column has it
        low, high = np.array([ends[task] for task in chosen["task"]]).T
    else:
        by_task = chosen["value"].mask(np.isinf(chosen["value"])).groupby(chosen["task"])
        low, high = (by_task.transform(end) for end in ("min", "max")[::sign])
    return (chosen["value"] - low) / np.where(high == low, np.nan, high - low)


def read_reference(file: str | Path) -> dict[str, tuple[float, float]]:
    with files.reading(path := Path(file).expanduser()):
        table, known = tables.read(path, ["task", "low", "high"], ["low", "high"]), {}
        for line, task, low, high in table.itertuples():
            if not np.isfinite(low + high) or low == high:
                raise ValueError(f"line {line} needs two different numbers")
            if task in known:
                raise ValueError(f"line {line} repeats {task}")
            known[task] = low, high
    return known


def _as_key(task: str) -> frozenset:
    """One key for `Chain pay=2 size=3` and `Chain size=3 pay=2.0`."""
    task = re.sub(_VALUE, lambda value: repr(float(value[0])), task)
    env, *settings = task.split() or [""]
    return frozenset([env.rpartition(":")[2], *settings])
