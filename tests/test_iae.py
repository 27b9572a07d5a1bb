"""The paper's estimator against exact enumeration, and its models against their targets."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import common
import envs
import sweep
from algos import ppo_iae as iae
from experiments.iae import ablation

STATES, ACTIONS, GAMMA = 2, 2, 0.9
ENDED = STATES


class SmallMdp:
    """Random dynamics in which the action also decides the chance of termination."""

    def __init__(self, seed, limit):
        self.rng = rng = np.random.default_rng(seed)
        self.limit = limit
        self.transition = rng.dirichlet(np.ones(STATES + 1), (STATES, ACTIONS))
        self.reward = rng.normal(size=(STATES, ACTIONS))
        self.policy = rng.dirichlet(np.full(ACTIONS, 3.0), STATES)
        chain = np.einsum("sa,san->sn", self.policy, self.transition)[:, :STATES]
        mean_reward = (self.policy * self.reward).sum(1)
        self.value = np.linalg.solve(np.eye(STATES) - GAMMA * chain, mean_reward)
        q = self.reward + GAMMA * self.transition[..., :STATES] @ self.value
        self.advantage = q - self.value[:, None]

    def slices(self, size, state, age):
        """Every slice from (state, age): its chance, steps and last state. Resets go to state 0."""
        if size == 0:
            yield 1.0, [], state
            return
        for action, after in itertools.product(range(ACTIONS), range(STATES + 1)):
            chance = self.policy[state, action] * self.transition[state, action, after]
            cut_short = age + 1 == self.limit and after != ENDED
            done = cut_short or after == ENDED
            reward = self.reward[state, action] + (GAMMA * self.value[after] if cut_short else 0)
            step = (state, action, reward, done, age)
            following = (0, 0) if done else (after, age + 1)
            for rest_chance, rest, last in self.slices(size - 1, *following):
                yield chance * rest_chance, [step, *rest], last


@pytest.mark.parametrize("limit, age", [(100, 0), (2, 0), (3, 0), (4, 0), (5, 0), (3, 2), (4, 1)])
def test_theorem_1_by_enumeration(float64, limit, age):
    """Every row t of the slice, for every state and age that it can hold."""
    size, mdp = 4, SmallMdp(limit + age, limit)
    chance, steps, last = zip(*mdp.slices(size, 1, age), strict=True)
    chance, last, steps = np.array(chance), np.array(last), np.array(steps)
    state, action, done, ages = (steps[..., i].astype(int) for i in (0, 1, 3, 4))
    rewards = np.column_stack([steps[..., 2], mdp.value[last]])
    pairs = jax.vmap(iae.make_pairs, (0, 0, 0, None))(rewards, done == 1, limit - ages, GAMMA)

    # What each pair sees as its later state, found without the file's masks.
    later = np.column_stack([state[:, 1:], last])[:, None].repeat(size, 1)
    posterior = np.zeros((len(chance), ACTIONS, size, size))
    stays = np.zeros((STATES + 1, STATES + 1))
    stays[:STATES], stays[ENDED, ENDED] = np.einsum("sa,san->sn", mdp.policy, mdp.transition), 1
    for t, column in zip(*np.triu_indices(size), strict=True):
        later[done[:, t : column + 1].any(1), t, column] = ENDED
        reach = mdp.transition @ np.linalg.matrix_power(stays, column - t)
        joint = mdp.policy[state[:, t]] * reach[state[:, t], :, later[:, t, column]]
        posterior[:, :, t, column] = joint / joint.sum(1, keepdims=True)

    t, u = np.indices((size, size))
    share = mdp.rng.normal(size=(STATES, STATES + 1, size, size))[state[..., None], later, t, u]
    baseline = mdp.rng.normal(size=(STATES, size, size))[state[..., None], t, u]
    factor = jax.vmap(iae.dependency_factor)(posterior, mdp.policy[state].swapaxes(1, 2))
    monte_carlo = np.asarray(jax.vmap(iae.monte_carlo_part)(pairs, share))
    sampled = np.asarray(jax.vmap(iae.sampled_part)(pairs, share, baseline, factor))

    for t in range(size):
        for s, at_age in set(zip(state[:, t], ages[:, t], strict=True)):
            here = chance * (state[:, t] == s) * (ages[:, t] == at_age)
            for a in range(ACTIONS):
                estimate = (
                    np.average(monte_carlo[:, t], weights=here * (action[:, t] == a))
                    - np.average(monte_carlo[:, t], weights=here)
                    + np.average(sampled[:, a, t], weights=here)
                )
                assert estimate == pytest.approx(mdp.advantage[s, a], abs=1e-10)


def test_by_lag_interpolates_between_the_lags_that_are_powers_of_two():
    knots = np.random.default_rng(0).normal(size=(6, 4))
    laid_out = np.asarray(iae.by_lag(knots))
    for t, column in zip(*np.triu_indices(6), strict=True):
        expected = np.interp(np.log2(column - t + 1), range(4), knots[t])
        assert laid_out[t, column] == pytest.approx(expected, abs=1e-6)


def test_joining_has_the_gradient_of_a_product(float64):
    rng = np.random.default_rng(0)
    codes = rng.normal(size=(5, 3)), rng.normal(size=(4, 3))
    check_grads(iae.join_in_loss, codes, order=1, modes=["rev"])


def test_near_rewards_reach_further_as_the_run_goes_on():
    config = iae.Config(first_keep_near=0.9, keep_near=0.99, total_steps=51_200)
    found = iae.rising_keep_near(config, jnp.array([0, 61, 99]))
    np.testing.assert_allclose(found, [0.9, 0.99, 0.99], atol=1e-6)
    assert iae.rising_keep_near(iae.Config(keep_near=0.0), jnp.int32(0)) == 0


def test_each_departure_of_the_ablation_changes_what_is_learned():
    small = {"hidden_size": 4, "hidden_layers": 1, "num_envs": 4, "num_steps": 8}
    small |= {"env": "CartPole-v1", "total_steps": 640}
    train = jax.jit(lambda config: iae.train(config, jax.random.key(0))[0].params["actor"]["w"])
    learned = [train(iae.Config(**small, **x)) for x in ablation.CHANGES.values()]
    assert len({weights.tobytes() for weights in learned}) == len(learned)


def test_dependency_loss_matches_a_naive_loop():
    rng = np.random.default_rng(0)
    posterior = rng.dirichlet(np.ones(3), (5, 5)).transpose(2, 0, 1)
    action, valid = rng.integers(3, size=5), np.triu(rng.random((5, 5)) < 0.8)
    expected = 0.0
    for t, column in zip(*np.nonzero(valid), strict=True):
        k, taken = column - t + 1, np.eye(3)[action[t]]
        earlier = taken if k == 1 else posterior[:, t, column - 1]
        expected -= (0.85**k * taken + (1 - 0.85**k) * earlier) @ np.log(posterior[:, t, column])
    loss = iae.dependency_loss(np.log(posterior), action, valid, 0.85)
    assert loss == pytest.approx(expected / 5, rel=1e-5)


Fitted = collections.namedtuple("Fitted", "config state slices")


@pytest.fixture(scope="module")
def fitted():
    """IAE's models after training under the uniform policy on a three-state MDP."""
    settings = {"num_envs": 64, "num_steps": 10, "hidden_size": 16, "hidden_layers": 1}
    settings |= {"model_steps": 1, "model_minibatches": 1, "model_lr": 5e-3, "keep_near": 0.0}
    config = iae.Config(env="ThreeState-isolated-high", gamma=0.9, norm_obs=False, **settings)

    def iteration(state, key):
        state, steps = iae.rollout(config, state, key)
        policy, _ = iae.actor_critic(config, state, steps.obs)
        slices = iae.make_slices(config, state, steps, steps.reward - 2, jnp.zeros(64), policy)
        return iae.improve_models(config, state, slices, key)[0], slices

    @jax.jit
    def fit(key):
        return jax.lax.scan(iteration, iae.init(config, key), jax.random.split(key, 1200))

    state, slices = fit(jax.random.key(0))
    slices = jax.tree.map(lambda x: x[-20:].reshape(-1, *x.shape[2:]), slices)
    return Fitted(config, state, slices)


def test_dependency_model_converges_to_the_true_posterior(fitted):
    config, state, slices = fitted
    predict = jax.vmap(lambda data: iae.predict(config, state, data, iae.pairs_of(config, data)))
    learned = np.exp(jax.jit(predict)(slices).log_posterior)
    env, params = envs.make(config.env)
    transition = np.asarray(env.tables(params).transition)
    obs, errors, uninformed = np.asarray(slices.obs), [], []
    for k in range(1, 8):
        reach = transition @ np.linalg.matrix_power(transition.mean(1), k - 1)
        joint = reach[obs[:, 0], :, obs[:, k]]
        truth = joint / joint.sum(1, keepdims=True)
        errors.append(abs(learned[:, :, 0, k - 1] - truth).mean())
        uninformed.append(abs(0.5 - truth).mean())
    assert max(errors) < 0.04 and min(uninformed) > 0.08


def test_a_step_of_psi_lowers_the_variance_bound(fitted):
    config, state, slices = fitted
    sizes = iae.head_sizes(config)
    is_psi = np.repeat([name.startswith("share") for name in sizes], [*sizes.values()])
    trained = state.models["now"]
    untrained = jax.tree.map(lambda x: x * ~is_psi, trained)

    @jax.jit
    @jax.value_and_grad
    def bound(head):
        changed = state._replace(models=state.models | {"now": head})
        loss = jax.vmap(lambda x: iae.models_loss(config, changed, x, iae.pairs_of(config, x)))
        metrics = loss(slices)[1]
        return (2 * metrics["monte_carlo_error"] + metrics["sampled_error"]).mean()

    before, gradient = bound(untrained)
    assert bound(jax.tree.map(lambda p, g: p - 1e-3 * g * is_psi, untrained, gradient))[0] < before
    assert bound(trained)[0] < before / 2


def test_with_psi_frozen_the_estimate_is_monte_carlo(fitted):
    config, state, slices = fitted
    config = iae.Config(**vars(config) | {"keep_near": 1.0})
    state = jax.jit(iae.init)(config, jax.random.key(1))
    rng = np.random.default_rng(0)
    slices = common.select(slices, slice(64))
    slices = slices._replace(reward=rng.normal(size=(64, 11)), done=rng.random((64, 10)) < 0.2)
    slices = slices._replace(steps_left=np.full((64, 10), 99))

    @jax.jit
    def estimate(slices):
        trained = iae.improve_models(config, state, slices, jax.random.key(0))[0]

        def one(data):
            value = iae.predict(config, trained, data, iae.pairs_of(config, data)).monte_carlo
            return iae.iae(config, trained, data) + value

        return jax.vmap(one)(slices)

    returns, later = np.zeros((64, 10)), slices.reward[:, -1]
    for t in reversed(range(10)):
        returns[:, t] = later = slices.reward[:, t] + 0.9 * ~slices.done[:, t] * later
    np.testing.assert_allclose(estimate(slices), returns, atol=1e-5)


def test_continuous_actions_are_refused():
    with pytest.raises(common.SettingError, match="needs discrete actions.*ppo_twins.py"):
        iae.init(iae.Config(env="Pendulum-v1"), jax.random.key(0))


@pytest.mark.slow
def test_every_seed_of_the_papers_estimator_learns_cart_pole(tmp_path, optimised):
    run = sweep.run(iae, env="CartPole-v1", total_steps=100_000, seeds=8, out=tmp_path)
    assert run.summary["final_return"].min() > 450 and run.curves["sampled_share"].mean() > 0.2
