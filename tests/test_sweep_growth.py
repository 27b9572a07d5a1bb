"""Runs that grow, that start from others, and that keep only their policies."""

import shutil

import jax
import numpy as np
import pandas as pd
import pytest

import sweep
from algos import ppo_gae
from sweep import finish
from sweep.store import files
from sweep.train import runner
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
    assert sum(trained) == 6 and not [*copy.glob("growing*")]


def test_more_steps_equal_the_run_made_at_once_and_the_shorter_is_kept(small, copy, tmp_path):
    assert_same(train(copy, f"{LARGER[0]} --resume"), train(tmp_path / "whole", LARGER[0]))
    assert_same(sweep.load(copy / "shorter-1"), small)


def test_the_shorter_run_is_kept_though_the_longer_has_cells_of_as_many_updates(tmp_path):
    short = train(tmp_path, f"{SHORT_CHAIN} --total-steps 40 --sweep num_envs=1,2").summary
    train(tmp_path, f"{SHORT_CHAIN} --total-steps 80 --sweep num_envs=1,2,4 --resume")
    pd.testing.assert_frame_equal(sweep.load(tmp_path / "shorter-1").summary, short)


@pytest.mark.parametrize("larger", LARGER)
def test_growth_that_is_stopped_leaves_the_run_as_it_was(small, copy, tmp_path, larger):
    with stopped_after(1):
        train(copy, f"{larger} --resume --checkpoint-seconds 0")
    assert_same(sweep.load(copy), small)
    assert_same(train(copy, f"{SMALL} --resume"), small)
    assert_same(train(copy, f"{larger} --resume"), train(tmp_path / "whole", larger))
    assert not [*copy.glob("growing*")]


@pytest.mark.parametrize("larger", LARGER)
def test_finish_finishes_a_growth_that_was_stopped(copy, tmp_path, larger):
    with stopped_after(3):
        train(copy, f"{larger} --resume --checkpoint-seconds 0")
    finish.main([str(copy)])
    assert_same(sweep.load(copy), train(tmp_path / "whole", larger))
    assert (copy / "summary.csv").read_text() == (tmp_path / "whole" / "summary.csv").read_text()


def test_init_from_starts_at_the_other_runs_policies(small, tmp_path):
    flags = f"--env-params length=3 goal_reward=5 --lr 0 --seeds 3 --init-from {small.path}"
    logits = train(tmp_path, flags).policies().state.logits
    np.testing.assert_array_equal(logits, small.policies().state.logits[np.array([0, 1, 0])])
    line = refusal(command, f"--env Acrobot-v1 --init-from {small.path} --out {tmp_path}/no")
    assert "2 discrete actions, and this task has 6 features and 3" in line


def test_a_warm_start_grows_only_while_its_parent_is_the_same(copy, tmp_path):
    flags = f"{SHORT_CHAIN} --init-from {copy} --out {tmp_path}/child --resume --seeds"
    command(f"{flags} 1")
    command(f"{flags} 2")
    train(copy, f"{SHORT_CHAIN} --seeds 2 --sweep lr=0.01,0.1 --resume")
    assert "may have changed" in refusal(command, f"{flags} 3")
    assert len(sweep.load(tmp_path / "child").summary) == 2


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


def test_another_growth_takes_the_place_of_one_that_was_stopped(copy, tmp_path):
    for larger in LARGER:
        with stopped_after(1):
            train(copy, f"{larger} --resume --checkpoint-seconds 0")
    finish.main(["--policies-only", str(copy)])
    assert_same(sweep.load(copy), train(tmp_path / "whole", LARGER[1]))
    assert not [*copy.glob("growing*"), *copy.rglob("*-kept-*")]


def test_the_exports_stand_in_for_deleted_checkpoints(small, copy):
    shutil.rmtree(copy / "checkpoint")
    slim = sweep.load(copy)
    assert slim.summary.equals(small.summary)
    np.testing.assert_equal(slim.curves, small.curves)
    train(copy, f"{LARGER[0]} --resume")
    assert sweep.load(copy / "shorter-1").summary.equals(small.summary)
