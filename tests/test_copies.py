"""The algorithm files of the last release, as users copied them, on today's library."""

import runpy

import numpy as np
import pytest

import sweep

PPO = {"total_steps": 64, "num_envs": 2, "num_steps": 8, "update_epochs": 1, "num_minibatches": 1}
ONLINE = {"total_steps": 200}
COPIES = {
    "ppo": PPO | {"norm_obs": True, "norm_reward": True},
    "ppo_gae": PPO | {"env": "PixelGrid-mini", "network": "grid", "encoder_size": 2},
    "ppo_gru": PPO,
    "ppo_iae": PPO | {"env": "CartPole-v1", "model_steps": 1, "pair_width": 1},
    "ppo_twins": PPO | {"env": "Pendulum-v1"},
    "shac": {"total_steps": 64, "horizon": 4},
    "ipg": ONLINE,
    "ipg_omega": ONLINE,
    "ipg_average": ONLINE,
    "ac_lambda": ONLINE,
    "reinforce": ONLINE,
    "stream_ac": ONLINE,
    "stream_ipg": ONLINE,
}


def test_no_file_is_left_out(released):
    files = {file.stem for file in (released / "format-5-algos").glob("*.py")}
    assert files == {*COPIES, "__init__"}


@pytest.mark.slow
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_of_the_last_release_trains(released, name, tmp_path):
    copied = runpy.run_path(str(released / "format-5-algos" / f"{name}.py"))
    step_size = {"kappa": [5.0, 50.0]} if name == "ipg_average" else {"lr": [0.0, 0.01]}
    settings = COPIES[name] | {"hidden_size": 2, "seeds": 1, "log_points": 1}
    run = sweep.run(copied, **settings, sweep=step_size, out=tmp_path)

    first, second = (run.final_arrays(cell, [0]) for cell in (0, 1))
    gaps = [abs(first[x] - second[x]).max() for x in first if x.startswith("state/params/")]
    assert np.isfinite(gaps).all() and max(gaps) > 0 and not run.summary["diverged"].any()
