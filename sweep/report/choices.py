"""A report's numbers: the best cell of each method on each task, scored on other seeds."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from sweep.report import stats
from sweep.report.methods import Cell, Pool, task_name
from sweep.report.metrics import curve_of
from sweep.store.log import finite_mean
from sweep.store.manifest import ENV_PREFIX, score_name
from sweep.text import label

MOST_HEAT_MAPS = 6


def choose(rows: pd.DataFrame, by: list[str], sign: int) -> pd.DataFrame:
    """The runs that score the best cell of each group of `by`.

    It is picked on the first half of each cell's seeds. Scoring on those too would reward luck.
    """
    of_cell, of_group = rows.groupby("cell")["seed"], rows.groupby(by, sort=False)
    place, half = of_cell.cumcount(), of_cell.transform("size") // 2
    rows = rows.assign(
        best_of=of_group["cell"].transform("nunique"),
        diverged_in_sweep=of_group["diverged"].transform("sum"),
        stuck_in_sweep=of_group["stuck"].transform("sum"),
        picked_on=half.clip(lower=1),
        reused=half == 0,
    )
    is_alone, is_picking = rows["best_of"] == 1, place < rows["picked_on"]
    best = stats.rank_cells(rows[is_picking], by, sign).drop_duplicates(by)["cell"]
    spent = rows["steps"] * (is_picking & ~is_alone)
    rows["budget"] = spent.groupby([rows[name] for name in by]).transform("sum")
    rows.loc[is_alone, ["picked_on", "reused"]] = 0, False
    return rows[rows["cell"].isin(best) & (is_alone | (place >= half))]


def describe(pool: Pool, chosen: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """A row for each group of `choose`."""
    groups = chosen.groupby(by, sort=False)
    rank, size = groups["value"].rank(method="first"), groups["value"].transform("size")
    is_middle, unscored = (rank > size // 4) & (rank <= size - size // 4), np.isinf(chosen["value"])
    middle = chosen["value"].where(is_middle)
    chosen = chosen.assign(
        unscored=unscored, lost=np.isinf(middle), scored=chosen["value"].mask(unscored)
    )
    firsts = "cell best_of budget picked_on reused diverged_in_sweep stuck_in_sweep"
    table = chosen.assign(middle=middle.mask(unscored)).groupby(by, sort=False).agg(
        **{name: (name, "first") for name in firsts.split()},
        **{name: (name, "sum") for name in ("diverged", "stuck", "unscored", "failed", "lost")},
        seeds=("value", "size"),
        scored_mean=("scored", "mean"),
        deviation=("scored", "std"),
        iqm=("middle", "mean"),
    ).reset_index()  # fmt: skip
    spread = stats.half_width(table["deviation"], table["seeds"] - table["unscored"])
    is_whole, worst = table["unscored"] == 0, -pool.sign * np.inf
    cells, swept = [pool.cells[i] for i in table["cell"]], {m: pool.swept(m) for m in pool.methods}
    table = table.assign(
        mean=table["scored_mean"].where(is_whole, worst),
        low=(table["scored_mean"] - spread).where(is_whole),
        high=(table["scored_mean"] + spread).where(is_whole),
        iqm=table["iqm"].mask(table["lost"] > 0, worst),
        scored_ci=spread,
        trials=table["best_of"],
        too_few_seeds=table["seeds"] < stats.ENOUGH_SEEDS,
        settings=[
            label({name: _value(cell, name) for name in swept[cell.method]}) for cell in cells
        ],
        folder=[str(cell.run.path) for cell in cells],
        cell=[cell.number for cell in cells],
    )
    columns = "cell settings best_of seeds mean low high iqm diverged unscored diverged_in_sweep"
    more = "stuck stuck_in_sweep failed scored_mean scored_ci trials budget picked_on reused"
    return table[[*by, *columns.split(), *more.split(), "too_few_seeds", "folder"]]


def table(pool: Pool, chosen: pd.DataFrame) -> pd.DataFrame:
    """With the chance that a run beats one of the first method's. A failed run beats none."""
    described = describe(pool, chosen, ["task", "method"])
    ranked, first = standing(chosen, pool.sign), next(iter(pool.methods))
    groups = {key: x.to_numpy() for key, x in ranked.groupby([chosen["task"], chosen["method"]])}
    described["p_improvement"] = [
        stats.probability_of_improvement(groups[task, method], groups[task, first]).mean()
        if method != first and (task, first) in groups
        else np.nan
        for task, method in zip(described["task"], described["method"], strict=True)
    ]
    order = pd.factorize(described["task"])[0]
    return described.iloc[np.argsort(order, kind="stable")].reset_index(drop=True)


def standing(chosen: pd.DataFrame, sign: int) -> pd.Series:
    """Higher is better, and a failure is lowest."""
    return (sign * chosen["value"]).mask(chosen["failed"], -np.inf)


def curves(pool: Pool, chosen: pd.DataFrame, metric: str) -> pd.DataFrame:
    """The mean curves of the chosen runs. A method that never logged the metric is left out."""
    parts = []
    folders, rows = chosen["folder"].to_numpy(), chosen["row"].to_numpy()
    for (task, method), own in chosen.groupby(["task", "method"], sort=False).indices.items():
        steps, stacked, name = None, [], None
        for folder in np.unique(folders[own]):
            run, among = pool.runs[folder], rows[own][folders[own] == folder]
            cell = among[0] // run.manifest.seeds
            name = curve_of(metric, run) or score_name(run.cells[cell])
            its_steps, values = run.score_curves(cell, name)
            values = values[among % run.manifest.seeds]
            steps = its_steps if steps is None else steps
            if not np.array_equal(steps, its_steps):
                values = np.array([np.interp(steps, its_steps, x, right=np.nan) for x in values])
            stacked.append(values)
        values = np.concatenate(stacked)
        if run.cells[cell].get("is_rule") and len(its_steps) > 1:  # it is one level all the way
            steps = np.array([0, chosen["steps"][chosen["task"] == task].max()])
            values = np.tile(finite_mean(values, 1)[:, None], 2)
        mean, spread = stats.mean_interval(values)
        band = (steps, mean, mean - spread, mean + spread, np.isfinite(values).sum(0))
        parts.append([*(np.full(len(mean), x, object) for x in (task, method, name)), *band])
    names = ("task", "method", "score", "steps", "mean", "low", "high", "seeds")
    columns = map(np.concatenate, zip(*parts, strict=True))
    return pd.DataFrame(dict(zip(names, columns, strict=True)))


def sensitivity(pool: Pool) -> pd.DataFrame:
    """For each value of each swept number, the best cell that has that value."""
    frames = [
        _against(pool, method, {"value": field}).assign(field=field)
        for method in pool.methods
        for field in _swept_numbers(pool, method)
    ]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def heat_maps(pool: Pool) -> pd.DataFrame:
    """The same for each pair of swept numbers."""
    frames = [
        _against(pool, method, {"x": x, "y": y}).assign(x_field=x, y_field=y)
        for method in pool.methods
        for x, y in list(itertools.combinations(_swept_numbers(pool, method), 2))[:MOST_HEAT_MAPS]
    ]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def _swept_numbers(pool: Pool, method: str) -> list[str]:
    cells = [c for c in pool.cells if c.method == method and not c.run.manifest.search]
    return [
        field
        for field in pool.swept(method)
        if all(type(_value(cell, field)) in (int, float) for cell in cells)
        and len({_value(cell, field) for cell in cells}) > 1
    ]


def _against(pool: Pool, method: str, fields: dict[str, str]) -> pd.DataFrame:
    rows = pool.rows[pool.rows["method"] == method]
    cells = {index: pool.cells[index] for index in rows["cell"].unique()}

    def task(cell: Cell) -> str:
        own = {x.removeprefix(ENV_PREFIX) for x in fields.values() if x not in cell.settings}
        own |= {"total_steps"} & {*fields.values()}
        return task_name(cell.task, without=[*own])

    keys = {"task": rows["cell"].map({index: task(cell) for index, cell in cells.items()})}
    for name, field in fields.items():
        keys[f"at_{name}"] = rows["cell"].map({i: _value(cell, field) for i, cell in cells.items()})
    by = [*keys, "method"]
    described = describe(pool, choose(rows.assign(**keys), by, pool.sign), by)
    return described.rename(columns={f"at_{name}": name for name in fields})


def _value(cell: Cell, field: str) -> Any:
    return cell.settings.get(field, cell.task.get(field.removeprefix(ENV_PREFIX)))
