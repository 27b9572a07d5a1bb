"""The gated estimator: against enumeration, against GAE, and what it learns and logs."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import sweep
from algos import ppo_gae
from algos import ppo_iae as iae
from experiments.credit import picture
from tests.test_iae_paper import ACTIONS, GAMMA, SmallMdp

SMALL = {"hidden_size": 8, "hidden_layers": 1, "num_steps": 24, "num_envs": 4}
estimate = jax.vmap(iae.iae, (0, 0, 0, 0, None, None))
gae = jax.vmap(ppo_gae.gae, (0, 0, 0, None, None))


def only(**parts):
    return iae.Slice(**dict.fromkeys(iae.Slice._fields) | parts)


@pytest.mark.parametrize("seed", range(4))
def test_it_matches_a_naive_loop(seed):
    rng, size = np.random.default_rng(seed), 9
    reward, value, done = rng.normal(size=size), rng.normal(size=size + 1), rng.random(size) < 0.25
    own, later, (gamma, lam) = rng.random(size), rng.random((size, size)), rng.random(2)
    td_error, expected = reward + gamma * ~done * value[1:] - value[:-1], np.zeros(size)
    for t in range(size):
        for k in range(size - t):
            credit = later[t, t + k] * (k > 0)
            expected[t] += gamma**k * (credit + (1 - credit) * own[t] * lam**k) * td_error[t + k]
            if done[t + k]:
                break
    advantage = ppo_gae.gae(reward, done, value, gamma, lam)
    found = iae.iae(advantage, td_error, own, later * iae.later_steps(done), gamma, lam)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("lam", [0.0, 0.7])
def test_open_gates_undo_the_bias_that_a_wrong_critic_gives_gae(float64, lam):
    """Every slice of a small MDP, whose critic is exact only where it bootstraps."""
    mdp = SmallMdp(5, limit=100)
    chance, steps, last = map(np.array, zip(*mdp.slices(3, 1, 0), strict=True))
    state, action = steps[..., 0].astype(int), steps[:, 0, 1]
    reward, done, value = steps[..., 2], steps[..., 3] == 1, mdp.value[np.c_[state, last]]
    value[:, :-1] += mdp.rng.normal(size=2)[state]
    td_error = reward + GAMMA * ~done * value[:, 1:] - value[:, :-1]
    theirs, pairs = gae(reward, done, value, GAMMA, lam), jax.vmap(iae.later_steps)(done)

    def bias(advantage):
        first = np.asarray(advantage[:, 0])
        means = [np.average(first, weights=chance * (action == a)) for a in range(ACTIONS)]
        return abs(means - np.average(first, weights=chance) - mdp.advantage[1]).max()

    assert bias(estimate(theirs, td_error, np.ones(done.shape), pairs, GAMMA, lam)) < 1e-10
    assert bias(theirs) > 1e-3


@pytest.mark.parametrize(("chance", "kept"), [(0.6, 0.03), (0.7, 0.31), (0.8, 0.92), (0.9, 1.0)])
def test_a_faint_effect_is_shrunk_as_the_docs_say(chance, kept):
    """One of two actions leads, by that chance, to its own result, which is shown and paid later.

    Every episode is enumerated, with the exact posterior and critic, and noise in between.
    """
    config, means = iae.Config(env="SeenNoise"), np.zeros(2)
    for action, result, luck in itertools.product((0, 1), (0, 1), (-3, 3)):
        td_error, done = np.array([0, luck, result - 0.5]), np.array([False, False, True])
        evidence = np.zeros((2, 3, 3))
        evidence[:, 0, 2] = np.log(np.where(np.arange(2) == result, chance, 1 - chance))
        later = iae.gate(iae.dependence(evidence, only(legal=np.ones((3, 2)))), config.gate)
        theirs = ppo_gae.gae(td_error, done, np.zeros(4), 1.0, config.gae_lambda)
        own, later = np.full(3, iae.LEAST_GAE), (1 - iae.LEAST_GAE) * later
        ours = iae.iae(theirs, td_error, own, later, 1.0, config.gae_lambda)[0]
        means[action] += ours * (chance if action == result else 1 - chance) / 2
    assert np.diff(means)[0] / (2 * chance - 1) == pytest.approx(kept, abs=0.011)


def test_the_posteriors_are_the_distributions_that_they_claim():
    rng = np.random.default_rng(0)
    evidence, score = rng.normal(size=(4, 1, 5)) / 20, rng.normal(size=(1, 2))
    mean, std = evidence[:2], np.exp(evidence[2:] / 2**0.5)
    expected = scipy.stats.norm.logpdf(score.T[..., None], mean, std).sum(0) + np.log(2 * np.pi)
    np.testing.assert_allclose(iae.log_posterior(evidence, only(action=score)), expected, 1e-5)
    twice_kl = (mean**2 + std**2 - 1 - 2 * np.log(std)).sum(0)
    np.testing.assert_allclose(iae.dependence(evidence, only()), twice_kl, rtol=0.06)

    legal, policy = np.array([[True, False, True, True]]), np.array([[0.2, 0, 0.5, 0.3]])
    data = only(action=np.eye(4)[[2]], log_policy=np.log(policy + 1e-30), legal=legal)
    evidence[1] = 50  # whatever the model says of an illegal action
    ratio = np.exp(evidence[2]) / (policy.T[..., None] * np.exp(evidence)).sum(0)
    np.testing.assert_allclose(iae.log_posterior(evidence, data), np.log(ratio), atol=1e-6)
    np.testing.assert_allclose(iae.dependence(evidence, data), evidence[legal[0]].var(0), 1e-4)


@pytest.mark.parametrize("env", ["SeenNoise", "Aim"])
def test_the_placebo_is_ppo_gae_and_so_is_a_model_that_has_learned_nothing(env):
    def weights(train, config):
        return train(config, jax.random.key(0))[0].params["actor"]["w"]

    settings, ours = SMALL | {"env": env, "total_steps": 960}, jax.jit(iae.train)
    theirs = weights(jax.jit(ppo_gae.train), ppo_gae.Config(**settings))
    config = iae.Config(**settings)
    for off in ("hindsight", "model_lr"):
        found = weights(ours, dataclasses.replace(config, **{off: 0.0}))
        np.testing.assert_allclose(found, theirs, atol=1e-5)
    assert abs(weights(ours, config) - theirs).max() > 1e-4


def test_a_large_batch_is_gae_until_the_model_has_seen_about_one():
    config = iae.Config(env="SeenNoise", **SMALL | {"num_envs": 32}, total_steps=32 * 24 * 6)
    shift = jax.jit(iae.train)(config, jax.random.key(0))[1]["advantage_shift"]
    assert (shift > 0).tolist() == [False] * 3 + [True] * 3  # it trains on 8 slices an update


def test_a_large_image_is_averaged_in_blocks():
    task = iae.make_task(iae.Config(env="PixelGrid", env_params={"cell_pixels": 5}))
    frames = np.random.default_rng(0).integers(256, size=(2, 40, 40, 3), dtype=np.uint8)
    small = np.reshape(iae.glance(task, jnp.asarray(frames)), (2, 14, 14, 3))
    np.testing.assert_allclose(small[1, 2, 5], frames[1, 6:9, 15:18].mean((0, 1)) / 255, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("env", "least"), [("SeenNoise", 0.95), ("Aim", 0.85)])
def test_it_learns_what_its_placebo_cannot_and_shows_why(env, least, tmp_path, optimised):
    run = sweep.run(iae, env=env, seeds=8, sweep={"hindsight": [1, 0]}, out=tmp_path)
    method, placebo = run.summary["success_final"].to_numpy().reshape(2, 8)
    assert method.min() > max(least, placebo.max()) and placebo.mean() < 0.65
    logs, gates = picture.late_logs(run, 0), picture.mean_gates(run, 0)
    # One action in 12 matters, and its result is shown 10 steps later and paid after 11.
    assert 0.04 < logs["actions_that_matter"] < 0.09 and 10 <= logs["credit_reach"] <= 11
    assert logs["advantage_shift"] > 0.2 and picture.late_logs(run, 1)["advantage_shift"] == 0
    assert gates[0, 10:].min() > 5 * max(np.nanmax(gates[1:]), gates[0, :10].max())


@pytest.mark.slow
def test_conditioning_on_the_reward_credits_the_key_for_the_treasure_alone(tmp_path, optimised):
    run = sweep.run(iae, env="KeyToDoor", seeds=4, out=tmp_path)
    key = picture.mean_gates(run, 0)[0]
    assert run.summary["success_final"].median() > 0.9 and key[22] > 0.5 > 3 * key[1:21].mean()


@pytest.mark.slow
def test_where_every_action_shows_at_once_it_is_gae_and_no_seed_stalls(tmp_path, optimised):
    settings = {"gamma": 0.995, "gae_lambda": 0.8, "lr": 3e-3, "total_steps": 50_000}
    run = sweep.run(iae, env="Acrobot-v1", seeds=8, out=tmp_path, **settings)
    logs = picture.late_logs(run, 0)
    assert run.summary["final_return"].min() > -250
    assert logs["actions_that_matter"] > 0.5 and logs["advantage_shift"] < 0.01
