"""What differs on an accelerator or a cluster, with the device mocked."""

import os
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import common
import envs
from algos import ppo_gae
from envs.reading import resets
from sweep.store.contract import Algorithm
from sweep.train import devices, program
from sweep.train.options import Running
from tests import toy_algorithm as toy
from tests.commands import SHORT_CHAIN, train, waves


def costly_reset(scale, key, seen=None):
    if seen is not None:
        jax.debug.callback(lambda _: seen.append(1), jax.random.key_data(key))
    settled = jax.lax.fori_loop(0, resets.COSTLY, lambda _, x: x + 1, jax.random.uniform(key, (2,)))
    return {"x": scale * settled, "key": key, "nothing": jnp.zeros(0)}


@pytest.mark.parametrize("chance", [0, 0.05, 0.5, 1])
def test_a_costly_reset_runs_only_where_it_is_needed(chance):
    needed = np.random.default_rng(0).random((4, 16)) < chance
    keys, scales, seen = jax.random.split(jax.random.key(0), (4, 16)), jnp.arange(4.0), []
    old = {"x": -jnp.ones(2), "key": jax.random.key(1), "nothing": jnp.zeros(0)}

    def one(scale, needed, key):
        return resets.reset_if(needed, lambda key: costly_reset(scale, key, seen), key, old)

    def over_lanes(function):
        return jax.jit(jax.vmap(jax.vmap(function, (None, 0, 0))))(scales, needed, keys)

    found = over_lanes(one)
    expected = over_lanes(lambda x, needed, key: common.where(needed, costly_reset(x, key), old))
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), found, expected))
    jax.effects_barrier()
    assert needed.sum() <= len(seen) < needed.sum() + needed.size / resets.TURNS


def test_a_step_of_physics_is_sure_to_run_no_reset_and_all_in_full_precision():
    pytest.importorskip("mujoco_playground")
    task, key = common.Task(*envs.make("playground/CheetahRun")), jax.random.key(0)
    reset, episode = jax.make_jaxpr(task.reset, return_shape=True)(key)
    step = jax.make_jaxpr(task.step)(key, episode, task.any_action)
    assert 100 * resets.operations(step.jaxpr) < resets.operations(reset.jaxpr)
    assert str(reset).count("dot_general[") == str(reset).count("precision=(Precision.HIGHEST") > 0


def test_unrolled_loops_learn_the_same(monkeypatch, float64):
    config = ppo_gae.Config(env="CartPole-v1", num_steps=20, hidden_size=4, hidden_layers=1)

    def one_update():
        update = jax.jit(lambda key: ppo_gae.update(config, ppo_gae.init(config, key))[0].params)
        key = jax.random.key(0)
        return ravel_pytree(update(key))[0], re.findall(
            r"unroll=(\d+)", str(update.trace(key).jaxpr)
        )

    on_cpu, unrolls = one_update()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    on_card, more_unrolls = one_update()
    assert {*unrolls} == {"1"} and {*more_unrolls} == {"1", "4", "16"}
    np.testing.assert_allclose(on_card, on_cpu, atol=1e-10)


def test_a_graph_that_the_driver_cannot_hold_is_not_taken_for_a_large_wave(
    tmp_path, monkeypatch, capsys
):
    advice = "RESOURCE_EXHAUSTED: ran out of memory trying to instantiate command buffer; try this"
    advance = mock.Mock(side_effect=jax.errors.JaxRuntimeError(advice))
    monkeypatch.setattr(program.Program, "advance", advance)
    with pytest.raises(SystemExit):
        train(tmp_path, f"{SHORT_CHAIN} --seeds 64")
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert "MEM_FRACTION" in last_line and advice in last_line
    assert advance.call_count == 1 and not waves(tmp_path)


def test_a_wave_on_a_card_also_fits_in_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    monkeypatch.setattr(devices, "host_budget", lambda: 10**6)
    parts = Algorithm.of(vars(toy)), toy.Config()
    assert 0.9e6 < program.first_wave_size(*parts) * program.state_bytes(*parts) <= 1e6


@pytest.mark.parametrize(
    ("tasks", "gpu", "cards"), [(2, None, [0, 1, 2]), (6, None, None), (2, 0, 0)]
)
def test_a_slurm_task_that_has_its_machine_takes_all_its_cards(monkeypatch, tasks, gpu, cards):
    slurm = {"SLURM_NTASKS": str(tasks), "SLURM_STEP_NUM_NODES": "2"}
    monkeypatch.setattr(os, "environ", slurm | {"CUDA_VISIBLE_DEVICES": "4,5,7"})
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    monkeypatch.setattr(jax.config, "update", mock.Mock())
    devices.join(Running(distributed=True, gpu=gpu))
    assert initialize.call_args.kwargs["local_device_ids"] == cards


def test_a_cache_that_cannot_be_written_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(jax.config, "update", update := mock.Mock())
    (tmp_path / "file").touch()
    devices._use_cache(tmp_path / "file" / "purepg")
    update.assert_not_called()
    devices._use_cache(tmp_path / "purepg")
    update.assert_any_call("jax_compilation_cache_dir", str(tmp_path / "purepg"))


def test_the_note_that_jax_had_started_comes_once(monkeypatch, capsys):
    monkeypatch.setattr(jax.config, "update", mock.Mock(side_effect=RuntimeError))
    unset = jax.config.values | {"jax_num_cpu_devices": -1}
    monkeypatch.setattr(type(jax.config), "values", unset)
    devices._say_it_had_started.cache_clear()
    devices.start()
    devices.start()
    assert capsys.readouterr().err.count("had already started") == 1


def test_a_program_that_holds_an_empty_array_runs_on_several_devices():
    def doubled(times, x):
        return jax.lax.fori_loop(0, times, lambda _, x: x.at[:].set(2 * x), x)

    lanes = program.Lanes(4, lambda runs: runs)
    assert (jax.jit(lanes.spread(doubled))(3, lanes.place(np.ones((4, 3)))) == 8).all()
