"""The scores of a report's tests, and how the methods differ on the same episodes."""

from typing import Any

import numpy as np
import pandas as pd

from envs.reading.draws import Draw
from sweep.report import choices, stats
from sweep.report.choices import BY
from sweep.report.held_out import Test
from sweep.report.methods import Pool, episode_score, scores_of, task_name

PAIRED = (
    "a difference pairs the episodes or instances, and its interval is over those and the seeds"
)
TUNING = "best_of trials budget picked_on reused tuned_over diverged_in_sweep stuck_in_sweep"


class Finals:
    """`notes` grows with each table that is made."""

    def __init__(self, pool: Pool, tests: list[Test]) -> None:
        self.pool, self.tests, self.notes = pool, tests, list[str]()

    def scored(self, metric: str) -> pd.DataFrame:
        """A row for each tested run that has that score. Its failures in training are kept."""
        parts, name = [], episode_score(metric)
        column = "final_return" if name == "return" else f"{name}_final"
        for index, test in enumerate(self.tests):
            if name in ("return", *test.run.cells[0]["env_scores"]):
                rows = test.seeds
                score = scores_of(test.run, column)[rows["row"]]
                in_the_test = test.run.summary["diverged"].to_numpy()[rows["row"]]
                diverged = np.maximum(rows["diverged"], in_the_test)
                own = {"score": np.where(diverged, np.nan, score), "diverged": diverged}
                parts.append(rows.assign(**own, task=test.name, method=test.method, test=index))
        if not parts:
            return pd.DataFrame()
        rows = pd.concat(parts).drop_duplicates([*BY, "seed"]).reset_index(drop=True)
        return stats.with_failures(rows, self.pool.sign)

    def table(self, rows: pd.DataFrame, metric: str, training: pd.DataFrame) -> pd.DataFrame:
        """Of `scored` rows, as `training` is for the same cells, and each method less the first."""
        first = rows["method"].iloc[0]
        self.notes.append(f"in a test, {metric} is the mean {episode_score(metric)} of an episode")
        table = choices.compared(choices.choose(self.pool, rows, BY)[1], rows, first)
        tuning = training.set_index(BY)[TUNING.split()]
        groups, lines = rows.groupby(BY), []
        for _, same_task in table.groupby("task", sort=False):
            reference = None
            for line in same_task.to_dict("records"):
                own = groups.get_group((line["task"], line["method"]))
                test = self.tests[own["test"].iloc[0]]
                if test.is_picked:
                    cell = self.pool.cells[test.cell]
                    line |= tuning.loc[task_name(cell.task), cell.method].to_dict()
                line |= {name: test.record[name] for name in ("greedy", "instances")}
                line["episodes"] = test.episodes
                each = self._each_episode(own, metric)
                if each is not None and not test.record["instances"]:
                    line |= _with_interval(line, stats.crossed_half_width(each))
                    self.notes.append("with no data set, a test's interval is over episodes too")
                if each is not None and not line["unscored"]:
                    if line["method"] == first:
                        reference = line["mean"], each
                    elif reference:
                        line["difference"] = line["mean"] - reference[0]
                        line["difference_ci"] = stats.crossed_half_width(each, reference[1])
                        self.notes.append(PAIRED)
                lines.append(line)
        return pd.DataFrame(lines).assign(metric=metric, stage="test")

    def _each_episode(self, rows: pd.DataFrame, metric: str) -> np.ndarray | None:
        """Of one method on one task: [runs, episodes or instances], and for a rule their mean."""
        parts = []
        for index, own in rows[np.isfinite(rows["score"])].groupby("test"):
            test = self.tests[index]
            if (each := test.run.each_episode(episode_score(metric))) is None:
                return None
            size = test.record["instances"] or test.episodes
            parts.append(each[own["row"]].reshape(len(own), -1, size).mean(1, dtype=float))
        if not parts:
            return None
        each = np.concatenate(parts)
        return each.mean(0) if test.run.cells[0].get("is_rule") else each

    def instances(self, rows: pd.DataFrame, metric: str) -> pd.DataFrame:
        """Each method's mean over its `scored` rows, on each instance of each data set."""
        parts = [pd.DataFrame()]
        for (task, method), own in rows.groupby(BY, sort=False):
            is_data_set = self.tests[own["test"].iloc[0]].record["instances"]
            if is_data_set and (each := self._each_episode(own, metric)) is not None:
                mean = np.atleast_2d(each).mean(0)
                keys = {"task": task, "method": method, "metric": metric}
                parts.append(pd.DataFrame(keys | {"instance": range(len(mean)), "mean": mean}))
        return pd.concat(parts, ignore_index=True)

    def along(self, table: pd.DataFrame) -> pd.DataFrame:
        """The table's tests, against each number that varies among them.

        `group` names the tests that differ in that `field` alone. Training had it from
        `trained_low` to `trained_high`, unless it was on another environment.
        """
        tests, points = {(test.name, test.method): test for test in self.tests}, []
        for row in table[table["stage"] == "test"].to_dict("records"):
            test = tests[row["task"], row["method"]]
            cell = self.pool.cells[test.cell]
            trained = self.pool.params(cell.run, cell.run.cells[cell.number])
            is_home = cell.task["env"] == test.task["env"]
            for field, value in test.task.items():
                if type(value) in (int, float) and field != "total_steps":
                    ends = Draw.parse(str(trained[field])).values if is_home else [np.nan]
                    place = {"group": task_name(test.task, [field]), "field": field, "value": value}
                    place |= {"trained_low": min(ends), "trained_high": max(ends)}
                    points.append(row | place)
        if not points:
            return pd.DataFrame()
        rows = pd.DataFrame(points)
        varies = rows.groupby(["group", "field"])["value"].transform("nunique") > 1
        return rows[varies].reset_index(drop=True)


def _with_interval(line: dict[str, Any], spread: float) -> dict[str, float]:
    whole = np.nan if line["unscored"] else line["mean"]
    return {"scored_ci": spread, "low": whole - spread, "high": whole + spread}
