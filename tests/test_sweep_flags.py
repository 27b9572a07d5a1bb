"""The command line before any compilation: spellings, mistakes and help."""

import os
import subprocess
import sys

import jax
import pytest

import common
import sweep
from algos import ipg
from sweep import launch, messages, values
from tests import toy_algorithm
from tests.commands import command, finish, process, refusal, train


@pytest.fixture
def grid_of(monkeypatch):
    """Parse flags into their grid, and train nothing."""
    make_grid = launch.Grid

    def stop_at_the_grid(*arguments):
        raise StopIteration(make_grid(*arguments))

    def parse(flags):
        with pytest.raises(StopIteration) as stop:
            command(flags)
        return stop.value.value

    monkeypatch.setattr(launch, "Grid", stop_at_the_grid)
    return parse


@pytest.mark.parametrize(
    ("flags", "field", "expected"),
    [
        ("--total-steps 1e6", "total_steps", 10**6),
        ("--total-steps 1_000_000", "total_steps", 10**6),
        ("--total_steps=1,000,000", "total_steps", 10**6),
        ("--lr 2^-15", "lr", 2**-15),
        ("--lr 2**-15", "lr", 2**-15),
        ("--env-params left_reward=-2^-2", "env_params", {"left_reward": -0.25}),
        ("--lean -1e-3", "lean", -0.001),
        ("--clip", "clip", True),
        ("--clip False", "clip", False),
        ("--clip --no-clip", "clip", False),
        ("--rule DOWN", "rule", "down"),
        ("--env SwitchStay", "lr", 0.5),
        ("--env SwitchStay --lr 0.25", "lr", 0.25),
        ("--lr 0.25 --sweep lr=0.125", "lr", 0.125),
        ("--env-params length=4 goal-reward=2", "env_params", {"length": 4, "goal_reward": 2.0}),
    ],
)
def test_spellings(grid_of, flags, field, expected):
    value = getattr(grid_of(flags).configs[0], field)
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("lr=1e-3,1e-2", [0.001, 0.01]),
        ("lr=1e-3, 1e-2", [0.001, 0.01]),
        ("lr = 1e-3 1e-2", [0.001, 0.01]),
        ("lr=[1e-3,1e-2]", [0.001, 0.01]),
        ("lr=1e-3,0.001", [0.001]),
        ("lr=log:1e-4:1e-1:4", [0.0001, 0.001, 0.01, 0.1]),
        ("lr=log:2^-3:2^-1:3", [0.125, 0.25, 0.5]),
        ("lean=-1,-2", [-1, -2]),
        ("num-envs=log:1:8:4", [1, 2, 4, 8]),
        ("clip=true,false", [True, False]),
    ],
)
def test_sweep_spellings(grid_of, words, expected):
    grid = grid_of(f"--sweep {words}").manifest
    assert [cell[grid.swept[0]] for cell in grid.cells] == expected


def test_floats_share_a_compilation_and_other_fields_do_not(tmp_path):
    run = train(tmp_path, "--total-steps 10 --sweep lr=0,1 rule=up,down goal_reward=1,2")
    assert [block.cells for block in run.manifest.blocks] == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_each_swept_environment_gets_its_tuned_defaults(grid_of):
    grid = grid_of("--sweep env=AdaptChain,SwitchStay")
    assert [config.lr for config in grid.configs] == [0.01, 0.5]


MISTAKES = {
    "--env AdaptChian": "--env: unknown environment 'AdaptChian'; did you mean AdaptChain?",
    "--env nowhere.py:Env": "--env: cannot load 'nowhere.py'",
    "--env no_such_module:Env": "--env: cannot load 'no_such_module'",
    "--env envs.ipg.adapt_chain:Adaptchain": "did you mean AdaptChain?",
    "--sweep env=AdaptChain,Switchstai": "--sweep env: unknown environment 'Switchstai'",
    "--totl-steps 5": "--totl-steps: unknown argument; did you mean --total-steps?",
    "--seed 3": "--seed: unknown argument; did you mean --seeds?",
    "--goal-reward 3": "--goal-reward: unknown argument",
    "--env-params lenght=3": "did you mean length?",
    "--env-params length=0": "--env-params length: must be at least 1, not 0",
    "--env-params length=2.5": "--env-params length: '2.5' is not a whole number",
    "--env-params length": "--env-params: 'length' is not of the form name=value",
    "--env-params max_steps_in_episode=0": "--env-params max_steps_in_episode: must be at least 1",
    "--sweep leen=1,2": "--sweep leen: no such setting, nor a parameter of AdaptChain; did you",
    "--sweep lr=0.1,-1": "--sweep lr: must be at least 0, not -1.0",
    "--sweep length=2,0": "--sweep length: must be at least 1, not 0",
    "--sweep lr=": "--sweep lr: needs at least one value",
    "--sweep lr=1 lr=2": "--sweep: lr is given twice",
    "--sweep lr=1:2:3:4": "write log:FIRST:LAST:COUNT",
    "--sweep lr=log:0:1:3": "--sweep lr: the ends of a log-spaced range must be positive",
    "--sweep lr=log:1:2:1e9": "--sweep lr: a range takes from 2 to 1,000,000 values",
    "--sweep seed=1,2": "--sweep seed: seeds are set by --seeds",
    "--sweep env=AdaptChain,SwitchStay length=2": "nor a parameter of SwitchStay",
    "--lr -1": "--lr: must be at least 0, not -1.0",
    "--lr nan": "--lr: must be finite",
    "--lr fast": "--lr: 'fast' is not a number",
    "--lr 0.1,0.2": "only --sweep takes a list",
    "--num-envs 128,256": "only --sweep takes a list",
    "--search 4 --sweep lr=0:1 length=2,3": "would pick the easiest task",
    "--rule sideways": "--rule: 'sideways' is not one of up, down",
    "--clip maybe": "--clip: 'maybe' is not true or false",
    "--total-steps 3 --num-envs 4": "--total-steps: 3 is too few: one update takes 4",
    "--total-steps 1e12": "--total-steps: must be at most",
    "--seeds 0": "--seeds: must be at least 1",
    "--sweep lr=0,001": "--sweep lr: 0,001 is ambiguous",
    "--sweep lr=0.5,0,05": "--sweep lr: 0,05 is ambiguous",
    "--sweep num_envs=1,024": "--sweep num_envs: 1,024 is ambiguous",
    "--total-steps 100.000": "--total-steps: 100.000 is ambiguous",
    "--search 4e6 --sweep lr=0:1": "--search: 4,000,000 trials is past the limit",
    "--seeds 1e12": "--seeds: 1,000,000,000,000 runs is past the limit of 10,000,000",
    "--seeds 1e7 --sweep lr=1,2": "--seeds times --sweep: 20,000,000 runs",
    "--first-seed 2147483648": "--first-seed: seeds must stay below",
    "--wave-size 0": "--wave-size: must be at least 1",
    "--checkpoint-seconds nan": "--checkpoint-seconds: must be finite",
    "--total-steps 2e9 --log-points 2e9": "--log-points: must be at most",
    "--total-steps 1e6 --log-points 1e6 --seeds 1e7": "more than this machine has",
    "--gpu 0": "--gpu: needs --distributed",
    "--resume": "--resume: needs --out DIR",
    "--distributed": "--distributed: needs --out DIR",
    "--process-id 1": "go together",
}


@pytest.mark.parametrize(("flags", "message"), MISTAKES.items())
def test_a_mistake_gets_one_line_and_no_run(monkeypatch, flags, message):
    monkeypatch.setattr(launch, "train", lambda *_: pytest.fail("the run began"))
    assert message in refusal(command, flags)


def test_what_only_an_algorithm_knows_is_refused_as_early(monkeypatch):
    from algos import ppo_gae, ppo_iae

    monkeypatch.setattr(launch, "train", lambda *_: pytest.fail("the run began"))
    assert "--policy: a table needs discrete" in refusal(command, "--policy tabular", ipg)
    line = refusal(command, "--env Pendulum-v1", ppo_iae)
    assert "--env" in line and "discrete actions" in line
    line = refusal(command, "--env CartPole-v1 --num-minibatches 7", ppo_gae)
    assert "--num-minibatches" in line and "divide" in line


def test_help_lists_the_defaults_of_an_environment_without_importing_gymnax():
    with process("--env SwitchStay --help", PYTHONPROFILEIMPORTTIME="1") as child:
        output = finish(child)
    assert toy_algorithm.__doc__ in output and "step size (default: 0.5)" in output
    imported = {line.split("|")[-1].strip() for line in output.splitlines() if "|" in line}
    assert "jax" in imported and not imported & {"gymnax", "matplotlib", "tensorboardX"}


@pytest.mark.slow
def test_output_survives_a_locale_without_greek(tmp_path):
    with process(f"--seeds 2 --out {tmp_path}", PYTHONIOENCODING="ascii") as child:
        assert "results in" in finish(child)
    latin = os.environ | {"PYTHONIOENCODING": "iso-8859-1"}
    assert b"--gae-lambda" in subprocess.check_output(
        [sys.executable, "-m", "algos.ppo_twins", "--help"], env=latin
    )


def test_a_broken_environment_file_gets_its_line(tmp_path):
    (file := tmp_path / "broken.py").write_text("x = 1\ndef f(:\n")
    assert f"{file}, line 2: invalid syntax" in refusal(command, f"--env {file}:E")
    file.write_text("x = 1\nx.y\n")
    assert f"{file}, line 2: AttributeError" in refusal(command, f"--env {file}:E")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gamma": 1.5}, "must be at most 1"),
        ({"behaviour": "unifrom"}, "one of target, uniform, mixture"),
        ({"total_steps": 10.5}, "whole number"),
    ],
)
def test_python_checks_settings_as_the_command_line_does(settings, cause):
    with pytest.raises(common.SettingError, match=cause):
        ipg.Config(env="AdaptChain", **settings)
    with pytest.raises(sweep.UsageError, match=cause):
        sweep.run(ipg, env="AdaptChain", **settings)


def test_a_float_may_stand_for_a_whole_number():
    config = ipg.Config(env="AdaptChain", total_steps=1e3)
    assert ipg.train(config, jax.random.key(0))[1]["steps"][-1] == 1000


def test_tuples_in_a_list():
    assert values.read_list("(1,2),(3,)", tuple) == [(1, 2), (3,)]


@pytest.mark.parametrize(
    ("mean", "half_width", "expected"),
    [
        (12345.6, 141.2, "12,350 ± 140"),
        (-229.859, 102.857, "-230 ± 100"),
        (-0.001, 0.0997, "0.00 ± 0.10"),
        (4.2567, 0.0312, "4.257 ± 0.031"),
        (-0.5, 2.04, "-0.5 ± 2.0"),
        (200.0, 0.0, "200 ± 0"),
        (123456.7, float("nan"), "123,457"),
        (float("nan"), float("nan"), "-"),
    ],
)
def test_numbers_are_readable(mean, half_width, expected):
    assert messages.plus_minus(mean, half_width) == expected
