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
