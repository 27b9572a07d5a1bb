"""What is kept of a wave's metrics, and the two scores that it gives."""

import dataclasses
from collections.abc import Collection
from typing import Any, Self

import numpy as np

from common import SO_FAR, Metrics, Pooled, next_point, point_ends
from sweep.store.files import under

WINDOWS = 10
VALIDATION = "eval_return_final"  # the score that picks among cells that have `eval_params`
COUNTS = ("episodes", "diverged", "stuck")
Scores = tuple[np.ndarray, np.ndarray, np.ndarray]  # each run's auc, final, and stuck


@dataclasses.dataclass
class Log:
    """Sums are float64, so that a long point loses nothing."""

    updates: int
    seconds: float
    episodes: np.ndarray  # [runs]
    diverged: np.ndarray  # [runs]
    goal: int  # the updates that its points and windows are laid out for
    sums: dict[str, np.ndarray]  # [2, runs]: totals and events since the last point
    curves: dict[str, np.ndarray]  # [runs, points]
    windows: dict[str, np.ndarray]  # [2, runs, windows]: totals and events of what is scored

    @classmethod
    def start(cls, runs: int, goal: int) -> Self:
        return cls(0, 0.0, np.zeros(runs, np.int64), np.zeros(runs, bool), goal, {}, {}, {})

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        counts = arrays["episodes"], arrays["diverged"], int(arrays["goal"])
        tables = (under(arrays, f"{table}/") for table in ("sums", "curves", "windows"))
        return cls(int(arrays["updates"]), float(arrays["seconds"]), *counts, *tables)

    def add(self, updates: int, sums: Metrics, diverged: Any, scored: Collection[str]) -> None:
        """The sums of the next updates, which must all lie in one window and one point."""
        runs, ends = len(self.episodes), point_ends(self.goal, WINDOWS)
        window = np.searchsorted(ends, self.updates, side="right")
        self.updates += updates
        self.diverged |= diverged[:runs]
        with np.errstate(invalid="ignore"):
            for name, pooled in sums.items():
                pair = np.array(pooled, np.float64)[:, :runs]
                if name != SO_FAR:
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

    def results(self, cell: dict, points: int) -> tuple[dict, dict]:
        """Each run's scores, and its curves at the points that have ended."""
        runs, ends = len(self.episodes), point_ends(self.goal, points)
        ends = ends[ends <= self.updates]
        curves = self.curves = {name: x[:, : len(ends)] for name, x in self.curves.items()}
        for name, prefix in cell.get("geometric_means", {}).items():
            self._add_geometric_mean(name, prefix)
        auc, final, stuck = self.scores(score_name(cell))
        scores: dict[str, Any] = {"auc": auc, "final_return": final, "stuck": stuck}
        scores |= {"episodes": self.episodes, "diverged": self.diverged}
        for name in cell["env_scores"]:
            scores[f"{name}_auc"], scores[f"{name}_final"], _ = self.scores(name)
        scores |= {"progress": self.updates / self.goal, "seconds": self.seconds / runs}
        scores["earned"] = self.scores(SO_FAR)[0]
        # A curve repeats its last return between episodes, but not once they have stopped.
        for name in self.windows.keys() & curves.keys():
            last = (point_ends(self.goal, WINDOWS) * (self.windows[name][1] > 0)).max(1)
            curves[name][stuck[:, None] & (np.append(0, ends)[:-1] >= last[:, None])] = np.nan
        return scores, curves | {"steps": ends[None] * (cell["steps_run"] // self.goal)}

    def _add_geometric_mean(self, name: str, prefix: str) -> None:
        """Over the scores whose names start so, once they are pooled."""
        totals, events = np.stack([x for k, x in self.windows.items() if k.startswith(prefix)], 1)
        means = geometric_mean(totals / np.maximum(events, 1))
        self.windows[name] = np.stack([means * events[0], events[0]])
        if curves := [curve for key, curve in self.curves.items() if key.startswith(prefix)]:
            self.curves[name] = geometric_mean(curves)

    def scores(self, name: str) -> Scores:
        """Over the windows that are complete. A diverged run has no score."""
        complete = point_ends(self.goal, WINDOWS) <= self.updates
        with np.errstate(invalid="ignore", divide="ignore"):
            means = {key: np.divide(*pair[..., complete]) for key, pair in self.windows.items()}
        unknown = np.full((len(self.episodes), complete.sum()), np.nan)
        own, so_far = means.get(name, unknown), means.get(SO_FAR, unknown)
        rewards = means["mean_reward"] if SO_FAR in means else unknown
        auc, final, stuck = window_scores(own, rewards, so_far if name == "return" else unknown)
        unscored = self.diverged.copy()
        if self.updates < self.goal:  # its first episode may yet end
            unscored |= np.isnan(own).all(1)
        auc, final = np.where(unscored, np.nan, [auc, final])
        return auc, final, stuck & ~unscored


def score_name(cell: dict[str, Any]) -> str:
    return "mean_reward" if cell["continuing"] else "return"


def geometric_mean(scores: Any) -> np.ndarray:
    """exp(mean(log(1 + x))) − 1 along axis 0."""
    return np.expm1(np.log1p(scores).mean(0))


def score_columns(env_scores: list[str]) -> list[str]:
    own = (f"{name}_{kind}" for name in env_scores for kind in ("auc", "final"))
    return ["auc", "final_return", *own]


def window_scores(returns: np.ndarray, rewards: np.ndarray, so_far: np.ndarray) -> Scores:
    """From means [runs, windows], where a window in which no episode ended has a NaN return.

    Long episodes leave windows empty. But a run may end in a longer row of them than it ever had.
    If it still earns over half as much a step as before, its episodes have only grown, and those
    windows count with the better of its last return and its return so far. Otherwise it is stuck,
    and they count with the worse; with no last return, it has no score.
    """
    last, wait, longest = np.full(len(returns), np.nan), *np.zeros((2, len(returns)))
    for mean in returns.T:
        is_empty = np.isnan(mean)
        last = np.where(is_empty, last, mean)
        longest = np.where(is_empty, longest, np.maximum(longest, wait))
        wait = np.where(is_empty, wait + 1, 0)
    is_overdue = wait > longest
    is_late = is_overdue[:, None] & (np.arange(returns.shape[1], 0, -1) <= wait[:, None])
    now, before = (finite_mean(np.where(own, rewards, np.nan), 1) for own in (is_late, ~is_late))
    stuck = is_overdue & ~(now > np.nan_to_num(before) / 2)
    late = np.where(stuck, np.minimum(last, so_far.T), np.fmax(last, so_far.T)).T
    final = np.where(is_overdue, late[:, -1], last) if late.size else last
    auc = finite_mean(np.where(is_late, late, returns), 1)
    return np.where(np.isnan(final), np.nan, auc), final, stuck


def point_scores(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For curves [runs, points]: the mean of the finite points, and of their last tenth."""
    finite = np.isfinite(curves)
    from_end = np.cumsum(finite[:, ::-1], axis=1, dtype=np.int32)[:, ::-1]
    last_tenth = from_end <= np.maximum(finite.sum(1, keepdims=True) // 10, 1)
    return finite_mean(curves, 1), finite_mean(np.where(last_tenth, curves, np.nan), 1)


def finite_mean(values: Any, axis: int = 0) -> Any:
    """The mean of the finite values; NaN where there are none."""
    finite = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        return np.sum(values, axis, dtype=float, where=finite) / finite.sum(axis)
