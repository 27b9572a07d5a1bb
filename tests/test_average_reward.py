"""Tasks that never end: their exact optimum, and learning that ignores the rewards' offset."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import envs
import sweep
from algos import ipg_average, stream_ac, stream_ipg
from envs import tabular
from experiments.continuing import gradient
from tests.commands import command, refusal


def tables_of(name, **params):
    env, params = envs.make(name, **params)
    return env.tables(params)


def test_access_control_has_its_known_rewards(float64):
    tables = tables_of("AccessControl")
    uniform, accepting = jnp.full((44, 2), 0.5), jnp.tile(jnp.array([0.0, 1.0]), (44, 1))
    found = [tabular.average_reward(tables, policy) for policy in (uniform, accepting)]
    assert [*found, tabular.best_average_reward(tables)] == pytest.approx(
        [1.6982, 2.1814, 2.7476], abs=1e-4
    )


def test_river_swims_optimum_is_the_best_of_all_deterministic_policies(float64):
    tables = tables_of("RiverSwim")
    policies = jax.nn.one_hot(jnp.array([*itertools.product((0, 1), repeat=6)]), 2)
    rewards = jax.vmap(lambda policy: tabular.average_reward(tables, policy))(policies)
    assert rewards[0] == pytest.approx(0.005)
    assert tabular.best_average_reward(tables) == pytest.approx(np.nanmax(rewards))


@pytest.mark.parametrize("name", ["AccessControl", "RiverSwim"])
def test_the_expected_update_becomes_the_exact_gradient_as_the_trace_lengthens(float64, name):
    tables = tables_of(name)
    logits = 0.5 * jax.random.normal(jax.random.key(0), tables.reward.shape)
    exact = gradient.exact(tables, logits)
    errors = [abs(gradient.expected(tables, logits, x) - exact).max() for x in (0.5, 0.9, 0.999999)]
    assert errors[0] > errors[1] > 1000 * errors[2]


def test_the_files_mean_update_is_that_expected_one():
    logits = 0.5 * jax.random.normal(jax.random.key(0), (12, 2))
    config = ipg_average.Config(
        env_params={"servers": 2, "free_chance": 0.3}, beta=0.8, centre_rate=0
    )
    keys = jax.random.split(jax.random.key(1), 64)
    means = jax.jit(jax.vmap(lambda key: gradient.sampled(config, logits, 5000, key)))(keys)
    expected = gradient.expected(tables_of("AccessControl", **config.env_params), logits, 0.8)
    assert abs(expected).max() > 30 * (error := means.std(0) / 8).max()
    assert (abs(means.mean(0) - expected) < 4 * error + 1e-4).all()


@pytest.mark.parametrize("env", ["AccessControl", "Pendulum-continuing"])
@pytest.mark.parametrize("module", [ipg_average, stream_ac, stream_ipg])
def test_a_constant_added_to_every_reward_changes_nothing(float64, module, env):
    @jax.jit
    def learned(offset):
        config = module.Config(
            env=env, env_params={"reward_offset": offset}, total_steps=100, hidden_size=4
        )
        state = module.init(config, jax.random.key(0))
        last = jax.lax.fori_loop(0, 100, lambda _, state: module.update(config, state)[0], state)
        return ravel_pytree(last.params)[0] - ravel_pytree(state.params)[0]

    np.testing.assert_allclose(learned(100.0), moved := learned(0.0), atol=1e-7)
    assert abs(moved).max() > 0.01


def test_an_episodic_task_is_refused():
    assert "has episodes" in refusal(command, "--env CartPole-v1", ipg_average)


@pytest.mark.slow
@pytest.mark.parametrize("module", [ipg_average, stream_ac, stream_ipg])
def test_it_nears_the_optimum_of_access_control(module, tmp_path, optimised):
    """The worst of four seeds does, in the mean over all the ways to pick four of eight."""
    run = sweep.run(module, env="AccessControl", seeds=8, out=tmp_path)
    worst = np.mean([min(four) for four in itertools.combinations(run.summary["final_return"], 4)])
    assert (worst - 1.6982) / (2.7476 - 1.6982) > 0.87


@pytest.mark.slow
def test_every_seed_leaves_the_bank_of_the_river(tmp_path, optimised):
    run = sweep.run(ipg_average, env="RiverSwim", seeds=16, out=tmp_path)
    assert run.summary["final_return"].min() > 0.9 * 0.4286
