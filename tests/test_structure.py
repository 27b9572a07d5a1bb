"""Sets and grids: what is guessed, how it is read, and the networks beside naive loops."""

import dataclasses
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from jax.flatten_util import ravel_pytree

import common
import sweep
from algos import ppo_gae, ppo_gru, ppo_iae, ppo_twins
from envs.reading import checks
from experiments import rules
from sweep.play import cli as play
from tests.commands import refusal, train
from tests.shown import Shown, normal, task_of

UNITS = "experiments.structure.tasks:Units"


def randomised(params):
    flat, unravel = ravel_pytree(params)
    return unravel(0.3 * normal(flat.shape, 1))


@pytest.mark.parametrize(
    ("shapes", "actions", "network", "picked"),
    [
        ({"weight": (50,), "value": (50,)}, 50, "set", [50]),
        ({"price": (9,), "budget": ()}, 10, "set", [10]),
        ((20, 3), 20, "set", [20]),
        ((20, 3), 4, "set", []),
        ((20, 3), spaces.Box(-1, 1, (20, 2)), "set", [20]),
        ((6, 3), (2,) * 6, "set", [6]),
        ({"job": (9, 2), "machine": (4, 2)}, (10,) * 4, "set", [4, 10]),
        ({"links": (9, 9), "load": (9,)}, 9, "set", [9]),
        ((7, 13, 2), 4, "grid", []),
        ((3, 12, 12), 4, "grid", []),
        ((3, 3), 9, "grid", [9]),
        ((5, 7), (5, 7), "grid", [35]),
        ((5, 5, 2), 26, "grid", [26]),
        ({"map": (12, 12), "agents": (3, 2)}, (4, 4, 4), "grid", []),
        ((40, 40, 3), 4, "nature", None),
        ((4, 40, 40), 4, "nature", None),
        ({"frames": (4, 40, 40), "speeds": (4,)}, 4, "nature", None),
        ((60, 40), 60, "set", [60]),
        ((60, 40), 4, "nature", None),
        ((4,), 4, "mlp", None),
        ((20,), 20, "mlp", None),
        ((4, 4), 4, "mlp", None),
        ((6, 7), 7, "mlp", None),
        ((5, 5, 3), 4, "mlp", None),
        ((8, 17), spaces.Box(-1, 1, (6,)), "mlp", None),
        ({"position": (3,), "velocity": (3,)}, 4, "mlp", None),
        ({"angles": (9,), "speeds": (9,)}, spaces.Box(-1, 1, (9,)), "mlp", None),
        ({"last_action": (17,), "view": (300,)}, 17, "mlp", None),
    ],
)
def test_the_guess(shapes, actions, network, picked):
    task = task_of(normal(shapes), actions)
    assert task.network == network
    assert (task.structure and [axis.size for axis in task.structure.picked]) == picked


def test_only_a_file_that_asks_is_given_structure():
    env = Shown(normal((20, 3)), 20)
    assert common.Task(env, env.default_params).feature_shape == (60,)
    assert task_of(env.obs, 20, network="mlp").feature_shape == (60,)
    assert task_of(normal((4, 4)), 4, network="grid").feature_shape == {"board": (4, 4, 1)}
    with pytest.raises(common.SettingError, match=r"grid needs .* observation \(7,\)"):
        task_of(normal((7,)), 4, network="grid")


def test_an_index_and_the_mask_mark_items_and_a_point_has_its_distances():
    points, mask = normal((6, 2)), np.array([1, 0, 0, 1, 1, 0], bool)
    obs = {"action_mask": mask, "at": np.int32(2), "points": points}
    obs["route"] = np.array([5, 1, 2, -1, -1, -1, -1], np.int32)
    space = spaces.Dict({"at": spaces.Discrete(6), "route": spaces.Box(-1, 5, (7,), jnp.int32)})
    features = task_of(obs, 6, space).features(obs)

    marks = [mask, np.eye(6)[2], np.eye(6)[5], np.isin(range(6), [5, 1, 2])]
    centres = [points[np.array(mark, bool)].mean(0) for mark in (*marks, np.ones(6))]
    distances = [np.linalg.norm(points - centre, axis=1) for centre in centres]
    expected = np.column_stack([*marks, points, *distances])
    np.testing.assert_allclose(features["set0"], expected, atol=1e-6)
    np.testing.assert_allclose(features["others"], [2 / 6, *obs["route"] / 7], atol=1e-6)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_a_boards_symbols_are_categories(dtype):
    first = -1 if dtype is np.int32 else 0
    board = np.random.default_rng(0).integers(first, 4, (6, 7)).astype(dtype)
    features = task_of(board, 4, spaces.Box(first, 3, (6, 7), dtype)).features(board)
    np.testing.assert_array_equal(features["board"], np.eye(4 - first)[board - first])


def test_a_symbol_that_its_space_leaves_out_is_refused():
    task = task_of(np.full((6, 7), 4, np.int32), 4, spaces.Box(0, 3, (6, 7), jnp.int32))
    with pytest.raises(
        common.SettingError, match="symbol outside its space, which runs from 0 to 3"
    ):
        checks.try_out(task)


def test_bounds_that_are_arrays_give_the_same_guess_inside_a_trace():
    class Bounded(Shown):
        def observation_space(self, params):
            return spaces.Box(jnp.zeros((6, 7)), jnp.full((6, 7), 3), (6, 7), jnp.int32)

    def features(board):
        env = Bounded(np.zeros((6, 7), np.int32), 4)
        return common.Task(env, env.default_params, structured=True).features(board)

    assert jax.eval_shape(features, jnp.zeros((6, 7), int))["board"].shape == (6, 7, 4)


def test_items_share_a_scale_whatever_a_columns_unit():
    items = np.array(normal((40, 9, 3)))
    items[:, 0] += 5

    def standardised(x):
        scale = common.FeatureScale.start({"items": (9, 3)}).including({"items": x})
        return scale.standardise({"items": x}, 0.0)["items"]

    expected = (items - items.mean((0, 1))) / items.std((0, 1))
    np.testing.assert_allclose(
        standardised(items * [1, 1e4, 1e-4] + [7, 0, 0]), expected, atol=1e-4
    )


def relu(x):
    return np.maximum(x, 0)


def layer_norm(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


def pooled_by(marks, places):
    weights = [*relu(marks).T, np.ones(len(places))]
    return np.concatenate([w @ places / (w.sum() + 1e-6) for w in weights])


def affine(layer, x):
    return x @ layer["w"] + layer["b"]


def test_the_set_network_matches_a_naive_loop(float64):
    obs = {"action_mask": np.ones(5, bool), "items": normal((5, 4)), "other": normal(2)}
    task = task_of(obs, 5)
    encoder, features = common.Encoder(task.structure, 4), normal(task.feature_shape, 2)
    params, (size,) = encoder.init(jax.random.key(0), task.feature_shape)
    params, actor = randomised((params, encoder.init_actor(jax.random.key(0), size, 5)))

    def each(layer, items, context):
        return np.array([relu(x @ layer["own"] + affine(layer["context"], context)) for x in items])

    x, layers = features["set0"], params["set0"]
    waves = [[0.3 * np.cos(np.pi * k * (i + 0.5) / 5) for k in range(1, 8)] for i in range(5)]
    context = np.append(pooled_by(x[:, :1], x), features["others"])
    items = each(layers["first"], np.hstack([x, waves]), context)

    def pooled(items):
        return layer_norm(np.append(pooled_by(x[:, :1], items), items.max(0))) / 2

    items = items + each(layers["second"], items, pooled(items))
    summary = np.append(context, pooled(items))
    logits = affine(actor["last"], each(actor["set0"], items, summary))[:, 0]

    @jax.jit
    def ours(params):
        return encoder.outputs(actor, *encoder.apply(params, features))

    np.testing.assert_allclose(ours(params), logits, atol=1e-9)

    flat, unravel = ravel_pytree(params)
    along = normal(flat.shape, 3)
    slope = jax.grad(lambda flat: ours(unravel(flat))[0])(flat) @ along
    ends = [ours(unravel(flat + step * along))[0] for step in (1e-7, -1e-7)]
    assert float(slope) == pytest.approx(float(ends[0] - ends[1]) / 2e-7, 1e-5)


def test_the_grid_network_matches_a_naive_loop(float64):
    task = task_of(board := normal((4, 5, 2)), (4, 5))
    encoder = common.Encoder(task.structure, 4)
    params, (size,) = encoder.init(jax.random.key(0), task.feature_shape)
    params, actor = randomised((params, encoder.init_actor(jax.random.key(0), size, 20)))
    cells = [(i, j) for i in range(4) for j in range(5)]

    def around(planes, i, j):
        return np.pad(planes, ((1, 1), (1, 1), (0, 0)))[i : i + 3, j : j + 3].ravel()

    inputs = [[*around(board, i, j), 2 * i / 3 - 1, j / 2 - 1, 1] for i, j in cells]
    seen, marks = relu(np.array(inputs) @ params["convolution"]), board.reshape(20, 2)
    lines = np.array([[*np.eye(4)[i], *np.eye(5)[j]] for i, j in cells])
    pooled = np.append(pooled_by(marks, seen), 3 * pooled_by(marks, lines))
    summary = relu(layer_norm(affine(params["summary"], pooled)))
    own = [around(seen.reshape(4, 5, -1), *cell) @ actor["board"]["own"] for cell in cells]
    logits = affine(actor["last"], relu(np.array(own) + affine(actor["board"]["context"], summary)))

    ours = jax.jit(lambda x: encoder.outputs(actor, *encoder.apply(params, {"board": x})))(board)
    np.testing.assert_allclose(ours, logits[:, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("actions", "mask", "axes"),
    [
        ((6, 3), (6, 3), {"a": 0}),
        ((3, 6), (3, 6), {"a": 1}),
        ((9, 2, 6), (9, 2, 6), {"a": 2, "b": 0}),
        ((9,) * 6, (6, 9), {"a": 0, "b": 1}),
    ],
)
def test_shuffling_the_items_shuffles_their_logits(actions, mask, axes):
    rng, sizes = np.random.default_rng(0), {"a": 6, "b": 9}
    obs = normal({name: (sizes[name], 4) for name in axes}) | {
        "action_mask": rng.random(mask) < 0.3
    }
    task = task_of(obs, actions)
    encoder = common.Encoder(task.structure, 16, place=0.0)

    @jax.jit
    def logits(obs):
        params, (size,) = encoder.init(jax.random.key(0), task.feature_shape)
        actor = encoder.init_actor(jax.random.key(1), size, task.action_size)
        return encoder.outputs(actor, *encoder.apply(params, task.features(obs))).reshape(mask)

    expected, shuffled = logits(obs), dict(obs)
    for name, axis in axes.items():
        order = rng.permutation(sizes[name])
        shuffled[name], expected = obs[name][order], expected.take(order, axis)
        shuffled["action_mask"] = shuffled["action_mask"].take(order, axis)
    assert all(expected.std(axis).min() > 1e-6 for axis in range(len(mask)))
    np.testing.assert_allclose(logits(shuffled), expected, atol=1e-6)


def test_with_a_spare_action_a_logit_reads_its_item_and_the_one_before():
    encoder = common.Encoder(task_of(normal((6, 4)), 7).structure, 16)
    actor = encoder.init_actor(jax.random.key(0), 2, 7)
    slopes = jax.jacobian(lambda x: encoder.outputs(actor, jnp.ones(2), {"set0": x}))(
        normal((6, 16))
    )
    np.testing.assert_array_equal(abs(slopes).sum(-1) > 0, np.eye(7, 6) + np.eye(7, 6, -1))


def test_the_critic_pulls_on_the_shared_layers_as_far_as_it_is_told():
    config = ppo_gae.Config(env=UNITS, env_params={"size": 5}, encoder_size=4, hidden_size=4)
    features = normal(ppo_gae.make_task(config).feature_shape)

    @jax.jit
    def slopes(config):
        params = ppo_gae.init_network(config, jax.random.key(0))
        found = jax.grad(lambda params: ppo_gae.network(config, params, features)[1])(params)
        return [ravel_pytree(found[name])[0] for name in ("encoder", "critic_torso")]

    usual, whole = slopes(config), slopes(dataclasses.replace(config, critic_pull=1.0))
    assert abs(whole[0]).max() > 0.01
    np.testing.assert_allclose(usual[0], 0.2 * whole[0], atol=1e-6)
    np.testing.assert_allclose(usual[1], whole[1], atol=1e-6)


@pytest.mark.parametrize("module", [ppo_gae, ppo_twins, ppo_gru, ppo_iae])
@pytest.mark.parametrize("name", ["Units", "Harvest"])
def test_each_file_takes_sets_and_grids(module, name):
    config = module.Config(env=f"experiments.structure.tasks:{name}", bootstrap_limit=True)
    before = jax.eval_shape(module.init, config, jax.random.key(0))
    after, _ = jax.eval_shape(module.update, config, before)
    assert before.params["encoder"] and jax.tree.leaves(before) == jax.tree.leaves(after)


def test_the_manuals_own_network_reads_entries_by_name():
    page = (Path(__file__).parents[1] / "docs" / "networks.md").read_text()
    (block,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    source = Path(ppo_gae.__file__).read_text()
    names = dict(vars(ppo_gae))
    exec(source[source.index("def gae") : source.index("act, train =")] + block, names)
    config = ppo_gae.Config(env=UNITS, num_steps=4)
    state = jax.eval_shape(names["init"], config, jax.random.key(0))
    assert set(state.obs_scale.parts) == {"call", "position", "speed"}
    assert jax.eval_shape(names["update"], config, state)[1]["entropy"].shape == ()


@pytest.mark.parametrize("seed", range(4))
def test_the_fewest_colours_match_trying_every_colouring(seed):
    adjacent = np.triu(np.random.default_rng(seed).random((6, 6)) < 0.6, 1)
    colourings, (a, b) = np.indices((6,) * 6).reshape(6, -1).T, np.nonzero(adjacent)
    proper = colourings[(colourings[:, a] != colourings[:, b]).all(1)]
    assert rules.fewest_colours(adjacent | adjacent.T) == proper.max(1).min() + 1


@pytest.mark.slow
def test_a_policy_that_trained_on_ten_units_plays_on_a_hundred(tmp_path, optimised, capsys):
    flags = f"--env {UNITS} --env-params size=10 --total-steps 4e4 --seeds 2"
    run = train(tmp_path / "run", flags, ppo_gae)
    assert "  speed: 10 items, from which the action picks" in capsys.readouterr().err

    play.main([str(run.path), "--env-params", "size=100", "--greedy", "--seed", "0"])
    found = float(re.search(r"return [-−]([\d.]+)", capsys.readouterr().out)[1])
    assert found < 1.2  # the optimum costs 0.69, and random play 7.2
    assert "cannot read" in refusal(play.main, [str(run.path), "--env-params", "size=2"])


@pytest.mark.slow
def test_a_cell_gives_its_own_logit(tmp_path, optimised):
    own = {"env": "experiments.structure.tasks:Harvest", "env_params": {"size": 4}, "seeds": 2}
    run = sweep.run(ppo_gae, total_steps=2e4, out=tmp_path, **own)
    assert run.summary["final_return"].min() > 10  # random play has −31
