"""A report's numbers: the best cell of each method on each task, scored on other seeds."""

import itertools

import numpy as np
import pandas as pd

from sweep.messages import UsageError
from sweep.report import stats
from sweep.report.methods import Pool, curve_of, task_name
from sweep.store.log import score_name
from sweep.store.manifest import ENV_PREFIX
from sweep.store.run import Run
from sweep.store.trials import across_envs

MOST_HEAT_MAPS = 6
_COLUMNS = """cell settings best_of seeds mean low high iqm diverged unscored diverged_in_sweep
stuck stuck_in_sweep failed scored_mean scored_ci trials budget picked_on reused too_few_seeds
folder tuned_over"""
BY = ["task", "method"]


def best(pool: Pool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """`choose` for each task and method. This is the one rule, of a report and of a test."""
    return choose(pool, pool.rows, BY, pool.selection.one_setting)


def picked(pool: Pool) -> list[tuple[Run, int]]:
    """The cells of `best`, in each folder that has them."""
    rows = pool.rows[pool.rows["cell"].isin(best(pool)[0]["cell"])]
    runs = (
        (pool.runs[folder], row) for folder, row in zip(rows["folder"], rows["row"], strict=True)
    )
    return list(dict.fromkeys((run, row // run.manifest.seeds) for run, row in runs))


def choose(
    pool: Pool, rows: pd.DataFrame, by: list[str], one_setting: bool = False
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The runs that score the best cell of each group of `by`, and a row for each group.

    It is picked on the first half of each cell's seeds. Scoring on those too would reward luck.
    """
    of_cell, rivals = rows.groupby("cell")["seed"], rows.groupby(by)["cell"].transform("nunique")
    place, half = of_cell.cumcount(), of_cell.transform("size") // 2
    is_picking = (place < half.clip(lower=1)) & (rivals > 1)
    ranked = stats.rank_cells(rows.assign(score=rows["merit"])[is_picking], by)
    if one_setting:
        winners = _on_all_tasks(pool, rows, ranked)
    else:
        winners = ranked.drop_duplicates(by)["cell"]
    is_best = rows["cell"].isin(winners) | (rivals == 1)
    chosen = rows[is_best & (~is_picking | (half == 0))]

    sweep = rows.assign(budget=rows["steps"] * is_picking, picked_on=is_picking & is_best)
    sweep = sweep.groupby(by)[["diverged", "stuck", "budget", "picked_on"]].sum()
    groups = chosen.assign(reused=is_picking, best_of=rivals).groupby(by, sort=False)
    table = summary(chosen, by, pool.sign).join(sweep, rsuffix="_in_sweep")
    table = table.join(groups[["cell", "best_of", "reused"]].first())
    cells = [pool.cells[place] for place in table["cell"]]
    table = table.assign(
        trials=table["best_of"],
        settings=[cell.label(pool.tuned(cell.method)) for cell in cells],
        tuned_over=[cell.label(pool.tuned_kinds(cell.method)) for cell in cells],
        folder=[str(cell.run.path) for cell in cells],
        cell=[cell.number for cell in cells],
    )
    return chosen, table[_COLUMNS.split()].reset_index()


def _on_all_tasks(pool: Pool, rows: pd.DataFrame, ranked: pd.DataFrame) -> list[int]:
    """The cells of each method's best setting, with the tasks scaled as a search scales them."""
    winners, worth = [], ranked.set_index("cell")["worth"].replace(-np.inf, np.nan)
    for method, own in rows.drop_duplicates("cell").groupby("method", sort=False):
        names = pool.tuned(method)
        settings = [repr([*map(pool.cells[place].value, names)]) for place in own["cell"]]
        places = own.assign(setting=settings).pivot_table(
            "cell", "setting", "task", "first", sort=False
        )
        if (places := places.dropna().astype(int)).empty:
            raise UsageError(f"--one-setting: no setting of {method} was run on all of its tasks")
        scaled = across_envs(places.map(lambda place: worth.get(place, np.nan)).to_numpy())
        winners += places.iloc[np.nan_to_num(scaled, nan=-1).argmax()].tolist()
    return winners


def summary(runs: pd.DataFrame, by: list[str], sign: int) -> pd.DataFrame:
    """The scores and failures of each group of runs."""
    unscored = np.isinf(runs["value"])
    runs = runs.assign(unscored=unscored, scored=runs["value"].mask(unscored))
    groups = runs.groupby(by, sort=False)
    table = groups[["diverged", "stuck", "unscored", "failed"]].sum()
    mean, is_whole = groups["scored"].mean(), table["unscored"] == 0
    spread = stats.half_width(groups["scored"].std(), groups["scored"].count())
    return table.assign(
        seeds=groups.size(),
        mean=mean.where(is_whole, -sign * np.inf),
        low=(mean - spread).where(is_whole),
        high=(mean + spread).where(is_whole),
        iqm=groups["value"].agg(lambda x: np.sort(x)[len(x) // 4 : len(x) - len(x) // 4].mean()),
        scored_mean=mean,
        scored_ci=spread,
        too_few_seeds=groups.size() < stats.ENOUGH_SEEDS,
    )


def also(pool: Pool, table: pd.DataFrame, chosen: pd.DataFrame, metric: str) -> pd.DataFrame:
    """The table's rows again, with the same runs scored by another metric."""
    scores = summary(pool.scored_by(chosen, metric), BY, pool.sign)
    rows = table.drop(columns=scores.columns).join(scores, on=BY, how="inner")
    return rows.assign(metric=metric, p_improvement=np.nan)[table.columns]


def compared(table: pd.DataFrame, chosen: pd.DataFrame, first: str) -> pd.DataFrame:
    """By task, with the chance that a run beats one of the first method's."""
    runs = {key: x.to_numpy() for key, x in chosen.groupby(["task", "method"])["standing"]}
    table["p_improvement"] = [
        stats.probability_of_improvement(runs[task, method], runs[task, first])
        if method != first and (task, first) in runs
        else np.nan
        for task, method in zip(table["task"], table["method"], strict=True)
    ]
    return table.iloc[table["task"].factorize()[0].argsort(kind="stable")].reset_index(drop=True)


def curves(pool: Pool, chosen: pd.DataFrame, metric: str) -> pd.DataFrame:
    """The mean curves of the chosen runs, whose `score` is that metric."""
    places = (pool.cells[place] for place in chosen["cell"])
    is_rule = [cell.run.cells[cell.number].get("is_rule", False) for cell in places]
    parts, longest = [], chosen["steps"].mask(is_rule).groupby(chosen["task"]).max().dropna()
    for (task, method), own in chosen.groupby(["task", "method"], sort=False):
        steps, stacked = None, []
        for folder, rows in own.groupby("folder")["row"]:
            run = pool.runs[folder]
            cells, seeds = np.divmod(rows.to_numpy(), run.manifest.seeds)
            name = curve_of(metric, run) or score_name(run.cells[cells[0]])
            its_steps, values = run.score_curves(cells[0], name)
            steps, values = its_steps if steps is None else steps, values[seeds]
            if not np.array_equal(steps, its_steps):
                values = np.array([np.interp(steps, its_steps, x, right=np.nan) for x in values])
            stacked.append(values)
        values = np.concatenate(stacked)
        if run.cells[cells[0]].get("is_rule") and len(its_steps) > 1:  # a level beside the learners
            steps = [0, int(longest.get(task, its_steps[-1]))]
            values = np.tile(own[["score"]].to_numpy(), 2)
        mean, spread = stats.mean_interval(values)
        band = {"task": task, "method": method, "score": name, "steps": steps, "mean": mean}
        band |= {"low": mean - spread, "high": mean + spread, "seeds": np.isfinite(values).sum(0)}
        parts.append(pd.DataFrame(band))
    return pd.concat(parts, ignore_index=True)


def against(pool: Pool, names: dict[str, str], metric: str) -> pd.DataFrame:
    """For each value of each swept number, or of each pair of them, the best cell that has it.

    `names` has the column of each one's value, and that of its field.
    """
    frames = [pd.DataFrame()]
    for method, rows in pool.rows.groupby("method", sort=False):
        cells = pd.Series(pool.cells)[rows["cell"].unique()]
        free = [cell for cell in cells if not cell.run.manifest.search]
        found = {field: [cell.value(field) for cell in free] for field in pool.swept(method)}
        numbers = [k for k, x in found.items() if {*map(type, x)} <= {int, float} and len({*x}) > 1]
        combinations = list(itertools.combinations(numbers, len(names)))
        for fields in combinations[: MOST_HEAT_MAPS if len(names) > 1 else None]:
            of_task = (x for x in fields if x == "total_steps" or x not in free[0].settings)
            gone = [field.removeprefix(ENV_PREFIX) for field in of_task]
            keys = {"task": cells.map(lambda cell, gone=gone: task_name(cell.task, gone))}
            for name, field in zip(names, fields, strict=True):
                keys[f"at_{name}"] = cells.map(lambda cell, field=field: cell.value(field))
            own = rows.assign(**{name: rows["cell"].map(key) for name, key in keys.items()})
            table = choose(pool, own, [*keys, "method"])[1]
            table = table.rename(columns=lambda name: name.removeprefix("at_"))
            frames.append(table.assign(**dict(zip(names.values(), fields, strict=True))))
    return pd.concat(frames, ignore_index=True).assign(metric=metric)


def trials(pool: Pool) -> pd.DataFrame:
    """Each search's trials on each task, in the order that they ended.

    `budget` is the steps of all the trials so far, and `best` is their best score.
    """
    frames = {}
    owners = {(method, cell.run): 0 for method, cells in pool.methods.items() for cell in cells}
    for method, run in owners:
        if search := run.manifest.search:
            rows = search.trials().drop(columns=["env", "rematch", "winner"], errors="ignore")
            tasks = {cell["env"]: task_name(pool.task(run, cell)) for cell in run.cells}
            rows["task"] = [tasks[env] for env in search.envs] * (len(rows) // len(tasks))
            rematch = np.multiply(search.rematch_steps, search.rematch_seeds)
            spent = {"budget": rows["steps"] * search.seeds + rematch, "best": search.sign}
            own = {"method": method, "metric": search.metric, "seeds": search.seeds}
            shown = {task_name(cell.task) for cell in pool.methods[method]}
            frames[method, search.digest] = rows.assign(**own, **spent)[rows["task"].isin(shown)]
    if not frames:
        return pd.DataFrame()
    rows = pd.concat(frames.values()).sort_values("steps", kind="stable", ignore_index=True)
    by, sign = [rows["task"], rows["method"]], rows["best"]
    best = sign * (sign * rows["score"]).groupby(by).cummax().groupby(by).ffill()
    rows = rows.assign(budget=rows["budget"].groupby(by).cumsum(), best=best)
    return rows.drop(columns="failed").set_index(["task", "method"]).reset_index()
