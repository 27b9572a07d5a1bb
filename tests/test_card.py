"""A program that is rewritten for a card computes what the plain one does."""

import dataclasses
import importlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend import core
from jax.flatten_util import ravel_pytree
from jax.interpreters import partial_eval

import common
import sweep
from algos import ipg, ppo, ppo_gae
from envs.reading.board_encoder import convolve_board
from sweep.card import compiling, convolutions, kernels, leaves, mlp, products
from sweep.card.rewrite import Plan, Rewriter
from sweep.store.contract import Algorithm
from sweep.store.digest import Traced
from sweep.train import devices, program
from tests import mosaic

MANY = Plan(seeds=4096, updates=1, has_kernels=True)
needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="Mosaic of jax 0.11")


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setattr(kernels, "pl", mosaic.pl)
    monkeypatch.setattr(kernels, "plgpu", mosaic.plgpu)
    monkeypatch.setattr(compiling, "_TRUSTED", set())


def operations(closed):
    needed, _ = partial_eval.dce_jaxpr(closed.jaxpr, True)
    return [step.primitive.name for step in leaves.all_steps(needed)]


def both_ways(function, *arguments, plan=MANY, seeds=None):
    """The plain results, the rewritten ones, and the rewriter. With `seeds`, under a vmap."""
    inputs = jax.tree.leaves(arguments)
    one = common.select(arguments, 0) if seeds else arguments
    plain = jax.make_jaxpr(function)(*one)
    rewriter = Rewriter(plain, plan)
    calls = (core.jaxpr_as_fun(closed) for closed in (plain, rewriter.program))
    return *(jax.jit(jax.vmap(call) if seeds else call)(*inputs) for call in calls), rewriter


def assert_near(found, wanted, share):
    """Within a share of each array's largest entry."""
    for own, true in zip(found, wanted, strict=True):
        np.testing.assert_allclose(own, true, rtol=0, atol=share * np.abs(true).max())


def one_example(shape):
    return [x[0] for x in mlp.examples(shape, 1)]


@jax.jit
def plain_results(dy, *inputs):
    y, back = jax.vjp(mlp.plain, *inputs)
    return [y, *back(dy)]


@jax.jit
def fused_results(dy, *inputs):
    return [mlp.forward(*inputs), *mlp.backward(True, dy, *inputs)]


# The kernels


@pytest.mark.parametrize("shape", [(64, 4, 64, 1), (100, 15, 64, 20), (130, 200, 128, 3)], ids=str)
def test_the_kernels_bodies_give_the_plain_values_and_gradients(emulated, shape):
    example = one_example(mlp.Shape(*shape))
    assert_near(fused_results(*example), plain_results(*example), mlp.TOLERANCE / 4)


@pytest.mark.parametrize("size", [1e5, 1e7, 1e9, 1e30])
@pytest.mark.parametrize("where", [np.s_[:, 1], np.s_[3, 1], np.s_[::2, :2]], ids=str)
def test_large_inputs_neither_overflow_nor_drown_the_others(emulated, size, where):
    dy, x, *weights = one_example(mlp.Shape(64, 4, 64, 1))
    x[where] *= size
    found, wanted = fused_results(dy, x, *weights), plain_results(dy, x, *weights)
    assert all(np.isfinite(own).all() for own in found)
    assert_near(found[:1], wanted[:1], mlp.TOLERANCE)
    # As one vector, since a saturated layer's gradient is all rounding.
    assert_near([ravel_pytree(found[3:])[0]], [ravel_pytree(wanted[3:])[0]], mlp.TOLERANCE)


def test_a_large_feature_with_small_weights_keeps_its_gradients(emulated):
    dy, x, w1, *weights = one_example(mlp.Shape(64, 4, 64, 1))
    x[:, 1] *= 1e5
    w1[1] /= 1e5
    example = dy, x, w1, *weights
    assert_near(fused_results(*example), plain_results(*example), mlp.TOLERANCE)


@pytest.mark.parametrize(("slopes", "last"), [(1e12, 1e6), (1e-12, 1e-6), (0, 1), (1, 0)])
def test_the_size_of_the_slopes_and_of_the_last_layer_does_not_matter(emulated, slopes, last):
    dy, *inputs, w3 = one_example(mlp.Shape(64, 4, 64, 1))
    example = np.abs(dy) * np.float32(slopes), *inputs, w3 * np.float32(last)
    assert_near(fused_results(*example), plain_results(*example), mlp.TOLERANCE / 4)


def test_a_nan_spoils_only_its_own_row(emulated):
    dy, x, *weights = one_example(mlp.Shape(64, 4, 64, 1))
    x[5, 2] = np.nan
    assert np.flatnonzero(np.isnan(fused_results(dy, x, *weights)[0])).tolist() == [5]


@needs_mosaic
@pytest.mark.parametrize("shape", [(128, 4, 64, 2), (100, 200, 128, 20)], ids=str)
@pytest.mark.parametrize("kind", [(False,), (True, False), (True, True)], ids=str)
def test_the_kernels_lower_for_a_card(shape, kind):
    kernel = mlp.Kernel(mlp.Shape(*shape), *kind)
    traced = jax.jit(mlp.disagreement(kernel)).trace(*mlp.examples(kernel.shape))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


# Where they are used


def fused_in(module, plan=MANY, **settings):
    """Whether each kernel is backward, and whether it gives the input's gradient."""
    config = module.Config(**{"env": "CartPole-v1"} | settings)
    state = jax.eval_shape(module.init, config, jax.random.key(0))
    rewriter = Rewriter(Traced(lambda state: module.update(config, state), state).program, plan)
    return {kernel[1:] for kernel in rewriter.kernels}


@pytest.mark.parametrize(
    ("file", "settings", "with_dx"),
    [
        ("ppo", {}, False),
        ("ppo_iae", {"env": "PixelGrid-mini"}, False),
        ("ppo_twins", {}, False),
        ("ppo_gru", {}, True),
        ("ppo_gae", {"env": "Breakout-MinAtar"}, True),
        ("ppo_gae", {"total_steps": 10_000_000}, True),
    ],
)
def test_every_file_that_trains_such_an_mlp_gets_the_kernels(emulated, file, settings, with_dx):
    found = fused_in(importlib.import_module(f"algos.{file}"), **settings)
    assert found == {
        (False, False),
        (True, with_dx),
    }


def loss_of(activation=jnp.tanh, peeks=False):
    def loss(layers, x):
        for layer in layers[:-1]:
            x = activation(common.dense(layer, x))
        return (common.dense(layers[-1], x) ** 2).mean() + (x.mean() if peeks else 0)

    return jax.value_and_grad(loss)


def kernels_in(loss, sizes=(4, 64, 64, 2), rows=128, dtype="float32", plan=MANY):
    shapes = [{"w": (m, n), "b": (n,)} for m, n in zip(sizes, sizes[1:], strict=False)]
    layers = [{name: np.zeros(shape, dtype) for name, shape in x.items()} for x in shapes]
    return len(
        Rewriter(jax.make_jaxpr(loss)(layers, np.zeros((rows, sizes[0]), dtype)), plan).kernels
    )


@pytest.mark.parametrize(
    "change",
    [
        {"loss": loss_of(jax.nn.relu)},
        {"loss": loss_of(peeks=True)},
        {"loss": jax.default_matmul_precision("highest")(loss_of())},
        {"sizes": (4, 32, 32, 2)},
        {"sizes": (4, 64, 128, 2)},
        {"sizes": (4, 64, 2)},
        {"sizes": (300, 64, 64, 2)},
        {"sizes": (4, 64, 64, 50)},
        {"rows": 8},
        {"dtype": jnp.bfloat16},
        {"plan": dataclasses.replace(MANY, seeds=8)},
        {"plan": dataclasses.replace(MANY, seeds=64), "rows": 4096},
        {"plan": dataclasses.replace(MANY, has_kernels=False)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_any_other_network_runs_as_it_is(emulated, change):
    assert kernels_in(loss_of()) == 2
    assert kernels_in(**{"loss": loss_of()} | change) == 0


@pytest.mark.parametrize(("capability", "takes"), [("9.0", True), ("8.0", False), ("10.0", False)])
def test_only_a_hopper_card_under_jax_0_11_takes_the_kernels(monkeypatch, capability, takes):
    card = SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert compiling.takes_kernels(card) == takes
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert not compiling.takes_kernels(card) and not compiling.takes_kernels(jax.devices()[0])


@pytest.mark.parametrize("fault", [None, "wrong", "nan", "refused"])
def test_kernels_that_fail_their_first_use_are_left_off(emulated, monkeypatch, capsys, fault):
    right = kernels.forward

    def forward(*operands):
        return right(*operands) * {"wrong": 1.1, "nan": jnp.nan}.get(fault, 1)

    def begin(closed):
        return pool.submit(jax.jit(core.jaxpr_as_fun(closed)).lower(*inputs).compile)

    monkeypatch.setattr(kernels, "forward", forward)
    if fault == "refused":
        monkeypatch.setattr(compiling, "compare", mock.Mock(side_effect=RuntimeError("no wgmma")))
    _, *inputs = one_example(mlp.Shape(64, 4, 64, 1))
    plain = jax.make_jaxpr(mlp.plain)(*inputs)
    with ThreadPoolExecutor() as pool:
        begun = compiling.start(plain, MANY, begin, pool, jax.devices()[0])
    compiled = begun.compiling.result()
    assert begun.plan.has_kernels == (fault is None) == ("f16" in compiled.as_text())
    assert ("the fused MLP is off" in capsys.readouterr().err) == bool(fault)
    assert_near(compiled(*inputs), [mlp.plain(*inputs)], mlp.TOLERANCE)


# The other rewritings


def draws(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize(("seeds", "inner_vmap"), [(2, False), (5, True)])
def test_a_convolution_goes_seed_by_seed(monkeypatch, seeds, inner_vmap):
    monkeypatch.setattr(convolutions, "LEAST_PATCH_BYTES", 0)

    def loss(x, first, second):
        hidden = jax.nn.relu(common.convolve_by_patches(x, first, 2))
        return (common.convolve_by_patches(hidden, second, 1) ** 2).sum()

    def total(x, *weights):
        return jax.vmap(loss, (0, None, None))(x[:, None], *weights).sum()

    arguments = draws((seeds, 3, 13, 10, 2), (seeds, 4, 4, 2, 3), (seeds, 3, 3, 3, 8))
    gradient = jax.value_and_grad(total if inner_vmap else loss, (1, 2))
    wanted, found, rewriter = both_ways(gradient, *arguments, seeds=seeds)
    assert_near(found, wanted, 1e-5)
    over_seeds = jax.make_jaxpr(jax.vmap(core.jaxpr_as_fun(rewriter.program)))(*arguments)
    assert "dot_general" not in operations(over_seeds)
    assert "feature_group_count=1" in str(over_seeds)
    assert f"feature_group_count={seeds}" not in str(over_seeds)


@pytest.mark.parametrize(("rows", "columns"), [(4, 10), (5, 7), (3, 16)])
def test_a_boards_convolution_takes_several_cells_at_once(rows, columns):
    def loss(weights, padded, constants):
        return (jax.nn.relu(convolve_board(padded, constants, weights)) ** 2).sum()

    arguments = draws((21, 8), (2, rows + 2, columns + 2, 2), (2, rows, columns, 3))
    wanted, found, rewriter = both_ways(jax.value_and_grad(loss), *arguments)
    assert_near(found, wanted, 1e-5)
    assert "gather" in operations(rewriter.program)


@pytest.mark.parametrize("formula", ["ik,kj->ij", "bki,bkj->bij", "kbi,jbk->bij", "k,k->"])
def test_a_thin_product_is_a_sum_of_terms(formula):
    sizes = {"b": 2, "k": 3, "i": 4, "j": 5}
    arguments = draws(*([sizes[x] for x in own] for own in formula.split("->")[0].split(",")))
    wanted, found, rewriter = both_ways(lambda *x: jnp.einsum(formula, *x), *arguments)
    assert_near(found, wanted, 1e-6)
    assert operations(rewriter.program).count("add") == 2


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_a_loops_matrix_is_cast_once_whatever_its_size(size):
    def loop(matrix, inputs):
        return jax.lax.scan(lambda _, x: (None, jnp.tanh(x) @ matrix), None, inputs)[1]

    matrix, inputs = draws((32, 32), (3, 8, 32))
    wanted, found, rewriter = both_ways(loop, matrix * np.float32(size), inputs)
    assert_near(found, wanted, 2e-3)
    (scan,) = (step for step in rewriter.program.eqns if step.primitive.name == "scan")
    assert [x.aval.dtype for x in scan.invars if x.aval.shape == (32, 32)] == [jnp.float16]
    assert MANY.seeds * matrix.nbytes >= products.LEAST_CAST_BYTES


def test_a_flat_optimiser_goes_leaf_by_leaf():
    optimizer = optax.flatten(optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.01)))

    def train(params, x):
        def loss(params, x):
            return ((x @ params["w"] + params["b"]) ** 2).mean(), {"x": x.mean()}

        order = jnp.arange(8).reshape(4, 2)
        return common.descend(loss, optimizer, params, optimizer.init(params), x, order)

    w, b, x = draws((30, 20), (20,), (8, 30))
    wanted, found, rewriter = both_ways(train, {"w": w, "b": b}, x)
    assert_near(found, wanted, 1e-5)
    (scan,) = (step for step in rewriter.program.eqns if step.primitive.name == "scan")
    roots = [x for x in leaves.all_steps(scan.params["jaxpr"].jaxpr) if x.primitive.name == "sqrt"]
    assert {x.outvars[0].aval.shape for x in roots} == {(), (20,), (30, 20)}
    assert (620,) not in [x.aval.shape for x in scan.invars]


@pytest.mark.parametrize(("updates", "unroll"), [(10, 1), (10**4, 4), (10**6, 16)])
def test_a_loop_is_unrolled_only_as_far_as_the_run_repays(updates, unroll):
    def loops(x):
        _, asked = jax.lax.scan(lambda h, x: (h + x, h), 0.0, x, unroll=16)
        return jax.lax.scan(lambda h, x: (h * x, h), 1.0, asked, reverse=True)

    wanted, found, rewriter = both_ways(loops, *draws((20,)), plan=Plan(1, updates, False))
    assert_near(found, wanted, 1e-6)
    scans = [step for step in rewriter.program.eqns if step.primitive.name == "scan"]
    assert [step.params["unroll"] for step in scans] == [unroll, 1]


def test_an_online_loop_takes_every_step_once_when_it_is_unrolled():
    config = ipg.Config(env="AdaptChain", lr=0.1)
    traced = Algorithm.of(vars(ipg)).programs(config).advance
    rewriter = Rewriter(traced.program, Plan(1, 10**6, False))
    assert rewriter.updates_a_turn == 4
    state = jax.jit(ipg.init)(config, jax.random.key(0))
    calls = [jax.jit(core.jaxpr_as_fun(closed)) for closed in (traced.program, rewriter.program)]
    for updates in (1, 3, 4, 203):
        wanted, found = (call(*jax.tree.leaves((updates, config, state))) for call in calls)
        for own, true in zip(found, wanted, strict=True):
            assert (own == true).all() or np.allclose(own, true, atol=1e-6)


def test_a_loop_that_does_not_count_by_one_is_left_as_it_is():
    def loop(x):
        return jax.lax.while_loop(lambda x: x[0] < x[1], lambda x: (x[0] + 1, x[1] - 2), (0, x))

    wanted, found, rewriter = both_ways(loop, 10, plan=Plan(1, 10**6, False))
    assert found == wanted and rewriter.updates_a_turn == 1


# Whole runs


@pytest.fixture
def as_on_a_card(emulated, monkeypatch):
    """The CPU runs what a Hopper card would be given, at sizes that are quick."""
    monkeypatch.setattr(mlp, "LEAST_SEEDS", 1)
    monkeypatch.setattr(mlp, "ROWS_FOR_A_SEED", 1024)
    monkeypatch.setattr(leaves, "LEAST_BYTES", 2**12)
    monkeypatch.setattr(products, "LEAST_CAST_BYTES", 2**12)

    def use(card):
        card.setattr(devices, "on_cpu", lambda: False)
        card.setattr(jax, "default_backend", lambda: "gpu")
        card.setattr(compiling, "takes_kernels", lambda _: True)

    return use


@pytest.mark.parametrize("file", ["ppo", "shac", "ipg"])
def test_a_program_has_one_digest_on_every_device(as_on_a_card, monkeypatch, file):
    module = importlib.import_module(f"algos.{file}")
    on_cpu = Algorithm.of(vars(module)).programs(module.Config()).digest
    as_on_a_card(monkeypatch)
    assert Algorithm.of(vars(module)).programs(module.Config()).digest == on_cpu


def test_an_update_with_every_rewriting_is_the_plain_one(as_on_a_card, monkeypatch):
    config = ppo.Config(num_steps=32, num_minibatches=2, update_epochs=2)

    def changes():
        compiled = program.Program(Algorithm.of(vars(ppo)), config, 4)
        inputs = compiled.inputs([config] * 4, range(4))
        before = jax.device_get((states := compiled.init(inputs))[0].params)
        after = compiled.advance(inputs, states, 1)[0][0].params
        return jax.tree.leaves(optax.tree.sub(after, before)), compiled._advance.as_text()

    wanted, plain_text = changes()
    as_on_a_card(monkeypatch)
    found, text = changes()
    assert "f16[" in text and "f16[" not in plain_text
    for own, true in zip(found, wanted, strict=True):
        assert np.linalg.norm(own - true) < 0.02 * np.linalg.norm(true)


@pytest.mark.slow
@pytest.mark.parametrize("first_on_a_card", [True, False])
def test_a_folder_grows_and_plays_on_another_kind_of_device(
    as_on_a_card, tmp_path, first_on_a_card
):
    settings = {"env": "CartPole-v1", "total_steps": 20_000, "out": tmp_path, "resume": True}
    for seeds, on_a_card in (2, first_on_a_card), (4, not first_on_a_card):
        with pytest.MonkeyPatch.context() as patch:
            if on_a_card:
                as_on_a_card(patch)
            run = sweep.run(ppo_gae, seeds=seeds, **settings)
            played = sweep.play(tmp_path, episodes=2)
    assert len({block.digest for block in run.manifest.blocks}) == 1 < len(run.manifest.blocks)
    assert run.summary["final_return"].min() > 100
    assert len(played) == 4 and played["return"].min() > 100
