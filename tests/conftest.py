import os

import jax
import pytest

# Two devices, so that every test of the command line is sharded whatever the machine.
jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("compiled"))
    jax.config.update("jax_compilation_cache_dir", cache)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = cache


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
