"""A report's table as text: on a terminal, or in LaTeX with booktabs."""

from typing import Any

import numpy as np
import pandas as pd
from pylatexenc.latexencode import UnicodeToLatexEncoder

from sweep.messages import MOST_ROWS, beside_failures
from sweep.report.aggregate import TITLES

MOST_DECIMALS = 12
BY = ["task", "method"]
# pdfLaTeX stops at a character that it lacks, so one with no command is shown by its number.
_ENCODER = UnicodeToLatexEncoder(
    replacement_latex_protection="braces-after-macro",
    unknown_char_policy=lambda char: f"[U+{ord(char):04X}]",
    unknown_char_warning=False,
)
_AFTER_A_LINE_BREAK = str.maketrans({"[": "{[}", "*": "{*}", "\n": " ", "|": r"\textbar{}"})


def text(table: pd.DataFrame, aggregate: pd.DataFrame, notes: list[str]) -> str:
    first = table[table["metric"] == table["metric"][0]]
    rows, entries = first.head(MOST_ROWS), _by_metric(table)
    shown = rows[["task", "method", *["settings"] * bool(rows["settings"].any()), "seeds"]].copy()
    if rows["budget"].any():
        shown["tuning"] = [*map(budget, rows.itertuples())]
    metric, *others = entries.columns
    shown = shown.join(entries[metric].rename(f"mean {metric}"), on=BY)
    shown["IQM"] = rows["iqm"].map(f"{{:,.{_decimals(first)}f}}".format)
    if table["method"].nunique() > 1:
        shown["P(improves)"] = rows["p_improvement"].map("{:.2f}".format).replace("nan", "-")
    shown = shown.join(entries[others].fillna("-").add_prefix("mean "), on=BY)
    lines = [shown.join(rows[["diverged", "stuck"]]).to_string(index=False)]
    if len(rows) < len(first):
        lines.append(f"the first {len(rows)} of {len(first):,} rows; table.csv has all")
    if len(aggregate):
        lines += ["", _wide(aggregate, "statistic", _band).fillna("-").to_string()]
    return "\n".join([*lines, *notes])


def latex(table: pd.DataFrame, aggregate: pd.DataFrame, notes: list[str]) -> str:
    """A row for each task and a column for each method, then the aggregates and the notes.

    With several metrics, each method has a column for each.
    """
    entries = _by_metric(table)
    metric = entries.columns[0]

    def entry(row: Any) -> str:
        has_trials = bool(row.budget) and row.metric == metric
        return entries[row.metric][row.task, row.own] + f" [{row.trials:,} trials]" * has_trials

    def heading(method: Any, metric: Any) -> Any:
        return method + ": " + metric if len(entries.columns) > 1 else method

    table = table.iloc[table["method"].factorize()[0].argsort(kind="stable")]
    table = table.assign(own=table["method"], method=heading(table["method"], table["metric"]))
    rows = _wide(table, "task", entry).reindex(entries.index.unique("task")).rename(index=_escaped)
    if len(aggregate):
        aggregate = aggregate.assign(method=heading(aggregate["method"], metric))
        across = _wide(aggregate, "statistic", _band)
        rows = pd.concat([rows, across.rename({across.index[0]: rf"\midrule {across.index[0]}"})])
    style = rows.rename_axis(index=None, columns="Task").style.format_index(_escaped, axis=1)
    style.format(_entry, na_rep="--")
    tabular = style.to_latex(column_format="l" + "r" * rows.shape[1], hrules=True)
    notes = [note for note in notes if len(aggregate) or not note.startswith("P(improves)")]
    small = " ".join(f"{_escaped(note)}." for note in notes)
    return f"% Needs \\usepackage{{booktabs}}.\n{tabular}\n{{\\footnotesize {small}\\par}}\n"


def budget(row: Any) -> str:
    return f"{row.trials:,} trials, {row.budget:,} steps in all" if row.budget else "none"


def _by_metric(table: pd.DataFrame) -> pd.DataFrame:
    """Each task and method's scores as text, in a column for each metric."""
    columns = {}
    for metric, own in table.groupby("metric", sort=False):
        decimals = _decimals(own)
        columns[metric] = {(x.task, x.method): _score(x, decimals) for x in own.itertuples()}
    index = pd.MultiIndex.from_frame(table[BY].drop_duplicates())
    return pd.DataFrame({name: [*map(x.get, index)] for name, x in columns.items()}, index)


def _decimals(rows: pd.DataFrame) -> int:
    """The most that any row needs: to its interval's second digit, or to its mean's fourth."""
    with np.errstate(divide="ignore"):
        of_mean = 3 - np.floor(np.log10(rows["scored_mean"].abs()))
        of_interval = 1 - np.floor(np.log10(rows["scored_ci"]))
    needed = np.fmin(of_mean, of_interval)
    return int(np.clip(needed[np.isfinite(needed)].to_numpy().max(initial=0), 0, MOST_DECIMALS))


def _score(row: Any, decimals: int) -> str:
    known = [x for x in (row.scored_mean, row.scored_ci) if not pd.isna(x)]
    score = " ± ".join(f"{x:z,.{decimals}f}" for x in known) or "-"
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
