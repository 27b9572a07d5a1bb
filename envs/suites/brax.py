"""Brax, without its wrappers: their reset reuses the first state and loses the last observation."""

import functools
from typing import Any

import jax
from brax import envs as brax_envs
from flax import struct
from gymnax.environments import environment, spaces

from envs.errors import SettingError, require_known
from envs.suites.adapter import Adapter, Outcome

BACKENDS = ("generalized", "positional", "spring", "mjx")


@struct.dataclass
class EnvParams(environment.EnvParams):
    backend: str = struct.field(pytree_node=False, default=BACKENDS[0])
    max_steps_in_episode: int = 1000


class Brax(Adapter):
    def __init__(self, task: str) -> None:
        env, self.task = _simulator(task, BACKENDS[0]), task
        super().__init__(env, spaces.Box(-1, 1, (env.action_size,)), EnvParams.max_steps_in_episode)

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def begin(self, key: jax.Array, params: EnvParams) -> tuple[Any, Any]:
        state = _simulator(self.task, params.backend).reset(key)
        return state.obs, state

    def advance(self, key: jax.Array, state: Any, action: Any, params: EnvParams) -> Outcome:
        state = state.replace(metrics=dict(state.metrics))  # Brax writes into it
        state = _simulator(self.task, params.backend).step(state, action)
        return Outcome(state.obs, state, state.reward, state.done > 0, {})


@functools.cache
def _simulator(task: str, backend: str) -> Any:
    if backend not in BACKENDS:
        raise SettingError("env_params.backend", f"must be one of {', '.join(BACKENDS)}")
    with jax.ensure_compile_time_eval():
        try:
            return brax_envs.get_environment(task, backend=backend)
        except ValueError as error:
            raise SettingError("env_params.backend", f"brax/{task} says: {error}") from error


def make(task: str) -> Brax:
    require_known(task, brax_envs._envs, "brax")
    return Brax(task)
