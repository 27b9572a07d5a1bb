"""Runs that grow, that start from others, and that keep only their policies."""

import runpy
import shutil
import sys
import types

import jax
import numpy as np
import pandas as pd
import pytest

import sweep
from algos import ppo_gae
from sweep.store import files
from sweep.train import growth, runner
from tests import toy_algorithm as toy
from tests.commands import SHORT_CHAIN, command, refusal, stopped_after, train

SMALL = f"{SHORT_CHAIN} --seeds 2 --sweep lr=0.1"
LARGER = [f"{SMALL} --total-steps 230", f"{SHORT_CHAIN} --seeds 4 --sweep lr=0.01,0.1"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return train(tmp_path_factory.mktemp("small"), SMALL)


@pytest.fixture
def copy(small, tmp_path):
    return shutil.copytree(small.path, tmp_path / "run")


def assert_same(run, other):
    pd.testing.assert_frame_equal(run.summary, other.summary, rtol=1e-5)
    for name, curves in run.curves.items():
        np.testing.assert_allclose(curves, other.curves[name], atol=1e-5)
    for cell in range(len(run.cells)):
        logits = [own.policies(cell).state.logits for own in (run, other)]
        np.testing.assert_allclose(*logits, rtol=1e-5)


def test_more_seeds_and_values_train_only_what_is_new(copy, tmp_path, monkeypatch):
    whole, trained, train_wave = train(tmp_path / "whole", LARGER[1]), [], runner.Job._train_wave

    def counted(job, wave, *arguments):
        trained.append(len(wave))
        train_wave(job, wave, *arguments)

    monkeypatch.setattr(runner.Job, "_train_wave", counted)
    assert_same(train(copy, f"{LARGER[1]} --resume"), whole)
    assert sum(trained) == 6 and not [*copy.glob("growing-*")]


def test_more_steps_equal_the_run_made_at_once_and_the_shorter_is_kept(small, copy, tmp_path):
    assert_same(train(copy, f"{LARGER[0]} --resume"), train(tmp_path / "whole", LARGER[0]))
    assert_same(sweep.load(copy / "shorter-1"), small)


@pytest.mark.parametrize("larger", LARGER)
def test_growth_that_is_stopped_leaves_the_run_as_it_was(small, copy, tmp_path, larger):
    with stopped_after(1):
        train(copy, f"{larger} --resume --checkpoint-seconds 0")
    assert_same(sweep.load(copy), small)
    assert_same(train(copy, f"{SMALL} --resume"), small)
    assert_same(train(copy, f"{larger} --resume"), train(tmp_path / "whole", larger))
    assert not [*copy.glob("growing-*")]


@pytest.mark.parametrize("larger", LARGER)
def test_a_kill_while_growth_takes_its_place_loses_nothing(small, copy, tmp_path, larger):
    link = growth._link

    def killed(source, names, to):
        if to == copy:
            raise SystemError
        link(source, names, to)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(growth, "_link", killed)
        train(copy, f"{larger} --resume")
    if larger == LARGER[0]:
        assert_same(sweep.load(copy / "shorter-1"), small)
    assert_same(train(copy, f"{larger} --resume"), train(tmp_path / "whole", larger))


def test_init_from_starts_at_the_other_runs_policies(small, tmp_path):
    flags = f"--env-params length=4 --lr 0 --seeds 3 --init-from {small.path}"
    logits = train(tmp_path, flags).policies().state.logits
    np.testing.assert_array_equal(logits, small.policies().state.logits[np.array([0, 1, 0])])
    line = refusal(command, f"--env Acrobot-v1 --init-from {small.path} --out {tmp_path}/no")
    assert "logits is (2,) there, and (3,) here" in line


def test_a_warm_start_grows_only_while_its_parent_is_the_same(copy, tmp_path):
    flags = f"{SHORT_CHAIN} --init-from {copy} --out {tmp_path}/child --resume --seeds"
    command(f"{flags} 1")
    command(f"{flags} 2")
    train(copy, f"{SHORT_CHAIN} --seeds 2 --sweep lr=0.01,0.1 --resume")
    assert "may have changed" in refusal(command, f"{flags} 3")
    assert len(sweep.load(tmp_path / "child").summary) == 2


def test_a_run_does_not_grow_once_its_environments_data_has_changed(tmp_path):
    (source := tmp_path / "paid.py").write_text(
        "import numpy as np\nfrom tests.probes import Small\n"
        f"PAY = np.loadtxt('{tmp_path}/pay.txt')\n"
        "class Paid(Small):\n    def step_env(self, key, state, action, params):\n"
        "        return 0, state, (PAY * (action == np.arange(2))).sum(), True, {}\n"
    )
    settings = {"env": f"{source}:Paid", "out": tmp_path / "run", "resume": True}
    for seeds, pay in [(1, "1 1"), (2, "1 1"), (3, "2 2")]:
        (tmp_path / "pay.txt").write_text(pay)
        source.touch()  # as in a new process, which would read the data again
        jax.clear_caches()
        if seeds < 3:
            sweep.run(toy, seeds=seeds, **settings)
    with pytest.raises(sweep.UsageError, match="another experiment"):
        sweep.run(toy, seeds=3, **settings)
    assert sweep.load(tmp_path / "run").summary["auc"].tolist() == [1, 1]


def test_a_file_edited_after_its_import_is_refused_but_for_comments(tmp_path, monkeypatch):
    file = shutil.copy(toy.__file__, tmp_path / "mine.py")
    module = types.ModuleType("mine")
    monkeypatch.setitem(sys.modules, "mine", module)
    vars(module).update(runpy.run_path(str(file)))
    file.write_text("# A comment\n" + file.read_text())
    sweep.run(module, total_steps=10, out=tmp_path / "first")
    file.write_text(file.read_text().replace("reward, -1, 1", "reward, -2, 2"))
    with pytest.raises(sweep.UsageError, match="edited after it was imported"):
        sweep.run(module, total_steps=10, out=tmp_path / "second")


def test_a_users_version_of_a_file_that_we_write_is_kept(copy):
    (copy / "curves.png").write_text("mine")
    train(copy, f"{SMALL} --resume")
    assert (copy / "curves.png").read_text() == "mine"
    train(copy, f"{SMALL} --seeds 3 --resume")
    assert [path.read_text() for path in copy.glob("*-kept-*")] == ["mine"]
    for content in (b"one", b"two"):
        files.export(copy, {"a.gif": content})
    assert [path.read_bytes() for path in copy.glob("*.gif")] == [b"two"]


@pytest.mark.slow
def test_a_longer_annealed_run_is_exact_and_policies_only_keeps_a_sixth(tmp_path):
    settings = {"env": "CartPole-v0", "out": tmp_path / "grown", "resume": True}
    sweep.run(ppo_gae, total_steps=1024, **settings)
    grown = sweep.run(ppo_gae, total_steps=2560, **settings)
    whole = sweep.run(ppo_gae, total_steps=2560, **settings | {"out": tmp_path / "whole"})
    assert grown.summary.equals(whole.summary)
    (file,) = (grown.path / "checkpoint").iterdir()
    obs, key = np.random.default_rng(0).normal(size=(50, 4)), jax.random.key(0)
    size, actions = file.stat().st_size, whole.policy()(obs, key)
    slim = sweep.run(ppo_gae, total_steps=2560, policies_only=True, **settings)
    assert file.stat().st_size < size / 4
    np.testing.assert_array_equal(slim.policy()(obs, key), actions)
