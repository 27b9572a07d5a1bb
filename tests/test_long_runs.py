"""The batch follows a run's length, by one rule."""

import dataclasses
import math

import jax
import numpy as np
import pytest

import common
import sweep
from algos import ppo, ppo_gae, ppo_gru, ppo_iae, ppo_twins, shac
from tests.commands import train

PPO = (ppo_gae, ppo_twins, ppo_gru, ppo_iae)


def chosen(module=ppo_gae, env="CartPole-v1", **settings):
    config = module.Config(env=env, **settings)
    config.check()
    return config.num_envs, config.num_steps, config.num_minibatches, config.lr


@pytest.mark.parametrize("module", PPO)
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (1000, (8, 64, 4, 3.2e-3)),
        (520_000, (8, 64, 4, 3.2e-3)),
        (1e6, (16, 64, 8, 2.3e-3)),
        (2e6, (32, 64, 16, 1.6e-3)),
        (1e7, (160, 64, 16, 7.2e-4)),
        (5e7, (784, 64, 16, 4e-4)),
    ],
)
def test_the_manuals_table(module, steps, expected):
    assert chosen(module, total_steps=steps) == expected


@pytest.mark.parametrize("steps", np.geomspace(5e5, 2e9, 12).astype(int).tolist())
def test_no_run_takes_over_65_000_steps_in_sequence(steps):
    config = ppo_gru.Config(env="CartPole-v1", total_steps=steps)
    assert config.num_updates * config.num_steps <= 65_000
    assert config.num_updates * config.update_epochs * config.num_minibatches <= 65_000
    assert config.stretch == config.memory_steps


def test_a_flag_overrides_it_and_the_rest_follows():
    assert chosen(total_steps=1e7, num_envs=8) == chosen(total_steps=1e5)
    assert chosen(total_steps=1e7, lr=0.1, num_steps=128) == (160, 128, 16, 0.1)
    assert chosen(total_steps=1e7, num_envs=100, num_steps=9)[2] == 4
    assert chosen(total_steps=1e5, num_envs=256) == (256, 64, 4, 3.2e-3)


@pytest.mark.parametrize("steps", [1e6, 1e8, 2e9])
@pytest.mark.parametrize("pixels", [1, 4, 16])
def test_a_batch_of_large_observations_is_bounded(steps, pixels):
    own = {"env": "PixelGrid-lowres", "env_params": {"cell_pixels": pixels}, "total_steps": steps}
    envs, slice_, *_ = chosen(**own)
    assert envs * slice_ * 3 * (8 * pixels) ** 2 <= common.MOST_NUMBERS
    assert envs * slice_ >= 512 and slice_ >= 16


@pytest.mark.parametrize("module", PPO)
def test_the_clock_and_a_third_layer_come_with_the_length_on_a_plain_vector(module):
    def network(env="CartPole-v1", **settings):
        config = module.Config(env=env, **settings)
        return config.clock, config.hidden_layers

    lengths = 520_000, 520_001, 3_120_000, 3_120_001, 1e9
    found = [network(total_steps=steps) for steps in lengths]
    assert found == [(False, 2), (True, 2), (True, 2), (True, 3), (True, 3)]
    assert network(total_steps=1e7, clock=False, hidden_layers=1) == (False, 1)
    assert network(total_steps=1e7, num_envs=8) == (True, 2)
    assert network("Breakout-MinAtar", total_steps=1e7) == network("PixelGrid") == (False, 2)
    assert network("Breakout-MinAtar", total_steps=1e7, network="mlp") == (True, 3)


def test_what_keeps_its_batch():
    assert chosen(ppo_iae, "PixelGrid") == (8, 128, 4, 2.5e-4)
    assert chosen(ppo, total_steps=1e8) == chosen(ppo)
    config = ppo_gae.Config(env="CartPole-v1", total_steps=1e7)
    assert jax.tree.map(lambda x: x, config) == dataclasses.replace(config) == config


def test_shac_grows_too_up_to_a_cap():
    widths = [shac.Config(total_steps=steps).num_envs for steps in (5e5, 2e6, 1e9)]
    assert widths == [4, 32, 128]


def test_brax_has_a_row_for_its_length_alone():
    assert ppo_gae.Config.row_for({"env": "brax/ant"}).keys() == {"total_steps"}


@pytest.mark.parametrize("envs", [8, 16])
def test_the_mean_reward_forgets_at_the_same_rate_a_step_in_any_batch(envs):
    ones = np.ones((envs, 16))
    steps = common.Step(None, None, 0 * ones, ones < 0, ones < 0, None, 0 * ones.astype(int), ones)
    centre = common.RewardCentre.start()
    for reward in [0] * 40 + [1] * (2048 // ones.size):
        centre = centre.including(steps._replace(reward=reward * ones), 1.0, 5e-4, False)[0]
    assert centre.level == pytest.approx(1 - math.exp(-2048 * 5e-4), abs=0.03)


@pytest.mark.slow
def test_a_run_grows_into_a_long_one_and_the_banner_says_what_it_has(tmp_path, capsys, optimised):
    flags = "--env CartPole-v1 --seeds 2 --hidden-size 4 --hidden-layers 1 --update-epochs 1"
    train(tmp_path, f"{flags} --total-steps 1024", ppo_gae)
    assert "num_envs" not in capsys.readouterr().err
    run = train(tmp_path, f"{flags} --total-steps 6e5 --resume", ppo_gae)
    banner = capsys.readouterr().err
    assert "num_envs=16 num_steps=64 num_minibatches=8 lr=0.0023 clock=True" in banner
    (shorter,) = tmp_path.glob("shorter-*")
    assert (run.cells[0]["num_envs"], sweep.load(shorter).cells[0]["num_envs"]) == (16, 8)
