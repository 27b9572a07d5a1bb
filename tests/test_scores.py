"""Scores estimate what they say, a failed run never wins, and intervals cover."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import common
import sweep
from algos import ipg
from sweep.report import compare, stats
from sweep.store.log import window_scores
from tests import toy_algorithm as toy

NAN = float("nan")


@pytest.mark.slow
def test_both_scores_are_the_mean_return_whatever_the_log_points(tmp_path, optimised):
    settings = {"env": "tests.probes:ShortOrLong", "total_steps": 20_000}
    first, *others = (
        sweep.run(toy, log_points=n, seeds=seeds, out=tmp_path / str(n), **settings).summary
        for n, seeds in ((1, 2048), (10, 64), (1000, 64))
    )
    assert first[["auc", "final_return"]].mean().tolist() == pytest.approx([50.5] * 2, 0.03)
    assert all(first[:64].equals(other) for other in others)


@pytest.mark.parametrize(
    ("returns", "rewards", "so_far", "expected"),
    [
        ([1, 2, 3, 6], [1, 1, 1, 1], 0, (3, 6, False)),
        ([1, NAN, 12, NAN], [1, 1, 1, 0], 0, (6.5, 12, False)),  # a wait like an earlier one
        ([1, 3, NAN, NAN], [1, 1, 1, 1], 10, (6, 10, False)),  # its episodes have grown
        ([1, 3, NAN, NAN], [1, 1, 1, 1], 2, (2.5, 3, False)),
        ([-1, -1, NAN, NAN], [-0.1, -0.1, 0, 0], 0, (-0.5, 0, False)),  # it has stopped dying
        ([1, 3, NAN, NAN], [1, 1, 0, 0], 0, (1, 0, True)),
        ([-9, -9, NAN, NAN], [-1, -1, -1, -1], -5, (-9, -9, True)),
        ([NAN] * 4, [1, 1, 1, 1], 7, (7, 7, False)),
        ([NAN] * 4, [-1, -1, -1, -1], -7, (NAN, NAN, True)),
    ],
)
def test_window_scores_by_hand(returns, rewards, so_far, expected):
    found = window_scores(np.array([returns]), np.array([rewards]), np.full((1, 4), so_far))
    np.testing.assert_equal(tuple(x[0] for x in found), expected)


@pytest.mark.parametrize("seed", range(20))
def test_an_agent_whose_episodes_only_grow_never_fails(seed):
    rng = np.random.default_rng(seed)
    lengths = np.cumprod(rng.uniform(1, 2 + seed, 1000).clip(max=30)[:40]).round() * 5
    ends, steps = np.cumsum(lengths), np.arange(1, 10_001)
    so_far = (steps - np.append(0, ends)[np.searchsorted(ends, steps)]).reshape(10, -1).mean(1)
    returns = pd.Series(lengths).groupby((ends - 1) // 1000).mean().reindex(np.arange(10.0))
    _, final, stuck = window_scores(returns.to_numpy()[None], np.ones((1, 10)), so_far[None])
    assert not stuck and final >= returns.dropna().iloc[-1]


def test_a_task_that_never_ends_is_scored_by_its_reward_a_step(tmp_path):
    summary = sweep.run(toy, env="tests.probes:Endless", out=tmp_path).summary
    assert summary[["auc", "final_return", "stuck"]].values.tolist() == [[1, 1, 0]]


def test_a_geometric_score_is_taken_over_rates_and_not_over_episodes(tmp_path):
    run = sweep.run(toy, env="tests.probes:Achiever", lean=0, total_steps=20_000, out=tmp_path)
    assert run.summary["score_auc"][0] == pytest.approx(50, 0.01)
    assert run.curves["score"].mean() == pytest.approx(50, 0.01)


def test_a_step_size_that_gets_runs_stuck_is_not_picked(tmp_path):
    settings = {"env": "AdaptChain", "env_params": {"length": 5}, "total_steps": 5000, "seeds": 64}
    run = sweep.run(ipg, sweep={"lr": [1e-4, 1e9]}, out=tmp_path, **settings)
    stuck = run.summary["stuck"] == 1
    assert stuck[64:].any() and not (run.summary["final_return"][stuck] > -1000).any()
    assert np.isnan(run.curves["return"][stuck, -1]).all()
    (row,) = compare([run]).table.itertuples()
    assert row.settings == "lr=0.0001" and row.stuck_in_sweep == stuck.sum()


def test_a_long_sum_of_rewards_does_not_drift():
    def update(config, state):
        return state, {"return": common.Pooled(state, 1), "mean_reward": state}

    config = toy.Config(total_steps=10**7)
    _, curves = jax.jit(lambda: common.run(update, config, jnp.float32(0.1), 1))()
    assert curves["mean_reward"] == pytest.approx(0.1, 1e-5) == curves["return"]


def coverage(seeds, high_share):
    rng, shape = np.random.default_rng(seeds), (seeds, 20_000)
    scores = rng.normal(size=shape) + 20 * (rng.random(shape) < high_share)
    mean, half_width = stats.mean_interval(scores)
    return (abs(mean - 20 * high_share) <= half_width).mean()


@pytest.mark.parametrize("seeds", [2, 3, 5, 15, 30])
def test_an_interval_of_normal_scores_covers_95_percent(seeds):
    assert coverage(seeds, 0) == pytest.approx(0.95, abs=0.006)


def test_the_warning_ends_where_an_outcome_of_one_run_in_five_is_covered():
    assert coverage(stats.ENOUGH_SEEDS * 2 // 3, 0.2) < 0.9
    for seeds, high_share in itertools.product((stats.ENOUGH_SEEDS, 30), (0.2, 0.5, 0.8)):
        assert coverage(seeds, high_share) > 0.9
