"""Whether a value, or the caller, is under one of JAX's transformations."""

from collections.abc import Callable

import jax

from jinit._jax.optional import optional


def is_traced(*values: object) -> bool:
    """Whether any of the values is a tracer, whose contents are not known yet."""
    return any(isinstance(value, jax.core.Tracer) for value in values)


@optional("under vmap or grad, init tries its fast way in vain")
def _trace_state_test() -> Callable[[], bool]:
    """A function that asks JAX whether a transformation is running."""
    from jax.extend.core import get_opaque_trace_state

    def differs_from_eager() -> bool:
        with jax.core.eval_context():
            eager = get_opaque_trace_state()
        return bool(get_opaque_trace_state() != eager)

    differs_from_eager()  # a changed interface must fail here, and not later
    return differs_from_eager


def is_tracing(*inputs: object) -> bool:
    """Whether the caller runs under `jit`, `vmap` or another transformation.

    If JAX can't be asked, we look for tracers. Under `jit` any operation returns one.
    The other transformations show only in `inputs`, the trees that the caller uses.
    """
    ask_jax = _trace_state_test()
    if ask_jax is not None:
        return ask_jax()
    return is_traced(jax.device_put(0), *jax.tree.leaves(inputs))
