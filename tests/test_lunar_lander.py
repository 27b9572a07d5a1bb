"""LunarLander against Gymnasium's Box2D original, on the same terrain, push and engine noise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("Box2D")

from gymnasium.envs.box2d import lunar_lander as reference

from benchmarks import lander_fidelity as fidelity
from benchmarks.lander_fidelity import Drop, box2d_episode, do_nothing, our_episode
from envs.lunar_lander import MAIN_ENGINE, NOTHING, LunarLander, heuristic

ENV = LunarLander()
PARAMS = ENV.default_params


def play_both(policy, seed, drop=None):
    return box2d_episode(policy, seed, drop), our_episode(policy, seed, drop)


def test_free_flight_follows_box2d():
    for seed in range(20):
        obs_error, reward_error = fidelity.flight_error(seed)
        assert obs_error.max() < 0.02
        assert reward_error < 2


@pytest.mark.parametrize("action", range(4))
def test_each_action_earns_box2ds_rewards(action):
    theirs, ours = play_both(lambda obs: action, seed=3)
    # Tight enough to notice the side engines' fuel, which adds up to 0.9.
    assert ours.rewards[:30].sum() == pytest.approx(theirs.rewards[:30].sum(), abs=0.6)
    assert ours.ending == theirs.ending
    assert ours.rewards[-1] == theirs.rewards[-1] == -100


def our_returns(policies, compiler_options):
    """`our_episode` for seeds 0, 1, … side by side, which is far quicker. And who came to rest."""
    states, rngs = zip(*(fidelity._start(seed, None) for seed in range(len(policies))), strict=True)
    state = jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    step = jax.jit(jax.vmap(fidelity._transition), compiler_options=compiler_options)
    obs, actions = np.asarray(jax.vmap(ENV.get_obs)(state)), np.zeros(len(rngs), np.int32)
    returns, noise = np.zeros(len(rngs)), np.zeros((len(rngs), 2), np.float32)
    flying, at_rest = np.ones(len(rngs), bool), np.zeros(len(rngs), bool)
    for _ in range(PARAMS.max_steps_in_episode):
        for seed in np.flatnonzero(flying):
            actions[seed], noise[seed] = policies[seed](obs[seed]), rngs[seed].uniform(-1, 1, 2)
        obs, state, reward, terminated, _ = jax.device_get(step(state, actions, noise))
        returns += np.where(flying, reward, 0)
        at_rest |= flying & terminated & (reward > 0)
        flying &= ~terminated
        if not flying.any():
            break
    return returns, at_rest


@pytest.mark.slow
@pytest.mark.parametrize("name", ["random", "do nothing", "heuristic"])
def test_mean_return_is_box2ds(name, optimised):
    """A rough landing is chaotic, so it takes the docs' 500 episodes to pin the mean down."""
    make_policy = fidelity.FIXED_POLICIES[name]
    theirs = [box2d_episode(make_policy(seed), seed).rewards.sum() for seed in range(500)]
    ours, at_rest = our_returns([make_policy(seed) for seed in range(500)], optimised)
    assert abs(np.mean(ours - theirs)) < 3
    if name == "heuristic":
        assert at_rest.mean() >= 0.85


@pytest.mark.parametrize("angle", [0.0, 0.1, -0.1, 0.15, 0.2])
def test_hull_crashes_at_box2ds_speed(angle):
    theirs = fidelity.crash_speed(box2d_episode, Drop(angle=angle))
    ours = fidelity.crash_speed(our_episode, Drop(angle=angle))
    assert theirs > 0.1
    if angle == 0.15:  # the limit that docs/environments.md states
        assert (ours, theirs) == pytest.approx((0.70, 1.27), abs=0.05)
    else:
        assert ours == pytest.approx(theirs, abs=0.05)


@pytest.mark.parametrize(
    "drop",
    [
        Drop(),
        Drop(fall_speed=1.5),
        Drop(fall_speed=0.5, angle=0.1),
        Drop(fall_speed=0.5, x_speed=-1.0),
        Drop(fall_speed=0.5, x_speed=2.0, x=9.2),
    ],
    ids=["gentle", "hard", "tilted", "sliding", "sliding across a joint in the ground"],
)
def test_drop_settles_like_box2d(drop):
    theirs, ours = play_both(do_nothing, 0, drop)
    assert ours.ending == theirs.ending == "at rest"
    assert ours.rewards[-1] == 100
    assert abs(len(ours.rewards) - len(theirs.rewards)) <= 6
    assert abs(fidelity.touchdown(ours) - fidelity.touchdown(theirs)) <= 1
    np.testing.assert_allclose(ours.observations[-1], theirs.observations[-1], atol=0.006)


@pytest.mark.parametrize("angle, flags", [(-0.1, [1, 0]), (0.1, [0, 1])])
def test_lower_leg_raises_its_flag_first(angle, flags):
    for episode in play_both(do_nothing, 0, Drop(angle=angle)):
        assert episode.observations[fidelity.touchdown(episode), 6:].tolist() == flags


@pytest.mark.parametrize("seed", [50, 54, 101])
def test_foot_wedged_in_a_valley_comes_to_rest(seed):
    theirs, ours = play_both(do_nothing, seed, fidelity.random_drop(seed))
    assert ours.ending == theirs.ending == "at rest"


def test_rough_ground_is_no_safer_than_box2ds():
    pairs = [play_both(do_nothing, seed, fidelity.random_drop(seed)) for seed in range(100)]
    assert np.mean([theirs.ending == ours.ending for theirs, ours in pairs]) >= 0.9
    crashes = np.sum([[episode.ending == "crash" for episode in pair] for pair in pairs], axis=0)
    assert crashes[1] >= crashes[0]


@pytest.mark.parametrize("action", [1, 2, 3])
def test_firing_on_the_ground_restarts_the_wait_for_rest(action):
    def fire_briefly():
        actions = iter([NOTHING] * 20 + [action] * 3)
        return lambda obs: next(actions, NOTHING)

    theirs, ours = (play(fire_briefly(), 0, Drop()) for play in (box2d_episode, our_episode))
    assert len(theirs.rewards) >= 23 + 25
    assert abs(len(ours.rewards) - len(theirs.rewards)) <= 3


def test_single_side_bursts_keep_the_lander_awake():
    def fidget():
        actions = iter(([NOTHING] * 15 + [1] + [NOTHING] * 15 + [3]) * 10)
        return lambda obs: next(actions, NOTHING)

    theirs, ours = (play(fidget(), 0, Drop()) for play in (box2d_episode, our_episode))
    assert len(ours.rewards) == len(theirs.rewards) == 320 + 25


def test_leaving_the_screen_ends_the_episode():
    theirs, ours = play_both(do_nothing, 0, Drop(x=18.5, clearance=6.0, x_speed=4.0))
    assert ours.ending == theirs.ending == "out of bounds"
    assert len(ours.rewards) == len(theirs.rewards)
    assert ours.rewards[-1] == -100


def test_heuristic_is_gymnasiums():
    rng = np.random.default_rng(0)
    observations = np.hstack([rng.normal(0, 0.3, (500, 6)), rng.random((500, 2)) < 0.2])
    box2d = reference.LunarLander()
    expected = [reference.heuristic(box2d, obs) for obs in observations]
    assert set(expected) == {0, 1, 2, 3}
    assert jax.jit(jax.vmap(heuristic))(observations).tolist() == expected


def test_reset_draws_box2ds_starts_and_terrain():
    obs, state = jax.vmap(ENV.reset, (0, None))(jax.random.split(jax.random.key(0), 9000), PARAMS)
    box2d = reference.LunarLander()
    their_obs, their_terrain = [], []
    for seed in range(1000):
        their_obs.append(box2d.reset(seed=seed)[0])
        their_terrain.append([sky[0][1] for sky in box2d.sky_polys] + [box2d.sky_polys[-1][1][1]])
    for ours, theirs, tolerance in [(obs, their_obs, 0.06), (state.terrain, their_terrain, 0.15)]:
        np.testing.assert_allclose(np.mean(ours, 0), np.mean(theirs, 0), atol=tolerance)
        np.testing.assert_allclose(np.std(ours, 0), np.std(theirs, 0), rtol=0.1, atol=1e-3)


def test_spaces_are_gymnasiums():
    box2d = reference.LunarLander()
    assert ENV.action_space(PARAMS).n == ENV.num_actions == box2d.action_space.n
    np.testing.assert_array_equal(ENV.observation_space(PARAMS).low, box2d.observation_space.low)
    np.testing.assert_array_equal(ENV.observation_space(PARAMS).high, box2d.observation_space.high)


def test_step_with_traced_params():
    _, start = ENV.reset(jax.random.key(0), PARAMS)

    @jax.jit
    @jax.vmap
    def burn(key, gravity, power, max_steps):
        params = PARAMS.replace(
            gravity=gravity, main_engine_power=power, max_steps_in_episode=max_steps
        )
        _, _, _, terminated, truncated, info = ENV.step(key, start, MAIN_ENGINE, params)
        gained = (info["final_observation"][3] - ENV.get_obs(start)[3]) * 7.5  # In m/s.
        return gained, terminated, truncated

    keys = jax.random.split(jax.random.key(1), 2000)
    gravity, power = np.repeat([-10.0, -2.0], 1000), np.repeat([0.0, 26.0], 1000)
    max_steps = np.tile([1, 2], 1000)
    gained, terminated, truncated = burn(keys, gravity, power, max_steps)
    np.testing.assert_allclose(gained[:1000], -10 / 50, atol=1e-4)
    kick = 26 / 30 / 4.958889
    assert gained[1000:].mean() == pytest.approx(4 * kick - 2 / 50, abs=0.02)
    assert gained[1000:].std() == pytest.approx(2 * kick / 3**0.5, rel=0.1)
    assert not terminated.any()
    np.testing.assert_array_equal(truncated, max_steps == 1)


@pytest.mark.parametrize("x64", [False, True])
def test_types_survive_a_step(x64):
    def reset_and_step(key, params):
        first = ENV.reset_env(key, params)
        return first, ENV.step_env(key, first[1], heuristic(first[0]), params)

    with jax.enable_x64(x64):
        first, stepped = jax.eval_shape(reset_and_step, jax.random.key(0), PARAMS)
    assert jax.tree.leaves(first) == jax.tree.leaves(stepped[:2])
    assert first[0].dtype == stepped[2].dtype == jnp.float32


def test_draw_shows_the_hull_where_it_is():
    _, state = ENV.reset(jax.random.key(0), PARAMS)
    body = state.body.replace(pose=jnp.array([5.0, 10.0, 0.0]))
    frame = ENV.draw(state.replace(body=body), PARAMS)
    assert frame.shape == (200, 300, 3)
    assert frame.dtype == np.uint8
    hull_pixels = np.argwhere((frame == (128, 102, 230)).all(axis=-1))
    np.testing.assert_allclose(hull_pixels.mean(axis=0), (200 - 10 * 15, 5 * 15), atol=2)
