"""`sweep.report`, on folders whose scores are chosen by the test."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from PIL import Image

from sweep import compare, folder, load, plots, report, report_figures, stats
from sweep.methods import merge
from tests.commands import refusal

NAN = float("nan")


def make_folder(path, scores, swept=None, first_seed=0, code="a", diverged=0, **settings):
    """A finished run whose `auc` is `scores` [cells, seeds], with three flat points a curve."""
    scores, swept = np.atleast_2d(np.array(scores, float)), swept or {}
    cells = []
    for index in range(len(scores)):
        cell = {"env": "Chain", "env_params": {}, "continuing": False, **settings}
        for name, values in swept.items():
            if name == "penalty":
                cell["env_params"] = {name: values[index]}
            else:
                cell[name] = values[index]
        cells.append(cell)
    record = dict.fromkeys(["algorithm", "names", "env_copies", "wave_sizes", "x64"]) | {
        "format_version": 1,
        "finished": True,
        "code": {"algorithm.py": code},
        "seeds": scores.shape[1],
        "first_seed": first_seed,
        "log_points": 3,
        "swept": list(swept),
        "env_defaults": {"Chain": {"penalty": 0.5}} if cells[0]["env_params"] else {},
        "cells": cells,
    }
    folder.write_bytes(path / "config.json", json.dumps(record).encode())
    columns = {"seed": first_seed + np.arange(scores.shape[1]), "episodes": 1, "diverged": diverged}
    columns |= {"auc": scores, "final_return": 2 * scores}
    rows = {name: np.broadcast_to(value, scores.shape).ravel() for name, value in columns.items()}
    pd.DataFrame(rows).to_csv(path / "summary.csv", index=False)
    curves = np.repeat(scores.reshape(-1, 1), 3, axis=1)
    steps = np.broadcast_to([10, 20, 30], curves.shape)
    np.savez(path / "curves.npz", steps=steps, mean_reward=curves, **{"return": curves})
    return path


def methods_of(*paths):
    return merge([load(path) for path in paths], "auc")


def table_of(*paths):
    methods = methods_of(*paths)
    return compare.table(compare.choose_by_task(methods), methods[0])


def test_statistics_by_hand(tmp_path):
    base = make_folder(tmp_path / "base", [1, 2, 3, 4])
    new = make_folder(tmp_path / "new", [0, 2, 3, 4, 5, 6, 7, 101], code="b")
    table = table_of(base, new)
    assert table["mean"].tolist() == [2.5, 16] and table["iqm"].tolist() == [2.5, 4.5]
    np.testing.assert_equal(table["p_improvement"].to_numpy(), [NAN, (1.5 + 2.5 + 3.5 + 16) / 32])


def test_intervals_agree_with_scipy():
    values = np.random.default_rng(1).exponential(size=(1500, 2)) * [1, 10]  # several batches
    mean, low, high = stats.bootstrap_mean(values)
    expected = scipy.stats.bootstrap((values,), np.mean, method="percentile", rng=0)
    for ours, theirs in zip((low, high), expected.confidence_interval, strict=True):
        np.testing.assert_allclose(ours - mean, theirs - mean, rtol=0.1)
    few = values[:5, 0]
    expected = scipy.stats.ttest_1samp(few, 0).confidence_interval()
    assert sum(stats.mean_interval(few)) == pytest.approx(expected.high)


def test_the_bootstrap_skips_what_is_missing():
    values = np.array([[NAN, 5, 1], [NAN, NAN, 3], [NAN, NAN, NAN]])
    expected = ([NAN, 5, 2], [NAN, NAN, 1], [NAN, NAN, 3])
    np.testing.assert_equal(stats.bootstrap_mean(values), expected)


def test_a_job_array_merges_and_no_seed_counts_twice(tmp_path, capsys):
    late = make_folder(tmp_path / "job-10", [3, 4, 5], first_seed=2)
    early = make_folder(tmp_path / "job-11", [1, 2, 3])
    (method,) = methods_of(late, early, early)
    assert method.label == "job" and method.scores.tolist() == [[1, 2, 3, 4, 5]]
    assert method.score_curves(0)[1][:, 0].tolist() == [1, 2, 3, 4, 5]
    assert "repeats 4 seed(s)" in capsys.readouterr().err


def test_other_code_or_settings_are_other_methods_with_their_own_labels(tmp_path):
    paths = [
        make_folder(tmp_path / "a" / "run", [1]),
        make_folder(tmp_path / "b" / "run", [1], code="b"),
        make_folder(tmp_path / "array" / "0", [1], lr=0.1),
        make_folder(tmp_path / "array" / "1", [1], lr=0.1, first_seed=1),
    ]
    assert [method.label for method in methods_of(*paths)] == [*map(str, paths[:2]), "array"]


def test_the_best_cell_is_picked_on_some_seeds_and_scored_on_the_others(tmp_path):
    scores = [[1, 1, 50, 50], [2, 2, 0, 1], [3, NAN, 90, 90]]
    diverged = [[0, 0, 1, 1], [1, 0, 0, 1], [0, 1, 0, 0]]
    scores[0][0] = -1  # what the unscored run counts as
    path = make_folder(tmp_path, scores, {"lr": [1.0, 2.0, 3.0]}, diverged=diverged)
    (row,) = table_of(path).itertuples()
    assert (row.settings, row.seeds, row.mean, row.best_of) == ("lr=2", 2, 0.5, 3)
    assert (row.diverged, row.diverged_in_sweep) == (1, 5)
    assert compare.curves(compare.choose_by_task(methods_of(path)))["mean"].tolist() == [0.5] * 3


def test_each_task_has_its_own_choice_and_comparison(tmp_path):
    grid = {"penalty": [0.0, 0.0, 0.5, 0.5], "lr": [1.0, 2.0, 1.0, 2.0]}
    swept = make_folder(tmp_path / "swept", [[9, 9], [8, 8], [1, 1], [2, 2]], grid)
    default = make_folder(tmp_path / "default", [1, 3, 3, 3])
    elsewhere = make_folder(tmp_path / "elsewhere", [7], env="Other")
    table = table_of(swept, default, elsewhere).fillna({"p_improvement": -1})
    assert table[["task", "method", "cell", "mean", "p_improvement"]].values.tolist() == [
        ["Chain penalty=0.0", "swept", 0, 9, -1],
        ["Chain penalty=0.5", "swept", 3, 2, -1],
        ["Chain penalty=0.5", "default", 0, 2.5, 0.75],
        ["Other", "elsewhere", 0, 7, -1],
    ]
    points = compare.sensitivity(methods_of(swept))
    assert points[["field", "task", "value", "mean"]].values.tolist() == [
        ["penalty", "Chain", 0, 9],
        ["penalty", "Chain", 0.5, 2],
        ["lr", "Chain penalty=0.0", 1, 9],
        ["lr", "Chain penalty=0.0", 2, 8],
        ["lr", "Chain penalty=0.5", 1, 1],
        ["lr", "Chain penalty=0.5", 2, 2],
    ]


def test_unscored_runs_are_counted_and_lose(tmp_path):
    base = make_folder(tmp_path / "base", [1, 1])
    flaky = make_folder(tmp_path / "flaky", [5, NAN, NAN, NAN], code="b", diverged=[0, 1, 1, 0])
    row = table_of(base, flaky).iloc[1]
    assert row[["mean", "diverged", "unscored", "p_improvement"]].tolist() == [5, 2, 3, 0.25]


@pytest.mark.parametrize("values", [[0, 1e-4, 1e-2], [-1, 0, 10], [1e-5, 1e-3, 0.1], [0, 1]])
def test_every_swept_value_has_its_own_place_on_the_axis(values):
    with plots.figure() as (axes,):
        report_figures._log_axis(axes, np.array(values))
        axes.plot(values, values)
    places = (axes.transScale + axes.transLimits).transform([(x, 0) for x in values])[:, 0]
    assert places[0] >= 0 and places[-1] <= 1 and np.diff(places).min() > 0.1


def test_the_command_writes_every_file_and_names_stay_text(tmp_path, capsys):
    names = ["=1+1", "_a$\\b$", "+nothing"]
    paths = [
        make_folder(tmp_path / names[0], [[1, 2], [3, 4], [2, 2]], {"lr": [0.0, 1e-3, 0.1]}),
        make_folder(tmp_path / names[1], [[-1], [-2]], {"optimizer": ["sgd", "adam"]}),
        make_folder(tmp_path / names[2], [NAN, NAN], diverged=1),
    ]
    out = tmp_path / "out"
    report.main([*map(str, paths), "--out", str(out), "--metric", "final_return"])
    printed = capsys.readouterr().out
    assert all(name in printed for name in names) and "with one seed" in printed
    figures = {f"{name}.{kind}" for name in ("curves", "sensitivity-lr") for kind in ("png", "pdf")}
    tables = {"table.csv", "curves.csv", "sensitivity.csv"}
    assert {path.name for path in out.iterdir()} == figures | tables
    assert (out / "curves.pdf").read_bytes().startswith(b"%PDF")
    assert np.asarray(Image.open(out / "sensitivity-lr.png")).std() > 0
    table = pd.read_csv(out / "table.csv")
    assert table["method"].tolist() == ["'=1+1", "_a$\\b$", "'+nothing"]
    np.testing.assert_equal(table["mean"].to_numpy(), [8, -2, NAN])


def test_mistakes(tmp_path):
    run = str(make_folder(tmp_path / "run", [1]))
    assert "RUN" in refusal(report.main, [])
    assert "is not a run folder" in refusal(report.main, [str(tmp_path)])
    assert "would be overwritten" in refusal(report.main, [run, "--out", run])
    assert "--metric" in refusal(report.main, [run, "--metric", "best"])
    assert "--out: cannot write" in refusal(report.main, [run, "--out", f"{run}/curves.npz"])
