"""The one rule for an interval, the one for counting failures, and the one for picking a cell."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sweep.store.log import finite_mean

if TYPE_CHECKING:
    import pandas as pd

# With fewer, an outcome that one run in five has is missed too often for an interval to hold.
ENOUGH_SEEDS = 15
TOO_FEW = f"under {ENOUGH_SEEDS} seeds is too few seeds to trust an interval"
FAILURE_MARGIN = 0.05
_VALUES_AT_ONCE = 2**21


def half_width(deviation: Any, count: Any) -> Any:
    """Of the 95% Student interval of a mean. NaN for one value."""
    from scipy import special

    with np.errstate(invalid="ignore", divide="ignore"):
        return special.stdtrit(count - 1, 0.975) * deviation / np.sqrt(count)


def mean_interval(values: Any) -> tuple[Any, Any]:
    """The mean of the finite values over axis 0, and the half-width of its interval."""
    values = np.asarray(values)
    mean, count = finite_mean(values), np.isfinite(values).sum(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        parts = np.array_split(values, values.size // _VALUES_AT_ONCE + 1)
        squares = sum(np.sum((part - mean) ** 2, 0, where=np.isfinite(part)) for part in parts)
        return mean, half_width(np.sqrt(squares / (count - 1)), count)


def with_failures(runs: "pd.DataFrame", sign: int = 1) -> "pd.DataFrame":
    """Add `failed`, and `value`: the `score`, or for a failed run the worst seen on its `task`."""
    failed = (runs["diverged"] > 0) | (runs["stuck"] > 0) | ~np.isfinite(runs["score"])
    score = runs["score"].mask(failed)
    worst = score.groupby(runs["task"]).transform("min" if sign > 0 else "max")
    return runs.assign(failed=failed, value=score.fillna(worst))


def rank_cells(runs: "pd.DataFrame", by: list[str], sign: int = 1) -> "pd.DataFrame":
    """The `cell`s of `with_failures` rows, best first within each group of `by`.

    A cell that fails more often than another, by over `FAILURE_MARGIN`, loses whatever its mean.
    """
    cells = runs.groupby([*by, "cell"], sort=False)[["value", "failed"]].mean().reset_index()
    fewest = cells.groupby(by)["failed"].transform("min")
    cells["is_out"] = cells["failed"] > fewest + FAILURE_MARGIN
    order = {"is_out": True, "value": sign < 0, "failed": True}
    return cells.sort_values(list(order), ascending=list(order.values()), kind="stable")


def probability_of_improvement(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each of `scores`, the share of `others` that it beats; a tie counts half."""
    others = np.sort(others)
    beaten = np.searchsorted(others, scores, "left") + np.searchsorted(others, scores, "right")
    return beaten / (2 * len(others))
