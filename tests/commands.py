"""Running the command lines from tests, in this process or in a new one."""

import contextlib
import io
import itertools
import os
import shlex
import signal
import subprocess
import sys

import pytest

import sweep
from sweep.store import checkpoint
from sweep.store.manifest import Manifest
from tests import toy_algorithm

SHORT_CHAIN = "--env-params length=3"


def command(flags, algorithm=toy_algorithm):
    parts = (algorithm.Config, algorithm.init, algorithm.update, getattr(algorithm, "act", None))
    sweep.main(*parts, shlex.split(flags))


def waves(folder):
    return checkpoint.saved(Manifest.read(folder)) if (folder / "config.json").exists() else []


def train(out, flags="", algorithm=toy_algorithm):
    command(f"{flags} --out {shlex.quote(str(out))}", algorithm)
    return sweep.load(out)


def refusal(function, *arguments):
    """The last line of a command that must end with one line of error."""
    with contextlib.redirect_stderr(io.StringIO()) as errors, pytest.raises(SystemExit) as stop:
        function(*arguments)
    assert stop.value.code == 2
    (line,) = errors.getvalue().splitlines()
    assert line.startswith("error: ")
    return line


@contextlib.contextmanager
def stopped_after(checkpoints):
    """The command inside gets SIGTERM once it has saved so often."""
    save, count = checkpoint.save, itertools.count(1)

    def save_then_signal(*arguments):
        save(*arguments)
        if next(count) == checkpoints:
            signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(checkpoint, "save", save_then_signal)
        yield


@contextlib.contextmanager
def process(flags, **variables):
    """The toy algorithm in a new process, on two devices unless `variables` say otherwise."""
    with subprocess.Popen(
        [sys.executable, toy_algorithm.__file__, *shlex.split(flags)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def finish(child, status=0):
    output = child.communicate(timeout=300)[0]
    assert child.returncode == status, output
    return output
