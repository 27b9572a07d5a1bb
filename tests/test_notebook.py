"""Environments and algorithms that are defined in the cells of a real IPython shell."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sweep
from sweep import report
from sweep.play import cli as play
from sweep.store import notebook
from tests import toy_algorithm
from tests.commands import refusal

SHELL = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in json.load(sys.stdin):
    shell.run_cell(cell, store_history=True).raise_error()
"""
IMPORTS = f"""
import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import functools, jax, numpy as np, common, sweep
from tests import toy_algorithm as toy
from tests.probes import Small
def train(name, algorithm=toy, **settings):
    sweep.run(algorithm, out=name, total_steps=20, **settings)
"""
PAY = """
class Pay(Small):
    def __init__(self, times=1):
        self.times = times
    def step_env(self, key, state, action, params):
        return 0, state, self.times * prize(), True, {}
"""


def run_cells(folder, *cells):
    done = subprocess.run(
        [sys.executable, "-c", SHELL], input=json.dumps(cells), cwd=folder, text=True,
        capture_output=True, env=os.environ | {"IPYTHONDIR": str(folder / "ipython")},
    )  # fmt: skip
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    whole_file = Path(toy_algorithm.__file__).read_text().partition("if __name__")[0]
    output = run_cells(
        folder := tmp_path_factory.mktemp("notebook"),
        IMPORTS,
        "TABLE = np.array([1.0, 2.0])\ndef prize(): return TABLE[0]",
        PAY,
        "train('class', env=Pay)",
        "TABLE[0] = 3",
        "train('constant', env=Pay)",
        "def prize(): return 5.0",
        "train('helper', env=Pay)",
        "env = Pay(2)\ntrain('instance', env=env)",
        "env.times = 3\ntrain('changed', env=env)",
        "train('function', env=lambda: Pay(4))\ntrain('partial', env=functools.partial(Pay, 5))",
        "train('both', sweep={'env': [Pay(1), Pay(2)]})\ntrain('named', env='__main__:Pay')",
        "def update(config, state):\n    state, logs = toy.update(config, state)\n"
        "    return state._replace(logits=state.logits * 0 + 9), logs",
        "train('update', vars(toy) | {'update': update}, env=Pay)",
        "def closed(times):\n    class Inner(Pay): pass\n    return Inner(times)",
        "train('lost', env=closed(6))",
        "old, toy.make_task = toy.make_task, lambda c: common.Task(Pay(7), Pay().default_params)",
        "train('patched')\ntoy.make_task = old",
        whole_file,
        "train('cells', globals(), env=Pay)",
        "compiled = jax.jit(common.trainer(init, update))",
        "print('jit', compiled(Config(env=Pay), jax.random.key(0))[1]['return'][-1])",
        PAY.replace("self.times * prize()", "700.0"),
        "print('jit', compiled(Config(env=Pay), jax.random.key(0))[1]['return'][-1])",
        "train('edited', env=Pay)",
    )
    return folder, output


@pytest.mark.parametrize(
    ("name", "score"),
    dict(constant=3, helper=5, instance=10, changed=15, function=20, partial=25, named=5, update=5,
         patched=35, cells=5, edited=700, **{"class": 1}).items(),
)  # fmt: skip
def test_each_edit_is_trained_and_plays_in_another_process(folders, capsys, name, score):
    assert sweep.load(folders[0] / name).summary["auc"].tolist() == [score]
    play.main([str(folders[0] / name), "--episodes", "2"])
    assert f"return {score} ± 0" in capsys.readouterr().out


def test_a_part_from_a_cell_is_what_trained(folders):
    assert sweep.load(folders[0] / "update").policy().state.logits.tolist() == [9, 9]
    assert "* 0 + 9" in (folders[0] / "update" / "algorithm.py").read_text()


def test_two_instances_are_two_tasks(folders):
    run = sweep.load(folders[0] / "both")
    assert report.compare([run]).table["mean"].tolist() == [5, 10]
    assert run.policy(cell=1).task.env.times == 2


def test_jit_of_train_sees_an_edit(folders):
    assert re.findall(r"jit (\S+)", folders[1]) == ["5.0", "700.0"]


def test_a_folder_whose_source_is_lost_loads_and_says_so(folders):
    assert folders[1].count("could not be recovered") == 1
    assert report.compare([folders[0] / "lost"]).table["mean"].tolist() == [30]
    assert "could not be recovered" in refusal(play.main, [str(folders[0] / "lost")])


@pytest.mark.slow
def test_the_example_notebook(tmp_path):
    cells = json.loads((Path(__file__).parents[1] / "docs" / "notebook.ipynb").read_text())["cells"]
    output = run_cells(tmp_path, *("".join(x["source"]) for x in cells if x["cell_type"] == "code"))
    assert re.findall(r"^returns: (.*)", output, re.MULTILINE) == ["[1.0, 1.0]", "[700.0, 700.0]"]


@pytest.mark.parametrize("dtype", ["float32", "bool", "bfloat16"])
def test_a_large_array_is_stored_in_little_more_than_its_bytes(dtype):
    array = np.random.default_rng(0).normal(size=(500, 200)).astype(dtype)
    source, names = notebook.source({"table": array}, {}), {}
    exec(source, names)
    assert len(source) < 1.4 * array.nbytes + 1000 and names["_parts"]["table"].dtype == dtype
    np.testing.assert_array_equal(names["_parts"]["table"], array)
