"""What earlier releases wrote must go on working: their run folders, and their algorithm files."""

import importlib
import json
import re
import runpy
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import sweep
from sweep import finish, report
from sweep.play import cli as play
from sweep.store import migration
from sweep.train.options import Running
from tests.commands import refusal, train

PPO = "--total-steps 2560 --hidden-size 4 --hidden-layers 1 --num-steps 16 --lr 0.01"
FLAGS = {
    "ipg": "--policy linear --total-steps 2000 --lr 0.003",
    "ppo_gae": PPO,
    "ppo_iae": f"{PPO} --pair-width 2",
}
SLOW_FORMAT_3 = [
    pytest.param(x, marks=pytest.mark.slow) for x in ("grid", "continuous", "memory", "iae")
]
FORMAT_2 = ["grid", "continuous", "memory", "iae-td", "iae-paper"]
NAMES = ["ipg", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ppo_gae", "ppo_iae"))]


def resume(name, folder, more=""):
    flags = f"--env CartPole-v0 --seeds 2 --log-points 10 {FLAGS[name]} --resume {more}"
    return train(folder, flags, importlib.import_module(f"algos.{name}"))


def assert_as_exported(run, folder, rtol=1e-6):
    exported = pd.read_csv(folder / "summary.csv")
    pd.testing.assert_frame_equal(run.summary[list(exported)], exported, rtol=rtol)


def test_it_loads_as_the_docs_show(released):
    names = {}
    text = (Path(__file__).parents[1] / "docs" / "run-folder.md").read_text()
    example = re.findall(r"```python\n(.*?)```", text, re.DOTALL)[0]
    exec(example.replace('"runs/ipg"', repr(str(released / "format-1"))), names)
    run = names["run"]
    assert run.config["format_version"] == 1 and run.curves["return"].shape == (8, 10)
    assert run.summary["auc"].to_numpy() == pytest.approx(run.curves["return"].mean(1))
    assert names["action"] in (0, 1) and names["policy"].config.lr == 0.003


def test_it_reports(released, tmp_path):
    report.main([str(released / "format-1"), "--out", str(tmp_path)])
    (row,) = pd.read_csv(tmp_path / "table.csv").itertuples()
    assert row.settings == "lr=0.003"
    assert row.mean == pytest.approx(sweep.load(released / "format-1").summary["auc"][-2:].mean())


def test_its_trained_policy_plays_far_better_than_chance(released, capsys):
    seed = (
        sweep.load(released / "format-1")
        .summary.query("lr > 0")
        .set_index("seed")["final_return"]
        .idxmax()
    )
    play.main([str(released / "format-1"), "--cell", "1", "--seed", str(seed), "--no-gif"])
    assert float(re.search(r"return (\S+)", capsys.readouterr().out)[1]) > 50  # chance is 22


@pytest.mark.parametrize("name", NAMES)
def test_format_1_loads_reports_plays_and_finishes(released, name, tmp_path, capsys):
    done, begun = (
        shutil.copytree(released / f"format-1-{name}-{state}", tmp_path / state)
        for state in ("finished", "unfinished")
    )
    whole, part = sweep.load(done), sweep.load(begun)
    points = part.curves["steps"].shape[1]
    assert part.partial and 0 < points < 10
    np.testing.assert_array_equal(part.curves["return"], whole.curves["return"][:, :points])
    both = report.compare({"done": done, "begun": begun})
    assert both.table["mean"][0] == pytest.approx(whole.summary["auc"].mean())
    play.main([str(done), "--no-gif", "--episodes", "4"])

    assert_as_exported(whole, done)
    finish.main([str(begun)])
    resumed = sweep.load(begun)
    assert resumed.config["format_version"] == 6 and resumed.config["began_in_format"] == 1
    pd.testing.assert_frame_equal(resumed.summary, whole.summary, rtol=1e-4)
    play.main([str(begun), "--no-gif", "--episodes", "4"])
    assert "over 4 episode(s)" in capsys.readouterr().out


def test_format_1_keeps_its_clipped_scales():
    library, seen = migration.missing_modules({})["common"], np.array([[1.0, 3.0]])
    moments = library.Moments.start(()).including(seen)
    assert moments.standardise(np.array([4.0, 50.0])).tolist() == pytest.approx([2, 10])
    never = np.zeros((1, 2), bool)
    steps = library.Step(None, None, seen, never, never, None, None, None)
    scale = library.ReturnScale.start(1).including(steps, 0.0)
    assert scale.scale(np.array([4.0, 50.0])).tolist() == pytest.approx([4, 10])


def test_resuming_with_todays_file_names_the_command_that_finishes(released, tmp_path):
    folder = shutil.copytree(released / "format-1-ipg-unfinished", tmp_path / "run")
    assert "python -m sweep.finish" in refusal(resume, "ipg", folder)


@pytest.mark.parametrize("name", ["format-1", "format-2-grid"])
def test_old_scores_outlive_either_the_summary_or_the_checkpoints(released, name, tmp_path):
    edited, slim = (shutil.copytree(released / name, tmp_path / own) for own in "ab")
    table = pd.read_csv(edited / "summary.csv").sort_values("auc").assign(mine="x")
    table.to_csv(edited / "summary.csv", index=False, sep=";", decimal=",")
    assert_as_exported(sweep.load(edited), released / name)
    shutil.rmtree(slim / "checkpoint")
    for title, point in (("", "."), ("My scores\n\n", ",")):
        (slim / "summary.csv").write_text(title + table.to_csv(sep=";", decimal=point))
        assert_as_exported(sweep.load(slim), released / name)
    table[1:].to_csv(slim / "summary.csv", index=False)
    with pytest.raises(sweep.UsageError, match="one row for each setting and seed"):
        sweep.load(slim)


@pytest.mark.parametrize(
    "name",
    [f"format-2-{x}" for x in FORMAT_2]
    + [f"format-3-{x}" for x in ("grid", "continuous", "memory", "iae", "own", "search")]
    + [f"format-4-{x}" for x in ("ppo", "stream", "rule", "uniform")]
    + [f"format-5-{x}" for x in ("ppo", "tested", "drawn", "market")],
)
def test_it_opens_with_its_scores_curves_and_policies(released, name):
    run = sweep.load(folder := released / name)
    assert_as_exported(run, folder)
    np.testing.assert_equal(run.curves, dict(np.load(folder / "curves.npz")))
    policy = run.policy(1, len(run.cells) - 1)
    reset_keys, keys = (jax.random.split(jax.random.key(seed), 32) for seed in (0, 1))

    def first_action(reset_key, key):
        return policy.step(policy.first_carry(), policy.task.reset(reset_key).obs, key)[1]

    expected = json.loads((released / f"{name}-actions.json").read_text())
    found = jax.jit(jax.vmap(first_action))(reset_keys, keys)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMAT_2)
def test_format_2_finishes_as_it_would_have(released, name, tmp_path):
    whole, results = released / f"format-2-{name}", ("checkpoint", "*.csv", "*.npz")
    folder = shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns(*results))
    shutil.copytree(f"{whole}-begun", folder, dirs_exist_ok=True)
    assert sweep.load(folder).partial
    finish.main([str(folder)])
    assert_as_exported(sweep.load(folder), whole, rtol=1e-4)
    play.main([str(folder), "--no-gif", "--episodes", "2", "--greedy"])


def test_format_2_finishes_from_its_copies_and_plays(released, tmp_path):
    folder = shutil.copytree(released / "format-2-unfinished", tmp_path / "run")
    assert sweep.load(folder).partial
    finish.main([str(folder)])
    run = sweep.load(folder)
    expected = pd.read_csv(released / "format-2-summary.csv")
    pd.testing.assert_frame_equal(run.summary, expected, rtol=1e-4)
    assert run.policy(1).state.params["out"]["w"].any()


def test_the_report_says_when_scores_have_two_definitions(released, tmp_path):
    new = resume("ipg", tmp_path)
    notes = report.compare({"old": released / "format-1-ipg-finished", "new": new}).notes
    assert any("two definitions" in note for note in notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["format-2-grid", "format-3-grid", "format-3-continuous", "format-3-memory"]
)
def test_a_copy_of_a_released_file_runs_on_todays_library(released, name, tmp_path):
    old = sweep.load(released / name)
    copied = runpy.run_path(shutil.copy(old.path / "algorithm.py", tmp_path / "mine.py"))
    settings = {field: old.cells[0][field] for field in copied["Config"].field_types()}
    settings |= {"env_params": old.cells[0]["env_params"], "seeds": 2, "log_points": 10}
    run = sweep.run(copied, out=tmp_path / "run", **settings)
    assert np.isfinite(run.summary["auc"]).all() and run.policy()
    if "grid" in name:  # the others use the scales, which have changed
        np.testing.assert_allclose(run.curves["return"], old.curves["return"][:2], rtol=1e-4)


@pytest.mark.parametrize("name", ["own", "search", "grown", "warm", *SLOW_FORMAT_3])
def test_format_3_finishes_as_it_would_have(released, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(released)  # where the warm start's parent is
    whole = sweep.load(released / f"format-3-{name}")
    folder = shutil.copytree(f"{whole.path}-begun", tmp_path / "run")
    finish.main([str(folder)])
    run = sweep.load(folder)
    assert_as_exported(run, whole.path, rtol=1e-4)
    assert_as_exported(run, folder)
    assert name != "search" or run.search["winner"].equals(whole.search["winner"])
    assert not [*folder.glob("shorter-*"), *folder.glob("growing*/config.json")]
    play.main([str(folder), "--no-gif", "--episodes", "2", "--greedy", "--max-steps", "300"])
    assert "over 2 episode(s)" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["rule", pytest.param("ppo", marks=pytest.mark.slow)])
def test_format_4_finishes_as_it_would_have(released, name, tmp_path):
    folder = shutil.copytree(released / f"format-4-{name}-begun", tmp_path / "run")
    assert sweep.load(folder).partial
    finish.main([str(folder)])
    assert_as_exported(sweep.load(folder), released / f"format-4-{name}", rtol=1e-3)


@pytest.mark.parametrize("name", ["market", pytest.param("ppo", marks=pytest.mark.slow)])
def test_format_5_finishes_as_it_would_have(released, name, tmp_path):
    folder = shutil.copytree(released / f"format-5-{name}-begun", tmp_path / "run")
    shutil.copytree(released / "format-5-market-source", tmp_path / "format-5-market-source")
    assert sweep.load(folder).partial
    finish.main([str(folder)])
    assert_as_exported(sweep.load(folder), released / f"format-5-{name}", rtol=1e-3)


def test_format_5_refuses_changed_data(released, tmp_path):
    for name in ("format-5-market-begun", "format-5-market-source"):
        shutil.copytree(released / name, tmp_path / name)
    prices = tmp_path / "format-5-market-source" / "prices.csv"
    prices.write_text(prices.read_text().replace(",1\n", ",100\n"))
    with pytest.raises(sweep.UsageError, match="prices.csv has changed"):
        finish.finish(tmp_path / "format-5-market-begun", Running())


def test_a_finished_run_stands_after_an_upgrade_but_does_not_grow(released, tmp_path, capsys):
    folder = shutil.copytree(released / "format-3-grown", tmp_path / "run")
    copied = runpy.run_path(shutil.copy(folder / "algorithm.py", tmp_path / "mine.py"))
    settings = {"env": "AdaptChain", "env_params": {"length": 3}, "total_steps": 2000}
    settings |= {"log_points": 10, "sweep": {"lr": [0.01, 0.1]}, "out": folder, "resume": True}
    assert_as_exported(sweep.run(copied, **settings, seeds=3), released / "format-3-grown")
    assert "from older code" in capsys.readouterr().err
    with pytest.raises(sweep.UsageError, match="another experiment: common.py"):
        sweep.run(copied, **settings, seeds=4)


@pytest.mark.slow
def test_a_report_keeps_an_old_ppo_iae_apart_from_todays(released, tmp_path):
    old = sweep.load(released / "format-3-iae")
    settings = {name: old.cells[0][name] for name in ("env", "env_params", "total_steps")}
    new = sweep.run(importlib.import_module("algos.ppo_iae"), **settings, out=tmp_path)
    assert old.manifest.algorithm == new.manifest.algorithm
    assert len(report.compare([old, new]).methods) == 2
    with pytest.raises(sweep.UsageError, match="different algorithms"):
        report.compare({"IAE": [old, new]})


def test_an_older_policy_is_tested_on_a_task_whose_module_has_moved(released, tmp_path):
    folder = shutil.copytree(released / "format-5-ppo", tmp_path / "run")
    played = sweep.play(folder, env="Pendulum-continuing", episodes=1, max_steps=50)
    assert np.isfinite(played["return"]).all() and (played["return"] < 0).all()
