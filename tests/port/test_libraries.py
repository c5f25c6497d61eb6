"""Stock layers of each library, from PyTorch's stock layers."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jinit
from tests.port.helpers import (
    KEY,
    assert_ports,
    channels_first,
    floats,
    torch,
    trained,
)

slow = pytest.mark.slow


def call(model, x):
    return model(x)


# Transformers. A fresh `TransformerEncoder` has equal copies of one layer.


def torch_encoder():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = nn.LayerNorm(1e-5)(x + nn.MultiHeadDotProductAttention(2)(x))
        return nn.LayerNorm(1e-5)(x + nn.Dense(8)(nn.relu(nn.Dense(16)(x)))), None


class LinenEncoder(nn.Module):
    scan_axis: int | None = None

    @nn.compact
    def __call__(self, x):
        if self.scan_axis is None:
            return LinenBlock()(LinenBlock()(x)[0])[0]
        axes = {"params": self.scan_axis}
        stack = nn.scan(
            nn.remat(LinenBlock), axes, split_rngs={"params": True}, length=2
        )
        return stack()(x, None)[0]


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.second_norm = nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs)
        self.first_norm = nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.up, self.down = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, x):
        x = self.first_norm(x + self.dropout(self.attention(x)))
        return self.second_norm(x + self.down(nnx.relu(self.up(x))))


class NnxEncoder(nnx.Module):
    def __init__(self, key):
        self.blocks = nnx.vmap(lambda k: NnxBlock(nnx.Rngs(k)))(jax.random.split(key))

    def __call__(self, x):
        step = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)
        return step(x, self.blocks)


class EquinoxBlock(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    norms: list

    def __init__(self, key):
        biases = {f"use_{n}_bias": True for n in ("query", "key", "value", "output")}
        self.attention = eqx.nn.MultiheadAttention(2, 8, **biases, key=key)
        self.mlp = eqx.nn.MLP(8, 8, 16, 1, key=key)
        self.norms = [eqx.nn.LayerNorm(8), eqx.nn.LayerNorm(8)]

    def __call__(self, x, key=None):
        x = jax.vmap(self.norms[1])(x + self.attention(x, x, x))
        return jax.vmap(self.norms[0])(x + jax.vmap(self.mlp)(x))


@hk.without_apply_rng
@hk.transform
def haiku_encoder(x):
    for _ in range(2):
        attention = hk.MultiHeadAttention(
            2, 4, w_init=hk.initializers.VarianceScaling()
        )
        x = hk.LayerNorm(-1, True, True)(x + attention(x, x, x))
        x = hk.LayerNorm(-1, True, True)(x + hk.nets.MLP([16, 8])(x))
    return x


@pytest.mark.parametrize("axis", [None, 0, pytest.param(1, marks=slow)])
def test_linen_encoder(axis):
    net, reference = LinenEncoder(axis), torch_encoder()
    port = jinit.port(KEY, net, floats(2, 5, 8), reference=reference)
    assert_ports(port, reference, jax.jit(net.apply), floats(2, 5, 8, seed=1))


@slow
def test_nnx_encoder():
    def evaluate(model, x):
        model = nnx.clone(model)
        model.eval()
        return model(x)

    reference = torch_encoder()
    port = jinit.port(KEY, NnxEncoder, inputs=(floats(2, 5, 8),), reference=reference)
    assert_ports(port, reference, nnx.jit(evaluate), floats(2, 5, 8, seed=1))


@slow
def test_equinox_encoder_without_a_batch():
    def make(key):
        return eqx.nn.Sequential([EquinoxBlock(k) for k in jax.random.split(key)])

    reference, x = trained(torch_encoder()), floats(5, 8)
    port = jinit.port(
        KEY, make, inputs=(x,), reference=reference, reference_inputs=(x[None],)
    )
    assert_ports(port, reference, eqx.filter_jit(call), floats(5, 8, seed=1))


def test_haiku_encoder():
    reference, apply = torch_encoder(), haiku_encoder.apply
    port = jinit.port(
        KEY, haiku_encoder.init, floats(2, 5, 8), forward=apply, reference=reference
    )
    assert_ports(port, reference, jax.jit(apply), floats(2, 5, 8, seed=1))


# Convolutions, with batch statistics and a flatten.


def torch_convnet():
    return torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3, padding=1),
        torch.nn.BatchNorm2d(4),
        torch.nn.ReLU(),
        torch.nn.Conv2d(4, 4, 3, 2, 1, groups=2),
        torch.nn.Flatten(),
        torch.nn.Linear(36, 5),
    )


class LinenConvnet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(True)(nn.Conv(4, (3, 3))(x)))
        x = nn.Conv(4, (3, 3), 2, 1, feature_group_count=2)(x)
        return nn.Dense(5)(x.reshape(len(x), -1))


@hk.without_apply_rng
@hk.transform_with_state
def haiku_convnet(x, is_training=True):
    x = hk.BatchNorm(True, True, 0.9)(hk.Conv2D(4, 3)(x), is_training)
    convolution = hk.Conv2D(4, 3, 2, padding=[(1, 1)] * 2, feature_group_count=2)
    return hk.Linear(5)(hk.Flatten()(convolution(jax.nn.relu(x))))


def port_images(*args, reference, apply, images=None, **kwargs):
    images = floats(2, 6, 6, 3) if images is None else images
    theirs = (channels_first(images),)
    port = jinit.port(
        KEY, *args, images, reference=reference, reference_inputs=theirs, **kwargs
    )
    other = floats(*images.shape, seed=1)
    assert_ports(port, reference, jax.jit(apply), other, channels_first(other))
    return port


@pytest.mark.parametrize("images", [None, np.ones((2, 6, 6, 3), "f4")])
def test_linen_convnet(images):
    net = LinenConvnet()
    port = port_images(net, reference=torch_convnet(), apply=net.apply, images=images)
    assert "reordered" in str(port)


def test_haiku_convnet():
    def apply(tree, x):
        return haiku_convnet.apply(*tree, x, is_training=False)[0]

    reference = trained(torch_convnet())
    port = port_images(
        haiku_convnet.init, forward=apply, reference=reference, apply=apply
    )
    average = port.tree[1]["batch_norm/~/var_ema"]
    assert average["counter"] > 1000
    np.testing.assert_array_equal(average["hidden"], average["average"])


@slow
@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_equinox_convnet(mode):
    def make(key):
        return eqx.nn.make_with_state(eqx.nn.Sequential)(
            [
                eqx.nn.Conv2d(3, 4, 3, padding=1, key=key),
                eqx.nn.BatchNorm(4, "batch", mode=mode, inference=True),
                eqx.nn.Lambda(jax.nn.relu),
                eqx.nn.Conv2d(4, 4, 3, 2, 1, groups=2, key=key),
                eqx.nn.Lambda(jnp.ravel),
                eqx.nn.Linear(36, 5, key=key),
            ]
        )

    def apply(tree, images):
        model, state = tree
        return jax.vmap(lambda image: model(image, state)[0], axis_name="batch")(images)

    reference, images = trained(torch_convnet()), floats(2, 3, 6, 6)
    port = jinit.port(KEY, make, inputs=(images,), forward=apply, reference=reference)
    assert_ports(port, reference, eqx.filter_jit(apply), floats(2, 3, 6, 6, seed=1))


@slow
@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_transposed_convolution_and_group_norm(transpose_kernel):
    reference = torch.nn.Sequential(
        torch.nn.ConvTranspose2d(3, 4, 4, 2, 1),
        torch.nn.GroupNorm(2, 4),
        torch.nn.PReLU(),
        torch.nn.Conv2d(4, 4, 1),
        torch.nn.Flatten(),
    )
    net = nn.Sequential(
        [
            nn.ConvTranspose(4, (4, 4), (2, 2), transpose_kernel=transpose_kernel),
            nn.GroupNorm(2, epsilon=1e-5),
            nn.PReLU(),
            nn.Dense(4),
            lambda x: jnp.moveaxis(x, -1, 1).reshape(len(x), -1),
        ]
    )
    port_images(net, reference=reference, apply=net.apply)


# Recurrent layers.


class TorchRecurrent(torch.nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = getattr(torch.nn, kind)(4, 4, batch_first=True, **options)

    def forward(self, x):
        return self.rnn(x)[0]


@pytest.mark.parametrize(
    ("kind", "cell"),
    [
        ("LSTM", nn.OptimizedLSTMCell),
        pytest.param("LSTM", nn.LSTMCell, marks=slow),
        pytest.param("GRU", nn.GRUCell, marks=slow),
        pytest.param("RNN", nn.SimpleCell, marks=slow),
    ],
)
def test_linen_cells(kind, cell):
    net, reference = nn.RNN(cell(4)), TorchRecurrent(kind)
    port = jinit.port(KEY, net, floats(2, 5, 4), reference=reference)
    assert_ports(port, reference, jax.jit(net.apply), floats(2, 5, 4, seed=1))


@slow
def test_two_layers_in_both_directions():
    def both_ways():
        return nn.Bidirectional(nn.RNN(nn.LSTMCell(4)), nn.RNN(nn.LSTMCell(4)))

    net = nn.Sequential([both_ways(), both_ways()])
    reference = TorchRecurrent("LSTM", num_layers=2, bidirectional=True)
    port = jinit.port(KEY, net, floats(2, 5, 4), reference=reference)
    assert_ports(port, reference, jax.jit(net.apply), floats(2, 5, 4, seed=1))


@slow
def test_haiku_lstm_with_one_kernel_and_a_forget_offset():
    @hk.without_apply_rng
    @hk.transform
    def net(x):
        cell = hk.LSTM(4)
        return hk.dynamic_unroll(cell, x, cell.initial_state(2), time_major=False)[0]

    reference, x = TorchRecurrent("LSTM"), floats(2, 5, 4)
    port = jinit.port(KEY, net.init, x, forward=net.apply, reference=reference)
    assert_ports(port, reference, jax.jit(net.apply), floats(2, 5, 4, seed=1))


@slow
def test_equinox_gru():
    def apply(cell, sequences):
        def step(hidden, x):
            return (cell(x, hidden),) * 2

        return jax.vmap(lambda x: jax.lax.scan(step, jnp.zeros(4), x)[1])(sequences)

    reference = TorchRecurrent("GRU")
    port = jinit.port(
        KEY,
        lambda key: eqx.nn.GRUCell(4, 4, key=key),
        inputs=(floats(2, 5, 4),),
        forward=apply,
        reference=reference,
    )
    assert_ports(port, reference, jax.jit(apply), floats(2, 5, 4, seed=1))
