"""A report's table as text: on a terminal, or in LaTeX with booktabs."""

from typing import Any

import pandas as pd
from pylatexenc.latexencode import UnicodeToLatexEncoder

from sweep.messages import beside_failures, number, plus_minus
from sweep.report.aggregate import TITLES

MOST_ROWS = 40
# pdfLaTeX stops at a character that it lacks, so one with no command is shown by its number.
_ENCODER = UnicodeToLatexEncoder(
    replacement_latex_protection="braces-after-macro",
    unknown_char_policy=lambda char: f"[U+{ord(char):04X}]",
    unknown_char_warning=False,
)
_AFTER_A_LINE_BREAK = str.maketrans({"[": "{[}", "*": "{*}", "\n": " ", "|": r"\textbar{}"})


def text(table: pd.DataFrame, aggregate: pd.DataFrame, notes: list[str]) -> str:
    rows = table.head(MOST_ROWS)
    shown = rows[["task", "method", *["settings"] * bool(rows["settings"].any()), "seeds"]].copy()
    if rows["budget"].any():
        shown["tuning"] = [*map(budget, rows.itertuples())]
    shown[f"mean {rows['metric'][0]}"] = [*map(_score, rows.itertuples())]
    shown["IQM"] = rows["iqm"].map(number)
    if table["method"].nunique() > 1:
        shown["P(improves)"] = [number(chance, 2) for chance in rows["p_improvement"]]
    lines = [shown.join(rows[["diverged", "stuck"]]).to_string(index=False)]
    if len(rows) < len(table):
        lines.append(f"the first {len(rows)} of {len(table):,} rows; table.csv has all")
    if len(aggregate):
        lines += ["", _wide(aggregate, "statistic", _band).fillna("-").to_string()]
    return "\n".join([*lines, *notes])


def latex(table: pd.DataFrame, aggregate: pd.DataFrame, notes: list[str]) -> str:
    """A row for each task and a column for each method, then the aggregates and the notes."""
    rows = _wide(table, "task", lambda x: _score(x) + f" [{x.trials:,} trials]" * bool(x.budget))
    rows = rows.rename(index=_escaped)
    if len(aggregate):
        across = _wide(aggregate, "statistic", _band)
        rows = pd.concat([rows, across.rename({across.index[0]: rf"\midrule {across.index[0]}"})])
    style = rows.rename_axis(columns="Task").style.format_index(_escaped, axis=1)
    style.format(_entry, na_rep="--")
    tabular = style.to_latex(column_format="l" + "r" * rows.shape[1], hrules=True)
    notes = [note for note in notes if len(aggregate) or not note.startswith("P(improves)")]
    small = " ".join(f"{_escaped(note)}." for note in notes)
    return f"% Needs \\usepackage{{booktabs}}.\n{tabular}\n{{\\footnotesize {small}\\par}}\n"


def budget(row: Any) -> str:
    return f"{row.trials:,} trials, {row.budget:,} steps in all" if row.budget else "none"


def _score(row: Any) -> str:
    score = plus_minus(row.scored_mean, row.scored_ci)
    return beside_failures(score, row.failed, row.unscored, row.seeds)


def _band(row: Any) -> str:
    interval = "" if pd.isna(row.low) else f" ({row.low:.2f}, {row.high:.2f})"
    return beside_failures(f"{row.value:.2f}{interval}", row.diverged + row.stuck, 0, row.runs)


def _wide(rows: pd.DataFrame, by: str, entry: Any) -> pd.DataFrame:
    entries = rows.assign(entry=[*map(entry, rows.itertuples())])
    wide = entries.pivot_table("entry", by, "method", "first", sort=False)
    return wide.rename(TITLES if by == "statistic" else {}).rename_axis(index=None, columns=None)


def _entry(text: str) -> str:
    return _ENCODER.unicode_to_latex(text.replace("-", "−").replace("inf", "∞"))


def _escaped(text: str) -> str:
    return _ENCODER.unicode_to_latex(text).translate(_AFTER_A_LINE_BREAK)
