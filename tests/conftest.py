import os
import tarfile
from pathlib import Path

import jax
import pytest

import common

# On a machine with a GPU, each worker and each subprocess would claim most of the card.
os.environ["JAX_PLATFORMS"] = "cpu"
jax.config.update("jax_platforms", "cpu")
# Two devices, so that every test of the command line is sharded whatever the machine.
jax.config.update("jax_num_cpu_devices", 2)

# Most tests spend their time compiling, which these cut to a third. jaxlib 0.11 lost the second.
OPTIMISED = {"xla_backend_optimization_level": 1}
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    OPTIMISED["xla_cpu_use_fusion_emitters"] = True
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"


# `pytest -m slow` runs these too. CI leaves them out, to stay under 30 minutes.
LONG = (
    "test_every_seed_of_the_papers_estimator_learns_cart_pole",
    "test_idle_actions_and_a_long_run_lose_nothing[algos.ppo_gae",
    "test_idle_actions_and_a_long_run_lose_nothing[algos.stream_ipg",
    "test_idle_actions_and_a_long_run_lose_nothing[algos.ipg_average",
    "test_idle_actions_and_a_long_run_lose_nothing[algos.stream_ac",
    "test_it_nears_the_optimum_of_access_control[algos.stream_ipg",
    "test_random_edits_growths_and_kills[1",
    "test_random_edits_growths_and_kills[2",
    "test_every_seed_corrects_a_gradient_that_would_ruin_it[experiments.shac.traps:Fence",
    "test_every_seed_escapes_the_trap[ends:Skipping",
    "test_every_seed_escapes_the_trap[ends:Lease",
    "test_every_seed_escapes_the_trap[taxi",
    "test_every_seed_escapes_the_trap[scales:Seasons",
    "test_every_seed_escapes_the_trap[ends:Guarded",
    "test_a_task_that_needs_memory_stays_solved",
    "test_every_seed_learns_what_gae_cannot[Aim",
    "test_every_seed_learns_what_gae_cannot[KeyToDoor",
    "test_it_acts_as_the_policy_does[algos.ppo_gae-PixelGrid",
    "test_it_acts_as_the_policy_does[algos.ppo_gae-experiments.drifting",
    "test_weights_that_would_act_otherwise_are_fitted[change1",
    "test_a_run_of_an_earlier_release_is_a_parent[format-3",
    "test_mean_return_is_box2ds[heuristic",
    "test_the_manuals_optuna_loop",
    "test_quick_size[iae/figure4",
    "test_quick_size[iae/ablation",
    "test_quick_size[iae/searched",
    "test_quick_size[twins/ablation",
    "test_quick_size[ipg/figure3b",
    "test_quick_size[twins/credit",
    "test_quick_size[twins/lost_sales",
    "test_quick_size[twins/applied",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in (item for item in items if item.name.startswith(LONG)):
        item.add_marker(pytest.mark.long)


@pytest.fixture
def optimised(monkeypatch):
    """A sweep compiles as it does for users. Tests that train for long take this."""
    usual = common.compiler_options
    monkeypatch.setattr(common, "compiler_options", lambda *more: usual(*more) | OPTIMISED)
    return OPTIMISED


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    cache = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR", cache)
    jax.config.update("jax_compilation_cache_dir", cache)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The run folders of earlier releases, unpacked. Copy one before you change it."""
    folder = tmp_path_factory.mktemp("released")
    for archive in Path(__file__).with_name("fixtures").glob("*.tar.xz"):
        with tarfile.open(archive) as packed:
            packed.extractall(folder, filter="data")
    return folder


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
