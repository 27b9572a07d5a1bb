"""The tests of a report's cells: which share a row, and how the methods differ on them.

A test never picks anything. It is scored on the seeds that score its cell's training.
"""

import collections
import dataclasses
import shlex
from typing import Any

import numpy as np
import pandas as pd

from envs.draws import Draw
from sweep.messages import label
from sweep.report import choices, stats
from sweep.report.choices import BY
from sweep.report.methods import Pool, episode_score, scores_of, task_name
from sweep.store.digest import agree
from sweep.store.run import TESTED, Run

PAIRED = (
    "a difference pairs the episodes or instances, and its interval is over those and the seeds"
)
TUNING = "best_of trials budget picked_on reused tuned_over diverged_in_sweep stuck_in_sweep"


@dataclasses.dataclass(eq=False)
class Test:
    """One folder under a run's `tests/`."""

    run: Run
    seeds: pd.DataFrame  # its cell's rows of the pool, with `row` counting in the test
    task: dict[str, Any]
    method: str
    cell: int  # among the pool's
    is_picked: bool

    @property
    def record(self) -> dict[str, Any]:
        return {"instances": 0} | self.run.cells[0]["test"]

    @property
    def episodes(self) -> int:
        return int(self.run.summary["episodes"][0])

    @property
    def name(self) -> str:
        return task_name(self.task)


class HeldOut:
    """The tests of a pool's folders, of which `chosen` has the runs that score each picked cell."""

    def __init__(self, pool: Pool, chosen: pd.DataFrame) -> None:
        self.pool, self.notes = pool, list[str]()
        tests = self._without_rivals(self._found(chosen))
        self._name_methods(tests)
        self.tests = [x for same in _grouped(tests, lambda x: x.name) for x in self._rows_of(same)]
        order = {method: place for place, method in enumerate(pool.methods)}
        self.tests.sort(key=lambda x: (order[pool.cells[x.cell].method], x.method))
        self._note_how()

    def _found(self, chosen: pd.DataFrame) -> list[Test]:
        pool, picked, tests = self.pool, {*chosen["cell"]}, []
        for folder, rows in pool.rows.groupby("folder"):
            run = pool.runs[folder]
            for test in pool.tests[run]:
                own = rows[rows["row"] // run.manifest.seeds == run.tested_cell(test)]
                if own.empty:
                    continue
                cell = own["cell"].iloc[0]
                own = own[own.index.isin(chosen.index)] if cell in picked else own
                if not (is_tested := own["seed"].isin(test.manifest.all_seeds)).all():
                    self.notes.append(f"{run.path} has more seeds than its tests; test it again")
                if len(own := own[is_tested]):
                    task = pool.task(test, test.cells[0]) | pool.params(test, test.cells[0])
                    task[""] = "(test)"
                    own = own.assign(row=own["seed"] - test.manifest.first_seed)
                    method = pool.cells[cell].method
                    tests.append(Test(test, own, task, method, cell, cell in picked))
        return tests

    def _without_rivals(self, tests: list[Test]) -> list[Test]:
        """A cell that was not picked is shown only where the picked one has no such test."""

        def place(test: Test) -> tuple:
            return test.method, task_name(self.pool.cells[test.cell].task), test.name

        taken = {place(test) for test in tests if test.is_picked}
        kept = [test for test in tests if test.is_picked or place(test) not in taken]
        if count := len(tests) - len(kept):
            remedy = "--split-by or --where shows them"
            self.notes.append(
                f"{count:,} test(s) of cells that were not picked are left out; {remedy}"
            )
        return kept

    def _name_methods(self, tests: list[Test]) -> None:
        """Each name says what sets its policies apart from the method's other tested ones."""
        cells = self.pool.cells
        for own in _grouped(tests, lambda test: test.method):
            method, homes = own[0].method, []
            for same in _grouped(own, lambda test: test.name):
                tasks = [cells[test.cell].task for test in same]
                homes += [k for x in tasks for k in x if any(y.get(k) != x[k] for y in tasks)]
            is_mixed = len({test.record["greedy"] for test in own}) > 1
            for test in own:
                cell, words = cells[test.cell], [method]
                if not test.is_picked:
                    words.append(cell.label(self.pool.tuned(method)))
                    folder = shlex.quote(str(cell.run.path))
                    cause = f"{', '.join(words)} is not the cell that this report picks"
                    self.notes.append(
                        f"{cause}; test {folder} with the report's --metric and flags"
                    )
                if homes:
                    words.append("trained on " + label({x: cell.task.get(x) for x in homes}))
                if is_mixed and test.record["greedy"]:
                    words.append("greedy")
                test.method = ", ".join(words)

    def _rows_of(self, tests: list[Test]) -> list[Test]:
        """Of tests with one name. Those that differ from the most complete get rows apart."""
        tests = sorted(tests, key=lambda test: -test.run.manifest.began_at)
        worlds: list[str] = []

        def kind(test: Test) -> tuple[int, int, int]:
            own = test.run.manifest.env_digests.get(TESTED, "")
            same = (i for i, x in enumerate(worlds) if agree(x, own))
            if (world := next(same, len(worlds))) == len(worlds):
                worlds.append(own)
            return world, test.record["cap"], test.episodes

        kinds = {kind(same[0]): same for same in _grouped(tests, kind)}
        runs = {
            key: {(test.method, seed) for test in same for seed in test.seeds["seed"]}
            for key, same in kinds.items()
        }
        # A longer test of the same runs holds the very episodes of a shorter one.
        kept = [
            key
            for key in kinds
            if not any(x[:2] == key[:2] and x > key and runs[x] >= runs[key] for x in kinds)
        ]
        first, *others = sorted(kept, key=lambda key: -len({test.method for test in kinds[key]}))
        name = tests[0].name
        for key in others:
            world, cap, episodes = key
            words = f"version {world + 1}", f"cut at {cap:,} steps", f"{episodes:,} episodes"
            differing = [x for x, a, b in zip(words, key, first, strict=True) if a != b]
            for test in kinds[key]:
                test.task[""] = f"(test, {', '.join(differing)})"
            cause = "length" if world == first[0] else "environment, data or libraries"
            self.notes.append(
                f"tests of {name} that differ in their {cause} are not ranked together"
            )
        return [test for key in (first, *others) for test in kinds[key]]

    def _note_how(self) -> None:
        greedy = dict.fromkeys(test.method for test in self.tests if test.record["greedy"])
        if greedy:
            self.notes.append(f"tests take the likeliest action of: {'; '.join(greedy)}")
        for test in self.tests:
            if test.record["instances"]:
                self.notes.append("a test of a data set plays all of its instances")
            if cut := test.record["cut"]:
                where = f"{test.method} on {test.name}"
                self.notes.append(f"{cut:.0%} of the episodes of {where} were cut short")
            cell = test.run.cells[0]
            if (own := cell.get("eval_params")) and own.items() <= cell["env_params"].items():
                self.notes.append(f"{test.name} is the validation of {test.method}, not held out")

    def scored(self, metric: str) -> pd.DataFrame:
        """A row for each tested run that has that score. Its failures in training are kept."""
        parts, name = [], episode_score(metric)
        column = "final_return" if name == "return" else f"{name}_final"
        for index, test in enumerate(self.tests):
            if name in ("return", *test.run.cells[0]["env_scores"]):
                rows = test.seeds
                score = scores_of(test.run, column)[rows["row"]]
                diverged = np.maximum(
                    rows["diverged"], test.run.summary["diverged"].array[rows["row"]]
                )
                own = {"score": np.where(diverged, np.nan, score), "diverged": diverged}
                parts.append(rows.assign(**own, task=test.name, method=test.method, test=index))
        if not parts:
            return pd.DataFrame()
        rows = pd.concat(parts).drop_duplicates([*BY, "seed"]).reset_index(drop=True)
        return stats.with_failures(rows, self.pool.sign)

    def table(self, rows: pd.DataFrame, metric: str, training: pd.DataFrame) -> pd.DataFrame:
        """Of `scored` rows, as `training` is for the same cells, and each method less the first."""
        first = rows["method"].iloc[0]
        self.notes.append(
            f"for {metric}, a test has the mean {episode_score(metric)} of its episodes"
        )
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


def _grouped(tests: list[Test], key: Any) -> list[list[Test]]:
    groups = collections.defaultdict(list)
    for test in tests:
        groups[key(test)].append(test)
    return list(groups.values())
