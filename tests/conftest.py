import logging
import os
import pathlib

import hypothesis
import jax
import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
# At LLVM's default level, each small draw of JAX's own takes seconds to compile.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
jax.config.update("jax_num_cpu_devices", 8)
# Workers and their children share a GPU, of which each would take three quarters.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A GPU's default, TF32, keeps three digits. The variable reaches the child processes.
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
jax.config.update("jax_default_matmul_precision", "highest")
# Most of the tests' time is compiling. Workers, their children and later runs share it.
CACHE = str(pathlib.Path(__file__).parents[1] / ".jax_cache")
CACHE = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", CACHE)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_compilation_cache_dir", CACHE)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def key():
    return jax.random.key(0)


@pytest.fixture(autouse=True)
def _no_silent_slow_path(request, caplog):
    """`init` runs what it can't trace as it is, which could hide a fault."""
    caplog.set_level(logging.INFO, "jinit")
    yield
    fallbacks = [
        each.getMessage() for each in caplog.get_records("call") if each.name == "jinit"
    ]
    assert bool(fallbacks) == ("runs_as_is" in request.keywords), fallbacks
