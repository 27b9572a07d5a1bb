"""The applied tasks: published optima, and exact scores beside simulation."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs
from envs.applied import counts, dispatch, lost_sales
from experiments import bed

ZIPKIN = {(2, 4): 4.395, (3, 4): 4.599, (4, 4): 4.729, (2, 9): 6.094, (3, 9): 6.531, (4, 9): 6.836}
SMALL = {
    "LostSales": {"lead_time": 2},
    "Perishable": {"lifetime": 2},
    "Storage": {},
    "Pricing": {},
}


def simulated(name, overrides, choose, steps=2000):
    """The mean reward a step after a burn-in, and its standard error."""
    task = envs.Task(*envs.make(name, **overrides))

    def run(key):
        def step(episode, key):
            action = choose(episode.obs, jax.random.fold_in(key, 2))
            episode, step = task.step(key, episode, action)
            return episode, step.reward

        return jax.lax.scan(step, task.reset(key), jax.random.split(key, steps))[1][200:].mean()

    means = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 64))
    return float(means.mean()), float(means.std()) / 8


@pytest.mark.parametrize(
    ("lead_time", "penalty"),
    [pytest.param(*key, marks=[pytest.mark.slow] * (key[0] == 4)) for key in ZIPKIN],
)
def test_lost_sales_has_the_published_optima(lead_time, penalty):
    env, params = envs.make("LostSales", lead_time=lead_time, penalty=penalty)
    assert -env.best_score(params) == pytest.approx(ZIPKIN[lead_time, penalty], abs=6e-4)


@pytest.mark.parametrize("lead_time", [1, 2, 3])
def test_the_quick_backup_of_lost_sales_is_the_plain_one(float64, lead_time):
    env, params = envs.make("LostSales", lead_time=lead_time, max_stock=7, max_order=3)
    values = jax.random.normal(jax.random.key(0), env.sizes(params))
    plain = counts.Counts.action_values(env, values, params)
    np.testing.assert_allclose(env.action_values(values, params), plain, atol=1e-12)


@pytest.mark.parametrize("name", SMALL)
def test_a_policys_exact_score_is_what_it_earns(name):
    env, params = envs.make(name, **SMALL[name])
    shape = (*env.sizes(params), env.action_space(params).n)
    logits = 2 * jax.random.normal(jax.random.key(1), shape)
    mean, error = simulated(
        name, SMALL[name], lambda obs, key: jax.random.categorical(key, logits[*obs.astype(int)])
    )
    exact, steps = env.score(params, jax.nn.softmax(logits)), 50 if name == "Pricing" else 1
    assert exact / steps == pytest.approx(mean, abs=4 * error)
    assert exact < env.best_score(params)


def test_the_optimum_is_the_best_of_all_deterministic_policies():
    env, params = envs.make("Perishable", lifetime=1, max_order=2, demand=1.5)
    policies = np.eye(3)[[*itertools.product(range(3), repeat=3)]]
    best = max(env.score(params, policy) for policy in policies)
    assert env.best_score(params) == pytest.approx(best, abs=1e-5)


def test_never_ordering_loses_every_sale_and_a_base_stock_is_near_the_best():
    env, params = envs.make("LostSales", lead_time=2, penalty=4)

    def cost(level):
        orders = lost_sales.base_stock(env.observations(params), level, params.max_order)
        return -env.score(params, np.eye(params.max_order + 1)[orders])

    assert cost(0) == pytest.approx(4 * 5)
    assert min(map(cost, range(14, 19))) == pytest.approx(4.64, abs=0.005)  # Zipkin's table


def test_one_busy_server_waits_as_queueing_theory_says():
    """Pollaczek and Khinchine: with Poisson arrivals the mean wait is λ·E[S²] / 2(1 − λ)."""
    rate, square = 0.3, 0.6**2 * 2.5 / 0.5
    mean, _ = simulated("Dispatch", {"load": rate / 2.5}, lambda *_: jnp.int32(3), 20_000)
    assert -mean == pytest.approx(1 + rate * square / (2 * (1 - rate)), rel=0.03)


def test_the_rule_for_jobs_is_far_better_than_chance():
    rule, _ = simulated("Dispatch", {}, lambda obs, _: dispatch.soonest_finish(obs))
    chance, _ = simulated("Dispatch", {}, lambda _, key: jax.random.randint(key, (), 0, 4))
    assert chance < 5 * rule < 0


def test_the_halves_of_the_bed_share_no_kind_and_no_task():
    design, exam = bed.steps(bed.DESIGN), bed.steps(bed.EXAM)
    assert not bed.DESIGN.keys() & bed.EXAM.keys() and not design.keys() & exam.keys()
    assert min(len(design), len(exam)) >= 12
