"""Two tasks in which only the first action matters, and a model of the reward does not help.

They are `DelayedEffect`, except that each noisy reward shows in the observation one step before it
is paid. So the reward is a function of the state, and no averaging removes the noise.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from envs.reading.task import NO_TIME_LIMIT

CUES = 4


@struct.dataclass
class EnvParams(environment.EnvParams):
    noise: float = struct.field(default=2.0, metadata={"at_least": 0})
    length: int = struct.field(pytree_node=False, default=12, metadata={"at_least": 2})
    max_steps_in_episode: int = NO_TIME_LIMIT


@struct.dataclass
class EnvState(environment.EnvState):
    cue: jax.Array
    success: jax.Array
    luck: jax.Array  # the next reward, before `noise` scales it


class SeenNoise(environment.Environment):
    """Name the cue. The observation is a cue, waiting, lost or won, one-hot, and then the luck."""

    continuing = False

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    def reset_env(self, key: jax.Array, params: EnvParams) -> tuple[jax.Array, EnvState]:
        nothing = jnp.zeros(())
        state = EnvState(time=jnp.int32(0), cue=self.draw_cue(key), success=nothing, luck=nothing)
        return self.get_obs(state, params), state

    def step_env(
        self, key: jax.Array, state: EnvState, action: Any, params: EnvParams
    ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict]:
        time = state.time + 1
        success = jnp.where(time == 1, self.score(action, state.cue), state.success)
        is_paid = time == params.length
        reward = jnp.where(is_paid, success, params.noise * state.luck)
        luck = jnp.where(time < params.length - 1, jax.random.normal(key), 0)
        state = EnvState(time=time, cue=state.cue, success=success, luck=luck)
        return self.get_obs(state, params), state, reward, is_paid, {"success": success}

    def draw_cue(self, key: jax.Array) -> jax.Array:
        return jax.random.randint(key, (), 0, CUES, jnp.int32)

    def score(self, action: Any, cue: jax.Array) -> jax.Array:
        return (action == cue).astype(float)

    def get_obs(self, state: EnvState, params: Any = None, key: Any = None) -> jax.Array:
        result = jnp.where(state.time >= params.length - 1, 1 + (state.success > 0), 0)
        shown = jnp.where(state.time == 0, state.cue, CUES + result)
        return jnp.append(jax.nn.one_hot(shown, CUES + 3), state.luck)

    def action_space(self, params: EnvParams) -> spaces.Space:
        return spaces.Discrete(CUES)

    def observation_space(self, params: EnvParams) -> spaces.Box:
        return spaces.Box(-jnp.inf, jnp.inf, (CUES + 4,))


class Aim(SeenNoise):
    """Throw at a target in [−1, 1]. A miss by d is a success of exp(−2d²).

    The observation is a flag and the target at the first step, a flag and the success at the last,
    and the luck.
    """

    def draw_cue(self, key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, minval=-1, maxval=1)

    def score(self, action: Any, cue: jax.Array) -> jax.Array:
        return jnp.exp(-2 * (jnp.squeeze(action) - cue) ** 2)

    def get_obs(self, state: EnvState, params: Any = None, key: Any = None) -> jax.Array:
        throw = (state.time == 0) * jnp.array([1, state.cue])
        landing = (state.time >= params.length - 1) * jnp.array([1, state.success])
        return jnp.hstack([throw, landing, state.luck])

    def action_space(self, params: EnvParams) -> spaces.Space:
        return spaces.Box(-3, 3, (1,))

    def observation_space(self, params: EnvParams) -> spaces.Box:
        return spaces.Box(-jnp.inf, jnp.inf, (5,))
