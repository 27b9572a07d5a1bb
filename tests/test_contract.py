"""What a file holds is what runs, and a file that breaks the contract is told how."""

import collections
import dataclasses
import importlib
import re
import subprocess
import sys
import types
from pathlib import Path

import jax
import pytest
from PIL import Image

import common
import sweep
from algos import ipg, ppo_gru
from sweep.play import cli as play
from tests import toy_algorithm as toy
from tests.commands import SHORT_CHAIN, train

PLAIN_TASK = "    return common.Task(*envs.make(config.env, **config.env_params))\n"
DOUBLED = """    from gymnax.wrappers.purerl import LogWrapper

    class Doubled(LogWrapper):
        def step(self, *arguments):
            obs, state, reward, *rest = super().step(*arguments)
            return obs, state, 2 * reward, *rest

    env, params = envs.make(config.env, **config.env_params)
    return common.Task(Doubled(env), params)
"""


@pytest.fixture
def edited(tmp_path, monkeypatch):
    def copy(old, new):
        source, name = Path(toy.__file__).read_text(), f"copy_{tmp_path.name}"
        assert old in source
        (tmp_path / f"{name}.py").write_text(source.replace(old, new))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(name)

    return copy


def test_play_and_the_policy_use_the_files_own_task(edited, tmp_path, capsys):
    run = train(tmp_path / "run", "--env CartPole-v0 --lean 50 --lr 0", edited(PLAIN_TASK, DOUBLED))
    capsys.readouterr()
    play.main([str(run.path), "--episodes", "1"])
    score, length = re.search(r"return (\S+) .* length (\S+)", capsys.readouterr().out).groups()
    assert float(score) == 2 * float(length) and type(run.policy().task.env).__name__ == "Doubled"
    assert Image.open(run.path / "play" / "cell0-seed0.gif").n_frames > 1


def test_a_file_with_no_make_task_gets_the_environment_as_it_comes(edited, tmp_path, capsys):
    run = train(tmp_path / "run", f"{SHORT_CHAIN} --lean 50", edited("make_task", "my_task"))
    play.main([str(run.path)])
    assert "return 10 ± 0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ({"Config": dict}, "needs a Config"),
        ({"init": None}, r"init must be a function init\(config, key\)"),
        ({"update": lambda state: state}, r"update\(config, state\)"),
        ({"act": None}, "needs act or policy_step"),
    ],
)
def test_a_missing_or_misshapen_name_is_named(names, cause):
    with pytest.raises(sweep.UsageError, match=cause):
        sweep.run(types.SimpleNamespace(**vars(toy) | names))


def test_a_task_of_another_type_is_named(edited):
    with pytest.raises(sweep.UsageError, match="must return a common.Task, not a tuple"):
        sweep.run(edited(PLAIN_TASK, "    return envs.make(config.env)\n"))


@pytest.mark.parametrize("jit", [jax.jit, lambda train: train])
def test_train_makes_the_files_own_checks(jit):
    with pytest.raises(common.SettingError, match="7 does not divide the batch"):
        jit(ppo_gru.train)(ppo_gru.Config(num_minibatches=7), jax.random.key(0))


def test_a_config_starts_from_its_row():
    made = ipg.Config(env="AdaptChain", optimizer="adam")
    assert (made.lr, made.gamma, ipg.Config(env="AdaptChain").lr) == (2**-9, 0.9, 2**-5)
    with pytest.raises(common.SettingError, match="at most 1"):
        ipg.Config(gamma=2.0)


@pytest.mark.parametrize("own", ["common.py", "envs/__init__.py", "envs.py", "sweep.py"])
def test_a_users_module_that_hides_ours_gets_one_line(tmp_path, own):
    (tmp_path / own).parent.mkdir(exist_ok=True)
    (tmp_path / own).write_text("MINE = 1")
    (copy := tmp_path / "mine.py").write_text(Path(toy.__file__).read_text())
    done = subprocess.run([sys.executable, copy, "--help"], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode and f"{own.partition('/')[0]} hides purepg's" in line


def test_a_setting_that_json_cannot_hold_trains_as_it_is(tmp_path):
    Lean = collections.namedtuple("Lean", "logit")

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(toy.Config):
        start: tuple = Lean(-25.0)
        shape: object = abs

    def init(config, key):
        logits = jax.numpy.array([0.0, config.shape(2 * config.start.logit)])
        return toy.init(config, key)._replace(logits=logits)

    names = vars(toy) | {"Config": Config, "init": init}
    run = sweep.run(names, lr=0, env_params={"length": 3}, out=tmp_path)
    assert run.summary["auc"].tolist() == [10]
