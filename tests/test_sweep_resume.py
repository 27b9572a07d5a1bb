"""Nothing is lost: real kills, refusals, the lock, and a disk that fails."""

import errno
import itertools
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import sweep
from algos import ppo_twins
from sweep.report import compare
from sweep.store import checkpoint, files
from sweep.train import runner
from tests.commands import (
    SHORT_CHAIN,
    command,
    finish,
    process,
    refusal,
    stopped_after,
    train,
    waves,
)

STEPS = 200_000
# Three waves, the last not full. A point spans many segments, so a kill falls inside one.
LONG = (
    f"{SHORT_CHAIN} --total-steps {STEPS} --seeds 5 --sweep lr=1e-5,1e-4 "
    "--wave-size 4 --log-points 7"
)
SHORT = f"{SHORT_CHAIN} --seeds 2 --sweep lr=0.01,0.1"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), LONG)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"), SHORT)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.path, tmp_path / "run")


def updates_saved(out):
    return [wave.updates for wave in waves(out)]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def assert_identical(run, unbroken):
    assert (run.path / "summary.csv").read_bytes() == (unbroken.path / "summary.csv").read_bytes()
    np.testing.assert_equal(run.curves, unbroken.curves)


@pytest.mark.slow
def test_resume_after_kill_9_is_bit_identical_and_the_lock_dies_too(unbroken, tmp_path):
    with process(f"{LONG} --checkpoint-seconds 0 --out {tmp_path}") as child:
        while len(waves(tmp_path)) < 2:
            assert child.poll() is None, child.stdout.read()
            time.sleep(0.005)
        child.send_signal(signal.SIGSTOP)  # holds it, with its lock, wherever it happens to be
        line = refusal(command, f"{LONG} --resume --out {tmp_path}")
        child.kill()
        finish(child, -signal.SIGKILL)
    assert "another process is writing" in line
    assert STEPS < sum(updates_saved(tmp_path)) < 3 * STEPS
    partial = sweep.load(tmp_path)
    assert partial.partial and partial.summary["progress"].tolist()[::9] == [1, 0]
    assert partial.summary["auc"][:4].equals(unbroken.summary["auc"][:4])
    assert any("is partial" in note for note in compare([tmp_path]).notes)
    assert_identical(train(tmp_path, f"{LONG} --resume"), unbroken)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
@pytest.mark.slow
def test_a_signal_saves_and_the_resume_is_bit_identical(unbroken, tmp_path, stop):
    with process(f"{LONG} --out {tmp_path}") as child:
        progress = next(line for line in child.stdout if "steps/s" in line)
        child.send_signal(stop)
        output = finish(child, 128 + stop)
    assert "\r" not in progress and "left" in progress
    assert "--resume" in output and "Traceback" not in output
    saved = updates_saved(tmp_path)
    assert 0 < saved[-1] < STEPS
    run = train(tmp_path, f"{LONG} --resume")
    assert run.config["resumed_from_step"] == saved[-1]
    assert_identical(run, unbroken)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's always-full device")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_full_disk_leaves_the_last_checkpoint_whole(finished, tmp_path, monkeypatch, capsys):
    save = checkpoint.save

    def fill_the_disk_after(path, *arguments):
        save(path, *arguments)
        Path(f"{path}.partial").symlink_to("/dev/full")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(checkpoint, "save", fill_the_disk_after)
        train(tmp_path, f"{SHORT} --checkpoint-seconds 0")
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("error: cannot write") and "No space left" in last_line
    assert updates_saved(tmp_path) == [2]
    assert_identical(train(tmp_path, f"{SHORT} --resume"), finished)


def test_an_unwritable_folder_is_refused_before_compiling(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert "cannot write" in refusal(command, f"--out {tmp_path}/file/run")


def test_nothing_is_overwritten(copy, tmp_path):
    before = contents(tmp_path)
    assert "already holds a run" in refusal(command, f"{SHORT} --out {copy}")
    assert "is not empty" in refusal(command, f"{SHORT} --resume --out {tmp_path}")
    assert contents(tmp_path) == before


def test_resuming_a_finished_run_compiles_nothing(finished, copy, monkeypatch):
    monkeypatch.setattr(runner.Job, "_compile", lambda *_: pytest.fail("it compiled"))
    assert_identical(train(copy, f"{SHORT} --resume"), finished)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{SHORT} --lean 2", "--lean was 1.0, now 2.0"),
        (f"{SHORT} --total-steps 100", "--total-steps was 200, now 100"),
        (f"{SHORT} --seeds 1", "--seeds was 2, now 1"),
        (f"{SHORT} --first-seed 3", "--first-seed was 0, now 3"),
        (f"{SHORT} --log-points 3", "--log-points was 100, now 3"),
        (f"{SHORT} --env-params goal_reward=1", "--env-params was"),
        (f"{SHORT}5", "lr was 0.1, now 0.15"),
    ],
)
def test_a_resume_with_other_settings_names_them(copy, flags, message):
    before = contents(copy)
    assert message in refusal(command, f"{flags} --resume --out {copy}")
    assert contents(copy) == before


@pytest.mark.slow
def test_a_closed_pipe_saves(tmp_path):
    with process(f"{LONG} --out {tmp_path}") as child:
        next(line for line in child.stdout if "compiling" in line)
        child.stdout.close()
        assert child.wait(300) == 141
    assert 0 < sum(updates_saved(tmp_path)) < 3 * STEPS


def test_a_crash_before_any_training_leaves_the_folder_free(finished, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(runner.Job, "_compile", lambda *_: 1 / 0)
        train(tmp_path, f"{SHORT} --lean 3")
    (tmp_path / "code" / "mine.py").write_text("MINE = 1")
    (tmp_path / "code" / "common.py").write_text("EDITED = 1")
    assert_identical(train(tmp_path, SHORT), finished)
    assert (tmp_path / "code" / "mine.py").exists()
    assert [path.read_text() for path in tmp_path.rglob("*-kept-*")] == ["EDITED = 1"]


def test_a_half_trained_policy_never_passes_for_final(copy):
    shutil.rmtree(copy / "checkpoint")
    with stopped_after(1):
        train(copy, f"{SHORT} --resume --checkpoint-seconds 0")
    with pytest.raises(sweep.UsageError, match="seed 0 is missing or unfinished"):
        sweep.load(copy).policy()


def test_a_file_system_without_locks_leaves_no_marker(tmp_path, monkeypatch, capsys):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_flock)
    with files.claim(tmp_path), files.claim(tmp_path):  # the first stands for a killed job
        assert "has no locks" in capsys.readouterr().err


def test_a_stale_handle_is_waited_out(finished, copy, monkeypatch):
    load, calls = np.load, itertools.count()

    def stale_once_while_waiting(*arguments):
        if next(calls) == 1:
            raise OSError(errno.ESTALE, "Stale file handle")
        return load(*arguments)

    monkeypatch.setattr(np, "load", stale_once_while_waiting)
    assert_identical(train(copy, f"{SHORT} --resume"), finished)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's always-full device")
def test_tensorboard_on_a_full_disk_is_dropped_in_a_line(finished, tmp_path, monkeypatch, capsys):
    from tensorboardX import event_file_writer

    full = event_file_writer.RecordWriter("/dev/full")
    monkeypatch.setattr(event_file_writer, "RecordWriter", lambda path: full)
    assert_identical(train(tmp_path, f"{SHORT} --tensorboard"), finished)
    assert capsys.readouterr().err.count("without --tensorboard, which failed") == 1


@pytest.mark.slow
def test_a_real_algorithm_resumes_bit_for_bit(tmp_path):
    flags = "--env DelayedEffect --total-steps 4000 --hidden-size 4 --hidden-layers 1 --seeds 2"
    whole = train(tmp_path / "whole", flags, ppo_twins)
    with stopped_after(3):
        train(tmp_path / "broken", f"{flags} --checkpoint-seconds 0", ppo_twins)
    assert_identical(train(tmp_path / "broken", f"{flags} --resume", ppo_twins), whole)


@pytest.mark.parametrize("name", ["config.json", "checkpoint/*.npz"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_file_is_named(copy, name, kept):
    (file,) = copy.glob(name)
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(sweep.UsageError, match=f"{file.name} is damaged"):
        sweep.load(copy)


def test_summary_csv_is_the_users_to_change_or_delete(finished, copy):
    (copy / "summary.csv").write_text("my;own;table")
    assert sweep.load(copy).summary.equals(finished.summary)
    train(copy, f"{SHORT} --resume")
    assert (copy / "summary.csv").read_text() == "my;own;table"
    grown = train(copy, f"{SHORT} --resume --seeds 3")
    assert (copy / "summary-kept-1.csv").read_text() == "my;own;table"
    (copy / "summary.csv").unlink()
    train(copy, f"{SHORT} --resume --seeds 3")
    assert len((copy / "summary.csv").read_text().splitlines()) == 1 + len(grown.summary) == 7


def test_a_damaged_checkpoint_is_named(copy, capsys):
    (file,) = (copy / "checkpoint").iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(SystemExit, match="2"):
        command(f"{SHORT} --resume --out {copy}")
    assert f"{file} is damaged" in capsys.readouterr().err.splitlines()[-1]


def test_a_newer_format_is_refused(copy):
    (copy / "config.json").write_text('{"format_version": 7}')
    assert "newer purepg" in refusal(command, f"{SHORT} --resume --out {copy}")


def test_a_link_to_nowhere_in_place_of_runs_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").symlink_to("unmounted")
    assert "cannot write runs" in refusal(command, SHORT)
