"""The tests of a report's cells: which are shown, under what names, and which share a row.

A test never picks anything. It is scored on the seeds that score its cell's training.
"""

import collections
import dataclasses
import shlex
from typing import Any

import pandas as pd

from sweep.messages import label
from sweep.report.methods import Pool, task_name
from sweep.store.digest import agree
from sweep.store.run import TESTED, Run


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
            cause = f"{count:,} test(s) of cells that were not picked are left out"
            self.notes.append(f"{cause}; --split-by or --where shows them")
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
                    self.notes.append(f"{cause}; test {folder} with the report's flags")
                if homes:
                    words.append("trained on " + label({x: cell.task.get(x) for x in homes}))
                if is_mixed and test.record["greedy"]:
                    words.append("greedy")
                test.method = ", ".join(words)

    def _rows_of(self, tests: list[Test]) -> list[Test]:
        """Of tests with one name. The latest that has the most methods keeps that name."""
        tests = sorted(tests, key=lambda test: test.run.manifest.began_at)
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
        methods = {key: {test.method for test in kinds[key]} for key in kept}
        *others, first = sorted(kept, key=lambda key: len(methods[key]))
        name = tests[0].name
        for key in others:
            world, cap, episodes = key
            words = f"version {world + 1}", f"cut at {cap:,} steps", f"{episodes:,} episodes"
            differing = [x for x, a, b in zip(words, key, first, strict=True) if a != b]
            for test in kinds[key]:
                test.task[""] = f"(test, {', '.join(differing)})"
            cause = "length" if world == first[0] else "environment, data or libraries"
            self.notes.append(f"tests of {name} that differ in their {cause} are ranked apart")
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


def _grouped(tests: list[Test], key: Any) -> list[list[Test]]:
    groups = collections.defaultdict(list)
    for test in tests:
        groups[key(test)].append(test)
    return list(groups.values())
