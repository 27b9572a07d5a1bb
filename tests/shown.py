"""An environment that is only an observation and its spaces."""

import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces

import common
from experiments.structure import tasks
from experiments.traps.game import Game, Turn


class Shown(Game):
    """It shows one observation for ever."""

    default_params = tasks.Params()

    def __init__(self, obs, actions, space=None):
        self.obs, self.actions, self.space = obs, actions, space

    def show(self, state, params):
        return self.obs

    def play(self, key, state, action, params):
        return Turn(state.board, 0.0)

    def action_space(self, params):
        if isinstance(self.actions, tuple):
            return spaces.Tuple([spaces.Discrete(n) for n in self.actions])
        return spaces.Discrete(self.actions) if isinstance(self.actions, int) else self.actions

    def observation_space(self, params):
        return self.space


def task_of(obs, actions, space=None, network="auto", kinds=None):
    env = Shown(obs, actions, space)
    if kinds is not None:
        env.observation_kinds = kinds
    return common.Task(env, env.default_params, network, heads=True, structured=True)


def normal(shapes, seed=0):
    rng = np.random.default_rng(seed)
    if isinstance(shapes, dict):
        return {name: jnp.asarray(rng.normal(size=shape)) for name, shape in shapes.items()}
    return jnp.asarray(rng.normal(size=shapes))
