import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from jinit import recipes, where
from tests.frameworks.test_cells import forcing
from tests.helpers import assert_orthonormal, assert_same_tree, by_path
from tests.params.test_fans import assert_unit_gain, blank, noise

TOKENS = np.arange(6)
NAMES = ("embed", "conv", "norm", "attn", "gru", "up", "head")


def transformed(function):
    return hk.without_apply_rng(hk.transform(function))


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Conv(64, (3,), feature_group_count=2, name="conv")(
            nn.Embed(100, 32, name="embed")(tokens)
        )
        x = nn.MultiHeadAttention(4, name="attn")(nn.LayerNorm(name="norm")(x))
        x, _ = nn.GRUCell(48, name="gru")(jnp.zeros((6, 48)), x)
        return nn.Dense(200, name="head")(
            nn.ConvTranspose(16, (4,), (2,), name="up")(x)
        )


def nnx_net(key):
    r = nnx.Rngs(key)
    layers = (
        nnx.Embed(100, 32, rngs=r),
        nnx.Conv(32, 64, (3,), feature_group_count=2, rngs=r),
        nnx.LayerNorm(64, rngs=r),
        nnx.MultiHeadAttention(4, 64, rngs=r),
        nnx.GRUCell(64, 48, rngs=r),
        nnx.ConvTranspose(48, 16, (4,), (2,), rngs=r),
        nnx.Linear(16, 200, rngs=r),
    )
    return nnx.Dict(dict(zip(NAMES, layers, strict=True)))


def equinox_net(key):
    k = iter(jax.random.split(key, 6))
    biases = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
    layers = (
        eqx.nn.Embedding(100, 32, key=next(k)),
        eqx.nn.Conv1d(32, 64, 3, groups=2, key=next(k)),
        eqx.nn.LayerNorm(64),
        eqx.nn.MultiheadAttention(4, 64, **biases, key=next(k)),
        eqx.nn.GRUCell(64, 48, key=next(k)),
        eqx.nn.ConvTranspose1d(48, 16, 4, 2, key=next(k)),
        eqx.nn.Linear(16, 200, key=next(k)),
    )
    return dict(zip(NAMES, layers, strict=True))


@transformed
def haiku_net(tokens):
    x = hk.Conv1D(64, 3, feature_group_count=2, name="conv")(
        hk.Embed(100, 32, name="embed")(tokens)
    )
    x = hk.LayerNorm(-1, True, True, name="norm")(x)
    x = hk.MultiHeadAttention(
        4, 16, w_init=jinit.for_haiku(jinit.he_normal()), name="attn"
    )(x, x, x)
    x, _ = hk.GRU(48, name="gru")(x, jnp.zeros((6, 48)))
    return hk.Linear(200, name="head")(hk.Conv1DTranspose(16, 4, 2, name="up")(x))


MODELS = [(LinenNet(), TOKENS), (nnx_net,), (equinox_net,), (haiku_net.init, TOKENS)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "rules",
    [
        [
            (
                where(role=("kernel", "recurrent_kernel", "embedding")),
                jinit.xavier_uniform(),
            )
        ],
        [(where(role=("kernel", "embedding")), jax.nn.initializers.he_uniform())],
        recipes.torch_default(),
        recipes.espnet("xavier_uniform"),
    ],
    ids=["xavier", "foreign", "torch", "espnet"],
)
def test_the_same_network_in_all_four_libraries(rules, key):
    planned, drawn = [], []
    for model in MODELS:
        tree = jinit.init(key, *model, rules=rules)
        plan, values = (
            jinit.plan(tree, rules, layers=jinit.describe(*model)),
            by_path(tree),
        )
        assert "Inferred" not in str(plan)
        parts = [part for each in plan.values() for part in each if part.changes]
        planned.append(
            {
                (
                    p.param.path.split("/")[0],
                    p.param.layer,
                    p.param.role,
                    p.param.gate,
                    p.std,
                )
                for p in parts
            }
        )
        weights = {
            (p.param.path.split("/")[0], p.param.role, p.param.path)
            for p in parts
            if p.param.role not in ("bias", "scale")
        }
        drawn.append(
            [
                np.concatenate(
                    [
                        values[path].ravel()
                        for *other, path in weights
                        if other == list(kind)
                    ]
                ).std()
                for kind in sorted({each[:2] for each in weights})
            ]
        )
    for other, stds in zip(planned[1:], drawn[1:], strict=True):
        assert other == planned[0]
        np.testing.assert_allclose(stds, drawn[0], rtol=0.05)


@pytest.mark.slow
def test_init_is_a_drop_in(key):
    def stateful(x):
        x = hk.BatchNorm(True, True, 0.9)(hk.nets.MLP([4, 4])(x), is_training=True)
        return hk.layer_stack(3)(lambda x: hk.Linear(4)(x))(x)

    x, haiku = noise((2, 4)), hk.transform_with_state(stateful)
    assert_same_tree(jinit.init(key, haiku.init, x), jax.jit(haiku.init)(key, x))
    params, state = jinit.init(
        key, haiku, x, rules={"**/w": "orthogonal", "batch_norm/**": "ones"}
    )
    (stack,) = (each["w"] for name, each in params.items() if "layer_stack" in name)
    assert_orthonormal(stack)
    assert_orthonormal(params["mlp/~/linear_0"]["w"])
    assert_same_tree(state, jax.jit(haiku.init)(key, x)[1])

    def build(key):
        return eqx.filter_vmap(lambda key: eqx.nn.MLP(2, 2, 4, 2, key=key))(
            jax.random.split(key, 4)
        )

    assert_same_tree(jinit.init(key, build), build(key))
    assert_orthonormal(
        jinit.reinit(key, build(key), {"**/weight": "orthogonal"}).layers[0].weight
    )


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda k: eqx.nn.Linear(16, 1024, use_bias=False, key=k), (128, 16)),
        (
            lambda k: eqx.nn.Conv1d(
                64, 96, 3, padding=1, groups=4, use_bias=False, key=k
            ),
            (4, 64, 128),
        ),
        (
            lambda k: eqx.nn.ConvTranspose1d(
                64, 96, 4, 2, 1, groups=2, use_bias=False, key=k
            ),
            (4, 64, 128),
        ),
    ],
)
def test_equinox_fans(build, shape, key):
    layer = blank(build)
    assert_unit_gain(
        lambda init: jax.vmap(jinit.reinit(key, layer, {"weight": init})), noise(shape)
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: hk.Linear(200),
        lambda: hk.Conv1D(96, 3, feature_group_count=4),
        lambda: hk.DepthwiseConv1D(4, 5),
        lambda: hk.Conv1DTranspose(24, 4, 2),
    ],
)
def test_haiku_fans(build, key):
    net, x = transformed(lambda x: build()(x)), noise((4, 128, 64))

    def initialize(init):
        params = jinit.init(key, net.init, x, rules={"*/w": init})
        return lambda x: net.apply(params, x)

    assert_unit_gain(initialize, x)


@pytest.mark.slow
def test_lstm_gates_and_the_effective_forget_bias(key):
    x, state = jnp.zeros((1, 3)), jnp.full((1, 4), 0.5)
    net = transformed(lambda: hk.LSTM(4)(x, hk.LSTMState(0 * state, state))[1])
    conv = transformed(
        lambda: hk.Conv1DLSTM((1,), 4, 1)(
            x[None], hk.LSTMState(0 * state[None], state[None])
        )[1]
    )

    def cells(rules):
        hidden, cell = jinit.reinit(key, eqx.nn.LSTMCell(3, 4, key=key), rules)(
            x[0], (0 * state[0], state[0])
        )
        yield hidden, cell, 0
        yield *net.apply(jinit.init(key, net, rules=rules)), 1
        yield *net.apply(jinit.reinit(key, net.init(key), rules)), 1

    for h, c, offset in cells(forcing(input=0.1, forget=0.7, cell=-0.4, output=1.3)):
        expected = jax.nn.sigmoid(0.7 + offset) * 0.5 + jax.nn.sigmoid(0.1) * np.tanh(
            -0.4
        )
        np.testing.assert_allclose(c, expected, rtol=1e-5)
        np.testing.assert_allclose(
            h, jax.nn.sigmoid(1.3) * np.tanh(expected), rtol=1e-5
        )
    rules = [*recipes.forget_bias(2.5), *recipes.bert()]
    for c in (
        *(c for _, c, _ in cells(rules)),
        conv.apply(jinit.init(key, conv, rules=rules)).cell,
    ):
        np.testing.assert_allclose(c, 0.5 * jax.nn.sigmoid(2.5), rtol=1e-5)
    w = jinit.init(
        key,
        net,
        rules={
            where(role="recurrent_kernel"): "orthogonal",
            where(role="kernel"): "zeros",
        },
    )["lstm/linear"]["w"]
    assert not w[:3].any()
    assert_orthonormal(w[3:].reshape(4, 4, 4).swapaxes(0, 1))


@pytest.mark.slow
def test_gru_gates(key):
    rules, x, h = (
        forcing(reset=-30.0, update=0.7, new=-0.4),
        jnp.ones(3),
        jnp.full(4, 0.5),
    )
    z, n = jax.nn.sigmoid(0.7), np.tanh(-0.4)
    np.testing.assert_allclose(
        jinit.reinit(key, eqx.nn.GRUCell(3, 4, key=key), rules)(x, h),
        (1 - z) * n + z * 0.5,
        rtol=1e-5,
    )
    net = transformed(lambda: hk.GRU(4)(x, h)[0])
    for params in (
        jinit.init(key, net, rules=rules),
        jinit.reinit(key, net.init(key), rules),
    ):
        np.testing.assert_allclose(net.apply(params), z * n + (1 - z) * 0.5, rtol=1e-5)


def test_equinox_ties_state_and_python_leaves(key):
    class Model(eqx.Module):
        shared: eqx.nn.Shared
        bn: eqx.nn.BatchNorm
        rate: float = 0.5

        def __init__(self, key):
            pair = {
                "embed": eqx.nn.Embedding(8, 4, key=key),
                "head": eqx.nn.Linear(4, 8, key=key),
            }
            self.shared = eqx.nn.Shared(
                pair, lambda p: p["head"].weight, lambda p: p["embed"].weight
            )
            self.bn = eqx.nn.BatchNorm(4, "batch", mode="batch")

        def init_rules(self):
            return {"bn/bias": jinit.constant(3.0)}

    model = jinit.init(
        key, Model, rules=[("**/head/weight", "zeros"), ("bn/w*", "normal")]
    )
    assert not model.shared()["embed"].weight.any()
    assert (model.bn.bias == 3).all()
    assert sorted(jinit.describe(model)) == [
        "bn/bias",
        "bn/weight",
        *(f"shared/pytree/{p}" for p in ("embed/weight", "head/bias", "head/weight")),
    ]
    with pytest.raises(ValueError, match="disagree"):
        jinit.plan(model, {"**/head/*": "zeros", "**/embed/*": "ones"})
    params, mask = (
        eqx.filter(model, eqx.is_inexact_array),
        jinit.plan(model, {"**/head/bias": "ones"}).mask,
    )
    freeze = optax.masked(optax.set_to_zero(), mask)
    assert (
        not freeze.update(params, freeze.init(params))[0]
        .shared.pytree["head"]
        .bias.any()
    )
    fresh, state = jinit.init(
        key, lambda key: eqx.nn.make_with_state(Model)(key), rules={"**": "normal"}
    )
    assert_same_tree(
        jax.tree.leaves(state), jax.tree.leaves(eqx.nn.make_with_state(Model)(key)[1])
    )
    assert fresh.rate == 0.5


@pytest.mark.slow
def test_haiku_paths_module_rules_and_copied_state(key):
    class Twice(hk.Module):
        def __init__(self):
            super().__init__()
            self.early = hk.Linear(2, b_init=jinit.for_haiku("ones"))

        def __call__(self, x):
            return hk.BatchNorm(True, True, 0.5)(
                hk.Linear(2)(self.early(x)), is_training=True
            )

        def init_rules(self):
            return {"batch_norm/offset": jinit.constant(3.0)}

    net, x = hk.transform_with_state(lambda x: Twice()(x)), noise((4, 2))
    params, state = jinit.init(key, net, x)
    assert {"twice/linear/w", "twice/~/linear/w"} < jinit.describe(net, x).keys()
    assert (params["twice/batch_norm"]["offset"] == 3).all()
    assert (params["twice/~/linear"]["b"] == 1).all()
    trained = (params, net.apply(params, state, None, x)[1])
    assert_same_tree(
        jinit.init(jax.random.key(1), net, x, rules={"**": jinit.copy_from(trained)}),
        trained,
    )
