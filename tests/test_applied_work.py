"""Rules as baselines, held-out tests, costs, a paper's figures, many actions, and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import common
import envs
import sweep
from algos import ipg, ppo_gae, ppo_gru, ppo_iae, ppo_twins, stream_ac
from sweep import report, rule
from sweep.play import cli as play
from tests import toy_algorithm as toy
from tests.commands import refusal
from tests.test_report import make_folder

CHAIN = {"env": "AdaptChain", "env_params": {"length": 3}, "seeds": 2}


def go_right(obs, key, chance=1.0):
    return jax.random.bernoulli(key, chance)


def test_a_rule_is_swept_and_ranked_beside_a_learner(tmp_path):
    ruled = sweep.run(
        go_right, **CHAIN, total_steps=900, sweep={"chance": [0.6, 1]}, out=tmp_path / "rule"
    )
    learner = sweep.run(toy, **CHAIN, out=tmp_path / "learner")
    made = report.compare([learner, ruled])
    assert made.table["task"].nunique() == 1
    assert made.table.iloc[1][["settings", "mean", "p_improvement"]].tolist() == ["chance=1", 10, 1]
    assert made.curves.query("method == 'rule'")["mean"].tolist() == [10, 10]
    play.main([str(ruled.path), "--greedy", "--env-params", "goal_reward=2"])
    assert report.compare([ruled]).table["mean"].tolist() == [10, 2]
    assert ruled.policy(cell=1)(0, jax.random.key(0)) == 1


def test_uniform_play_is_built_in(tmp_path):
    rule.main(["--env", "tests.probes:Dials", "--total-steps", "4000", "--out", str(tmp_path)])
    assert sweep.load(tmp_path).summary["auc"][0] == pytest.approx(12 / 4, abs=0.1)
    assert "cannot load the rule" in refusal(rule.main, ["nowhere.py:rule"])


def test_a_held_out_test_is_a_task_of_its_own_until_the_policies_change(tmp_path, capsys):
    settings = CHAIN | {"lean": 50, "lr": 0, "out": tmp_path, "resume": True}
    sweep.run(toy, **settings)
    for _ in range(2):
        play.main(
            [str(tmp_path), "--env-params", "goal_reward=3,10", "length=2,4", "--episodes", "2"]
        )
    assert "goal_reward=3 length=4 over 2 seeds: 3 ± 0" in capsys.readouterr().out
    table = report.compare([tmp_path]).table.set_index("task")
    assert table["mean"].tolist() == [10, 3, 3, 10, 10] and set(table["seeds"]) == {2}
    assert table.index[1] == "AdaptChain goal_reward=3.0 length=2 (test)"
    assert "at least 1" in refusal(play.main, [str(tmp_path), "--env-params", "length=0"])
    sweep.run(toy, **settings, total_steps=300)
    assert len(report.compare([tmp_path]).table) == 1


def test_a_score_is_the_last_the_sum_or_the_mean_of_an_episodes(tmp_path):
    run = sweep.run(toy, env="tests.probes:Costly", out=tmp_path / "episodes")
    assert [run.summary[f"{x}_auc"][0] for x in ("last", "total", "average")] == [5, 15, 3]
    endless = sweep.run(toy, env="tests.probes:EndlessCosts", out=tmp_path / "endless")
    assert endless.summary["average_auc"][0] == (1 + 200) / 2


def test_a_search_can_lower_its_metric(tmp_path):
    run = sweep.run(
        go_right,
        **CHAIN,
        total_steps=3000,
        search=3,
        sweep={"chance": [0.5, 0.7, 0.9]},
        lower_is_better=True,
        out=tmp_path,
    )
    assert run.swept(0) == {"chance": 0.5}


def test_a_figure_for_a_paper(tmp_path):
    runs = {
        name: make_folder(tmp_path / name, [x, x + 0.01], env="ops.py:Stock")
        for name, x in (("a", 5), ("b", 5.1))
    }
    made = report.compare(runs)
    made.curves.loc[made.curves["steps"] == 10, ["mean", "low", "high"]] = 250
    (axes,) = made.figures["curves"].axes
    assert axes.get_title() == "Stock" and axes.get_ylim()[1] < 7
    assert [text.get_text() for text in axes.get_legend().texts] == ["a", "b"]
    look = {
        "task_names": {"Stock": "Shop"},
        "ylim": (1, 9),
        "log_scale": True,
        "lines": {"best": 4},
    }
    made = report.compare(runs, **look)
    (axes,) = made.figures["curves"].axes
    assert (axes.get_title(), axes.get_ylim(), axes.get_yscale()) == ("Shop", (1, 9), "log")
    assert "Shop &" in made.latex and axes.get_legend().texts[-1].get_text() == "best"
    assert "no task Stok" in refusal(report.main, [str(runs["a"]), "--task-names", "Stok=Shop"])


def test_heads_are_independent_choices():
    task = common.Task(*envs.make("tests.probes:TwoDials"), heads=True)
    logits = jnp.log(jnp.array([1.0, 3, 99, 1, 2, 5]))
    policy = common.action_distribution(logits, {}, None, task.actions.range)
    assert jnp.exp(policy.log_prob(jnp.array([1, 2]))) == pytest.approx(3 / 4 * 5 / 8)
    drawn = common.sample(policy, common.action_noise(jax.random.key(0), task, (20_000,)))
    np.testing.assert_allclose(drawn.mean(0), [3 / 4, 12 / 8], atol=0.02)
    assert task.actions.applied(task.actions.chosen((1, 2))) == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("module", [ppo_gae, ppo_twins, ppo_gru])
def test_twelve_dials_of_five_settings_are_learned_within_their_mask(tmp_path, module):
    run = sweep.run(module, env="tests.probes:Dials", total_steps=10_240, out=tmp_path)
    assert run.curves["return"].min() > 2 and run.summary["final_return"][0] > 11.5


@pytest.mark.slow
@pytest.mark.parametrize("module", [ppo_gae, ipg, stream_ac, ppo_iae])
def test_a_gradient_through_training_matches_finite_differences(float64, module):
    """The paper's estimator takes discrete actions, and holds parts of its loss constant."""

    def outcome(lr):
        own, name = {"env": "tests.probes:Target", "lr": lr}, "mean_reward"
        if module is ppo_iae:
            own, name = {"env": "tests.disguises:Nudge", "model_lr": lr}, "dependency_loss"
        config = module.Config(total_steps=1536, hidden_size=4, **own)
        return module.train(config, jax.random.key(0))[1][name].mean()

    compiled = common.jit(jax.value_and_grad(outcome))
    both = lambda lr: [*map(float, compiled(np.float64(lr)))]  # noqa: E731
    slope, step = both(1e-3)[1], 1e-9
    assert abs(slope) > (0.1 if module is ppo_iae else 1)
    assert slope == pytest.approx((both(1e-3 + step)[0] - both(1e-3 - step)[0]) / (2 * step), 1e-3)
