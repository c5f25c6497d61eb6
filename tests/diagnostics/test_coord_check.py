import re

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
from jinit import recipes
from tests.helpers import Mlp

X = np.random.default_rng(0).normal(size=(32, 12)).astype("f4")
Y = np.random.default_rng(1).integers(10, size=32)


def loss(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, Y).mean()


def weights(width):
    rng, sizes = np.random.default_rng(width), [(12, width), (width, 10)]
    return [(rng.normal(size=size) / size[0] ** 0.5).astype("f4") for size in sizes]


def forward(params, x):
    return jnp.tanh(x @ params[0]) @ params[1]


def in_linen(params):
    layers = [nn.Dense(w.shape[1], use_bias=False) for w in params]
    kernels = {f"layers_{2 * n}": {"kernel": w} for n, w in enumerate(params)}
    return nn.Sequential([layers[0], jnp.tanh, layers[1]]), {"params": kernels}


def in_nnx(params):
    a, b = (nnx.Linear(*w.shape, use_bias=False, rngs=nnx.Rngs(0)) for w in params)
    a.kernel[...], b.kernel[...] = params
    return nnx.Sequential(a, jnp.tanh, b), None


def in_nnx_with_a_state(params):
    blank, _ = in_nnx([0 * w for w in params])
    return blank, nnx.state(in_nnx(params)[0])


def in_equinox(params):
    key = jax.random.key(0)
    net = eqx.nn.MLP(
        12, 10, len(params[1]), 1, jnp.tanh, lambda x: x, False, False, key=key
    )
    stored = [jnp.asarray(w.T) for w in params]
    net = eqx.tree_at(lambda net: [each.weight for each in net.layers], net, stored)
    return lambda net, x: jax.vmap(net)(x), net


def in_haiku(params):
    def net(x):
        x = jnp.tanh(hk.Linear(len(params[1]), with_bias=False, name="a")(x))
        return hk.Linear(10, with_bias=False, name="b")(x)

    stored = {"a": {"w": params[0]}, "b": {"w": params[1]}}
    return hk.without_apply_rng(hk.transform(net)), stored


def in_list(params):
    return forward, params


def changes_by_hand(params):
    """Two steps of SGD, derived on paper."""
    a, b = params
    for _ in range(2):
        hidden = np.tanh(X @ a)
        odds = np.exp(hidden @ b)
        error = (odds / odds.sum(1, keepdims=True) - np.eye(10)[Y]) / len(Y)
        a, b = a - X.T @ (error @ b.T * (1 - hidden**2)), b - hidden.T @ error
    moved = X @ (a - params[0]), np.tanh(X @ a) @ b - np.tanh(X @ params[0]) @ params[1]
    return [np.sqrt(np.mean(each**2)) for each in moved]


@pytest.mark.parametrize(
    "library", [in_linen, in_nnx, in_nnx_with_a_state, in_equinox, in_haiku, in_list]
)
def test_it_measures_what_training_does_in_every_library(library):
    def build(width):
        return *library(weights(width)), optax.sgd(1.0)

    report = jinit.coord_check(build, np.array([32, 8]), X, loss=loss, steps=2)
    expected = np.array([changes_by_hand(weights(width)) for width in (8, 32)]).T
    measured = [list(row["changes"].values()) for row in report.records()]
    np.testing.assert_allclose(measured, expected, rtol=1e-4)
    slopes = np.log(expected[:, 1] / expected[:, 0]) / np.log(4)
    np.testing.assert_allclose(list(report.slopes.values()), slopes, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "forgotten", "faults"),
    [
        ("adam", None, [None, None, None]),
        ("sgd", None, [None, None, None]),
        ("adam", "readout", [None, None, "grows"]),
        ("adam", "rates", [None, "grows", "grows"]),
        ("sgd", "rates", ["shrinks", None, "shrinks"]),
    ],
)
def test_it_passes_mup_and_names_what_is_forgotten(optimizer, forgotten, faults, key):
    base = jinit.describe(Mlp(2, 128), X)

    def build(width):
        net = Mlp(2, width)
        rules = recipes.mup(base, check_readout=False)
        variables = jinit.init(key, net, X, rules=rules)
        scales = recipes.mup_multipliers(variables, base, optimizer=optimizer)
        factor = 1 if forgotten == "readout" else scales.readout
        chain = [getattr(optax, optimizer)(1e-4), *[scales] * (forgotten != "rates")]
        # A factor on the logits is as good as one on the head's input.
        return lambda v, x: factor * net.apply(v, x), variables, optax.chain(*chain)

    report = jinit.coord_check(build, [128, 1024], X, loss=loss)
    assert [row["fault"] for row in report.records()] == faults, report
    assert report.ok == (forgotten is None)
    for name, fault in zip(("Dense_0", "Dense_1", "head"), faults, strict=True):
        assert (name in report.verdict) == (fault is not None)


@pytest.mark.slow
@pytest.mark.parametrize(("power", "fault"), [(1, None), (0.5, "grows")])
def test_attention_logits_show_their_factor(power, fault):
    def build(width):
        shapes, rng = [(12, width)] * 3 + [(width, 10)], np.random.default_rng(0)

        def attend(params, x):
            q, k, v = (x @ each for each in params[:3])
            return jax.nn.softmax(q @ k.T / width**power) @ v @ params[3] / width

        params = [0.3 * rng.normal(size=shape).astype("f4") for shape in shapes]
        return attend, params, optax.adam(1e-3)

    rows = jinit.coord_check(build, [256, 2048], X, loss=loss).records()
    (logits,) = (row for row in rows if row["name"] == "attention logits 0")
    assert logits["fault"] == fault
    assert logits["slope"] == pytest.approx(1 - power, abs=0.2)


class Stack(nnx.Module):
    def __init__(self, width):
        first, last = map(jnp.asarray, weights(width))
        self.first, self.last = nnx.Param(first), nnx.Param(last)
        self.stack = nnx.Param(jnp.asarray([np.eye(width, dtype="f4")] * 2))

    def __call__(self, x):
        def step(x, kernel):
            return jnp.tanh(x @ kernel), None

        x, _ = jax.lax.scan(step, x @ self.first[...], self.stack[...])
        return x @ self.last[...]


@pytest.mark.slow
def test_each_layer_of_a_stack_and_an_nnx_optimizer():
    models = {width: Stack(width) for width in (32, 256)}

    def build(width):
        model = models[width]
        return model, None, nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)

    report = jinit.coord_check(build, models, X, loss=loss)
    assert report.slopes["stack[0]"] > 0.5 < report.slopes["stack[1]"]
    assert abs(report.slopes["first"]) < 0.1
    assert "<- grows" in str(report)
    assert len(report.plot().axes[0].lines) == len(report.slopes)
    assert (models[32].last[...] == weights(32)[1]).all()


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (optax.sgd(0.0), "0, 1 did not change"),
        (optax.sgd(np.inf), "not finite"),
        (
            optax.multi_transform(
                {"frozen": optax.set_to_zero(), "sign": optax.scale_by_sign()},
                ["frozen", "sign"],
            ),
            "grows with the width in 1.*\n.* of 0 did not change",
        ),
    ],
)
def test_layers_without_a_slope_are_said(optimizer, words):
    report = jinit.coord_check(
        lambda width: (forward, weights(width), optimizer), [8, 64], X, loss=loss
    )
    assert not report.ok
    assert re.search(words, report.verdict)
    assert np.isnan(report.slopes["0"])
    report.plot().canvas.draw()


@pytest.mark.slow
def test_bad_arguments():
    def check(build=None, widths=(4, 8), **options):
        build = build or (lambda width: (forward, weights(width), optax.sgd(1.0)))
        return jinit.coord_check(build, widths, X, **{"loss": loss} | options)

    def deeper(width):
        net = Mlp(width // 4)
        return net, jinit.init(jax.random.key(0), net, X), optax.sgd(1.0)

    for error, words, arguments in [
        (ValueError, "two or more", {"widths": [8, 8]}),
        (ValueError, "two or more", {"widths": 8}),
        (ValueError, "steps must", {"steps": 0}),
        (TypeError, "one float", {"loss": lambda y: y}),
        (TypeError, "must return", {"build": lambda w: (forward, weights(w))}),
        (TypeError, "Optax", {"build": lambda w: (forward, weights(w), 1e-3)}),
        (ValueError, "'Dense_1' is only in one", {"build": deeper}),
        (ValueError, "one size", {"build": lambda w: deeper(4)}),
    ]:
        with pytest.raises(error, match=words):
            check(**arguments)


class Normed(nn.Module):
    """Its head sees a large change in its input, much of which it lets fade."""

    width: int

    @nn.compact
    def __call__(self, tokens):
        def dense(name, x, times=1):
            return nn.Dense(times * self.width, name=name)(x)

        x = nn.Embed(50, self.width, name="embed")(tokens)
        for n in range(2):
            qkv = dense(f"qkv{n}", nn.RMSNorm()(x), 3).reshape(*tokens.shape, 12, -1)
            q, k, v = jnp.split(qkv, 3, 2)
            mixed = jax.nn.dot_product_attention(q, k, v, scale=16 / self.width)
            x += dense(f"o{n}", mixed.reshape(x.shape))
            x += dense(f"d{n}", nn.gelu(dense(f"u{n}", nn.RMSNorm()(x))))
        x = 64 / self.width * nn.RMSNorm(name="final")(x)
        return nn.Dense(50, name="head", use_bias=False)(x)


@pytest.mark.slow
@pytest.mark.parametrize(("power", "fault"), [(0, None), (1, "shrinks")])
def test_a_head_may_fade_unless_its_own_update_does(power, fault):
    tokens, targets = np.random.default_rng(0).integers(50, size=(2, 8, 16))
    base = jinit.describe(Normed(64), tokens)

    def build(width):
        net = Normed(width)
        variables = jinit.init(jax.random.key(0), net, tokens, rules=recipes.mup(base))
        rates = recipes.mup_multipliers(variables, base).learning_rate
        rates["params"]["head"]["kernel"] *= (64 / width) ** power
        scale = optax.stateless(lambda u, _: jax.tree.map(jnp.multiply, u, rates))
        return net, variables, optax.chain(optax.adam(1e-3), scale)

    def cross_entropy(logits):
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    report = jinit.coord_check(build, [64, 512], tokens, loss=cross_entropy)
    assert -0.75 < report.slopes["head"] < -0.25
    assert report.records()[-1]["fault"] == fault, report
    assert report.ok == (fault is None), report
