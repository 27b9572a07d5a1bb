"""docs/study.md, at a small size."""

import importlib
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from sweep import report
from tests.commands import command

PAGE = Path(__file__).parents[1] / "docs" / "study.md"


@pytest.mark.slow
def test_the_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (block,) = re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)
    *searches, last = block.replace("\\\n", "").replace("20000", "2000").splitlines()
    for line in searches:
        _, program, flags = line.split(" ", 2)
        command(flags, importlib.import_module(f"algos.{Path(program).stem}"))
    report.main(shlex.split(last.removeprefix("python -m sweep.report")))

    out = Path("study/report")
    for name in re.findall(r"^\| `(\S+)` \|", PAGE.read_text(), re.MULTILINE):
        assert (out / name).stat().st_size > 300
    table = pd.read_csv(out / "table.csv")
    assert table["method"].tolist() == ["IPG", "AC(λ)"] * 3 and set(table["seeds"]) == {16}
    assert set(table["trials"]) == {16} and len(searches) == 2
    own = pd.read_csv("study/ipg/summary.csv").groupby("env")["auc"].mean()
    reported = table.query("method == 'IPG'").set_index("task")["mean"]
    assert reported.to_dict() == pytest.approx(own.to_dict(), abs=1e-5)
    assert all(task in (out / "table.tex").read_text() for task in table["task"])
