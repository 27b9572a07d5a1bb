"""A baseline: ppo_gae.py with a learned r̂(s, a) in place of each reward.

It removes the noise that a state does not show, with no hindsight. At λ = 1 it is Monte Carlo.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import common
from algos import ppo_gae as ppo
from algos.ppo_gae import Config, make_task

TORSO = common.Torso((), (32,), "relu")
EPOCHS, MINIBATCHES = 2, 4


class State(NamedTuple):
    agent: ppo.State
    model: common.Params
    opt_state: optax.OptState


def init(config: Config, key: jax.Array) -> State:
    task, (agent_key, key) = make_task(config), jax.random.split(key)
    torso, size = TORSO.init(key, (task.feature_shape[0] + task.action_size,))
    model = {"torso": torso, "out": common.init_dense(key, size, 1, scale=0)}
    return State(ppo.init(config, agent_key), model, ppo.make_optimizer(config, 0.0).init(model))


def predict(model: common.Params, inputs: jax.Array) -> jax.Array:
    return common.dense(model["out"], TORSO.apply(model["torso"], inputs))[..., 0]


def loss(model: common.Params, data: tuple) -> tuple[jax.Array, common.Metrics]:
    return ((predict(model, data[0]) - data[1]) ** 2).mean(), {}


def policy_step(config: Config, state: State, carry: None, obs: Any) -> tuple[None, Any]:
    return ppo.policy_step(config, state.agent, carry, obs)


def update(config: Config, state: State) -> tuple[State, common.Metrics]:
    task = make_task(config)
    key, rollout_key, shuffle_key, model_key = jax.random.split(state.agent.key, 4)
    agent, steps = ppo.rollout(config, state.agent, rollout_key)
    policy, value = ppo.actor_critic(config, agent, steps.obs)
    features = task.features(steps.obs)
    obs_scale = agent.obs_scale.including(features) if config.norm_obs else agent.obs_scale
    action = jax.nn.one_hot(steps.action, task.action_size) if task.discrete else steps.action
    inputs = jnp.dstack([obs_scale.standardise(features) if config.norm_obs else features, action])

    data = inputs.reshape(config.steps_per_update, -1), steps.reward.ravel()
    order = common.minibatches(model_key, config.steps_per_update, EPOCHS, MINIBATCHES)
    optimizer = ppo.make_optimizer(config, 3e-3)
    model, opt_state, _ = common.descend(loss, optimizer, state.model, state.opt_state, data, order)

    config = dataclasses.replace(config, gamma=ppo.rising_discount(config, agent.updates))
    predicted = steps._replace(reward=predict(model, inputs))
    agent = agent._replace(reward_tails=agent.reward_tails.including(predicted.reward))
    agent, reward = ppo.scale_rewards(config, agent, predicted)
    if config.norm_obs:
        reward += ppo.novelty_bonus(config, agent, steps)
    if config.bootstrap_limit:
        at_limit = jax.vmap(lambda steps: ppo.time_limit_value(config, agent, steps))(steps)
        reward += config.gamma * at_limit
    values = jnp.column_stack([value, ppo.actor_critic(config, agent, agent.episodes.obs)[1]])
    estimate = jax.vmap(ppo.gae, (0, 0, 0, None, None))
    advantage = estimate(reward, steps.done, values, config.gamma, config.gae_lambda)
    log_prob = policy.log_prob(steps.action)
    batch = ppo.Batch(steps.obs, steps.action, log_prob, value, advantage, advantage + value)
    agent = agent._replace(obs_scale=obs_scale)
    agent, metrics = ppo.improve_policy(config, agent, batch, shuffle_key)
    agent = ppo.stagger(config, agent, steps, jax.random.fold_in(rollout_key, 2))
    agent = agent._replace(updates=agent.updates + 1, key=key)
    return State(agent, model, opt_state), common.episode_metrics(steps) | metrics


act = common.actor(policy_step)
