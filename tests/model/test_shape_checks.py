import jax.numpy as jnp
import pytest
from flax import linen as nn

import jinit


def test_parameters_that_the_user_gives_are_still_checked(key):
    net = nn.Dense(2)
    variables, x = nn.Dense(5).init(key, jnp.ones((1, 3))), jnp.ones((1, 3))
    with pytest.raises(ValueError, match="ScopeParamShapeError"):
        jinit.describe(variables, x, forward=net.apply)


def test_a_model_may_build_another_while_it_runs(key):
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            inner = nn.Dense(3, parent=None)
            return nn.Dense(2)(inner.apply(inner.init(key, x), x))

    assert jinit.describe(Outer(), jnp.ones((1, 3)))["Dense_0/kernel"].head
