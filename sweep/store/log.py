"""What is kept of a wave's metrics, and the two scores that it gives."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import numpy as np

from common import Metrics, Pooled, next_point, point_ends

WINDOWS = 10


class Scores(NamedTuple):
    auc: np.ndarray
    final: np.ndarray
    stuck: np.ndarray


@dataclasses.dataclass
class Log:
    """Sums are float64, so that a long point loses nothing."""

    updates: int
    seconds: float
    episodes: np.ndarray  # [runs]
    diverged: np.ndarray  # [runs]
    goal: int  # the updates that its points and windows are laid out for, or 0 if unknown
    sums: dict[str, np.ndarray]  # [2, runs]: totals and events since the last point
    curves: dict[str, np.ndarray]  # [runs, points]
    windows: dict[str, np.ndarray]  # [2, runs, windows]: totals and events of what is scored

    @classmethod
    def start(cls, runs: int, goal: int) -> Self:
        return cls(0, 0.0, np.zeros(runs, np.int64), np.zeros(runs, bool), goal, {}, {}, {})

    def add(self, updates: int, sums: Metrics, diverged: Any, scored: Collection[str]) -> None:
        """The sums of the next updates, which must all lie in one window and one point."""
        runs, ends = len(self.episodes), point_ends(self.goal, WINDOWS)
        window = np.searchsorted(ends, self.updates, side="right")
        self.updates += updates
        self.diverged |= diverged[:runs]
        with np.errstate(invalid="ignore"):
            for name, pooled in sums.items():
                pair = np.array(pooled, np.float64)[:, :runs]
                self.sums[name] = self.sums.get(name, 0) + pair
                if name in scored:
                    if name not in self.windows:
                        self.windows[name] = np.zeros((2, runs, len(ends)))
                    self.windows[name][..., window] += pair

    def close_point(self, index: int, points: int) -> dict[str, np.ndarray]:
        for name in self.sums.keys() - self.curves.keys():
            self.curves[name] = np.full((len(self.episodes), points), np.nan, np.float32)
        last = {name: curve[:, index - 1] for name, curve in self.curves.items()}
        sums = {name: Pooled(*pair) for name, pair in self.sums.items()}
        with np.errstate(invalid="ignore", over="ignore"):
            point = next_point(sums, last, self.diverged, np)
            for name, value in point.items():
                self.curves[name][:, index] = value
        self.episodes += np.where(self.diverged, 0, sums["return"].events).astype(np.int64)
        self.sums = {}
        return point

    def stretch(self, goal: int, points: int) -> None:
        """Lay what has been logged out for a longer run, sharing each old span by its overlap."""
        if self.goal in (0, goal):
            self.goal = goal
            return
        overlap = self._overlap(point_ends(self.goal, WINDOWS), point_ends(goal, WINDOWS))
        shares = overlap / np.maximum(overlap.sum(1, keepdims=True), 1)
        self.windows = {name: pair @ shares for name, pair in self.windows.items()}

        old, new = point_ends(self.goal, points), point_ends(goal, points)
        for name, curve in self.curves.items():
            self.curves[name] = np.full((len(curve), len(new)), np.nan, np.float32)
            for index in range(np.searchsorted(new, self.updates) + 1):
                first = np.searchsorted(old, new[index - 1] if index else 0, side="right")
                last = np.searchsorted(old, new[index])
                self.curves[name][:, index] = finite_mean(curve[:, first : last + 1], 1)
        self.goal = goal

    def _overlap(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """[old, new]: the updates done so far that lie in both spans."""
        starts = np.maximum.outer(np.append(0, old[:-1]), np.append(0, new[:-1]))
        return np.maximum(np.minimum.outer(old.clip(max=self.updates), new) - starts, 0)

    def scores(self, name: str) -> Scores:
        """Over the windows that are complete. A diverged or stuck run has no score."""
        complete = point_ends(self.goal, WINDOWS) <= self.updates
        auc, final, stuck = window_scores(*self.windows[name][..., complete])
        if self.updates < self.goal:  # its first episode may yet end
            stuck &= self.windows[name][1].any(1)
        failed = stuck | self.diverged
        auc, final = np.where(failed, np.nan, [auc, final])
        return Scores(auc, final, stuck & ~self.diverged)


def window_scores(totals: np.ndarray, episodes: np.ndarray) -> Scores:
    """From sums [runs, windows]: the mean of the windows in which episodes ended, and the last.

    Long episodes leave windows empty, so a run is stuck only when it ends in a longer row of
    empty windows than it ever had before.
    """
    final, wait, longest = np.full(len(totals), np.nan), *np.zeros((2, len(totals)))
    with np.errstate(invalid="ignore", divide="ignore"):
        means = totals / episodes
    for mean, has_episodes in zip(means.T, episodes.T > 0, strict=True):
        final = np.where(has_episodes, mean, final)
        longest = np.where(has_episodes, np.maximum(longest, wait), longest)
        wait = np.where(has_episodes, 0, wait + 1)
    return Scores(finite_mean(means, 1), final, wait > longest)


def point_scores(curves: np.ndarray) -> Scores:
    """For curves [runs, points]: the mean of the finite points, and of their last tenth.

    These are the scores of a diagnostic, and of a run whose `scoring` is "points".
    """
    finite = np.isfinite(curves)
    from_end = np.cumsum(finite[:, ::-1], axis=1, dtype=np.int32)[:, ::-1]
    last_tenth = from_end <= np.maximum(finite.sum(1, keepdims=True) // 10, 1)
    final = finite_mean(np.where(last_tenth, curves, np.nan), 1)
    return Scores(finite_mean(curves, 1), final, np.zeros(len(curves), bool))


def finite_mean(values: Any, axis: int = 0) -> Any:
    """The mean of the finite values; NaN where there are none."""
    finite = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        return np.sum(values, axis, dtype=float, where=finite) / finite.sum(axis)
