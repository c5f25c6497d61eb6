"""What XLA does on a CPU, where releases differ."""

import functools
import platform
from typing import Any

import jax
import numpy as np

# By default XLA uses 256-bit vectors. With AVX-512, that makes a draw 1.5 times slower.
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}


def compile_for_wide_vectors(lowered: Any) -> Any:
    """Compiles a lowered function, with 512-bit vectors where an x86 CPU has them."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return lowered.compile()
    try:
        return lowered.compile(_WIDE_VECTORS)
    except jax.errors.JaxRuntimeError:
        # This XLA may not know the option. Any other fault is raised again here.
        return lowered.compile()


@functools.cache
def erf_inv_rounds_the_square() -> bool:
    """Whether JAX leaves `erf_inv` to XLA, which takes 1 - x² from a rounded x²."""
    with jax.disable_jit(False):
        traced = jax.jit(jax.lax.erf_inv).trace(jax.ShapeDtypeStruct((), np.float32))
        return "chlo.erf_inv" in traced.lower(lowering_platforms=("cpu",)).as_text()
