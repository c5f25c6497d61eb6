"""Against real PyTorch."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from scipy import stats

import jinit
from tests.helpers import assert_orthonormal, by_path

torch = pytest.importorskip(
    "torch", reason="PyTorch is not installed; `make torch` adds it"
)
ours = jinit.compat.torch
T = torch.nn


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_alike(mine, theirs):
    mine, theirs = (
        np.asarray(mine, float).ravel(),
        np.asarray(theirs.detach()).astype(float).ravel(),
    )
    assert mine.size == theirs.size
    std = theirs.std()
    if not std:
        np.testing.assert_array_equal(mine, theirs)
        return
    error = std * (2 / mine.size) ** 0.5
    assert mine.mean() == pytest.approx(theirs.mean(), abs=4.5 * error)
    assert mine.std() == pytest.approx(std, abs=3.5 * error)
    assert stats.ks_2samp(mine, theirs).pvalue > 1e-4
    if stats.kurtosis(theirs) < -0.5:
        np.testing.assert_allclose(
            [mine.min(), mine.max()],
            [theirs.min(), theirs.max()],
            atol=100 * std / mine.size,
        )


def test_every_scheme_is_there():
    names = {name[:-1] for name in T.init.__all__ if name.endswith("_")}
    assert names | {"calculate_gain"} == set(ours.__all__)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("uniform", ()),
        ("uniform", (-2, 3)),
        ("normal", (1, 2)),
        ("trunc_normal", ()),
        ("trunc_normal", (0, 0.02)),
        ("trunc_normal", (1, 2, 0.5, 3)),
        ("constant", (0.5,)),
        ("ones", ()),
        ("zeros", ()),
        ("xavier_uniform", (2,)),
        ("xavier_normal", ()),
        ("kaiming_uniform", ()),
        ("kaiming_uniform", (5**0.5,)),
        ("kaiming_normal", (0, "fan_out", "tanh")),
        ("orthogonal", (2,)),
    ],
)
def test_random_schemes(name, args, key):
    theirs = getattr(T.init, f"{name}_")(torch.empty(50, 20, 3, 3), *args)
    conv = nn.Conv(50, (3, 3), kernel_init=getattr(ours, name)(*args))
    assert_alike(conv.init(key, np.ones((1, 3, 3, 20)))["params"]["kernel"], theirs)
    if name.startswith(("xavier", "kaiming", "orthogonal")):
        assert_alike(
            getattr(ours, name)(*args, layout="torch")(key, (50, 20, 3, 3)), theirs
        )


@pytest.mark.slow
def test_patterns(key):
    np.testing.assert_array_equal(
        ours.eye()(key, (3, 5)), T.init.eye_(torch.empty(3, 5))
    )
    for shape, groups in [((6, 2, 4), 2), ((4, 1, 3, 2), 1), ((2, 4, 1, 2, 3), 1)]:
        theirs = T.init.dirac_(torch.empty(shape), groups).numpy()
        np.testing.assert_array_equal(
            ours.dirac(groups, layout="torch")(key, shape), theirs
        )
        in_flax = np.moveaxis(theirs, (1, 0), (-2, -1))
        np.testing.assert_array_equal(ours.dirac(groups)(key, in_flax.shape), in_flax)
    theirs = T.init.sparse_(torch.empty(100, 60), 0.07, 2.0)
    for mine in (
        ours.sparse(0.07, 2.0, layout="torch")(key, (100, 60)),
        ours.sparse(0.07, 2.0)(key, (60, 100)).T,
    ):
        np.testing.assert_array_equal((mine == 0).sum(0), (theirs == 0).sum(0))
        assert_alike(mine, theirs)
    assert_orthonormal(ours.orthogonal(layout="torch")(key, (5, 3, 4)).reshape(5, 12))


@pytest.mark.parametrize(
    "args",
    [
        ("linear",),
        ("conv_transpose2d",),
        ("sigmoid",),
        ("tanh",),
        ("relu",),
        ("selu",),
        ("leaky_relu",),
        ("leaky_relu", 0.2),
    ],
)
def test_calculate_gain(args):
    assert ours.calculate_gain(*args) == pytest.approx(T.init.calculate_gain(*args))


LINEAR = {"weight": "kernel", "bias": "bias"}
QKV = "query/{0} key/{0} value/{0}"
OUT = {
    "in_proj_bias": QKV.format("bias"),
    "out_proj.weight": "out/kernel",
    "out_proj.bias": "out/bias",
}
FUSED = {"weight_ih": "dense_i/kernel", "weight_hh": "dense_h/kernel"}
# PyTorch's layer, ours, and which of our leaves make each of its parameters.
LAYERS = {
    "linear": (
        lambda: T.Linear(30, 600),
        lambda r: nnx.Linear(30, 600, rngs=r),
        LINEAR,
    ),
    "grouped": (
        lambda: T.Conv2d(16, 600, 3, groups=4),
        lambda r: nnx.Conv(16, 600, (3, 3), feature_group_count=4, rngs=r),
        LINEAR,
    ),
    "transposed": (
        lambda: T.ConvTranspose1d(8, 600, 4, 2),
        lambda r: nnx.ConvTranspose(8, 600, (4,), (2,), rngs=r),
        LINEAR,
    ),
    "embedding": (
        lambda: T.Embedding(300, 20),
        lambda r: nnx.Embed(300, 20, rngs=r),
        {"weight": "embedding"},
    ),
    "norm": (
        lambda: T.BatchNorm1d(8),
        lambda r: nnx.BatchNorm(8, rngs=r),
        {"weight": "scale", "bias": "bias"},
    ),
    "attention": (
        lambda: T.MultiheadAttention(64, 4),
        lambda r: nnx.MultiHeadAttention(4, 64, rngs=r),
        {"in_proj_weight": QKV.format("kernel"), **OUT},
    ),
    "cross_attention": (
        lambda: T.MultiheadAttention(64, 4, kdim=200, vdim=200),
        lambda r: nnx.MultiHeadAttention(4, 64, in_kv_features=200, rngs=r),
        {
            "q_proj_weight": "query/kernel",
            "k_proj_weight": "key/kernel",
            "v_proj_weight": "value/kernel",
            **OUT,
        },
    ),
    "lstm": (
        lambda: T.LSTMCell(20, 128),
        lambda r: nnx.LSTMCell(20, 128, rngs=r),
        {
            "weight_ih": "ii/kernel if_/kernel ig/kernel io/kernel",
            "weight_hh": "hi/kernel hf/kernel hg/kernel ho/kernel",
            "bias_hh": "hi/bias hf/bias hg/bias ho/bias",
        },
    ),
    "gru": (
        lambda: T.GRUCell(20, 128),
        lambda r: nnx.GRUCell(20, 128, rngs=r),
        {**FUSED, "bias_ih": "dense_i/bias"},
    ),
    "rnn": (
        lambda: T.RNNCell(20, 300),
        lambda r: nnx.SimpleCell(20, 300, rngs=r),
        {**FUSED, "bias_ih": "dense_i/bias"},
    ),
}


def compare(name, rules, prepare):
    theirs, build, names = LAYERS[name]
    mine = by_path(
        jinit.init(jax.random.key(0), lambda key: build(nnx.Rngs(key)), rules=rules)
    )
    parameters = dict(theirs().named_parameters())
    assert set(" ".join(names.values()).split()) == mine.keys()
    for label, paths in names.items():
        if (expected := prepare(parameters[label])) is not None:
            assert_alike(
                np.concatenate([mine[path].ravel() for path in paths.split()]), expected
            )


@pytest.mark.parametrize("name", LAYERS)
def test_torch_default(name):
    compare(name, jinit.recipes.torch_default(), lambda parameter: parameter)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "norm"])
def test_presets_count_a_layer_as_pytorch_does(name):
    rules = {
        jinit.where(
            role=("kernel", "recurrent_kernel", "embedding")
        ): ours.kaiming_uniform(mode="fan_out")
    }
    compare(
        name,
        rules,
        lambda p: T.init.kaiming_uniform_(p, mode="fan_out") if p.dim() > 1 else None,
    )


@pytest.mark.parametrize("name", ["linear", "grouped", "transposed", "lstm", "gru"])
def test_espnet_xavier(name):
    compare(
        name,
        jinit.recipes.espnet("xavier_uniform"),
        lambda p: (T.init.xavier_uniform_ if p.dim() > 1 else T.init.zeros_)(p),
    )
