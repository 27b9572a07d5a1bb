"""docs/study.md, block by block, at a small size."""

import importlib
import re
import shlex
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from sweep import report
from tests.commands import command

PAGE = Path(__file__).parents[1] / "docs" / "study.md"


@pytest.mark.slow
def test_the_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if not block.startswith("python"):
            subprocess.run(["sh", "-ec", block], check=True)
            continue
        for line in block.replace("\\\n", "").replace("20000", "2000").splitlines():
            _, program, flags = line.split(" ", 2)
            if program == "-m":
                report.main(shlex.split(flags.removeprefix("sweep.report")))
            else:
                command(flags, importlib.import_module(f"algos.{Path(program).stem}"))

    out = Path("study/report")
    for name in re.findall(r"^\| `(\S+)` \|", PAGE.read_text(), re.MULTILINE):
        assert (out / name).stat().st_size > 300
    table = pd.read_csv(out / "table.csv")
    assert table["method"].tolist() == ["IPG", "AC(λ)"] * 3 and set(table["seeds"]) == {16}
    low, high = (pd.read_csv("study/reference.csv").set_index("task").loc[table["task"]].T).values
    by_hand = ((table["mean"] - low) / (high - low)).groupby(table["method"]).mean()
    means = pd.read_csv(out / "aggregate.csv").query("statistic == 'mean'").set_index("method")
    assert means["value"].to_dict() == pytest.approx(by_hand.to_dict(), abs=1e-5)
    assert all(task in (out / "table.tex").read_text() for task in table["task"])
