"""Tables and sizes as people type them."""

import pytest

import sweep
from algos import ppo_gae
from sweep.store import tables
from sweep.train import cells


@pytest.mark.parametrize("text", ["lr\n0.1\n  \n0.2\n", "lr,clip\n0.1,\n,\n0.2,\n,\n,\n"])
def test_a_blank_row_of_a_table_is_no_cell(tmp_path, text):
    (file := tmp_path / "cells.csv").write_text(text)
    assert cells.listed(file, ["lr", "clip"]) == [{"lr": "0.1"}, {"lr": "0.2"}]


def test_a_mark_for_thousands_in_a_table_of_one_column_is_refused(tmp_path):
    (file := tmp_path / "cells.csv").write_text("total_steps\n100.000\n")
    with pytest.raises(sweep.UsageError, match="100.000 is ambiguous"):
        sweep.run(ppo_gae, cells=file, out=tmp_path / "run")


def test_a_comma_in_a_heading_does_not_hide_the_semicolons(tmp_path):
    (file := tmp_path / "low.csv").write_text("task;low;high;source (paper, table)\nA;0,5;2;x, 3")
    found = tables.read(file, ["task", "low", "high"], ["low", "high"])
    assert found.to_numpy().tolist() == [["A", 0.5, 2]]


def test_a_network_that_no_memory_holds_is_refused_before_it_compiles(tmp_path):
    with pytest.raises(sweep.UsageError, match="one run needs .* GB"):
        sweep.run(ppo_gae, hidden_size=1e6, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
