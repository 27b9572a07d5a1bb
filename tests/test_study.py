"""docs/study.md, at a small size."""

import importlib
import re
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest

import sweep
from tests import toy_algorithm
from tests.commands import command

PAGE = (Path(__file__).parents[1] / "docs" / "study.md").read_text()


@pytest.fixture(autouse=True)
def its_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name, text in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(text)


@pytest.mark.slow
def test_the_study():
    (block,) = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    for line in block.replace("\\\n", "").replace("--seeds 16", "--seeds 2").splitlines():
        _, program, *words = shlex.split(line.replace("2e5", "1e4"))
        if program == "-m":
            importlib.import_module(words[0]).main(words[1:])
        else:
            command(shlex.join(words), importlib.import_module(f"algos.{Path(program).stem}"))
    table = pd.read_csv("study/report/table.csv")
    assert table["method"].tolist() == ["Twins", "Base stock"] * 4
    # The best base stock costs 7.27 a step, exactly.
    assert table["mean"][[1, 5]].tolist() == pytest.approx([-7.27] * 2, abs=0.3)
    assert table["mean"][[3, 7]].max() < -9 and Path("study/report/curves.pdf").exists()


def test_its_recipe_draws_a_demand_for_each_episode():
    run = sweep.run(toy_algorithm, env="varied.py:Varied", seeds=4, total_steps=400)
    demands = run.policies().state.episodes.env_state.demand.ravel().tolist()
    assert len({*demands}) == 4 and 3 < min(demands) < max(demands) < 7
