"""Whether a value, or the caller, is under one of JAX's transformations."""

from collections.abc import Callable

import jax

from jinit._jax.optional import optional


def is_traced(*values: object) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


@optional("under vmap or grad, init tries its fast way in vain")
def _trace_state_test() -> Callable[[], bool]:
    from jax.extend.core import get_opaque_trace_state

    def differs_from_eager() -> bool:
        with jax.core.eval_context():
            eager = get_opaque_trace_state()
        return bool(get_opaque_trace_state() != eager)

    differs_from_eager()
    return differs_from_eager


def is_tracing(*inputs: object) -> bool:
    """Whether the caller runs under `jit`, `vmap` or another transformation.

    Without JAX's word on it, `jit` shows in any operation, and the others only in
    `inputs`: the trees that the caller is about to compute with.
    """
    if (test := _trace_state_test()) is not None:
        return test()
    return is_traced(jax.device_put(0), *jax.tree.leaves(inputs))
