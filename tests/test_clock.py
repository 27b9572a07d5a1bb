"""A critic that sees how near the time limit is, or the next draw of a parameter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import common
from algos import ppo_gae, ppo_gru, ppo_iae, ppo_twins

KEY = jax.random.key(0)


def played(config, count, module=ppo_gae):
    task = module.make_task(config)

    def step(episode, key):
        return task.step(key, episode, task.any_action)

    keys = jax.random.split(KEY, count)
    return jax.jit(lambda: jax.lax.scan(step, task.reset(KEY), keys)[1])()


@pytest.mark.parametrize("env", ["Wage", "OlderWage"])
def test_the_hand_goes_round_once_in_a_whole_episode(env):
    steps = played(ppo_gae.Config(env=f"tests.worlds:{env}", clock=True), 7)
    np.testing.assert_allclose(3 * steps.obs.privileged_state[:, 0], [0, 1, 2, 0, 1, 2, 0], 1e-6)


def test_an_early_end_sets_it_back():
    steps = played(ppo_gae.Config(env="CartPole-v1", clock=True), 40)
    assert steps.terminated.sum() > 2
    np.testing.assert_allclose(500 * steps.obs.privileged_state[:, 0], steps.age, 1e-6)


def test_it_is_at_zero_just_when_a_parameter_has_been_drawn():
    config = ppo_gae.Config(env="tests.worlds:EndlessWage", env_params={"pay": "3:7@4"}, clock=True)
    pay, hand = played(config, 13).obs.privileged_state.T
    np.testing.assert_array_equal(4 * hand, np.arange(13) % 4)
    np.testing.assert_array_equal(np.diff(pay) != 0, hand[1:] == 0)


@pytest.mark.parametrize("module", [ppo_gae, ppo_twins, ppo_gru, ppo_iae])
def test_who_has_a_clock(module):
    def extra_features(env="Wage", **settings):
        config = module.Config(env=f"tests.worlds:{env}", **{"clock": True} | settings)
        return module.make_task(config).feature_shape[0] - 1

    assert extra_features() == 1
    assert extra_features("EndlessWage") == 0
    assert extra_features(clock=False) == extra_features(privileged=False) == 0
    assert extra_features(bootstrap_limit=True) == 0


def test_the_critic_learns_what_is_left_to_earn_and_the_actor_never_sees_the_time():
    undiscounted = {"gamma": 1.0, "first_gamma": 1.0, "norm_reward": False, "novelty": 0.0}
    small = {"num_steps": 12, "hidden_size": 8, "total_steps": 9600, "lr": 0.01}
    config = ppo_gae.Config(env="tests.worlds:Wage", clock=True, **undiscounted, **small)
    state = common.jit(ppo_gae.train)(config, KEY)[0]
    obs = played(config, 3).obs
    policy, value = ppo_gae.actor_critic(config, state, obs)
    np.testing.assert_allclose(value, [3, 2, 1], atol=0.05)

    in_play = ppo_gae.actor_critic(config, state, obs.public)[0]
    np.testing.assert_array_equal(policy.logits, in_play.logits)
    assert jnp.ptp(policy.logits, axis=0).max() == 0
