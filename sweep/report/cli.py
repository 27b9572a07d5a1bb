"""Compare run folders: a table, learning curves, sensitivities, and aggregates across tasks.

LABEL=RUN names a method, and one label over several folders makes one method. Folders with no
label merge if they differ only in their seeds or swept values. The first method is the
reference for the probability of improvement.

    python -m sweep.report GAE=runs/ppo_gae IAE=runs/ppo_iae --out results/grid
"""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from sweep.arguments import Parser, argument
from sweep.errors import one_line_errors
from sweep.report import searches
from sweep.report.overview import MOST_TABLE_ROWS
from sweep.report.study import Report
from sweep.text import beside_failures, number


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        options = vars(_parser().parse(argv))
        options["lines"] = dict(options["lines"])
        options["task_names"] = dict(x.rpartition("=")[::2] for x in options["task_names"])
        out, runs = options.pop("out"), [_labelled(word) for word in options.pop("runs")]
        report = Report(runs, **options)
        report.write(out)
        print(f"{printed(report)}\nreport in {out}")


def _parser() -> Parser:
    parser = Parser(prog="python -m sweep.report", description=__doc__)
    add, several = parser.add_argument, dict[str, Any](nargs="+", default=[])
    add("runs", nargs="+", metavar="[LABEL=]RUN", help="a run folder")
    add("--out", default="results/report", metavar="DIR", help="(default: %(default)s)")
    add("--metric", default="auc", help="auc, final_return, episodes, NAME or NAME_final")
    add("--lower-is-better", action="store_true", help="for such a metric")
    add("--reference", metavar="FILE.csv", help="task, low, high: the scale")
    add("--diagnostics", **several, metavar="NAME", help="logged metrics to draw")
    add("--task-names", **several, metavar="TASK=NAME", help="what to call tasks")
    for limits in ("--xlim", "--ylim"):
        add(limits, nargs=2, type=argument(float), metavar=("LOW", "HIGH"), help="of the curves")
    add("--log-scale", action="store_true", help="for the curves' scores")
    add("--lines", **several, type=_level, metavar="[LABEL=]Y", help="levels to mark")
    return parser


def _level(word: str) -> tuple[str, float]:
    name, _, level = word.rpartition("=")
    return name or level, argument(float)(level)


def _labelled(word: str) -> tuple[str | None, list[str]]:
    """A path that exists is never split. A label may hold `=` too, as in `lam=0.9=runs/a`."""
    places = [index for index, char in enumerate(word) if char == "="]
    if not places or Path(word).expanduser().exists():
        return None, [word]
    for place in places:
        path = Path(word[place + 1 :]).expanduser()
        # The shell does not expand a pattern that follows a label.
        if found := [str(path)] if path.exists() else sorted(glob.glob(str(path))):
            return word[:place] or None, found
    return None, [word[places[0] + 1 :]]


def printed(report: Report) -> str:
    rows = report.table.head(MOST_TABLE_ROWS)
    shown = rows[["task", "method", "settings", "seeds"]].copy()
    if rows["budget"].any():
        shown["tuning"] = list(map(searches.budget, rows.itertuples()))
    counts = rows["failed"], rows["unscored"], rows["seeds"]
    shown[f"mean {report.metric}"] = list(
        map(beside_failures, rows["scored_mean"].map(number), *counts)
    )
    shown["95% interval"] = list(map(_interval, rows["low"], rows["high"]))
    shown["IQM"] = rows["iqm"].map(number)
    if len(report.methods) > 1:
        shown["P(improves)"] = rows["p_improvement"].map(lambda chance: number(chance, 2))
    shown[["diverged", "stuck"]] = rows[["diverged", "stuck"]]
    if not shown["settings"].any():
        del shown["settings"]
    lines = [shown.to_string(index=False)]
    if len(rows) < len(report.table):
        lines.append(f"the first {len(rows)} of {len(report.table):,} rows; table.csv has all")
    if len(across := report.aggregate):
        shown = across[["statistic", "method"]].assign(value=across["value"].map(number))
        shown["95% interval"] = list(map(_interval, across["low"], across["high"]))
        shown[["diverged", "stuck"]] = across[["diverged", "stuck"]]
        lines += ["", shown.sort_values("statistic", kind="stable").to_string(index=False)]
    return "\n".join([*lines, *report.notes])


def _interval(low: float, high: float) -> str:
    return "-" if pd.isna(low) else f"{number(low)} to {number(high)}"
