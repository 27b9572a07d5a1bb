"""A report's numbers: the best cell of each method on each task, scored on other seeds."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from sweep.grid import ENV_PREFIX
from sweep.methods import Method
from sweep.results import score_name
from sweep.stats import bootstrap_mean, interquartile_mean, probability_of_improvement
from sweep.text import label


@dataclasses.dataclass(frozen=True)
class Choice:
    """The best of some cells of a method, and the seeds that score it."""

    method: Method
    candidates: list[int]
    cell: int
    seeds: slice

    @property
    def scores(self) -> np.ndarray:
        return self.method.scores[self.cell, self.seeds]

    def describe(self) -> dict[str, Any]:
        mean, low, high = map(float, bootstrap_mean(self.scores))
        scored = self.scores[np.isfinite(self.scores)]
        return {
            "method": self.method.label,
            "cell": self.cell,
            "settings": label(self.method.runs[0].swept(self.cell)),
            "best_of": len(self.candidates),
            "seeds": len(self.scores),
            "mean": mean,
            "low": low,
            "high": high,
            "iqm": interquartile_mean(scored) if len(scored) else np.nan,
            "diverged": self.method.diverged[self.cell, self.seeds].sum(),
            "unscored": len(self.scores) - len(scored),
            "diverged_in_sweep": self.method.diverged[self.candidates].sum(),
        }


def choose(method: Method, candidates: list[int]) -> Choice:
    """Pick on the first half of the seeds. Scoring on those too would reward luck."""
    if len(candidates) == 1:
        return Choice(method, candidates, candidates[0], slice(None))
    half = method.scores.shape[1] // 2
    scores = method.scores[candidates, : max(half, 1)]
    scored = np.isfinite(scores)
    # An unscored run counts as the worst seen, so that one lucky survivor cannot win.
    means = np.where(scored, scores, scores[scored].min() if scored.any() else 0).mean(1)
    best = np.lexsort((-scored.sum(1), -means))[0]
    return Choice(method, candidates, candidates[best], slice(half, None))


def choose_by_task(methods: Sequence[Method]) -> dict[str, list[Choice]]:
    choices: dict[str, list[Choice]] = {}
    for method in methods:
        for task, cells in _cells_by([_task_name(task) for task in method.tasks]).items():
            choices.setdefault(task, []).append(choose(method, cells))
    return choices


def table(choices: dict[str, list[Choice]], reference: Method) -> pd.DataFrame:
    rows = []
    for task, rivals in choices.items():
        ranked = [np.nan_to_num(choice.scores, nan=-np.inf) for choice in rivals]
        for index, choice in enumerate(rivals):
            comparable = index > 0 and rivals[0].method is reference
            chance = probability_of_improvement(ranked[index], ranked[0]) if comparable else np.nan
            rows.append({"task": task, **choice.describe(), "p_improvement": chance})
    return pd.DataFrame(rows)


def curves(choices: dict[str, list[Choice]]) -> pd.DataFrame:
    frames = []
    for task, rivals in choices.items():
        for choice in rivals:
            steps, values = choice.method.score_curves(choice.cell)
            mean, low, high = bootstrap_mean(values[choice.seeds])
            score = score_name(choice.method.runs[0].cells[choice.cell])
            names = {"task": task, "method": choice.method.label, "score": score}
            band = {"steps": steps, "mean": mean, "low": low, "high": high}
            seeds = np.isfinite(values[choice.seeds]).sum(0)
            frames.append(pd.DataFrame(names | band | {"seeds": seeds}))
    return pd.concat(frames)


def sensitivity(methods: Sequence[Method]) -> pd.DataFrame:
    """For each value of each swept number, the best cell that has that value."""
    rows = []
    for method in methods:
        run = method.runs[0]
        for field in run.config["swept"]:
            values = [run.swept(cell)[field] for cell in range(len(run.cells))]
            if type(values[0]) not in (int, float) or len(set(values)) == 1:
                continue
            parameter = None if field in run.cells[0] else field.removeprefix(ENV_PREFIX)
            tasks = [_task_name(task, without=parameter) for task in method.tasks]
            for (task, value), cells in _cells_by(list(zip(tasks, values, strict=True))).items():
                point = {"field": field, "task": task, "value": value}
                rows.append(point | choose(method, cells).describe())
    return pd.DataFrame(rows)


def _task_name(task: dict[str, Any], without: str | None = None) -> str:
    # Not `label`: it rounds, and two close values are two tasks.
    parameters = [f"{name}={task[name]}" for name in sorted(task) if name not in ("env", without)]
    return " ".join([task["env"], *parameters])


def _cells_by(keys: Sequence[Any]) -> dict[Any, list[int]]:
    cells: dict[Any, list[int]] = {}
    for cell, key in enumerate(keys):
        cells.setdefault(key, []).append(cell)
    return cells
