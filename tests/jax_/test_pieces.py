import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jinit._jax.pieces import jit_in_pieces

X = np.linspace(-1, 1, 12, dtype="f4").reshape(3, 4)


def looped(factor):
    return lambda x: jax.lax.fori_loop(0, 3, lambda _, y: y * factor, x)


def with_gradient(factor):
    function = jax.custom_jvp(lambda x: x)
    function.defjvps(lambda tangent, y, x: factor * tangent)
    return jax.grad(lambda x: jnp.sin(function(x)).sum())


def mutated(x):
    array = jax.new_ref(x)
    before = array[...]
    array[0] = x[1]
    return before, array[...]


@pytest.mark.parametrize(
    "steps",
    [
        [lambda x: x * 2, lambda x: x * 3],
        [lambda x: x**2, lambda x: x**3],
        [lambda x: x - jnp.sin(x), lambda x: jnp.sin(x) - x],
        [lambda x: x + X, lambda x: x + X[::-1]],
        [jax.jit(lambda x: x + X), jax.jit(lambda x: x + X[::-1])],
        [looped(2), looped(3)],
        [with_gradient(2), with_gradient(3)],
        [mutated, lambda x: x, lambda x: 1.0],
    ],
)
def test_pieces_that_only_look_alike_keep_their_own_results(steps):
    def function(x):
        return [step(x) for step in steps]

    results, expected = jit_in_pieces(function, X)(X), jax.jit(function)(X)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6), results, expected)
