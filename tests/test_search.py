"""Lists of cells, searches, and evaluation during training."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sweep
from algos import ipg
from sweep import finish, report, values
from sweep.store import trials
from sweep.train import cells
from tests import toy_algorithm as toy
from tests.commands import SHORT_CHAIN, command, process, refusal, stopped_after, train

CHAIN = {"env_params": {"length": 3}}
SEARCH = f"{SHORT_CHAIN} --seeds 3 --search 16 --sweep lean=-1:2 lr=log:1e-3:1e-1"


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    return train(tmp_path_factory.mktemp("searched"), SEARCH)


def test_listed_cells_equal_the_grids_and_keep_their_order(tmp_path):
    grid = sweep.run(
        toy, **CHAIN, sweep={"lr": [0.01, 0.1], "goal_reward": [10, 1]}, out=tmp_path / "a"
    )
    listed = [{"lr": 0.1, "goal_reward": 1}, {}, {"lr": np.float64(0.1)}, {}]
    for count in (3, 4):  # an outside tuner may add to a folder, and repeat itself
        run = sweep.run(toy, **CHAIN, cells=listed[:count], out=tmp_path / "b", resume=True)
    expected = grid.summary.iloc[[3, 0, 2, 0]].reset_index(drop=True)
    pd.testing.assert_frame_equal(run.summary, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "lr,total_steps\n0.1,20\n,30\n"),
        ("a.csv", "\ufeffLR;Total steps\r\n1e-1;20\r\n;30\r\n"),
        ("a.JSON", '[{"lr": 0.1, "total_steps": 20}, {"total_steps": 3e1, "lr": null}]'),
    ],
)
def test_cells_from_a_file(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    run = train(tmp_path / "run", f"{SHORT_CHAIN} --cells {tmp_path / name}")
    assert run.summary[["lr", "total_steps"]].values.tolist() == [[0.1, 20], [0.01, 30]]


def test_a_file_of_one_column(tmp_path):
    (tmp_path / "a.csv").write_text("lean\n1\n2\n")
    assert cells.listed(tmp_path / "a.csv", ()) == [{"lean": "1"}, {"lean": "2"}]


def test_draws_fill_their_ranges_evenly_and_never_repeat():
    axes = {"a": values.read_list("log:1e-4:1", float), "b": values.read_list("1:4", int)}
    drawn = pd.DataFrame(cells.trials(axes | {"c": ["x", "y"]}, 65)[1:])
    assert np.histogram(np.log10(drawn["a"]), 8, (-4, 0))[0].tolist() == [8] * 8
    assert drawn["b"].value_counts().to_dict() == dict.fromkeys([1, 2, 3, 4], 16)
    assert (drawn["c"] == "x").sum() == 32
    assert len(cells.trials({"b": axes["b"]}, 64)) == 5
    assert cells.trials(axes | {"fixed": [1]}, 4)[0] == {"fixed": 1}


def test_halving_matches_a_naive_one_over_whole_runs(searched, tmp_path):
    """A trial that goes on is the run that was never stopped, so whole runs predict each round."""
    rows = pd.read_csv(searched.path / "search.csv")
    seeds = {"seeds": 2, "first_seed": 2**30}
    whole = sweep.run(toy, **CHAIN, **seeds, cells=rows[["lean", "lr"]], out=tmp_path / "all")
    assert rows["steps"].value_counts().to_dict() == {20: 8, 60: 4, 100: 2, 200: 2}
    last = rows[rows["steps"] == 200]
    scores = whole.summary["auc"].to_numpy().reshape(-1, 2).mean(1)
    np.testing.assert_allclose(last["score"], scores[last.index], rtol=1e-5)
    assert rows["winner"].idxmax() == last["score"].idxmax() and rows["winner"].sum() == 1

    short = sweep.run(
        toy,
        **CHAIN,
        **seeds,
        cells=rows[["lean", "lr"]],
        total_steps=20,
        log_points=1,
        out=tmp_path / "short",
    )
    first = short.curves["return"].reshape(-1, 2).mean(1)
    stopped = rows["steps"] == 20
    assert np.nanmax(first[stopped]) <= first[~stopped].min() + 1e-5

    best = rows.loc[rows["winner"].idxmax(), ["lean", "lr"]].to_dict()
    plain = sweep.run(toy, **CHAIN, seeds=3, cells=[best], out=tmp_path / "plain")
    pd.testing.assert_frame_equal(searched.summary, plain.summary, rtol=1e-5)


def test_a_search_in_full_picks_the_best_whole_run_and_resumes_as_itself(searched, tmp_path):
    flags, out = f"{SEARCH} --search-in-full", tmp_path / "full"
    with stopped_after(3):
        train(out, f"{flags} --checkpoint-seconds 0")
    assert "holds a search" in refusal(command, f"{SEARCH} --resume --out {out}")
    rows = train(out, f"{flags} --resume").search
    cells, seeds = searched.search[["lean", "lr"]], {"seeds": 2, "first_seed": 2**30}
    whole = sweep.run(toy, **CHAIN, **seeds, cells=cells, out=tmp_path / "all")
    scores = whole.summary["auc"].to_numpy().reshape(-1, 2).mean(1)
    np.testing.assert_allclose(rows["score"], scores, rtol=1e-5)
    assert set(rows["steps"]) == {200} and rows["winner"].idxmax() == np.nanargmax(scores)


@pytest.mark.parametrize("saves", [3, 85, 200])
def test_a_search_resumes_exactly(searched, tmp_path, saves):
    with stopped_after(saves):
        train(tmp_path, f"{SEARCH} --checkpoint-seconds 0")
    assert sweep.load(tmp_path).partial
    if saves == 85:
        with pytest.raises(sweep.UsageError, match="has no winner"):
            report.compare([tmp_path])
        finish.main([str(tmp_path)])
    resumed = train(tmp_path, f"{SEARCH} --resume")
    assert resumed.search.equals(searched.search) and resumed.summary.equals(searched.summary)
    assert len([*tmp_path.glob("checkpoint/*")]) == len([*searched.path.glob("checkpoint/*")])


@pytest.mark.slow
def test_a_search_resumes_exactly_after_kill_9(tmp_path):
    flags = f"{SEARCH} --total-steps 20000"
    with process(f"{flags} --checkpoint-seconds 0 --out {tmp_path}/killed") as child:
        assert next(line for line in child.stdout if "search round 2" in line)
    whole, resumed = (train(tmp_path / name, f"{flags} --resume") for name in ("whole", "killed"))
    assert resumed.search.equals(whole.search) and resumed.summary.equals(whole.summary)


def test_a_winner_may_gain_seeds_but_a_search_never_changes(tmp_path):
    first = train(tmp_path, SEARCH)
    more = train(tmp_path, f"{SEARCH} --seeds 5 --resume")
    assert more.search.equals(first.search) and more.summary[:3].equals(first.summary)
    for flags in (f"{SEARCH} --search 17", f"{SEARCH} --total-steps 300", SHORT_CHAIN):
        assert "holds a search" in refusal(command, f"{flags} --resume --out {tmp_path}")


def test_several_environments_pick_one_setting_or_one_each(tmp_path):
    """Always going right is best on the chain, and always staying on SwitchStay."""
    flags = "--lr 0 --total-steps 1000 --search 4 --sweep env=AdaptChain,SwitchStay lean=-9,0.5,2,9"
    each = train(tmp_path / "each", f"{flags} --search-each-env")
    assert each.summary[["env", "lean"]].values.tolist() == [["SwitchStay", -9], ["AdaptChain", 9]]
    shared = train(tmp_path / "shared", flags)
    assert len(shared.search) == 5 and shared.summary["lean"].nunique() == 1
    assert {"score_AdaptChain", "score_SwitchStay"} < set(shared.search)


def test_the_aggregate_ignores_each_tasks_scale():
    scores = np.random.default_rng(0).random((20, 3))
    rescaled = trials.across_envs(scores * [1, 1000, 0.01] + [5, -3000, 0])
    np.testing.assert_allclose(rescaled, trials.across_envs(scores))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--search 4", "draws from --sweep"),
        ("--search 4 --sweep lr=log:0:1", "must be positive"),
        ("--search 4 --sweep lr=0.5:0.1", "from a lower to a higher"),
        ("--search 4 --sweep lr=-1:1", "--sweep lr: must be at least 0"),
        ("--search 4 --sweep lr=0:1 --search-metric best", "is not one of auc"),
        ("--sweep lr=0:1", "needs a count"),
        ("--search-seeds 2", "needs --search"),
        ("--cells missing.csv", "missing.csv"),
        ("--sweep lr=0:1:4000 lean=0:1:2000", "use --search"),
    ],
)
def test_mistakes(flags, cause):
    assert cause in refusal(command, flags)


def test_a_search_in_which_every_trial_fails(tmp_path):
    with pytest.raises(sweep.UsageError, match="every trial diverged"):
        sweep.run(toy, **CHAIN, fail_at=0, search=4, sweep={"lr": "0:1"}, out=tmp_path)


def test_the_report_shows_budgets_and_trials(searched, tmp_path):
    plain = train(tmp_path / "plain", f"{SHORT_CHAIN} --seeds 3")
    made = report.compare({"searched": searched, "plain": plain})
    spent = 2 * searched.search["steps"].sum() + 2 * 3 * 200
    assert made.table[["trials", "budget", "seeds"]].values.tolist() == [[16, spent, 3], [1, 0, 3]]
    assert any("budgets differ" in note for note in made.notes) and "[16 trials]" in made.latex
    assert made.search["budget"].iloc[-1] == spent
    assert made.search["best"].iloc[-1] == searched.search["score"].max()
    assert set(made.figures) == {"curves", "search", "search-lean", "search-lr"}
    made.write(tmp_path / "report")


def test_evaluation_is_greedy_and_changes_nothing_that_is_learned(tmp_path):
    settings = {"env": "AdaptChain", "env_params": {"length": 3, "max_steps_in_episode": 20}}
    settings |= {"total_steps": 300, "seeds": 2, "lr": 0.01, "log_points": 10}
    plain = sweep.run(ipg, **settings, out=tmp_path / "plain")
    watched = sweep.run(ipg, **settings, eval_episodes=3, out=tmp_path / "watched")
    assert watched.summary[list(plain.summary)].equals(plain.summary)
    assert (watched.summary["eval_return_final"] == 10).all()
    assert (plain.summary["final_return"] < 10).all()
    np.testing.assert_allclose(
        watched.summary["eval_return_auc"], watched.curves["eval_return"].mean(1)
    )
    with pytest.raises(sweep.UsageError, match="--eval-episodes was 3"):
        sweep.run(ipg, **settings, out=watched.path, resume=True)


@pytest.mark.slow
def test_the_manuals_optuna_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[1] / "docs" / "sweeps.md").read_text()
    (block,) = (x for x in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "optuna" in x)
    exec(block, names := {})
    study, run = names["study"], names["run"]
    assert len([line for line in block.splitlines() if line]) <= 10 and len(study.trials) == 48
    assert study.trials[-1].params == json.loads(json.dumps(run.swept(15)))
    assert study.trials[-1].value == run.summary["episodes"][run.rows(15)].mean()


def test_the_defaults_are_a_trial_and_win_unless_they_are_clearly_beaten(tmp_path):
    flags = f"{SHORT_CHAIN} --lr 0 --search 3 --sweep lean="
    worse = train(tmp_path / "worse", f"{flags}-1,0,0.1")
    assert worse.swept(0) == {"lean": 1} and worse.search["winner"].tolist() == [1, 0, 0, 0]
    assert train(tmp_path / "better", f"{flags}0,1.001,9").swept(0) == {"lean": 9}
    assert train(tmp_path / "alike", f"{flags}-1,0,1.001").swept(0) == {"lean": 1}


def test_a_trial_whose_first_episode_goes_on_is_ranked_by_what_it_has_earned(tmp_path):
    (tmp_path / "ledge.py").write_text(
        "from tests.probes import OneState, Params\n"
        "class Ledge(OneState):\n"
        "    default_params = Params(max_steps_in_episode=150)\n"
        "    def step_env(self, key, state, action, params):\n"
        "        return *super().step_env(key, state, action, params)[:3], action == 0, {}\n"
    )
    run = train(
        tmp_path / "run",
        f"--env {tmp_path}/ledge.py:Ledge --lr 0 --search 4 --sweep lean=-1,0,0.5,50",
    )
    assert run.swept(0) == {"lean": 50} and not run.search["failed"].any()


def test_a_searched_setting_may_have_the_name_of_a_column(tmp_path):
    run = sweep.run(
        lambda obs, key, steps=1: 1,
        **CHAIN,
        env="AdaptChain",
        total_steps=90,
        search=2,
        sweep={"steps": [2, 3]},
        out=tmp_path,
    )
    assert run.search["config.steps"].tolist() == [1, 2, 3]
    assert "search-config.steps" in report.compare([run]).figures


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lr,lean\n0.1,2\n,\n,\n", [{"lr": "0.1", "lean": "2"}]),
        ("lr\n0,1\n0,25\n", [{"lr": "0.1"}, {"lr": "0.25"}]),
        (",lr\n0,0.1\n", [{"lr": "0.1"}]),
        ("lr,lean\n#N/A,2\n", [{"lr": "#N/A", "lean": "2"}]),
        ("My cells\nTotal steps;lr\n100.000;0,5\n", [{"total_steps": "100000", "lr": "0.5"}]),
    ],
)
def test_cells_as_a_spreadsheet_saves_them(tmp_path, text, expected):
    (tmp_path / "a.csv").write_text(text)
    assert cells.listed(tmp_path / "a.csv", ["lr", "total_steps"]) == expected


def test_ambiguous_steps_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("total_steps;lean\n100.000;1\n")
    assert "line 2: 100.000 is ambiguous" in refusal(command, f"--cells {tmp_path}/a.csv")


def test_evaluation_says_when_it_cuts_and_ignores_the_log_points(tmp_path, capsys):
    whole = train(
        tmp_path / "whole", "--env tests.probes:Marathon --eval-episodes 1 --total-steps 2"
    )
    assert whole.summary["eval_return_final"][0] == 15_000 and "cut" not in capsys.readouterr().out
    train(tmp_path / "cut", "--lean -50 --lr 0 --eval-episodes 1 --total-steps 2")
    assert "evaluation cut episodes at 10,000 steps" in capsys.readouterr().out
    few, many = (
        train(tmp_path / n, f"{SHORT_CHAIN} --eval-episodes 2 --log-points {n}")
        for n in ("3", "50")
    )
    assert few.summary.equals(many.summary)


def test_a_search_can_go_by_episodes(tmp_path):
    ranges = {"sweep": {"lean": [-50.0, 50.0]}, "search": 3, "search_metric": "episodes"}
    run = sweep.run(toy, env_params={"length": 3}, lr=0, **ranges, out=tmp_path)
    assert run.cells[0]["lean"] == 50
