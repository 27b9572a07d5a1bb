"""Pgx's games for one player. The observation is a dict of `board` and `action_mask`."""

from typing import Any

import jax
import jax.numpy as jnp
import pgx
from gymnax.environments import spaces

from envs.errors import UnknownEnvironment, require_known
from envs.reading.task import NO_TIME_LIMIT
from envs.suites.adapter import Adapter, Outcome

FREEWAY_STEPS = 2501


class Pgx(Adapter):
    def begin(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        state = self.env.init(key)
        if hasattr(state, "_terminate_timer"):  # Freeway's, which would end it as a termination
            state = state.replace(_terminate_timer=jnp.int32(NO_TIME_LIMIT))
        return _observation(state), state

    def advance(self, key: jax.Array, state: Any, action: Any, params: Any) -> Outcome:
        state = self.env.step(state, action, key)
        return Outcome(_observation(state), state, state.rewards[0], state.terminated, {})


def _observation(state: Any) -> dict[str, jax.Array]:
    return {"board": state.observation, "action_mask": state.legal_action_mask}


def make(task: str) -> Pgx:
    require_known(task, pgx.available_envs(), "pgx")
    env = pgx.make(task)  # type: ignore[arg-type]
    if env.num_players > 1:
        raise UnknownEnvironment(f"pgx/{task} has {env.num_players} players, and purepg trains one")
    (actions,) = jax.eval_shape(env.init, jax.random.key(0)).legal_action_mask.shape
    limit = FREEWAY_STEPS if task == "minatar-freeway" else NO_TIME_LIMIT
    return Pgx(env, spaces.Discrete(actions), limit)
