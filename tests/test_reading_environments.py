"""Environments as their authors meant them: types, spaces, masks, and other interfaces."""

import collections
import importlib

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces

import common
import envs
import sweep
from algos import ipg, ppo_gae
from envs.reading.actions import Actions
from envs.reading.spaces import Observations
from tests.commands import command, refusal
from tests.shown import Shown

FILES = ("ppo_gae", "ppo_twins", "ppo_iae", "ipg", "ipg_omega", "reinforce", "ac_lambda")
FILES += ("ppo", "ppo_gru", "stream_ac", "stream_ipg")


def steps_of(task, count, choose=lambda key, episode: jnp.int32(0)):
    def step(episode, key):
        return task.step(key, episode, choose(jax.random.fold_in(key, 9), episode))

    key = jax.random.key(0)
    run = jax.jit(lambda: jax.lax.scan(step, task.reset(key), jax.random.split(key, count))[1])
    return jax.device_get(run())


def probe(name, **params):
    return common.Task(*envs.make(f"tests.probes:{name}", **params))


@pytest.mark.parametrize(
    ("name", "expected"), [("Drift", 5), ("Logged", 5), ("factory", 1.5), ("FiveValues", 6)]
)
def test_every_episode_has_its_true_return(name, expected):
    steps = steps_of(probe(name), 16)
    assert steps.done.sum() >= 3 and (steps.score[steps.done] == expected).all()
    assert not steps.scores


def test_whole_number_actions_are_whole():
    steps = steps_of(probe("WholeNumber"), 50, lambda key, _: jax.random.normal(key, (1,)))
    assert set(steps.reward) <= {-0.5, -1.5, -2.5, -3.5} and len(set(steps.reward)) > 1


def test_an_observation_outside_its_space_is_refused():
    assert "leaves Discrete(2)" in refusal(command, "--env tests.probes:CountsFromOne")


@pytest.mark.parametrize(("high", "expected"), [(1, 1), (10, 0.1), (255, 1 / 255)])
def test_bytes_are_scaled_by_their_space(high, expected):
    obs = jnp.ones(2, jnp.uint8)
    reader = Observations(obs, spaces.Box(0, high, (2,), jnp.uint8), "auto")
    np.testing.assert_allclose(reader.features(obs), expected)


def test_a_discrete_observation_may_have_a_shape():
    reader = Observations(jnp.zeros(1, int), spaces.Discrete(3), "auto")
    assert reader.features(jnp.array([[2], [0]])).tolist() == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    ("shape", "network", "read_as"),
    [
        ((84, 84, 3), "nature", (84, 84, 3)),
        ((4, 84, 84), "nature", (84, 84, 4)),
        ((84, 84), "nature", (84, 84, 1)),
        ((10, 10, 4), "mlp", (400,)),
    ],
)
def test_images(shape, network, read_as):
    obs = np.random.default_rng(0).random(shape, np.float32)
    reader = common.Task(Shown(obs, 4, spaces.Box(0, 1, shape)), Shown.default_params).observations
    assert (reader.network, reader.features(obs[None]).shape) == (network, (1, *read_as))
    if shape[0] == 4:
        np.testing.assert_array_equal(reader.features(obs)[..., 2], obs[2])


def test_a_named_tuple_is_read_without_its_mask():
    obs = collections.namedtuple("Obs", "grid action_mask time")(
        jnp.ones((3, 3)), jnp.array([[True, False, True], [False, True, False]]), jnp.int32(7)
    )
    assert Observations(obs, None, "mlp").features(obs).tolist() == [1] * 9 + [7]
    assert Observations(obs, None, "cnn").features(obs)[1, 1].tolist() == [1, 7]
    dials = Actions(spaces.Tuple([spaces.Discrete(3), spaces.Discrete(3)]))
    legal = np.flatnonzero(dials.mask(obs, ()))
    assert [tuple(map(int, dials.applied(action))) for action in legal] == [(0, 1), (2, 1)]


def curves_of(module, env, **settings):
    depth = {"hidden_layers": 1} if hasattr(module.Config, "hidden_layers") else {}
    config = module.Config(env=env, hidden_size=8, **depth, **settings)
    return jax.jit(module.train)(config, jax.random.key(0))[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, {}) for name in FILES] + [("ipg", {"behaviour": "uniform"})],
)
def test_an_illegal_action_is_never_taken(name, settings):
    module = importlib.import_module(f"algos.{name}")
    lr = {} if name.startswith("stream") else {"lr": 0.02}
    curves = curves_of(module, "tests.probes:Masked", total_steps=10_240, **lr, **settings)
    assert not curves["diverged"].any() and (curves["mean_reward"] >= 0).all()
    assert curves["return"][-2:].mean() > 3.5  # chance among the legal is 2.5
    assert curves.get("behaviour_return", jnp.zeros(1)).min() >= 0
    assert curves.get("entropy", jnp.zeros(1)).max() <= np.log(2) + 1e-5


def test_two_choices_at_once_are_learned():
    assert curves_of(ipg, "tests.probes:TwoDials", total_steps=2000, lr=0.3)["return"][-1] > 0.9


@pytest.mark.parametrize(
    ("env", "params"),
    [("tests.probes:FiveValues", {}), ("BernoulliBandit-misc", {"max_steps_in_episode": 50})],
)
def test_unusual_time_limits_train(env, params):
    config = ppo_gae.Config(env=env, env_params=params)
    state = jax.eval_shape(ppo_gae.init, config, jax.random.key(0))
    assert jax.eval_shape(ppo_gae.update, config, state)[0] == state


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_every_file_takes_every_kind_of_gymnax_environment(name):
    """By tracing, which finds whatever does not fit."""
    module, kinds = importlib.import_module(f"algos.{name}"), set()
    for env in sorted(set(gymnax.registered_envs) - {"MNISTBandit-bsuite"}):
        task, config = common.Task(*envs.make(env)), module.Config(env=env)
        (entry,) = task.observations.entries
        kind = (task.discrete, task.action_size == 1, len(entry.shape), bool(entry.categories))
        if kind in kinds and name != "ipg":
            continue
        kinds.add(kind)
        if name == "ppo_iae" and not task.discrete:
            with pytest.raises(common.SettingError, match="needs discrete actions"):
                module.make_task(config)
        else:
            state = jax.eval_shape(module.init, config, jax.random.key(0))
            assert jax.eval_shape(module.update, config, state)[0] == state


def test_a_saved_policy_acts_as_training_did(tmp_path):
    run = sweep.run(ipg, env="tests.probes:Push", lr=0.01, total_steps=5000, out=tmp_path)
    policy, keys = run.policy(), jax.random.split(jax.random.key(0), 200)
    actions = jax.vmap(policy, (None, 0))(0, keys)
    raw = jax.vmap(lambda key: ipg.act(policy.config, policy.state, jnp.int32(0), key))(keys)
    assert actions.shape == (200, 2, 3) and abs(actions).max() == 1
    assert raw.mean() > 1 and actions.mean() > 0.8
    np.testing.assert_allclose(actions.reshape(200, 6), raw.clip(-1, 1), atol=1e-6)


def test_the_accelerators_reset_gives_the_same_steps(monkeypatch):
    task = common.Task(*envs.make("CartPole-v1"))
    lazy = steps_of(task, 60)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    assert lazy.done.sum() > 3
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=1e-6), steps_of(task, 60), lazy)


def test_delayed_effect_pays_the_first_action_after_noise():
    task = common.Task(*envs.make("DelayedEffect", length=6, noise=3.0))
    steps = steps_of(task, 6000, lambda key, _: jax.random.randint(key, (), 0, 4))
    obs, action, reward = steps.obs.argmax(-1), steps.action, steps.reward.reshape(-1, 6)
    won = (action == obs)[::6]
    assert steps.terminated[5::6].all() and steps.done.sum() == 1000
    assert (obs.reshape(-1, 6)[:, 1:5] == 4).all() and (obs[5::6] == 5 + won).all()
    assert (reward[:, -1] == won).all() and (steps.scores["success"][5::6] == won).all()
    assert reward[:, 1:5].std() == pytest.approx(3, 0.05) and not reward[:, 0].any()


@pytest.mark.parametrize(("length", "takes_key"), [(23, True), (46, False)])
def test_key_to_door_pays_apples_and_the_treasure(length, takes_key):
    def suitable(key, episode):
        return jnp.clip(episode.env_state.cell, 1 - takes_key, 3)

    steps = steps_of(common.Task(*envs.make("KeyToDoor", length=length)), 400 * length, suitable)
    assert steps.done.sum() == 400 and (steps.scores["success"][steps.done] == takes_key).all()
    expected = ((length - 3) * 0.8 * 0.5 + 0.2 * takes_key) * 23 / length
    assert steps.score[steps.done].mean() == pytest.approx(expected, abs=0.3)
