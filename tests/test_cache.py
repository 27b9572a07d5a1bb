"""A lowered program is kept for the next start, and never serves another."""

import os
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from algos import ipg
from sweep.store.contract import Algorithm
from sweep.train import cache, program


@pytest.fixture
def folder(tmp_path, monkeypatch):
    settings = jax.config.values | {"jax_compilation_cache_dir": str(tmp_path)}
    monkeypatch.setattr(type(jax.config), "values", settings)
    monkeypatch.setattr(cache, "_loaded_code", lambda: "code")
    return tmp_path


def lowering(description="doubling"):
    return cache.Lowering(description, ({"x": jax.ShapeDtypeStruct((2,), "float32")},), [0])


def doubling(tree):
    return [2 * tree["x"]]


def keep(function=doubling, description="doubling"):
    own = lowering(description)
    lowered = own.of(function)
    own.keep()
    return lowered


def result(lowered):
    return lowered.compile()({"x": np.float32([1, 2])})[0].tolist()


def test_it_serves_only_the_same_description_and_code(folder, monkeypatch):
    assert lowering().kept() is None
    assert result(keep()) == result(lowering().kept()) == [2, 4]
    assert lowering("tripling").kept() is None
    monkeypatch.setattr(cache, "_loaded_code", lambda: "edited")
    assert lowering().kept() is None
    keep()
    assert len([*folder.glob("purepg-*")]) == 1


def test_a_damaged_one_is_made_again(folder):
    keep()
    (file,) = folder.glob("purepg-*")
    file.write_bytes(file.read_bytes()[:-9])
    assert lowering().kept() is None


def test_one_that_calls_back_runs_but_is_not_kept(folder):
    def calling(tree):
        return [jax.pure_callback(lambda x: 2 * x, tree["x"], tree["x"])]

    assert result(keep(calling)) == [2, 4] and not [*folder.glob("purepg-*")]


def test_one_that_holds_much_data_is_not_kept(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 10)
    assert result(keep()) == [2, 4] and not [*folder.glob("purepg-*")]


def test_an_edit_to_any_loaded_file_changes_the_code(tmp_path, monkeypatch):
    (file := tmp_path / "helper.py").touch()
    monkeypatch.setitem(sys.modules, "helper", type(sys)("helper"))
    sys.modules["helper"].__file__ = str(file)
    before = cache._loaded_code()
    assert cache._loaded_code() == before
    os.utime(file, ns=(0, 1))
    assert cache._loaded_code() != before


def test_a_second_start_lowers_nothing_and_trains_the_same(folder, monkeypatch):
    def sums(**settings):
        config = ipg.Config(env="AdaptChain", **settings)
        compiled = program.Program(Algorithm.of(vars(ipg)), config, 4)
        inputs = compiled.inputs([config] * 4, range(4))
        return compiled.advance(inputs, compiled.init(inputs), 500)[1]["mean_reward"].total

    first = sums()
    monkeypatch.setattr(cache.Lowering, "of", mock.Mock(side_effect=LookupError))
    np.testing.assert_array_equal(sums(), first)
    with pytest.raises(LookupError):
        sums(baseline=True)
