"""A run across an upgrade, in a private copy of purepg that each test edits."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import sweep
from sweep.report import compare
from tests.commands import command, refusal, stopped_after, train

REPOSITORY = Path(__file__).parents[1]
FLAGS = "--env-params length=3 --lean 50 --lr 0 --seeds 2"


@pytest.fixture
def upgraded(tmp_path):
    """Runs `python WORDS` against a copy of the library, after making edits to that copy."""
    root = tmp_path / "purepg"
    for name in ("envs", "sweep"):
        shutil.copytree(REPOSITORY / name, root / name, ignore=shutil.ignore_patterns("__py*"))
    for name in ("common.py", "tests/toy_algorithm.py"):
        shutil.copy(REPOSITORY / name, root)

    def python(words, *edits):
        for name, old, new in edits:
            text = (root / name).read_text()
            assert old in text
            (root / name).write_text(text.replace(old, new, 1))
        variables = os.environ | {"PYTHONPATH": str(root), "JAX_NUM_CPU_DEVICES": "2"}
        argv = [sys.executable, *words.split()]
        done = subprocess.run(argv, cwd=root, env=variables, text=True, capture_output=True)
        return done.stdout + done.stderr

    return python


@pytest.fixture
def begun(tmp_path):
    with stopped_after(1):
        train(tmp_path / "run", f"{FLAGS} --checkpoint-seconds 0")
    return tmp_path / "run"


@pytest.mark.slow
def test_a_harmless_upgrade_resumes_and_merges(upgraded, begun, tmp_path):
    output = upgraded(
        f"toy_algorithm.py {FLAGS} --resume --out {begun}",
        ("common.py", "# The loop", "# A new comment"),
        ("envs/ipg/adapt_chain.py", '"""', '"""A new docstring. '),
        ("envs/ipg/switch_stay.py", "import jax", "import math\nimport jax"),
        ("toy_algorithm.py", "def init", "# Here too.\ndef init"),
    )
    assert "results in" in output and sweep.load(begun).summary["auc"].tolist() == [10, 10]
    upgraded(f"toy_algorithm.py {FLAGS} --first-seed 2 --out {tmp_path}/later")
    assert compare([begun, tmp_path / "later"]).table["seeds"].tolist() == [4]


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [
        ("envs/ipg/adapt_chain.py", "10.0", "20.0"),
        ("common.py", "jnp.where(done, x, 0).sum()", "jnp.where(done, 2 * x, 0).sum()"),
    ],
)
def test_a_real_change_is_named_and_one_command_finishes_the_old_run(upgraded, begun, edit):
    line = upgraded(f"toy_algorithm.py {FLAGS} --resume --out {begun}", edit)
    assert line.startswith("error") and edit[0] in line
    assert "results in" in upgraded(re.search(r"python (-m .*)", line)[1])
    assert sweep.load(begun).summary["auc"].tolist() == [10, 10]
    if edit[0] != "common.py":  # each is a new process, so only one edit goes on
        assert "return 10 ± 0" in upgraded(f"-m sweep.play {begun}")
        assert "from older code" in upgraded(f"toy_algorithm.py {FLAGS} --resume --out {begun}")


ENVIRONMENT = """
from envs.ipg.adapt_chain import AdaptChain, EnvParams
from prizes import PRIZE

class Jackpot(AdaptChain):
    default_params = EnvParams(length=2, goal_reward=PRIZE)
"""


def test_an_environments_helper_is_copied_and_checked(tmp_path):
    (study := tmp_path / "study").mkdir()
    (study / "jackpot.py").write_text(ENVIRONMENT)
    (study / "prizes.py").write_text("PRIZE = 7.0")
    flags = f"--env {study}/jackpot.py:Jackpot --lean 50 --lr 0 --out {tmp_path}/run"
    with stopped_after(1):
        command(f"{flags} --checkpoint-seconds 0")
    (study / "prizes.py").write_text("PRIZE = 80.0")
    assert "prizes.py changed" in refusal(command, f"{flags} --resume")
    shutil.rmtree(study)
    from sweep import finish

    finish.main([str(tmp_path / "run")])
    assert pd.read_csv(tmp_path / "run" / "summary.csv")["auc"].tolist() == [7]
