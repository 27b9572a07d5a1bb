"""Training on drawn parameters, testing on fixed ones, and a critic that sees more."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import common
import envs
import sweep
from algos import ppo, ppo_gae, ppo_gru, ppo_iae, ppo_twins, shac
from envs.reading.draws import REDRAW_STEPS, Draw
from sweep import report
from sweep.play import cli as play
from tests import toy_algorithm as toy
from tests.commands import command, refusal, train

WAGE, KEY = "tests.worlds:Wage", jax.random.key(0)
SMALL = {"num_envs": 4, "num_steps": 8, "hidden_size": 8, "total_steps": 320}


def steps_of(env, count, **params):
    task = common.Task(*envs.make(f"tests.worlds:{env}", **params))

    def step(episode, key):
        return task.step(key, episode, task.any_action + 9 * (not task.discrete))

    return jax.jit(lambda: jax.lax.scan(step, task.reset(KEY), jax.random.split(KEY, count))[1])()


@pytest.mark.parametrize("env", ["Wage", "OlderWage"])
def test_a_value_is_uniform_and_lasts_for_one_episode(env):
    pay = np.array(steps_of(env, 1500, pay="3:7").reward).reshape(-1, 3)
    assert (pay == pay[:, :1]).all() and len({*pay[:, 0]}) == len(pay)
    assert stats.kstest(pay[:, 0], stats.uniform(3, 4).cdf).pvalue > 0.01


def test_logs_lists_and_whole_numbers():
    keys = jax.random.split(KEY, 3000)

    def drawn(text, kind):
        assert str(Draw.parse(text)) == text
        return np.asarray(jax.vmap(lambda key: Draw.parse(text).sample(key, kind))(keys))

    assert stats.kstest(drawn("log:0.01:10", float), stats.loguniform(0.01, 10).cdf).pvalue > 0.01
    for text, kind, values in [("2:4", int, [2, 3, 4]), ("0.5,2,8@5", float, [0.5, 2, 8])]:
        found, counts = np.unique(drawn(text, kind), return_counts=True)
        assert found.tolist() == values and stats.chisquare(counts).pvalue > 0.01


def test_two_parameters_are_drawn_apart():
    steps = steps_of("Wage", 900, pay="1,10", coins="1,2")
    assert {*steps.reward.tolist()} == {1, 2, 10, 20}


@pytest.mark.parametrize(("text", "period"), [("3:7", REDRAW_STEPS), ("3:7@4", 4)])
def test_a_continuing_task_draws_every_so_many_steps(text, period):
    steps = steps_of("EndlessWage", 3 * period, pay=text)
    assert np.flatnonzero(np.diff(steps.reward)).tolist() == [period - 1, 2 * period - 1]
    assert not steps.done.any()


def test_an_action_is_held_to_the_bounds_that_were_drawn():
    assert {*steps_of("Reach", 90, reach="1,2").info["push"].tolist()} == {1, 2}


def test_a_steps_own_value_has_one_name_on_any_task():
    episodic, endless = steps_of("Wage", 3), steps_of("EndlessWage", 3)
    assert episodic.info["effort"].tolist() == endless.info["effort"].tolist() == [1, 2, 3]
    assert episodic.scores["effort"].tolist() == [1, 3, 6]


def test_twins_share_their_draws():
    config = ppo_twins.Config(env=WAGE, env_params={"pay": "3:7"}, **SMALL)
    pay = jax.jit(lambda: ppo_twins.rollout(config, ppo_twins.init(config, KEY), KEY)[1].reward)()
    assert (pay[0] == pay[1]).all() and (pay[2] == pay[3]).all() and (pay[0] != pay[2]).all()


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    return train(tmp_path_factory.mktemp("drawn"), f"--env {WAGE} --randomise pay=3:7 --seeds 2")


def test_a_test_fixes_the_parameter_and_keeps_every_score(drawn):
    table = sweep.play(drawn, {"pay": [1, 5, 9]}, episodes=2)
    assert table[["pay", "seed"]].to_numpy().tolist() == [[x, s] for x in (1, 5, 9) for s in (0, 1)]
    assert table["return"].tolist() == (3 * table["pay"]).tolist()
    assert table["env_pay"].tolist() == table["pay"].tolist() and {*table["effort"]} == {6}

    made = report.compare([drawn], metric=["final_return", "pay_final"], test_xlabel="Wage")
    tested = made.tests.set_index(["metric", "value"])["mean"]
    assert tested["final_return"].tolist() == [3, 15, 27] and tested["pay_final", 9] == 9
    (axes,) = made.figures["test-pay"].axes
    assert axes.lines[0].get_xydata().tolist() == [[1, 3], [5, 15], [9, 27]]
    shaded = axes.patches[0]
    assert (shaded.get_x(), shaded.get_width(), axes.get_xlabel()) == (3, 4, "Wage")
    assert [x.get_title() for x in made.figures["curves"].axes] == ["Wage pay=3:7"]
    assert "mean pay_final" in repr(made) and "pay\\_final" in made.latex


def test_another_environment_is_a_test_too(tmp_path, capsys):
    run = train(tmp_path, "--env tests.worlds:EndlessWage --env-params pay=2")
    assert sweep.play(run, max_steps=5, episodes=1)["effort"].tolist() == [3]
    play.main([str(tmp_path), "--env", "tests.worlds:DoubleWage", "--episodes", "1"])
    assert "return 12" in capsys.readouterr().out
    table = report.compare([tmp_path]).table
    assert table[["task", "mean"]].iloc[1].tolist() == ["DoubleWage pay=2.0 (test)", 12]
    assert "cannot read" in refusal(play.main, [str(tmp_path), "--env", "tests.worlds:Reach"])
    assert "cannot read" in refusal(play.main, [str(tmp_path), "--env", "Acrobot-v1"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--randomise pay=7:3", "--randomise pay: '7:3' must run from a lower"),
        ("--randomise pay=5", "needs LOW:HIGH or several values"),
        ("--randomise pai=1:2", "did you mean pay?"),
        ("--randomise pay=1:2@0", "must be at least 1"),
        ("--randomise pay=1:2 --sweep pay=1,2", "also set or swept"),
        ("--randomise width=1:3", "--randomise width: cannot be drawn"),
        ("--randomise max_steps_in_episode=2:5", "the same for all episodes"),
        ("--env LostSales --randomise demand=3:70", "--randomise demand: must be at most 20"),
        ("--env LostSales --randomise max_order=3:7", "changes the number of actions"),
        ("--randomise idle=0:1", "--randomise idle: the environment never reads it"),
        ("--sweep idle=0,1", "--sweep idle: the environment never reads it"),
        ("--sweep spare=0,1", "--sweep spare: the environment never reads it"),
        ("--env tests.worlds:FixedWage --sweep pay=1,2", "never reads it"),
    ],
)
def test_mistakes(tmp_path, flags, message):
    assert message in refusal(command, f"--env {WAGE} {flags} --out {tmp_path}/run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("tested", ["idle=1,2", "spare=1"])
def test_a_test_of_what_is_never_read_is_refused(drawn, tested):
    assert "never reads it" in refusal(play.main, [str(drawn.path), "--env-params", tested])


def test_a_pair_is_neither_a_range_nor_a_list(tmp_path):
    with pytest.raises(sweep.UsageError, match="ambiguous"):
        sweep.run(toy, env=WAGE, randomise={"pay": (3, 7)}, out=tmp_path)


@pytest.mark.parametrize(
    ("module", "env", "more"),
    [
        (ppo_gae, "Secret", {}),
        pytest.param(ppo_gae, "Secret", {"shared_torso": True}, marks=pytest.mark.slow),
        pytest.param(ppo_gru, "Secret", {}, marks=pytest.mark.slow),
        pytest.param(ppo_iae, "Secret", {}, marks=pytest.mark.slow),
        pytest.param(shac, "SteeredSecret", {}, marks=pytest.mark.slow),
    ],
)
def test_the_critic_learns_the_secret_and_the_actor_never_sees_it(module, env, more):
    sizes = {"hidden_size": 8} if module is shac else SMALL
    config = module.Config(env=f"tests.worlds:{env}", **sizes | more | {"total_steps": 6400})
    state = common.jit(module.train)(config, KEY)[0]
    task = module.make_task(config)
    obs = jax.vmap(task.reset)(jax.random.split(KEY, 32)).obs
    if module is shac:
        value = shac.value(config, state, state.critic, obs)
    else:
        memory = [ppo_gru.blank_memory(config, 32)] if module is ppo_gru else []
        value = module.actor_critic(config, state, *memory, obs)[1]
    assert np.corrcoef(value, obs.privileged_state[:, 0])[0, 1] > 0.95

    def chances(seen):
        carry, policy = module.policy_step(config, state, None, seen)
        return carry, policy.log_prob(task.any_action)

    without = chances({"state": jnp.zeros(1)})
    for index in range(2):
        jax.tree.map(np.testing.assert_array_equal, chances(common.select(obs, index)), without)


def test_who_is_shown_what():
    def features(module, env, **settings):
        task = module.make_task(module.Config(env=f"tests.worlds:{env}", **settings))
        found = task.features(task.reset(KEY).obs)
        assert found.shape == task.feature_shape
        return found.tolist()

    assert features(ppo_gae, "Wage", env_params={"pay": "4,4"})[1:] == [4]
    assert len(features(ppo_gae, "Wage", env_params={"pay": "3:7"}, privileged=False)) == 1
    assert features(ppo_gae, "Secret", privileged=False) == features(ppo, "Secret") == [0]


@pytest.mark.parametrize(("env", "network"), [("Catch-bsuite", "cnn"), ("Catch-bsuite", "grid")])
def test_images_and_boards_have_room_for_what_the_critic_sees(env, network):
    class Drawn(type(envs.make(env)[0])):
        default_params = envs.make(WAGE)[1]

    config = ppo_gae.Config(env=Drawn, env_params={"pay": "3:7"}, network=network, **SMALL)
    jax.eval_shape(lambda: ppo_gae.update(config, ppo_gae.init(config, KEY)))
    task = ppo_gae.make_task(config)
    features = task.features(task.reset(KEY).obs)
    assert max(x.max() for x in jax.tree.leaves(features)) >= 3
    assert max(x.max() for x in jax.tree.leaves(task.for_actor(features))) == 1
