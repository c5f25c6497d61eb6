"""On a tree that doesn't know its layers, values are right, or the call is refused."""

import gc
import weakref

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from jinit import recipes
from tests.helpers import TOKENS, Mlp, Transformer

IMAGE = jax.ShapeDtypeStruct((1, 16, 16, 3), "float32")
GREY = jax.ShapeDtypeStruct((1, 16, 16, 1), "float32")
JAX = jax.nn.initializers


def shapes(**sizes):
    return {name: jax.ShapeDtypeStruct(size, "float32") for name, size in sizes.items()}


class Digits(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(8, (3, 3))(x))
        x = nn.Conv(16, (3, 3))(x)
        return nn.Dense(10)(x.reshape(1, -1))


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(True)(nn.Conv(8, (7, 7), use_bias=False, name="stem")(x))
        y = nn.BatchNorm(True)(nn.Conv(16, (3, 3), use_bias=False)(x))
        y = nn.BatchNorm(True)(nn.Conv(16, (7, 1), use_bias=False)(y))
        y += nn.Conv(16, (1, 1), use_bias=False, name="shortcut")(x)
        return nn.Dense(10)(y.mean((1, 2)))


class Llama(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(100, 16)(tokens)
        x += nn.MultiHeadAttention(2, use_bias=False)(nn.RMSNorm()(x))
        up = nn.Dense(40, use_bias=False, name="up")(nn.RMSNorm()(x))
        return x + nn.Dense(16, use_bias=False, name="down")(nn.silu(up))


class GreyEncoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (5, 5), use_bias=False, name="stem")(x)
        return nn.Sequential([nn.Conv(8, (3, 3)), nn.Conv(8, (1, 1))])(x)


class GatedBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        up = nn.Dense(40, use_bias=False, name="up")(nn.RMSNorm()(x))
        return x + nn.Dense(3, use_bias=False, name="down")(nn.silu(up)), None


class ScannedWithoutBiases(nn.Module):
    @nn.compact
    def __call__(self, x):
        axes, rngs = {"params": 0}, {"params": True}
        stack = nn.scan(GatedBlock, variable_axes=axes, split_rngs=rngs, length=2)
        return stack(name="layers")(x, None)[0]


def haiku_convnet(x):
    x = hk.Conv2D(16, 3, with_bias=False, name="stem")(x)
    return hk.nets.MLP([24, 10])(hk.Conv2D(8, 3)(x).mean((1, 2)))


def haiku_transformer(tokens):
    x = hk.LayerNorm(-1, True, True)(hk.Embed(100, 16)(tokens))
    attention = hk.MultiHeadAttention(2, 4, w_init=hk.initializers.Constant(1))
    return hk.Linear(40, with_bias=False, name="up")(attention(x, x, x))


@pytest.mark.parametrize(
    ("net", "x"),
    [
        (Mlp(), IMAGE),
        (Digits(), GREY),
        (ResNet(), IMAGE),
        (ResNet(), GREY),
        (GreyEncoder(), GREY),
        (nn.Sequential([nn.Conv(6, (3, 3)), nn.Conv(6, (1, 1))]), IMAGE),
        (ScannedWithoutBiases(), IMAGE),
        (Transformer(depth=1), TOKENS),
        (Transformer(depth=2, scan=True), TOKENS),
        (Llama(), TOKENS),
        (hk.transform(haiku_convnet), IMAGE),
        (hk.transform(haiku_transformer), TOKENS),
    ],
)
def test_an_ordinary_model_needs_nothing_more(key, net, x):
    tree, layers = jax.eval_shape(net.init, key, x), jinit.describe(net, x)
    for init in (
        jinit.he_normal(),
        jinit.xavier_uniform(),
        "orthogonal",
        JAX.he_normal(),
    ):
        rules = {"**/{kernel,w}": init}
        bare, known = jinit.plan(tree, rules), jinit.plan(tree, rules, layers=layers)
        for path in known:
            assert [part.std for part in bare[path]] == [p.std for p in known[path]]


@pytest.mark.parametrize(
    "tree",
    [
        shapes(w=(10, 784), b=(10,)),
        shapes(W1=(10, 784), b1=(10,)),
        shapes(w=(784, 10), b=(10,)),
        [tuple(shapes(w=(10, 784), b=(10,)).values())],
        {"a": shapes(w=(784, 10)), "b": shapes(w=(10, 3), b=(3,))},
    ],
)
def test_a_bias_shows_which_side_the_outputs_are(tree):
    plan = jinit.plan(tree, [(lambda part: 784 in part.shape, jinit.he_normal())])
    assert [parts[0].fan_in for parts in plan.values() if parts[0].changes] == [784]


RESNEXT = {
    "Conv_0": shapes(kernel=(1, 1, 64, 128)),
    "Conv_1": shapes(kernel=(3, 3, 4, 128)),
}
STEM = {"stem": shapes(kernel=(3, 3, 3, 32))}
GROUPED = STEM | {"conv": shapes(kernel=(3, 3, 8, 32))}
DEPTHWISE = STEM | {"conv": shapes(kernel=(3, 3, 32, 8))}
DEPTHWISE |= {"middle": shapes(kernel=(3, 3, 1, 32))}
SCANNED_1D = {"layers": {"Conv_0": shapes(kernel=(3, 3, 8, 8))}}
STACKED_NORM = {"conv": shapes(kernel=(3, 3, 8, 8)), "norm": shapes(scale=(3, 8))}


@pytest.mark.parametrize(
    ("tree", "refused", "accepted", "doubt"),
    [
        (shapes(w=(10, 784)), jinit.he_normal(), jinit.xavier_normal(), "transposed"),
        (shapes(w1=(10, 784)), JAX.he_normal(), JAX.glorot_normal(), "transposed"),
        (shapes(weight=(10, 784)), "lecun_normal", "orthogonal", "transposed"),
        (shapes(w=(10, 784)), "he_normal", jinit.he_normal(layout="torch"), "transp"),
        ({"conv": shapes(kernel=(9, 3, 3, 8, 8))}, "he_normal", "normal", "stack"),
        ({"Conv_0": shapes(kernel=(3,) * 5)}, JAX.he_normal(), JAX.normal(), "stack"),
        (STACKED_NORM, "he_normal", jinit.he_normal(batch_axis=0), "stack"),
        (shapes(w=(8, 6, 4)), JAX.he_normal(), JAX.he_normal(batch_axis=0), "stack"),
        ({"dw": shapes(kernel=(3, 3, 1, 64))}, "xavier_normal", "he_normal", "64 gr"),
        (RESNEXT, "orthogonal", "he_normal", "32 groups"),
        (GROUPED, "xavier_normal", "he_normal", "4 groups"),
        (DEPTHWISE, "xavier_normal", "he_normal", "32 groups"),
        ({"conv": shapes(w=(16, 16, 3, 3))}, "he_normal", "normal", "outputs, inputs"),
        (SCANNED_1D, "he_normal", "normal", "stack"),
        ({"deconv": shapes(kernel=(4, 4, 8, 8))}, "he_normal", "normal", "strides"),
    ],
)
def test_a_guess_never_decides_a_value(tree, refused, accepted, doubt):
    def matrices(part):
        return len(part.shape) > 1

    with pytest.raises(
        ValueError, match=rf"(?s)may be [^\n]*{doubt}.*inputs=.*layers="
    ):
        jinit.plan(tree, [(matrices, refused)])
    assert jinit.plan(tree, [(matrices, accepted)])


def test_a_bias_shows_a_convolution_with_its_outputs_first():
    tree = {"conv": shapes(w=(16, 8, 3, 3), b=(16,))}
    assert jinit.plan(tree, {"conv/w": "he_normal"})["conv/w"][0].fan_in == 72


def test_a_recipe_that_looks_at_whole_leaves_sees_the_other_reading():
    with pytest.raises(ValueError, match="a stack of convolutions"):
        jinit.plan(SCANNED_1D, recipes.keras_default())


def test_a_recipe_on_a_depthwise_kernel(key):
    net, x = nn.Conv(64, (3, 3), feature_group_count=64), np.ones((1, 4, 4, 64), "f4")
    params = jax.eval_shape(net.init, key, x)
    with pytest.raises(ValueError, match="64 groups"):
        jinit.plan(params, recipes.resnet())
    plan = jinit.plan(params, recipes.resnet(), inputs=(x,), forward=net.apply)
    assert plan["kernel"][0].std == pytest.approx((2 / 9) ** 0.5)


class RMSNorm(nnx.Module):
    def __init__(self, start, offset):
        self.scale, self.offset = nnx.Param(np.full(4, start, "f4")), offset

    def __call__(self, x):
        x *= jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True))
        return x * (self.offset + self.scale[...])


@pytest.mark.parametrize("start", [0, 0.3])
def test_a_recipe_on_a_norm_whose_offset_is_unknown(key, start):
    model = nnx.Dict(norm=RMSNorm(start, offset=1))
    for tree in (model, nnx.state(model)):
        with pytest.raises(ValueError, match=r"1 \+ scale"):
            jinit.plan(tree, recipes.bert())
    x = np.ones((1, 4), "f4")
    new = jinit.reinit(key, model["norm"], recipes.bert(), inputs=(x,))
    np.testing.assert_allclose(new(x), 1)


def test_a_scale_that_starts_at_one_has_no_offset():
    assert jinit.plan(RMSNorm(1, offset=0), recipes.bert())["scale"][0].changes


def test_a_recipe_on_a_modules_own_matrix():
    model = nnx.Dict(w1=nnx.Param(np.ones((4, 8), "f4")))
    with pytest.raises(ValueError, match=r"(?s)w1.*recipes.bert.*inputs="):
        jinit.plan(model, recipes.bert())


def all_experts(params, x):
    return jnp.einsum("bd,edf->bef", x, params["kernel"])


def own_experts(params, x):
    return jax.vmap(jnp.dot)(jnp.stack([x] * 8), params["kernel"])


def looped_experts(params, x):
    return jax.lax.map(lambda kernel: x @ kernel, params["kernel"])


BY_EXPERT = JAX.lecun_normal(batch_axis=0)


@pytest.mark.parametrize("forward", [None, all_experts, own_experts, looped_experts])
@pytest.mark.parametrize(
    "init",
    [
        jinit.lecun_normal(batch_axis=0),
        jinit.lecun_normal(np.array([1]), np.array([2]), np.array([0])),
        BY_EXPERT,
        nn.with_partitioning(BY_EXPERT, (None, None, None)),
        lambda key, shape, dtype: -BY_EXPERT(key, shape, dtype),
    ],
)
def test_batch_axis_on_experts(key, forward, init):
    inputs = (np.ones((1, 64), "f4"),) if forward else None
    tree, rules = shapes(kernel=(8, 64, 128)), {"kernel": init}
    new = jinit.reinit(key, tree, rules, inputs=inputs, forward=forward)
    assert np.std(np.asarray(new["kernel"])) == pytest.approx(0.125, rel=0.02)


def test_axes_may_be_arrays():
    assert jinit.fans((2, 3, 5), np.array([0, 1]), np.array(2)) == (6, 5)
    leaf = jinit.describe(shapes(w=(2, 3, 5)))["w"]
    assert leaf.replace(role="kernel", in_axis=np.array([0, 1])).fan_in == 6


def test_a_function_that_ignores_its_key_is_refused(key):
    generator = np.random.default_rng(0)

    def from_numpy(key, shape, dtype):
        return jnp.asarray(generator.normal(size=shape), dtype)

    with pytest.raises(ValueError, match="ignores its key"):
        jinit.scaled(from_numpy, 0.1)(key, (4, 4))
    with pytest.raises(ValueError, match="ignores its key"):
        jax.jit(jinit.plan(shapes(w=(4, 4)), {"w": from_numpy}).apply)(
            key, {"w": jnp.ones((4, 4))}
        )


@pytest.mark.runs_as_is
def test_an_untraceable_init_lets_go_of_its_input(key):
    def build(key, x):
        return {"w": jnp.full(2, float(jax.random.uniform(key) + x.mean()))}

    x = jnp.ones(4)
    reference = weakref.ref(x)
    jinit.init(key, build, x)
    del x
    gc.collect()
    assert reference() is None


def test_a_magnitude_behind_a_function_needs_its_own_rule(key):
    def forward(params, x):
        direction = params["v"] / jnp.linalg.norm(params["v"], axis=0)
        return x @ (jnp.exp(params["log_g"]) * direction)

    def plan(rules):
        tree, x = shapes(v=(8, 4), log_g=(4,)), np.ones((1, 8), "f4")
        return jinit.plan(tree, rules, inputs=(x,), forward=forward)

    for rules in ({"v": jinit.normal(0.01)}, {"*": jinit.normal()}, recipes.bert()):
        with pytest.raises(ValueError, match=r"only its direction.*'log_g'"):
            plan(rules)
    with pytest.raises(ValueError, match="NaN"):
        plan({"v": jinit.zeros, "log_g": jinit.ones})
    both = plan({"v": jinit.normal(), "log_g": jinit.constant(-3.0)})
    params = both.apply(key, shapes(v=(8, 4), log_g=(4,)))
    norms = np.linalg.norm(forward(params, np.eye(8, dtype="f4")), axis=0)
    np.testing.assert_allclose(norms, np.exp(-3), rtol=1e-5)


def test_a_forward_pass_that_fails_is_an_error():
    with pytest.raises(ValueError, match="KeyError: 'kernel'"):
        jinit.plan(shapes(w=(2, 2)), [], forward=lambda params: params["kernel"])
