"""Tasks of credit assignment. The twins were not designed on the first or the last."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.environments.bsuite import UmbrellaChain

from envs.diagnostic.delayed_effect import DelayedEffect, EnvParams, EnvState

CODE_SIZE, BLUR = 10, 0.3


class BlurredEffect(DelayedEffect):
    """Longer, with three cues, and shown as a dense code with noise in it, beside the time."""

    @property
    def default_params(self) -> EnvParams:
        return EnvParams(length=20, cues=3, noise=1.5)

    def reset_env(self, key: jax.Array, params: EnvParams) -> tuple[jax.Array, EnvState]:
        obs, state = super().reset_env(key, params)
        return self._blurred(key, obs, state, params), state

    def step_env(self, key: jax.Array, state: EnvState, action: Any, params: EnvParams) -> Any:
        obs, state, *outcome = super().step_env(key, state, action, params)
        return self._blurred(key, obs, state, params), state, *outcome

    def observation_space(self, params: EnvParams) -> spaces.Box:
        return spaces.Box(-jnp.inf, jnp.inf, (CODE_SIZE + 1,))

    def _blurred(self, key: jax.Array, obs: jax.Array, state: EnvState, params: Any) -> jax.Array:
        codes = np.random.default_rng(0).normal(size=(len(obs), CODE_SIZE))
        blur = BLUR * jax.random.normal(jax.random.fold_in(key, 1), (CODE_SIZE,))
        return jnp.append(obs @ codes + blur, state.time / params.length)


@struct.dataclass
class Flight(environment.EnvState):
    target: jax.Array
    miss: jax.Array
    lands_at: jax.Array
    luck: jax.Array


class LateLanding(environment.Environment):
    """A throw in two dimensions lands after 8 to 24 steps, and is paid, with noise, 3 steps later.

    The observation has the target at first, and from the landing on the signed miss.
    """

    @property
    def default_params(self) -> environment.EnvParams:
        return environment.EnvParams(max_steps_in_episode=100)

    def reset_env(self, key: jax.Array, params: Any) -> tuple[jax.Array, Flight]:
        target_key, delay_key = jax.random.split(key)
        target = jax.random.uniform(target_key, (2,), minval=-1, maxval=1)
        lands_at = jax.random.randint(delay_key, (), 8, 25)
        state = Flight(jnp.int32(0), target, jnp.zeros(2), lands_at, jnp.zeros(()))
        return self.get_obs(state), state

    def step_env(self, key: jax.Array, state: Flight, action: Any, params: Any) -> Any:
        miss = jnp.where(state.time == 0, action - state.target, state.miss)
        success, is_paid = jnp.exp(-(miss**2).sum()), state.time == state.lands_at + 3
        reward = state.luck + is_paid * success
        state = Flight(state.time + 1, state.target, miss, state.lands_at, jax.random.normal(key))
        return self.get_obs(state), state, reward, is_paid, {"success": success}

    def get_obs(self, state: Flight, params: Any = None, key: Any = None) -> jax.Array:
        throw = (state.time == 0) * jnp.append(state.target, 1)
        landing = (state.time >= state.lands_at) * jnp.append(state.miss, 1)
        return jnp.hstack([throw, landing, state.luck])

    def action_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-3, 3, (2,))

    def observation_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-jnp.inf, jnp.inf, (7,))


class Umbrella(UmbrellaChain):
    """UmbrellaChain-bsuite, which also logs its last reward: the return without its coin flips."""

    def step_env(self, key: jax.Array, state: Any, action: Any, params: Any) -> Any:
        obs, state, reward, done, info = super().step_env(key, state, action, params)
        return obs, state, reward, done, info | {"last_reward": reward}


def umbrella_with_distractors() -> Umbrella:
    """As in bsuite's umbrella experiments, which add random bits to the observation."""
    return Umbrella(n_distractor=20)
