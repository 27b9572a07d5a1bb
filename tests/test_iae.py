"""The default estimator: unbiased by enumeration, GAE where C is 0, and learning by hindsight."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sweep
from algos import ppo_gae
from algos import ppo_iae as iae
from tests.test_iae_paper import ACTIONS, ENDED, GAMMA, SmallMdp

SMALL = {"hidden_size": 8, "hidden_layers": 1, "num_steps": 24, "num_envs": 4}


@pytest.mark.parametrize(("lam", "gate"), [(0.0, 1.0), (0.7, 0.05), (0.3, 30.0)])
@pytest.mark.parametrize("critic", ["exact", "exact only where it bootstraps"])
def test_it_is_unbiased_with_the_true_c_and_an_exact_i(float64, monkeypatch, lam, gate, critic):
    """The file's own `iae`, on every slice of a small MDP, with its models set to the truth."""
    size, mdp = 3, SmallMdp(5, limit=100)
    chance, steps, last = map(np.array, zip(*mdp.slices(size, 1, 0), strict=True))
    state, action, done = (steps[..., i].astype(int) for i in (0, 1, 3))
    value = mdp.value[np.column_stack([state, last])]
    if critic != "exact":
        value[:, :-1] += mdp.rng.normal(size=2)[state]
    td_error = steps[..., 2] + GAMMA * (1 - done) * value[:, 1:] - value[:, :-1]

    # The posterior of the first action, given the later step's states, or that it never came.
    after = np.where(done, ENDED, np.column_stack([state[:, 1:], last]))
    seen = np.where(done.cumsum(1) - done > 0, -1, 3 * state + after)
    posterior = np.broadcast_to(mdp.policy[1][:, None, None], (len(chance), ACTIONS, size, size))
    posterior = posterior.copy()
    for u in range(1, size):
        for outcome in np.unique(seen[:, u]):
            here = seen[:, u] == outcome
            joint = np.bincount(action[here, 0], chance[here], ACTIONS)
            posterior[here, :, 0, u - 1] = joint / joint.sum()

    config = iae.Config(gamma=GAMMA, gae_lambda=lam, gate=gate)
    policy = mdp.policy[state].swapaxes(1, 2)
    reward, left = np.pad(td_error, ((0, 0), (0, 1))), np.full(done.shape, 99)
    any_mean = np.full(len(chance), 0.0 if critic == "exact" else 0.7)
    slices = iae.Slice(posterior, reward, action, done == 1, left, np.log(policy), any_mean)

    def parts(data):
        factor = iae.dependency_factor(data.obs, jnp.exp(data.log_policy))
        share = iae.gated_share(factor, jnp.exp(data.log_policy), lam, gate)
        return share, iae.sampled_part(iae.pairs_of(config, data), share, 0 * share, factor)

    exact_i = np.average(jax.vmap(parts)(slices)[1], 0, chance)
    monkeypatch.setattr(
        iae,
        "predict",
        lambda _, __, data, pairs: iae.Predictions(None, parts(data)[0], None, 0, exact_i),
    )
    estimate = np.asarray(jax.vmap(lambda data: iae.iae(config, None, data))(slices))[:, 0]
    means = [np.average(estimate, weights=chance * (action[:, 0] == a)) for a in range(ACTIONS)]
    baseline = np.average(estimate, weights=chance)
    np.testing.assert_allclose(means - baseline, mdp.advantage[1], atol=1e-10)
    # An exact critic's TD errors average to zero. Any other needs the I term.
    assert (abs(exact_i[:, 0]).min() > 1e-5) == (critic != "exact")

    # β's loss is least at 1 for the exact I, and at ½ for one that claims twice the truth.
    def slope(trust, claimed, data):
        def loss(trust):
            first_step = jnp.arange(size) == 0
            out = iae.Predictions(jnp.log(data.obs), parts(data)[0], 0, 0, claimed * first_step)
            out = out._replace(baseline=0 * out.share, trust=trust)
            monkeypatch.setattr(iae, "predict", lambda *_: out)
            return iae.models_loss(config, None, data)[0]

        return jax.grad(loss)(trust)

    for trust, scale in [(1.0, 1), (0.5, 2), (0.9, 1)] if critic != "exact" else []:
        slopes = jax.vmap(slope, (None, None, 0))(trust, scale * exact_i, slices)
        assert (abs(np.average(slopes, weights=chance)) < 1e-12) == (trust * scale == 1)


@jax.jit
def advantages(config, trained_with):
    """IAE's and GAE's on one batch, after the models have had some updates."""
    state = iae.init(config, jax.random.key(0))
    state = jax.lax.fori_loop(0, 20, lambda _, s: iae.update(trained_with, s)[0], state)
    state, steps = iae.rollout(config, state, state.key)
    policy, value = iae.actor_critic(config, state, steps.obs)
    last_value = iae.actor_critic(config, state, state.episodes.obs)[1]
    slices = iae.make_slices(config, state, steps, steps.reward, last_value, policy)
    value = jnp.column_stack([value, last_value])
    gae = jax.vmap(ppo_gae.gae, (0, 0, 0, None, None))
    return (
        jax.vmap(lambda data: iae.iae(config, state, data))(slices),
        gae(steps.reward, steps.done, value, config.gamma, config.gae_lambda),
    )


@pytest.mark.parametrize("lam", [0.0, 0.6, 1.0])
def test_with_no_c_it_is_gae(lam):
    limited = {"max_steps_in_episode": 17}  # so that some episodes terminate and some are cut
    config = iae.Config(env="CartPole-v1", env_params=limited, gae_lambda=lam, **SMALL)
    unlearned, placebo = (
        dataclasses.replace(config, **{x: 0.0}) for x in ("model_lr", "hindsight")
    )
    np.testing.assert_allclose(*advantages(config, unlearned), atol=1e-4)
    np.testing.assert_allclose(*advantages(placebo, config), atol=1e-4)
    ours, gae = advantages(config, config)
    assert (abs(ours - gae).max() > 1e-3) == (lam < 1)


@pytest.mark.slow
def test_hindsight_learns_a_delayed_effect_and_its_placebo_does_not(tmp_path, optimised):
    run = sweep.run(iae, env="DelayedEffect", seeds=4, sweep={"hindsight": [1, 0]}, out=tmp_path)
    method, placebo = run.summary["success_final"].to_numpy().reshape(2, 4)
    assert method.min() > 0.8 and placebo.max() < 0.5
    assert run.curves["success"].shape == run.curves["return"].shape


@pytest.mark.slow
def test_no_seed_stalls_on_acrobot_while_the_critic_lags(tmp_path, optimised):
    """Every TD error is near −1 at first. Unless hindsight ignores that, half the seeds stall."""
    settings = {"gamma": 0.995, "gae_lambda": 0.8, "lr": 3e-3, "total_steps": 50_000}
    run = sweep.run(iae, env="Acrobot-v1", seeds=8, out=tmp_path, **settings)
    assert run.summary["final_return"].min() > -250


@pytest.mark.slow
def test_no_seed_stalls_on_acrobot_with_the_general_defaults(tmp_path, optimised):
    assert "Acrobot-v1" not in iae.Config.tuned
    run = sweep.run(iae, env="Acrobot-v1", total_steps=300_000, seeds=2, out=tmp_path)
    assert run.summary["final_return"].min() > -120
