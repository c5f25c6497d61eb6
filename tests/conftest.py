import gc
import logging
import os
import pathlib
import platform

import hypothesis
import jax
import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
# The workers fill the cores, so PyTorch's and NumPy's threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The tests compile thousands of small programs and run most of them once, so it
# doesn't pay to optimize them, or to split them among threads.
XLA_FLAGS = "--xla_cpu_parallel_codegen_split_count=1"
if platform.machine().lower() in ("x86_64", "amd64"):
    # Unoptimized, some programs fuse a multiply with an add and others don't, so equal
    # formulas would round differently. AVX is the last level without that instruction.
    XLA_FLAGS += " --xla_backend_optimization_level=0 --xla_cpu_max_isa=AVX"
else:
    XLA_FLAGS += " --xla_backend_optimization_level=1"
if jax.__version_info__ < (0, 11):
    # The older code generator takes half as long. Newer releases don't have it.
    XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)
# JAX would copy pytest's deep call stack into every operation that it gives to XLA.
jax.config.update("jax_traceback_in_locations_limit", 0)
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
# Tracing makes many small objects. By default, Python looks for cycles after 700.
gc.set_threshold(50_000)


def pytest_collection_finish():
    """Spares the garbage collector the imported libraries, which stay to the end."""
    gc.freeze()


@pytest.fixture(scope="session")
def key():
    return jax.random.key(0)


@pytest.fixture(autouse=True)
def _no_silent_slow_path(request, caplog):
    """`init` runs what it can't trace as it is, which could hide a fault."""
    caplog.set_level(logging.INFO, "jinit")
    yield
    records = caplog.get_records("call")
    fallbacks = [record.getMessage() for record in records if record.name == "jinit"]
    assert bool(fallbacks) == ("runs_as_is" in request.keywords), fallbacks
