"""`sweep.report`, on folders whose scores are chosen by the test."""

import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from PIL import Image

from sweep import UsageError, report
from sweep.report import aggregate, figures, plots, stats
from sweep.store import files
from sweep.store.manifest import Block, Manifest
from tests.commands import refusal

NAN = float("nan")


def make_folder(path, scores, swept=None, first_seed=0, code="a", diverged=0, **settings):
    """A finished run whose `auc` is `scores` [cells, seeds], with three flat points a curve."""
    scores, swept = np.atleast_2d(np.array(scores, float)), swept or {}
    cells, seeds = [], scores.shape[1]
    for index in range(len(scores)):
        cell = {"env": "Chain", "env_params": {}, "continuing": False, "steps_run": 30}
        cell |= {"total_steps": 30, "updates": 30, "env_scores": [], **settings}
        for name, values in swept.items():
            if name == "penalty":
                cell["env_params"] = {name: values[index]}
            else:
                cell[name] = values[index]
        cells.append(cell)
    block = Block(list(range(len(cells))), first_seed, seeds, code, "checkpoint/all")
    Manifest(
        path=path,
        algorithm="toy",
        finished=True,
        seeds=seeds,
        first_seed=first_seed,
        log_points=3,
        swept=list(swept),
        env_defaults={c["env"]: {"penalty": 0.5} if c["env_params"] else {} for c in cells},
        blocks=[block],
        cells=cells,
    ).write()
    columns = {"episodes": 1, "diverged": diverged}
    columns |= {"auc": scores, "final_return": 2 * scores}
    columns["stuck"] = 1 * np.isnan(scores) * (1 - np.array(diverged))
    columns = {name: np.broadcast_to(x, scores.shape).ravel() for name, x in columns.items()}
    files.write_arrays(path / "scores.npz", columns)
    flat = np.repeat(scores.reshape(-1, 1), 3, axis=1)
    curves = {"return": flat, "mean_reward": flat, "loss": -flat}
    curves["steps"] = np.broadcast_to(np.arange(1, 4) * cells[0]["steps_run"] // 3, flat.shape)
    files.write_arrays(path / "curves.npz", curves)
    return path


def table_of(*paths, **options):
    return report.compare(paths, **options).table


def test_statistics_by_hand(tmp_path):
    base = make_folder(tmp_path / "base", [1, 2, 3, 4])
    new = make_folder(tmp_path / "new", [0, 2, 3, 4, 5, 6, 7, 101], code="b")
    table = table_of(base, new)
    assert table["mean"].tolist() == [2.5, 16] and table["iqm"].tolist() == [2.5, 4.5]
    np.testing.assert_equal(table["p_improvement"].to_numpy(), [NAN, (1.5 + 2.5 + 3.5 + 16) / 32])


def test_intervals_agree_with_scipy_and_few_seeds_are_flagged(tmp_path):
    scores = np.random.default_rng(1).exponential(size=20)
    for count in (3, 20):
        made = report.compare([make_folder(tmp_path / str(count), scores[:count])])
        expected = scipy.stats.ttest_1samp(scores[:count], 0).confidence_interval()
        assert made.table[["low", "high"]].values[0] == pytest.approx(expected)
        assert (stats.TOO_FEW in made.notes) == (count == 3)


def test_a_job_array_merges_and_no_seed_counts_twice(tmp_path):
    late = make_folder(tmp_path / "job-10", [3, 4, 5], first_seed=2)
    early = make_folder(tmp_path / "job-11", [1, 2, 3])
    made = report.compare([late, early, early])
    assert made.table[["method", "seeds", "mean"]].values.tolist() == [["job", 5, 3]]
    assert made.curves["mean"].tolist() == [3] * 3 and "repeats 4 run(s)" in made.notes[-1]


def test_a_grid_widened_into_a_second_folder_is_one_method(tmp_path):
    first = make_folder(tmp_path / "grid-1", [[1, 1], [2, 2]], {"lr": [1.0, 2.0]})
    second = make_folder(tmp_path / "grid-2", [[5, 6]], {"lr": [3.0]})
    assert table_of(first, second)[["settings", "best_of", "mean"]].values.tolist() == [
        ["lr=3", 3, 6]
    ]


def test_two_spellings_of_a_path_are_one_task(tmp_path):
    a = make_folder(tmp_path / "a", [1], env="study/env.py:E")
    b = make_folder(tmp_path / "b", [2], env="./study/env.py:E", code="b")
    assert table_of(a, b)["task"].tolist() == ["E"] * 2


def test_only_equal_steps_are_compared(tmp_path):
    paths = [make_folder(tmp_path / str(n), [n], total_steps=n, code=str(n)) for n in (30, 60)]
    made = report.compare(paths)
    assert made.table["task"].tolist() == ["Chain total_steps=30", "Chain total_steps=60"]
    assert made.table["p_improvement"].isna().all() and made.aggregate.empty


def test_other_code_or_settings_are_other_methods_with_their_own_labels(tmp_path):
    paths = [
        make_folder(tmp_path / "a" / "run", [1]),
        make_folder(tmp_path / "b" / "run", [1], code="b"),
        make_folder(tmp_path / "array" / "0", [1], lr=0.1),
        make_folder(tmp_path / "array" / "1", [1], lr=0.1, first_seed=1),
    ]
    assert report.compare(paths).methods == [*map(str, paths[:2]), "array"]


def test_folders_that_read_other_data_stay_apart(tmp_path):
    paths = [make_folder(tmp_path / f"job-{seed}", [1], first_seed=seed) for seed in range(3)]
    for manifest, content in zip(map(Manifest.read, paths), "aab", strict=True):
        manifest.data = {"/data/prices.csv": content}
        manifest.write()
    assert table_of(*paths)["seeds"].tolist() == [2, 1]


def test_the_best_cell_is_picked_on_some_seeds_and_scored_on_the_others(tmp_path):
    path = make_folder(tmp_path, [[1, 1, 50, 50], [2, 2, 0, 1]], {"lr": [1.0, 2.0]})
    made = report.compare([path])
    (row,) = made.table.itertuples()
    assert (row.settings, row.seeds, row.mean, row.best_of) == ("lr=2", 2, 0.5, 2)
    assert made.curves["mean"].tolist() == [0.5] * 3
    assert "picked on half the seeds" in made.captions["curves"]
    assert not made.figures["curves"].get_supxlabel()


@pytest.mark.parametrize("lower_is_better", [False, True])
def test_a_diverged_cell_loses_to_a_poor_stable_one(tmp_path, lower_is_better):
    scores = np.array([[90, 90, 90, 90], [1, 2, 1, 2]]) * (-1 if lower_is_better else 1)
    path = make_folder(tmp_path, scores, {"lr": [9.0, 1.0]}, diverged=[[1], [0]])
    (row,) = table_of(path, lower_is_better=lower_is_better).itertuples()
    assert (row.settings, row.diverged, row.diverged_in_sweep) == ("lr=1", 0, 4)


def test_any_logged_metric_may_score_and_be_drawn(tmp_path):
    path = make_folder(tmp_path, [[1, 1], [2, 2]], {"lr": [1.0, 2.0]})
    assert table_of(path, metric="loss")["mean"].tolist() == [-1]
    made = report.compare([path], metric="loss", lower_is_better=True, diagnostics=["mean_reward"])
    assert made.table["mean"].tolist() == [-2] and made.diagnostics["mean"].tolist() == [2] * 3
    assert "diagnostic-mean_reward" in made.figures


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
    points = report.compare([swept]).sensitivity
    assert points[["field", "task", "value", "mean"]].values.tolist() == [
        ["penalty", "Chain", 0, 9],
        ["penalty", "Chain", 0.5, 2],
        ["lr", "Chain penalty=0.0", 1, 9],
        ["lr", "Chain penalty=0.0", 2, 8],
        ["lr", "Chain penalty=0.5", 1, 1],
        ["lr", "Chain penalty=0.5", 2, 2],
    ]


def test_runs_with_no_score_lead_the_row_and_borrow_none(tmp_path):
    base = make_folder(tmp_path / "base", [1, 1])
    flaky = make_folder(
        tmp_path / "flaky", [500] * 2 + [NAN] * 14, code="b", diverged=[0] * 2 + [1] * 14
    )
    made = report.compare([base, flaky])
    names = ["mean", "iqm", "scored_mean", "diverged", "p_improvement"]
    assert made.table.iloc[1][names].tolist() == [-np.inf, -np.inf, 500, 14, 0.125]
    assert all("14 of 16 failed; the rest" in text for text in (made.latex, str(made)))
    assert table_of(flaky, metric="episodes")["mean"].tolist() == [1]


@pytest.mark.parametrize("seed", range(6))
def test_a_score_ignores_its_rivals_and_a_failure_never_improves_it(tmp_path, seed):
    rng, sign, tasks = np.random.default_rng(seed), (-1) ** seed, {"env": ["A", "B"]}
    scores = np.where(rng.random((2, 2, 8)) < 0.03 * seed, NAN, rng.normal(size=(2, 2, 8)))
    (scale := tmp_path / "scale.csv").write_text("task,low,high\nA,0,1\nB,-1,1")
    worse = scores[0].copy()
    worse[rng.integers(2), np.nanargmin(sign * worse[0]) if seed < 3 else rng.integers(8)] = NAN
    ours, failing, rival = (
        make_folder(tmp_path / name, own, tasks, code=name)
        for name, own in zip("abc", (scores[0], worse, scores[1]), strict=True)
    )
    made = report.compare([rival, ours, failing], lower_is_better=sign < 0, reference=scale)
    table = made.table.set_index("method")[["mean", "iqm", "p_improvement"]] * [sign, sign, 1]
    alone = table_of(ours, lower_is_better=sign < 0)[["mean", "iqm"]] * sign
    np.testing.assert_allclose(table.loc["a"].values[:, :2], alone, rtol=1e-12)
    assert (table.loc["b"].values <= table.loc["a"].values + 1e-12).all()
    across = made.aggregate.pivot(index="method", columns="statistic", values="value")
    across["optimality_gap"] *= -1
    assert (across.loc["b"] <= across.loc["a"] + 1e-12).all()
    if seed == 5:
        made.write(tmp_path / "report")


@pytest.mark.parametrize(
    ("scores", "picked"),
    [
        ([[0, 0, 0, 0], [9.4, NAN, 9.4, 9.4]], 1),
        ([[499] * 4, [500, NAN, 500, 500]], 0),
        ([[-201] * 4, [-200, NAN, -200, -200]], 0),
    ],
)
def test_a_failure_while_picking_is_weighed_and_counted(tmp_path, scores, picked):
    path = make_folder(tmp_path, scores, {"lr": [1.0, 2.0]}, diverged=1 * np.isnan(scores))
    made = report.compare([path])
    assert made.table[["cell", "diverged_in_sweep"]].values.tolist() == [[picked, 1]]
    assert any("1 more run(s) failed" in note for note in made.notes)


def test_a_task_on_which_all_are_perfect_has_no_normalised_score(tmp_path):
    made = report.compare([make_folder(tmp_path, [[5, 5], [7, 7]], {"env": ["A", "B"]})])
    assert made.aggregate.empty and any("left out of aggregates: A, B" in x for x in made.notes)


def test_latex_is_ascii_and_explains_only_its_own_columns(tmp_path):
    runs = {"λ≥1": make_folder(tmp_path / "a", [1]), "[基]": make_folder(tmp_path / "b", [2])}
    text = report.compare(runs).latex
    assert text.isascii() and r"\geq" in text and "U+57FA" in text and "P(improves)" not in text


def test_aggregates_by_hand(tmp_path):
    tasks = {"env": ["A", "B", "C"]}
    base = make_folder(tmp_path / "base", [[0, 2, 4, 6], [10, 10, 30, 30], [1, 1, 1, 1]], tasks)
    new = make_folder(
        tmp_path / "new", [[4, 4, 8, 20], [0, 10, 20, 30], [2, 2, 2, 2]], tasks, code="b"
    )
    (reference := tmp_path / "scale.csv").write_text("task;low;high\nA;0;10\nB;0;100\nC;0.5;2.5\n")
    made = report.compare([base, new], reference=reference)
    values = made.aggregate.query("method == 'new'").set_index("statistic")["value"]
    # Normalised: 0.4 0.4 0.8 2, then 0 0.1 0.2 0.3, then 0.75 four times.
    assert values.to_dict() == pytest.approx(
        {
            "iqm": (0.3 + 0.4 + 0.4 + 3 * 0.75) / 6,
            "median": 0.75,
            "mean": (0.9 + 0.15 + 0.75) / 3,
            "optimality_gap": 1 - (2.6 + 0.6 + 3) / 12,
            "p_improvement": (13 / 16 + 6 / 16 + 1) / 3,
        }
    )
    profile = made.profiles.query("method == 'new' and 0.45 < threshold < 0.7")
    assert profile["value"].tolist() == pytest.approx([0.5] * len(profile))
    assert not any("lowest and highest" in note for note in made.notes)
    assert any("lowest and highest" in note for note in report.compare([base, new]).notes)
    reference.write_text("task,low,high\nA,0,1\n")
    words = [str(base), "--reference", str(reference), "--out", str(tmp_path / "out")]
    assert "has no row for the task B" in refusal(report.main, words)


def test_the_bootstrap_is_stratified():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(2, 50)) + [[0], [100]]
    found = aggregate.bootstrap(aggregate.estimates, list(scores))
    assert found["value"][0] == pytest.approx(scipy.stats.trim_mean(scores.ravel(), 0.25))
    width = 2 * 1.96 * np.sqrt(scores.var(1).sum() / 50) / 2
    assert found["high"][2] - found["low"][2] == pytest.approx(width, 0.1)


@pytest.mark.parametrize(
    "text",
    [
        "task,low,high\nA,1.125,2\n",
        "\ufefftask;low;high\r\nA;1,125;2\r\n;;\r\n",
        "task;low;high\nA;1.125;2.0",
        "sep=;\nScores of each task\n\n;task;low;high\n0;A;1,125;2",
        'task,low,high\nA,"1,1250",2',
        "high\tnote\ttask\tlow\n2\tmine\tA\t1.125",
        'Task, Low, HIGH\n\n"A", 1.125, 2e0\n',
    ],
)
def test_a_reference_reads_the_same_however_it_was_saved(tmp_path, text):
    (file := tmp_path / "scale.csv").write_bytes(text.encode())
    assert aggregate.read_reference(file) == {"A": (1.125, 2)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("task;low;high\nA;22;1.250", "line 2: 1.250 is ambiguous"),
        ("task;low;high\nA;#N/A;2", "line 2: low is '#N/A'"),
        ("task,low\nA,1", "no column high"),
        ("task,low,high\nA,1,1", "line 2 needs two different numbers"),
        ("task,low,high\nA,1,2\nA,1,3", "line 3 repeats A"),
        ("task,low,high\nA,0,5,2", "more values"),
        ("", "scale.csv is damaged"),
    ],
)
def test_a_reference_that_cannot_be_read_names_the_cause(tmp_path, text, cause):
    (file := tmp_path / "scale.csv").write_text(text)
    with pytest.raises(UsageError, match=cause):
        aggregate.read_reference(file)


def test_labels_join_folders_and_an_existing_path_is_never_split(tmp_path):
    a, b = (make_folder(tmp_path / n, [1], first_seed=i, code=n) for i, n in enumerate("ab"))
    odd = shutil.copytree(a, tmp_path / "lr=3")
    report.main([f"G&E_1={a}", f"G&E_1={b}", str(odd), "--out", str(tmp_path / "out")])
    table = pd.read_csv(tmp_path / "out" / "table.csv")
    assert table[["method", "seeds"]].values.tolist() == [["G&E_1", 2], ["lr=3", 1]]
    assert r"Task & G\&E\_1 & lr=3 \\" in (tmp_path / "out" / "table.tex").read_text()


def test_a_reused_folder_holds_only_the_new_report_and_the_users_files(tmp_path):
    grid = {"lr": [1.0, 1.0, 2.0, 2.0], "gamma": [0.5, 0.9, 0.5, 0.9]}
    made = report.compare([make_folder(tmp_path / "grid", [[1], [2], [3], [4]], grid)])
    assert made.heatmaps[["x", "y", "mean"]].values.tolist()[1] == [1, 0.9, 2]
    made.write(out := tmp_path / "out")
    assert (out / "heatmap-lr-gamma.pdf").exists()
    (out / "notes.txt").touch()
    report.compare([make_folder(tmp_path / "plain", [1])]).write(out)
    assert {path.stem for path in out.glob("[!.]*")} == {"table", "curves", "captions", "notes"}


def test_a_report_loses_nothing_that_the_user_wrote_or_changed(tmp_path):
    made, out = report.compare([make_folder(tmp_path / "run", [1])]), tmp_path / "out"
    out.mkdir()
    for name in ("sensitivity-mine.png", "aggregate.csv", "table.csv"):
        (out / name).write_text(name)
    made.write(out)
    (out / "table.tex").write_text("edited")
    made.write(out)
    for name in ("sensitivity-mine.png", "aggregate.csv"):
        assert (out / name).read_text() == name
    kept = {path.name: path.read_text() for path in out.glob("*-kept-*")}
    assert kept == {"table-kept-1.csv": "table.csv", "table-kept-1.tex": "edited"}


def test_a_report_that_fails_leaves_the_last_one_whole(tmp_path, monkeypatch):
    report.compare([make_folder(tmp_path / "old", [1])]).write(out := tmp_path / "out")
    before = {path: path.read_bytes() for path in out.iterdir()}
    monkeypatch.setattr(figures, "curves", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        report.compare([make_folder(tmp_path / "new", [2])]).write(out)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


@pytest.mark.parametrize("row", ["0,10", "10,0"])
@pytest.mark.parametrize(("lower_is_better", "expected"), [(False, 0.2), (True, 0.8)])
def test_a_reference_scores_its_better_end_1(tmp_path, row, lower_is_better, expected):
    run = make_folder(tmp_path / "run", [2, 2], {"penalty": [2.0]})
    (file := tmp_path / "scale.csv").write_text(f"task,low,high\nChain,5,6\nChain penalty=2,{row}")
    made = report.compare([run], reference=file, lower_is_better=lower_is_better)
    assert made.aggregate["value"][0] == pytest.approx(expected)


@pytest.mark.parametrize("values", [[0, 1e-4, 1e-2], [-1, 0, 10], [1e-5, 1e-3, 0.1], [0, 1]])
def test_every_swept_value_has_its_own_place_on_the_axis(values):
    with plots.figure() as (axes,):
        figures._log_axis(axes, np.array(values))
        axes.plot(values, values)
    places = (axes.transScale + axes.transLimits).transform([(x, 0) for x in values])[:, 0]
    assert places[0] >= 0 and places[-1] <= 1 and np.diff(places).min() > 0.1


def test_the_command_writes_every_file_and_names_stay_text(tmp_path, capsys):
    names = ["=1+1", "_a$\\b$", "+nothing"]
    paths = [
        make_folder(tmp_path / names[0], [[1], [4], [2]], {"lr": [0.0, 1e-3, 0.1]}),
        make_folder(tmp_path / names[1], [[-1], [-2]], {"optimizer": ["sgd", "adam"]}),
        make_folder(tmp_path / names[2], [NAN, NAN], diverged=1),
    ]
    out = tmp_path / "out"
    report.main([*map(str, paths), "--out", str(out), "--metric", "final_return"])
    printed = capsys.readouterr().out
    assert all(name in printed for name in names) and "with one seed" in printed
    drawn = {f"{name}.{kind}" for name in ("curves", "sensitivity-lr") for kind in ("png", "pdf")}
    tables = {"table.csv", "table.tex", "curves.csv", "sensitivity.csv", "captions.txt"}
    assert {path.name for path in out.glob("[!.]*")} == drawn | tables
    assert (out / "curves.pdf").read_bytes().startswith(b"%PDF")
    assert np.asarray(Image.open(out / "sensitivity-lr.png")).std() > 0
    table = pd.read_csv(out / "table.csv")
    ablated = [f"{names[1]} optimizer={name}" for name in ("sgd", "adam")]
    assert table["method"].tolist() == ["'=1+1", *ablated, "'+nothing"]
    np.testing.assert_equal(table["mean"].to_numpy(), [8, -2, -4, -np.inf])


def test_mistakes(tmp_path):
    run = str(make_folder(tmp_path / "run", [1]))
    assert "RUN" in refusal(report.main, [])
    assert "is not a run folder" in refusal(report.main, [str(tmp_path)])
    assert "would be overwritten" in refusal(report.main, [run, "--out", run])
    assert "--metric" in refusal(report.main, [run, "--metric", "best"])
    assert "cannot write" in refusal(report.main, [run, "--out", f"{run}/config.json"])


def test_one_label_never_pools_two_algorithms(tmp_path):
    make_folder(tmp_path / "twins", [1, 2], twins=2)
    make_folder(tmp_path / "paper", [3, 4], first_seed=2, code="b", keep_near=0.98)
    make_folder(tmp_path / "edited", [3, 4], first_seed=2, code="b", twins=2)
    with pytest.raises(UsageError, match="share the label IAE, but are different algorithms"):
        report.compare({"IAE": [tmp_path / "twins", tmp_path / "paper"]})
    assert len(report.compare([tmp_path / "twins", tmp_path / "paper"]).methods) == 2
    pooled = report.compare({"IAE": [tmp_path / "twins", tmp_path / "edited"]})
    assert "share the label IAE, though their code" in repr(pooled)
