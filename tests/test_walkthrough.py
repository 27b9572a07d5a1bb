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


def apply(diff):
    """A diff that keeps or removes one line, and adds others there."""
    header, found, *added = diff.splitlines(keepends=True)
    file = Path(header.removeprefix("+++").strip())
    before, after = file.read_text().split(found[1:])
    kept = [found] * found.startswith(" ")
    file.write_text("".join([before, *(line[1:] for line in kept + added), after]))


def replace_functions(file, block):
    """Put the block where the functions that it defines were."""
    text = file.read_text()
    for name in re.findall(r"^def (\w+)", block, re.MULTILINE):
        text, count = re.subn(rf"^def {name}\(.*?\n\n\n", "HERE\n", text, flags=re.M | re.S)
        assert count == 1
    file.write_text(text.replace("HERE", block + "\n\n", 1).replace("HERE", ""))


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
            apply(block)
        elif file := re.match(r"# in (\S+\.py)\n", block):
            replace_functions(Path(file[1]), block)
        elif file := re.match(r"# (\S+\.py)\n", block):
            Path(file[1]).write_text(block)
        else:
            exec(block, {})
    assert "kl_coef" in capsys.readouterr().out

    plain, penalty = (sweep.load(f"study/{name}").summary for name in ("plain", "penalty"))
    assert (len(plain), len(penalty)) == (32, 96)
    np.testing.assert_allclose(penalty.query("kl_coef == 0")["auc"], plain["auc"], atol=0.01)
    # A large penalty keeps the policy near random, and so far from the best return of 1.
    final = penalty.query("lr == 0.01 and near_reward == 0.1").groupby("kl_coef")["final_return"]
    assert final.mean()[1] > 0.9 and final.mean()[1000] < 0.6
    table = pd.read_csv("study/report/table.csv")
    assert table["method"].tolist() == ["plain", "penalty"] * 2 and set(table["seeds"]) == {4}
    assert Path("study/report/sensitivity-kl_coef.png").exists()

    mine = sweep.load("study/mine")
    assert len(mine.config["blocks"]) == 2 and (mine.curves["guess_error"] > 0).all()
    assert mine.policy().state.params["net"]["params"]["Dense_0"]["kernel"].shape == (16, 64)
    played = float(re.search(r"return (\S+)", Path("study/played.txt").read_text())[1])
    assert played > 50 and played == pytest.approx(mine.summary["final_return"][0], rel=0.5)

    costs = pd.read_csv("study/costs/table.csv").set_index(["method", "metric"])["mean"]
    assert costs["free", "wear_final"] > 19
    assert costs["limited", "wear_final"] == pytest.approx(5, rel=0.05)
    assert costs["limited", "final_return"] == pytest.approx(10, rel=0.05)
