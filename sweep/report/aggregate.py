"""Scores across tasks, after Agarwal et al. (2021), with a bootstrap within each task."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sweep.errors import UsageError
from sweep.report import choices, stats
from sweep.store import files, tables

STATISTICS = ("iqm", "median", "mean", "optimality_gap")
PROFILE_POINTS = 101


class Strata:
    """One method's runs, task by task. Every task weighs the same, whatever its seeds."""

    def __init__(self, tasks: np.ndarray) -> None:
        """`tasks` numbers each run's task, and is sorted."""
        self.tasks, self.sizes = tasks, np.bincount(tasks)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.weights = 1 / (self.sizes[tasks] * len(self.sizes))

    def resample(self, rng: np.random.Generator) -> np.ndarray:
        return self.starts[self.tasks] + rng.integers(self.sizes[self.tasks])


def estimates(scores: np.ndarray, strata: Strata) -> np.ndarray:
    """`STATISTICS`. The median and the mean are of the tasks' means."""
    means = np.add.reduceat(scores, strata.starts) / strata.sizes
    order, cut = np.argsort(scores), len(scores) // 4 / len(scores)
    kept = np.diff(np.cumsum(strata.weights[order]).clip(cut, 1 - cut), prepend=cut)
    is_kept = kept > 1e-12  # a run with no score is −∞, and must not meet a weight of 0
    iqm = np.average(scores[order][is_kept], weights=kept[is_kept])
    return np.array(
        [iqm, np.median(means), means.mean(), 1 - strata.weights @ np.minimum(scores, 1)]
    )


def profile(scores: np.ndarray, strata: Strata, thresholds: np.ndarray) -> np.ndarray:
    """The share of runs that score above each threshold."""
    passed = np.bincount(np.searchsorted(thresholds, scores), strata.weights, len(thresholds) + 1)
    return np.cumsum(passed[::-1])[::-1][1:]


def improvement(ranks: np.ndarray, strata: Strata, others: np.ndarray, theirs: Strata) -> float:
    """The chance of beating a run of `others` on the same task, averaged over tasks.

    The ranks must order runs by task first, so that one search serves all tasks.
    """
    beaten = stats.probability_of_improvement(ranks, others) * len(others)
    return strata.weights @ ((beaten - theirs.starts[strata.tasks]) / theirs.sizes[strata.tasks])


def read_reference(path: Path) -> dict[str, tuple[float, float]]:
    with files.reading(path):
        table = tables.read(path, ["task", "low", "high"], ["low", "high"])
        tasks, low, high = table["task"], table["low"], table["high"]
        if (bad := ~np.isfinite(low + high) | (low == high)).any():
            raise ValueError(f"line {tasks.index[bad][0]} needs two different numbers")
        if (again := tasks.duplicated()).any():
            raise ValueError(f"line {tasks.index[again][0]} repeats {tasks[again].iloc[0]}")
    return dict(zip(tasks, zip(low, high, strict=True), strict=True))


def _as_key(task: str) -> frozenset:
    """One key for `Chain pay=2 size=3` and `Chain size=3 pay=2.0`."""

    def setting(word: str) -> Any:
        name, _, value = word.partition("=")
        try:
            return name, float(value)
        except ValueError:
            return word

    env, *settings = task.split() or [""]
    return frozenset([env.rpartition(":")[2], *map(setting, settings)])


def normalise(chosen: pd.DataFrame, reference: Path | None, sign: int) -> pd.Series:
    """0 at a task's low and 1 at its high: the reference's, or else the worst and best seen.

    NaN on a task where those two are the same.
    """
    if reference:
        known, ends = {_as_key(task): own for task, own in read_reference(reference).items()}, {}
        for task in chosen["task"].unique():
            if not (own := known.get(_as_key(task)) or known.get(_as_key(task.split(" ")[0]))):
                raise UsageError(f"--reference: {reference} has no row for the task {task}")
            ends[task] = sorted(own)[::sign]  # the better end scores 1, whichever column has it
        low, high = np.array([ends[task] for task in chosen["task"]]).T
    else:
        by_task = chosen["value"].mask(np.isinf(chosen["value"])).groupby(chosen["task"])
        low, high = (by_task.transform(end) for end in ("min", "max")[::sign])
    return (chosen["value"] - low) / np.where(high == low, np.nan, high - low)


def across_tasks(chosen: pd.DataFrame, sign: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The aggregates and the profiles of `normalised` runs on tasks that every method has."""
    chosen = chosen.assign(
        number=pd.factorize(chosen["task"])[0],
        standing=choices.standing(chosen, sign),
    )
    chosen["rank"] = chosen.groupby(["number", "standing"]).ngroup()
    finite = chosen["normalised"][np.isfinite(chosen["normalised"])]
    ends = min([0, *finite.nsmallest(1)]), max([1, *finite.nlargest(1)])
    thresholds, rows, profiles, first = np.linspace(*ends, PROFILE_POINTS), [], [], None
    for method, own in chosen.groupby("method", sort=False):
        own = own.sort_values("number", kind="stable")
        scores, ranks = own["normalised"].to_numpy(), own["rank"].to_numpy()
        strata = Strata(own["number"].to_numpy())
        first = first or (ranks, strata)

        def measure(runs: Any, rivals: Any, own: tuple = (scores, ranks, strata, *first)) -> Any:
            scores, ranks, strata, others, theirs = own
            chance = improvement(ranks[runs], strata, others[rivals], theirs)
            scores = scores[runs]
            return np.hstack(
                [estimates(scores, strata), chance, profile(scores, strata, thresholds)]
            )

        bands = pd.DataFrame(_bootstrap(measure, strata, first[1]))
        names = [*STATISTICS, "p_improvement"]
        counts = {"tasks": len(strata.sizes), "runs": len(own)}
        counts |= {name: own[name].sum() for name in ("diverged", "stuck")}
        summary = bands[: len(names)].assign(method=method, statistic=names, **counts)
        rows.append(summary[:-1] if strata is first[1] else summary)
        profiles.append(bands[len(names) :].assign(method=method, threshold=thresholds))
    aggregate = pd.concat(rows, ignore_index=True)
    order = ["method", "statistic", "value", "low", "high", "tasks", "runs", "diverged", "stuck"]
    return aggregate[order], pd.concat(profiles)[["method", "threshold", "value", "low", "high"]]


def _bootstrap(measure: Callable, *strata: Strata) -> dict[str, np.ndarray]:
    """A measure, and its 95% percentile interval. Seeded. Many runs need fewer resamples."""
    value = measure(*[slice(None)] * len(strata))
    if min(own.sizes.min() for own in strata) < 2:
        return {"value": value, "low": value * np.nan, "high": value * np.nan}
    rng = np.random.default_rng(0)
    resamples = int(np.clip(10**7 // sum(len(own.tasks) for own in strata), 200, 2000))
    draws = [measure(*(own.resample(rng) for own in strata)) for _ in range(resamples)]
    low, high = np.percentile(draws, [2.5, 97.5], axis=0, method="nearest")
    return {"value": value, "low": low, "high": high}
