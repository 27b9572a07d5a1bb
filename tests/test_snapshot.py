"""A folder's scores, its stored code and its policy agree, or the command is refused."""

import contextlib
import importlib
import itertools
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import common
import sweep
from sweep import finish, report
from sweep.store import files
from sweep.store.manifest import Manifest
from sweep.train.options import Options
from tests import toy_algorithm as toy
from tests.commands import stopped_after, train

ENVIRONMENT = """
import os
from pathlib import Path
import jax
import numpy as np
from {helper} import BONUS
from tests.probes import Small
DATA = np.load(Path(__file__).parent / "data.npy") + float(os.environ.get("ROUNDING", 0))

def tip():
    return np.float32({tip})

class Pay(Small):
    def step_env(self, key, state, action, params):
        tipped = jax.pure_callback(lambda: tip(), jax.typeof(0.0), vmap_method="sequential")
        return 0, state, {wage} + BONUS + DATA[0] + tipped, True, {{}}
"""
PARTS = {"wage": 1, "bonus": 0, "data": 0, "tip": 0}
SHORT = {"total_steps": 20, "log_points": 2}


class Study:
    """It pays the sum of numbers in its file, a helper, data and a callback."""

    def __init__(self, folder):
        self.folder, self.name, self.pay = folder, f"pay_{folder.name}", {}
        self.file = folder / f"{self.name}.py"
        self.edit(**PARTS)

    def edit(self, **numbers):
        self.pay |= numbers
        texts = {self.name: ENVIRONMENT.format(helper=f"{self.name}_helper", **self.pay)}
        texts[f"{self.name}_helper"] = f"BONUS = {self.pay['bonus']}"
        for name, text in texts.items():
            if not (file := self.folder / f"{name}.py").exists() or file.read_text() != text:
                file.write_text(text)
        np.save(self.folder / "data.npy", [float(self.pay["data"])])

    def run(self, out, **settings):
        settings = {"env": f"{self.file}:Pay"} | SHORT | settings
        return sweep.run(toy, out=self.folder / out, resume=True, **settings)


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return Study(tmp_path)


def played(run):
    return float(run.policy().play(jax.random.key(0), 1, 1, False)[0][0])


@pytest.mark.parametrize("part", PARTS)
def test_an_edit_in_one_process_is_trained_and_never_joins_the_old_run(study, part):
    old = study.run("old")
    study.edit(**{part: 700})
    new, now = study.run("new", first_seed=1), sum(study.pay.values())
    assert new.summary["auc"].tolist() == [now] == [played(new)]
    assert len(report.compare([old, new]).methods) == 2
    for growth in ({"seeds": 2}, {"sweep": {"rule": ["up", "down"]}}, {}):
        with pytest.raises(sweep.UsageError, match="another experiment"):
            study.run("old", **growth)
    if part == "data":  # no folder stores that
        with pytest.raises(sweep.UsageError, match="no longer computes .*data.npy has changed"):
            old.policy()
    else:
        assert played(old) == 1


@pytest.mark.parametrize("part", ["wage", "bonus"])
def test_jit_of_train_sees_an_edit(study, part):
    trainer = jax.jit(common.trainer(toy.init, toy.update))
    config = toy.Config(env=f"{study.folder / study.name}.py:Pay", total_steps=2)
    for number in (2, 7):
        study.edit(**{part: number})
        assert trainer(config, jax.random.key(0))[1]["return"][-1] == sum(study.pay.values())


def test_a_module_is_refused_until_it_is_reloaded(study):
    study.run("old", env=(env := f"{study.name}:Pay"))
    study.edit(wage=700)
    with pytest.raises(sweep.UsageError, match=f"{study.name}.py may have been edited"):
        study.run("new", env=env)
    importlib.reload(sys.modules[study.name])
    assert played(new := study.run("new", env=env)) == 700 == new.summary["auc"][0]


def test_an_algorithm_edited_after_its_import_is_refused_but_for_comments(study):
    source = (
        Path(toy.__file__).read_text().replace("change = config.lr", "change = RATE * config.lr")
    )
    (file := study.folder / "edited_toy.py").write_text(f"RATE = 1\n{source}")
    module = importlib.import_module("edited_toy")
    file.write_text(f"# A comment\nRATE = 1\n{source}")
    sweep.run(module, **SHORT, out=study.folder / "first")
    file.write_text(f"RATE = -1\n{source}")
    with pytest.raises(sweep.UsageError, match="edited after it was imported"):
        sweep.run(module, **SHORT, out=study.folder / "second")


def test_a_file_that_borrows_its_update_is_stored_and_is_its_own_method(study):
    (study.folder / "borrower.py").write_text(
        "from tests import toy_algorithm as toy\n"
        "from tests.toy_algorithm import Config, act, update\n"
        "def init(config, key):\n    return toy.init(config, key)._replace(updates=5)\n"
    )
    modules = toy, importlib.import_module("borrower")
    runs = [sweep.run(x, **SHORT, out=study.folder / x.__name__) for x in modules]
    assert "updates=5" in (runs[1].path / "algorithm.py").read_text()
    assert runs[1].policy().state.updates == 25 and len(report.compare(runs).methods) == 2


@pytest.mark.slow
def test_the_digest_is_the_same_in_every_process():
    script = (
        "import importlib; from sweep.store.contract import Algorithm\n"
        "for name in ('ppo_twins', 'ppo_gru', 'stream_ac', 'ipg'):\n"
        "    own = importlib.import_module('algos.' + name)\n"
        "    print(Algorithm.of(vars(own)).programs(own.Config(env='CartPole-v1')).digest)"
    )
    variables = ({"PYTHONHASHSEED": n, "JAX_NUM_CPU_DEVICES": n} for n in "12")
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | x)
        for x in variables
    )
    assert first == second and len({*first.split()}) == 4


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(write):
    """The command inside dies just before it writes a file for the so-manyth time."""
    count = itertools.count()

    def mortal(function):
        def or_die(*arguments, **options):
            if next(count) >= write:
                raise Killed
            return function(*arguments, **options)

        return or_die

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed, sweep.UsageError):
        patch.setattr(files, "atomic", mortal(files.atomic))
        yield


def assert_sound(folder):
    if not (folder / "config.json").exists():
        return
    run = sweep.load(folder)
    scores = {*run.summary["auc"].dropna()}
    assert len(scores) <= 1
    if (folder / "summary.csv").exists():
        pd.testing.assert_frame_equal(
            pd.read_csv(folder / "summary.csv"), run.summary, check_dtype=False
        )
    if (folder / "curves.npz").exists():
        np.testing.assert_equal(dict(np.load(folder / "curves.npz")), run.curves)
    with contextlib.suppress(sweep.UsageError):
        assert {played(run)} == scores


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 3))]
)
def test_random_edits_growths_and_kills(study, seed):
    rng, settings, folder = (
        random.Random(seed),
        {"seeds": 1, "total_steps": 20},
        study.folder / "run",
    )
    study.run("run", **settings)
    for _ in range(8):
        part = rng.choice([*PARTS, None, None, None, None])
        study.edit(**PARTS | ({part: rng.choice([2, 3])} if part else {}))
        if rng.random() < 0.3:
            upgrade(folder)
        settings[rng.choice([*settings])] += 1
        with killed_at(rng.randrange(40)):
            if rng.random() < 0.25:
                finish.finish(folder, Options())
            else:
                study.run("run", **settings)
        assert_sound(folder)
    study.edit(**PARTS)
    run = study.run("run", **settings)
    assert run.summary["auc"].tolist() == [1] * settings["seeds"] and played(run) == 1
    assert_sound(folder)


@pytest.mark.slow
def test_a_kill_at_any_stage_of_a_longer_run(study):
    study.run("short")
    for write in itertools.count(1, 4):
        folder = shutil.copytree(study.folder / "short", study.folder / f"killed-{write}")
        with killed_at(write):
            study.run(folder.name, total_steps=40)
            return
        assert_sound(folder)
        run = study.run(folder.name, total_steps=40)
        assert (
            run.summary["episodes"][0] == 40 == pd.read_csv(folder / "summary.csv")["episodes"][0]
        )
        assert sweep.load(folder / "shorter-1").summary["episodes"][0] == 20 and played(run) == 1


def upgrade(folder):
    """Leave a run as if other versions of the libraries had written it."""
    manifest = Manifest.read(folder)
    manifest.traced_on = "elsewhere"
    for block in manifest.blocks:
        block.digest = "elsewhere"
    manifest.write()


@pytest.mark.parametrize("part", ["wage", "data", "tip"])
def test_under_other_libraries_the_stored_code_and_data_say_what_a_run_is(study, part):
    upgrade(folder := study.run("run").path)
    study.edit(**{part: 700})
    with pytest.raises(sweep.UsageError, match="another experiment"):
        study.run("run", seeds=2)
    if part == "data":
        with pytest.raises(sweep.UsageError, match="data.npy has changed"):
            sweep.load(folder).policy()
    study.edit(**PARTS)
    assert played(study.run("run", seeds=2)) == 1


def test_a_folder_with_no_record_of_its_data_does_not_grow_under_other_libraries(study):
    manifest = study.run("run").manifest
    manifest.data = None
    manifest.write()
    upgrade(manifest.path)
    with pytest.raises(sweep.UsageError, match="no record of what .*data.npy held"):
        study.run("run", seeds=2)


def test_a_constants_last_bits_may_differ_but_an_edit_as_small_may_not(study, monkeypatch):
    study.edit(data=0.7)
    with stopped_after(1):
        train(study.folder / "run", f"--env {study.file}:Pay --checkpoint-seconds 0")
    monkeypatch.setenv("ROUNDING", "2e-7")
    assert finish.finish(study.folder / "run", Options()).manifest.finished
    assert played(study.run("run", total_steps=200, log_points=100, seeds=2)) == pytest.approx(1.7)
    for edit in ({"wage": 1.0000002}, {"wage": 1, "data": 0.7000002}):
        study.edit(**edit)
        with pytest.raises(sweep.UsageError, match="another experiment"):
            study.run("run", total_steps=200, log_points=100, seeds=3)


def test_a_moved_folder_finds_the_data_beside_its_source(study):
    study.edit(data=6)
    (deeper := study.folder / "a" / "b").mkdir(parents=True)
    assert played(sweep.load(study.run("run").path.rename(deeper / "run"))) == 7


def test_a_damaged_wave_names_its_remedy(study):
    run = study.run("run", seeds=2)
    (wave,) = run.path.glob("checkpoint/*")
    wave.write_bytes(wave.read_bytes()[:100])
    for command in (lambda: sweep.load(run.path), lambda: study.run("run", seeds=2)):
        with pytest.raises(sweep.UsageError, match=f"{wave.name} is damaged.*delete it.*finish"):
            command()
    wave.unlink()
    pd.testing.assert_frame_equal(finish.finish(run.path, Options()).summary, run.summary)
