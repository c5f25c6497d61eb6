"""What PyTorch stores in pieces loads into a plain layer, and computes the same."""

import warnings

import equinox as eqx
import jax
import ml_dtypes
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from tests.checkpoints.helpers import KEY, rules_for, saved, tensors, zeros

FLOAT8 = ml_dtypes.float8_e4m3fn
X = tensors({"x": (5, 4)})["x"]
VALID = {"padding": "VALID"}
# Each layer in PyTorch, and its twins. All have as many inputs as outputs.
LAYERS = {
    "Linear": ((4, 4), nn.Dense(4), lambda: eqx.nn.Linear(4, 4, key=KEY)),
    "Conv1d": (
        (4, 4, 3),
        nn.Conv(4, (3,), **VALID),
        lambda: eqx.nn.Conv1d(4, 4, 3, key=KEY),
    ),
    "ConvTranspose1d": (
        (4, 4, 3, 2),
        nn.ConvTranspose(4, (3,), (2,), **VALID),
        lambda: eqx.nn.ConvTranspose1d(4, 4, 3, 2, key=KEY),
    ),
}
STORAGES = [
    "utils.weight_norm(layer)",
    "utils.weight_norm(layer, dim=None)",
    "parametrizations.weight_norm(layer)",
    "parametrizations.weight_norm(layer, dim=1)",
    "utils.spectral_norm(layer)",
    "parametrizations.spectral_norm(layer)",
    "prune.random_unstructured(layer, 'weight', 0.5)",
    "prune.random_unstructured(layer, 'bias', 0.5)",
    "prune.random_unstructured(utils.weight_norm(layer), 'weight_v', 0.1)",
]


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_that_pytorch_stores_in_pieces(kind, storage):
    torch = pytest.importorskip("torch")
    from torch.nn import utils
    from torch.nn.utils import parametrizations, prune

    torch.manual_seed(0)
    arguments, in_linen, in_equinox = LAYERS[kind]
    layer = getattr(torch.nn, kind)(*arguments)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        modules = {"utils": utils, "parametrizations": parametrizations, "prune": prune}
        eval(storage, modules, {"layer": layer})
    x = torch.tensor(X if kind == "Linear" else X.T)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
        layer(x)  # a step of spectral norm's power iteration
        layer.eval()(x)  # Old hooks may see a pruned piece only on the next call.
        expected = layer(x).numpy()

    rules = rules_for({f"layer.{name}": t for name, t in layer.state_dict().items()})
    model = jinit.reinit(KEY, {"layer": eqx.filter_eval_shape(in_equinox)}, rules)[
        "layer"
    ]
    output = jax.vmap(model)(X) if kind == "Linear" else model(X.T)
    np.testing.assert_allclose(output, expected, atol=1e-5)
    variables = jinit.init(KEY, in_linen, X, rules=rules_for(layer.state_dict()))
    output = in_linen.apply(variables, X)
    np.testing.assert_allclose(
        output if kind == "Linear" else output.T, expected, atol=1e-5
    )


def test_a_model_with_weight_norm_takes_the_pieces():
    values = tensors({"weight_v": (3, 4), "weight_g": (3, 1)})
    rename = {"weight_v": "v/kernel", "weight_g": "g"}
    model = {"v": {"kernel": zeros(4, 3)}, "g": zeros(3)}
    loaded = jinit.reinit(KEY, model, rules_for(values, rename=rename))
    np.testing.assert_array_equal(loaded["v"]["kernel"], values["weight_v"].T)
    np.testing.assert_array_equal(loaded["g"], values["weight_g"][:, 0])


@pytest.mark.parametrize(
    ("shape", "counts", "block"),
    [
        ((6, 4), (), (6, 4)),
        ((6, 4), (1,), (6, 4)),
        ((6, 4), (6, 1), (1, 4)),
        ((6, 4), (3, 2), (2, 2)),
        ((6, 8), (2, 2), (4, 4)),
        ((192, 300), (2, 3), (128, 128)),
    ],
)
@pytest.mark.parametrize("name", ["fc.weight_scale_inv", "fc.weight_scale"])
def test_an_eight_bit_weight_is_scaled(name, shape, counts, block, tmp_path):
    weight, scales = tensors({"weight": shape, "scales": counts}).values()
    source = {"fc.weight": weight.astype(FLOAT8), name: np.asarray(scales)}
    spread = np.kron(np.atleast_2d(scales), np.ones(block))[: shape[0], : shape[1]]
    expected = source["fc.weight"].astype("f4") * spread
    model = {"fc": {"kernel": zeros(*shape[::-1])}}
    # Ignoring the scale is no way to lose it.
    for rules in (rules_for(saved(tmp_path, source)), rules_for(source, ignore=name)):
        kernel = jinit.reinit(KEY, model, rules)["fc"]["kernel"]
        np.testing.assert_allclose(kernel.T, expected, 1e-6)


@pytest.mark.slow
def test_blocks_are_scaled_as_transformers_does():
    torch = pytest.importorskip("torch")
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    torch.manual_seed(0)
    weight = torch.randn(8, 12).to(torch.float8_e4m3fn)
    for scales in (
        torch.rand(2, 3),
        torch.randint(120, 130, (8, 3), dtype=torch.uint8),
    ):
        expected = fp8.Fp8Dequantize(None)._dequantize_one(
            weight, scales, torch.float32
        )
        rules = rules_for({"weight": weight, "weight_scale_inv": scales})
        layer = jinit.reinit(
            KEY, nnx.Linear(12, 8, use_bias=False, rngs=nnx.Rngs(0)), rules
        )
        np.testing.assert_allclose(layer.kernel[...].T, expected, 1e-6)


def test_an_eight_bit_model_takes_weight_and_scale_apart():
    source = {"weight": np.ones((2, 3), FLOAT8), "weight_scale": zeros(1) + 5}
    model = {"kernel": np.zeros((3, 2), FLOAT8), "weight_scale": zeros(1)}
    loaded = jinit.reinit(KEY, model, rules_for(source))
    assert (loaded["kernel"][0, 0], loaded["weight_scale"][0]) == (1, 5)
