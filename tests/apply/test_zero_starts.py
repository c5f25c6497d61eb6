"""A recipe that fills what the model starts at zero says so."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from tests.helpers import scanned

X = np.ones((1, 4), "f4")
RECIPE = jinit.recipes.torch_default()


class Adapted(nn.Module):
    start: object = nn.initializers.zeros

    @nn.compact
    def __call__(self, x, _=None):
        low = nn.Dense(2, name="a")(x)
        return nn.Dense(4)(x) + nn.Dense(4, kernel_init=self.start, name="b")(low), None


def summary(net, key, rules):
    shapes = jax.eval_shape(net.init, key, X, None)
    plan = jinit.plan(shapes, rules, layers=jinit.describe(net, X, None))
    return str(plan).splitlines()[-1]


@pytest.mark.parametrize(
    "net",
    [
        Adapted(),
        Adapted(jinit.zeros),
        Adapted(nn.initializers.normal(0.0)),
        Adapted(nn.initializers.variance_scaling(0.0, "fan_in", "truncated_normal")),
        scanned(nn.remat(Adapted), 3)(),
    ],
)
def test_the_summary_names_it(key, net):
    assert "a recipe fills them: b/kernel." in summary(net, key, RECIPE)


def test_nothing_else_is_named(key):
    assert "zero" not in summary(Adapted(nn.initializers.ones), key, RECIPE)
    for action in (jinit.keep, jinit.normal()):
        assert "zero" not in summary(Adapted(), key, [("b/kernel", action), *RECIPE])


def test_a_built_model_shows_its_zeros():
    rngs = nnx.Rngs(0)
    norm = nnx.LayerNorm(4, scale_init=nn.initializers.zeros, rngs=rngs)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), norm)
    assert "fills them: layers/1/scale." in str(jinit.plan(model, RECIPE))
    placeholders = jax.tree.map(np.zeros_like, model)
    assert "fills them" not in str(jinit.plan(placeholders, RECIPE))


def test_init_warns_with_a_rule_that_keeps_it(key):
    with pytest.warns(UserWarning, match=r"\('b/kernel', jinit.keep\)"):
        jinit.init(key, Adapted(), X, rules=RECIPE)
    kept = jinit.init(key, Adapted(), X, rules=[("b/kernel", jinit.keep), *RECIPE])
    assert not kept["params"]["b"]["kernel"].any()
