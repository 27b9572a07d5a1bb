"""What a sweep computes, and that the hardware and the logging do not change it."""

import dataclasses
import gc
import itertools
import re
import shutil
import signal
import socket
import sys
import types
import weakref
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

import common
import envs
import sweep
from algos import ipg, stream_ac
from sweep.store import log
from sweep.store.checkpoint import Wave
from sweep.store.contract import Algorithm
from sweep.train import devices, program, progress
from sweep.train.options import Options
from tests import toy_algorithm as toy
from tests.commands import SHORT_CHAIN, command, finish, process, stopped_after, train, waves

RATES, SEEDS = (0.0, 0.01, 0.05), range(4, 7)
GRID = f"{SHORT_CHAIN} --seeds 3 --first-seed 4 --sweep lr=0,0.01,0.05"  # 9 runs on 2 devices
ALWAYS_RIGHT = "--lean 50 --lr 0"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return train(tmp_path_factory.mktemp("reference"), f"{GRID} --tensorboard")


@pytest.fixture(scope="module")
def plain():
    """The final states and the curves [cells, seeds, ...], with no `sweep` involved."""

    def one_run(lr, seed):
        config = toy.Config(lr=lr, env_params={"length": 3})
        return common.run(toy.update, config, toy.init(config, jax.random.key(seed)))

    return jax.jit(jax.vmap(jax.vmap(one_run, (None, 0)), (0, None)))(
        np.array(RATES), np.array(SEEDS)
    )


def assert_same_results(run, reference):
    pd.testing.assert_frame_equal(run.summary, reference.summary, rtol=1e-5)


def test_the_command_line_agrees_with_a_plain_vmap(reference, plain):
    curves = {name: np.reshape(curve, (9, -1)) for name, curve in plain[1].items()}
    for name in ("steps", "return", "mean_reward"):
        np.testing.assert_allclose(reference.curves[name], curves[name], rtol=1e-5)
    table = reference.summary
    assert list(table) == ["lr", "seed", "episodes", "auc", "final_return", "diverged", "stuck"]
    assert table[["lr", "seed"]].values.tolist() == [[lr, s] for lr in RATES for s in SEEDS]
    np.testing.assert_array_equal(table["episodes"], curves["episodes"].sum(1))
    episodes = curves["episodes"].reshape(9, 10, 10)
    totals = np.nansum(episodes * curves["return"].reshape(9, 10, 10), -1)
    with np.errstate(invalid="ignore"):
        windows = totals / episodes.sum(-1)
    scored = table["stuck"] == 0
    assert scored.sum() > 6
    np.testing.assert_allclose(table["auc"][scored], np.nanmean(windows, 1)[scored], rtol=1e-5)
    assert table["auc"].nunique() > 6


def test_scores_of_format_1_by_hand():
    curves = np.array([[np.nan] * 5 + [*range(1, 21)], [np.nan] * 24 + [3], [np.nan] * 25])
    np.testing.assert_equal(log.point_scores(curves)[:2], ([10.5, 3, np.nan], [19.5, 3, np.nan]))


def test_waves_change_nothing_and_each_policy_loads_from_its_own(reference, plain, tmp_path):
    run = train(tmp_path, f"{GRID} --wave-size 2")
    assert [len(wave) for wave in waves(tmp_path)] == [2, 2, 2, 2, 1]
    assert_same_results(run, reference)
    for cell, seed in [(0, 4), (1, 5), (1, 6), (2, 6)]:
        policy = run.policy(seed, cell)
        assert policy.config.lr == RATES[cell]
        np.testing.assert_allclose(policy.state.logits, plain[0].logits[cell, seed - 4], rtol=1e-5)


def test_log_points_change_nothing_learned(reference, plain, tmp_path):
    run = train(tmp_path, f"{GRID} --log-points 3")
    assert run.curves["steps"][0].tolist() == [66, 133, 200]
    assert_same_results(run, reference)
    np.testing.assert_allclose(run.policy(6, 2).state.logits, plain[0].logits[2, 2], rtol=1e-5)


def test_waves_shrink_to_a_small_memory(reference, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(devices, "memory_budget", lambda: 2500)
    run = train(tmp_path / "small", GRID)
    assert len(waves(run.path)) > 1 == len(waves(reference.path))
    assert_same_results(run, reference)
    monkeypatch.setattr(devices, "memory_budget", lambda: 10)
    with pytest.raises(SystemExit, match="2"):
        train(tmp_path / "tiny", GRID)
    assert "error: one run does not fit" in capsys.readouterr().err


@pytest.mark.slow
def test_one_device_changes_nothing_and_a_second_run_hits_the_cache(
    reference, tmp_path, monkeypatch
):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    variables = {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_NUM_CPU_DEVICES": "1",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_LOG_COMPILES": "1",
    }
    logs = []
    for name, flags in [("first", GRID), ("second", f"{GRID} --lean 2 --first-seed 9")]:
        with process(f"{flags} --out {tmp_path / name}", **variables) as child:
            logs.append(finish(child).lower())
    assert ["cache hit for 'jit_first_states'" in log for log in logs] == [False, True]
    assert any((tmp_path / "purepg").iterdir())
    assert logs[1].count("cache hit") == logs[1].count("finished xla compilation") >= 2
    run = sweep.load(tmp_path / "first")
    assert len(run.config["devices"]) == 1
    assert_same_results(run, reference)


@pytest.mark.slow
def test_two_processes_share_a_sweep(reference, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = f"{GRID} --out {tmp_path} --distributed --coordinator {address} --num-processes 2"
    unequal = process(f"{flags} --process-id 1", JAX_NUM_CPU_DEVICES="1")
    with process(f"{flags} --process-id 0") as first, unequal as second:
        outputs = finish(first), finish(second)
    assert ["results in" in output for output in outputs] == [True, False]
    assert "100% 1.00k/1.00k steps" in outputs[0] and "100% 800/800 steps" in outputs[1]
    assert_same_results(sweep.load(tmp_path), reference)


@pytest.mark.parametrize(("host", "binds"), [("127.0.0.1", True), ("node7", False)])
def test_a_coordinator_binds_to_loopback_only_when_asked(monkeypatch, host, binds):
    asked = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **details: asked.update(details))
    given = {"coordinator": f"{host}:1", "num_processes": 2, "process_id": 1, "gpu": 3}
    devices.join(Options(distributed=True, **given))
    assert ("coordinator_bind_address" in asked) == binds and asked["local_device_ids"] == 3


def test_from_python_it_is_the_same_run_and_the_handlers_stay(reference, tmp_path):
    before = [signal.getsignal(code) for code in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    settings = {"seeds": 3, "first_seed": 4, "env_params": {"length": 3}, "out": tmp_path}
    run = sweep.run(toy, sweep={"lr": np.array(RATES)}, **settings)
    assert before == [signal.getsignal(c) for c in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    assert (tmp_path / "summary.csv").read_bytes() == (reference.path / "summary.csv").read_bytes()
    assert_same_results(run, sweep.load(tmp_path))
    with pytest.raises(sweep.UsageError, match="did you mean seeds"):
        sweep.run(toy, seed=3)


def test_running_out_of_memory_while_compiling_halves_the_wave(reference, tmp_path, monkeypatch):
    build = program.Program.__init__

    def fail_if_large(self, algorithm, config, size, episodes):
        if size > 3:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        build(self, algorithm, config, size)

    monkeypatch.setattr(program.Program, "__init__", fail_if_large)
    assert_same_results(train(tmp_path, GRID), reference)
    assert max(map(len, waves(tmp_path))) == 3


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_containers_memory_limit_sizes_the_waves(tmp_path, monkeypatch, line, file):
    (tmp_path / "cgroup").write_text(f"3:cpu:/\n{line}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("8000000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(devices, "GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(devices, "GROUP_ROOT", tmp_path)
    assert devices.host_memory() <= 8e9 and 0 < devices.memory_budget() < 4e9


def test_the_time_left_leaves_out_the_compilation(reference, tmp_path, monkeypatch, capsys):
    clock, manifest = iter([100, 101]), dataclasses.replace(reference.manifest, path=tmp_path)
    wave = Wave(manifest, manifest.blocks[0], 0, 5)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    bar = progress.Progress([wave], Options())
    bar.begin(wave, 0)
    bar.add(100)
    assert "00:09 left" in capsys.readouterr().err


@pytest.mark.parametrize("error", [jax.errors.JaxRuntimeError, ValueError])
def test_running_out_of_memory_halves_the_wave(reference, tmp_path, monkeypatch, error):
    advance, calls = program.Program.advance, itertools.count()

    def fail_midway(self, *arguments):
        if self.size > 3 and next(calls) > 20:
            raise error("RESOURCE_EXHAUSTED: out of memory")
        return advance(self, *arguments)

    monkeypatch.setattr(program.Program, "advance", fail_midway)
    run = train(tmp_path, f"{GRID} --checkpoint-seconds 0")
    assert max(map(len, waves(tmp_path))) == 3
    assert_same_results(run, reference)


@pytest.mark.parametrize("file", [ipg, stream_ac])
def test_an_online_loop_copies_no_weights(file):
    algorithm = Algorithm.of(vars(file))
    config = file.Config(env="CartPole-v0", hidden_size=32, hidden_layers=2)
    computations = program.Program(algorithm, config, 64)._advance.as_text().split("\n\n")
    (update,) = (text for text in computations if " dot(" in text and " while(" in text)
    assert re.search(r"f32\[\d+,32,32\]\S* fusion\(", update)
    assert not re.search(r"f32\[\d+,32,32\]\S* copy\(", update)


def test_on_an_accelerator_waves_fill_it_and_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    assert devices.memory_budget() > 0  # a CPU has no statistics, like the platform allocator
    monkeypatch.setattr(devices, "memory_budget", lambda: 10**6)
    run = train(tmp_path, "--seeds 40000 --total-steps 2")
    size = max(map(len, waves(tmp_path)))
    assert 0.7e6 < program.Program(Algorithm.of(vars(toy)), run.policy().config, size).memory <= 1e6


def test_only_one_program_is_alive_at_a_time(tmp_path, monkeypatch):
    alive, most, build = weakref.WeakSet(), [], program.Program.__init__

    def counted(self, *arguments):
        gc.collect()
        alive.add(self)
        most.append(len(alive))
        build(self, *arguments)

    monkeypatch.setattr(program.Program, "__init__", counted)
    train(tmp_path, "--sweep length=2,3,4")
    assert most == [1, 1, 1]


def test_wandb_logs_offline(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = train(tmp_path / "run", f"{SHORT_CHAIN} --wandb --log-points 5 --sweep lr=0.125,0.375")
    wandb.teardown()
    logs = [file.read_bytes() for file in run.path.glob("wandb/offline-run-*/*.wandb")]
    assert all(log.count(b"mean_reward") >= 5 for log in logs)
    assert sorted((b"lr=0.125" in log, b"lr=0.375" in log) for log in logs) == [(0, 1), (1, 0)]


def test_a_resumed_run_goes_on_in_its_wandb_run(tmp_path, monkeypatch):
    wandb, begun = pytest.importorskip("wandb"), []
    monkeypatch.setattr(wandb, "init", lambda **given: begun.append(given) or mock.Mock())
    flags = f"{SHORT_CHAIN} --wandb --checkpoint-seconds 0 --resume"
    with stopped_after(1):
        train(tmp_path / "run", flags)
    run = train(tmp_path / "run", flags)
    assert repr(run).startswith("<Run of toy_algorithm") and "final_return" in repr(run)
    shutil.rmtree(run.path)
    train(run.path, flags)
    assert begun[0]["id"] == begun[1]["id"] != begun[2]["id"] and begun[1]["resume"] == "allow"


def test_a_logger_that_fails_never_stops_training(reference, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tensorboardX.event_file_writer.EventsWriter.flush", lambda _: 1 / 0)
    assert_same_results(train(tmp_path, f"{GRID} --tensorboard"), reference)
    assert "training goes on without --tensorboard" in capsys.readouterr().err


def test_tensorboard_gets_each_cells_mean_curve(reference):
    (file,) = reference.path.glob("tensorboard/*/events.*")
    data, logged = file.read_bytes(), {}
    while data:  # a record is a length of 8 bytes, a checksum of 4, the event, and a checksum
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            logged.setdefault(value.tag, {})[event.step] = value.simple_value
    (curve,) = (points for tag, points in logged.items() if re.match("mean_reward/lr.0.05", tag))
    assert list(curve) == reference.curves["steps"][0].tolist()
    expected = reference.curves["mean_reward"][reference.rows(2)].mean(0)
    np.testing.assert_allclose(list(curve.values()), expected, atol=1e-5)


def test_a_nan_run_is_marked_and_counted_and_leaves_the_others_alone(reference, tmp_path, capsys):
    run = train(tmp_path, f"{SHORT_CHAIN} --seeds 3 --first-seed 4 --sweep fail_at=-1,100,0")
    healthy = reference.curves["return"][reference.rows(1)]
    assert run.summary["diverged"].tolist() == [0] * 3 + [1] * 6
    np.testing.assert_array_equal(run.curves["return"][:3], healthy)
    frozen = healthy[:, np.minimum(np.arange(100), 49)]
    np.testing.assert_array_equal(run.curves["return"][3:6], frozen)
    assert run.summary["auc"].isna().tolist() == [False] * 3 + [True] * 6
    header, *rows = (line.split()[-2:] for line in capsys.readouterr().out.splitlines()[:4])
    assert (header, rows) == (["diverged", "stuck"], [["0", "0"], ["3", "0"], ["3", "0"]])


def test_sweeping_environment_parameters_and_rounding_steps(tmp_path, capsys):
    flags = f"{ALWAYS_RIGHT} --num-envs 3 --total-steps 62 --sweep goal_reward=1,5 length=2,4"
    run = train(tmp_path, flags)
    assert "--total-steps 62 is rounded down to 60" in capsys.readouterr().err
    rows = run.summary[["goal_reward", "length", "episodes", "auc"]].values.tolist()
    assert rows == [[1, 2, 30, 1], [1, 4, 15, 1], [5, 2, 30, 5], [5, 4, 15, 5]]
    assert run.policy(cell=2).config.env_params == {"goal_reward": 5, "length": 2}
    assert run.config["env_defaults"] == {"AdaptChain": {"goal_reward": 10, "length": 50}}


def test_sweeping_environments_scores_a_continuing_one_by_mean_reward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("--lean -50 --lr 0 --sweep env=AdaptChain,SwitchStay")
    (path,) = Path("runs").glob("toy_algorithm-*")
    # Always left never ends the chain; always staying pays 1 a step.
    np.testing.assert_equal(sweep.load(path).summary["auc"].to_numpy(), [np.nan, 1])
    assert Image.open(path / "curves.png").width == 2 * 7 * 130  # a panel for each


OWN_ENVIRONMENT = """
from envs.ipg.adapt_chain import AdaptChain, EnvParams

class Jackpot(AdaptChain):
    @property
    def default_params(self):
        return EnvParams(length=2, goal_reward=7.0)
"""


def test_a_users_own_environments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())
    sources = [Path("own_file.py"), Path("own_module.py")]
    for source in sources:
        source.write_text(OWN_ENVIRONMENT)
    run = train("run", f"{ALWAYS_RIGHT} --sweep env=own_file.py:Jackpot,own_module:Jackpot")
    assert run.summary["auc"].tolist() == [7, 7]
    sources[0].unlink()
    for cell in range(2):
        policy = run.policy(cell=cell)
        assert envs.make(policy.config.env)[1].goal_reward == 7
        assert jax.jit(policy)(0, jax.random.key(0)) == 1


def test_the_banner_lists_what_a_tuned_row_set_and_no_flag_overrode(tmp_path, capsys):
    train(tmp_path / "row", "--env SwitchStay --total-steps 20")
    assert "the tuned row for SwitchStay sets lr=0.5" in capsys.readouterr().err
    train(tmp_path / "flag", "--env SwitchStay --total-steps 20 --lr 0.1")
    assert "tuned row" not in capsys.readouterr().err
