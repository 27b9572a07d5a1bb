"""Twins: against enumeration, against GAE, and what they learn and log."""

import dataclasses
import itertools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import common
import envs
import sweep
from algos import ppo_gae, ppo_twins
from experiments import comparing
from experiments.twins import ablation, lost_sales, reward_model
from tests.commands import train

SMALL = {"hidden_size": 8, "hidden_layers": 1, "num_steps": 24, "num_envs": 4}


@pytest.mark.parametrize(("envs", "twins"), [(1, 2), (4, 1), (6, 2), (7, 3), (8, 4), (3, 8)])
def test_it_matches_a_naive_loop(envs, twins):
    advantage = np.random.default_rng(envs).normal(size=(envs, 5))
    expected = advantage.copy()
    for own in range(envs):
        if others := [i for i in range(envs) if i != own and i // twins == own // twins]:
            expected[own] -= 0.7 * advantage[others].mean(0)
    np.testing.assert_allclose(ppo_twins.without_luck(advantage, 0.7, twins), expected, atol=1e-6)


def test_a_spike_is_cancelled_whatever_the_slope():
    found = ppo_twins.without_luck(np.array([[1.0, 1001.0], [2.0, 1000.0]]), 0.5, 2, limit=10)
    np.testing.assert_allclose(found, [[0, 6], [1.5, 4]])


@pytest.mark.parametrize(("twins", "size", "lam"), [(2, 3, 1.0), (2, 3, 0.6), (3, 2, 0.9)])
def test_by_enumeration_twins_add_no_bias_and_take_noise_away(float64, twins, size, lam):
    """Every luck and every action of each twin, with a wrong critic and early endings."""
    rng = np.random.default_rng(twins + size)
    later = rng.integers(3, size=(2, 2, 2))  # by state, action and luck; 2 ends the episode
    later[0, 0, 0], later[0, 1, 0] = 1, 2
    pay = rng.normal(size=(2, 2, 2)) + [-4, 4]
    policy, critic, odds = rng.dirichlet([3, 3], 2), rng.normal(size=2), np.array([0.3, 0.7])

    def live(actions, lucks):
        state, rows = 0, []
        for action, luck in zip(actions, lucks, strict=True):
            after = later[state, action, luck]
            rows.append((state, action, pay[state, action, luck], after == 2))
            state = after % 2
        states, actions, reward, done = map(np.array, zip(*rows, strict=True))
        advantage = ppo_gae.gae(reward, done, critic[[*states, state]], 0.9, lam)
        score = np.eye(2)[states] * (actions - policy[states, 1])[:, None]
        return policy[states, actions].prod(), advantage, score

    sequences, chances, gradients = [*itertools.product((0, 1), repeat=size)], [], []
    for lucks in sequences:
        lives = [live(actions, lucks) for actions in sequences]
        for group in itertools.product(lives, repeat=twins):
            chance, advantage, score = map(np.array, zip(*group, strict=True))
            chances.append(odds[list(lucks)].prod() * chance.prod())
            both = advantage, ppo_twins.without_luck(advantage, 0.9, twins, limit=3)
            gradients.append([np.einsum("et,ets->s", own, score) for own in both])
    means = np.tensordot(chances, gradients, 1)
    variances = np.tensordot(chances, (gradients - means) ** 2, 1).sum(-1)
    assert sum(chances) == pytest.approx(1) and abs(means[0]).max() > 0.01
    np.testing.assert_allclose(means[1], means[0], atol=1e-12)
    assert variances[1] < variances[0] / 2


@pytest.mark.parametrize("shared", [0.0, 0.6, 1.0])
def test_the_slope_is_the_share_of_the_variance_that_a_pair_has_in_common(shared):
    rng = np.random.default_rng(0)
    luck, own = np.repeat(rng.normal(size=(50, 400)), 2, 0), rng.normal(size=(100, 400))
    found = ppo_twins.luck_in(5 + shared**0.5 * luck + (1 - shared) ** 0.5 * own, 2)
    assert found == pytest.approx((shared, shared**2), abs=0.02)


def test_twins_meet_the_same_luck_whatever_they_do():
    config = ppo_twins.Config(env="SeenNoise", **SMALL)
    steps = jax.jit(lambda key: ppo_twins.rollout(config, ppo_twins.init(config, key), key)[1])(
        jax.random.key(0)
    )
    luck = steps.obs[..., -1]
    assert (luck[::2] == luck[1::2]).all() and (luck[0] != luck[2]).any()
    assert (steps.action[0] != steps.action[1]).mean() > 0.5


@pytest.mark.parametrize("env", ["SeenNoise", "Aim"])
def test_with_one_twin_it_is_ppo_gae(env):
    def weights(module, **own):
        config = module.Config(env=env, total_steps=960, **SMALL, **own)
        return jax.jit(module.train)(config, jax.random.key(0))[0].params["actor"]["w"]

    theirs = weights(ppo_gae)
    np.testing.assert_allclose(weights(ppo_twins, twins=1), theirs, atol=1e-5)
    assert abs(weights(ppo_twins) - theirs).max() > 1e-3


@pytest.mark.parametrize("env", ["Pricing", "tests.disguises:Ledge"])
def test_the_logged_return_is_that_of_independent_episodes(env):
    """A fixed policy, where episodes outlast a slice; in the second, actions end them."""
    config = ppo_twins.Config(
        env=env, lr=0.0, **SMALL | {"num_steps": 5, "twins": 4, "total_steps": 4000}
    )
    task = ppo_twins.make_task(config)

    def logged(key):
        state = ppo_twins.init(config, key)
        state.params["actor"] = jax.tree.map(jnp.zeros_like, state.params["actor"])
        return common.advance(ppo_twins.update, config, state, config.num_updates)[1]["return"]

    def independent(key):
        def step(episode, key):
            action = common.fixed_explorer(task).sample(seed=jax.random.fold_in(key, 2))
            return task.step(key, episode, action)

        steps = jax.lax.scan(step, task.reset(key), jax.random.split(key, 1000))[1]
        return common.episode_metrics(steps)["return"]

    keys = jax.random.split(jax.random.key(0), (2, 64))
    means = [
        np.divide(*jax.jit(jax.vmap(f))(k))
        for f, k in zip((logged, independent), keys, strict=True)
    ]
    error = np.hypot(*np.std(means, 1)) / 8
    assert abs(np.diff(np.mean(means, 1))) < 3 * error < 0.03 * abs(means[1].mean())


def test_a_run_ends_by_saying_how_much_noise_is_left(tmp_path, capsys):
    flags = "--env SeenNoise --total-steps 10240 --hidden-size 4 --seeds 2 --sweep twins=1,2"
    run = train(tmp_path, flags, ppo_twins)
    printed = capsys.readouterr().out
    alone, paired = (comparing.gradient_noise(run, cell) for cell in (0, 1))
    assert alone == pytest.approx(1) and paired < 0.3
    assert re.search(rf"twins=2 .* {paired:.2g} ", printed) and "share of GAE's" in printed


@pytest.mark.parametrize("env", ["SeenNoise", "LostSales", "Aim"])
def test_the_logged_noise_is_the_ratio_of_the_gradients_true_variances(env):
    """Over many batches of a fixed policy, with twins and with independent environments."""
    config = ppo_twins.Config(env=env, **SMALL)
    slope = 0.8

    def batch(twins, key):
        changed = dataclasses.replace(config, twins=twins)
        state = ppo_twins.init(changed, key)
        state = state._replace(luck=ppo_twins.Luck(slope, 0.0), adv_deviation=jnp.inf)
        state, steps = ppo_twins.rollout(changed, state, key)
        score = ppo_twins.action_scores(
            ppo_twins.actor_critic(changed, state, steps.obs)[0], steps.action
        )
        reward = steps.reward - steps.reward.mean()
        advantage = jax.vmap(lambda r, done: ppo_gae.gae(r, done, jnp.zeros(25), 0.9, 0.9))(
            reward, steps.done
        )
        steady = ppo_twins.without_luck(advantage - advantage.mean(), slope, twins)
        gradient = jnp.einsum("et,eto->o", steady, score)
        return gradient, ppo_twins.noise_left(changed, state, score, advantage)

    keys = jax.random.split(jax.random.key(0), 2000)
    alone, _ = jax.jit(jax.vmap(lambda key: batch(1, key)))(keys)
    paired, logged = jax.jit(jax.vmap(lambda key: batch(2, key)))(keys)
    truth = float(paired.var(0).sum() / alone.var(0).sum())
    assert logged.total.sum() / logged.events.sum() == pytest.approx(truth, rel=0.2)


def test_each_flag_has_a_row_in_the_ablation_and_changes_what_is_learned():
    flags = ppo_twins.Config.field_types().keys() - ppo_gae.Config.field_types().keys()
    assert flags == ablation.OFF.keys()
    config = ppo_twins.Config(env="Aim", total_steps=960, spike=0.5, **SMALL)
    train = jax.jit(lambda config: ppo_twins.train(config, jax.random.key(0))[0].params)
    usual = ravel_pytree(train(config))[0]
    for flag in flags - {"twins"}:
        changed = dataclasses.replace(config, **{flag: ablation.OFF[flag]})
        assert abs(ravel_pytree(train(changed))[0] - usual).max() > 1e-4, flag


def test_calm_multiplies_the_step_of_log_std_and_no_other():
    config = ppo_twins.Config(env="Aim", calm_std_step=5.0, **SMALL)
    state = jax.jit(ppo_twins.init)(config, key := jax.random.key(0))
    obs, draws = jnp.ones((4, 24, 5)), jax.random.normal(key, (4, 24))
    batch = ppo_twins.Batch(obs, draws[..., None], 0 * draws - 2, 0 * draws, -abs(draws), draws)
    improve = jax.jit(lambda calm: ppo_twins.improve_calmly(config, state, batch, key, calm)[0])
    plain, calm = improve(0.0).params, improve(0.5).params
    assert plain["log_std"] < 0 == state.params["log_std"]
    np.testing.assert_allclose(calm.pop("log_std"), 3 * plain.pop("log_std"), rtol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, calm, plain)


def test_the_critics_target_loses_its_luck_only_as_far_as_the_run_is_calm():
    config, advantage = ppo_twins.Config(), jnp.array([[4.0, -2.0], [2.0, 0.0]])
    state = SimpleNamespace(luck=ppo_twins.Luck(1, 1), adv_deviation=9.0)
    for calm, expected in ((0, advantage), (0.5, [[3.5, -1.5], [0.5, 1.5]])):
        found = ppo_twins.critic_errors(config, state, advantage, calm)
        np.testing.assert_allclose(found, expected)


def test_the_reward_model_updates_its_normalisers():
    config = reward_model.Config(env="SeenNoise", **SMALL)
    state = jax.jit(lambda key: reward_model.update(config, reward_model.init(config, key))[0])(
        jax.random.key(0)
    )
    assert state.agent.obs_scale.overall.seen == state.agent.reward_scale.returns.moments.seen == 96


@pytest.mark.slow
@pytest.mark.parametrize(("env", "least"), [("SeenNoise", 0.95), ("Aim", 0.9), ("KeyToDoor", 0.9)])
def test_every_seed_learns_what_gae_cannot(env, least, tmp_path, optimised):
    ours, theirs = (
        sweep.run(module, env=env, total_steps=100_000, seeds=8, out=tmp_path / module.__name__)
        for module in (ppo_twins, ppo_gae)
    )
    assert ours.summary["success_final"].min() > least > theirs.summary["success_final"].mean()


@pytest.mark.slow
def test_every_seed_comes_near_the_least_cost_of_lost_sales(tmp_path, optimised):
    problem = {"lead_time": 2, "penalty": 4}
    run = sweep.run(ppo_twins, env="LostSales", env_params=problem, seeds=4, out=tmp_path)
    assert (
        max(lost_sales.learned_costs(ppo_twins, run, 0, *envs.make("LostSales", **problem)))
        < 4.395 * 1.015
    )
