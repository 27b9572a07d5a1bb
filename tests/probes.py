"""Environments whose right answers are known. Load one as `tests.probes:Class`."""

import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 5
    terminates_at: int = 1000


class OneState(environment.Environment):
    """Pays 1 at every step, and always looks the same."""

    @property
    def default_params(self):
        return Params()

    def observation(self, state):
        return jnp.ones(1)

    def reset_env(self, key, params):
        state = environment.EnvState(time=0)
        return self.observation(state), state

    def step_env(self, key, state, action, params):
        state = environment.EnvState(time=state.time + 1)
        return self.observation(state), state, 1.0, state.time >= params.terminates_at, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 1000, (1,))


class Clock(OneState):
    """Shows the time, so the last observation differs from the reset one."""

    def observation(self, state):
        return jnp.full(1, state.time, float)


class EarlyTruncation(Clock):
    """Truncates by a rule of its own, long before its time limit."""

    def is_truncated(self, state, params):
        return state.time >= 2


class Target(OneState):
    """Pays minus the squared distance of a continuous action from (0.5, -0.25)."""

    def step_env(self, key, state, action, params):
        obs, state, _, terminated, info = super().step_env(key, state, action, params)
        return obs, state, -((action - jnp.array([0.5, -0.25])) ** 2).sum(), terminated, info

    def action_space(self, params):
        return spaces.Box(-1, 1, (2,))
