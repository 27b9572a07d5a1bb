"""Each adapter beside its suite stepped by hand. A suite that is not installed is skipped."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import common
import envs
from tests.commands import command, refusal

# Each gives reset(key) and step(key, state, action) of the real package, under a time limit.
# A step returns the observation, the state, the reward and whether the suite says it is over.


def by_craftax(task, limit):
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(task, auto_reset=False)
    params = env.default_params.replace(max_timesteps=limit)
    return lambda key: env.reset(key, params)[1], lambda *now: env.step(*now, params)[:4]


def by_pgx(task, limit):
    env = importlib.import_module("pgx").make(task)

    def step(key, state, action):
        state = env.step(state, action, key)
        obs = {"board": state.observation, "action_mask": state.legal_action_mask}
        return obs, state, state.rewards[0], state.terminated | (state._step_count >= limit)

    return env.init, step


def by_navix(task, limit):
    env = importlib.import_module("navix").make(task, max_steps=limit)

    def step(key, now, action):
        now = env.step(now, action)
        return now.observation, now, now.reward, now.is_done()

    return env.reset, step


def by_jumanji(task, limit):
    env = importlib.import_module("jumanji").make(task, time_limit=limit)

    def step(key, state, action):
        state, now = env.step(state, action)
        obs = now.observation._asdict() | {"step_count": now.observation.step_count / 3999}
        return obs, state, now.reward, now.last()

    return lambda key: env.reset(key)[0], step


def by_brax(task, limit):
    env = importlib.import_module("brax.envs").create(
        task, episode_length=limit, auto_reset=False, backend="spring"
    )

    def step(key, state, action):
        state = env.step(state, action)
        return state.obs, state, state.reward, state.done > 0

    return env.reset, step


def by_playground(task, limit):
    env = importlib.import_module("mujoco_playground").registry.load(
        task, config_overrides={"impl": "jax"}
    )

    def step(key, now, action):
        state = env.step(now[0], action)
        return (
            state.obs,
            (state, now[1] + 1),
            state.reward,
            (state.done > 0) | (now[1] + 1 == limit),
        )

    return lambda key: (env.reset(key), 0), step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "limit", "params"),
    [
        ("craftax/Craftax-Classic-Symbolic-v1", 160, {}),
        ("pgx/2048", 12, {}),
        ("navix/Navix-Empty-5x5-v0", 100, {}),
        ("jumanji/Snake-v1", 4, {}),
        ("brax/hopper", 25, {"backend": "spring"}),
        ("playground/CartpoleBalance", 10, {}),
    ],
)
def test_an_adapter_agrees_with_its_suite(name, limit, params):
    suite, _, own_name = name.partition("/")
    pytest.importorskip({"playground": "mujoco_playground"}.get(suite, suite))
    task = common.Task(*envs.make(name, max_steps_in_episode=limit, **params))
    reset, step = map(jax.jit, globals()[f"by_{suite}"](own_name, limit))
    our_step, rng, endings = jax.jit(task.step), np.random.default_rng(0), []
    key = jax.random.key(0)
    episode, state = jax.jit(task.reset)(key), reset(key)
    while not {True, False} <= set(endings):
        assert len(endings) < 60
        key = jax.random.fold_in(key, 5)
        # Now and then the action is illegal, which ends the game.
        action = np.int32(rng.integers(task.action_size))
        if not task.discrete:
            action = rng.uniform(-1, 1, task.action_size).astype(np.float32)
        if suite == "playground" and endings:  # its only termination is a simulation that breaks
            action *= np.nan
        episode, ours = our_step(key, episode, action)
        obs, state, reward, is_over = step(jax.random.fold_in(key, 0), state, action)
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3),
            (ours.final_obs, ours.reward),
            (obs, reward),
        )
        assert ours.done == is_over and ours.truncated == (ours.age == limit - 1)
        if is_over:
            endings.append(bool(ours.terminated))
            state = reset(jax.random.fold_in(key, 1))
    assert ("Achievements/collect_wood" in ours.scores) == (suite == "craftax")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("pgx/tic_tac_toe", "has 2 players"),
        ("pgx/2047", "did you mean 2048?"),
        ("jumanji/LevelBasedForaging-v0", "several agents"),
        ("brax/hopper --env-params backend=fast", "backend: must be one of"),
        ("brax/swimmer --env-params backend=spring", "Unsupported backend"),
        ("jumanji/MultiCVRP-v0", "does not fit actions (22, 22)"),
    ],
)
def test_what_cannot_be_learned_is_refused(flags, cause):
    pytest.importorskip(flags.partition("/")[0])
    assert cause in refusal(command, f"--env {flags}")


@pytest.mark.slow
def test_jumanjis_joint_actions_obey_their_mask():
    pytest.importorskip("jumanji")
    task = common.Task(*envs.make("jumanji/Minesweeper-v0"))
    key = jax.random.key(0)
    _, step = jax.jit(lambda: task.step(key, task.reset(key), jnp.int32(23)))()
    assert np.flatnonzero(~task.mask(step.final_obs)).tolist() == [23]
    assert not step.final_obs["action_mask"][2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["navix/Navix-KeyCorridorS3R1-v0", "jumanji/Tetris-v0", "jumanji/Game2048-v1"]
)
def test_inputs_are_near_one(name):
    pytest.importorskip(name.partition("/")[0])
    task = common.Task(*envs.make(name))
    assert (
        0
        < abs(jax.jit(lambda key: task.features(task.reset(key).obs))(jax.random.key(0))).max()
        < 1.5
    )


@pytest.mark.slow
def test_freeways_timer_is_a_time_limit():
    pytest.importorskip("pgx")
    task, key = common.Task(*envs.make("pgx/minatar-freeway")), jax.random.key(0)
    _, steps = jax.lax.scan(lambda now, _: task.step(key, now, 0), task.reset(key), length=2600)
    assert np.flatnonzero(steps.truncated).tolist() == [2500] and not steps.terminated.any()


def test_a_missing_suite_names_its_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(envs.UnknownEnvironment, match="pip install navix"):
        envs.make("navix/Navix-DoorKey-5x5-v0")
