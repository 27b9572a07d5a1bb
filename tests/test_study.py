"""docs/study.md, at a small size."""

import importlib
import re
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.commands import command

PAGE = (Path(__file__).parents[1] / "docs" / "study.md").read_text()
SMALLER = {"--seeds 4": "--seeds 2", "2e7": "1e4", "--episodes 16": "--episodes 2", ":11": ":3"}


@pytest.mark.slow
def test_the_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name, text in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(text)
    commands = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).replace("\\\n", "")
    for size, smaller in SMALLER.items():
        commands = commands.replace(size, smaller)
    for line in commands.splitlines():
        _, program, *words = shlex.split(line)
        if program == "-m":
            importlib.import_module(words[0]).main(words[1:])
        else:
            command(shlex.join(words), importlib.import_module(f"algos.{Path(program).stem}"))

    tests = pd.read_csv("study/report/tests.csv").set_index(["method", "value"])
    assert len(tests) == 6 and {*tests["trained_low"], *tests["trained_high"]} == {3, 7}
    # At a demand of 5 the best level costs 7.27 a step, and far more at 2.5 or 7.5.
    rule = tests["mean"]["Base stock"]
    assert -8.5 < rule[5] < -7 and max(rule[2.5], rule[7.5]) < -12
    assert Path("study/report/test-demand.pdf").exists()
    names = {}
    exec(re.search(r"```python\n(import sweep.*?)```", PAGE, re.DOTALL)[1], names)
    assert names["table"]["return"].nunique() == 4
