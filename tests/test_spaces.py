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
from algos import ipg
from envs.reading.actions import Actions
from envs.reading.spaces import Observations
from tests.commands import command, refusal
from tests.shown import task_of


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


@pytest.mark.parametrize("seed", range(8))
def test_a_gaussian_starts_inside_any_box_and_at_its_scale(seed):
    rng = np.random.default_rng(seed)
    width = 10.0 ** rng.uniform(-2, 3, 6)
    low = width * rng.uniform(-100, 100, 6)
    high = low + width * [1, 1, 0, np.inf, 1, np.inf]
    low[4:] = -np.inf
    actions = Actions(spaces.Box(low.astype(np.float32), high.astype(np.float32)))
    policy = common.action_distribution(
        jnp.zeros(6), {"log_std": jnp.zeros(6)}, None, actions.range
    )
    mean, deviation = policy.mean(), policy.stddev()
    np.testing.assert_allclose(mean[:3], (low[:3] + high[:3]) / 2, rtol=1e-4)
    np.testing.assert_allclose(deviation, [*width[:2] / 2, 1, 1, 1, 1], rtol=1e-3)
    assert mean[3] > low[3] and mean[4] < high[4] and mean[5] == 0


def test_a_range_far_from_zero_is_learned():
    config = ipg.Config(env="tests.probes:Thermostat", total_steps=3000, lr=0.005, baseline=True)
    assert jax.jit(ipg.train)(config, jax.random.key(0))[1]["return"][-10:].mean() > 0.7


@pytest.mark.parametrize("box", [spaces.Box, gymnax_spaces.Box])
def test_a_feature_whose_bounds_leave_out_zero_is_brought_near_it(box):
    low, high = np.array([1e6, -30, -5], np.float32), np.array([1e6 + 1, -10, 50], np.float32)
    reader = Observations(low, box(low, high, (3,)), "auto")
    assert reader.features(np.stack([low, high])).tolist() == [[-1, -1, -5], [1, 1, 50]]


@pytest.mark.parametrize("batch", [1, 512])
@pytest.mark.parametrize("offset", [0, 1e3, -1e6])
def test_the_running_deviation_ignores_an_offset(offset, batch):
    samples = offset + jax.random.bernoulli(jax.random.key(0), shape=(2048 // batch, batch))
    moments, _ = jax.lax.scan(
        lambda m, x: (m.including(x), None), common.Moments.start(()), samples
    )
    assert moments.variance**0.5 == pytest.approx(0.5, 0.1)


@pytest.mark.parametrize(("terminates_at", "is_cut"), [(9, True), (5, False), (3, False)])
def test_a_step_of_five_values_is_truncated_at_its_limit(terminates_at, is_cut):
    task = common.Task(*envs.make("tests.probes:OldClock", terminates_at=terminates_at))
    episode, length = task.reset(key := jax.random.key(0)), min(terminates_at, 5)
    for _ in range(length):
        episode, step = task.step(key, episode, jnp.int32(0))
    assert (step.truncated, step.terminated, episode.obs[0]) == (is_cut, not is_cut, 0)
    assert step.final_obs[0] == length * is_cut


def test_a_gymnasium_environment_is_refused(tmp_path):
    (tmp_path / "e.py").write_text("import gymnasium\ne = lambda: gymnasium.make('CartPole-v1')")
    assert "needs one in JAX" in refusal(command, f"--env {tmp_path}/e.py:e")


def test_stacked_frames_may_have_their_channels_first():
    frames = jax.random.normal(jax.random.key(0), (4, 2, 10, 10))
    features = task_of(frames, 4, network="cnn").features(frames)
    np.testing.assert_array_equal(features, frames.reshape(8, 10, 10).transpose(1, 2, 0))
