"""A policy on whole episodes, for `sweep.play` and for `--eval-episodes`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from common import Episode, Task, where
from envs.task import ENDLESS
from sweep.store.policy import Policy

ENDLESS_STEPS = 10_000  # the cap on an episode that has no time limit
EPISODES_AT_ONCE = 128


class Rollout(NamedTuple):
    episode: Episode
    carry: Any
    steps: jax.Array
    score: jax.Array
    ended: jax.Array
    key: jax.Array


def step_cap(task: Task) -> int:
    return task.time_limit if task.time_limit < ENDLESS else ENDLESS_STEPS


def start(policy: Policy, key: jax.Array) -> Rollout:
    reset_key, key = jax.random.split(key)
    blank = jnp.int32(0), jnp.zeros(()), jnp.bool(False)
    return Rollout(policy.task.reset(reset_key), policy.first_carry(), *blank, key)


def advance(policy: Policy, greedy: bool, rollout: Rollout) -> Rollout:
    key, action_key, env_key = jax.random.split(rollout.key, 3)
    carry, action = policy.choose(rollout.carry, rollout.episode.obs, action_key, greedy)
    episode, step = policy.task.step(env_key, rollout.episode, action)
    return Rollout(episode, carry, rollout.steps + 1, step.score, step.done, key)


def play(policy: Policy, key: jax.Array, episodes: int, cap: int, greedy: bool) -> tuple:
    """Each episode's return, its length, and whether it ended within `cap` steps."""

    def is_running(rollout: Rollout) -> jax.Array:
        return ~rollout.ended & (rollout.steps < cap)

    @jax.vmap
    def step(rollout: Rollout) -> Rollout:
        return where(is_running(rollout), advance(policy, greedy, rollout), rollout)

    def one_batch(indices: jax.Array) -> tuple:
        first = jax.vmap(lambda index: start(policy, jax.random.fold_in(key, index)))(indices)
        last = jax.lax.while_loop(lambda rollouts: is_running(rollouts).any(), step, first)
        return last.score, last.steps, last.ended

    # Whole batches, since a remainder would be compiled a second time.
    batch = min(episodes, EPISODES_AT_ONCE)
    outcomes = jax.lax.map(one_batch, jnp.arange(episodes + -episodes % batch).reshape(-1, batch))
    return tuple(x.ravel()[:episodes] for x in outcomes)
