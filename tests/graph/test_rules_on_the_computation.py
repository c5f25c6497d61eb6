"""What `init`, `reinit` and `plan` make of the reading."""

import functools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jinit
from jinit import where
from tests.graph import zoo
from tests.helpers import NnxTransformer, assert_orthonormal, by_path

X, TOKENS = zoo.VECTORS, zoo.TOKENS
D = zoo.D


class FusedAttention(nn.Module):
    heads_first: bool = False

    @nn.compact
    def __call__(self, x, _=None):
        y = nn.Dense(3 * D, name="qkv")(x)
        if self.heads_first:
            q, k, v = jnp.split(y.reshape(*x.shape[:2], 4, -1), 3, -1)
        else:
            q, k, v = (
                each.reshape(*x.shape[:2], 4, -1) for each in jnp.split(y, 3, -1)
            )
        self.sow("intermediates", "projections", (q, k, v))
        return x + nn.Dense(D, name="out")(zoo.attend(q, k, v).reshape(x.shape))


@functools.partial(jax.jit, static_argnums=0)
def projections(net, variables):
    _, state = net.apply({"params": variables["params"]}, X, mutable="intermediates")
    return state["intermediates"]["projections"][0]


@pytest.mark.parametrize("heads_first", [False, True])
def test_a_rule_reaches_one_projection_of_a_fused_kernel(heads_first, key):
    net = FusedAttention(heads_first)
    own = jinit.init(key, net, X)
    rules = [
        (where(projection="key"), jinit.zeros),
        (where(projection="value", role="bias"), jinit.ones),
    ]
    q, k, v = projections(net, jinit.init(key, net, X, rules=rules))
    own_q, _, own_v = projections(net, own)
    np.testing.assert_allclose(q, own_q, atol=1e-5)
    assert not k.any()
    np.testing.assert_allclose(v, own_v + 1, atol=1e-5)

    layers = jinit.describe(net, X)
    blank = jax.tree.map(np.zeros_like, jax.device_get(own))
    rules = [(where(projection="value"), jinit.copy_from(own))]
    q, _, v = projections(net, jinit.reinit(key, blank, rules, layers=layers))
    assert not q.any()
    np.testing.assert_array_equal(v, own_v)


def test_projections_that_are_told_apart_have_their_own_fans(key):
    net = FusedAttention()
    rules = [(where(projection="query", role="kernel"), jinit.orthogonal())]
    variables = jinit.init(key, net, X, rules=rules)
    assert_orthonormal(variables["params"]["qkv"]["kernel"][:, :D])
    plan = jinit.plan(variables, rules, layers=jinit.describe(net, X))
    assert [(p.param.projection, p.fan_out, p.changes) for p in plan["qkv/kernel"]] == [
        ("query", D, True),
        ("key", D, False),
        ("value", D, False),
    ]
    assert "qkv/kernel [key,value]" in str(plan)


def test_true_fans_keep_a_signal_through_hand_written_layers(key):
    def forward(w, x):
        return jnp.einsum("bd,fed->bef", x, w[0]) * jax.nn.sigmoid(x[:, :4, None])

    x = np.random.default_rng(0).standard_normal((64, 96), "f4")
    w = [np.zeros((50, 4, 96), "f4")]
    layers = jinit.describe(w, x, forward=forward)
    for init in (jinit.lecun_normal(), nn.initializers.lecun_normal()):
        (drawn,) = jinit.reinit(key, w, {"0": init}, layers=layers)
        assert np.einsum("bd,fed->bef", x, drawn).std() == pytest.approx(1, rel=0.05)


def test_rules_set_stored_values_and_recipes_effective_ones(key):
    net, inputs, _, _ = zoo.built("gemma")
    by_recipe = by_path(jinit.init(key, net, *inputs, rules=jinit.recipes.bert()))
    by_rule = by_path(jinit.init(key, net, *inputs, rules={"final": jinit.ones}))
    assert (by_recipe["final"] == 0).all()
    assert (by_rule["final"] == 1).all()


class Selective(nn.Module):
    @nn.compact
    def __call__(self, x):
        step = nn.softplus(nn.Dense(D, bias_init=jinit.constant(-4.0), name="dt")(x))
        decay = -jnp.exp(self.param("A_log", jinit.ones, (D, 2)))
        return nn.Dense(1)(jnp.exp(jnp.einsum("btd,dn->btdn", step, decay)).sum(-1))


def test_a_time_step_stays_in_a_stock_layer_too(key):
    rules = [(where(role="bias"), jinit.zeros)]
    assert (
        by_path(jinit.init(key, Selective(), X, rules=rules))["dt/bias"] == -4
    ).all()


@pytest.mark.parametrize("scan", [False, True])
def test_a_constructor_with_inputs(scan, key):
    rules = [(where(residual=True, depth=[1, 2]), jinit.zeros)]
    shape = jax.ShapeDtypeStruct(TOKENS.shape, TOKENS.dtype)
    net = jinit.init(key, NnxTransformer, 2, 8, scan, inputs=(shape,), rules=rules)
    kernels = [
        jax.device_get((block.attn.out.kernel[...], block.down.kernel[...]))
        for block in ([net.blocks] if scan else net.blocks)
    ]
    if scan:
        kernels = zip(*kernels[0], strict=True)
    assert [bool(w.any()) for pair in kernels for w in pair] == [
        True,
        False,
        False,
        True,
    ]


def test_without_rules_the_forward_pass_is_not_traced(key):
    calls = []

    def forward(params, x):
        calls.append(x)
        return x @ params

    def init(key, _):
        return jax.random.normal(key, (D, 2))

    jinit.init(key, init, X, forward=forward)
    assert not calls
    jinit.init(key, init, X, forward=forward, rules=[(where(head=True), jinit.zeros)])
    assert len(calls) == 1


@pytest.mark.parametrize(
    "selector", [where(residual=False), ~where(head=True), where(depth=0) | "**"]
)
def test_a_field_that_was_not_read_is_no_silent_match(selector, key):
    with pytest.raises(ValueError, match=r"only the model's computation.*inputs="):
        jinit.init(key, NnxTransformer, 1, 8, rules=[(selector, jinit.zeros)])


def test_bad_arguments(key):
    with pytest.raises(TypeError, match=r"inputs=\(x,\)"):
        jinit.init(key, NnxTransformer, inputs=TOKENS)
    with pytest.raises(TypeError, match="forward= must be a function"):
        jinit.describe([X], X, forward="apply")
    with pytest.raises(ValueError, match="from 0"):
        where(depth=-1)
    with pytest.raises((TypeError, ValueError), match="residual"):
        where(residual="yes")


def test_a_forward_pass_that_cannot_be_traced_is_an_error():
    params = {"kernel": jnp.ones((D, 2))}
    with pytest.raises(ValueError, match="The cause: TracerArrayConversionError"):
        jinit.describe(params, X, forward=lambda p, x: np.asarray(x) @ p["kernel"])


@pytest.mark.parametrize(
    "forward",
    [lambda w, x: jnp.tanh(x @ w) @ w.T, lambda w, x: x @ jnp.fft.fft(w).real],
)
def test_an_unclear_parameter_is_marked_as_a_guess(forward):
    params = {"w": jnp.ones((D, 2))}
    layers = jinit.describe(params, X, forward=lambda p, x: forward(p["w"], x))
    assert "Inferred" in str(jinit.plan(params, {"w": jinit.zeros}, layers=layers))


def test_the_user_is_believed_first(key):
    net = nn.Sequential([nn.Dense(50), nn.Dense(200)])
    x = jnp.ones((1, 400))
    first = jinit.describe(net, x)["layers_0/kernel"]
    layers = {first.path: first.replace(in_axis=1, residual=True, depth=3)}
    assert (layers[first.path].fan_in, layers[first.path].out_axis) == (50, (0,))
    rules = [(where(depth=3), jinit.lecun_normal()), (where(head=True), jinit.zeros)]
    values = by_path(jinit.init(key, net, x, rules=rules, layers=layers))
    assert values["layers_0/kernel"].std() == pytest.approx(50**-0.5, rel=0.03)
    assert not values["layers_1/kernel"].any()


@pytest.mark.parametrize(
    ("shape", "changes", "fans"),
    [
        ((3, 8, 5), {"in_axis": 1, "batch_axis": 0}, (8, 5)),
        ((3, 8, 5), {"out_axis": -1}, (24, 5)),
        ((3, 8, 5), {"in_axis": 1, "out_axis": 2}, (24, 15)),
        (
            (3, 8, 6),
            {"layer": "conv", "in_axis": 1, "out_axis": 2, "groups": 2},
            (24, 9),
        ),
        ((8, 5), {"role": "embedding"}, (5, 5)),
        ((8, 5), {"in_axis": 1}, (5, 8)),
    ],
)
def test_fans_follow_a_correction(shape, changes, fans):
    param = jinit.describe({"a": jnp.zeros(shape)})["a"].replace(**changes)
    assert (param.fan_in, param.fan_out) == fans
    assert pickle.loads(pickle.dumps(param)) == param


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"role": "kernal"}, "kernel"),
        ({"in_axis": 2}, "axes of the shape"),
        ({"in_axis": 0, "out_axis": -2}, "named twice"),
        ({"depth": -1}, "from 0"),
    ],
)
def test_a_bad_correction(changes, message):
    with pytest.raises(ValueError, match=message):
        jinit.describe({"a": jnp.zeros((8, 5))})["a"].replace(**changes)


def test_rule_files_hold_the_new_fields(tmp_path):
    path = tmp_path / "rules.yaml"
    selector = where(
        projection=("up", "query"), residual=False, depth=range(2), head=True
    )
    jinit.save_rules([(selector, jinit.zeros)], path)
    assert jinit.load_rules(path)[0].selector == selector


def test_describing_leaves_the_model_as_it_was(key):
    rngs = nnx.Rngs(key)
    net = nnx.Sequential(
        nnx.BatchNorm(D, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.Linear(D, 1, rngs=rngs),
    )
    before = jax.tree.leaves(nnx.state(net))
    assert jinit.describe(net, X)["layers/2/kernel"].head
    assert all(
        a is b for a, b in zip(before, jax.tree.leaves(nnx.state(net)), strict=True)
    )
