"""The online files learn what they should, on every kind of policy and action."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from algos import ac_lambda, ipg, ipg_omega, reinforce
from common import advance
from tests.commands import command, refusal

ONLINE = (ipg, ipg_omega, reinforce, ac_lambda)


def train(module, env, seeds, **settings):
    config = module.Config(env=env, **settings)
    keys = jax.vmap(jax.random.key)(jnp.arange(seeds))
    return jax.jit(jax.vmap(module.train, (None, 0)))(config, keys)


@pytest.mark.parametrize(
    ("module", "settings", "episodes"),
    [
        (ipg, {"gamma": 0.9}, 129.756),
        (ipg_omega, {"gamma": 0.9, "omega": 0.001}, 125.728),
        (reinforce, {"gamma": 0.9}, 121.918),
        (ac_lambda, {"gamma": 0.99, "lam": 0.9, "critic_lr": 0.1}, 195.69),
    ],
)
def test_adapt_chain_matches_an_independent_implementation(module, settings, episodes):
    completed = train(module, "AdaptChain", 32, lr=2**-8, **settings)[1]["episodes"].sum(1)
    assert abs(completed.mean() - episodes) < 4 * completed.std() / 32**0.5


def test_acting_uniformly_learns_the_best_policy_of_a_short_chain():
    settings = {"behaviour": "uniform", "total_steps": 200_000, "env_params": {"length": 4}}
    state, curves = train(ipg, "AdaptChain", 8, lr=0.002, **settings)
    goes_right = jax.nn.softmax(state.params["out"]["w"])[..., 1]
    assert goes_right.min() > 0.95
    assert curves["return"][:, -10:].mean() > 9.8


def test_the_behaviour_return_is_a_random_walks():
    config = ipg.Config(env="AdaptChain", behaviour="uniform", env_params={"length": 4})
    state = ipg.init(config, jax.random.key(0))
    total, episodes = advance(ipg.update, config, state, 200_000)[1]["behaviour_return"]
    # The walk takes 4·5 steps on average, and half of them go left, for −1 each. The goal pays 10.
    assert 200_000 / episodes == pytest.approx(20, abs=0.7)
    assert total / episodes == pytest.approx(10 - 20 / 2, abs=0.4)


def test_ipg_learns_a_continuing_task():
    state, curves = train(ipg, "SwitchStay", 32)
    assert curves["mean_reward"][:, -10:].mean() > 1.9
    assert curves["episodes"].sum() == 0


def test_reinforce_says_why_it_cannot_learn_a_continuing_task(tmp_path):
    line = refusal(command, f"--env SwitchStay --out {tmp_path}/run", reinforce)
    assert "--env" in line and "continuing" in line


@pytest.mark.parametrize("module", ONLINE)
def test_a_gaussian_policy_finds_the_best_action(module):
    settings = {"policy": "linear", "optimizer": "adam", "lr": 0.01, "total_steps": 4000}
    state, curves = train(module, "tests.probes:Target", 4, gamma=0.0, **settings)
    means = state.params["out"]["w"][:, 0] + state.params["out"]["b"]
    np.testing.assert_allclose(means, [[0.5, -0.25]] * 4, atol=0.1)
    assert (state.params["log_std"] < -1).all()


def test_off_policy_ratios_of_a_gaussian_recover_the_target():
    config = ipg.Config(env="tests.probes:Target", behaviour="mixture", epsilon=0.7)
    params = ipg.init(config, jax.random.key(0)).params | {"log_std": jnp.full(2, -0.5)}
    obs, keys = jnp.ones(1), jax.random.split(jax.random.key(1), 50_000)
    action, _, ratio = jax.jit(jax.vmap(lambda key: ipg.choose(config, params, obs, key)))(keys)
    target = ipg.policy(config, params, obs)
    assert ratio.mean() == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(ratio @ action / len(keys), target.mean(), atol=0.02)
    squares = ratio @ (action - target.mean()) ** 2 / len(keys)
    np.testing.assert_allclose(squares, np.exp(-1), atol=0.02)


@pytest.mark.parametrize("module", ONLINE)
def test_every_tuned_table_fits_its_environment_and_memory_ignores_steps(module):
    for env in (*module.Config.tuned, "Breakout-MinAtar", "MountainCarContinuous-v0"):
        limit = {"env_params": {"max_steps_in_episode": 50}}
        short, long = (module.Config(env=env, total_steps=x, **limit) for x in (100, 10**9))
        short.check()
        shapes = (jax.eval_shape(module.init, x, jax.random.key(0)) for x in (short, long))
        state = next(shapes)
        assert state == next(shapes) == jax.eval_shape(module.update, short, state)[0]
