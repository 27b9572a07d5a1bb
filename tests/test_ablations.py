"""Which cells of a sweep a report shows as methods, and what it says of those that it tunes."""

import numpy as np
import pytest

from sweep import UsageError, report
from tests.test_report import make_folder


@pytest.fixture
def ablation(tmp_path):
    """Norms help on A and hurt on B. A step size of 2 is a little better, except on C."""
    grid = {"env": np.repeat(list("ABC"), 4).tolist()}
    grid |= {"norm": [True, True, False, False] * 3, "lr": [1.0, 2.0] * 6}
    scores = [10, 11, 0, 1, -5, -4, 20, 21, 3, 2, 9, 8]
    return make_folder(tmp_path / "ppo", np.repeat(scores, 2).reshape(-1, 2), grid)


def means(made):
    return made.table.groupby("method", sort=False)["mean"].agg(list).to_dict()


def test_a_boolean_makes_two_methods_each_with_its_own_tuning(ablation):
    made = report.compare([ablation])
    assert means(made) == {"ppo norm=True": [11, -4, 3], "ppo norm=False": [1, 21, 9]}
    assert {*made.table["best_of"]} == {2} and "tuned" not in made.latex
    assert made.sensitivity["method"].nunique() == made.aggregate["method"].nunique() == 2


def test_tuning_over_a_boolean_is_said_in_every_table_and_caption(ablation):
    made = report.compare([ablation], tune_over="norm")
    assert means(made) == {"ppo": [11, 21, 9]}
    assert made.table["tuned_over"].tolist() == ["norm=True", "norm=False", "norm=False"]
    assert "21 [4 trials, tuned to norm=False]" in made.latex
    for text in (made.latex, repr(made), *made.captions.values()):
        assert "ppo is tuned over norm" in text


def test_one_setting_serves_all_tasks(ablation):
    made = report.compare([ablation], one_setting=True)
    assert means(made) == {"ppo norm=True": [11, -4, 2], "ppo norm=False": [1, 21, 8]}


def test_a_number_can_be_split_and_cells_selected(ablation, tmp_path):
    baseline = make_folder(tmp_path / "base", [[7], [8]], {"env": ["A", "B"]}, code="b", lr=5.0)
    flags = ["--split-by", "lr", "--where", "norm=no", "env=B,C", "--out", str(tmp_path / "out")]
    report.main([str(ablation), str(baseline), *flags, "--method-names", "ppo lr=1=Slow"])
    assert r"Task & Slow & ppo lr=2 & base \\" in (tmp_path / "out" / "table.tex").read_text()
    made = report.compare([ablation, baseline], where={"lr": 2, "norm": False, "env": "B"})
    assert means(made) == {"ppo": [21], "base": [8]}
    assert means(report.compare([ablation], where={"cell": [0, 5]})) == {"ppo": [10, -4]}


def test_an_environments_parameter_can_be_the_ablation(tmp_path):
    shaped = make_folder(tmp_path / "ppo", [[1], [2]], {"penalty": [0.0, 1.0]})
    made = report.compare([shaped], split_by=["penalty"])
    assert means(made) == {"ppo penalty=0": [1], "ppo penalty=1": [2]}
    assert {*made.table["task"]} == {"Chain"}


def test_unequal_budgets_name_every_task(ablation, tmp_path):
    plain = make_folder(tmp_path / "plain", [[1]] * 3, {"env": list("ABC")}, code="b")
    assert any("budgets differ on A, B, C (" in x for x in report.compare([ablation, plain]).notes)


def test_one_setting_must_have_run_on_every_task(tmp_path):
    cells = make_folder(tmp_path, [[1]] * 4, {"env": list("AABB"), "lr": [1.0, 2.0, 3.0, 4.0]})
    with pytest.raises(UsageError, match="no setting of .* was run on all of its tasks"):
        report.compare([cells], one_setting=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_by": "nrom"}, "--split-by: .* did you mean norm?"),
        ({"split_by": "env"}, "each env is a task"),
        ({"split_by": "norm", "tune_over": "norm"}, "in --split-by too"),
        ({"where": {"lrr": 1}}, "did you mean lr?"),
        ({"where": {"lr": "1,3"}}, "no cell has 3; they have 1, 2"),
        ({"method_names": {"pop": "PPO"}}, "no method pop"),
    ],
)
def test_mistakes(ablation, options, message):
    with pytest.raises(UsageError, match=message):
        report.compare([ablation], **options)
