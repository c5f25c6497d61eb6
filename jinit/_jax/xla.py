"""What XLA does on a CPU, where releases differ."""

import functools
import platform
from typing import Any

import jax
import numpy as np

# The engine's own threads fill the cores, so XLA needn't split a chunk among its own.
_CHUNK_OPTIONS: dict[str, Any] = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner"
}
if platform.machine().lower() in ("x86_64", "amd64"):
    # By default XLA uses 256 bits. With AVX-512, that makes a draw 1.5 times slower.
    _CHUNK_OPTIONS["xla_cpu_prefer_vector_width"] = 512


def compile_chunk(lowered: Any) -> Any:
    """Compiles a draw of one chunk for one thread, with the CPU's widest vectors."""
    try:
        return lowered.compile(_CHUNK_OPTIONS)
    except jax.errors.JaxRuntimeError:
        # This XLA may not know an option. Any other fault is raised again here.
        return lowered.compile()


@functools.cache
def erf_inv_rounds_the_square() -> bool:
    """Whether JAX leaves `erf_inv` to XLA, which takes 1 - x² from a rounded x²."""
    with jax.disable_jit(False):
        traced = jax.jit(jax.lax.erf_inv).trace(jax.ShapeDtypeStruct((), np.float32))
        return "chlo.erf_inv" in traced.lower(lowering_platforms=("cpu",)).as_text()
