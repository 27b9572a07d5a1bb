"""Where an episode ends, however its environment is written: for an older gymnax, or never."""

import jax
import jax.numpy as jnp
import pytest
from flax import struct
from gymnax.environments import environment
from gymnax.environments.classic_control import CartPole
from gymnax.wrappers import LogWrapper

import common
import envs
import sweep
from envs.reading.task import NO_TIME_LIMIT, TRIAL_STEPS
from tests import toy_algorithm as toy
from tests.probes import OneState


@struct.dataclass
class Count:
    step: int


@struct.dataclass
class Horizon(environment.EnvParams):
    horizon: int = 10


class OldDiscount(OneState):
    def is_terminal(self, state, params):
        return state.time >= 3

    def step_env(self, key, state, action, params):
        obs, state, *_ = super().step_env(key, state, action, params)
        info = {"discount": self.discount(state, params)}
        return obs, state, 1.0, self.is_terminal(state, params), info


class OldQueue(OldDiscount):
    """It ends itself long after any trial, and its `default_params` is a plain method."""

    def default_params(self):
        return environment.EnvParams()

    def is_terminal(self, state, params):
        return state.time > 500_000

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        return jnp.ones(1), state, 0.01 * (state.time > 1), self.is_terminal(state, params), {}


class OldBandit(OldQueue):
    def is_terminal(self, state, params):
        return state.time >= params.max_steps_in_episode


class OldOverride(CartPole):
    """Its parent's `step_env` now calls `is_terminated`."""

    def is_terminal(self, state, params):
        return super().is_terminal(state, params) | (state.time >= 4)


class NoClock(OneState):
    def reset_env(self, key, params):
        return jnp.ones(1), Count(0)

    def step_env(self, key, state, action, params):
        return jnp.ones(1), Count(state.step + 1), 1.0, False, {}


class OwnClock(NoClock):
    default_params = Horizon()

    def step_env(self, key, state, action, params):
        return jnp.ones(1), Count(state.step + 1), 1.0, state.step + 1 >= params.horizon, {}


class OwnLimit(OneState):
    default_params = environment.EnvParams()

    def step_env(self, key, state, action, params):
        return jnp.ones(1), state.replace(time=state.time + 1), 1.0, False, {}

    def is_truncated(self, state, params):
        return state.time >= 20


class Bandit(OwnLimit):
    is_truncated = environment.Environment.is_truncated


class Declared(Bandit):
    continuing = True


class Branching(Bandit):
    default_params = environment.EnvParams(max_steps_in_episode=NO_TIME_LIMIT)

    def step_env(self, key, state, action, params):
        later = state.replace(time=jnp.where(action, state.time + 1, 1 + state.time))
        later = jax.lax.switch(action, [lambda: later] * 2)
        return jnp.ones(1), later, 1.65, later.time < 0, {}


class Late(Branching):
    def step_env(self, key, state, action, params):
        obs, state, reward, _, info = super().step_env(key, state, action, params)
        return obs, state, reward, state.time > TRIAL_STEPS + 5, info


def logged():
    return LogWrapper(OwnClock())


def scores(env, out, **settings):
    settings = {"total_steps": 200, "eval_episodes": 1, "log_points": 1} | settings
    (row,) = sweep.run(toy, env=env, out=out, **settings).summary.itertuples()
    return row.final_return, row.eval_return_final


@pytest.mark.parametrize(
    ("env", "score"),
    [(OldDiscount, 3), (OldOverride, 4), (NoClock, 5), (OwnClock, 10), (logged, 10), (OwnLimit, 20)]
    + [(Declared, 1), (Branching, 1.65), (OldQueue, 0.01), (OldBandit, 0)],
)
def test_it_trains_and_evaluates_on_the_episodes_that_its_author_meant(env, score, tmp_path):
    assert scores(env, tmp_path) == pytest.approx((score, score), 2e-3)


def test_an_episode_of_one_step_that_may_be_an_oversight_gets_a_note(tmp_path, capsys):
    assert scores(Bandit, tmp_path / "kept") == (1, 1)
    assert "is one step long" in capsys.readouterr().err
    scores(OwnClock, tmp_path / "lifted")
    assert "so it has no limit" in capsys.readouterr().err
    assert envs.make(OwnClock, max_steps_in_episode=1)[1].max_steps_in_episode == 1


@pytest.mark.parametrize(
    ("env", "params", "expected"),
    [
        ("tests.probes:Endless", {}, True),
        (Branching, {}, True),
        (Declared, {}, True),
        (Declared, {"max_steps_in_episode": 1000}, False),
        ("Pendulum-v1", {"max_steps_in_episode": 10**9}, True),
        ("tests.probes:Endless", {"max_steps_in_episode": 1000}, False),
        ("tests.probes:OneState", {"max_steps_in_episode": 10**9}, False),
        ("tests.probes:FiveValues", {}, False),
        ("CartPole-v1", {"max_steps_in_episode": 10**9}, False),
        ("AdaptChain", {"length": 1000}, False),
    ],
)
def test_whether_a_task_is_continuing(env, params, expected):
    assert common.Task(*envs.make(env, **params)).continuing == expected


def test_that_is_known_inside_a_trace_too():
    @jax.jit
    def is_continuing(offset):
        return common.Task(*envs.make("RiverSwim", reward_offset=offset)).continuing

    assert is_continuing(1.0)


def test_an_end_that_random_play_missed_is_never_scored_as_no_end(tmp_path):
    with pytest.raises(sweep.UsageError, match="give its class continuing = False"):
        scores(Late, tmp_path, total_steps=2 * TRIAL_STEPS)
