import json
import re
import sys

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from matplotlib import pyplot

import jinit
from benchmarks.models import Bottleneck
from jinit._diagnostics.model import TracedModel
from jinit._diagnostics.runs import ModelRuns
from tests.helpers import (
    TOKENS,
    Mlp,
    NnxTransformer,
    Transformer,
    compilations,
    scanned,
)

X = np.random.default_rng(0).normal(size=(64, 128)).astype("f4")


class Layer(nn.Module):
    activation: object = nn.relu

    @nn.compact
    def __call__(self, x, _=None):
        return self.activation(nn.Dense(128)(x)), None


def deep(kernel, bias="zeros", activation=nn.relu, x=X):
    net = scanned(Layer, 30)(activation)
    rules = {"**/kernel": kernel, "**/bias": bias}
    return jinit.diagnose(net, jinit.init(jax.random.key(0), net, x, rules=rules), x)


def column(report, name):
    return [record[name] for record in report.records()]


@pytest.fixture(scope="module")
def xavier():
    return deep(jinit.xavier_normal())


def test_the_numbers_are_those_of_a_pass_by_hand(key):
    net = Mlp(1, 32)
    variables = jinit.init(
        key,
        net,
        X,
        rules={
            "Dense_0/bias": jinit.blocks(
                [jinit.constant(-9), jinit.zeros], sizes=[8, 24]
            )
        },
    )
    report = jinit.diagnose(net, variables, X, loss=lambda y: (y**2).sum() / 2)
    first, head = jax.device_get(
        [variables["params"][name] for name in ("Dense_0", "head")]
    )
    hidden = X @ first["kernel"] + first["bias"]
    output = np.maximum(hidden, 0) @ head["kernel"]
    gradient = output @ head["kernel"].T * (hidden > 0)
    assert column(report, "name") == ["Dense_0", "head"]
    np.testing.assert_allclose(
        column(report, "mean"), [hidden.mean(), output.mean()], rtol=1e-4
    )
    np.testing.assert_allclose(
        column(report, "std"), [hidden.std(), output.std()], rtol=1e-4
    )
    np.testing.assert_allclose(
        column(report, "grad_std"), [gradient.std(), output.std()], rtol=1e-4
    )
    assert column(report, "dead") == [0.25, 0]
    assert json.loads(json.dumps(report.records())) == report.records()


@pytest.mark.slow
def test_xavier_vanishes_and_he_passes(xavier):
    assert not xavier.ok
    first = next(
        record
        for record in xavier.records()
        if record["std"] < min(column(xavier, "std")[0], 1) / 100
    )
    assert 11 <= first["index"] <= 16
    assert f"vanishes at {first['name']}" in xavier.verdict
    assert "he_normal" in xavier.verdict
    assert deep(jinit.he_normal()).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        # Each layer multiplies the std by 8, so from 11 it passes 100 in the third.
        ({"kernel": jinit.normal(1.0)}, r"explodes at Dense_0\[2\]"),
        (
            {"kernel": jinit.normal(10.0)},
            r"(?s)explodes at.*turns NaN or infinite at Dense_0\[(19|20)\]",
        ),
        (
            {"kernel": jinit.normal(1.0), "activation": nn.tanh},
            r"tanh after Dense_0\[0\] saturates",
        ),
        (
            {"kernel": "he_normal", "bias": jinit.constant(-9)},
            r"after Dense_0\[0\]: 100% of its units are dead",
        ),
        ({"kernel": "zeros"}, r"vanishes at Dense_0\[0\]"),
        (
            {
                "kernel": jinit.compat.torch.kaiming_uniform(5**0.5),
                "bias": jinit.normal(0.05),
            },
            "gradient vanishes",
        ),
        (
            {"kernel": "he_normal", "x": np.where(X > 3, np.nan, X)},
            r"NaN or infinite at Dense_0\[0\].*Check the input",
        ),
        (
            {"kernel": "he_normal", "activation": lambda x: jnp.sqrt(x * (x > 0))},
            "gradient turns NaN",
        ),
    ],
)
def test_each_kind_of_trouble(options, message):
    report = deep(**options)
    assert not report.ok
    assert re.search(message, report.verdict), report.verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    "rules",
    [(), jinit.recipes.gpt2(12, residual="**/{out,down}/*"), {"head/*": "zeros"}],
    ids=["flax", "gpt2", "zero_head"],
)
def test_a_pre_norm_transformer_passes(rules, key):
    net = Transformer(depth=12, scan=True)
    report = jinit.diagnose(net, jinit.init(key, net, TOKENS, rules=rules), TOKENS)
    assert report.ok, report.verdict
    assert len(report.records()) == 12 * 8 + 3


@pytest.mark.slow
def test_a_resnet_with_zero_last_norms_passes_and_is_not_changed(key):
    net = nn.Sequential(
        [
            nn.Conv(8, (3, 3)),
            Bottleneck(4, 1),
            Bottleneck(4, 1),
            lambda x: x.mean((1, 2)),
            nn.Dense(10),
        ]
    )
    images = X.reshape(8, 16, 16, 4)
    variables = jinit.init(
        key, net, images, rules=jinit.recipes.resnet(last_norm="**/last_norm/*")
    )
    before = jax.tree.map(np.array, variables)
    report = jinit.diagnose(net, variables, images)
    assert report.ok, report.verdict
    assert column(report, "std").count(0) == 2
    chex.assert_trees_all_equal(variables, before)


@pytest.mark.slow
def test_scanned_and_looped_linen_and_nnx_agree(key):
    net = Transformer(2, 16, scan=True)
    variables = jinit.init(key, net, TOKENS)
    stacked = jinit.diagnose(net, variables["params"], TOKENS)
    assert column(stacked, "name")[:3] == [
        "embed",
        "blocks/norm1[0]",
        "blocks/attn/query[0]",
    ]
    assert column(stacked, "name")[-3:] == ["blocks/down[1]", "norm", "head"]
    params = dict(variables["params"])
    blocks = params.pop("blocks")
    params["blocks"] = [jax.tree.map(lambda x, n=n: x[n], blocks) for n in range(2)]
    for scan, source in ((True, variables), (False, params)):
        model = jinit.init(
            key,
            lambda key, scan=scan: NnxTransformer(key, 2, 16, scan),
            rules={"**": jinit.copy_from(source)},
        )
        report = jinit.diagnose(model, TOKENS)
        for name in ("mean", "std", "grad_std"):
            np.testing.assert_allclose(
                column(report, name), column(stacked, name), rtol=1e-3, atol=1e-6
            )


class Noisy(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x, rngs):
        return self.inner(x + rngs.normal(x.shape))


@pytest.mark.slow
def test_an_nnx_model_keeps_its_state_and_class():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(128, 8, rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    graph, before = nnx.graphdef(model), jax.tree.leaves(model)
    assert column(jinit.diagnose(model, X), "layer") == ["dense", "norm"]
    assert jinit.diagnose(Noisy(model), X, rngs=rngs).ok
    assert nnx.graphdef(model) == graph
    assert all(a is b for a, b in zip(before, jax.tree.leaves(model), strict=True))
    assert rngs.default.count[...] == 5


@pytest.mark.slow
def test_time_steps_are_pooled_and_dropout_needs_no_key(key):
    net = nn.Sequential(
        [
            nn.RNN(nn.OptimizedLSTMCell(8)),
            nn.Dropout(0.5, deterministic=False),
            nn.Dense(2),
        ]
    )
    x = X.reshape(8, 16, 64)
    variables = jinit.init(key, net, x)
    report = jinit.diagnose(net, variables, x)
    states = nn.RNN(nn.OptimizedLSTMCell(8)).apply(
        {"params": variables["params"]["layers_0"]}, x
    )
    assert column(report, "layer") == ["lstm", "dense"]
    assert column(report, "std")[0] == pytest.approx(float(states.std()), rel=1e-4)


@pytest.mark.slow
def test_through_a_warm_jit_cache(key):
    net = nn.jit(scanned(Layer, 3))()
    variables = net.init(key, X)
    net.apply(variables, X, rngs={"params": key}, mutable=nn.DenyList("params"))
    assert column(jinit.diagnose(net, variables, X), "name") == [
        f"Dense_0[{n}]" for n in range(3)
    ]


@pytest.mark.slow
def test_it_needs_no_more_memory_than_a_training_step(key):
    x = np.zeros((4096, 128), "f4")
    for net in (scanned(Layer, 30)(), scanned(nn.remat(Layer), 30)()):
        variables = jinit.init(key, net, x)
        training = jax.jit(
            jax.grad(lambda v, x, net=net: net.apply(v, x)[0].sum())
        ).lower(variables, x)
        traced = TracedModel(net, (variables, x), "", loss=lambda y: y[0].sum())
        ours = jax.jit(ModelRuns(traced).measure).lower(traced.arrays)
        ours, training = (
            each.compile().memory_analysis().temp_size_in_bytes
            for each in (ours, training)
        )
        assert ours <= 1.1 * training


@pytest.mark.slow
def test_tables_and_plots(xavier, key):
    assert len(str(xavier).splitlines()) == 2 + 30 + 1
    assert "<- vanishes" in str(xavier)

    class Odd(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2, kernel_init=jinit.zeros, name="<b>$\\x$")(x)

    odd = jinit.diagnose(Odd(), jinit.init(key, Odd(), X), X)
    assert "&lt;b&gt;" in odd._repr_html_()
    for figure in (
        xavier.plot(),
        odd.plot(),
        jinit.compare({"xavier": xavier, "odd": odd}),
    ):
        figure.canvas.draw()
        assert all(
            axes.get_yscale() == "log" and axes.get_xlabel() and axes.get_ylabel()
            for axes in figure.axes[:2]
        )
        pyplot.close(figure)
    np.testing.assert_allclose(
        figure.axes[0].lines[0].get_ydata(), column(xavier, "std")
    )
    assert [
        text.get_text().split(":")[0]
        for text in figure.axes[0].get_legend().get_texts()
    ] == ["xavier", "odd"]


def test_more_layers_compile_nothing_more(key):
    shallow, deeper = Mlp(3, 32), Mlp(9, 32)
    variables = [
        jinit.init(key, net, X, rules={"**/kernel": "he_normal"})
        for net in (shallow, deeper)
    ]
    assert jinit.diagnose(shallow, variables[0], X).ok
    with compilations() as compiled:
        assert jinit.diagnose(deeper, variables[1], X).ok
    assert not compiled


def test_without_matplotlib(xavier, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install"):
        xavier.plot()


def test_bad_input(key):
    for function in (jinit.diagnose, jinit.lsuv):
        with pytest.raises(TypeError, match=r"forward=.*vmap"):
            function(eqx.nn.Linear(2, 2, key=key), X)
        with pytest.raises(TypeError, match=r"how to run a dict.*forward="):
            function({"w": X}, X)
        with pytest.raises(TypeError, match="needs its variables"):
            function(Mlp(), X)
    with pytest.raises(TypeError, match="one float"):
        jinit.diagnose(Mlp(), jinit.init(key, Mlp(), X), X, loss=lambda y: y)
    with pytest.raises(TypeError, match="by name"):
        jinit.compare([])


def dense(width=32, kernel=None, bias=jinit.zeros):
    return nn.Dense(width, kernel_init=kernel or jinit.he_normal(), bias_init=bias)


def chain(x, depth, activation=nn.relu, **options):
    for _ in range(depth):
        x = activation(dense(**options)(x))
    return x


def verdict_of(forward, x=X, **options):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return forward(x)

    return jinit.diagnose(Net(), jinit.init(jax.random.key(0), Net(), x), x, **options)


def branches(x, last):
    for _ in range(3):
        x = x + last(chain(x, 1))
    return x


SMALL, ZERO = jinit.normal(1e-4), jinit.zeros
# Linen numbers layers as they are built, so the outermost call is Dense_0.
HEALTHY = {
    "zero branches and head": lambda x: dense(2, ZERO)(
        branches(x, lambda h: dense(128, ZERO)(h))
    ),
    "layer scale": lambda x: dense(2)(branches(x, lambda h: 1e-6 * dense(128)(h))),
    "small heads": lambda x: (dense(2, SMALL)(h := chain(x, 1)), dense(2, SMALL)(h)),
    "one value a head": lambda x: (dense(1)(h := chain(x[:1], 1)), dense(1)(h)),
    "rare-class prior": lambda x: (
        nn.sigmoid(dense(2, SMALL, jinit.constant(-6))(h := chain(x, 1))),
        dense(2)(h),
    ),
    "frozen backbone": lambda x: dense(2)(jax.lax.stop_gradient(chain(x, 2))),
    "masked logits": lambda x: jnp.where(np.arange(2) > 0, -np.inf, dense(2)(x)),
    "raw input, then a norm": lambda x: nn.LayerNorm()(dense()(255 * x)),
}
BROKEN = {
    "after Dense_0, the last layer": lambda x: jnp.log(dense()(x)),
    "weights are zero": lambda x: chain(x, 3, kernel=ZERO, bias=jinit.normal(0.1)),
    "Pass a real batch": lambda x: chain(0 * x, 2),
    "at Dense_1 it is exactly zero. Check": lambda x: dense(bias=jinit.normal(1.0))(
        chain(x, 1, nn.hard_tanh, bias=jinit.constant(-20))
    ),
    "at Dense_0 it is exactly zero": lambda x: dense()(chain(x, 1)).round(),
    "signal vanishes at Dense_4": lambda x: dense()(
        nn.LayerNorm()(chain(x, 7, kernel=jinit.normal(0.03)))
    ),
    "gradient vanishes": lambda x: (
        dense()(x),
        chain(x, 12, nn.sigmoid, kernel=jinit.lecun_normal()),
    ),
    "explodes at Dense_2": lambda x: chain(x, 3, kernel=jinit.normal(1.0)),
    "Scale the input": lambda x: chain(1e6 * x, 2),
    "signal vanishes at Dense_0": lambda x: chain(x, 2, kernel=jinit.normal(1e-7)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_what_starts_small_on_purpose_passes(name):
    report = verdict_of(HEALTHY[name])
    assert report.ok, report.verdict


@pytest.mark.parametrize("message", BROKEN)
def test_what_is_broken_is_flagged(message):
    report = verdict_of(BROKEN[message])
    assert not report.ok
    assert re.search(message, report.verdict), report.verdict


def test_sequential_still_sees_which_layers_take_rngs(key):
    model = nnx.Sequential(nnx.Linear(128, 8, rngs=nnx.Rngs(0)), nnx.Dropout(0.5))
    assert jinit.diagnose(model, X, rngs=key).ok
    with pytest.raises(TypeError, match="holds its own state"):
        jinit.diagnose(model, nnx.state(model), X)
