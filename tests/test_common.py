"""The shared building blocks."""

import dataclasses
import os
import re
import subprocess
import sys

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import common
import envs
from algos.ppo_gae import Config


def test_floats_are_leaves_and_the_rest_is_static():
    config = Config(env_params={"step_penalty": 0.1, "size": 4})
    structure = jax.tree.structure(config)
    floats = dataclasses.replace(config, lr=1, env_params={"size": 4, "step_penalty": 0.2})
    assert jax.tree.structure(floats) == structure
    assert jax.tree.structure(dataclasses.replace(config, num_envs=2)) != structure
    assert jax.tree.unflatten(structure, jax.tree.leaves(config)) == config


def test_overrides_beat_tuned_defaults_which_beat_plain_ones():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Tuned(Config):
        tuned = {"A": {"lr": 0.1, "gamma": 0.5, "activation=relu": {"lr": 0.2}}}

    assert (Tuned(env="B").lr, Tuned(env="A").lr) == (Config.lr, 0.1)
    relu = Tuned(env="A", activation="relu")
    assert (relu.lr, relu.gamma) == (0.2, 0.5)
    assert Tuned(env="A", activation="relu", lr=0.3).lr == 0.3


@pytest.mark.parametrize("size", [1, 6, 512, 40_000])
def test_each_epoch_of_minibatches_is_a_permutation(size):
    order = np.asarray(common.minibatches(jax.random.key(0), size, 3, min(size, 2)))
    assert (np.sort(order.reshape(3, size)) == np.arange(size)).all()


def test_shuffles_are_uniform():
    order = np.asarray(common.minibatches(jax.random.key(0), 4, 12_000, 1))
    _, counts = np.unique(order, axis=0, return_counts=True)
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 0.001


def test_moments_match_numpy():
    samples = np.random.default_rng(0).normal(3, 2, (90, 2))
    moments = common.Moments.start((2,)).including(samples[:20]).including(samples[20:])
    np.testing.assert_allclose(moments.mean, samples.mean(0), rtol=1e-4)
    np.testing.assert_allclose(moments.variance, samples.var(0), rtol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_a_feature_that_drifts_keeps_its_detail_and_the_others_are_standardised(seed):
    """The features: drifting, steady, still at first, and still throughout."""
    rng = np.random.default_rng(seed)
    size, centre = 10 ** rng.uniform(-1, 3), rng.normal(0, 10)
    first = centre + size * rng.normal(size=(512, 4)) * [1, 1, 0, 0]
    later = centre + size * rng.normal(size=(1536, 4)) * [100, 1.5, 1, 0]
    scale = common.FeatureScale.start((4,)).including(first).including(later[:99])
    scale, seen = scale.including(later[99:]), np.vstack([first, later])[:, 1:3]
    scores = (later[:, 1:3] - seen.mean(0)) / seen.std(0)
    found = scale.standardise(later, detail=0.0)
    np.testing.assert_allclose(found[:, 1:], np.c_[scores * [1, 0.75], np.zeros(1536)], atol=2e-3)
    assert scale.standardise(first, detail=0.0)[:, 0].std() < 0.02
    assert 0.6 < scale.standardise(first)[:, 0].std() < 1.5


@pytest.mark.parametrize(
    ("values", "expected"),
    [([3], (3, 0)), ([0, 0, 0, 1], (1, 1)), ([0, 1, 1e4, 1e4, 1e4], (1, 1)), (range(9), (4, 2))],
)
def test_typical_values_count_each_distinct_one_once(values, expected):
    assert [x.item() for x in common.typical(jnp.array(values, float)[:, None])] == [*expected]


def test_rewards_are_scaled_by_the_size_of_their_discounted_sum():
    rng = np.random.default_rng(0)
    reward, done = rng.normal(size=(2, 40)), rng.random((2, 40)) < 0.1
    scale, total, sums = common.ReturnScale.start(2), np.zeros(2), []
    for half in (np.s_[:, :20], np.s_[:, 20:]):
        steps = common.Step(None, None, reward[half], done[half], False, None, None, None)
        scale = scale.including(steps, 0.9)
    for t in range(40):
        sums.append(0.9 * total + reward[:, t])
        total = sums[-1] * ~done[:, t]
    assert scale.scale(1.0) == pytest.approx(np.mean(np.square(sums)) ** -0.5, rel=1e-4)


@pytest.mark.parametrize("name", ["Acrobot-v1", "Pendulum-v1"])
def test_sampling_from_noise_follows_the_distribution(name):
    task = common.Task(*envs.make(name))
    outputs = jnp.arange(1.0, task.action_size + 1)
    params = jax.tree.map(lambda x: x - 1, common.init_spread(task))
    noise = common.action_noise(jax.random.key(0), task, (20_000,))
    actions = np.asarray(common.sample(common.action_distribution(outputs, params), noise))
    if task.discrete:
        expected = np.exp([1, 2, 3]) / np.exp([1, 2, 3]).sum()
        assert stats.chisquare(np.bincount(actions), 20_000 * expected).pvalue > 0.001
    else:
        assert stats.kstest(actions[:, 0], stats.norm(1, np.exp(-1)).cdf).pvalue > 0.001


def test_lazy_resets_step_like_gymnax_under_nested_vmap():
    task = common.Task(*envs.make("CartPole-v1", max_steps_in_episode=20))
    reference, _ = gymnax.make("CartPole-v1")

    def run(key):
        def step(episode, key):
            action = jax.random.bernoulli(key).astype(int)
            _, _, *expected, info = reference.step(key, episode.env_state, action, task.params)
            episode, step = task.step(key, episode, action)
            return episode, (step, [*expected, info["final_observation"]])

        return jax.lax.scan(step, task.reset(key), jax.random.split(key, 100))[1]

    keys = jax.random.split(jax.random.key(0), (2, 3))
    steps, expected = jax.device_get(jax.jit(jax.vmap(jax.vmap(run)))(keys))
    ours = (steps.reward, steps.terminated, steps.truncated, steps.final_obs)
    for mine, theirs in zip(ours, expected, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-6)
    done, after = steps.done[..., :-1], steps.obs[..., 1:, :]
    assert steps.terminated.any() and steps.truncated.any()
    np.testing.assert_array_equal(after[~done], steps.final_obs[..., :-1, :][~done])
    assert abs(after[done]).max() <= 0.05 and len(np.unique(after[done], axis=0)) == done.sum()
    np.testing.assert_array_equal(steps.score, steps.age + 1)
    np.testing.assert_array_equal(steps.age[..., 1:] == 0, done)


def test_points_are_nan_then_pooled_then_held():
    ended = jnp.array([0, 0, 1, 2, 0, 0, 1, 0, 1, 1])

    def update(config, state):
        index = state.astype(int)
        metrics = {"return": common.Pooled(ended[index] * state, ended[index])}
        return jnp.where(index == 8, jnp.nan, state + 1), metrics | {"mean_reward": state}

    config = Config(total_steps=10, num_envs=1, num_steps=1, num_minibatches=1, norm_adv=False)
    _, curves = common.run(update, config, jnp.zeros(()), 5)
    np.testing.assert_allclose(curves["return"], [np.nan, 8 / 3, 8 / 3, 6, 6])
    np.testing.assert_allclose(curves["mean_reward"], [0.5, 2.5, 4.5, 6.5, 6.5])
    assert curves["diverged"].tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-4), ("bfloat16", 0.05)])
def test_nature_cnn_matches_naive_convolutions(dtype, tolerance):
    task = common.Task(*envs.make("PixelGrid", size=5, cell_pixels=9))
    encoder, size = jax.jit(lambda key: common.NATURE.init(key, task.feature_shape))(
        jax.random.key(0)
    )
    images = x = np.random.default_rng(0).random((2, 45, 45, 3), np.float32)
    for layer, kernel, stride in zip(encoder["convolutions"], (8, 4, 3), (4, 2, 1), strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(x, (kernel, kernel), (1, 2))
        windows = np.moveaxis(windows[:, ::stride, ::stride], 3, -1)
        x = np.maximum(windows.reshape(*windows.shape[:3], -1) @ np.asarray(layer["w"]), 0)
    expected = np.maximum(x.reshape(2, -1) @ np.asarray(encoder["layers"][0]["w"]), 0)
    encoded = common.NATURE.apply(encoder, jnp.asarray(images), dtype)
    assert size == 512 and encoded.dtype == jnp.float32
    np.testing.assert_allclose(encoded, expected, atol=tolerance)


@pytest.mark.parametrize(("kernel", "stride", "channels"), common.NATURE.convolutions)
def test_the_convolutions_of_both_backends_agree(float64, kernel, stride, channels):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(2, 19, 22, 3)), rng.normal(size=(kernel, kernel, 3, channels))
    by_patches = common.convolve_by_patches(jnp.asarray(x), jnp.asarray(weights), stride)
    np.testing.assert_allclose(
        by_patches,
        jax.lax.conv_general_dilated(
            x, weights, (stride,) * 2, "VALID", None, None, ("NHWC", "HWIO", "NHWC")
        ),
    )


def test_vmapped_initialisation_has_no_batched_qr_which_can_hang_a_cpu():
    init = jax.jit(jax.vmap(lambda key: common.init_dense(key, 6, 5, scale=2.0)["w"]))
    keys = jax.random.split(jax.random.key(0), 3)
    assert set(re.findall(r"geqrf.*\(tensor<(\w+)>", init.lower(keys).as_text())) == {"6x5xf32"}
    weights = init(keys)
    np.testing.assert_allclose(weights.mT @ weights, [4 * np.eye(5)] * 3, atol=1e-5)
    assert not np.allclose(weights[0], weights[1])


def test_a_layer_of_zeros_gives_zeros_whatever_the_memory_held():
    script = """
import jax, common
layer = lambda key, x: common.dense(common.init_dense(key, 128, 4, scale=0), x).sum(-1)
print(abs(jax.jit(layer)(jax.random.key(0), jax.numpy.ones((8, 128, 128)))).max())
"""
    # glibc fills new memory with 3e38, and XLA compiles as it does for users.
    poisoned = os.environ | {"MALLOC_PERTURB_": "128", "XLA_FLAGS": ""}
    printed = subprocess.check_output([sys.executable, "-c", script], env=poisoned)
    assert float(printed) == 0


@pytest.mark.parametrize("shape", [(64, 128, 4), (512, 64, 64), (1024, 128, 8)])
def test_our_jit_reduces_a_product_with_a_constant_matrix_correctly(shape):
    x = np.random.default_rng(0).normal(size=shape[:2]).astype("f4")
    found = common.jit(lambda x: (x @ jnp.ones(shape[1:])).sum(-1))(x)
    np.testing.assert_allclose(found, shape[2] * x.sum(-1), atol=0.01)


def test_jit_composes_and_keeps_its_options_where_it_can():
    cube = common.jit(lambda x: x**3)
    assert jax.grad(cube)(2.0) == 12 and jax.jit(cube)(2.0) == 8
    assert jax.jit(jax.vmap(cube))(jnp.ones(1)) == 1
    cube._inner = None
    assert cube(2.0) == 8 == jax.vmap(cube)(jnp.full(1, 2.0)) == cube.lower(2.0).compile()(2.0)
