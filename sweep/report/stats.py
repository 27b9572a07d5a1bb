"""The one rule for an interval, the one for counting failures, and the one for picking a cell."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from sweep.messages import beside_failures, plus_minus
from sweep.store.log import finite_mean

if TYPE_CHECKING:
    import pandas as pd

# With fewer, an outcome that one run in five has is missed too often for an interval to hold.
ENOUGH_SEEDS = 15
TOO_FEW = f"under {ENOUGH_SEEDS} seeds is too few seeds to trust an interval"
_VALUES_AT_ONCE = 2**21


def half_width(deviation: Any, count: Any) -> Any:
    """Of the 95% Student interval of a mean. NaN for one value."""
    from scipy import special

    with np.errstate(invalid="ignore", divide="ignore"):
        return special.stdtrit(count - 1, 0.975) * deviation / np.sqrt(count)


def mean_interval(values: Any) -> tuple[Any, Any]:
    """The mean over axis 0, and the half-width of its interval.

    NaN is a value that is not there yet. An infinite one, as of a failed run, counts.
    """
    values = np.asarray(values)
    mean, count = finite_mean(values), np.isfinite(values).sum(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        parts = np.array_split(values, values.size // _VALUES_AT_ONCE + 1)
        squares = sum(np.sum((part - mean) ** 2, 0, where=np.isfinite(part)) for part in parts)
        infinite = np.sum(values, 0, where=np.isinf(values))
        spread = half_width(np.sqrt(squares / (count - 1)), count * (infinite == 0))
        return np.where(infinite, infinite, mean)[()], spread


def crossed_half_width(scores: np.ndarray, less: np.ndarray | None = None) -> float:
    """Of the 95% interval of the mean of `scores`, less that of others on the same episodes.

    Each is [seeds, episodes], or for a rule, which has no seed's luck, only [episodes]. Seeds and
    episodes are crossed random effects, and the degrees of freedom are Satterthwaite's.
    """
    samples = [scores] if less is None else [scores, less]
    if min(length for sample in samples for length in sample.shape) < 2:
        return np.nan
    means = [np.atleast_2d(sample).mean(0) for sample in samples]
    by_episode = means[0] - sum(means[1:])
    variances, freedoms = [by_episode.var(ddof=1) / len(by_episode)], [len(by_episode) - 1]
    for sample in (sample for sample in samples if sample.ndim == 2):
        seeds, episodes = sample.shape
        centred = sample - sample.mean(0)
        by_seed = centred.mean(1)
        # The episodes' variance already holds this noise, and so does that of the seeds.
        noise = centred.var(1, ddof=1).sum() / (seeds - 1) / episodes
        variances.append(max(by_seed.var(ddof=1) - noise, 0) / seeds)
        freedoms.append(seeds - 1)
    if not (total := np.sum(variances)):
        return 0.0
    count = 1 + 1 / np.sum((np.array(variances) / total) ** 2 / freedoms)
    return float(half_width(np.sqrt(total * count), count))


def shown(scores: Any, spread: float | None = None) -> str:
    """A mean with its interval, beside the number that failed. One with no score has failed."""
    unscored = int((~np.isfinite(scores)).sum())
    mean, own_spread = mean_interval(scores[np.isfinite(scores)])
    rest = plus_minus(mean, own_spread if spread is None else spread)
    return beside_failures(rest, unscored, unscored, len(scores))


def with_failures(runs: pd.DataFrame, sign: int = 1) -> pd.DataFrame:
    """Add `failed`, and `value`: the `score`, or worse than any for a run that has none.

    Any finite stand-in could be better than what the run would have scored. In `standing`, higher
    is better, and every failure is lowest.
    """
    is_scored = np.isfinite(runs["score"])
    failed = (runs["diverged"] > 0) | (runs["stuck"] > 0) | ~is_scored
    value = runs["score"].where(is_scored, -sign * np.inf)
    return runs.assign(failed=failed, value=value, standing=(sign * value).mask(failed, -np.inf))


def rank_cells(runs: pd.DataFrame, by: list[str], sign: int = 1) -> pd.DataFrame:
    """The `cell`s of `with_failures` rows, best first within each group of `by`.

    A cell's `worth` is its mean. A failed run counts there as 0, or as twice its group's worst
    score if that is below 0, so that one failure does not hand the choice to a cell that is poor.
    """
    signed = (sign * runs["score"]).where(np.isfinite(runs["score"]))
    worst = signed.groupby([runs[name] for name in by]).transform("min")
    runs = runs.assign(worth=signed.mask(runs["failed"], worst - worst.abs()))
    cells = runs.groupby([*by, "cell"], sort=False)[["worth", "failed"]].mean().reset_index()
    cells["worth"] = cells["worth"].mask(cells["failed"] == 1, -np.inf)
    return cells.sort_values(["worth", "failed"], ascending=[False, True], kind="stable")


def probability_of_improvement(scores: np.ndarray, others: np.ndarray) -> float:
    """The chance that one of `scores` beats one of `others`; a tie counts half."""
    others = np.sort(others)
    beaten = np.searchsorted(others, scores, "left") + np.searchsorted(others, scores, "right")
    return beaten.mean() / (2 * len(others))
