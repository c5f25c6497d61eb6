import jax


def under_jit(init):
    """JAX's own values to compare with. Unoptimized, they compile much sooner."""
    return jax.jit(init, compiler_options={"xla_backend_optimization_level": 0})
