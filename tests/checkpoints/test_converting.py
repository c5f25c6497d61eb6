"""Each of PyTorch's layers, loaded into each library, computes what it did there."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from tests.checkpoints.helpers import KEY, rules_for, saved, tensors
from tests.checkpoints.torch_layers import LAYERS, recurrent

NAME = "layer"
ZEROS = np.zeros(4, "f4")


def call(layer, x):
    return layer(x)


def linen(make, run=call):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return run(make(name=NAME), x)

    return lambda rules, x: jax.jit(Net().apply)(
        jinit.init(KEY, Net(), x, rules=rules), x
    )


def built(make, run=call):
    def load_and_run(rules, x):
        model = jinit.init(KEY, lambda key: {NAME: make(key)}, rules=rules)
        return jax.jit(lambda: run(model[NAME], jnp.asarray(x)))()

    return load_and_run


def in_nnx(cls, *args, run=call, **kwargs):
    return built(lambda key: cls(*args, **kwargs, rngs=nnx.Rngs(key)), run)


def in_equinox(cls, *args, run=call, **kwargs):
    return built(lambda key: cls(*args, **kwargs, key=key), run)


def in_linen(cls, *args, run=call, **kwargs):
    return linen(lambda name: cls(*args, **kwargs, name=name), run)


def in_haiku(cls, *args, run=call, **kwargs):
    net = hk.transform(lambda x: run(cls(*args, **kwargs, name=NAME), x))
    return lambda rules, x: jax.jit(net.apply)(
        jinit.init(KEY, net.init, x, rules=rules), None, x
    )


def channels_first(layer, x):
    return layer(x.transpose(2, 0, 1)).transpose(1, 2, 0)


def steps(step, state=(ZEROS, ZEROS)):
    """Runs a cell. `step` gives its new state and its output."""

    def run(cell, xs):
        carry, outputs = state, []
        for x in xs:
            carry, output = step(cell, carry, x)
            outputs.append(output)
        return jnp.stack(outputs)

    return run


flax_lstm = steps(lambda cell, carry, x: cell(carry, x))
flax_gru = steps(lambda cell, carry, x: cell(carry, x), ZEROS)
equinox_lstm = steps(lambda cell, carry, x: (new := cell(x, carry), new[0]))
equinox_gru = steps(lambda cell, carry, x: (cell(x, carry),) * 2, ZEROS)
haiku_lstm = steps(lambda cell, c, x: cell(x, c)[::-1], hk.LSTMState(ZEROS, ZEROS))
haiku_rnn = steps(lambda cell, carry, x: cell(x, carry)[::-1], ZEROS)


def thrice(layer, x):
    return layer(x, x, x)


def equinox_batch_norm(mode):
    def load_and_run(rules, x):
        def make(key):
            return {NAME: eqx.nn.BatchNorm(4, "batch", inference=True, mode=mode)}

        model, state = jinit.init(KEY, eqx.nn.make_with_state(make), rules=rules)
        return model[NAME](x, state)[0]

    return load_and_run


def haiku_batch_norm(rules, x):
    def forward(x, is_training):
        return hk.BatchNorm(True, True, 0.99, name=NAME)(x, is_training)

    net = hk.transform_with_state(forward)
    params, state = jinit.init(
        KEY, lambda k, x: net.init(k, x, True), x[None], rules=rules
    )
    # One more batch moves a trained average by a hundredth, and does not replace it.
    _, later = net.apply(params, state, None, x[None], True)
    old, new = (each[f"{NAME}/~/mean_ema"]["average"] for each in (state, later))
    np.testing.assert_allclose(new, 0.99 * old + 0.01 * x, atol=1e-6)
    return net.apply(params, state, None, x[None], False)[0][0]


class DeepLstm(nnx.Module):
    def __init__(self, rngs):
        def one_way():
            return nnx.RNN(nnx.OptimizedLSTMCell(4, 2, rngs=rngs), rngs=False)

        self.layers = nnx.List(
            nnx.Bidirectional(one_way(), one_way(), rngs=False) for _ in range(2)
        )

    def __call__(self, x):
        zeros = (jnp.zeros(2),) * 2
        for layer in self.layers:
            run = steps(lambda cell, carry, x: cell(carry, x), zeros)
            forward = run(layer.forward_rnn.cell, x)
            x = jnp.hstack([forward, run(layer.backward_rnn.cell, x[::-1])[::-1]])
        return x


class HandWritten(nn.Module):
    """Attention whose q, k and v are one einsum, stored head by head."""

    @nn.compact
    def __call__(self, x):
        qkv = nn.DenseGeneral((2, 6), name="qkv")(x).reshape(3, 2, 3, 2)
        mixed = nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2])
        out = self.param("wo", nn.initializers.zeros, (2, 4, 2))
        bias = self.param("bo", nn.initializers.zeros, (4,))
        return jnp.einsum("qhd,hod->qo", mixed, out) + bias


class LaxTransposed(nn.Module):
    flips: bool

    @nn.compact
    def __call__(self, x):
        kernel = self.param("kernel", nn.initializers.zeros, (4, 4, 4, 4))
        y = jax.lax.conv_transpose(
            x[None], kernel, (2, 2), "VALID", transpose_kernel=self.flips
        )
        return y[0] + self.param("bias", nn.initializers.zeros, (4,))


BIASES = {f"use_{each}_bias": True for each in ("query", "key", "value", "output")}
VALID = {"padding": "VALID"}
TARGETS = {
    "linear": {
        "linen": in_linen(nn.Dense, 4),
        "general": in_linen(nn.DenseGeneral, (2, 2), run=lambda f, x: f(x).ravel()),
        "einsum": in_linen(nn.Einsum, (4, 4), "i,oi->o"),
        "nnx": in_nnx(nnx.Linear, 4, 4),
        "as a convolution": in_nnx(
            nnx.Conv, 4, 4, (1,), run=lambda f, x: f(x[None])[0]
        ),
        "equinox": in_equinox(eqx.nn.Linear, 4, 4),
        "haiku": in_haiku(hk.Linear, 4),
    },
    "embedding": {
        "linen": in_linen(nn.Embed, 4, 4),
        "nnx": in_nnx(nnx.Embed, 4, 4),
        "equinox": in_equinox(eqx.nn.Embedding, 4, 4, run=lambda f, x: jax.vmap(f)(x)),
        "haiku": in_haiku(hk.Embed, 4, 4),
    },
    "conv": {
        "linen": in_linen(nn.Conv, 4, (4, 4), **VALID),
        "nnx": in_nnx(nnx.Conv, 4, 4, (4, 4), **VALID),
        "equinox": in_equinox(eqx.nn.Conv2d, 4, 4, 4, run=channels_first),
        "haiku": in_haiku(hk.Conv2D, 4, 4, **VALID),
    },
    "grouped": {
        "linen": in_linen(nn.Conv, 4, (2, 2), feature_group_count=2, **VALID),
        "equinox": in_equinox(eqx.nn.Conv2d, 4, 4, 2, groups=2, run=channels_first),
        "haiku": in_haiku(hk.Conv2D, 4, 2, feature_group_count=2, **VALID),
    },
    "transposed": {
        "linen": in_linen(nn.ConvTranspose, 4, (4, 4), (2, 2), **VALID),
        "transpose_kernel": in_linen(
            nn.ConvTranspose, 4, (4, 4), (2, 2), transpose_kernel=True, **VALID
        ),
        "lax": in_linen(LaxTransposed, False),
        "lax, transpose_kernel": in_linen(LaxTransposed, True),
        "dilated input": in_linen(nn.Conv, 4, (4, 4), padding=3, input_dilation=2),
        "nnx": in_nnx(nnx.ConvTranspose, 4, 4, (4, 4), (2, 2), **VALID),
        "equinox": in_equinox(eqx.nn.ConvTranspose2d, 4, 4, 4, 2, run=channels_first),
        "haiku": in_haiku(hk.Conv2DTranspose, 4, 4, 2, **VALID),
    },
    "grouped transposed": {
        "equinox": in_equinox(
            eqx.nn.ConvTranspose2d, 4, 4, 4, 2, groups=2, run=channels_first
        ),
    },
    "layer norm": {
        "linen": in_linen(nn.LayerNorm, 1e-5),
        "nnx": in_nnx(nnx.LayerNorm, 4, epsilon=1e-5),
        "equinox": built(lambda key: eqx.nn.LayerNorm(4)),
        "haiku": in_haiku(hk.LayerNorm, -1, True, True),
    },
    "batch norm": {
        "linen": in_linen(nn.BatchNorm, True),
        "nnx": in_nnx(nnx.BatchNorm, 4, use_running_average=True),
        "equinox": equinox_batch_norm("ema"),
        "equinox, by batch": equinox_batch_norm("batch"),
        "haiku": haiku_batch_norm,
    },
    "attention": {
        "linen": in_linen(nn.MultiHeadAttention, 2),
        "nnx": in_nnx(nnx.MultiHeadAttention, 2, 4, decode=False),
        "equinox": in_equinox(eqx.nn.MultiheadAttention, 2, 4, **BIASES, run=thrice),
        "haiku": in_haiku(hk.MultiHeadAttention, 2, 2, w_init=jnp.zeros, run=thrice),
        "hand-written": in_linen(HandWritten),
    },
    "lstm": {
        "linen": in_linen(nn.LSTMCell, 4, run=flax_lstm),
        "optimized": in_linen(nn.OptimizedLSTMCell, 4, run=flax_lstm),
        "nnx": in_nnx(nnx.LSTMCell, 4, 4, run=flax_lstm),
        "nnx optimized": in_nnx(nnx.OptimizedLSTMCell, 4, 4, run=flax_lstm),
        "haiku": in_haiku(hk.LSTM, 4, run=haiku_lstm),
    },
    "lstm cell": {"equinox": in_equinox(eqx.nn.LSTMCell, 4, 4, run=equinox_lstm)},
    "gru": {
        "linen": in_linen(nn.GRUCell, 4, run=flax_gru),
        "equinox": in_equinox(eqx.nn.GRUCell, 4, 4, run=equinox_gru),
    },
    "rnn": {"linen": in_linen(nn.SimpleCell, 4, run=flax_gru)},
    "relu rnn": {"haiku": in_haiku(hk.VanillaRNN, 4, run=haiku_rnn)},
}


def named(values):
    return {f"{NAME}.{name}": tensor for name, tensor in values.items()}


@pytest.mark.parametrize(
    ("kind", "target"), [(kind, name) for kind, own in TARGETS.items() for name in own]
)
def test_a_layer_keeps_its_function(kind, target, tmp_path):
    layer = LAYERS[kind]
    values = named(layer.tensors) | {f"{NAME}.num_batches_tracked": np.array(7)}
    output = TARGETS[kind][target](rules_for(saved(tmp_path, values)), layer.x)
    np.testing.assert_allclose(output, layer.expected, atol=2e-5)


@pytest.mark.parametrize("kind", LAYERS)
def test_the_references_are_pytorchs(kind):
    torch = pytest.importorskip("torch")
    layer = LAYERS[kind]
    module = eval(layer.in_torch, dict(vars(torch.nn))).eval()
    state = {name: torch.tensor(each) for name, each in layer.tensors.items()}
    module.load_state_dict({**module.state_dict(), **state})
    x = torch.tensor(layer.x)
    if kind == "lstm cell":
        y = module(x[2], module(x[1], module(x[0])))[0]
    elif kind == "attention":
        y = module(x, x, x)
    elif x.ndim == 3:
        y = module(x.permute(2, 0, 1)).permute(1, 2, 0)
    else:
        y = module(x[None])[0] if kind == "batch norm" else module(x)
    y = (y[0] if isinstance(y, tuple) else y).detach().numpy()
    expected = layer.expected[-1] if kind == "lstm cell" else layer.expected
    np.testing.assert_allclose(y, expected, atol=2e-5)
    if kind in TARGETS:
        load_and_run = next(iter(TARGETS[kind].values()))
        output = load_and_run(rules_for(named(module.state_dict())), layer.x)
        np.testing.assert_allclose(output, layer.expected, atol=2e-5)


def test_packed_attention_keeps_its_function_when_renamed_as_a_whole():
    layer = LAYERS["attention"]
    rename = {"in_proj_weight": "qkv/kernel", "in_proj_bias": "qkv/bias"}
    rules = rules_for(named(layer.tensors), rename=rename)

    class Stock(nn.Module):
        @nn.compact
        def __call__(self, x):
            qkv = nn.DenseGeneral((2, 3, 2), name="qkv")(x)
            mixed = nn.dot_product_attention(*(qkv[:, :, n] for n in (1, 0, 2)))
            return nn.DenseGeneral(4, (-2, -1), name="out_proj")(mixed)

    output = in_linen(Stock)(rules, layer.x)
    np.testing.assert_allclose(output, layer.expected, atol=2e-5)


def test_layers_and_directions_of_an_lstm():
    layer = LAYERS["deep lstm"]
    rules = rules_for(named(layer.tensors), rename={NAME: f"{NAME}/layers"})
    np.testing.assert_allclose(
        in_nnx(DeepLstm)(rules, layer.x), layer.expected, atol=2e-5
    )


def test_a_gru_without_a_second_bias_takes_only_zeros():
    layer, load_and_run = LAYERS["gru"], in_nnx(nnx.GRUCell, 4, 4, run=flax_gru)
    values = layer.tensors
    with pytest.raises(ValueError, match="second bias in its n gate"):
        load_and_run(rules_for(named(values)), layer.x)
    values["bias_hh_l0"][8:] = 0
    expected = recurrent("gru", values, layer.x, "_l0")
    output = load_and_run(rules_for(named(values)), layer.x)
    np.testing.assert_allclose(output, expected, atol=2e-5)


def test_haikus_gru_computes_something_else():
    layer = LAYERS["gru"]
    with pytest.raises(ValueError, match="resets its state before"):
        in_haiku(hk.GRU, 4, run=haiku_rnn)(rules_for(named(layer.tensors)), layer.x)


@pytest.mark.parametrize("library", ["linen", "equinox"])
@pytest.mark.parametrize(("kind", "axes"), [("linear", (1, 0)), ("conv", (2, 3, 1, 0))])
def test_flaxs_layout(kind, axes, library):
    layer = LAYERS[kind]
    values = {
        "kernel": layer.tensors["weight"].transpose(axes),
        "bias": layer.tensors["bias"],
    }
    output = TARGETS[kind][library](rules_for(named(values), "flax"), layer.x)
    np.testing.assert_allclose(output, layer.expected, atol=2e-5)


def test_old_names_of_a_norm():
    layer = LAYERS["layer norm"]
    values = dict(zip(("gamma", "beta"), layer.tensors.values(), strict=True))
    output = TARGETS["layer norm"]["nnx"](rules_for(named(values)), layer.x)
    np.testing.assert_allclose(output, layer.expected, atol=2e-5)


def test_convert_runs_first_as_for_a_linear_layer_after_a_flatten(tmp_path):
    values, image = tensors({"fc.weight": (2, 12)}), tensors({"x": (3, 2, 2)})["x"]

    def channels_last(weight):
        return weight.reshape(2, 3, 4).swapaxes(1, 2).reshape(2, 12)

    rules = rules_for(saved(tmp_path, values), convert={"fc.*": channels_last})
    loaded = jinit.reinit(KEY, {"fc": {"kernel": np.zeros((12, 2), "f4")}}, rules)
    np.testing.assert_allclose(
        image.transpose(1, 2, 0).ravel() @ loaded["fc"]["kernel"],
        values["fc.weight"] @ image.ravel(),
        atol=1e-5,
    )
    with pytest.raises(ValueError, match=r"matches no tensor.*'fc\.weight'"):
        rules_for(values, convert={"head.weight": channels_last})


@pytest.mark.parametrize("theirs", ["f2", "f4", "f8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("ours", ["f4", ml_dtypes.bfloat16])
def test_dtypes(theirs, ours, tmp_path):
    weight = tensors({"w": (3, 2)})["w"].astype(theirs)
    rules = rules_for(saved(tmp_path, {"weight": weight}))
    loaded = jinit.reinit(KEY, {"kernel": np.zeros((2, 3), ours)}, rules)["kernel"]
    np.testing.assert_array_equal(loaded, weight.T.astype(ours), strict=True)


def test_pytorchs_bfloat16_and_strided_tensors():
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.arange(12.0).reshape(2, 6).bfloat16().T[::2])
    loaded = jinit.reinit(
        KEY, {"kernel": np.zeros((2, 3), "f4")}, rules_for({"weight": weight})
    )
    np.testing.assert_array_equal(loaded["kernel"], weight.detach().float().numpy().T)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1e6, 0], "f2"),
        ([1e6, np.nan], "f2"),
        ([-1e6, np.inf], "f2"),
        ([1e300, 0], "f4"),
    ],
)
def test_values_beyond_our_range_are_an_error(values, dtype, tmp_path):
    source, model = {"bias": np.array(values)}, {"bias": np.zeros(2, dtype)}
    file = rules_for(saved(tmp_path, source))
    for rules in (file, rules_for(source), {"**": jinit.copy_from(source)}):
        with pytest.raises(ValueError, match=r"bias.*beyond the range"):
            jinit.reinit(KEY, model, rules)


def test_what_is_not_finite_stays_so():
    source = {"bias": np.array([np.nan, -np.inf, 1])}
    loaded = jinit.reinit(KEY, {"bias": np.zeros(3, "f2")}, rules_for(source))
    np.testing.assert_array_equal(loaded["bias"], source["bias"])


def test_a_quantized_kernel_comes_with_its_scale():
    weight, scale = np.arange(4, dtype="i1").reshape(2, 2), np.array([2, 3], "f4")
    ours = {"fc": {"kernel": np.zeros((2, 2), "i1"), "scale": np.zeros(2, "f4")}}
    tree = {"fc": {"kernel": weight.T, "scale": scale}}
    for rules in (
        rules_for({"fc.weight": weight, "fc.scale": scale}),
        {"**": jinit.copy_from(tree)},
    ):
        loaded = jinit.plan(ours, rules).apply(KEY, ours)
        np.testing.assert_array_equal(loaded["fc"]["kernel"], weight.T, strict=True)
        np.testing.assert_array_equal(loaded["fc"]["scale"], scale)


def test_a_square_matrix_of_unknown_use_is_not_guessed():
    class Net(nnx.Module):
        def __init__(self):
            self.mixer = nnx.Param(jnp.zeros((3, 3)))

        def __call__(self, x):
            return x @ self.mixer

    values = tensors({"mixer.weight": (3, 3)})
    with pytest.raises(ValueError, match="can't tell whether to transpose"):
        jinit.reinit(KEY, Net(), rules_for(values))
    layers = jinit.describe(Net(), np.ones((1, 3), "f4"))
    loaded = jinit.reinit(KEY, Net(), rules_for(values), layers=layers)
    np.testing.assert_array_equal(loaded.mixer[...], values["mixer.weight"].T)
