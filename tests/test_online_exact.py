"""The online files' own functions against exact expectations, in float64."""

import ast
import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import common
from algos import ac_lambda, ipg, ipg_omega, reinforce
from envs import tabular

pytestmark = pytest.mark.usefixtures("float64")

STATES, GAMMA, EPSILON = 3, 0.9, 0.3
UNIFORM_SHARE = {"target": 0.0, "mixture": EPSILON, "uniform": 1.0}


def assert_exact(actual, expected):
    actual, expected = ravel_pytree(actual)[0], ravel_pytree(expected)[0]
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10)


def random_tables(seed):
    """Three states and two actions, each of which may terminate."""
    rng = np.random.default_rng(seed)
    transition = rng.dirichlet(np.ones(STATES + 1), (STATES, 2))[..., :-1]
    reward, start = rng.normal(size=(STATES, 2)), rng.dirichlet(np.ones(STATES))
    return tabular.Tables(*map(jnp.asarray, (transition, reward, start)))


def random_start(module, **settings):
    settings = {"gamma": GAMMA, "hidden_size": 3, "env_params": {"length": STATES}} | settings
    config = module.Config(env="AdaptChain", **settings)
    state = module.init(config, jax.random.key(0))
    flat, unravel = ravel_pytree(state.params)
    params = unravel(jnp.asarray(np.random.default_rng(1).normal(size=flat.shape) / 2))
    return config, state._replace(params=params)


def policy_table(config, params):
    return jax.vmap(lambda obs: ipg.policy(config, params, obs).probs)(jnp.arange(STATES))


def choices(config, params):
    """μ [state, action], and the score and ratio that `choose` gives with each action."""
    keys = jax.random.split(jax.random.key(2), 20_000)
    choose = jax.vmap(
        jax.vmap(lambda s, key: ipg.choose(config, params, s, key), (None, 0)), (0, None)
    )
    action, score, ratio = jax.jit(choose)(jnp.arange(STATES), keys)
    share = UNIFORM_SHARE[config.behaviour]
    behaviour = share / 2 + (1 - share) * policy_table(config, params)
    np.testing.assert_allclose(action.mean(1), behaviour[:, 1], atol=0.015)
    first = (np.arange(STATES)[:, None], np.stack([action.argmin(1), action.argmax(1)], 1))
    return behaviour, *common.select((score, ratio), first)


def make_step(obs=0, action=0, reward=0.0, terminated=False, truncated=False, final_obs=0):
    fields = (obs, action, reward, terminated, truncated, final_obs, 0, 0.0)
    return common.Step(*map(jnp.asarray, fields))


@pytest.mark.parametrize("semi_gradient", [False, True])
@pytest.mark.parametrize(
    ("behaviour", "policy"), [("target", "tabular"), ("mixture", "mlp"), ("uniform", "linear")]
)
def test_the_expected_update_of_an_episode_is_the_gradient(behaviour, policy, semi_gradient):
    """Every trajectory of up to four steps goes through `learn`, with the policy held still."""
    horizon, tables = 4, random_tables(3)
    settings = {"behaviour": behaviour, "policy": policy, "semi_gradient": semi_gradient}
    config, start = random_start(ipg, lr=1.0, epsilon=EPSILON, **settings)
    acting, scores, ratios = choices(config, start.params)

    def weighted_update(path):
        """Each step's change, times the chance of getting that far; the rest is counted once."""
        state, chance, total = start, 1.0, 0.0
        reach = tables.start
        for time, (obs, action) in enumerate(zip(path // 2, path % 2, strict=True)):
            chance *= reach[obs] * acting[obs, action]
            step = make_step(obs, action, tables.reward[obs, action])
            state = ipg.learn(config, state, step, *common.select((scores, ratios), (obs, action)))
            change = ravel_pytree(state.params)[0] - ravel_pytree(start.params)[0]
            total += chance * change / (2 * STATES) ** (horizon - 1 - time)
            state, reach = state._replace(params=start.params), tables.transition[obs, action]
        return total

    def objective(params):
        """J by backward induction. The semi-gradient weighs a step's choice by 1, not γᵗ."""
        policy = policy_table(config, params)
        fixed, value, gains = jax.lax.stop_gradient(policy), jnp.zeros(STATES), jnp.zeros(STATES)
        for _ in range(horizon):
            action_value = tables.reward + GAMMA * tables.transition @ value
            value = ((fixed if semi_gradient else policy) * action_value).sum(1)
            gains = (policy * action_value + fixed * (tables.transition @ gains)).sum(1)
        return tables.start @ (gains if semi_gradient else value)

    paths = jnp.array(list(itertools.product(range(2 * STATES), repeat=horizon)))
    expected_update = jax.jit(jax.vmap(weighted_update))(paths).sum(0)
    assert_exact(expected_update, jax.jit(jax.grad(objective))(start.params))


@pytest.mark.parametrize("behaviour", UNIFORM_SHARE)
def test_proposition_1_and_the_gradient_with_no_horizon(behaviour):
    """`extend_trace` is linear in the trace, so it can carry E[trace; Sₜ = s] through time."""
    config, start = random_start(ipg, behaviour=behaviour, epsilon=EPSILON, semi_gradient=False)
    tables, (flat, unravel) = random_tables(4), ravel_pytree(start.params)
    acting, scores, ratios = choices(config, start.params)
    scores = jax.vmap(jax.vmap(lambda score: ravel_pytree(score)[0]))(scores)
    extend = jax.vmap(jax.vmap(lambda *x: ipg.extend_trace(config, *x), (None, 0, 0)))

    def one_step(before, _):
        after = extend(before, scores, ratios)
        update = jnp.einsum("sa,sa,sap->p", acting, tables.reward, after.eligibility)
        moved = (jnp.einsum("sa,san,sa...->n...", acting, tables.transition, x) for x in after)
        return ipg.Trace(*moved), (before.eligibility, update)

    first = ipg.Trace(jnp.zeros((STATES, flat.size)), tables.start)
    _, (traces, updates) = jax.lax.scan(one_step, first, length=400)

    def policy_of(flat):
        return policy_table(config, unravel(flat))

    assert_exact(updates.sum(0), tabular.policy_gradient(tables, policy_of, flat, GAMMA))
    slopes = jax.jacobian(lambda flat: tabular.visitation(tables, policy_of(flat), GAMMA))(flat)
    assert_exact(GAMMA * traces.sum(0), slopes)


def test_proposition_2_bounds_the_error_of_a_moving_policy():
    """With one row of weights an action, an action's features have the observation's norm."""
    config = ipg.Config(env="Acrobot-v1", policy="linear", semi_gradient=False, gamma=GAMMA)
    flat, unravel = ravel_pytree(ipg.init(config, jax.random.key(0)).params)

    def error_and_bound(drift, key):
        keys, length = jax.random.split(key, 3), 12
        obs = jax.random.normal(keys[0], (length, 6))
        thetas = jnp.cumsum(drift * jax.random.normal(keys[1], (length, flat.size)), 0)

        def one_step(traces, now):
            theta, obs, key = now
            action, score, ratio = ipg.choose(config, unravel(theta), obs, key)
            then, last = (ipg.policy(config, unravel(x), obs) for x in (theta, thetas[-1]))
            fresh = jax.grad(lambda x: ipg.policy(config, x, obs).log_prob(action))
            scores = (score, fresh(unravel(thetas[-1])))
            traces = [ipg.extend_trace(config, *x, ratio) for x in zip(traces, scores, strict=True)]
            return traces, jnp.abs(then.probs - last.probs).sum() * jnp.sqrt(obs @ obs + 1)

        steps = (thetas, obs, jax.random.split(keys[2], length))
        traces, terms = jax.lax.scan(one_step, [ipg.clear_trace(unravel(flat))] * 2, steps)
        kept, counterfactual = (ravel_pytree(trace.eligibility)[0] for trace in traces)
        return jnp.linalg.norm(kept - counterfactual), GAMMA ** (length - 1) * terms.sum()

    drifts, keys = jnp.logspace(-3, 1, 300), jax.random.split(jax.random.key(5), 300)
    error, bound = jax.jit(jax.vmap(error_and_bound))(drifts, keys)
    assert (error <= bound + 1e-10).all()
    assert (error > bound / 4).any()


def learned(module, env="CartPole-v0", prepare=lambda state: state, **settings):
    config = module.Config(env=env, total_steps=300, hidden_size=4, lr=2**-8, **settings)

    def train(key):
        start = prepare(module.init(config, key))
        state, curves = common.run(module.update, config, start, points=1)
        return jax.tree.map(jnp.subtract, state.params, start.params), curves["episodes"]

    change, episodes = jax.jit(train)(jax.random.key(6))
    assert episodes.sum() >= 3
    return change


def without_value(state):
    return state._replace(critic=jax.tree.map(jnp.zeros_like, state.critic))


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sgd"},
        {"optimizer": "adam", "semi_gradient": False},
        {"env": "Pendulum-v1", "gamma": 0.5, "env_params": {"max_steps_in_episode": 7}},
    ],
    ids=["sgd", "adam, full gradient", "gaussian, time limit"],
)
def test_the_four_algorithms_meet_at_their_limits(settings):
    of_ipg, of_reinforce = learned(ipg, **settings), learned(reinforce, **settings)
    assert_exact(learned(ipg_omega, omega=1.0, **settings), of_ipg)
    assert_exact(learned(ipg_omega, omega=0.0, **settings), of_reinforce)
    no_critic = {"prepare": without_value, "critic_lr": 0.0, "lam": 1.0}
    assert_exact(learned(ac_lambda, **no_critic, **settings), of_ipg)
    assert np.abs(ravel_pytree(of_ipg)[0] - ravel_pytree(of_reinforce)[0]).max() > 1e-5


def random_steps(count=40):
    """Steps that end episodes in both ways, each with a score [state, action]."""
    rng = np.random.default_rng(7)
    for _ in range(count):
        obs, final_obs = rng.integers(STATES, size=2)
        ending = rng.choice(3, p=[0.7, 0.15, 0.15])
        step = make_step(obs, 0, rng.normal(), ending == 1, ending == 2, final_obs)
        yield step, rng.normal(size=(STATES, 2))


def after_random_steps(module, *ratio, **settings):
    """The change of the policy's table, and the last state."""
    config, start = random_start(module, lr=0.1, **settings)
    learn, state = jax.jit(module.learn), start
    for step, score in random_steps():
        state = learn(config, state, step, start.params | {"out": {"w": score}}, *ratio)
    return state.params["out"]["w"] - start.params["out"]["w"], state


def test_reinforce_weighs_each_score_by_its_return():
    expected, episode = 0, []
    for step, score in random_steps():
        episode.append((step.reward, score))
        if step.done:
            gain = 0
            for reward, score in reversed(episode):
                gain = reward + GAMMA * gain
                expected += 0.1 * gain * score
            episode = []
    assert_exact(after_random_steps(reinforce)[0], expected)


def test_omega_and_the_baseline_against_a_naive_loop():
    expected = trace = stored = baseline = 0
    for step, score in random_steps():
        error = step.reward + (0 if step.terminated else GAMMA * baseline) - baseline
        baseline += 0.1 * error
        trace = GAMMA * trace + score
        stored = (1 - 0.3) * stored + error * trace
        expected += 0.1 * 0.3 * stored
        if step.done:
            expected += 0.1 * (1 - 0.3) * stored
            trace = stored = 0
    assert_exact(after_random_steps(ipg_omega, 1.0, omega=0.3, baseline=True)[0], expected)


@pytest.mark.parametrize("bootstrap", [True, False])
def test_ac_lambda_against_a_naive_loop(bootstrap):
    expected, value, actor_trace, critic_trace = 0, np.zeros(STATES), 0, 0
    for step, score in random_steps():
        stops = step.terminated or (step.truncated and not bootstrap)
        error = step.reward + (0 if stops else GAMMA * value[step.final_obs]) - value[step.obs]
        actor_trace = GAMMA * 0.7 * actor_trace + score
        critic_trace = GAMMA * 0.7 * critic_trace + np.eye(STATES)[step.obs]
        expected, value = expected + 0.1 * error * actor_trace, value + 0.2 * error * critic_trace
        if step.done:
            actor_trace = critic_trace = 0
    settings = {"lam": 0.7, "critic_lr": 0.2, "bootstrap_time_limit": bootstrap}
    change, state = after_random_steps(ac_lambda, **settings)
    assert_exact((change, state.critic), (expected, value))


def test_the_twins_differ_in_omega_alone():
    def definitions(module):
        body = ast.parse(inspect.getsource(module)).body
        return {node.name: ast.dump(node) for node in body if hasattr(node, "name")}

    plain, omega = definitions(ipg), definitions(ipg_omega)
    assert {name for name in omega if plain[name] != omega[name]} == {
        "Config",
        "State",
        "learn",
        "init",
    }
    assert ipg.Config.tuned == ipg_omega.Config.tuned
    assert vars(ipg.Config()).items() < vars(ipg_omega.Config()).items()
    assert_exact(learned(ipg_omega, omega=1.0, baseline=True), learned(ipg, baseline=True))
