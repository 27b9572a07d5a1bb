"""Random spaces of gymnax and Gymnasium, checked against those libraries' own `contains`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnax.environments import spaces as gymnax_spaces

import common
import envs
from envs.actions import Actions
from envs.spaces import Observations
from tests.commands import command, refusal


def whole_space(rng):
    shape = [(1,), (2,), (2, 1)][rng.integers(3)]
    return [
        spaces.Discrete(int(rng.integers(1, 5)), start=int(rng.integers(-3, 4))),
        spaces.MultiDiscrete(rng.integers(1, 4, shape), start=rng.integers(-3, 4, shape)),
        spaces.MultiBinary(shape),
        spaces.MultiBinary(3),
    ][rng.integers(4)]


def key(value):
    return tuple(np.concatenate([np.ravel(x) for x in jax.tree.leaves(value)]))


def members(space):
    space.seed(0)
    return {key(x): x for x in (space.sample() for _ in range(1500))}


@pytest.mark.parametrize("seed", range(16))
def test_the_discrete_choices_are_exactly_the_spaces_members(seed):
    rng = np.random.default_rng(seed)
    space = spaces.Tuple([whole_space(rng), whole_space(rng)]) if seed % 2 else whole_space(rng)
    actions = Actions(space)
    applied = jax.device_get(jax.jit(jax.vmap(actions.applied))(jnp.arange(actions.size)))
    applied = [common.select(applied, index) for index in range(actions.size)]
    assert sorted(map(key, applied)) == sorted(members(space))
    assert jax.tree.map(np.shape, applied[0]) == jax.tree.map(np.shape, space.sample())


@pytest.mark.parametrize("seed", range(12))
def test_each_whole_number_observation_has_its_own_inputs_in_0_to_1(seed):
    space = whole_space(np.random.default_rng(seed))
    seen = jnp.asarray(np.stack(list(members(space).values())))
    reader = Observations(seen[0], space, "auto")
    features = np.asarray(reader.features(seen))
    assert set(features.ravel()) <= {0, 1} and len(np.unique(features, axis=0)) == len(seen)
    assert not any(reader.strays(seen).values()) and all(reader.strays(seen + 9).values())


@pytest.mark.parametrize("layout", ["tuple", "end to end", "rows", "combinations"])
def test_a_mask_allows_the_legal_actions_in_each_layout(layout):
    rng, sizes = np.random.default_rng(0), (2, 4, 3)
    parts = [rng.random((5, n)) < 0.6 for n in sizes]
    joint = np.einsum("bi,bj,bk->bijk", *parts)
    mask = {
        "tuple": tuple(parts),
        "end to end": np.hstack(parts),
        "rows": np.stack([np.pad(x, ((0, 0), (0, 4 - x.shape[1]))) for x in parts], 1),
        "combinations": joint,
    }[layout]
    obs, actions = {"x": np.ones((5, 2)), "action_mask": mask}, Actions(spaces.MultiDiscrete(sizes))
    legal = np.asarray(actions.mask(obs, (5,)))
    for row, action in itertools.product(range(5), range(24)):
        assert legal[row, action] == joint[row, *np.asarray(actions.applied(action))]
    assert Observations(common.select(obs, 0), None, "auto").shape == (2,)


@pytest.mark.parametrize(
    ("shape", "cause"), [(4, "may mark"), ((2, 2), "may mark"), (3, "not fit")]
)
def test_a_mask_that_could_mean_two_things_or_none_is_refused(shape, cause):
    actions = Actions(gymnax_spaces.Tuple([gymnax_spaces.Discrete(2)] * 2))
    with pytest.raises(common.SettingError, match=cause):
        actions.mask({"x": np.ones(2), "action_mask": np.ones(shape)}, ())


def test_a_state_with_no_legal_action_is_refused():
    assert "allows no action" in refusal(command, "--env tests.probes:DeadEnd")


def test_stacked_frames_are_one_image():
    frames = np.random.default_rng(0).random((2, 40, 40, 3), np.float32)
    reader = Observations(frames, None, "auto")
    assert reader.network == "nature"
    np.testing.assert_array_equal(reader.features(frames[None])[0], np.dstack(frames))


def test_the_explorer_has_a_density_where_an_actions_bounds_are_equal():
    task = common.Task(*envs.make("Pendulum-v1"))
    task.action_space = gymnax_spaces.Box(jnp.array([-1.0, 0.0]), jnp.array([1.0, 0.0]), (2,))
    assert np.isfinite(common.fixed_explorer(task).log_prob(jnp.array([0.5, 0.3])))
