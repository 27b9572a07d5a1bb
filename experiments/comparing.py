"""Choosing among the cells of a sweep, and drawing and scoring them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

import sweep
from sweep import plots
from sweep.stats import mean_interval

OTHER_SEEDS = ("--first-seed", 1000)  # settings are chosen on these, and reported from seed 0


def draw_mean(axes: Any, x: Any, samples: np.ndarray, label: str, **style: Any) -> None:
    mean, spread = mean_interval(samples)
    plots.band(axes, x, mean, mean - spread, mean + spread, label, **style)


def cells_where(run: sweep.Run, **swept: Any) -> list[int]:
    return [cell for cell in range(len(run.cells)) if swept.items() <= run.swept(cell).items()]


def best_setting(run: sweep.Run, **swept: Any) -> dict[str, Any]:
    """The swept values of the cell with the highest AUC, among those that match."""
    cells = cells_where(run, **swept)
    return run.swept(max(cells, key=lambda cell: run.summary["auc"][run.rows(cell)].mean()))


def compare(axes: Any, lines: dict[str, tuple[sweep.Run, int]]) -> list[dict[str, Any]]:
    """Draw each (run, cell), and score it. `lead` is the first line's lead in standard errors."""
    rows, first = [], None
    for label, (run, cell) in lines.items():
        draw_mean(axes, *run.score_curves(cell), label)
        scores = run.summary[run.rows(cell)]
        first = scores["auc"] if first is None else first
        row = {"method": label, "seeds": len(scores), "diverged": scores["diverged"].sum()}
        for name in ("auc", "final_return"):
            row[name], row[f"{name}_ci"] = mean_interval(scores[name].to_numpy())
        gap, error = first.mean() - row["auc"], np.hypot(first.sem(), scores["auc"].sem())
        rows.append(row | {"lead": gap / error if gap else 0.0})
    axes.set_ylabel("return")
    plots.steps_axis(axes)
    axes.legend()
    return rows


def as_flags(setting: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in setting.items()]


def powers_of_two(field: str, exponents: Iterable[int]) -> str:
    return f"{field}=" + ",".join(str(2.0**exponent) for exponent in exponents)


def as_power(value: float) -> str:
    return "2" + f"{np.log2(value):.0f}".translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))


def legend_below(axes: Any) -> None:
    axes.legend(ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2))


def sensitivity(axes: Any, run: sweep.Run, score: str, label: str, **swept: Any) -> list[dict]:
    """Draw a score against the step size, over the cells that match."""
    cells = cells_where(run, **swept)
    scores = np.column_stack([run.summary[score][run.rows(cell)] for cell in cells])
    draw_mean(axes, [run.cells[cell]["lr"] for cell in cells], scores, label, marker=".")
    axes.set_xscale("log", base=2)
    plots.plain_ticks(axes.xaxis, lambda lr, _: as_power(lr))
    axes.set_xlabel("step size")
    return [
        {"method": label, "lr": run.cells[cell]["lr"], score: mean, f"{score}_ci": spread}
        | {"diverged": run.summary["diverged"][run.rows(cell)].sum()}
        for cell, mean, spread in zip(cells, *mean_interval(scores), strict=True)
    ]
