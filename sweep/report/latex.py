"""A report's table in LaTeX, with booktabs."""

import unicodedata
from typing import Any

import pandas as pd

from sweep.text import plus_minus

_SPECIAL = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, these two would be read as its options
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "\n": " ",
}
_GREEK_CAPITALS = "ΓΔΘΛΞΠΣΦΨΩ"


def escape(text: str) -> str:
    return "".join(_SPECIAL.get(char) or _greek(char) or char for char in text)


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
        failed = f" ({row['failed']} of {row['seeds']} failed)" if row["failed"] else ""
        score = plus_minus(row["mean"], row["high"] - row["mean"])
        entries.setdefault(row["task"], {})[row["method"]] = _maths(score) + failed
    lines += [_line(task, (own.get(m, "--") for m in methods)) for task, own in entries.items()]
    if len(aggregate):
        lines.append(r"\midrule")
        for statistic, own in aggregate.groupby("statistic", sort=False):
            found = {row["method"]: _band(row) for row in own.to_dict("records")}
            lines.append(_line(TITLES[str(statistic)], (found.get(m, "--") for m in methods)))
    lines += [r"\bottomrule", r"\end{tabular}", ""]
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
    interval = "" if pd.isna(row["low"]) else r"\;({low:.2f}, {high:.2f})".format(**row)
    return f"${row['value']:.2f}{interval}$"


def _greek(char: str) -> str:
    """pdfLaTeX has no Greek in text, and methods are often named by λ."""
    if not (char in _GREEK_CAPITALS or ("α" <= char <= "ω" and char not in "ος")):
        return ""
    name = unicodedata.name(char).split()[-1].replace("LAMDA", "LAMBDA")
    return f"$\\{name.title() if char in _GREEK_CAPITALS else name.lower()}$"
