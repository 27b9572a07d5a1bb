"""A run folder of format 1, kept as it was written, must still load, report and play."""

import re
from pathlib import Path

import pandas as pd
import pytest

import sweep
from sweep import play, report

FOLDER = Path(__file__).parent / "fixtures" / "format-1"


def test_it_loads_as_the_docs_show():
    page = (Path(__file__).parents[1] / "docs" / "run-folder.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example.replace('"runs/ipg"', repr(str(FOLDER))), names := {})
    run = names["run"]
    assert run.config["format_version"] == 1 and run.curves["return"].shape == (8, 10)
    assert run.summary["auc"].to_numpy() == pytest.approx(run.curves["return"].mean(1))
    assert names["action"] in (0, 1) and names["policy"].config.lr == 0.003


def test_it_reports(tmp_path):
    report.main([str(FOLDER), "--out", str(tmp_path)])
    (row,) = pd.read_csv(tmp_path / "table.csv").itertuples()
    assert row.settings == "lr=0.003"
    assert row.mean == pytest.approx(sweep.load(FOLDER).summary["auc"][-2:].mean())


def test_its_trained_policy_plays_far_better_than_chance(capsys):
    seed = sweep.load(FOLDER).summary.query("lr > 0").set_index("seed")["final_return"].idxmax()
    play.main([str(FOLDER), "--cell", "1", "--seed", str(seed), "--no-gif"])
    assert float(re.search(r"return (\S+)", capsys.readouterr().out)[1]) > 50  # chance is 22
