"""A run that starts from another acts as that one did, or is refused."""

import jax
import numpy as np
import pytest

import sweep
from algos import ipg, ppo, ppo_gae

pytestmark = pytest.mark.slow
VALVE = {"env": "tests.probes:Valve", "log_points": 1}
FROZEN = {"lr": 0, "total_steps": 512}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    own = {"hidden_size": 16, "total_steps": 10_240, "gamma": 0.5, "init_std": 0.1}
    return sweep.run(ppo_gae, **VALVE, **own, out=tmp_path_factory.mktemp("parent"))


def actions(run, cell=0):
    policy, keys = run.policy(cell=cell), jax.random.split(jax.random.key(5), 500)
    return jax.jit(jax.vmap(lambda key: policy(policy.task.reset(key).obs, key)))(keys)


def test_it_takes_the_network_and_names_what_else_differs(parent, tmp_path, capsys):
    child = sweep.run(ppo_gae, **VALVE, **FROZEN, init_from=parent.path, out=tmp_path)
    notes = capsys.readouterr().err
    assert "taken from the parent: hidden_size=16\n" in notes and "gamma=0.5" in notes
    assert "fitted" not in notes and child.cells[0]["gamma"] == ppo_gae.Config.gamma
    jax.tree.map(np.testing.assert_array_equal, *(x.policy().state.params for x in (parent, child)))


@pytest.mark.parametrize(
    "change", [{"env_params": {"limit": 2}}, {"activation": "relu", "norm_obs": False}]
)
def test_weights_that_would_act_otherwise_are_fitted(parent, tmp_path, optimised, change):
    child = sweep.run(ppo_gae, **VALVE, **FROZEN, **change, init_from=parent.path, out=tmp_path)
    assert abs(actions(child) - actions(parent)).mean() < 0.03


def test_a_file_with_plain_moments_takes_them_from_a_sample(parent, tmp_path, optimised):
    child = sweep.run(ppo, **VALVE, **FROZEN, init_from=parent.path, out=tmp_path)
    assert abs(actions(child) - actions(parent)).mean() < 0.03
    assert child.policy().state.obs_moments.seen > 8192


def test_what_cannot_be_fitted_is_refused(parent, tmp_path):
    with pytest.raises(sweep.UsageError, match="cannot act as its parent, which had .*env_params"):
        sweep.run(
            ppo_gae,
            **VALVE,
            **FROZEN,
            env_params={"limit": 0.05},
            init_from=parent.path,
            out=tmp_path,
        )


@pytest.mark.parametrize(
    ("name", "module"),
    [("format-2-continuous", ppo_gae), ("format-3-continuous", ppo_gae), ("format-1", ipg)]
    + [("format-4-ppo", ppo_gae)],
)
def test_a_run_of_an_earlier_release_is_a_parent(released, tmp_path, optimised, name, module):
    old = sweep.load(released / name)
    cell = len(old.cells) - 1
    child = sweep.run(
        module, env=old.cells[0]["env"], **FROZEN, init_from=old.path, init_cell=cell, out=tmp_path
    )
    assert abs(actions(child) - actions(old, cell)).mean() < 0.1
