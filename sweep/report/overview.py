"""One run folder by itself: its printed table, its `curves.png`, and its best cells."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sweep.report import plots, stats
from sweep.store.manifest import score_name
from sweep.store.results import Run
from sweep.store.summary import SCORES
from sweep.text import label, plus_minus

if TYPE_CHECKING:
    import pandas as pd

MOST_TABLE_ROWS = 40
MOST_CURVES = 10
FAILURES = "a diverged or stuck run counts as the worst score seen on its task"


def scored(run: Run, metric: str) -> "pd.DataFrame":
    """The run's rows as `stats.with_failures` gives them."""
    import pandas as pd

    tasks = pd.factorize(np.array([repr((c["env"], c["env_params"])) for c in run.cells]))[0]
    cell = np.arange(len(run.summary)) // run.manifest.seeds
    rows = {"cell": cell, "task": tasks[cell], "score": run.summary[metric]}
    return stats.with_failures(pd.DataFrame(rows | failures(run)))


def failures(run: Run) -> dict[str, Any]:
    return {name: run.summary[name] for name in ("diverged", "stuck")}


def best_cell(run: Run, cells: list[int] | None = None, metric: str = "auc") -> int:
    """Picked on all of the run's seeds, so it must be scored on others."""
    rows = scored(run, metric)
    rows = rows if cells is None else rows[rows["cell"].isin(cells)]
    return int(stats.rank_cells(rows.assign(all=0), ["all"])["cell"].iloc[0])


def values(run: Run, metric: str) -> np.ndarray:
    """A column as [cells, seeds], with a failed run at the worst score seen on its task."""
    return scored(run, metric)["value"].to_numpy().reshape(len(run.cells), -1)


def table(run: Run) -> str:
    """Each cell's means with 95% intervals, and the runs that failed."""
    import pandas as pd

    shown, lines, seeds = _best_cells(run, MOST_TABLE_ROWS), [], run.manifest.seeds
    own = [f"{name}_{kind}" for name in run.manifest.env_scores[:2] for kind in ("auc", "final")]
    columns, failed = {name: values(run, name) for name in (*SCORES, *own)}, failures(run)
    for cell in shown:
        rows = run.summary[run.rows(cell)]
        line = {"cell": cell, "settings": label(run.swept(cell))} if run.manifest.swept else {}
        line["seeds"] = seeds
        for name, column in columns.items():
            has_score = rows[name].notna().any()
            line[name] = plus_minus(*stats.mean_interval(column[cell])) if has_score else "-"
        line["episodes"] = plus_minus(*stats.mean_interval(rows["episodes"].to_numpy(float)))
        lines.append(line | {name: x[run.rows(cell)].sum() for name, x in failed.items()})

    totals = {name: x.sum() for name, x in failed.items()}
    in_all = "{diverged:,} runs diverged and {stuck:,} were stuck in all".format(**totals)
    notes = {
        "± is the 95% interval of the mean over seeds": seeds > 1,
        stats.TOO_FEW: 1 < seeds < stats.ENOUGH_SEEDS,
        f"the best {len(shown)} of {len(run.cells):,} cells by auc; {in_all}": (
            len(shown) < len(run.cells)
        ),
        "a continuing task is scored by its mean reward": any(c["continuing"] for c in run.cells),
        "a stuck run stopped ending episodes, or never ended one": totals["stuck"],
        FAILURES: any(totals.values()),
    }
    return "\n".join([pd.DataFrame(lines).to_string(index=False), *filter(notes.get, notes)])


def draw(run: Run) -> None:
    """`curves.png`: a panel for each environment, with its best cells."""
    by_env: dict[str, list[int]] = {}
    for cell in _ranked(run):
        by_env.setdefault(run.cells[cell]["env"], []).append(cell)
    names = [env for env in dict.fromkeys(c["env"] for c in run.cells)][: plots.MOST_PANELS]  # noqa: C416
    failed = np.add(*failures(run).values())
    with plots.figure(run.path / "curves.png", panels=len(names), size=(7, 4.4)) as panels:
        for axes, env in zip(panels, names, strict=True):
            shown = sorted(by_env[env][:MOST_CURVES])
            for cell in shown:
                steps, curves = run.score_curves(cell)
                mean, spread = stats.mean_interval(curves)
                name = label({k: v for k, v in run.swept(cell).items() if k != "env"})
                name += f" ({count} failed)" if (count := failed[run.rows(cell)].sum()) else ""
                plots.band(axes, steps, mean, mean - spread, mean + spread, name)
            title = f"{env}: {run.manifest.algorithm}, {run.manifest.seeds:,} seed(s), 95% band"
            if len(shown) < len(by_env[env]):
                title += f"; best {len(shown)} of {len(by_env[env]):,} cells"
            axes.set(title=title, ylabel=score_name(run.cells[shown[0]]))
            plots.steps_axis(axes)
            if axes.get_legend_handles_labels()[0]:
                axes.legend()


def _ranked(run: Run) -> list[int]:
    return stats.rank_cells(scored(run, "auc"), ["task"])["cell"].tolist()


def _best_cells(run: Run, most: int) -> list[int]:
    return sorted(_ranked(run)[:most])
