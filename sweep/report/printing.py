"""A report's table on a terminal, and the text of its entries."""

from typing import Any

import pandas as pd

from sweep.messages import MOST_ROWS, beside_failures, justified, plus_minus
from sweep.report.aggregate import TITLES
from sweep.report.choices import BY
from sweep.report.methods import episode_score

HEADINGS = {"training": "Training", "test": "Tests of the final policies"}
IMPROVES = "P(improves) is the chance that a run beats one of the first method's"


def text(table: pd.DataFrame, aggregate: pd.DataFrame, notes: list[str]) -> str:
    stages, blocks = table.groupby("stage", sort=False), []
    for stage, rows in stages:
        lines = [HEADINGS[str(stage)]] if stages.ngroups > 1 else []
        lines += _scores(rows)
        if len(own := of_stage(aggregate, stage)):
            entries = own.assign(entry=[*map(band, own.itertuples())])
            wide = entries.pivot_table("entry", "statistic", "method", "first", sort=False)
            wide = wide.rename(TITLES).rename_axis(index=None, columns=None)
            lines += ["", wide.fillna("-").to_string()]
        blocks.append("\n".join(lines))
    if table["p_improvement"].notna().any():
        notes = [*notes, IMPROVES]
    return "\n\n".join([*blocks, "\n".join(notes)])


def _scores(table: pd.DataFrame) -> list[str]:
    """Of one stage: a row for each task and method, and a column for each metric."""
    (_, first), *others = table.groupby("metric", sort=False)
    rows = first.head(MOST_ROWS).set_index(BY)
    shown = rows[[*["settings"] * bool(rows["settings"].any()), "seeds"]].copy()
    if is_test := rows["stage"].iloc[0] == "test":
        shown["episodes"] = rows["episodes"].map("{:,.0f}".format)
    elif rows["budget"].any():
        shown["tuning"] = [*map(budget, rows.itertuples())]
    if rows["tuned_over"].any():
        shown["tuned over"] = rows["tuned_over"]

    def add_metric(own: pd.DataFrame) -> None:
        own = own.set_index(BY)
        name = episode_score(own["metric"].iloc[0]) if is_test else own["metric"].iloc[0]
        shown[f"mean {name}"] = pd.Series([*map(score, own.itertuples())], own.index)
        if own["difference"].notna().any():
            heading = f"{f'{name} ' * bool(others)}minus {first['method'].iloc[0]}"
            shown[heading] = pd.Series([*map(difference, own.itertuples())], own.index)

    add_metric(first)
    shown["IQM"] = [justified(row.iqm, row.scored_ci) for row in rows.itertuples()]
    if first["method"].nunique() > 1:
        shown["P(improves)"] = rows["p_improvement"].map("{:.2f}".format).replace("nan", "-")
    for _, own in others:
        add_metric(own)
    shown = shown.fillna("-").join(rows[["diverged", "stuck"]])
    lines = [shown.reset_index().to_string(index=False)]
    if len(rows) < len(first):
        lines.append(f"the first {len(rows)} of {len(first):,} rows; table.csv has all")
    return lines


def of_stage(rows: pd.DataFrame, stage: Any) -> pd.DataFrame:
    return rows[rows["stage"] == stage] if len(rows) else rows


def budget(row: Any) -> str:
    return f"{row.trials:,} trials, {row.budget:,} steps in all" if row.budget else "none"


def score(row: Any) -> str:
    mean = plus_minus(row.scored_mean, row.scored_ci)
    return beside_failures(mean, row.failed, row.unscored, row.seeds)


def difference(row: Any) -> str:
    return "+" * bool(row.difference > 0) + plus_minus(row.difference, row.difference_ci)


def band(row: Any) -> str:
    interval = "" if pd.isna(row.low) else f" ({row.low:z.2f}, {row.high:z.2f})"
    return beside_failures(f"{row.value:z.2f}{interval}", row.diverged + row.stuck, 0, row.runs)
