"""Compare run folders: a table, learning curves, and sensitivity to each swept number.

Folders that differ only in their seeds merge into one method. The first method is the
reference for the probability of improvement.

    python -m sweep.report runs/ppo_gae runs/ppo_iae --out results/grid
"""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from sweep import compare, folder, report_figures
from sweep.errors import Parser, UsageError, one_line_errors
from sweep.methods import Method, merge
from sweep.results import SCORES, load
from sweep.summary import MOST_TABLE_ROWS
from sweep.text import number


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        parser = Parser(prog="python -m sweep.report", description=__doc__)
        parser.add_argument("runs", nargs="+", metavar="RUN", help="a finished run folder")
        where = "(default: %(default)s)"
        parser.add_argument("--out", type=Path, default="results/report", metavar="DIR", help=where)
        parser.add_argument("--metric", choices=SCORES, default="auc", help=f"the score {where}")
        args = parser.parse(argv)
        out = args.out.expanduser()
        if (out / "summary.csv").exists():
            raise UsageError(f"--out: {out} is a run folder, whose curves.png would be overwritten")
        methods = merge([load(path) for path in args.runs], args.metric)
        table = write(out, methods, args.metric)
        print(f"{_printed(table, methods, args.metric)}\nreport in {out}")


def write(out: Path, methods: list[Method], metric: str) -> pd.DataFrame:
    """Write the CSV files and the figures, and return the table."""
    labels, choices = [method.label for method in methods], compare.choose_by_task(methods)
    table = compare.table(choices, methods[0]).assign(metric=metric)
    _write_csv(out / "table.csv", table)
    curves = compare.curves(choices)
    _write_csv(out / "curves.csv", curves)
    report_figures.draw_curves(out, curves, table, labels)
    points = compare.sensitivity(methods)
    if len(points):
        _write_csv(out / "sensitivity.csv", points.assign(metric=metric))
        report_figures.draw_sensitivity(out, points, metric, labels)
    return table


def _write_csv(path: Path, frame: pd.DataFrame) -> None:
    """A spreadsheet would run a name such as `=x` as a formula; a leading quote keeps it text."""
    quoted = frame.replace(re.compile(r"^([=+\-@\t\r])"), r"'\1", regex=True)
    folder.write_bytes(path, quoted.to_csv(index=False, float_format="%.8g").encode())


def _printed(table: pd.DataFrame, methods: list[Method], metric: str) -> str:
    rows = table.head(MOST_TABLE_ROWS)
    shown = rows[["task", "method", "settings", "seeds"]].copy()
    shown[f"mean {metric}"] = rows["mean"].map(number)
    shown["95% interval"] = [
        "-" if pd.isna(low) else f"{number(low)} to {number(high)}"
        for low, high in zip(rows["low"], rows["high"], strict=True)
    ]
    shown["IQM"] = rows["iqm"].map(number)
    if len(methods) > 1:
        shown["P(improves)"] = rows["p_improvement"].map(lambda chance: number(chance, 2))
    shown[["diverged", "unscored"]] = rows[["diverged", "unscored"]]
    if not shown["settings"].any():
        del shown["settings"]

    picked = set(table["method"][table["best_of"] > 1])
    lone = [m.label for m in methods if m.label in picked and m.scores.shape[1] == 1]
    elsewhere = table["diverged_in_sweep"].sum() - table["diverged"].sum()
    notes = {
        f"the first {len(rows)} of {len(table):,} rows; table.csv has all": len(rows) < len(table),
        f"P(improves) is the chance that a run beats one of {methods[0].label}": len(methods) > 1,
        "settings were picked on the first half of the seeds and scored on the second": (
            len(picked) > len(lone)
        ),
        f"with one seed, picked and scored on the same run, so too high: {', '.join(lone)}": lone,
        f"{elsewhere:,} more run(s) diverged in other cells or while picking": elsewhere,
        "unscored runs are left out of the means, and lose every comparison": (
            table["unscored"].any()
        ),
    }
    return "\n".join([shown.to_string(index=False), *filter(notes.get, notes)])


if __name__ == "__main__":
    main()
