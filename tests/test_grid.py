"""The grid's rules and pixels, and its exact solution against simulation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import common
import envs
from envs.pixel_grid_exact import ExactGrid, pictures, position_of

MOVES = {0: (-1, 0), 1: (1, 0), 2: (0, -1), 3: (0, 1)}
TINY = {"size": 3, "round_steps": 4, "max_steps_in_episode": 8}


def episodes(name, count, policy=None, **overrides):
    """`count` whole episodes, as steps [count, time]."""
    task = common.Task(*envs.make(name, **overrides))
    cells = task.params.size**2

    def one(key):
        def step(episode, key):
            position = episode.env_state.agent * (cells + 1) + episode.env_state.goal
            logits = jnp.zeros(4) if policy is None else jnp.log(policy)[position]
            return task.step(key, episode, jax.random.categorical(key, logits))

        keys = jax.random.split(key, task.time_limit + 1)
        return jax.lax.scan(step, task.reset(keys[0]), keys[1:])[1]

    steps = jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), count))
    return task.params, jax.device_get(steps)


@pytest.mark.parametrize(
    "name, penalty, size, round_steps",
    [("PixelGrid-lowres", 0.03, 8, 30), ("PixelGrid-mini", 0.0, 5, 12)],
)
def test_rules_match_a_naive_game(name, penalty, size, round_steps):
    params, steps = episodes(name, 30, step_penalty=penalty)
    assert steps.reward.shape == (30, 5 * round_steps)
    assert steps.terminated[:, -1].all() and not steps.done[:, :-1].any()
    assert (steps.reward == 1).any()
    for positions, actions, rewards in zip(
        position_of(steps.obs, params), steps.action, steps.reward, strict=True
    ):
        for time, (position, action) in enumerate(zip(positions, actions, strict=True)):
            seen = divmod(position, size**2 + 1)
            if time % round_steps == 0:
                agent, goal = seen
                assert agent != goal and goal < size**2
            assert seen == (agent, goal)
            row, column = np.clip(np.add(divmod(agent, size), MOVES[action]), 0, size - 1)
            agent = row * size + column
            expected = 1 if agent == goal else 0 if goal == size**2 else -penalty
            goal = size**2 if agent == goal else goal
            assert rewards[time] == pytest.approx(expected)


def test_pixels_are_two_squares_on_black():
    env, params = envs.make("PixelGrid")
    obs, state = env.reset(jax.random.key(1), params)
    expected = np.zeros((128, 128, 3), np.uint8)
    for cell, colour in ((state.agent, (0, 0, 255)), (state.goal, (255, 255, 0))):
        row, column = divmod(int(cell), 8)
        expected[16 * row : 16 * row + 16, 16 * column : 16 * column + 16] = colour
    np.testing.assert_array_equal(obs, expected, strict=True)
    small = envs.make("PixelGrid-lowres")
    np.testing.assert_array_equal(small[0].get_obs(state, small[1]), expected[::16, ::16])


def test_a_shortest_path_scores_what_the_mean_distance_says():
    params = envs.make("PixelGrid-lowres")[1]
    agent, goal = np.divmod(np.arange(64 * 65), 65)
    rows, columns = goal // 8 - agent // 8, goal % 8 - agent % 8
    grid = ExactGrid(params, np.eye(4)[np.select([rows < 0, rows > 0, columns < 0], [0, 1, 2], 3)])
    assert grid.start @ grid.values(1.0)[0] == pytest.approx(5 * (1 - 0.03 * (16 / 3 - 1)))


@pytest.fixture(scope="module")
def simulated():
    policy = np.random.default_rng(0).dirichlet(np.full(4, 3.0), 90)
    params, steps = episodes("PixelGrid-mini", 200_000, policy, **TINY)
    return ExactGrid(params, policy), position_of(steps.obs, params), steps


def test_exact_advantages_match_simulation(simulated):
    grid, positions, steps = simulated
    returns = steps.reward[:, 1:] @ 0.9 ** np.arange(7)
    here = positions[:, 1] == 4 * 10 + 5
    for action in range(4):
        sample = returns[here & (steps.action[:, 1] == action)] - grid.values(0.9)[1, 45]
        error = 4 * sample.std() / len(sample) ** 0.5
        assert sample.mean() == pytest.approx(grid.advantages(0.9)[1, 45, action], abs=error)


@pytest.mark.parametrize("k", [1, 2, 5])
def test_exact_posterior_matches_counts(simulated, k):
    grid, positions, steps = simulated
    here = positions[:, :-k] == 45
    counts = np.zeros((90, 4))
    np.add.at(counts, (positions[:, k:][here], steps.action[:, :-k][here]), 1)
    total, posterior = counts.sum(1, keepdims=True), grid.posterior(45, k)
    assert (total > 50).sum() >= 4
    assert (abs(counts - total * posterior) <= 4 * np.sqrt(total * posterior) + 1e-9).all()
    assert (abs(grid.dependency_factor(45, k)).max() < 1e-12) == (k >= TINY["round_steps"])


def test_pictures_and_positions_are_inverse():
    params = envs.make("PixelGrid-mini", cell_pixels=2)[1]
    agent, goal = np.divmod(np.arange(25 * 26), 26)
    possible = np.flatnonzero(agent != goal)
    np.testing.assert_array_equal(position_of(pictures(params), params)[possible], possible)
