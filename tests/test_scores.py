"""Scores estimate what they say, a failed run never wins, and intervals cover."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import common
import sweep
from algos import ipg
from sweep.report import compare, stats
from sweep.store.log import window_scores
from tests import toy_algorithm as toy


@pytest.mark.slow
def test_both_scores_are_the_mean_return_whatever_the_log_points(tmp_path, optimised):
    settings = {"env": "tests.probes:ShortOrLong", "total_steps": 20_000}
    first, *others = (
        sweep.run(toy, log_points=n, seeds=seeds, out=tmp_path / str(n), **settings).summary
        for n, seeds in ((1, 2048), (10, 64), (1000, 64))
    )
    assert first[["auc", "final_return"]].mean().tolist() == pytest.approx([50.5] * 2, 0.03)
    assert all(first[:64].equals(other) for other in others)


def test_window_scores_by_hand():
    episodes = np.array([[1, 2, 4, 1], [1, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0]])
    auc, final, stuck = window_scores(np.array([[1, 4, 12, 6]]) * (episodes > 0), episodes)
    assert stuck.tolist() == [False, False, True, True]
    assert (auc[:2].tolist(), final[:2].tolist()) == ([3, 6.5], [6, 12])


def test_a_step_size_that_gets_runs_stuck_is_not_picked(tmp_path):
    settings = {"env": "AdaptChain", "env_params": {"length": 5}, "total_steps": 5000, "seeds": 64}
    run = sweep.run(ipg, sweep={"lr": [1e-4, 1e9]}, out=tmp_path, **settings)
    stuck = run.summary["stuck"] == 1
    assert stuck[64:].any() and run.summary["final_return"][stuck].isna().all()
    assert np.isnan(run.curves["return"][stuck, -1]).all()
    (row,) = compare([run]).table.itertuples()
    assert row.settings == "lr=0.0001" and row.stuck_in_sweep == stuck.sum()


def test_a_long_sum_of_rewards_does_not_drift():
    def update(config, state):
        return state, {"return": common.Pooled(state, 1), "mean_reward": state}

    config = toy.Config(total_steps=10**7)
    _, curves = jax.jit(lambda: common.run(update, config, jnp.float32(0.1), 1))()
    assert curves["mean_reward"] == pytest.approx(0.1, 1e-5) == curves["return"]


@pytest.mark.parametrize("seeds", [3, 5, 10, 15, 30])
@pytest.mark.parametrize("high_share", [0, 0.5, 0.2, 0.8])
def test_an_interval_covers_or_is_said_to_have_too_few_seeds(seeds, high_share):
    rng, shape = np.random.default_rng(seeds), (seeds, 20_000)
    scores = rng.normal(size=shape) + 20 * (rng.random(shape) < high_share)
    mean, half_width = stats.mean_interval(scores)
    coverage = (abs(mean - 20 * high_share) <= half_width).mean()
    assert coverage >= (0.94 if high_share == 0 else 0.9) or seeds < stats.ENOUGH_SEEDS
    assert coverage > 0.94 or high_share
