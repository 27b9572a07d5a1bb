"""Parameters of every form are set, swept and drawn, and an unusual environment is understood."""

import math
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import common
import envs
from sweep.train import parameters
from tests import worlds
from tests.commands import command, refusal, train

RIG = "tests.test_parameters:Rig"


class Wheel(NamedTuple):
    grip: float = 1.0


@struct.dataclass
class Motor:
    power: float = 1.0
    wheel: Wheel = Wheel()


@struct.dataclass
class Params(worlds.Params):
    gain: jax.Array = struct.field(default_factory=lambda: jnp.float32(1))
    gears: Any = struct.field(default_factory=lambda: np.int32(1))
    prices: jax.Array = struct.field(default_factory=lambda: jnp.ones(3))
    pair: tuple = (1.0, 1.0)
    motor: Motor = Motor()
    fees: dict = struct.field(default_factory=lambda: {"toll": 1.0})


class Rig(worlds.Wage):
    """Pays the product of all those numbers."""

    default_params = Params()

    def step_env(self, key, state, action, params):
        own = [params.gain, params.gears, params.prices, params.pair, params.motor, params.fees]
        pay = math.prod(jnp.prod(x) for x in jax.tree.leaves(own))
        return super().step_env(key, state, action, params.replace(pay=pay))


def first_rewards(**params):
    """With the floats traced, as they are in a run."""
    floats = {name: x for name, x in params.items() if isinstance(x, float)}

    def reward(floats, key):
        task = common.Task(*envs.make(RIG, **params | floats), privileged=True)
        episode = task.reset(key)
        assert task.features(episode.obs).shape == task.feature_shape
        return task.step(key, episode, task.any_action)[1].reward

    keys = jax.random.split(jax.random.key(0), 100)
    return {*jax.jit(jax.vmap(reward, (None, 0)))(floats, keys).tolist()}


@pytest.mark.parametrize(
    ("name", "fixed", "drawn"),
    [
        ("gain", 2, {2, 3}),
        ("gears", 2, {2, 3}),
        ("motor.power", 2, {2, 3}),
        ("motor.wheel.grip", 2, {2, 3}),
        ("fees.toll", 2, {2, 3}),
        ("prices.1", 2, {2, 3}),
        ("prices", 8, {8, 12, 18, 27}),
        ("pair", 4, {4, 6, 9}),
    ],
)
def test_any_number_is_set_and_drawn(name, fixed, drawn):
    assert first_rewards(**{name: 2 if name == "gears" else 2.0}) == {fixed}
    assert first_rewards(**{name: "2,3"}) == drawn


def test_they_are_flags_too(tmp_path):
    flags = "--env-params prices=1,2,3 gain=0.5 --randomise motor.power=4:4.001"
    run = train(tmp_path, f"--env {RIG} {flags} --sweep fees.toll=1,10")
    np.testing.assert_allclose(run.summary["final_return"], [36, 360], rtol=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-params motor.powr=1", "did you mean motor.power?"),
        ("--env-params motor=1", "such as motor.power"),
        ("--env-params prices=1,2", "--env-params prices: needs one number, or an array of shape"),
        ("--env-params prices=(1,2),3", "differ in length"),
        ("--env-params prices.3=1", "no such setting"),
        ("--env-params gears=1.5", "not a whole number"),
        ("--env LostSales --randomise lead_time=2:4", "it sets the shape of an array"),
    ],
)
def test_mistakes(flags, message):
    assert message in refusal(command, f"--env {RIG} {flags}")


@pytest.mark.parametrize("given", ["0,0,0,1", [0, 0, 0, 1]])
def test_a_repeated_value_is_drawn_more_often(given):
    draw = parameters.read_draw(given, float)
    assert draw.sample(jax.random.key(0), float, (4000,)).mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("limit", [None, math.inf, np.float32("inf"), sys.maxsize])
def test_no_limit_makes_a_continuing_task(limit):
    env, params = worlds.EndlessWage(), worlds.Params(max_steps_in_episode=limit)
    for task in (common.Task(env, params), common.Task(*envs.make((env, params)))):
        assert task.continuing and task.most_truncations(64) == 1
        episode = jax.eval_shape(task.reset, key := jax.random.key(0))
        assert jax.eval_shape(task.step, key, episode, task.any_action)[0] == episode


class NoSpaces:
    def reset(self, params, key): ...

    def step(self, params, timestep, action): ...


class NoParams(worlds.Wage):
    def reset(self, key): ...


@pytest.mark.parametrize(
    ("name", "message"),
    [("NoSpaces", "has no action_space or observation_space"), ("NoParams", "does not start as")],
)
def test_another_interface_is_refused_in_one_line(name, message):
    assert message in refusal(command, f"--env tests.test_parameters:{name}")
