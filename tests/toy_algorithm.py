"""A policy that ignores the state, so that it compiles at once and its returns can be predicted."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

import common
import envs
import sweep
from common import setting


@dataclass(frozen=True, kw_only=True)
class Config(common.BaseConfig):
    env: str = setting("AdaptChain", "the environment")
    total_steps: int = setting(200, "steps for each seed")
    num_envs: int = setting(1, "steps in an update", at_least=1)
    lr: float = setting(0.01, "step size", at_least=0)
    lean: float = setting(1.0, "the last action's first logit; 50 means always, and -50 never")
    fail_at: float = setting(-1.0, "the update that turns the policy to NaN")
    clip: bool = setting(False, "clip rewards")
    rule: Literal["up", "down"] = setting("up", "which way to step")

    tuned = {"SwitchStay": {"lr": 0.5}}

    @property
    def steps_per_update(self):
        return self.num_envs


class State(NamedTuple):
    logits: jax.Array
    episodes: common.Episode
    updates: jax.Array
    key: jax.Array


def make_task(config):
    return common.Task(*envs.make(config.env, **config.env_params))


def init(config, key):
    task = make_task(config)
    logits = jnp.zeros(task.action_size).at[-1].set(config.lean)
    episodes = jax.vmap(lambda _: task.reset(key))(jnp.arange(config.num_envs))
    return State(logits, episodes, jnp.int32(0), key)


def act(config, state, obs, key):
    return jax.random.categorical(key, state.logits)


def update(config, state):
    keys = jax.random.split(state.key, 1 + config.num_envs)

    def step(key, episode):
        return make_task(config).step(key, episode, act(config, state, episode.obs, key))

    episodes, steps = jax.vmap(step)(keys[1:], state.episodes)
    reward = jnp.clip(steps.reward, -1, 1) if config.clip else steps.reward
    score = jax.nn.one_hot(steps.action, len(state.logits)) - jax.nn.softmax(state.logits)
    change = config.lr * (reward[:, None] * score).mean(0)
    logits = state.logits + (change if config.rule == "up" else -change)
    logits = jnp.where(state.updates == config.fail_at, jnp.nan, logits)
    return State(logits, episodes, state.updates + 1, keys[0]), common.episode_metrics(steps)


if __name__ == "__main__":
    sweep.main(Config, init, update, act)
