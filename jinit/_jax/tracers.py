"""Whether a value, or the caller, is under one of JAX's transformations."""

import jax
from jax.extend.core import get_opaque_trace_state


def is_traced(*values: object) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def is_tracing() -> bool:
    """Whether the caller runs under `jit`, `vmap` or another transformation."""
    with jax.core.eval_context():
        eager = get_opaque_trace_state()
    return bool(get_opaque_trace_state() != eager)
