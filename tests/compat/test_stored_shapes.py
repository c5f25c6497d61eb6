"""In a rule, a preset acts on the shape that its framework would store."""

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from jinit.compat import mnn, paddle, singa, torch


def shapes_of(make):
    """An NNX layer without values, so that building it compiles nothing."""
    return nnx.eval_shape(lambda: make(nnx.Rngs(0)))


def std_of(layer, path, init):
    return jinit.plan(layer, {path: init})[path][0].std


@pytest.mark.parametrize(
    ("init", "variance"),
    [
        (paddle.xavier(fan_out=24), 2 / (1000 + 24)),
        (paddle.xavier(fan_in=24), 2 / (24 + 64)),
        (singa.msra(), 2 / 1000),
        (mnn.msra(), 2 / 64),
        (torch.kaiming_normal(), 2 / 64),
    ],
)
def test_an_embedding(init, variance):
    table = shapes_of(lambda r: nnx.Embed(1000, 64, rngs=r))
    assert std_of(table, "embedding", init) == pytest.approx(variance**0.5)


class FusedAttention(nn.Module):
    @nn.compact
    def __call__(self, x):
        q, k, v = jax.numpy.split(nn.Dense(96, name="qkv")(x), 3, axis=-1)
        return nn.Dense(32)(nn.softmax(q @ k.T) @ v)


@pytest.mark.parametrize(
    "init",
    [
        paddle.xavier(),
        singa.xavier(),
        mnn.xavier("average"),
        torch.xavier_uniform(),
        torch.xavier_uniform(layout="flax"),
    ],
    ids=repr,
)
def test_a_fused_qkv_counts_whole(init, key):
    net, x = FusedAttention(), np.ones((5, 32), "f4")
    shapes, layers = jax.eval_shape(net.init, key, x), jinit.describe(net, x)
    for part in jinit.plan(shapes, {"qkv/kernel": init}, layers=layers)["qkv/kernel"]:
        assert part.std == pytest.approx((2 / (32 + 96)) ** 0.5)


def test_paddle_counts_a_cell_from_its_gates(key):
    cell = eqx.filter_eval_shape(eqx.nn.LSTMCell, 6, 10, key=key)
    std = std_of(cell, "weight_ih", paddle.xavier(fan_out=24))
    assert std == pytest.approx((2 / (40 + 24)) ** 0.5)


@pytest.mark.parametrize(
    ("make", "gates"),
    [(nnx.SimpleCell, 1), (nnx.GRUCell, 3), (nnx.OptimizedLSTMCell, 4)],
)
def test_paddle_stores_every_cell_with_its_inputs_last(make, gates):
    cell = shapes_of(lambda r: make(10, 50, rngs=r))
    by_fan_out = std_of(cell, "dense_i/kernel", paddle.xavier(fan_in=7))
    assert by_fan_out == pytest.approx((2 / (7 + 10)) ** 0.5)
    by_fan_in = std_of(cell, "dense_i/kernel", paddle.xavier(fan_out=7))
    assert by_fan_in == pytest.approx((2 / (gates * 50 + 7)) ** 0.5)


@pytest.mark.parametrize(("window", "groups"), [((3, 3), 1), ((3, 3), 4), ((5,), 1)])
def test_singa_stores_a_convolution_as_a_matrix(window, groups):
    conv = shapes_of(
        lambda r: nnx.Conv(16, 128, window, feature_group_count=groups, rngs=r)
    )
    columns = np.prod(window) * 16 / groups
    xavier = std_of(conv, "kernel", singa.xavier())
    assert xavier == pytest.approx((2 / (128 + columns)) ** 0.5)
    assert std_of(conv, "kernel", singa.msra()) == pytest.approx((2 / 128) ** 0.5)


def test_singa_refuses_a_transposed_convolution():
    conv = shapes_of(lambda r: nnx.ConvTranspose(4, 6, (3, 3), rngs=r))
    with pytest.raises(ValueError, match="transposed"):
        std_of(conv, "kernel", singa.xavier())


@pytest.mark.parametrize("groups", [1, 2])
def test_caffe_unitball_passes_on_each_input_whole(groups, key):
    conv = eqx.filter_eval_shape(
        eqx.nn.ConvTranspose2d, 4, 6, 3, 2, groups=groups, use_bias=False, key=key
    )
    conv = jinit.reinit(key, conv, {"weight": mnn.positive_unitball()})
    passed_on = jax.jit(jax.grad(lambda x: conv(x).sum()))(np.ones((4, 2, 2), "f4"))
    np.testing.assert_allclose(passed_on, 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "path", "others"),
    [
        (lambda r: nnx.Embed(40, 200, rngs=r), "embedding", 1),
        (lambda r: nnx.ConvTranspose(40, 8, (5, 5), rngs=r), "kernel", (0, 1, 3)),
        (
            lambda r: nnx.ConvTranspose(40, 8, (5, 5), transpose_kernel=True, rngs=r),
            "kernel",
            (0, 1, 2),
        ),
    ],
)
def test_caffe_counts_inputs_where_it_stores_them_first(make, path, others, key):
    def drawn(init):
        layer = jinit.reinit(
            key,
            shapes_of(make),
            [(path, init), jinit.Rule("bias", "zeros", optional=True)],
        )
        return np.asarray(getattr(layer, path)[...])

    np.testing.assert_allclose(drawn(mnn.positive_unitball()).sum(others), 1, rtol=1e-5)
    kept = np.mean(drawn(mnn.gauss(sparse=10)) != 0)
    assert kept == pytest.approx(10 / 40, abs=0.02)


def test_pytorchs_sparse_refuses_a_dead_layer(key):
    with pytest.raises(ValueError, match=r"all zeros\. Give 9/10 or less"):
        torch.sparse(0.95)(key, (64, 10))
    assert (torch.sparse(9 / 10)(key, (64, 10)) != 0).sum(1).tolist() == [1] * 64
    assert not torch.sparse(1.0)(key, (64, 10)).any()
    # A traced sparsity can't raise, so it keeps one weight.
    traced = jax.jit(lambda sparsity: torch.sparse(sparsity)(key, (64, 10)))(0.95)
    assert (traced != 0).sum(1).tolist() == [1] * 64


@pytest.mark.parametrize(("size", "padding"), [(4, "SAME"), (3, "CAUSAL")])
def test_pytorchs_dirac_refuses_to_shift(size, padding):
    conv = shapes_of(lambda r: nnx.Conv(2, 2, (size,), padding=padding, rngs=r))
    with pytest.raises(ValueError, match=r"would shift.*Use jinit\.identity"):
        jinit.plan(conv, {"kernel": torch.dirac()})
