import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from scipy import ndimage

import jinit
from tests.helpers import assert_orthonormal
from tests.schemes.catalogue import SHAPE

RNG = np.random.default_rng


@pytest.mark.parametrize("size", [(3,), (4,), (3, 2), (1, 3, 3)])
@pytest.mark.parametrize(("groups", "given"), [(1, None), (2, 2), (4, None)])
def test_identity_passes_the_input_through(size, groups, given, key):
    x = RNG(0).normal(size=(1, *(5,) * len(size), 4)).astype("float32")
    conv = nn.Conv(
        4, size, feature_group_count=groups, kernel_init=jinit.identity(groups=given)
    )
    np.testing.assert_allclose(conv.init_with_output(key, x)[0], x, atol=1e-6)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv(4, (2,), feature_group_count=2),
        nn.ConvTranspose(4, (4,)),
        nn.ConvTranspose(4, (4,), transpose_kernel=True),
        nn.DenseGeneral((2, 2)),
    ],
)
def test_identity_as_a_rule_knows_its_layer(layer, key):
    x = RNG(0).normal(size=(1, 6, 4)).astype("float32")
    variables = jinit.init(key, layer, x, rules={"kernel": jinit.identity()})
    np.testing.assert_allclose(layer.apply(variables, x).reshape(x.shape), x, atol=1e-6)


def test_bilinear_interpolates_each_channel_on_its_own(key):
    x = RNG(0).normal(size=(1, 6, 6, 2)).astype("float32")
    y, _ = nn.ConvTranspose(
        2, (4, 4), (2, 2), kernel_init=jinit.bilinear()
    ).init_with_output(key, x)
    expected = ndimage.zoom(
        x, (1, 2, 2, 1), order=1, grid_mode=True, mode="grid-constant"
    )
    np.testing.assert_allclose(y, expected, atol=1e-6)


@pytest.mark.parametrize(
    "taps",
    [
        [0.5, 0.5],
        [0.5, 1, 0.5],
        np.array([1, 3, 5, 5, 3, 1]) / 6,
        np.array([1, 2, 3, 4, 3, 2, 1]) / 4,
    ],
)
def test_bilinear_taps_fill_every_depthwise_channel(taps, key):
    np.testing.assert_allclose(
        jinit.bilinear()(key, (len(taps), 1, 3))[:, 0].T, [taps] * 3, rtol=1e-6
    )


@pytest.mark.parametrize("channels", [(4, 6), (6, 4)])
def test_delta_orthogonal_for_any_sizes(channels, key):
    kernel = np.array(jinit.delta_orthogonal()(key, (3, 4, *channels)))
    assert_orthonormal(kernel[1, 1])
    kernel[1, 1] = 0
    assert not kernel.any()


def test_delta_orthogonal_keeps_the_norm_in_a_grouped_convolution(key):
    conv, x = (
        nn.Conv(8, (3,), feature_group_count=4),
        RNG(0).normal(size=(1, 5, 8)).astype("float32"),
    )
    y = conv.apply(jinit.init(key, conv, x, rules={"kernel": "delta_orthogonal"}), x)
    assert np.linalg.norm(y) == pytest.approx(np.linalg.norm(x), rel=1e-5)


@pytest.mark.parametrize(("layout", "inputs"), [(None, (0, 1)), ("torch", (1, 2))])
def test_each_unit_of_unitball_and_sparse(layout, inputs, key):
    ball = np.asarray(jinit.positive_unitball(layout=layout)(key, (10, 10, 10)))
    assert ball.min() > 0
    np.testing.assert_allclose(ball.sum(inputs), 1, rtol=1e-5)
    is_zero = np.asarray(jinit.sparse(0.07, layout=layout)(key, (10, 10, 10))) == 0
    assert set(is_zero.sum(inputs)) == {7}
    assert is_zero.any(axis=3 - sum(inputs)).sum() > 35


def test_blocks_have_their_own_fans_and_keys(key):
    qkv = np.asarray(jinit.blocks([jinit.xavier_uniform()] * 3)(key, (512, 1536)))
    assert qkv.std() == pytest.approx(0.0442, rel=0.01)
    assert not np.allclose(qkv[:, :512], qkv[:, 512:1024])
    rows = jinit.blocks([jinit.orthogonal(), jinit.ones], axis=0, sizes=[4, 1])(
        key, (5, 4)
    )
    assert_orthonormal(rows[:4])
    assert (rows[4] == 1).all()


def test_with_rows_changes_no_other_row(key):
    init = jinit.with_rows(jinit.normal(), {0: jinit.zeros, -1: "ones"})
    table = np.asarray(init(key, (5, 3)))
    plain = np.asarray(jinit.normal()(key, (5, 3)))
    np.testing.assert_array_equal(table[1:4], plain[1:4])
    np.testing.assert_array_equal(table[[0, 4]], [[0] * 3, [1] * 3])


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("flax", [None, None, (2, 3), (6, 10)]),
        ("torch", [None, None, (3, 2), (15, 10)]),
        ("paddle", [(1, 1), (2, 2), (2, 3), (15, 10)]),
        ("caffe", [None, (1, 2), (3, 2), (15, 10)]),
    ],
)
def test_layouts(layout, expected):
    for rank, fans in enumerate(expected):
        if fans is None:
            with pytest.raises(ValueError, match="no input and output axes"):
                jinit.fans((2, 3, 5)[:rank], layout=layout)
        else:
            assert jinit.fans((2, 3, 5)[:rank], layout=layout) == fans


def test_given_fans_work_at_any_rank(key):
    assert np.std(jinit.he_normal(fan_in=50)(key, (40000,))) == pytest.approx(
        0.2, rel=0.02
    )
    assert jinit.glorot_uniform(fan_in=1, fan_out=2)(key, ()).shape == ()
    assert jinit.he_normal()(key, (0, 5)).shape == (0, 5)
    assert jinit.fans((3, 3, 1, 256), groups=256) == (9, 9)


def test_combinators_share_no_keys_and_keep_the_inner_dtype(key):
    unit = jinit.normal(1.0)
    values = jinit.with_rows(jinit.blocks([unit] * 2, axis=0), {1: unit})(key, (4, 3))
    assert len(np.unique(values)) == 12
    assert (
        jinit.scaled(jinit.normal(1.0, jnp.bfloat16), 2)(key, (2,)).dtype
        == jnp.bfloat16
    )


@pytest.mark.parametrize(
    ("sparsity", "shape", "kept"),
    [
        (0.9, (9, 4), 1),
        (0.01, (1, 4), 1),
        (0.99, SHAPE, 1),
        (0.5, (9, 4), 4),
        (1.0, (9, 4), 0),
    ],
)
def test_sparse_leaves_each_unit_an_input_unless_asked(sparsity, shape, kept, key):
    def draw(sparsity):
        return jinit.sparse(sparsity)(key, shape)

    for values in (draw(sparsity), jax.jit(draw)(sparsity)):
        by_output = np.asarray(values).reshape(-1, shape[-1])
        np.testing.assert_array_equal(np.count_nonzero(by_output, axis=0), kept)
