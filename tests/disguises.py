"""One small problem, and the disguises that leave it the same problem. All are parameters."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from tests.probes import Holding, Small


@struct.dataclass
class Params(environment.EnvParams):
    reward_scale: float = 1.0
    reward_offset: float = 0.0
    obs_scale: float = 1.0
    obs_offset: float = 0.0
    gravity: float = 9.81  # a feature that never varies
    reach: float = 1.0  # the actions' range
    reports_limit: float = 0.0  # 1 if `step_env` says `done` at the time limit
    max_steps_in_episode: int = 7


class Steer(environment.Environment):
    """Push a point that the wind moves back to 0."""

    @property
    def default_params(self):
        return Params()

    def seen(self, x, params):
        features = jnp.array([x, x > 0.5]) * params.obs_scale + params.obs_offset
        return jnp.append(features, params.gravity)

    def push(self, action, params):
        return action[0] / params.reach

    def falls(self, x):
        return False

    def reset_env(self, key, params):
        x = jax.random.uniform(key, minval=-1)
        return self.seen(x, params), Holding(time=0, x=x)

    def step_env(self, key, state, action, params):
        x = (state.x + self.push(action, params) / 2 + jax.random.normal(key) / 5).clip(-2, 2)
        time, reward = state.time + 1, -abs(x) * params.reward_scale + params.reward_offset
        done = self.falls(x) | (params.reports_limit > 0) & (time >= params.max_steps_in_episode)
        return self.seen(x, params), Holding(time=time, x=x), reward, done, {}

    def action_space(self, params):
        return spaces.Box(-params.reach, params.reach, (1,))

    def observation_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, (3,))


class Nudge(Steer):
    """With three discrete actions."""

    def push(self, action, params):
        return action - 1.0

    def action_space(self, params):
        return spaces.Discrete(3)


class Ledge(Nudge):
    """An action can end its episode, so an offset to its rewards would change it."""

    def falls(self, x):
        return x > 1


class Rewritten(Nudge):
    """It ends itself after seven steps, and its code lets an action reach that end."""

    def falls(self, x):
        return jnp.isnan(x)

    def step_env(self, key, state, action, params):
        obs, state, reward, done, info = super().step_env(key, state, action, params)
        time = jax.lax.switch(action, [lambda: state.time] * 3)
        return obs, state.replace(time=time), reward, done | (time >= 7), info


class SpareMotor(Steer):
    """Its second and third actions do nothing."""

    def action_space(self, params):
        return spaces.Box(-params.reach, params.reach, (3,))


class SpareButtons(Steer):
    """Of its nine discrete actions, seven do nothing."""

    def push(self, action, params):
        return 1.0 * (action == 0) - (action == 1)

    def action_space(self, params):
        return spaces.Discrete(9)


class Harvest(Small):
    """Each day, sow (0) to double all later harvests, or reap (1). It shows its size and the day.

    In 4 days the best is 8, by sowing two or three times. With no horizon it would sow for ever.
    """

    @property
    def default_params(self):
        return Params(max_steps_in_episode=4)

    def reset_env(self, key, params):
        return jnp.zeros(2), Holding(time=0, x=0)

    def step_env(self, key, state, action, params):
        later = Holding(time=state.time + 1, x=state.x + 1 - action)
        done = (params.reports_limit > 0) & (later.time >= params.max_steps_in_episode)
        return jnp.array([later.x, later.time], float), later, action * 2.0**state.x, done, {}

    observation_space = lambda self, params: spaces.Box(0, 4, (2,))  # noqa: E731
