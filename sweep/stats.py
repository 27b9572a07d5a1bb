"""Means, intervals and comparisons over seeds. Callers count the runs that have no score."""

from collections.abc import Callable
from typing import Any

import numpy as np

RESAMPLES = 2000
MOST_DRAWS_AT_ONCE = 2**21


def finite_mean(values: Any, axis: int = 0) -> Any:
    """The mean of the finite values; NaN where there are none."""
    finite = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        return np.where(finite, values, 0).sum(axis, dtype=float) / finite.sum(axis)


def mean_interval(values: Any) -> tuple[Any, Any]:
    """The mean over axis 0 and the half-width of its 95% Student interval, NaN for one value."""
    from scipy import special

    mean, count = finite_mean(values), np.isfinite(values).sum(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        error = np.sqrt(finite_mean((values - mean) ** 2) / (count - 1))
    return mean, special.stdtrit(count - 1, 0.975) * error


def interquartile_mean(values: np.ndarray) -> float:
    from scipy import stats

    return float(stats.trim_mean(values, 0.25))


def probability_of_improvement(scores: np.ndarray, others: np.ndarray) -> float:
    """The chance that a run of `scores` beats a run of `others`; a tie counts half."""
    others = np.sort(others)
    beaten = np.searchsorted(others, scores, "left") + np.searchsorted(others, scores, "right")
    return float(beaten.mean() / (2 * len(others)))


def bootstrap(statistic: Callable[..., Any], *samples: np.ndarray) -> tuple[Any, Any]:
    """The 95% percentile interval of a statistic, resampling axis 0 of each sample. Seeded."""
    if min(map(len, samples)) < 2:
        return np.nan, np.nan
    rng = np.random.default_rng(0)
    draws = [
        statistic(*(sample[rng.integers(len(sample), size=len(sample))] for sample in samples))
        for _ in range(RESAMPLES)
    ]
    low, high = np.percentile(draws, [2.5, 97.5], axis=0)
    return low, high


def bootstrap_mean(values: np.ndarray) -> tuple[Any, Any, Any]:
    """`finite_mean` over axis 0, and the ends of its 95% percentile interval. Seeded.

    A resample is a row of counts, so whole curves of many runs cost one matrix product.
    """
    runs, finite = len(values), np.isfinite(values)
    terms = np.stack([np.where(finite, values, 0), finite], axis=1).reshape(runs, -1).astype(float)
    rng, batch, sums = np.random.default_rng(0), max(MOST_DRAWS_AT_ONCE // runs, 1), []
    for rows in np.diff([*range(0, RESAMPLES, batch), RESAMPLES]):
        draws = rng.integers(runs, size=(rows, runs)) + runs * np.arange(rows)[:, None]
        sums.append(np.bincount(draws.ravel(), minlength=draws.size).reshape(rows, runs) @ terms)
    totals, counts = np.split(np.concatenate(sums).T, 2)
    with np.errstate(invalid="ignore"):
        means = np.sort(totals / counts)  # a resample with no finite value sorts last
    ranks = np.rint(((counts > 0).sum(1, keepdims=True) - 1) * [0.025, 0.975]).astype(int)
    ends = np.take_along_axis(means, ranks, axis=1).T.reshape(2, *values.shape[1:])
    low, high = np.where(finite.sum(0) > 1, ends, np.nan)
    return finite_mean(values), low, high
