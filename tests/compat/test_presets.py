import struct

import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from scipy import stats

import jinit
from jinit.compat import burn, mnn, paddle, singa
from tests.helpers import assert_drawn_from, symmetric

FAN_IN, FAN_OUT = 9 * 20, 9 * 50
BOTH = FAN_IN + FAN_OUT


def normal(variance):
    return stats.norm(0, variance**0.5)


@pytest.mark.parametrize(
    ("preset", "options", "layout", "distribution"),
    [
        (paddle.xavier, {}, "paddle", symmetric((6 / BOTH) ** 0.5)),
        (
            paddle.xavier,
            {"uniform": False, "fan_in": 10},
            "paddle",
            normal(2 / (10 + FAN_OUT)),
        ),
        (
            paddle.xavier,
            {"fan_out": 10},
            "paddle",
            symmetric((6 / (10 + FAN_IN)) ** 0.5),
        ),
        (
            burn.kaiming_uniform,
            {"gain": 2},
            "torch",
            symmetric(2 * (3 / FAN_IN) ** 0.5),
        ),
        (
            burn.kaiming_normal,
            {"gain": 1, "fan_out_only": True},
            "torch",
            normal(1 / FAN_OUT),
        ),
        (burn.xavier_uniform, {"gain": 1}, "torch", symmetric((6 / BOTH) ** 0.5)),
        (burn.xavier_normal, {"gain": 3}, "torch", normal(18 / BOTH)),
        (mnn.xavier, {}, "caffe", symmetric((3 / FAN_IN) ** 0.5)),
        (mnn.xavier, {"norm": "average"}, "caffe", symmetric((6 / BOTH) ** 0.5)),
        (mnn.msra, {"norm": "fan_out"}, "caffe", normal(2 / FAN_OUT)),
    ],
)
def test_a_convolution_natively_and_as_kernel_init(
    preset, options, layout, distribution, key
):
    assert_drawn_from(
        preset(**options, layout=layout)(key, (50, 20, 3, 3)), distribution
    )
    conv = nn.Conv(50, (3, 3), kernel_init=preset(**options))
    assert_drawn_from(
        conv.init(key, np.ones((1, 3, 3, 20)))["params"]["kernel"], distribution
    )


@pytest.mark.parametrize(
    ("init", "distribution"),
    [
        (paddle.uniform(), symmetric(1)),
        (paddle.normal(2, 3), stats.norm(2, 3)),
        (paddle.xavier(fan_out=1, layout="paddle"), symmetric((6 / 51) ** 0.5)),
        (burn.uniform(1, 3), stats.uniform(1, 2)),
        (burn.normal(2, 3), stats.norm(2, 3)),
        (singa.uniform(), stats.uniform(0, 1)),
        (singa.gaussian(2, 3), stats.norm(2, 3)),
        (singa.xavier(), symmetric((6 / 250) ** 0.5)),
        (singa.msra(), normal(2 / 50)),
        (mnn.uniform(), stats.uniform(0, 1)),
        (mnn.gauss(2, 3), stats.norm(2, 3)),
        (mnn.msra(layout="caffe"), normal(2 / 200)),
    ],
)
def test_a_matrix(init, distribution, key):
    assert_drawn_from(
        nnx.Linear(50, 200, kernel_init=init, rngs=nnx.Rngs(key)).kernel[...],
        distribution,
    )


def test_constants(key):
    presets = [
        paddle.constant(),
        singa.constant(),
        burn.zeros(),
        burn.ones(),
        burn.constant(2),
        mnn.constant(3),
    ]
    assert [float(init(key, ())) for init in presets] == [0, 0, 0, 1, 2, 3]


def test_vectors_and_scalars_follow_the_framework(key):
    assert_drawn_from(paddle.xavier()(key, (4000,)), symmetric((3 / 4000) ** 0.5))
    assert_drawn_from(mnn.xavier(layout="flax")(key, (4000,)), symmetric(3**0.5))
    assert jinit.plan({"s": np.zeros((), "f4")}, {"s": paddle.xavier()})["s"][
        0
    ].std == pytest.approx(1)
    np.testing.assert_array_equal(mnn.positive_unitball()(key, (3,)), 1)
    with pytest.raises(ValueError, match="With fan_out="):
        burn.xavier_normal(1, fan_in=3)(key, (5,))
    for shape in ((5,), (3, 4, 5)):
        with pytest.raises(ValueError, match="matrices only"):
            singa.msra()(key, shape)
    with pytest.raises(ValueError, match="lower bound first"):
        paddle.uniform(1, 0)


def test_in_a_tree_a_preset_keeps_its_way_of_counting():
    depthwise = nnx.eval_shape(
        lambda: nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=nnx.Rngs(0))
    )
    for init, fan in [(mnn.msra("fan_out"), 72), (jinit.he_normal(mode="fan_out"), 9)]:
        (part,) = jinit.plan(depthwise, {"kernel": init})["kernel"]
        assert (part.fan_out, part.std) == (fan, pytest.approx((2 / fan) ** 0.5))


def test_a_bias_with_a_head_axis_counts_as_a_vector(key):
    layer = nnx.LinearGeneral(
        4, (2, 3), kernel_init=nn.initializers.zeros, rngs=nnx.Rngs(0)
    )
    assert (
        jinit.reinit(key, layer, {"bias": mnn.positive_unitball()}).bias[...] == 1
    ).all()
    assert jinit.plan(layer, {"bias": paddle.xavier()})["bias"][0].fan_in == 6


def test_caffe_patterns(key):
    taps = np.outer(*[[0.25, 0.75, 0.75, 0.25]] * 2)
    np.testing.assert_array_equal(
        mnn.bilinear(layout="caffe")(key, (2, 3, 4, 4)), np.tile(taps, (2, 3, 1, 1))
    )
    np.testing.assert_array_equal(mnn.bilinear()(key, (4, 4, 3, 2))[:, :, 2, 1], taps)
    with pytest.raises(ValueError, match="square"):
        mnn.bilinear()(key, (4, 3, 1, 1))
    np.testing.assert_allclose(
        mnn.positive_unitball(layout="caffe")(key, (5, 3, 2, 2)).sum((1, 2, 3)),
        1,
        rtol=1e-6,
    )
    np.testing.assert_allclose(
        mnn.positive_unitball()(key, (7, 5)).sum(0), 1, rtol=1e-6
    )
    sparse = np.asarray(
        mnn.from_filler('type: "gaussian" std: 2 sparse: 15', layout="caffe")(
            key, (100, 400)
        )
    )
    assert np.mean(sparse != 0) == pytest.approx(0.15, abs=0.006)
    assert_drawn_from(sparse[sparse != 0], stats.norm(0, 2))


@pytest.mark.parametrize(
    ("text", "init"),
    [
        ('"Zeros"', burn.zeros()),
        ('"Ones"', burn.ones()),
        ('{"Constant": {"value": 2.0}}', burn.constant(2)),
        ('{"Uniform": {"min": -1.0, "max": 0.5}}', burn.uniform(-1, 0.5)),
        ('{"Normal": {"mean": 0.0, "std": 0.02}}', burn.normal(0, 0.02)),
        (
            '{"KaimingUniform": {"gain": 1.0, "fan_out_only": false}}',
            burn.kaiming_uniform(1),
        ),
        (
            '{"KaimingNormal": {"gain": 0.5, "fan_out_only": true}}',
            burn.kaiming_normal(0.5, True),
        ),
        ('{"XavierUniform": {"gain": 1.0}}', burn.xavier_uniform(1)),
        ('{"XavierNormal": {"gain": 1.0}}', burn.xavier_normal(1)),
    ],
)
def test_burn_json_both_ways(text, init):
    assert burn.from_json(text) == burn.from_json(text.encode("utf-8-sig")) == init
    assert burn.to_json(init) == text


@pytest.mark.parametrize(
    "text",
    [
        "Zeros",
        '"Twos"',
        "[]",
        '{"Normal": {"mean": 0}}',
        '{"Ones": {"gain": 1}}',
        '{"Ones": {}, "Zeros": {}}',
    ],
)
def test_bad_burn_json(text):
    with pytest.raises((ValueError, TypeError), match=r"Burn|std|fields"):
        burn.from_json(text)


def test_burn_json_loses_nothing():
    with pytest.raises(ValueError, match="fan_in="):
        burn.to_json(burn.xavier_normal(1, fan_in=3))
    with pytest.raises(TypeError, match="to_config"):
        burn.to_json(jinit.he_normal())


# Encoded here from the wire format, without the protobuf library.
GAUSSIAN = (
    b"\x0a\x08GAUSSIAN"
    + b"\x2d"
    + struct.pack("<f", 0.5)
    + b"\x35"
    + struct.pack("<f", 0.1)
)


@pytest.mark.parametrize(
    "conf",
    [
        GAUSSIAN,
        'type: "Gaussian" mean: 0.5 std: 0.1 value: 3',
        "\ufeffweight_filler {\r\n type: 'gaussian' # a comment\r\n mean: "
        ".5 std: 1e-1 }",
        {"type": "gaussian", "mean": 0.5, "std": "0.1"},
        {
            "bias_filler": {
                "type": "gaussian",
                "mean": 0.5,
                "std": 0.1,
                "variance_norm": "average",
            }
        },
    ],
)
def test_a_filler_in_each_form(conf):
    assert singa.from_conf(conf) == singa.gaussian(0.5, 0.1)
    assert mnn.from_filler(conf) == mnn.gauss(0.5, 0.1)


def test_filler_types_and_defaults():
    assert singa.from_conf(b"") == singa.constant()
    assert singa.from_conf('type: "uniform" min: -1') == singa.uniform(-1, 1)
    assert (
        singa.from_conf('type: "xavier" std: 0.1 variance_norm: FAN_OUT')
        == singa.xavier()
    )
    assert singa.from_conf({"type": "MSRA"}) == singa.msra()
    assert mnn.from_filler(b"\x0a\x06xavier\x40\x02") == mnn.xavier("average")
    assert mnn.from_filler("value: 0.2") == mnn.constant(0.2)
    assert mnn.from_filler('type: "bilinear"') == mnn.bilinear()
    assert mnn.from_filler('type: "positive_unitball"') == mnn.positive_unitball()


@pytest.mark.parametrize(
    "conf",
    [
        GAUSSIAN[:-1],
        b"\xff\xff",
        b"hi",
        b"\x40\x07",
        "std: fast",
        "sdt: 1",
        {"sdt": 1},
        'type: "bilinear"',
        "weight_filler {} bias_filler {}",
    ],
)
def test_a_bad_filler_is_an_error(conf):
    with pytest.raises(ValueError, match=r"filler|type="):
        singa.from_conf(conf)
