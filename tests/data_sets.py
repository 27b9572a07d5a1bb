"""Worlds of one step whose every score is known, for tests of held-out tests."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers import LogWrapper

from envs import instances
from tests.probes import Holding

# What the last action earns on each instance. The first earns nothing.
WORTH = {"train": [1.0, 2, 3], "validation": [-1.0, -2], "test": [1.0, 10, 100, 1000, 10_000]}


@struct.dataclass
class Params(environment.EnvParams):
    split: str = struct.field(pytree_node=False, default="train")
    csv: str = struct.field(pytree_node=False, default="")
    instance: int = instances.ANY
    noise: float = 0.0
    length: float = 0.0
    cap: float = 1.0
    side: int = struct.field(pytree_node=False, default=1)
    max_steps_in_episode: int = 1


class Lottery(environment.Environment):
    """Pays `length`, some noise, and for the last action the worth of a random instance."""

    default_params = Params()

    def __init__(self, prize=0.0):
        super().__init__()
        self.prize = prize

    def worth(self, params):
        return jnp.array(np.loadtxt(params.csv, ndmin=1) if params.csv else WORTH[params.split])

    def choose(self, key, params):
        return jax.random.randint(key, (), 0, len(self.worth(params)))

    def reset_env(self, key, params):
        state = Holding(time=0, x=self.worth(params)[self.choose(key, params)])
        return jnp.zeros((params.side, params.side)), state

    def step_env(self, key, state, action, params):
        luck = params.noise * jax.random.normal(key)
        reward = jnp.sum(action) * state.x + luck + params.length + self.prize
        obs, state = jnp.zeros((params.side, params.side)), state.replace(time=state.time + 1)
        return obs, state, reward, True, {"worth": state.x}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 1, (params.side, params.side))

    def draw(self, cards):
        """Nothing to do with pictures."""


class Exam(Lottery):
    def instances_in_split(self, params):
        return len(self.worth(params))

    def choose(self, key, params):
        return instances.pick(key, self, params)


def logged_exam():
    return LogWrapper(Exam())


class Careless(Exam):
    choose = Lottery.choose


class Push(Lottery):
    def action_space(self, params):
        return spaces.Box(0, params.cap, (1,))


class Texty(Lottery):
    NAMES = "=1+1", "-cost", "$ per 100%_x", "a/b", "file", "allow_pickle", "length", "seed"

    def step_env(self, key, state, action, params):
        *outcome, _ = super().step_env(key, state, action, params)
        return *outcome, dict.fromkeys(self.NAMES, 7.0)


def last(obs, key):
    return 1


def peek(obs, key):
    return obs["privileged_state"][0] > 0.5
