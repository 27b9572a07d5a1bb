"""Environments whose right answers are known. Load one as `tests.probes:Class`."""

import gymnasium
import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers import LogWrapper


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


@struct.dataclass
class Holding(environment.EnvState):
    x: jnp.ndarray


class Small(environment.Environment):
    """One state and two actions, for `limit` steps."""

    limit = 1

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=self.limit)

    def reset_env(self, key, params):
        return jnp.int32(0), Holding(time=0, x=0)

    def step_env(self, key, state, action, params):
        return jnp.int32(0), state.replace(time=state.time + 1), 0.1, False, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Discrete(1)


class ShortOrLong(Small):
    """Pays 1 a step for 1 or 100 steps, equally likely, so every policy's mean return is 50.5."""

    limit = 200

    def reset_env(self, key, params):
        return jnp.int32(0), Holding(time=0, x=1 + 99 * jax.random.bernoulli(key))

    def step_env(self, key, state, action, params):
        time = state.time + 1
        return jnp.int32(0), state.replace(time=time), 1.0, time >= state.x, {}


class Drift(Small):
    """Starts at the integer 0, and each step adds a half and pays the sum: 5 an episode."""

    limit = 4

    def step_env(self, key, state, action, params):
        state = Holding(time=state.time + 1, x=state.x + 0.5)
        return jnp.int32(0), state, state.x, False, {}


class Push(Small):
    """A 2×3 action in [-1, 1] pays its mean."""

    def step_env(self, key, state, action, params):
        return jnp.int32(0), state, action.mean(), True, {}

    def action_space(self, params):
        return spaces.Box(-1.0, 1.0, (2, 3))


class WholeNumber(Small):
    """A whole number pays minus its distance from a half."""

    def step_env(self, key, state, action, params):
        return jnp.int32(0), state, -abs(action[0] - 0.5), True, {}

    def action_space(self, params):
        return spaces.Box(-3, 3, (1,), jnp.int32)


class CountsFromOne(Small):
    """Its observation is 1 or 2, which is not a Discrete(2)."""

    def reset_env(self, key, params):
        return jax.random.randint(key, (), 1, 3), Holding(time=0, x=0)

    def observation_space(self, params):
        return spaces.Discrete(2)


class Masked(Small):
    """Two of four actions are legal at each step. An illegal one pays -1000, and the cue pays 1."""

    limit = 5

    def reset_env(self, key, params):
        cue = jax.random.randint(key, (), 0, 4)
        mask = (jnp.arange(4) - cue) % 4 < 2
        obs = {"cue": cue, "action_mask": mask, "noise": jax.random.normal(key, (2,))}
        return obs, Holding(time=0, x=cue)

    def step_env(self, key, state, action, params):
        offset = (action - state.x) % 4
        obs, fresh = self.reset_env(key, params)
        reward = (offset == 0) - 1000.0 * (offset >= 2)
        return obs, fresh.replace(time=state.time + 1), reward, False, {"illegal": offset >= 2}

    def action_space(self, params):
        return spaces.Discrete(4)

    def observation_space(self, params):
        return spaces.Dict({"cue": spaces.Discrete(4), "noise": spaces.Box(-9, 9, (2,))})


class DeadEnd(Masked):
    """Some states allow no action."""

    def reset_env(self, key, params):
        obs, state = super().reset_env(key, params)
        return obs | {"action_mask": obs["action_mask"] & (obs["cue"] > 0)}, state


class TwoDials(Small):
    """Two discrete choices at once, of which (1, 2) pays."""

    def step_env(self, key, state, action, params):
        return jnp.int32(0), state, 1.0 * (action[0] == 1) * (action[1] == 2), True, {}

    def action_space(self, params):
        return spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])


class FiveValues:
    """No gymnax class: a `step` of five values, and parameters with no time limit."""

    default_params = None
    action_space, observation_space = Small.action_space, Small.observation_space

    def reset(self, key, params):
        return jnp.int32(0), jnp.int32(0)

    def step(self, key, time, action, params):
        return jnp.int32(0), (time + 1) % 3, 2.0, time == 2, {}


class Logged(LogWrapper):
    def __init__(self):
        super().__init__(OneState())


def factory():
    return Drift(), environment.EnvParams(max_steps_in_episode=2)


class Endless(OneState):
    """Never ends, and says so only by a limit that no run reaches."""

    @property
    def default_params(self):
        return Params(max_steps_in_episode=10**9)

    def step_env(self, key, state, action, params):
        obs, state, reward, _, info = super().step_env(key, state, action, params)
        return obs, state, reward, state.time >= params.max_steps_in_episode, info


class OldClock:
    """Five values, with the time limit folded into `done` and a reset that hides the last state."""

    default_params = Params()
    action_space, observation_space = OneState.action_space, OneState.observation_space

    def reset(self, key, params):
        return jnp.zeros(1), jnp.int32(0)

    def step(self, key, time, action, params):
        done = (time + 1 >= params.max_steps_in_episode) | (time + 1 >= params.terminates_at)
        time = jnp.where(done, 0, time + 1)
        return jnp.full(1, time, float), time, 1.0, done, {}


class Thermostat(Small):
    """Choose 16 to 26 degrees. 23 pays 1."""

    def step_env(self, key, state, action, params):
        return jnp.int32(0), state, 1 - abs(action[0] - 23) / 5, True, {}

    def action_space(self, params):
        return spaces.Box(16.0, 26.0, (1,))


class Achiever(Small):
    """Each episode gains one of two achievements, which are percentages."""

    geometric_means = {"score": "got/"}

    def step_env(self, key, state, action, params):
        got = {"got/first": 100.0 * (action == 0), "got/second": 100.0 * (action == 1)}
        return jnp.int32(0), state, 0.0, True, got


class Dials(Small):
    """Twelve dials of five settings. Dial i pays at setting i mod 4, and none may be set to 4."""

    def reset_env(self, key, params):
        obs = {"x": jnp.zeros(1), "action_mask": jnp.tile(jnp.arange(5) < 4, (12, 1))}
        return obs, environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        pay = (action == jnp.arange(12) % 4).sum() - 1000 * (action == 4).any()
        return *self.reset_env(key, params), 1.0 * pay, True, {}

    def action_space(self, params):
        return gymnasium.spaces.MultiDiscrete([5] * 12)

    def observation_space(self, params):
        return None


class Costly(OneState):
    """Its info has the time, as three scores."""

    summed_scores, averaged_scores = ("total",), ("average",)

    def step_env(self, key, state, action, params):
        *outcome, _ = super().step_env(key, state, action, params)
        return *outcome, dict.fromkeys(("last", "total", "average"), state.time + 1)


class EndlessCosts(Costly):
    default_params = Params(max_steps_in_episode=2**31 - 1, terminates_at=2**31 - 1)


class Marathon(OneState):
    default_params = Params(max_steps_in_episode=10**6, terminates_at=15_000)


@struct.dataclass
class ValveParams(Params):
    limit: float = 1.0


class Valve(OneState):
    """Set a valve to the number that is shown."""

    default_params = ValveParams()

    def reset_env(self, key, params):
        return jax.random.uniform(key, (1,)) + 2, environment.EnvState(time=jax.random.uniform(key))

    def step_env(self, key, state, action, params):
        return jnp.zeros(1), state, 1 - abs(action[0] - (state.time - 0.5)), True, {}

    def action_space(self, params):
        return spaces.Box(-params.limit, params.limit, (1,))
