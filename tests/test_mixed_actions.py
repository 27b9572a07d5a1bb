"""Actions that are partly discrete and partly continuous."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from scipy import stats

import common
import envs
import sweep
from algos import ipg, ppo, ppo_gae, ppo_gru, ppo_iae, ppo_twins
from envs.reading.actions import actions_of

ORDER, KEY = "tests.worlds:Order", jax.random.key(0)


def test_the_policy_is_a_masked_softmax_times_a_gaussian():
    task = common.Task(*envs.make(ORDER), heads=True)
    outputs, spread = jnp.log(jnp.array([9.0, 1, 3, 1, 1])), common.init_spread(task, 0.2)
    mask = task.mask(task.reset(KEY).obs)
    policy = common.action_distribution(outputs, spread, mask, task.actions.range)
    expected = np.log(0.75) + stats.norm(5, 1).logpdf([4, 7]).sum()
    assert policy.log_prob(jnp.array([2.0, 4, 7])) == pytest.approx(expected, rel=1e-5)
    assert policy.entropy() == pytest.approx(stats.entropy([1, 3]) + 2 * stats.norm.entropy())
    assert policy.mode().tolist() == [2, 5, 5]
    by_noise = jax.vmap(lambda x: common.sample(policy, x))(common.action_noise(KEY, task, (4000,)))
    for actions in (by_noise, policy.sample(seed=KEY, sample_shape=4000)):
        np.testing.assert_allclose(actions.mean(0), [1.75, 5, 5], atol=0.05)
        np.testing.assert_allclose(np.cov(actions.T), np.diag([3 / 16, 1, 1]), atol=0.07)


@pytest.mark.parametrize("seed", range(6))
def test_any_nesting_reaches_the_environment_and_comes_back(seed):
    rng = np.random.default_rng(seed)

    def part():
        if rng.random() < 0.5:
            return spaces.Discrete(int(rng.integers(2, 5)))
        return spaces.Box(-2, 3, tuple(rng.integers(1, 3, rng.integers(3)).tolist()))

    space = spaces.Dict({"z": part(), "a": spaces.Tuple([part(), part()])})
    actions, given = actions_of(space, True, None), space.sample(jax.random.key(seed))
    jax.tree.map(np.testing.assert_allclose, actions.applied(actions.chosen(given)), dict(given))
    assert space.contains(actions.applied(actions.uniform(-jnp.ones(actions.size), None)))


@pytest.mark.parametrize("module", [ipg, ppo_iae])
def test_other_files_point_to_those_that_can(module, tmp_path):
    with pytest.raises(sweep.UsageError, match="partly continuous; use ppo.py, ppo_gae.py"):
        sweep.run(module, env=ORDER, out=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "env"),
    [(ppo_gae, "Order"), (ppo_twins, "TupleOrder"), (ppo_gru, "Order"), (ppo, "TupleOrder")],
)
def test_both_parts_are_learned(module, env, tmp_path, optimised):
    # The reference's defaults are made for half a million steps.
    settings = {"total_steps": 1e5, "lr": 3e-3} if module is ppo else {"total_steps": 5e4}
    run = sweep.run(module, env=f"tests.worlds:{env}", **settings, seeds=2, out=tmp_path)
    assert sweep.play(run, greedy=True)["return"].min() > 2.9
