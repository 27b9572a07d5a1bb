"""`sweep.play`, on policies whose returns are known."""

import re
import shlex
import shutil

import jax
import numpy as np
import pytest
from PIL import Image, ImageSequence

import envs
import sweep
from algos import ipg
from common import Task
from sweep.play import cli as play
from sweep.play.scoring import KEY
from tests.commands import SHORT_CHAIN, refusal, train


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Cell 0 always goes right, cell 1 always left, cell 2 either way; the rest diverge."""
    flags = f"{SHORT_CHAIN} --lr 0 --seeds 2 --first-seed 3 --sweep fail_at=-1,0 lean=50,-50,0"
    return train(tmp_path_factory.mktemp("chain"), flags)


@pytest.fixture
def played(capsys):
    def printed(run, flags=""):
        capsys.readouterr()
        play.main([str(run.path), *shlex.split(flags)])
        return "".join(capsys.readouterr())

    return printed


def test_whole_episodes_and_a_plain_word_on_the_missing_picture(chain, played):
    output = played(chain, "--seed 4 --episodes 130")
    assert "seed 4 fail_at=-1 lean=50" in output
    assert "return 10 ± 0 (95% interval) over 130 episode(s) of mean length 3" in output
    assert "AdaptChain has no draw(state, params)" in output and "diverged" not in output


def test_the_interval_holds_the_exact_value(chain, played):
    output = played(chain, "--cell 2 --episodes 4000")
    mean, half_width = map(float, re.search(r"return (\S+) ± (\S+)", output).groups())
    # A random walk with a wall takes n(n + 1) steps to leave n states, half of them to the left.
    assert abs(mean - (10 - 3 * 4 / 2)) < 2 * half_width < 0.5


def test_an_endless_episode_is_cut_and_counted(chain, played):
    output = played(chain, "--cell 1 --episodes 2")
    assert "return -10,000 ± 0" in output and "2 were cut at --max-steps 10,000" in output


def test_greedy_takes_the_likeliest_action_for_all_seeds(tmp_path, played):
    run = train(
        tmp_path,
        "--env AdaptChain --env-params length=3 --lr 0.02 --total-steps 1000 --seeds 3",
        ipg,
    )
    assert "10 ± 0" not in played(run, "--all-seeds")
    output = played(run, "--all-seeds --greedy")
    assert output.count("return 10 ± 0") == 3 and "over 3 seeds: 10 ± 0" in output


def test_a_diverged_policy_is_flagged(chain, played):
    assert "1 of 1 run(s) diverged" in played(chain, "--cell 3 --episodes 1 --max-steps 5")


def test_a_continuing_task_is_scored_by_mean_reward(tmp_path, played):
    run = train(tmp_path, "--env SwitchStay --lean -50 --lr 0")
    assert "mean reward 1 ± 0" in played(run, "--max-steps 7")


def test_the_gif_shows_the_first_episode(tmp_path, played):
    run = train(tmp_path, "--env CartPole-v0 --lean 50 --lr 0")
    length = float(re.search(r"mean length (\S+)", played(run, "--episodes 1"))[1])
    with Image.open(tmp_path / "play" / "cell0-seed0.gif") as gif:
        frames = [
            (np.array(f.convert("RGB")), f.info["duration"]) for f in ImageSequence.all_frames(gif)
        ]
    assert sum(duration for _, duration in frames) == 200 * length
    task = Task(*envs.make("CartPole-v0"))
    policy, key = sweep.load(tmp_path).policy(0), jax.random.fold_in(jax.random.key(KEY), 0)
    first_state = jax.jit(lambda: policy.start(key).episode.env_state)()
    np.testing.assert_array_equal(frames[0][0], task.env.draw(first_state, task.params))
    assert (frames[0][0] != frames[-1][0]).any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seed 0", "has seeds 3 to 4"),
        ("--cell 6", "has cells 0 to 5"),
        ("--episodes 0", "--episodes: must be at least 1"),
        ("--max-steps 1e10", "--max-steps: must be at most"),
        ("--gif out.gif", "--gif: AdaptChain has no draw"),
    ],
)
def test_mistakes(chain, flags, message):
    assert message in refusal(play.main, [str(chain.path), *flags.split()])


def test_a_folder_that_lacks_a_part(chain, tmp_path):
    copy = shutil.copytree(chain.path, tmp_path / "run")
    (copy / "algorithm.py").write_text("import a_helper_left_behind")
    assert "a_helper_left_behind" in refusal(play.main, [str(copy)])
    shutil.rmtree(copy / "checkpoint")
    assert "the checkpoint of seed 3 is missing" in refusal(play.main, [str(copy)])
