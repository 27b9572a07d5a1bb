"""Runs that grow, that start from others, and that keep only their policies."""

import shutil

import jax
import numpy as np
import pandas as pd
import pytest

import sweep
from algos import ppo_gae
from sweep.train import runner
from tests.commands import SHORT_CHAIN, command, refusal, train

SMALL = f"{SHORT_CHAIN} --seeds 2 --sweep lr=0.1"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return train(tmp_path_factory.mktemp("small"), SMALL)


@pytest.fixture
def copy(small, tmp_path):
    return shutil.copytree(small.path, tmp_path / "run")


def test_more_seeds_and_values_train_only_what_is_new(copy, tmp_path, monkeypatch):
    larger = f"{SHORT_CHAIN} --seeds 4 --sweep lr=0.01,0.1"
    whole, trained, train_wave = train(tmp_path / "whole", larger), [], runner.Job._train_wave

    def counted(job, wave, *arguments):
        trained.append(len(wave))
        train_wave(job, wave, *arguments)

    monkeypatch.setattr(runner.Job, "_train_wave", counted)
    grown = train(copy, f"{larger} --resume")
    assert sum(trained) == 6
    pd.testing.assert_frame_equal(grown.summary, whole.summary, rtol=1e-5)
    for seed, cell in [(0, 0), (1, 1), (3, 1)]:
        logits = [run.policy(seed, cell).state.logits for run in (grown, whole)]
        np.testing.assert_allclose(*logits, rtol=1e-5)


def test_more_steps_carry_on_to_the_longer_runs_result(copy, tmp_path):
    whole = train(tmp_path / "whole", f"{SMALL} --total-steps 400")
    grown = train(copy, f"{SMALL} --total-steps 400 --resume")
    pd.testing.assert_frame_equal(grown.summary, whole.summary, rtol=1e-5)
    np.testing.assert_array_equal(grown.curves["steps"], whole.curves["steps"])
    np.testing.assert_allclose(grown.curves["mean_reward"], whole.curves["mean_reward"], atol=1e-5)


def test_init_from_starts_at_the_other_runs_policies(small, tmp_path):
    flags = f"--env-params length=4 --lr 0 --seeds 3 --init-from {small.path}"
    logits = train(tmp_path, flags).policies().state.logits
    np.testing.assert_array_equal(logits, small.policies().state.logits[np.array([0, 1, 0])])
    line = refusal(command, f"--env Acrobot-v1 --init-from {small.path} --out {tmp_path}/no")
    assert "logits is (2,) there, and (3,) here" in line


@pytest.mark.slow
def test_a_longer_annealed_run_says_so_and_policies_only_keeps_a_sixth(tmp_path, capsys):
    settings = {"env": "CartPole-v0", "out": tmp_path, "resume": True}
    sweep.run(ppo_gae, total_steps=1024, **settings)
    whole = sweep.run(ppo_gae, total_steps=2048, **settings)
    assert "annealed step size jumps back up" in capsys.readouterr().err
    (file,) = (tmp_path / "checkpoint").iterdir()
    obs, key = np.random.default_rng(0).normal(size=(50, 4)), jax.random.key(0)
    size, actions = file.stat().st_size, whole.policy()(obs, key)
    slim = sweep.run(ppo_gae, total_steps=2048, policies_only=True, **settings)
    assert file.stat().st_size < size / 4
    np.testing.assert_array_equal(slim.policy()(obs, key), actions)
    with pytest.raises(sweep.UsageError, match="kept its policies only"):
        sweep.run(ppo_gae, total_steps=4096, **settings)
