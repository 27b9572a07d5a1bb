"""What a name given to `--metric` or `--diagnostics` means in a run folder."""

import numpy as np

from envs.errors import hint
from sweep.errors import UsageError
from sweep.store.log import point_scores
from sweep.store.run import Run

RETURNS = ("auc", "final_return", "return")
_PLAIN_SCORES = ("auc", "final_return", "episodes")


def curve_of(metric: str, run: Run) -> str | None:
    """The curve that a metric sums up. None is whichever scores the task."""
    if metric in _PLAIN_SCORES:
        return None
    name = metric if metric in run.curves else metric.removesuffix("_auc").removesuffix("_final")
    return name if name in run.curves else None


def scores(run: Run, metric: str) -> np.ndarray:
    metric = {"return": "auc"}.get(metric, metric)
    for column in (metric, f"{metric}_auc"):
        if column in run.summary and run.summary[column].dtype.kind in "if":
            return run.summary[column].to_numpy(float)
    if name := curve_of(metric, run):
        auc, final = point_scores(run.curves[name])
        return final if metric == f"{name}_final" else auc
    known = [*_PLAIN_SCORES, *(run.curves.keys() - {"steps"})]
    raise UsageError(f"--metric: {run.path} has no {metric}; {hint(metric, sorted(known))}")
