"""One run folder by itself: its printed table, its `curves.png`, and its best cells."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from sweep.report import plots, stats
from sweep.store.log import finite_mean
from sweep.store.manifest import Manifest, score_name
from sweep.store.policy import ENDLESS_STEPS
from sweep.store.results import score_columns
from sweep.store.run import Run
from sweep.text import label, number

if TYPE_CHECKING:
    import pandas as pd

MOST_TABLE_ROWS = 40
MOST_CURVES = 10


def rows(manifest: Manifest, columns: Any, metric: str, sign: int = 1) -> "pd.DataFrame":
    """A row for each run, as `stats.with_failures` gives them."""
    import pandas as pd

    tasks = pd.factorize(np.array([repr((c["env"], c["env_params"])) for c in manifest.cells]))[0]
    cell = np.arange(manifest.runs) // manifest.seeds
    own = {name: columns[name] for name in ("diverged", "stuck")} | {"score": columns[metric]}
    return stats.with_failures(pd.DataFrame({"cell": cell, "task": tasks[cell], **own}), sign)


def failures(run: Run) -> dict[str, Any]:
    return {name: run.summary[name] for name in ("diverged", "stuck")}


def table(run: Run, printed: Mapping[str, str]) -> str:
    """Each cell's means with 95% intervals, the runs that failed, and a Config's `printed`."""
    import pandas as pd

    shown, lines, seeds = _best_cells(run, MOST_TABLE_ROWS), [], run.manifest.seeds
    failed = failures(run)
    for cell in shown:
        own = run.summary[run.rows(cell)]
        scored = ["episodes", *score_columns(run.cells[cell]["env_scores"])]
        line = {"cell": cell, "settings": label(run.swept(cell))} if run.manifest.swept else {}
        line["seeds"] = seeds
        for name in (*score_columns(run.manifest.env_scores[:2]), "episodes"):
            line[name] = stats.shown(own[name]) if name in scored else "-"
        for name in printed.keys() & run.curves.keys():
            line[name] = number(np.median(finite_mean(run.score_curves(cell, name)[1], 1)), 2)
        lines.append(line | {name: x[run.rows(cell)].sum() for name, x in failed.items()})

    totals = {name: x.sum() for name, x in failed.items()}
    in_all = "{diverged:,} runs diverged and {stuck:,} were stuck in all".format(**totals)
    is_cut = np.any(run.curves.get("eval_cut", 0) > 0)
    notes = {
        "± is the 95% interval of the mean over seeds": seeds > 1,
        **{f"{name} {text}": name in run.curves for name, text in printed.items()},
        stats.TOO_FEW: 1 < seeds < stats.ENOUGH_SEEDS,
        f"the best {len(shown)} of {len(run.cells):,} cells by auc; {in_all}": (
            len(shown) < len(run.cells)
        ),
        f"evaluation cut episodes at {ENDLESS_STEPS:,} steps; eval_cut has their share": is_cut,
        "a continuing task is scored by its mean reward": any(c["continuing"] for c in run.cells),
        "a stuck run stopped ending episodes, and stopped earning as it did": totals["stuck"],
        "the winner of the search, on seeds that it never used; search.csv has every trial": (
            run.manifest.search
        ),
    }
    return "\n".join([pd.DataFrame(lines).to_string(index=False), *filter(notes.get, notes)])


def picture(run: Run) -> bytes:
    """`curves.png`: a panel for each environment, with its best cells."""
    by_env: dict[str, list[int]] = {}
    for cell in _ranked(run):
        by_env.setdefault(run.cells[cell]["env"], []).append(cell)
    names = [env for env in dict.fromkeys(c["env"] for c in run.cells)][: plots.MOST_PANELS]  # noqa: C416
    failed = np.add(*failures(run).values())
    with plots.figure(panels=len(names), size=(7, 4.4)) as panels:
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
    return plots.rendered(panels[0].figure, "png", plots.STYLE)


def _ranked(run: Run) -> list[int]:
    return stats.rank_cells(rows(run.manifest, run.summary, "auc"), ["task"])["cell"].tolist()


def _best_cells(run: Run, most: int) -> list[int]:
    return sorted(_ranked(run)[:most])
