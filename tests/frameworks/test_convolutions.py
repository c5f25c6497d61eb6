"""Padding and dilation, checked by a signal through each library's own layer."""

from functools import partial

import equinox as eqx
import haiku as hk
import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from tests.helpers import by_path
from tests.params.test_fans import blank, noise

C = 4
LINE = np.random.default_rng(0).normal(size=(1, 12, C)).astype(np.float32)
IMAGE = np.random.default_rng(1).normal(size=(1, 8, 6, C)).astype(np.float32)


def rules(scheme):
    return [(jinit.where(role="kernel"), scheme), ("**", jinit.zeros)]


def linen(layer, size, key, scheme, x, **options):
    net = layer(C, size, **options)
    return jax.jit(net.apply)(jinit.init(key, net, x, rules=rules(scheme)), x)


def flax_nnx(layer, size, key, scheme, x, **options):
    def build(key):
        return layer(C, C, size, rngs=nnx.Rngs(key), **options)

    return jax.jit(jinit.init(key, build, rules=rules(scheme)).__call__)(x)


def equinox(layer, size, key, scheme, x, **options):
    def build(key):
        return layer(len(size), C, C, size, key=key, **options)

    net = jinit.init(key, build, rules=rules(scheme))
    y = jax.jit(lambda x: net(x))(np.moveaxis(x[0], -1, 0))
    return np.moveaxis(np.asarray(y), 0, -1)[None]


def haiku(layer, size, key, scheme, x, **options):
    net = hk.transform(lambda x: layer(kernel_shape=size, **options)(x))
    return jax.jit(net.apply)(jinit.init(key, net, x, rules=rules(scheme)), None, x)


FLAX = [
    ((3,), {"padding": "CAUSAL"}),
    ((4,), {"padding": "CAUSAL", "kernel_dilation": 2}),
    ((4,), {"padding": "CIRCULAR"}),
    ((2,), {"padding": "SAME_LOWER"}),
    ((3, 2), {"padding": [(0, 4), (3, 0)], "kernel_dilation": (2, 3)}),
]
FLAX_TRANSPOSED = [
    (size, {**options, "strides": (1,), "transpose_kernel": flip})
    for flip in (False, True)
    for size, options in [
        ((4,), {"padding": "SAME"}),
        ((4,), {"padding": "CIRCULAR"}),
        ((3,), {"padding": [(4, 0)], "kernel_dilation": (2,)}),
    ]
]
EQUINOX = [
    ((4,), {"padding": "SAME"}),
    ((4,), {"padding": "SAME_LOWER", "padding_mode": "CIRCULAR"}),
    ((3, 2), {"padding": [(0, 4), (3, 0)], "dilation": (2, 3), "groups": 2}),
]
HAIKU = {
    hk.Conv1D: {"output_channels": C, "padding": hk.pad.causal, "rate": 2},
    hk.DepthwiseConv1D: {"channel_multiplier": 1, "padding": [(0, 6)], "rate": 2},
    hk.Conv1DTranspose: {"output_channels": C, "padding": [(3, 0)]},
}
LAYERS = [
    *((linen, each, *case) for each in (nn.Conv, nn.ConvLocal) for case in FLAX),
    *((flax_nnx, nnx.Conv, *case) for case in FLAX[1::3]),
    *((linen, nn.ConvTranspose, *case) for case in FLAX_TRANSPOSED),
    *((flax_nnx, nnx.ConvTranspose, *case) for case in FLAX_TRANSPOSED[2::3]),
    *(
        (equinox, each, *case)
        for each in (eqx.nn.Conv, eqx.nn.ConvTranspose)
        for case in EQUINOX
    ),
    *((haiku, each, (4,), options) for each, options in HAIKU.items()),
    (haiku, hk.Conv1DTranspose, (4,), {"output_channels": C}),
]


@pytest.mark.parametrize(("library", "layer", "size", "options"), LAYERS)
def test_identity_returns_its_input(library, layer, size, options, key):
    x = LINE if len(size) == 1 else IMAGE
    y = library(layer, size, key, jinit.identity(), x, **options)
    np.testing.assert_allclose(y, x, atol=1e-6)


@pytest.mark.parametrize("layer", [nn.Conv, nn.ConvLocal])
def test_delta_orthogonal_keeps_the_norm_at_each_position(layer, key):
    y = linen(layer, (3,), key, jinit.delta_orthogonal(), LINE, padding="CAUSAL")
    norm = partial(np.linalg.norm, axis=-1)
    np.testing.assert_allclose(norm(y), norm(LINE), rtol=1e-5)


def test_identity_under_a_layout_still_follows_the_padding(key):
    y = linen(nn.Conv, (3,), key, jinit.identity(layout="flax"), LINE, padding="CAUSAL")
    np.testing.assert_array_equal(y, LINE)


def test_identity_without_padding_crops_to_the_middle(key):
    y = linen(nn.Conv, (3,), key, jinit.identity(), LINE, padding="VALID")
    np.testing.assert_array_equal(y, LINE[:, 1:-1])


def test_identity_refuses_where_dilation_steps_over_the_position(key):
    with pytest.raises(ValueError, match=r"would shift.*multiple of the dilation"):
        linen(nn.Conv, (2,), key, jinit.identity(), LINE, kernel_dilation=2)


@pytest.mark.parametrize("library", ["linen", "local", "nnx"])
def test_input_dilation_keeps_the_variance(library, key):
    x = noise((4, 6, 6, 32))
    options = {"input_dilation": 2, "padding": 0}
    scaled = rules(jinit.lecun_uniform())
    if library == "nnx":
        net = blank(lambda key: nnx.Conv(32, 64, (4, 4), rngs=nnx.Rngs(key), **options))
        layers, y = jinit.describe(net), jinit.reinit(key, net, scaled)(x)
    else:
        net = (nn.Conv if library == "linen" else nn.ConvLocal)(64, (4, 4), **options)
        layers = jinit.describe(net, x)
        y = jax.jit(net.apply)(jinit.init(key, net, x, rules=scaled), x)
    assert (layers["kernel"].fan_in, layers["bias"].fan_in) == (128, 128)
    assert np.asarray(y).std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "scheme", [jinit.compat.torch.kaiming_normal(), jinit.compat.torch.orthogonal()]
)
def test_presets_count_a_dilated_input_as_the_plain_kernel(scheme, key):
    plain, dilated = (
        by_path(jinit.init(key, net, LINE, rules=rules(scheme)))["kernel"]
        for net in (nn.Conv(8, 4, padding=0, input_dilation=step) for step in (1, 2))
    )
    np.testing.assert_array_equal(plain, dilated)
