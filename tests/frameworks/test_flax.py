"""Linen inside NNX, NNX inside Linen, and LoRA."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from flax.nnx import bridge

import jinit
from tests.helpers import scanned
from tests.params.test_fans import blank

X = np.random.default_rng(0).normal(size=(2, 6, 8)).astype(np.float32)
IDENTITY = [(jinit.where(role="kernel"), jinit.identity())]


def reading(layers, prefix=""):
    return {
        path.removeprefix(prefix): (p.layer, p.role, p.fan_in, p.fan_out, p.batch_axis)
        for path, p in layers.items()
        if path.startswith(prefix)
    }


class Holder(nnx.Module):
    def __init__(self, key, **modules):
        for name, module in modules.items():
            setattr(self, name, bridge.ToNNX(module, nnx.Rngs(key)).lazy_init(X))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv(16, (3,), feature_group_count=2),
        nn.ConvTranspose(4, (4,), strides=(2,)),
        nn.DenseGeneral((2, 3), axis=(1, 2)),
        nn.Einsum((8, 2, 3), "btd,dhk->bthk"),
        nn.LayerNorm(feature_axes=(1, 2)),
        nn.BatchNorm(use_running_average=True),
    ],
)
def test_a_linen_layer_inside_nnx_is_read_as_itself(layer):
    holder = blank(lambda key: Holder(key, layer=layer))
    assert reading(jinit.describe(holder), "layer/") == reading(
        jinit.describe(layer, X)
    )


@pytest.mark.slow
def test_a_stack_of_bridged_layers(key):
    conv = nn.Conv(8, (3,), padding="CAUSAL")
    stack = nnx.vmap(lambda key: Holder(key, conv=conv))(jax.random.split(key, 2))
    last = jax.tree.map(lambda each: each[1], jinit.reinit(key, stack, IDENTITY))
    np.testing.assert_allclose(last.conv(X), X, atol=1e-6)


def test_layers_deep_inside_bridged_models_are_told_apart(key):
    def build(key):
        paddings = {"past": "CAUSAL", "future": [(0, 2)]}
        convs = {name: nn.Conv(8, (3,), padding=p) for name, p in paddings.items()}
        return Holder(key, **{name: nn.Sequential([c]) for name, c in convs.items()})

    model = jinit.init(key, build, rules=IDENTITY)
    np.testing.assert_allclose(model.past(X), X, atol=1e-6)
    np.testing.assert_allclose(model.future(X), X, atol=1e-6)


class Causal(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(
            8, 8, 3, padding="CAUSAL", feature_group_count=2, rngs=rngs
        )

    def __call__(self, x):
        return self.conv(x)


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return bridge.to_linen(Causal, name="inner")(x), None


def test_an_nnx_layer_inside_linen_is_read_as_itself(key):
    net = bridge.to_linen(nnx.Conv, 8, 16, 3, feature_group_count=2)
    own = blank(
        lambda key: nnx.Conv(8, 16, 3, feature_group_count=2, rngs=nnx.Rngs(key))
    )
    assert reading(jinit.describe(net, X)) == reading(jinit.describe(own))
    stack = scanned(Step, 2)()
    y, _ = stack.apply(jinit.init(key, stack, X, None, rules=IDENTITY), X, None)
    np.testing.assert_allclose(y, X, atol=1e-6)


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize(
    "form", [lambda m: m, nnx.state, lambda m: nnx.to_pure_dict(nnx.state(m))]
)
def test_lora_factors_are_no_kernels(form, stack):
    def build(key):
        return nnx.LoRALinear(8, 16, lora_rank=2, rngs=nnx.Rngs(key))

    def build_stack(key):
        return nnx.vmap(build)(jax.random.split(key, 3))

    model = blank(build_stack if stack else build)
    found, axes = reading(jinit.describe(form(model))), (0,) * len(stack)
    assert found["lora/lora_a"] == ("lora", "other", 8, 2, axes)
    assert found["lora/lora_b"] == ("lora", "other", 2, 16, axes)
    assert found["kernel"] == ("dense", "kernel", 8, 16, axes)


def test_a_rule_for_kernels_leaves_lora_without_effect(key):
    graph, state = nnx.split(
        jinit.init(
            key, lambda key: nnx.LoRALinear(8, 8, lora_rank=2, rngs=nnx.Rngs(key))
        )
    )
    model = nnx.merge(graph, jinit.reinit(key, state, IDENTITY))
    np.testing.assert_allclose(model(X), X, atol=1e-6)
