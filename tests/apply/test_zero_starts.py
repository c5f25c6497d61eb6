"""A recipe leaves at zero what the model starts at zero on purpose."""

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


def stds(net, key, rules):
    """The planned std of each kernel, in the order of their paths."""
    shapes = jax.eval_shape(net.init, key, X, None)
    plan = jinit.plan(shapes, rules, layers=jinit.describe(net, X, None))
    return {path: parts[0].std for path, parts in plan.items() if "kernel" in path}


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
def test_only_the_zeros_stay(key, net):
    planned = stds(net, key, RECIPE)
    assert [path for path in planned if not planned[path]] == ["b/kernel"]


def test_other_constants_and_rules_that_name_it(key):
    assert stds(Adapted(nn.initializers.ones), key, RECIPE)["b/kernel"]
    assert stds(Adapted(), key, [("b/kernel", jinit.normal()), *RECIPE])["b/kernel"]
    assert stds(Adapted(), key, jinit.recipes.gpt2(1, residual="b/*"))["b/kernel"]


def test_a_built_model_shows_its_zeros():
    rngs = nnx.Rngs(0)
    norm = nnx.LayerNorm(4, scale_init=nn.initializers.zeros, rngs=rngs)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), norm)
    (scale,) = jinit.plan(model, RECIPE)["layers/1/scale"]
    assert (scale.action, scale.reason) == (jinit.zeros, "the model starts it at zero")
    placeholders = jinit.plan(jax.tree.map(np.zeros_like, model), RECIPE)
    assert placeholders["layers/1/scale"][0].action == jinit.ones
    assert placeholders["layers/0/kernel"][0].std


def test_init_and_a_trained_model_get_the_zeros(key):
    fresh = jinit.init(key, Adapted(), X, rules=RECIPE)
    trained = jax.tree.map(np.ones_like, fresh)
    again = jinit.reinit(key, trained, RECIPE, layers=jinit.describe(Adapted(), X))
    for variables in (fresh, again):
        assert not np.any(variables["params"]["b"]["kernel"])
        assert np.all(variables["params"]["a"]["kernel"])
