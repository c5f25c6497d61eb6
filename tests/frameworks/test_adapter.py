import dataclasses
import subprocess
import sys

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from jinit._frameworks import registry
from jinit._frameworks.adapter import Adapter
from jinit._params import stock
from jinit._params.spec import stacked

X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class ToyLinear:
    """A fifth library's only layer, with names and a layout that no other has."""

    table: jax.Array
    shift: jax.Array

    def __call__(self, x):
        return x @ self.table.T + self.shift


class Toy(Adapter):
    modules = (ToyLinear,)

    def specs(self, module, parent, name, shapes):
        kernel = stock.outputs_first(shapes["table"][-2:])
        own = stock.weighted("dense", kernel, kernel.shape[:1], ("table", "shift"))
        return stacked(own, shapes)


def test_a_fifth_library_is_one_class_and_one_line(monkeypatch, key):
    def build(key):
        return ToyLinear(jax.random.normal(key, (6, 4)), jnp.ones(6))

    assert jinit.describe(build)["table"].fan_in == 6
    monkeypatch.setitem(registry.ADAPTERS, __name__, f"{__name__}:Toy")
    assert jinit.describe(build)["table"].fan_in == 4
    rules = [
        (jinit.where(role="bias"), "zeros"),
        (jinit.where(layer="dense"), "identity"),
    ]
    model = jinit.init(key, build, rules=rules)
    y = registry.forward_of(model)(model, X)
    np.testing.assert_array_equal(y, np.pad(X, ((0, 0), (0, 2))))


@pytest.mark.slow
def test_conventions_of_plain_trees_need_no_library():
    script = """
import sys, numpy as np, jinit
w, b = np.ones((2, 3), "f"), np.ones(3, "f")
linen = {"params": {"d": {"kernel": w}}, "batch_stats": {"n": {"mean": b}}}
haiku = ({"linear": {"w": w}}, {"norm": {"average": b}})
assert [*jinit.describe(linen), *jinit.describe(haiku)] == ["d/kernel", "linear/w"]
assert not {"flax", "haiku", "equinox"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=False)(nn.BatchNorm(False)(x))

    def twice(self, x, *, factor):
        return factor * self(x)


def test_forward_of_linen(key):
    net, rngs = Noisy(), {"dropout": jax.random.key(1)}
    variables, forward = net.init(key, X), registry.forward_of(net, rngs)
    expected, _ = net.apply(variables, X, rngs=rngs, mutable="batch_stats")
    np.testing.assert_array_equal(forward(variables, X), expected)
    doubled = forward(variables["params"], X, method="twice", factor=2)
    np.testing.assert_array_equal(doubled, 2 * expected)


def test_forward_of_nnx_changes_nothing():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    forward = registry.forward_of(model)
    first, second = forward(model, X), jax.jit(forward)(model, X)
    assert not model.layers[0].mean[...].any()
    np.testing.assert_allclose(second, first, rtol=1e-5)
    np.testing.assert_array_equal(model(X), first)


def test_forward_of_equinox_and_of_what_cannot_be_called(key):
    model, other = (eqx.nn.Linear(4, 2, key=each) for each in jax.random.split(key))
    np.testing.assert_array_equal(registry.forward_of(model)(other, X[0]), other(X[0]))
    for silent in (nnx.Module(), {"w": X}, hk.transform(lambda x: x)):
        assert registry.forward_of(silent) is None


@pytest.mark.parametrize("is_described", [True, False])
def test_a_haiku_bias_of_any_rank_is_a_bias(is_described, key):
    net, x = hk.transform(lambda x: hk.Bias()(x)), X[None]
    layers = jinit.describe(net, x) if is_described else None
    rules = [(jinit.where(role="bias"), "ones")]
    params = jinit.reinit(key, net.init(key, x), rules, layers=layers)
    np.testing.assert_array_equal(net.apply(params, None, x), x + 1)
