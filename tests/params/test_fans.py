"""True fans, checked by pushing a unit signal through the real layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from tests.helpers import (
    TOKENS,
    Block,
    NnxTransformer,
    Transformer,
    assert_orthonormal,
    by_path,
    scanned,
)

WRAP = {"padding": "CIRCULAR"}
# The input's shape, the Linen layer, and the same layer in NNX.
LAYERS = {
    "dense": ((64, 48), nn.Dense(96), lambda r: nnx.Linear(48, 96, rngs=r)),
    "general": (
        (64, 6, 8),
        nn.DenseGeneral((4, 20), (-2, -1)),
        lambda r: nnx.LinearGeneral((6, 8), (4, 20), axis=(-2, -1), rngs=r),
    ),
    "batched": (
        (5, 32, 48),
        nn.DenseGeneral(20, batch_dims=(0,)),
        lambda r: nnx.LinearGeneral(48, 20, batch_axis={0: 5}, rngs=r),
    ),
    "einsum": (
        (32, 3, 40),
        nn.Einsum((4, 3, 40, 9), "...ed,hedk->...ehk", use_bias=False),
        lambda r: nnx.Einsum("...ed,hedk->...ehk", (4, 3, 40, 9), rngs=r),
    ),
    "conv": (
        (4, 8, 8, 12),
        nn.Conv(30, (3, 3), **WRAP),
        lambda r: nnx.Conv(12, 30, (3, 3), **WRAP, rngs=r),
    ),
    "grouped": (
        (8, 16, 64),
        nn.Conv(96, (3,), feature_group_count=4, **WRAP),
        lambda r: nnx.Conv(64, 96, (3,), feature_group_count=4, **WRAP, rngs=r),
    ),
    "depthwise": (
        (2, 6, 6, 256),
        nn.Conv(256, (3, 3), feature_group_count=256, **WRAP),
        lambda r: nnx.Conv(256, 256, (3, 3), feature_group_count=256, **WRAP, rngs=r),
    ),
    "transposed": (
        (4, 8, 8, 12),
        nn.ConvTranspose(30, (4, 4), (2, 2), **WRAP),
        lambda r: nnx.ConvTranspose(12, 30, (4, 4), (2, 2), **WRAP, rngs=r),
    ),
    "transposed_kernel": (
        (16, 16, 20),
        nn.ConvTranspose(50, (6,), (3,), transpose_kernel=True, **WRAP),
        lambda r: nnx.ConvTranspose(
            20, 50, (6,), (3,), transpose_kernel=True, **WRAP, rngs=r
        ),
    ),
    "local": ((32, 8, 10), nn.ConvLocal(24, (3,), **WRAP), None),
}


def noise(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def blank(build, *args):
    """What `build(key, *args)` returns, but with zeros, and with nothing compiled."""
    shapes = jax.eval_shape(lambda key: build(key, *args), jax.random.key(0))

    def zeros(leaf):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return leaf if is_key else jax.device_put(np.zeros(leaf.shape, leaf.dtype))

    return jax.tree.map(zeros, shapes)


def assert_unit_gain(initialize, x):
    """LeCun keeps the forward signal by fan in, and the backward one by fan out."""
    by_fan_in = initialize(jinit.lecun_uniform())
    by_fan_out = initialize(jinit.lecun_uniform(mode="fan_out"))

    @jax.jit
    def signals(x):
        y, pull_back = jax.vjp(by_fan_out, x)
        return by_fan_in(x), pull_back(noise(y.shape, 1))[0]

    forward, backward = jax.device_get(signals(x))
    assert forward.std() == pytest.approx(1, rel=0.06)
    assert backward.std() == pytest.approx(1, rel=0.06)


@pytest.mark.parametrize("name", LAYERS)
def test_linen(name, key):
    shape, layer, _ = LAYERS[name]
    x = noise(shape)
    variables, layers = blank(layer.init, x), jinit.describe(layer, x)

    def initialize(init):
        drawn = jinit.reinit(key, variables, {"kernel": init}, layers=layers)
        return lambda x: layer.apply(drawn, x)

    assert_unit_gain(initialize, x)
    assert len({(param.fan_in, param.fan_out) for param in layers.values()}) == 1


@pytest.mark.parametrize("name", [name for name in LAYERS if LAYERS[name][2]])
def test_nnx(name, key):
    shape, _, build = LAYERS[name]
    layer = blank(lambda key: build(nnx.Rngs(key)))
    assert_unit_gain(
        lambda init: jinit.reinit(key, layer, {"kernel": init}), noise(shape)
    )


def test_a_foreign_initializer_sees_flax_layout(key):
    shape, layer, _ = LAYERS["transposed_kernel"]
    x, rules = noise(shape), {"kernel": jax.nn.initializers.lecun_uniform()}
    kernel = jinit.init(key, layer, x, rules=rules)["params"]["kernel"]
    assert kernel.shape == (6, 50, 20)
    assert np.asarray(kernel).std() == pytest.approx((6 * 20) ** -0.5, rel=0.03)


@functools.cache
def transformer(library, scan):
    """A blank model, and for Linen its layers."""
    if library == "nnx":
        return blank(lambda key: NnxTransformer(key, depth=2, scan=scan)), None
    net = Transformer(depth=2, scan=scan)
    return blank(net.init, TOKENS), jinit.describe(net, TOKENS)


@pytest.mark.parametrize("source", ["linen", "names", "nnx", "state"])
@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize(
    "init",
    [jinit.lecun_uniform(), jax.nn.initializers.lecun_uniform()],
    ids=["ours", "jax"],
)
def test_attention_and_stacks(source, scan, init, key):
    tree, layers = transformer("nnx" if source in ("nnx", "state") else "linen", scan)
    if source == "state":
        tree = nnx.state(tree)
    rules = {"**/{kernel,embedding}": init}
    drawn = by_path(
        jinit.reinit(key, tree, rules, layers=layers if source == "linen" else None)
    )
    for path, values in drawn.items():
        if path.endswith("kernel"):
            assert values.std() == pytest.approx(
                (128 if "down" in path else 64) ** -0.5, rel=0.05
            ), path
    assert ("Inferred" in str(jinit.plan(tree, rules))) == (source != "nnx")


@pytest.mark.parametrize("axis", [0, 1])
def test_stack_axes_where_all_sizes_coincide(axis, key):
    net = nn.vmap(
        nn.Dense, variable_axes={"params": axis}, split_rngs={"params": True}
    )(8)
    x = noise((8, 8))
    assert jinit.describe(net, x)["kernel"].batch_axis == (axis,)
    kernel = jinit.init(key, net, x, rules={"kernel": "orthogonal"})["params"]["kernel"]
    assert_orthonormal(np.moveaxis(np.asarray(kernel), axis, 0))


def test_an_nnx_stack_on_another_axis(key):
    build = nnx.vmap(lambda key: nnx.Linear(4, 6, rngs=nnx.Rngs(key)), out_axes=1)
    stack = blank(lambda key: build(jax.random.split(key, 4)))
    layer = jinit.reinit(key, stack, {"kernel": "orthogonal"})
    assert_orthonormal(by_path(layer)["kernel"].swapaxes(0, 1))


def test_nested_stacks():
    net = scanned(scanned(Block, 3), 2, axis=1)()
    param = jinit.describe(net, noise((1, 2, 8)), None)["attn/query/kernel"]
    assert param.shape == (3, 2, 8, 4, 2)
    assert (param.batch_axis, param.in_axis, param.out_axis) == ((0, 1), (2,), (3, 4))


@pytest.mark.slow
def test_a_warm_jit_cache_hides_nothing(key):
    net, x = nn.jit(Block)(), jnp.ones((1, 2, 8))
    net.init(key, x)
    for _ in range(2):
        assert jinit.describe(net, x) == jinit.describe(Block(), x)


def test_shared_scopes_weight_norm_and_subclasses():
    class Mine(nn.DenseGeneral):
        pass

    class Wrapper(nn.Module):
        inner: nn.Module

        def setup(self):
            nn.share_scope(self, self.inner)

        @nn.compact
        def __call__(self, x):
            return self.inner(x) * self.param("gate", nn.initializers.ones, ())

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.WeightNorm(nn.Conv(6, (3,), feature_group_count=2))(x)
            return Wrapper(Mine((2, 5), use_bias=False, parent=None), name="shared")(x)

    layers = jinit.describe(Net(), noise((1, 5, 4)))
    found = {
        path: (param.role, param.fan_in, param.fan_out)
        for path, param in layers.items()
    }
    assert found == {
        "Conv_0/kernel": ("kernel", 6, 9),
        "Conv_0/bias": ("bias", 6, 9),
        "WeightNorm_0/Conv_0/kernel/scale": ("scale", None, None),
        "shared/kernel": ("kernel", 6, 10),
        "shared/gate": ("other", None, None),
    }


def test_a_custom_parameter_in_an_nnx_stack():
    class RMSNorm(nnx.Module):
        def __init__(self):
            self.scale = nnx.Param(jnp.ones(4))

    def block(key):
        return nnx.Sequential(RMSNorm(), nnx.Linear(4, 4, rngs=nnx.Rngs(key)))

    stack = blank(lambda key: nnx.vmap(block)(jax.random.split(key, 3)))
    param = jinit.describe(stack)["layers/0/scale"]
    assert (param.layer, param.role, param.batch_axis) == ("norm", "scale", (0,))


@pytest.mark.parametrize(
    ("shapes", "fans"),
    [
        ({"kernel": (12, 256, 64), "bias": (12, 64)}, (256, 64)),
        ({"kernel": (3, 3, 4, 8), "bias": (8,)}, (36, 72)),
        ({"kernel": (5, 3, 3, 4, 8), "bias": (5, 8)}, (36, 72)),
        ({"kernel": (512, 8, 64), "bias": (8, 64)}, (512, 512)),
        ({"weight": (10, 4), "bias": (10,)}, (4, 10)),
    ],
)
def test_inference_from_sibling_shapes(shapes, fans):
    layers = jinit.describe(
        {"layer": {name: np.zeros(shape, "f4") for name, shape in shapes.items()}}
    )
    assert {(param.fan_in, param.fan_out) for param in layers.values()} == {fans}


def test_an_ambiguous_kernel_names_both_ways_out(key):
    tree = {"mixer": {"kernel": jnp.zeros((12, 64, 64))}}
    with pytest.raises(ValueError, match=r"mixer/kernel.*layers=.*in_axis="):
        jinit.plan(tree, {"**": jinit.he_normal()})
    assert (
        jinit.plan(tree, {"**": jinit.he_normal(batch_axis=0)})["mixer/kernel"][
            0
        ].fan_in
        == 64
    )
    assert jinit.reinit(key, tree, {"**": jinit.normal()})["mixer"]["kernel"].any()
    assert jinit.describe({"conv": tree["mixer"]})["conv/kernel"].fan_in == 12 * 64


@pytest.mark.parametrize(
    ("init", "fan_in"),
    [
        (jinit.lecun_normal(batch_axis=0), 32),
        (jinit.lecun_normal(1, 2, 0), 32),
        (jinit.lecun_normal(in_axis=-1, out_axis=-2), 16),
        (jinit.lecun_normal(layout="torch"), 16),
        (jinit.lecun_normal(fan_in=5), 5),
    ],
)
def test_what_the_user_gave_wins(init, fan_in):
    stack = {"kernel": np.zeros((3, 32, 16), "f4"), "bias": np.zeros((3, 16), "f4")}
    parts = jinit.plan(stack, {"kernel": init})["kernel"]
    assert [(part.fan_in, part.std) for part in parts] == [
        (fan_in, pytest.approx(fan_in**-0.5))
    ] * 3


def test_axes_may_count_those_of_the_stored_stack(key):
    model = nnx.eval_shape(lambda: NnxTransformer(key, scan=True))
    rules = {
        "**/out/kernel": jinit.xavier_normal((1, 2), -1),
        "**/up/kernel": jinit.xavier_normal(1),
    }
    plan = jinit.plan(model, rules)
    found = [
        (part.fan_in, part.fan_out)
        for path in ("attn/out", "up")
        for part in plan[f"blocks/{path}/kernel"]
    ]
    assert found == [(64, 64)] * 3 + [(64, 128)] * 3
    ambiguous = {"w": np.zeros((256, 64, 12), "f4")}
    assert (
        jinit.plan(ambiguous, {"w": jinit.lecun_normal(batch_axis=-1)})["w"][0].fan_in
        == 256
    )


@pytest.mark.parametrize("name", ["depthwise", "transposed"])
def test_restating_the_axes_keeps_groups_and_strides(name):
    layer = nnx.eval_shape(lambda: LAYERS[name][2](nnx.Rngs(0)))
    inits = (
        jinit.xavier_normal(),
        jinit.xavier_normal(-2, -1),
        jinit.xavier_normal(layout="flax"),
    )
    assert (
        len({jinit.plan(layer, {"kernel": init})["kernel"][0].std for init in inits})
        == 1
    )


@pytest.mark.parametrize(
    ("shapes", "fans"),
    [
        ({"query/kernel": (512, 8, 64)}, (512, 512)),
        ({"query/kernel": (12, 64, 64)}, (None, None)),
        ({"query/kernel": (64, 8, 8), "proj/kernel": (64, 8, 8)}, (None, None)),
        (
            {"ConvTranspose_0/kernel": (3, 4, 64), "ConvTranspose_0/bias": (4,)},
            (192, 12),
        ),
        ({"ensemble/weight": (512, 8)}, (512, 8)),
        ({"token_emb/weight": (512, 8)}, (8, 8)),
        ({"converter/kernel": (12, 64, 64)}, (None, None)),
    ],
)
def test_names_that_could_mislead(shapes, fans):
    param = jinit.describe({path: np.zeros(shape) for path, shape in shapes.items()})[
        next(iter(shapes))
    ]
    assert (param.fan_in, param.fan_out) == fans


def test_a_router_beside_its_experts_is_no_stack():
    build = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))
    experts = blank(lambda key: build(jax.random.split(key, 4)))
    mixture = nnx.Dict(
        experts=experts, router=nnx.Param(jnp.zeros((4, 16))), init=jinit.normal()
    )
    assert jinit.describe(mixture)["router"].batch_axis == ()


def test_blocks_follow_the_layer(key):
    fused = blank(lambda key: nnx.LinearGeneral(4, (3, 2, 6), rngs=nnx.Rngs(key)))
    kernel = jinit.reinit(
        key, fused, {"kernel": jinit.blocks(["ones", "zeros", "zeros"])}
    ).kernel[...]
    np.testing.assert_array_equal(np.asarray(kernel).mean((0, 2, 3)), [1, 0, 0])
    grouped = blank(
        lambda key: nnx.Conv(4, 4, (1,), feature_group_count=2, rngs=nnx.Rngs(key))
    )
    x = noise((1, 3, 4))
    np.testing.assert_allclose(
        jinit.reinit(key, grouped, {"kernel": jinit.blocks(["identity"] * 2)})(x), x
    )
