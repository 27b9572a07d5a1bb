"""Tests of final policies, and what a report makes of them."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import envs
import sweep
from algos import ppo_gae
from envs import instances
from envs.applied import links
from sweep import report
from sweep.play import cli as play
from sweep.report import stats
from sweep.store import tables
from sweep.store.contract import Algorithm
from sweep.store.policy import Policy
from sweep.train import evaluation
from tests import data_sets
from tests import toy_algorithm as toy
from tests.commands import refusal, train
from tests.data_sets import WORTH

EXAM, LOTTERY, KEY = "tests.data_sets:Exam", "tests.data_sets:Lottery", jax.random.key(0)
FIXED = {"lr": 0, "total_steps": 20, "log_points": 2}
TEST = {"split": "test"}


def rows_of_tests(*runs, **options):
    table = report.compare(runs, **options).table
    return table[table["stage"] == "test"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """On the exam, cell 0 never takes the last action, cell 1 always, and cell 2 at random."""
    folder, leans = tmp_path_factory.mktemp("originals"), {"lean": [-50, 50, 0]}
    sweep.run(toy, env=EXAM, **FIXED, seeds=4, sweep=leans, out=folder / "swept")
    sweep.run(data_sets.last, env=EXAM, total_steps=20, seeds=3, first_seed=9, out=folder / "rule")
    sweep.run(toy, env=LOTTERY, **FIXED, lean=50, seeds=2, out=folder / "always")
    return folder


@pytest.fixture
def folders(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "runs")


def test_each_instance_is_played_once_by_the_cell_that_the_report_picks(folders):
    swept, rule = folders / "swept", folders / "rule"
    table = sweep.play([swept, rule], TEST)
    assert table.groupby("folder", sort=False)["cell"].unique().tolist() == [1, 0]
    assert table["instance"].tolist() == [*range(5)] * 7
    assert table["return"].tolist() == table["worth"].tolist() == WORTH["test"] * 7

    made = report.compare([rule, swept], metric=["final_return", "worth"])
    rows = made.table.query("stage == 'test'")
    assert {*rows["task"]} == {"Exam split=test (test)"} and rows["seeds"].tolist() == [3, 2] * 2
    assert {*rows["scored_ci"]} == {0} and rows["mean"].tolist() == pytest.approx([2222.2] * 4)
    assert made.instances["mean"].tolist() == WORTH["test"] * 4
    assert made.curves["task"].unique().tolist() == ["Exam split=train"]
    assert made.latex.index("Training") < made.latex.index("Tests") < made.latex.index("split=test")


def test_a_cell_that_was_not_picked_is_never_passed_off_as_the_picked_one(folders):
    swept, rule = folders / "swept", folders / "rule"
    sweep.play([rule], TEST)
    assert {*sweep.play(swept, TEST, lower_is_better=True)["cell"]} == {0}
    made = report.compare([rule, swept])
    rows = made.table.query("stage == 'test'")
    assert rows["method"].tolist() == ["rule", "swept, lean=-50"]
    assert any("not the cell that this report picks" in note for note in made.notes)
    paired = scipy.stats.ttest_rel([0] * 5, WORTH["test"]).confidence_interval()
    difference, spread = rows[["difference", "difference_ci"]].values[1]
    assert (difference - spread, difference + spread) == pytest.approx(paired)
    assert r"\quad minus rule & -- & -- & \ensuremath{-}2,200 \ensuremath{\pm} 5,400" in made.latex

    sweep.play(swept, TEST, cell=1)
    assert rows_of_tests(swept)[["method", "cell"]].values.tolist() == [["swept", 1]]
    split = rows_of_tests(swept, split_by="lean")
    assert split["method"].tolist() == ["swept lean=-50", "swept lean=50"]


def test_methods_meet_the_same_luck_whatever_their_seeds_and_draw_their_own_actions(folders):
    world = {"env_params": {"noise": 5}, "env": LOTTERY, "episodes": 40}
    always, rule = folders / "always", folders / "rule"
    table = sweep.play([always, rule], **world)
    assert len(table) == 5 and table["return"].nunique() == 1
    rows = rows_of_tests(always, rule)
    assert rows[["difference", "difference_ci"]].values[1] == pytest.approx([0, 0], abs=1e-6)
    each = sweep.load(rule).tests[0].each_episode("return")[0].astype(float)
    expected = scipy.stats.ttest_1samp(each, 0).confidence_interval()
    np.testing.assert_allclose(rows[["low", "high"]], [expected] * 2, rtol=1e-5)
    at_random = sweep.play(folders / "swept", cell=2, **world)
    assert at_random["return"].nunique() > 1 and at_random["worth"].nunique() == 1


@pytest.mark.parametrize(
    ("seeds", "episodes", "sizes"),
    [(4, 50, (1, 1, 1)), (16, 10, (0, 1, 1)), (8, 200, (0.1, 1, 3)), (3, 30, (0, 0, 1))],
)
def test_a_paired_interval_holds_the_true_difference(seeds, episodes, sizes):
    rng, held = np.random.default_rng(0), []
    for _ in range(1000):
        shared, shapes = 10 * rng.normal(size=episodes), [(seeds, 1), episodes, (seeds, episodes)]
        one, other = (
            shared + sum(size * rng.normal(size=x) for size, x in zip(sizes, shapes, strict=True))
            for _ in range(2)
        )
        held.append(abs(one.mean() - other.mean()) < stats.crossed_half_width(one, other))
    assert 0.93 < np.mean(held) < 0.98


def test_tests_on_other_data_are_kept_and_never_ranked_together(folders, tmp_path):
    swept, rule, csv = folders / "swept", folders / "rule", tmp_path / "test.csv"
    for run, text in ((swept, "1\n2"), (rule, "50\n60")):
        csv.write_text(text)
        sweep.play(run, {"csv": str(csv)})
    made = report.compare([swept, rule])
    rows = made.table.query("stage == 'test'")
    assert rows["task"].nunique() == 2 and rows["p_improvement"].isna().all()
    assert any("environment, data" in note for note in made.notes)
    sweep.play(swept, {"csv": str(csv)})
    rows = rows_of_tests(swept, rule)
    assert rows["mean"].tolist() == [55, 55, 1.5]
    assert rows["task"].str.partition(" (")[2].tolist() == ["test)", "test)", "test, version 1)"]


def test_a_shorter_test_or_another_object_replaces_none(folders):
    run = sweep.load(folders / "always")
    for episodes in (50, 1):
        sweep.play(run, test=True, episodes=episodes)
    assert len(run.tests) == 2 and rows_of_tests(run)["episodes"].tolist() == [50]
    for prize in (100, 200):
        sweep.play(run, env=data_sets.Lottery(prize), episodes=50)
    means = np.sort(rows_of_tests(run)["mean"])
    assert means - means[0] == pytest.approx([0, 100, 200], abs=1e-4)


def test_a_run_that_diverged_fails_its_test_and_a_growth_keeps_the_tests(tmp_path):
    settings = {"env": EXAM, **FIXED, "fail_at": 3, "out": tmp_path, "resume": True}
    table = sweep.play(sweep.run(toy, **settings), TEST)
    assert table["return"].isna().all() and table["diverged"].all()
    sweep.play(sweep.run(toy, **settings, seeds=2), TEST)
    assert len([*tmp_path.glob("tests/*")]) == 1
    sweep.run(toy, **settings | {"total_steps": 40}, seeds=2)
    assert rows_of_tests(tmp_path).empty
    shorter = rows_of_tests(tmp_path / "shorter-1")
    assert shorter[["mean", "diverged"]].values.tolist() == [[-np.inf, 2]]


def test_validation_picks_for_a_search_a_test_and_a_report(tmp_path):
    flags = f"--env {EXAM} --lr 0 --total-steps 20 --seeds 2 --eval-params split=validation"
    grid = train(tmp_path / "grid", f"{flags} --sweep lean=50,-50")
    assert grid.summary["eval_return_final"].tolist() == [-1.5, -1.5, 0, 0]
    assert {*sweep.play(grid, TEST)["cell"]} == {1}
    made = report.compare([grid], metric="final_return")
    assert made.table["settings"].tolist() == ["lean=-50"] * 2
    assert "picked by its last return at split=validation" in made.latex
    searched = train(tmp_path / "search", f"{flags} --lean 50 --sweep lean=50,-50 --search 3")
    assert searched.swept(0) == {"lean": -50}
    with pytest.raises(sweep.UsageError, match="--eval-params was"):
        other = {"eval_params": TEST, "eval_episodes": 2, "sweep": {"lean": [50, -50]}, "seeds": 2}
        sweep.run(toy, env=EXAM, lr=0, total_steps=20, **other, out=grid.path, resume=True)
    with pytest.raises(sweep.UsageError, match="--eval-params: it lacks 'valid'"):
        sweep.run(toy, env=EXAM, eval_params={"split": "valid"}, out=tmp_path / "wrong")


def test_a_tested_value_keeps_its_name_and_tests_are_aggregated_apart(folders, capsys):
    always = folders / "always"
    table = sweep.play(always, {"length": [3, 5]}, episodes=2)
    assert table["length"].tolist() == [3, 3, 5, 5] and {*table["episode_length"]} == {1}
    (scale := folders / "scale.csv").write_text("task,low,high\nLottery,0,1")
    made = report.compare([always], reference=scale)
    means = made.aggregate.query("statistic == 'mean'")
    assert means[["stage", "tasks"]].values.tolist() == [["training", 1], ["test", 2]]
    assert means["value"].iloc[1] == pytest.approx(table["return"].mean())
    bars = made.figures["aggregate-test"].axes[0].lines
    assert bars[0].get_solid_capstyle() == "butt"
    play.main([str(always), "--episodes", "1"])
    assert "no draw(state, params) method that gives a picture" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-params noise=0:1:1e4 length=0:1:1e4", "100,000,000 worlds is past the limit"),
        ("--env-params side=100000", "one episode would need about"),
        ("--env-params split=tset", "it lacks 'tset'"),
        ("--env-params instance=3", "the split has instances 0 to 2"),
        ("--env tests.data_sets:Careless", "its reset ignores params.instance"),
        ("--where lean=7", "no cell has 7; they have -50, 50, 0"),
    ],
)
def test_mistakes(originals, flags, message):
    assert message in refusal(play.main, [str(originals / "swept"), *flags.split()])
    assert not (originals / "swept" / "tests").exists()


def untrained(env, act, **params):
    def make_task(config):
        return envs.Task(*envs.make(config.env, **config.env_params), "mlp")

    algorithm = Algorithm.of(vars(toy) | {"act": act, "make_task": make_task})
    config = toy.Config(env=f"tests.data_sets:{env}", env_params=params)
    return Policy(config, None, algorithm, algorithm.task(config))


def test_a_wrapper_passes_the_instance_on_and_passes_are_whole():
    policy = untrained("logged_exam", lambda *_: jnp.int32(1), split="test")
    scores = jax.jit(lambda: policy.play(KEY, 7, None, False, in_turn=True).score)()
    assert scores.tolist() == WORTH["test"] * 2


@pytest.mark.parametrize(("cap", "push"), [(5.0, 1), (0.5, 0.5)])
def test_an_action_stays_within_the_bounds_of_training_and_of_the_test(cap, push):
    policy = untrained("Push", lambda *_: jnp.full(1, 3.0))
    moved = policy.moved(evaluation.with_params(policy.config, {"cap": cap}))
    outcomes = jax.jit(lambda: moved.play(KEY, 4, None, False))()
    np.testing.assert_array_equal(outcomes.score, push * outcomes.scores["worth"])


@pytest.mark.parametrize("env", ["Wage", "Secret"])
def test_one_of_several_drawn_parameters_can_be_fixed(env):
    drawn = {"pay": "1:2", "coins": "1:3", "reach": "1:2"}
    config = ppo_gae.Config(env=f"tests.worlds:{env}", env_params=drawn, hidden_size=4)
    algorithm, state = Algorithm.of(vars(ppo_gae)), jax.eval_shape(ppo_gae.init, config, KEY)

    def scores(state):
        policy = Policy(config, state, algorithm, algorithm.task(config))
        return policy.moved(evaluation.with_params(config, {"pay": 3.0})).play(KEY, 2, None, True)

    assert jax.eval_shape(scores, state).score.shape == (2,)


def test_tests_of_different_drawn_parameters_report_together(tmp_path):
    run = train(tmp_path, "--env tests.worlds:Wage --randomise pay=1:2 coins=1:3")
    sweep.play(run, {"pay": 2}, episodes=2)
    sweep.play(run, {"coins": 2}, episodes=2)
    names = ["Wage coins=2 pay=1:2 (test)", "Wage coins=1:3 pay=2.0 (test)"]
    assert rows_of_tests(run)["task"].tolist() == names


def test_a_rule_cannot_read_what_only_a_critic_sees(tmp_path):
    with pytest.raises(sweep.UsageError, match="the rule reads privileged_state"):
        sweep.run(data_sets.peek, env="tests.worlds:Secret", out=tmp_path)


def test_any_name_of_a_score_works_and_stays_text(tmp_path):
    run = sweep.run(toy, env="tests.data_sets:Texty", **FIXED, out=tmp_path / "run")
    names = [f"{name}_final" for name in data_sets.Texty.NAMES]
    assert "'=1+1_auc" in pd.read_csv(run.path / "summary.csv")
    assert {*tables.read(run.path / "summary.csv", names, names).values.ravel()} == {7}
    assert sweep.play(run, test=True, episodes=2)["env_seed"].tolist() == [7]
    assert rows_of_tests(run, metric=names)["mean"].tolist() == [7] * len(names)


def test_the_tests_of_format_5_report_under_the_cells_that_they_played(released):
    folder = released / "format-5-tested"
    kept = sorted(test.summary["auc"].mean() for test in sweep.load(folder).tests)
    rows = rows_of_tests(folder, split_by="lr")
    assert len(kept) == 5 and sorted(rows["mean"]) == pytest.approx(kept)
    assert rows.groupby("method")["cell"].agg(list).to_dict() == {
        "format-5-tested lr=0": [0],
        "format-5-tested lr=0.003": [1, 1, 1],
        "format-5-tested lr=0.003, greedy": [1],
    }
    assert {*rows_of_tests(folder)["cell"]} == {report.compare([folder]).table["cell"][0]}
    drawn = report.compare([released / "format-5-drawn"]).tests
    assert drawn[["value", "mean", "trained_high"]].values.tolist() == [[2, 6, 3], [5, 15, 3]]


def test_links_has_its_exact_optimum_and_its_splits_share_no_graph():
    rates, conflicts, best = links.graphs("test")
    for graph in np.flatnonzero((rates > 0).sum(1) <= 13)[:5]:
        subsets = (np.arange(2**13)[:, None] >> np.arange(links.MOST)) % 2
        is_free = ((subsets @ conflicts[graph]) * subsets).sum(1) == 0
        assert (subsets[is_free] @ rates[graph]).max() == pytest.approx(best[graph])
    every = np.concatenate([links.graphs(split).rates for split in links.SPLITS])
    assert len(np.unique(every, axis=0)) == 1400
    assert instances.count(envs.Task(*envs.make("Links", split="test"), "mlp")) == 200
