"""Choosing among the cells of a sweep, and drawing and scoring them, by the report's rules."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from scipy.stats import sem

import common
import envs
import sweep
from experiments.harness import over_seeds
from sweep.report import overview, plots
from sweep.report.stats import mean_interval

# The papers' figures of a score against its step size use these, and other results those from 0.
OTHER_SEEDS: dict[str, Any] = {"first_seed": 1000}

Lines = dict[str, tuple[sweep.Run, int]]  # a run and one of its cells, by label


def draw_mean(axes: Any, x: Any, samples: np.ndarray, label: str, **style: Any) -> None:
    mean, spread = mean_interval(samples)
    plots.band(axes, x, mean, mean - spread, mean + spread, label, **style)


def cells_where(run: sweep.Run, **swept: Any) -> list[int]:
    return [cell for cell in range(len(run.cells)) if swept.items() <= run.swept(cell).items()]


def values(run: sweep.Run, metric: str) -> np.ndarray:
    """A column as [cells, seeds]. A run with no score is −∞, and so is any mean over it."""
    return overview.rows(run, metric)["value"].to_numpy().reshape(len(run.cells), -1)


def best_setting(run: sweep.Run, metric: str = "auc") -> dict[str, Any]:
    """The best cell of a grid that a figure shows, by the report's rule."""
    return run.swept(overview.ranked(run, metric)[0])


def failures(run: sweep.Run, cell: int) -> dict[str, int]:
    return dict(overview.failures(run)[run.rows(cell)].sum())


def scores(lines: Lines, own_score: str | None = None) -> list[dict[str, Any]]:
    """A row for each line. `lead` is the first line's lead in AUC, in standard errors."""
    names = [f"{own_score}_auc", f"{own_score}_final"] if own_score else ["auc", "final_return"]
    rows, first = [], None
    for label, (run, cell) in lines.items():
        both = [values(run, name)[cell] for name in names]
        aucs = both[0]
        first = aucs if first is None else first
        row: dict[str, Any] = {"method": label, "seeds": len(both[0]), **failures(run, cell)}
        for name, own in zip(("auc", "final"), both, strict=True):
            row[name], row[f"{name}_ci"] = mean_interval(own)
        gap, error = first.mean() - row["auc"], np.hypot(sem(first), sem(aucs))
        rows.append(row | {"lead": gap / error if gap and error else 0.0})
    return rows


def gradient_noise(run: sweep.Run, cell: int = 0) -> float:
    """As ppo_twins.py prints it. GAE's own is 1."""
    if "gradient_noise" not in run.curves:
        return 1.0
    return np.median(np.nanmean(run.score_curves(cell, "gradient_noise")[1], 1))


def compare(axes: Any, lines: Lines, own_score: str | None = None) -> list[dict[str, Any]]:
    """Draw each line's return, or one of the environment's own scores, and score it."""
    for label, (run, cell) in lines.items():
        draw_mean(axes, *run.score_curves(cell, own_score), label)
    axes.set_ylabel(own_score or "return")
    plots.steps_axis(axes)
    axes.legend()
    return scores(lines, own_score)


def random_return(
    env: str, env_params: dict[str, Any], steps: int = 20_000, metric: str = "return"
) -> float:
    """The score of legal actions taken at random."""
    return rule_return(env, env_params, None, steps, metric)


def rule_return(
    env: str,
    env_params: dict[str, Any],
    rule: Callable[[common.Episode], jax.Array] | None,
    steps: int = 20_000,
    metric: str = "return",
) -> float:
    """A mean over 8 seeds of so many steps. On a continuing task it is the reward a step."""
    task = common.Task(*envs.make(env, **env_params), heads=True)
    metric = "mean_reward" if task.continuing and metric == "return" else metric

    def update(_: Any, state: tuple) -> tuple[tuple, common.Metrics]:
        (key, action_key, env_key), episode = jax.random.split(state[0], 3), state[1]
        explorer = common.fixed_explorer(task, task.mask(episode.obs))
        action = rule(episode) if rule else explorer.sample(seed=action_key)
        episode, step = task.step(env_key, episode, action)
        return (key, episode), common.episode_metrics(step)

    def one_seed(key: jax.Array) -> common.Pooled:
        return common.advance(update, None, (key, task.reset(key)), steps)[1][metric]

    total, episodes = over_seeds(one_seed, range(8))
    return total.sum() / episodes.sum()


def powers_of_two(exponents: Iterable[int]) -> list[float]:
    return [2.0**exponent for exponent in exponents]


def as_power(value: float) -> str:
    return "2" + f"{np.log2(value):.0f}".translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))


def legend_below(axes: Any) -> None:
    axes.legend(ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2))


def sensitivity(axes: Any, run: sweep.Run, score: str, label: str, **swept: Any) -> list[dict]:
    """Draw a score against the step size, over the cells that match."""
    cells = cells_where(run, **swept)
    scored = values(run, score)[cells].T
    draw_mean(axes, [run.cells[cell]["lr"] for cell in cells], scored, label, marker=".")
    axes.set_xscale("log", base=2)
    plots.plain_ticks(axes.xaxis, lambda lr, _: as_power(lr))
    axes.set_xlabel("step size")
    return [
        {"method": label, "lr": run.cells[cell]["lr"], score: mean, f"{score}_ci": spread}
        | failures(run, cell)
        for cell, mean, spread in zip(cells, *mean_interval(scored), strict=True)
    ]
