"""A report's table in LaTeX, with booktabs."""

import math
from typing import Any

import pandas as pd
from pylatexenc.latexencode import UnicodeToLatexEncoder

from sweep.text import beside_failures, plus_minus

# pdfLaTeX stops at a character that it lacks, so one with no command is shown by its number.
_ENCODER = UnicodeToLatexEncoder(
    replacement_latex_protection="braces-after-macro",
    unknown_char_policy=lambda char: f"[U+{ord(char):04X}]",
    unknown_char_warning=False,
)
_AFTER_A_LINE_BREAK = str.maketrans({"[": "{[}", "*": "{*}", "\n": " ", "|": r"\textbar{}"})


def escape(text: str) -> str:
    return _ENCODER.unicode_to_latex(text).translate(_AFTER_A_LINE_BREAK)


def table(rows: pd.DataFrame, aggregate: pd.DataFrame, notes: list[str]) -> str:
    """A row for each task and a column for each method, then the aggregates and the notes."""
    methods = list(rows["method"].unique())
    lines = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{l{'r' * len(methods)}}}",
        r"\toprule",
        _line("Task", map(escape, methods)),
        r"\midrule",
    ]
    entries: dict[str, dict[str, str]] = {}
    for row in rows.to_dict("records"):
        score = _maths(plus_minus(row["scored_mean"], row["scored_ci"]))
        score = beside_failures(score, row["failed"], row["unscored"], row["seeds"])
        tuned = f" [{row['trials']:,} trials]" if row["budget"] else ""
        entries.setdefault(row["task"], {})[row["method"]] = score + tuned
    lines += [_line(task, (own.get(m, "--") for m in methods)) for task, own in entries.items()]
    if len(aggregate):
        lines.append(r"\midrule")
        for statistic, own in aggregate.groupby("statistic", sort=False):
            found = {row["method"]: _band(row) for row in own.to_dict("records")}
            lines.append(_line(TITLES[str(statistic)], (found.get(m, "--") for m in methods)))
    lines += [r"\bottomrule", r"\end{tabular}", ""]
    notes = [note for note in notes if len(aggregate) or not note.startswith("P(improves)")]
    lines.append(r"{\footnotesize " + " ".join(f"{escape(note)}." for note in notes) + r"\par}")
    return "\n".join(lines) + "\n"


TITLES = {
    "iqm": "IQM",
    "median": "Median",
    "mean": "Mean",
    "optimality_gap": "Optimality gap",
    "p_improvement": "P(improves)",
}


def _line(title: str, entries: Any) -> str:
    return " & ".join([escape(title), *entries]) + r" \\"


def _maths(score: str) -> str:
    return "--" if score == "-" else "$" + score.replace("±", r"\pm").replace(",", "{,}") + "$"


def _band(row: dict) -> str:
    value, low, high = (_two_places(row[name]) for name in ("value", "low", "high"))
    interval = "" if pd.isna(row["low"]) else rf"\;({low}, {high})"
    failed = row["diverged"] + row["stuck"]
    return beside_failures(f"${value}{interval}$", failed, 0, row["runs"])


def _two_places(value: float) -> str:
    return f"{value:.2f}".replace("inf", r"\infty") if not math.isnan(value) else "-"
