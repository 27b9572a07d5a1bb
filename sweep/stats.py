"""Means, intervals and comparisons over seeds. Callers count the runs that have no score."""

from collections.abc import Callable
from typing import Any

import numpy as np

RESAMPLES = 2000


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
