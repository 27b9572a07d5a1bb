"""What the digest tells apart, what it forgives, and which code and files count as a user's."""

import contextlib
import functools
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import psutil
import pytest
from jax.experimental import pallas as pl
from scipy import interpolate, sparse, stats

import sweep
from sweep import finish
from sweep.store import constants, data, migration, rehearsal, snapshot
from sweep.store.changes import SAME_DATA, have_same_data
from sweep.store.digest import Digest, Traced, agree
from sweep.store.manifest import Manifest
from sweep.train.options import Options
from tests import toy_algorithm as toy
from tests.test_snapshot import played, upgrade


def digest(function):
    return Traced(function, jnp.ones(3)).digest()


def of_table(table):
    read = jax.jit(lambda at: jnp.asarray(table)[at])
    return Traced(lambda x: jax.lax.map(read, x), jnp.zeros(3, int)).digest()


def of_callback(function):
    return digest(lambda x: jax.pure_callback(function, x, x))


def stored(own, folder):
    own.store(folder)
    return Digest.stored(json.loads(json.dumps(own)), folder)


def assert_all_differ(digests):
    for index, one in enumerate(digests):
        assert [agree(one, x) for x in digests] == [x == index for x in range(len(digests))]


def test_the_digest_tells_programs_apart_and_nothing_else():
    def written(value, x):
        reference = jax.new_ref(x)
        jax.lax.fori_loop(0, 2, lambda index, _: reference.__setitem__(index, value), None)
        return reference[...]

    def called(function, x):
        return jax.pure_callback(function, x, x)

    others = [
        *(functools.partial(written, value) for value in (1.0, 2.0)),
        *(functools.partial(called, function) for function in (np.sin, np.cos, lambda x: x + 1)),
        *(functools.partial(called, lambda x, n=n: x + n) for n in (np.ones(3), np.arange(3))),
        lambda x: x[0], lambda x: x[2], lambda x: x**2, lambda x: x**3, lambda x: x[0] - x[1],
        lambda x: x[1] - x[0], lambda x: x * np.arange(3), lambda x: x * np.arange(1, 4),
        lambda x: jnp.sin(2 * x) + jnp.cos(3 * x), lambda x: jnp.sin(3 * x) + jnp.cos(2 * x),
        *(lambda x, n=n: jax.lax.fori_loop(0, 2, lambda _, y: y * n, x) for n in (2, 3)),
    ]  # fmt: skip
    assert_all_differ([*map(digest, others)])
    assert digest(lambda x: jnp.sin(x) + x**2) == digest(
        lambda y: [y + 1, z := y**2, jnp.sin(y) + z][2]
    )


@pytest.mark.parametrize("seed", range(16))
def test_each_number_is_forgiven_its_own_rounding_and_nothing_more(seed, tmp_path):
    rng = np.random.default_rng(seed)
    sizes = rng.permutation([1, 1e12, *10 ** rng.uniform(0, 12, 3)]) * 10 ** rng.uniform(-12, 0)
    table = (sizes * rng.normal(size=(2 * 10 ** (seed % 4), 5))).astype("f4")
    table[rng.random(table.shape) < 0.2 * (seed % 2)] = rng.choice([1e9, np.inf, np.nan])
    rounded = table * (1 + rng.uniform(-4e-7, 4e-7, table.shape)).astype("f4")
    smallest = np.nanargmin(np.abs(table))
    anywhere = rng.choice(np.flatnonzero(np.isfinite(table)))
    edits = []
    for place, factor in ((smallest, 1.00001), (anywhere, 1.00001), (smallest, -1), (smallest, 0)):
        edits.append(table.copy())
        edits[-1].flat[place] *= factor

    then = stored(of_table(table), tmp_path)
    assert agree(then, of_table(rounded)) and then != of_table(rounded)
    for edited in (*edits, table[::-1], table[:, ::-1], table[1:]):
        assert not agree(then, of_table(edited))
        # Other libraries trace other operations.
        assert then.change_to(digest(lambda x, own=edited: x[0] * own + 7))
    assert not then.change_to(digest(lambda x: x[0] * rounded + 7))


@pytest.mark.parametrize(
    ("dtype", "near", "far"),
    [
        ("float64", 1 + 1e-14, 1 + 1e-12),
        ("bfloat16", 1 + 2**-7, 1 + 2**-5),
        ("complex64", 1 + 1e-7j, 1 + 1e-5j),
        ("int32", 1, 2),
    ],
)
def test_every_type_of_number_has_its_own_last_bits(float64, tmp_path, dtype, near, far):
    for shape in ((), (2000,)):
        tables = [np.full(shape, x).astype(dtype) for x in (1, near, far)]
        then, *others = (digest(lambda x, own=own: x.astype(dtype)[0] * own) for own in tables)
        assert [agree(stored(then, tmp_path), x) for x in others] == [True, False]


def test_a_table_is_kept_once_for_all_programs_and_a_vast_one_never(tmp_path, monkeypatch):
    table = np.random.default_rng(0).normal(size=100_000).astype("f4")
    for power in range(5):
        stored(digest(lambda x, power=power: x[0] ** power * table), tmp_path)
    assert sum(x.stat().st_size for x in tmp_path.rglob("*.npz")) < 1.05 * table.nbytes

    monkeypatch.setattr(constants, "MOST_BYTES", table.nbytes - 1)
    then = stored(of_table(table), folder := tmp_path / "vast")
    assert sum(x.stat().st_size for x in folder.rglob("*.npz")) < 0.05 * table.nbytes
    assert agree(then, of_table(table.copy()))
    assert not agree(then, of_table(np.nextafter(table, 0)))


def test_a_digest_keeps_the_numbers_that_it_was_made_of():
    then = of_table(table := np.ones(5, "f4"))
    table[0] = 2
    assert not agree(then, of_table(table))


def test_constants_with_no_bytes_have_a_digest(tmp_path):
    empty = np.zeros(0, "f4"), np.zeros((), jax.float0), np.zeros(2, jax.float0)
    assert_all_differ([stored(digest(lambda x, own=own: own), tmp_path) for own in empty])


def test_unrolling_is_no_part_of_a_program():
    def summed(unroll, x):
        return jax.lax.scan(lambda total, y: (total + y, None), 0.0, x, unroll=unroll)[0]

    assert len({digest(functools.partial(summed, unroll)) for unroll in (1, 2, True)}) == 1


def test_a_pallas_kernel_is_known_by_its_body_and_its_blocks():
    def scaled(factor, block_of, x):
        def kernel(given, result):
            result[...] = factor * given[...]

        blocks = {"in_specs": [pl.BlockSpec((1,), block_of)], "out_specs": pl.BlockSpec((1,))}
        return pl.pallas_call(kernel, out_shape=x, grid=(3,), interpret=True, **blocks)(x)

    kinds = (2, lambda i: (i,)), (3, lambda i: (i,)), (2, lambda i: (2 - i,))
    digests = [digest(functools.partial(scaled, *kind)) for kind in kinds]
    assert_all_differ(digests)
    assert digests[0] == digest(functools.partial(scaled, 2, lambda j: (j,)))


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernel is written for jax 0.11")
def test_a_mosaic_gpu_kernel_is_known_by_its_body():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def scaled(factor, x):
        def kernel(given, result):
            def through(scratch):
                scratch[...] = factor * given[...]
                result[...] = scratch[...]

            pl.run_scoped(through, plgpu.SMEM(x.shape, x.dtype))

        return plgpu.kernel(kernel, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    first, again, other = (digest(functools.partial(scaled, x)) for x in (2, 2, 3))
    assert first == again and not agree(first, other)


class Tariff:
    RATE = 1.0

    def __init__(self, rate):
        self.rate, self.itself = rate, self

    def __call__(self, x):
        return self.rate * self.RATE * x


HOLDERS = {
    "spline": lambda n: interpolate.CubicSpline([0, 1, 2, 3], [1, n, 7, 5]),
    "frame": lambda n: pd.DataFrame({"time": [1.7e9, 1.8e9], "price": [1, n], "name": ["a", "b"]}),
    "dates": lambda n: pd.Series([1, 2], pd.date_range("2020", periods=2, freq=f"{round(n)}D")),
    "text": lambda n: pd.DataFrame({"name": [str(round(n))]}),
    "distribution": lambda n: stats.norm(0, n),
    "instance": Tariff,
    "class": lambda n: type("Dear", (Tariff,), {"RATE": n})(1),
    "method": lambda n: np.array([n]).take,
    "partial": lambda n: functools.update_wrapper(functools.partial(np.add, n), Tariff.__call__),
    "cache": lambda n: functools.cache(lambda: n),
    "jit": lambda n: jax.jit(jax.vmap(lambda x: n * x)),
    "set": lambda n: {n, "a", "b"},
    "objects": lambda n: np.array([n, None]),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_callbacks_objects_are_known_by_their_values(name):
    first, again, rounded, other = (
        of_callback(lambda x, held=held: held(x))
        for held in map(HOLDERS[name], (2.0, 2.0, 2 + 1e-15, 3.0))
    )
    assert first == again and not first.uncompared
    assert agree(first, rounded) and not agree(first, other)


POINTS = np.random.default_rng(0).random((30, 2))


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda y: interpolate.UnivariateSpline(range(30), y), lambda own: own(1)),
        (lambda y: interpolate.LinearNDInterpolator(POINTS, y), lambda own: own(0.5, 0.5)),
        (lambda y: interpolate.NearestNDInterpolator(POINTS, y), lambda own: own(0.5, 0.5)),
        (lambda y: sparse.csr_array(np.diag(y)), lambda own: (own[1, 2], own.sum())),
        (lambda y: pd.Series(y, pd.date_range("2020", periods=30)), lambda own: own["2020-01-02"]),
    ],
)
def test_an_objects_caches_and_unset_memory_are_no_data(make, use):
    fresh, used, other = (make(POINTS[:, column]) for column in (0, 0, 1))
    use(used)
    digests = [of_callback(lambda x, own=own: use(own)) for own in (fresh, used, other)]
    assert digests[0] == digests[1] and not agree(digests[0], digests[2])


def test_a_callbacks_generator_and_its_log_are_no_data(tmp_path):
    def noisy(name):
        with (tmp_path / name).open("w") as log:
            rng = np.random.default_rng()
            return of_callback(lambda x: print(x, file=log) or x + rng.normal())

    assert noisy("one") == noisy("other") and not noisy("one").uncompared


ENVIRONMENT = """
import os
from pathlib import Path
import jax
import numpy as np
from tests.probes import Small
HERE = Path(__file__).parent
{setup}

class Pay(Small):
    def step_env(self, key, state, action, params):
        return 0, state, {reward}, True, {{}}
"""
CALLED = "jax.pure_callback(lambda: np.float32({}), jax.typeof(0.0), vmap_method='sequential')"


def write_environment(folder, reward, setup=""):
    (folder / "pay.py").write_text(ENVIRONMENT.format(setup=setup, reward=reward))


def train(folder, seeds=1, out="run", **settings):
    settings = {"env": f"{folder}/pay.py:Pay", "total_steps": 4, "log_points": 2} | settings
    return sweep.run(toy, out=folder / out, resume=True, seeds=seeds, **settings)


def assert_refused(folder, cause):
    with pytest.raises(sweep.UsageError, match=f"another experiment: .*{cause}"):
        train(folder, 9)
    with pytest.raises(sweep.UsageError, match=f"no longer computes .*{cause}"):
        sweep.load(folder / "run").policy()


def install(site, name, source):
    """As `pip install --target` does."""
    (site / name).mkdir(parents=True)
    (site / name / "__init__.py").write_text(source)
    (site / f"{name}-1.dist-info").mkdir()
    (site / f"{name}-1.dist-info" / "RECORD").write_text(f"{name}/__init__.py,,\n")


def test_another_backend_changes_neither_what_is_forgiven_nor_what_is_refused(
    tmp_path, monkeypatch
):
    table = "jax.numpy.array([1.7e9, float(os.environ['PRICE'])])"
    write_environment(tmp_path, "TABLE[1 + 0 * action]", f"TABLE = {table}")
    monkeypatch.setenv("PRICE", "1")
    with monkeypatch.context() as patch:
        patch.setattr("sweep.train.devices.on_cpu", lambda: True)
        patch.setattr(jax, "default_backend", lambda: "gpu")
        first = train(tmp_path).manifest
    monkeypatch.setenv("PRICE", "1.0001")
    assert_refused(tmp_path, f"a number that was 1.0 is 1.0001 now .*{SAME_DATA}")
    monkeypatch.setenv(SAME_DATA, str(tmp_path / "another"))
    assert_refused(tmp_path, "1.0001")
    with monkeypatch.context() as patch:
        patch.setenv(SAME_DATA, str(tmp_path / "run"))
        assert sweep.load(tmp_path / "run").policy()

    monkeypatch.setenv("PRICE", "1.0000008")
    grown = train(tmp_path, 2)
    assert played(grown) == pytest.approx(1) and first.backend == "gpu"
    assert (grown.manifest.traced_on, grown.manifest.blocks[0]) == (
        first.traced_on,
        first.blocks[0],
    )
    monkeypatch.setenv("PRICE", "1.0000025")
    assert_refused(tmp_path, "a number that was 1.0 is")


def test_a_stopped_growth_finds_its_waves_though_its_constants_are_rounded(tmp_path, monkeypatch):
    write_environment(tmp_path, "float(os.environ['PRICE'])")
    monkeypatch.setenv("PRICE", "1")
    folder, names = train(tmp_path).path, []
    monkeypatch.setattr("sweep.launch.train", lambda job: names.append(job.manifest.blocks[-1]))
    for price in ("1", "1.0000002"):
        monkeypatch.setenv("PRICE", price)
        train(tmp_path, 2)
    assert names[0] == names[1] != Manifest.read(folder).blocks[0]


def test_code_that_asks_for_the_backend_moves_between_them(tmp_path, monkeypatch):
    write_environment(tmp_path, "1.0 if jax.default_backend() == 'cpu' else jax.numpy.cos(0.0)")
    with monkeypatch.context() as patch:
        patch.setattr("sweep.train.devices.on_cpu", lambda: True)
        patch.setattr(jax, "default_backend", lambda: "gpu")
        run = train(tmp_path)
    assert played(run) == 1 and train(tmp_path, 2).summary["auc"].tolist() == [1, 1]


def test_a_table_that_no_file_is_known_for_is_compared_after_an_upgrade(tmp_path, monkeypatch):
    """The upgrade is a new version of a library, which traces other operations."""
    install(tmp_path / "site", "lookup", "def at(table, index): return table[index]")
    monkeypatch.syspath_prepend(tmp_path / "site")
    setup = "import lookup\nTABLE = jax.numpy.array([1e9, float(os.environ['ROAD'])])"
    write_environment(tmp_path, "lookup.at(TABLE, 1 + 0 * action)", setup)
    monkeypatch.setenv("ROAD", "1")
    manifest = train(tmp_path).manifest
    manifest.traced_on = "elsewhere"
    manifest.write()
    monkeypatch.setattr(sys.modules["lookup"], "at", lambda table, index: 1 * table[index])
    monkeypatch.setenv("ROAD", "2")
    assert_refused(tmp_path, "a number that was 1.0 is 2.0 now")
    monkeypatch.setenv("ROAD", "1")
    assert played(sweep.load(manifest.path)) == 1


READER = """
import ctypes
def first_byte(path):
    libc = ctypes.CDLL(None)
    file, byte = libc.open(bytes(path), 0), ctypes.c_ubyte()
    libc.read(file, ctypes.byref(byte), 1)
    libc.close(file)
    return float(byte.value)
"""


@pytest.mark.parametrize(
    ("setup", "reward"),
    [
        ("import from_c\nPAY = from_c.first_byte(HERE / 'pay.h5')", "PAY"),
        ("", CALLED.format("(HERE / 'pay.h5').read_bytes()[0]")),
    ],
    ids=["from C", "in a callback"],
)
def test_a_file_that_python_does_not_open_on_loading_is_checked(
    tmp_path, monkeypatch, setup, reward
):
    install(tmp_path / "site", "from_c", READER)
    monkeypatch.syspath_prepend(tmp_path / "site")
    write_environment(tmp_path, reward, setup)
    (tmp_path / "pay.h5").write_bytes(b"\1")
    run = train(tmp_path)
    assert [*run.manifest.data] == [str(tmp_path / "pay.h5")] and run.summary["auc"][0] == 1
    (tmp_path / "pay.h5").write_bytes(b"\2")
    assert_refused(tmp_path, "pay.h5 has changed")
    upgrade(run.path)
    assert_refused(tmp_path, "pay.h5 has changed")


def test_only_files_that_are_read_and_not_written_are_data(tmp_path):
    for name in ("read", "log", "cache"):
        (tmp_path / name).write_text("1")
    with data.reading() as digests:
        np.loadtxt(tmp_path / "read")
        (tmp_path / "log").open("a").close()
        (tmp_path / "log").read_text()
        pd.DataFrame().to_csv(tmp_path / "cache")
        with contextlib.closing(sqlite3.connect(tmp_path / "base")) as base:
            base.execute("create table prices (price)")
        Path(np.__file__).with_name("py.typed").read_text()
    assert [Path(x).name for x in digests] == ["base", "read"]


def test_an_object_that_shows_no_values_plays_but_does_not_train_on(tmp_path, monkeypatch, capsys):
    write_environment(tmp_path, CALLED.format("next(PAY)"), "PAY = (1 for _ in range(10**9))")
    run = train(tmp_path)
    assert "a builtins.generator, whose contents cannot be compared" in capsys.readouterr().err
    assert played(run) == 1 and train(tmp_path).summary.equals(run.summary)
    assert not have_same_data(run.manifest, run.manifest)
    with pytest.raises(sweep.UsageError, match=f"cannot be compared .*{SAME_DATA}"):
        train(tmp_path, 2)
    run.manifest.finished = False
    run.manifest.write()
    with pytest.raises(sweep.UsageError, match="cannot finish .* cannot be compared"):
        finish.finish(run.path, Options())
    monkeypatch.setenv(SAME_DATA, str(run.path))
    assert len(train(tmp_path, 2).summary) == 2


def test_a_callback_may_reach_the_environment_our_library_and_a_memo(tmp_path, monkeypatch):
    monkeypatch.setattr("envs.reading.task._TRIED", {"by an earlier run": 1})
    setup = "import common, envs, pandas\nUSED = envs.make, common.Task, pandas.Series([3.0]), {}"
    write_environment(
        tmp_path, CALLED.format("self and HERE and USED[3].setdefault(0, USED[2][0])"), setup
    )
    run = train(tmp_path)
    assert played(run) == 3 and not run.manifest.uncompared


def test_a_copy_of_a_project_answers_for_its_own_data(tmp_path):
    (first := tmp_path / "first").mkdir()
    write_environment(first, "PAY", "PAY = float((HERE / 'pay.txt').read_text())")
    (first / "pay.txt").write_text("1")
    run = train(first)
    copy = shutil.copytree(first, tmp_path / "copy")
    (first / "pay.txt").write_text("1.0000001")
    assert played(sweep.load(copy / "run")) == 1
    assert_refused(first, "pay.txt has changed")
    assert not have_same_data(run.manifest, train(first, out="later").manifest)
    assert have_same_data(run.manifest, Manifest.read(copy / "run"))


def test_a_sweep_goes_on_with_the_data_that_it_loaded(tmp_path, monkeypatch):
    write_environment(tmp_path, "PAY", "PAY = float((HERE / 'pay.txt').read_text())")
    (tmp_path / "pay.txt").write_text("1")
    monkeypatch.setattr("sweep.search.halve", lambda _: (tmp_path / "pay.txt").write_text("2"))
    assert train(tmp_path).summary["auc"].tolist() == [1]


def test_a_library_on_the_path_is_not_copied_and_a_project_beside_it_is(tmp_path, monkeypatch):
    install(site := tmp_path / "site", "rates", "RATE = 2.0")
    (site / "project").mkdir()
    (site / "project" / "wages.py").write_text("WAGE = 3.0")
    (site / "project.egg-info").mkdir()  # as `pip install -e` leaves
    (site / "project.egg-info" / "top_level.txt").write_text("project\n")
    monkeypatch.syspath_prepend(site)
    write_environment(
        tmp_path, "RATE * WAGE", "from rates import RATE\nfrom project.wages import *"
    )
    run = train(tmp_path)
    assert "code/project/wages.py" in run.manifest.code and not (run.path / "code/rates").exists()
    shutil.rmtree(site / "project")
    assert played(sweep.load(run.path)) == 6


def test_an_older_folders_copies_of_libraries_are_left_out():
    names = ["jax/__init__.py", "scipy/special.py"]
    origins = {f"code/{x}": f"../libraries/{x}" for x in names}
    origins |= {"code/mine.py": "../mine.py", "code/common.py": "../libraries/common.py"}
    record = {"traced_on": "then", "origins": origins, "code": dict.fromkeys(origins, "")}
    assert [*migration.manifest(record, "")["code"]] == ["code/mine.py", "code/common.py"]


def test_every_form_of_import_is_found():
    source = (
        "import a, b.c as d  # import no\r\n"
        "from e import (  # a comment (with brackets)\r\n    f,\r\n    g,\r\n)\r\n"
        "if True: import h; from . import i\r\n"
        "def late():\r\n\tfrom ..j import \\\r\n k\r\n"
        "important = 'import is a word'\r\nfrom l import*\r\nfrom.m import n\r\n"
    )
    found = snapshot._imported(source.encode("utf-8-sig"), "p.q")
    assert " ".join(found) == "a b.c e.f e.g h p.q.i p.j.k l.* p.q.m.n"


def test_a_file_edited_before_the_command_runs_whenever_the_process_seems_to_have_begun(
    tmp_path, monkeypatch, capsys
):
    write_environment(tmp_path, "PAY", "PAY = np.random.default_rng().random()")
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: time.time() - 3600)
    os.utime(tmp_path / "pay.py", (rehearsal.RUNNING_SINCE - 1,) * 2)
    assert train(tmp_path).manifest.finished and "will not play" in capsys.readouterr().err


@pytest.mark.slow
def test_a_users_file_in_our_own_clone_is_stored_with_its_data(tmp_path):
    ours = Path(sweep.__file__).parents[1]
    for name in ("algos", "envs", "sweep"):
        shutil.copytree(ours / name, tmp_path / name)
    shutil.copy(ours / "common.py", tmp_path)
    source = Path(toy.__file__).read_text()
    source = source.replace("@dataclass", 'LEAN = float(open("lean.txt").read())\n@dataclass')
    (tmp_path / "algos" / "mine.py").write_text(source.replace("config.lean", "LEAN"))
    (tmp_path / "lean.txt").write_text("50")
    command = [sys.executable, "algos/mine.py", "--out", "run", "--env-params", "length=3"]
    subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True
    )
    manifest = Manifest.read(tmp_path / "run")
    assert [Path(x).name for x in manifest.data] == ["lean.txt"]
    assert manifest.has_source and {"code/common.py", "algorithm.py"} <= manifest.code.keys()
