import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import jinit
from tests.helpers import assert_same_tree

X = np.ones((4, 6), "f4")


def test_scans_that_carry_keys_and_values(key):
    def init(key):
        def layer(carry, scale):
            key, total = carry
            key, own = jax.random.split(key)
            drawn = scale * jax.random.normal(own, (3,))
            return (key, total + drawn), (drawn, total)

        start = (key, jnp.zeros(3))
        return [
            jax.lax.scan(layer, start, jnp.arange(4.0), reverse=reverse)
            for reverse in (False, True)
        ]

    assert_same_tree(jinit.init(key, init), init(key))


def test_a_replaced_draw_and_the_forward_pass_never_run(key):
    ran = []

    def noted(name, x):
        return jax.pure_callback(lambda x: ran.append(name) or x, jax.typeof(x), x)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for name in ("replaced", "own"):
                x = x * self.param(
                    name,
                    lambda key, name=name: noted(name, jax.random.normal(key, (6,))),
                )
            return noted("forward", x)

    jax.block_until_ready(jinit.init(key, Net(), X, rules={"replaced": "ones"}))
    assert ran == ["own"]


def test_the_ends_of_the_inverse_error_function_in_a_large_leaf(key):
    def init(key):
        x = jnp.round(jax.random.uniform(key, (512, 512), minval=-1.2, maxval=1.2), 1)
        return 2 * jax.lax.erf_inv(x)

    ours = jinit.init(key, init)
    assert np.isinf(ours).any()
    assert np.isnan(ours).any()
    np.testing.assert_allclose(ours, jax.jit(init)(key), rtol=1e-6)
