import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs
from envs import tabular


def test_switch_stay_has_the_known_value_and_gradient(float64):
    env, params = envs.make("SwitchStay")
    tables, logits = env.tables(params), jnp.zeros((2, 2))
    assert tabular.values(tables, jax.nn.softmax(logits), 0.9)[0] == pytest.approx(4.5, abs=1e-10)
    assert tabular.visitation(tables, jax.nn.softmax(logits), 0.9).sum() == pytest.approx(10)
    gradient = tabular.policy_gradient(tables, jax.nn.softmax, logits, 0.9)
    np.testing.assert_allclose(gradient, [[1.5125, -1.5125], [3.2625, -3.2625]], atol=1e-10)


def test_a_random_walk_leaves_the_chain_after_2550_steps(float64):
    """A walk that reflects at one end takes n·(n + 1) steps to leave by the other."""
    env, params = envs.make("AdaptChain")
    visits = tabular.visitation(env.tables(params), jnp.full((50, 2), 0.5), 1.0)
    assert visits.sum() == pytest.approx(50 * 51)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("AdaptChain", {"length": 4}), ("SwitchStay", {}), ("RiverSwim", {})]
    + [("AccessControl", {"servers": 3, "free_chance": 0.3})]
    + [(name, {}) for name in envs.NAMES if name.startswith("ThreeState")],
)
def test_steps_follow_the_tables(name, overrides):
    env, params = envs.make(name, **overrides)
    tables, keys = env.tables(params), jax.random.split(jax.random.key(0), 20_000)
    assert tables.start[env.reset(keys[0], params)[0]] == 1
    step = jax.jit(jax.vmap(lambda *x: env.step_env(*x, params), (0, None, None)))
    for position, action in itertools.product(range(len(tables.start)), range(2)):
        state = tabular.EnvState(time=jnp.int32(1), position=jnp.int32(position))
        obs, _, reward, terminated, _ = step(keys, state, action)
        seen = np.bincount(obs[~terminated], minlength=len(tables.start)) / len(keys)
        np.testing.assert_allclose(seen, tables.transition[position, action], atol=0.015)
        np.testing.assert_allclose(reward.mean(), tables.reward[position, action], atol=0.03)
