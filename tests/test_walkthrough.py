"""docs/walkthrough.md, block by block, as a reader would follow it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sweep

REPOSITORY = Path(__file__).parents[1]


def insert_lines(diff):
    """Apply a diff that only adds lines after one line of context."""
    header, context, *added = diff.splitlines(keepends=True)
    file = Path(header.removeprefix("+++").strip())
    before, after = file.read_text().split(context[1:])
    file.write_text("".join([before, *(line[1:] for line in [context, *added]), after]))


@pytest.mark.slow
def test_the_walkthrough(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("algos").symlink_to(REPOSITORY / "algos")
    page = (REPOSITORY / "docs" / "walkthrough.md").read_text()
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "sh":
            subprocess.run(["sh", "-ec", block], check=True)
        elif language == "diff":
            insert_lines(block)
        elif file := re.match(r"# (\S+\.py)\n", block):
            Path(file[1]).write_text(block)
        else:
            exec(block, {})
    assert "ent_coef" in capsys.readouterr().out

    plain, entropy = (sweep.load(f"study/{name}").summary for name in ("plain", "entropy"))
    assert (len(plain), len(entropy)) == (96, 384)
    np.testing.assert_allclose(entropy.query("ent_coef == 0")["auc"], plain["auc"], atol=0.01)
    # A large bonus keeps the policy near random, and so far from the best return of 1.
    final = entropy.query("lr == 1 and near_reward == 0.1").groupby("ent_coef")["final_return"]
    assert final.mean()[0.01] > 0.9 and final.mean()[1] < 0.6
    table = pd.read_csv("study/report/table.csv")
    assert table["method"].tolist() == ["plain", "entropy"] * 2 and set(table["seeds"]) == {8}
    assert Path("study/report/sensitivity-ent_coef.png").exists()
