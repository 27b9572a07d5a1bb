"""The control suite of MuJoCo Playground. Its other tasks download their models."""

from typing import Any

import jax
from gymnax.environments import spaces
from mujoco_playground import dm_control_suite

from envs.errors import require_known
from envs.suites.adapter import Adapter, Outcome


class Playground(Adapter):
    def begin(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        state = self.env.reset(key)
        return state.obs, state

    def advance(self, key: jax.Array, state: Any, action: Any, params: Any) -> Outcome:
        state = jax.tree.map(lambda x: x, state)  # Playground writes into its dicts
        state = self.env.step(state, action)
        return Outcome(state.obs, state, state.reward, state.done > 0, {})


def make(task: str) -> Playground:
    require_known(task, dm_control_suite.ALL_ENVS, "playground")
    config = dm_control_suite.get_default_config(task)
    config.impl = "jax"  # its default, Warp, is made for a card
    env = dm_control_suite.load(task, config)
    return Playground(env, spaces.Box(-1, 1, (env.action_size,)), config.episode_length)
