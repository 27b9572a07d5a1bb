"""One run folder by itself: its printed table, its `curves.png`, and its best cells."""

import numpy as np
import pandas as pd

from common import BaseConfig
from sweep.messages import MOST_ROWS, label, number
from sweep.report import plots, stats
from sweep.store.log import finite_mean, score_columns, score_name
from sweep.store.policy import ENDLESS_STEPS
from sweep.store.run import Run, each_seed

MOST_CURVES = 10


def rows(run: Run, metric: str, sign: int = 1) -> pd.DataFrame:
    """A row for each run, as `stats.with_failures` gives them."""
    cells = pd.DataFrame({"task": [repr((x["env"], x["env_params"])) for x in run.cells]})
    runs = each_seed(cells.reset_index(names="cell"), run.manifest.seeds)
    return stats.with_failures(runs.assign(score=run.summary[metric], **failures(run)), sign)


def failures(run: Run) -> pd.DataFrame:
    return run.summary[["diverged", "stuck"]]


def ranked(run: Run, metric: str = "auc") -> list[int]:
    return stats.rank_cells(rows(run, metric), ["task"])["cell"].tolist()


def is_past(run: Run, metric: str, limit: float) -> bool:
    """Whether some cell's runs spent most of their points above the limit."""
    if metric not in run.curves:
        return False
    return any(
        (run.curves[metric][run.rows(x)] > limit).mean() > 0.5 for x in range(len(run.cells))
    )


def table(run: Run, config: type[BaseConfig]) -> str:
    """Each cell's means with 95% intervals, the runs that failed, and what `config` asks for."""
    printed = config.printed
    lines, seeds, totals = [], run.manifest.seeds, failures(run).sum()
    for cell in sorted(ranked(run)[:MOST_ROWS]):
        own, scored = run.summary[run.rows(cell)], score_columns(run.cells[cell]["env_scores"])
        line = {"cell": cell, "settings": label(run.swept(cell))} if run.manifest.swept else {}
        line["seeds"] = seeds
        for name in (*score_columns(run.manifest.env_scores[:2]), "episodes"):
            line[name] = stats.shown(own[name]) if name in (*scored, "episodes") else "-"
        for name in printed.keys() & run.curves.keys():
            line[name] = number(np.median(finite_mean(run.score_curves(cell, name)[1], 1)), 2)
        lines.append(line | dict(own[totals.index].sum()))
    in_all = "{diverged:,} runs diverged and {stuck:,} were stuck in all".format(**totals)
    is_cut, cells = np.any(run.curves.get("eval_cut", 0) > 0), len(run.cells)
    notes = {
        "± is the 95% interval of the mean over seeds": seeds > 1,
        **{f"{name} {text}": name in run.curves for name, text in printed.items()},
        **{text: is_past(run, name, limit) for name, (limit, text) in config.alarms.items()},
        stats.TOO_FEW: 1 < seeds < stats.ENOUGH_SEEDS,
        f"the best {len(lines)} of {cells:,} cells by auc; {in_all}": len(lines) < cells,
        f"evaluation cut episodes at {ENDLESS_STEPS:,} steps; eval_cut has their share": is_cut,
        "a continuing task is scored by its mean reward": any(c["continuing"] for c in run.cells),
        "a stuck run stopped ending episodes, and stopped earning as it did": totals["stuck"],
        "the search's winner, on seeds that it never used; see search.csv": run.manifest.search,
        f"results in {run.path}": True,
    }
    return "\n".join([pd.DataFrame(lines).to_string(index=False), *filter(notes.get, notes)])


def picture(run: Run) -> bytes:
    """`curves.png`: a panel for each environment, with its best cells."""
    names, best = list(run.manifest.env_defaults)[: plots.MOST_PANELS], ranked(run)
    with plots.figure(panels=len(names), size=(7, 4.4)) as panels:
        for axes, env in zip(panels, names, strict=True):
            cells = [cell for cell in best if run.cells[cell]["env"] == env]
            for cell in sorted(cells[:MOST_CURVES]):
                steps, curves = run.score_curves(cell)
                mean, spread = stats.mean_interval(curves)
                name = label({k: v for k, v in run.swept(cell).items() if k != "env"})
                name = plots.named(name, failures(run)[run.rows(cell)])
                plots.band(axes, steps, mean, mean - spread, mean + spread, name)
            title = f"{env}: {run.manifest.algorithm}, {run.manifest.seeds:,} seed(s), 95% band"
            title += f"; best {MOST_CURVES} of {len(cells):,} cells" * (len(cells) > MOST_CURVES)
            axes.set(title=title, ylabel=score_name(run.cells[cells[0]]))
            plots.steps_axis(axes)
            if axes.get_legend_handles_labels()[0]:
                axes.legend()
    return plots.rendered(panels[0].figure, "png", plots.STYLE)
