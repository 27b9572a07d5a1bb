"""PPO with memory: what is replayed is what was lived, and the memory outlasts a checkpoint."""

import re

import jax
import numpy as np
import pandas as pd
import pytest

import common
import sweep
from algos import ppo_gae, ppo_gru
from sweep import play
from tests.commands import stopped_after, train


def test_memory_matches_a_naive_loop_across_slices_and_episodes():
    sizes = {"num_steps": 8, "memory_steps": 8, "hidden_size": 4, "memory_size": 3}
    config = ppo_gru.Config(env="tests.probes:Clock", norm_obs=False, **sizes)

    @jax.jit
    def second_slice(key):
        state, _, _ = ppo_gru.rollout(config, ppo_gru.init(config, key), key)
        state, steps, before = ppo_gru.rollout(config, state, key)
        first = common.select(before, (slice(None), 0))
        _, _, replayed = ppo_gru.actor_critic(config, state, first, steps.obs, steps.done)
        return state.params, before["torso"][0], replayed["torso"][0]

    params, before, replayed = jax.device_get(second_slice(jax.random.key(0)))
    cell, memory, history = params["grus"]["torso"], np.zeros(3), []
    for time in np.arange(16) % 5:
        x, old = np.array([time]), memory * (time > 0)
        for layer in params["torso"]["layers"]:
            x = np.tanh(x @ layer["w"] + layer["b"])
        drive, own = x @ cell["input"]["w"], old @ cell["recurrent"]["w"]
        reset, keep = np.split(1 / (1 + np.exp(-(drive + own)[:6])), 2)
        memory = keep * old + (1 - keep) * np.tanh(drive[6:] + reset * own[6:])
        history.append((old, memory))
    assert np.abs(before[0]).max() > 0.01 and not before[2].any()
    np.testing.assert_allclose(np.stack([before, replayed], 1), history[8:], atol=1e-5)


@pytest.mark.slow
def test_it_learns_what_needs_memory_through_a_resume_and_plays_with_it(tmp_path, capsys):
    flags = "--env MemoryChain-bsuite --seeds 2 --total-steps 25600"
    whole = train(tmp_path / "whole", flags, ppo_gru)
    with stopped_after(3):
        train(tmp_path / "broken", f"{flags} --checkpoint-seconds 0", ppo_gru)
    resumed = train(tmp_path / "broken", f"{flags} --resume --policies-only", ppo_gru)
    pd.testing.assert_frame_equal(resumed.summary, whole.summary)
    assert (whole.summary["final_return"] > 0.9).all()
    assert (train(tmp_path / "gae", flags, ppo_gae).summary["final_return"].abs() < 0.2).all()

    capsys.readouterr()
    play.main([str(resumed.path), "--no-gif"])
    assert float(re.search(r"return (\S+)", capsys.readouterr().out)[1]) > 0.9
    with pytest.raises(sweep.UsageError, match="has memory"):
        resumed.policy()(np.zeros(3), jax.random.key(0))
