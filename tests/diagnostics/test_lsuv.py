import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from scipy import integrate, optimize, stats

import jinit
from tests.helpers import TOKENS, Mlp, NnxTransformer, Tied, by_path, compilations

X = np.random.default_rng(0).normal(size=(64, 16)).astype("f4")


def output_stds(net, variables, x):
    _, seen = net.apply(variables, x, capture_intermediates=True)
    return {
        name: float(each["__call__"][0].std())
        for name, each in seen["intermediates"].items()
        if name != "__call__"
    }


@pytest.mark.slow
def test_every_layer_reaches_unit_variance_with_one_program(key, capsys):
    net = Mlp(12, kernel_init=jinit.normal(0.01))
    variables = jinit.init(key, net, X)
    with compilations() as compiled:
        rescaled = jinit.lsuv(net, variables, X, progress=True)
    assert len(compiled) <= 6
    assert "100%" in capsys.readouterr().err
    np.testing.assert_allclose(
        list(output_stds(net, rescaled, X).values()), 1, atol=0.1
    )
    assert output_stds(net, variables, X)["head"] < 1e-10


@pytest.mark.slow
def test_convolutions_with_biases_in_bfloat16_and_skip(key):
    options = {
        "bias_init": jinit.normal(0.5),
        "kernel_init": jinit.normal(3.0),
        "param_dtype": "bfloat16",
    }
    net = nn.Sequential(
        [
            nn.Conv(8, (3,), **options),
            nn.tanh,
            nn.ConvTranspose(8, (2,), (2,), **options),
            nn.Dense(2, **options),
        ]
    )
    x = X.reshape(8, 32, 4)
    before = jinit.init(key, net, x)
    after = jinit.lsuv(net, before, x, skip="layers_3/*")
    stds = output_stds(net, after, x)
    np.testing.assert_allclose([stds["layers_0"], stds["layers_2"]], 1, atol=0.1)
    assert (
        after["params"]["layers_3"]["kernel"] is before["params"]["layers_3"]["kernel"]
    )
    assert after["params"]["layers_0"]["kernel"].dtype == "bfloat16"
    with pytest.raises(ValueError, match="skip= matches no parameter"):
        jinit.lsuv(net, before, x, skip="head/*")


@pytest.mark.slow
def test_each_layer_of_an_nnx_stack(key):
    model = jinit.init(
        key,
        lambda key: NnxTransformer(key, 3, 16, scan=True),
        rules=jinit.recipes.bert(),
    )
    rescaled = jinit.lsuv(
        model, TOKENS, skip=lambda part: part.index == 1 and "down" in part.path
    )
    for record in jinit.diagnose(rescaled, TOKENS).records():
        if record["layer"] in ("dense", "attention"):
            assert (abs(record["std"] - 1) < 0.1) == (
                record["name"] != "blocks/down[1]"
            )
    assert by_path(model)["head/kernel"].std() == pytest.approx(0.02, rel=0.1)


def test_layers_that_cannot_be_fixed_are_refused_unless_skipped(key):
    net = Mlp(2)
    variables = jinit.init(
        key, net, X, rules={"Dense_0/bias": jinit.normal(5.0), "head/kernel": "zeros"}
    )
    with pytest.raises(
        ValueError,
        match=r"(?s)Dense_0: its std stays.*bias.*head: its output is constant",
    ) as refusal:
        jinit.lsuv(net, variables, X)
    skip = ["Dense_0/kernel", "head/kernel"]
    assert f"skip={skip}" in str(refusal.value)
    rescaled = jinit.lsuv(net, variables, X, skip=skip)
    np.testing.assert_array_equal(
        *(by_path(each)["Dense_0/kernel"] for each in (rescaled, variables))
    )
    assert output_stds(net, rescaled, X)["Dense_1"] == pytest.approx(1, abs=0.1)

    class Model(Tied):
        def __call__(self, tokens):
            return self.head(self.embed(tokens))

    with pytest.raises(ValueError, match=r"(?s)head.*shared.*skip=\['head/kernel'\]"):
        jinit.lsuv(Model(key), TOKENS)
    rescaled = jinit.lsuv(Model(key), TOKENS, skip="head/kernel")
    np.testing.assert_array_equal(
        rescaled.embed.embedding[...], Model(key).embed.embedding[...]
    )


@pytest.mark.parametrize(
    ("activation", "bias_variance", "expected"),
    [
        ("tanh", 0.05, 1.7610),
        ("tanh", 2.01e-5, 1.05),
        ("tanh", 0, 1),
        ("relu", 0.1, 2),
        ("linear", 0, 1),
        (lambda x: nnx.leaky_relu(x, 0.5), 0, 1.6),
    ],
)
def test_known_critical_points(activation, bias_variance, expected):
    assert jinit.critical_point(activation, bias_variance) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.slow
def test_a_critical_point_against_scipy():
    weight_variance = jinit.critical_point(jax.nn.sigmoid, 0.3)

    def expectation(f, q):
        return integrate.quad(
            lambda z: f(q**0.5 * z) ** 2 * stats.norm.pdf(z), -10, 10, points=[0]
        )[0]

    q = optimize.brentq(
        lambda q: weight_variance * expectation(stats.logistic.cdf, q) + 0.3 - q,
        0.1,
        1000,
    )
    assert weight_variance * expectation(stats.logistic.pdf, q) == pytest.approx(
        1, rel=1e-5
    )
    with pytest.raises(ValueError, match="no edge of chaos"):
        jinit.critical_point("softplus", 0.1)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_an_unstable_critical_point_is_refused(activation):
    with pytest.raises(ValueError, match=r"variance of 4, is unstable.*jinit\.gain"):
        jinit.critical_point(activation, 0)


@pytest.mark.parametrize("stddev", [1e-3, 1e-7])
def test_a_small_kernel_beside_a_bias(stddev, key):
    net = nn.Dense(16, kernel_init=jinit.normal(stddev), bias_init=jinit.uniform(2.0))
    assert net.apply(
        jinit.lsuv(net, jinit.init(key, net, X), X), X
    ).std() == pytest.approx(1, abs=0.1)


def test_a_kernel_that_is_used_directly_is_rescaled_and_an_unused_one_named():
    class Direct(nnx.Module):
        def __init__(self):
            self.a, self.b, self.c = (
                nnx.Linear(16, 16, rngs=nnx.Rngs(seed)) for seed in range(3)
            )

        def __call__(self, x):
            return 5 * self.a(x) @ self.b.kernel[...]

    with pytest.raises(ValueError, match="c/kernel: no layer's output"):
        jinit.lsuv(Direct(), X)
    assert jinit.lsuv(Direct(), X, skip="c/*")(X).std() == pytest.approx(1, abs=0.1)


def test_a_kernel_that_is_used_twice_is_scaled_for_its_first_use():
    def forward(p, x):
        return x @ p["w"], 5 * x @ p["w"]

    rescaled = jinit.lsuv({"w": X[:16]}, X, forward=forward)
    assert (X @ rescaled["w"]).std() == pytest.approx(1, abs=0.1)
