"""A report's table for a paper, in LaTeX with booktabs."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from pylatexenc.latexencode import UnicodeToLatexEncoder

from sweep.report import printing
from sweep.report.aggregate import TITLES

# pdfLaTeX stops at a character that it lacks, so one with no command is shown by its number.
_ENCODER = UnicodeToLatexEncoder(
    replacement_latex_protection="braces-after-macro",
    unknown_char_policy=lambda char: f"[U+{ord(char):04X}]",
    unknown_char_warning=False,
)
_AFTER_A_LINE_BREAK = str.maketrans({"[": "{[}", "*": "{*}", "\n": " ", "|": r"\textbar{}"})

Entries = dict[tuple[str, str], str]  # of one row, by method and metric


def tabular(table: pd.DataFrame, aggregate: pd.DataFrame, notes: list[str]) -> str:
    """A row for each task, and a column for each method and metric. Tests come after training."""
    methods, metrics = table["method"].unique(), table["metric"].unique()
    columns = [(method, metric) for method in methods for metric in metrics]
    if len(metrics) == 1:
        lines = [_line("Task", map(_escaped, methods))]
    else:
        spans = (rf"\multicolumn{{{len(metrics)}}}{{c}}{{{_escaped(x)}}}" for x in methods)
        lines = [_line("", spans), _line("Task", (_escaped(metric) for _, metric in columns))]
    stages = table.groupby("stage", sort=False)
    for stage, rows in stages:
        lines.append(r"\midrule")
        if stages.ngroups > 1:
            heading = rf"\emph{{{printing.HEADINGS[str(stage)]}}}"
            lines.append(rf"\multicolumn{{{len(columns) + 1}}}{{l}}{{{heading}}} \\")
        for name, entries in _tasks(rows, metrics[0]):
            lines.append(_line(name, (entries.get(column, "--") for column in columns)))
        if len(across := printing.of_stage(aggregate, stage)):
            lines.append(r"\addlinespace")
            for statistic, own in across.groupby("statistic", sort=False):
                bands = {
                    (x.method, metrics[0]): _number(printing.band(x)) for x in own.itertuples()
                }
                lines.append(_line(TITLES[str(statistic)], (bands.get(x, "--") for x in columns)))
    if "p_improvement" in aggregate.get("statistic", pd.Series()).array:
        notes = [*notes, printing.IMPROVES]
    small = " ".join(f"{_escaped(note)}." for note in notes)
    begin = rf"\begin{{tabular}}{{l{'r' * len(columns)}}}"
    end = [r"\bottomrule", r"\end{tabular}", "", rf"{{\footnotesize {small}\par}}", ""]
    return "\n".join([r"% Needs \usepackage{booktabs}.", begin, r"\toprule", *lines, *end])


def _tasks(rows: pd.DataFrame, first_metric: str) -> Iterator[tuple[str, Entries]]:
    """Each task's row, and under a test that of its paired differences."""
    for task, own in rows.groupby("task", sort=False):
        scores, differences = {}, {}
        for row in own.itertuples():
            tuning = _tuning(row) if row.metric == first_metric else ""
            scores[row.method, row.metric] = _number(printing.score(row)) + tuning
            if not pd.isna(row.difference):
                differences[row.method, row.metric] = _number(printing.difference(row))
        yield _escaped(str(task).removesuffix(" (test)")), scores
        if differences:
            yield rf"\quad minus {_escaped(rows['method'].iloc[0])}", differences


def _tuning(row: Any) -> str:
    words = [f"{row.trials:,} trials"] if row.budget and row.stage == "training" else []
    words += [f"tuned to {row.tuned_over}"] if row.tuned_over else []
    return f" [{_ENCODER.unicode_to_latex(', '.join(words))}]" if words else ""


def _line(name: str, entries: Any) -> str:
    return " & ".join([name, *entries]) + r" \\"


def _number(text: str) -> str:
    return _ENCODER.unicode_to_latex(text.replace("-", "−").replace("inf", "∞"))


def _escaped(text: str) -> str:
    return _ENCODER.unicode_to_latex(text).translate(_AFTER_A_LINE_BREAK)
