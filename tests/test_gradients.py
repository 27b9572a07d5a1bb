"""`jax.grad` through a whole run, against an exact derivative and against differences."""

import dataclasses

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import common
from algos import ac_lambda, ipg, ipg_omega, ppo, ppo_gae, reinforce

ONLINE = {"optimizer": "adam", "policy": "linear", "env": "Catch-bsuite", "total_steps": 30}
SMALL_PPO = {"num_envs": 2, "num_steps": 4, "hidden_size": 2, "update_epochs": 1}
SMALL_PPO |= {"num_minibatches": 1, "env": "FrozenLake-misc", "total_steps": 16}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Growth(common.BaseConfig):
    env: str = "CartPole-v1"
    total_steps: int = 5
    rate: float = 1.0


@pytest.mark.parametrize("shape", [(), (2,), (2, 3)])
def test_it_reaches_each_entry_of_an_array_of_the_environment(float64, shape):
    def update(config, state):
        state = config.rate * state + (config.env_params["costs"] ** 2).sum()
        return state, {"return": common.Pooled(state[0], 1), "mean_reward": state[1]}

    def last(rate, costs):
        train = common.trainer(lambda config, key: jnp.zeros(2), update)
        return train(Growth(rate=rate, env_params={"costs": costs}), jax.random.key(0))[0][0]

    def exact(rate, costs):
        return (costs**2).sum() * (1 - rate**5) / (1 - rate)

    costs = jnp.asarray(np.random.default_rng(0).normal(size=shape))
    found, expected = (jax.jit(jax.grad(f, (0, 1)))(0.5, costs) for f in (last, exact))
    jax.tree.map(np.testing.assert_allclose, found, expected)


@pytest.mark.parametrize("module", [ppo, ipg, ipg_omega, reinforce, ac_lambda])
def test_it_passes_adam_where_a_weight_has_had_no_gradient(float64, module):
    """A feature that has always been 0 has such weights."""
    settings = SMALL_PPO if module is ppo else ONLINE

    @jax.jit
    @jax.value_and_grad
    def moved(lr):
        state = module.train(module.Config(**settings, lr=lr), jax.random.key(0))[0]
        return (ravel_pytree(state.params)[0] ** 2).sum()

    (low, _), (_, slope), (high, _) = (moved(0.01 + change) for change in (-1e-5, 0, 1e-5))
    assert abs(slope) > 1e-3 and slope == pytest.approx(float(high - low) / 2e-5, rel=1e-4)


def test_it_passes_a_minibatch_whose_advantages_are_all_equal():
    policy, zeros = distrax.Categorical(jnp.zeros((4, 2))), jnp.zeros(4)

    def both(size):
        batch = ppo.Batch(None, None, zeros.astype(int), zeros, zeros, size + zeros)
        metrics = ppo.ppo_loss(ppo.Config(), policy, zeros, batch)[1]
        scores = ppo_gae.standardise_advantages(ppo_gae.Config(adv_memory=0.0), size + zeros, 1.0)
        return metrics["policy_loss"], scores.sum()

    assert jax.jit(jax.jacfwd(both))(1.0) == (0, 0)
