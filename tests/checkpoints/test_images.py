"""Weights along a flattened image or a grid of patches, against PyTorch's order."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from jinit._params.param import context_of
from tests.checkpoints.helpers import KEY, rules_for, tensors, zeros
from tests.checkpoints.torch_layers import batch_norm, layer_norm, linear

IMAGE = tensors({"x": (2, 4, 6, 3)}, seed=1)["x"]
CONV = {"conv.weight": (5, 3, 1, 1)}
FC = {"fc.weight": (2, 30), "fc.bias": (2,)}
NORM = {"norm.weight": (30,), "norm.bias": (30,)}
STATISTICS = {"norm.running_mean": (30,), "norm.running_var": (30,)}
NORMS = {
    None: ({}, lambda _, x: x),
    "layer": (NORM, layer_norm),
    "batch": (NORM | STATISTICS, batch_norm),
}


def normalized(kind, x):
    if kind == "layer":
        return nn.LayerNorm(1e-5, name="norm")(x)
    return nn.BatchNorm(True, name="norm")(x) if kind else x


def of_norm(values):
    return {name.removeprefix("norm."): tensor for name, tensor in values.items()}


class Classifier(nn.Module):
    flatten: object
    norm: str | None = None

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(5, (1, 1), use_bias=False, name="conv")(x))
        x = self.flatten(nn.max_pool(x, (2, 2), (2, 2)))
        return nn.Dense(2, name="fc")(jnp.tanh(normalized(self.norm, x)))


def classified(values, norm=None):
    features = np.maximum(IMAGE @ values["conv.weight"][..., 0, 0].T, 0)
    pooled = features.reshape(2, 2, 2, 3, 2, 5).max((2, 4))
    flat = pooled.transpose(0, 3, 1, 2).reshape(2, -1)
    return linear(values, np.tanh(NORMS[norm][1](of_norm(values), flat)), "fc.")


def through_groups(image, count):
    """Leaves what a ReLU gave as it is, but reshapes it as a group norm does."""
    return nn.relu(image.reshape(2, -1, count, 1)).reshape(image.shape)


FLATTENS = {
    "last": lambda x: x.reshape(2, -1),
    "in groups": lambda x: through_groups(x, 5).reshape(2, -1),
    "by vmap": jax.vmap(jnp.ravel),
    "first": lambda x: x.transpose(0, 3, 1, 2).reshape(2, -1),
}


@pytest.mark.parametrize(
    ("flatten", "norm"),
    [*((name, None) for name in FLATTENS), ("last", "layer"), ("last", "batch")],
)
def test_a_dense_layer_after_a_flatten(flatten, norm):
    values, net = (
        tensors(CONV | FC | NORMS[norm][0]),
        Classifier(FLATTENS[flatten], norm),
    )
    variables = jinit.init(KEY, net, IMAGE, rules=rules_for(values))
    output = jax.jit(net.apply)(variables, IMAGE)
    np.testing.assert_allclose(output, classified(values, norm), atol=1e-5)


def test_a_flatten_that_the_user_converts_is_not_converted_twice():
    values, net = tensors(CONV | FC), Classifier(FLATTENS["last"])
    convert = {"fc.weight": lambda w: w.reshape(2, 5, 6).swapaxes(1, 2).reshape(2, 30)}
    for options in ({"convert": convert}, {"convert": {"**": np.copy}}):
        variables = jinit.init(KEY, net, IMAGE, rules=rules_for(values, **options))
        output = jax.jit(net.apply)(variables, IMAGE)
        np.testing.assert_allclose(output, classified(values), atol=1e-5)


def test_a_flatten_that_the_computation_does_not_explain_is_refused():
    values, net = tensors(CONV | FC), Classifier(FLATTENS["last"])
    bare = jax.eval_shape(net.init, KEY, IMAGE)
    with pytest.raises(ValueError, match=r"fc/kernel.*flattened image.*inputs="):
        jinit.plan(bare, rules_for(values))
    assert jinit.plan(bare, rules_for(values), inputs=(IMAGE,), forward=net.apply)

    def with_extra_features(x):
        return jnp.concatenate([x.reshape(2, -1), IMAGE[:, 0, 0]], -1)

    values |= tensors({"fc.weight": (2, 33)})
    with pytest.raises(ValueError, match=r"flattened image.*convert="):
        jinit.init(KEY, Classifier(with_extra_features), IMAGE, rules=rules_for(values))


def test_a_pooled_head_needs_no_computation():
    shapes = {
        "conv1.weight": (2, 3, 1, 1),
        "conv2.weight": (4, 2, 1, 1),
        "fc.weight": (6, 4),
    }
    model = {
        name.split(".")[0]: {"kernel": zeros(*shape[::-1])}
        for name, shape in shapes.items()
    }
    assert len(jinit.plan(model, rules_for(tensors(shapes)))) == 3


@pytest.mark.parametrize("norm", [None, "batch"])
def test_a_dense_layer_before_a_reshape_to_an_image(norm):
    class Generator(nn.Module):
        @nn.compact
        def __call__(self, z):
            x = nn.relu(normalized(norm, nn.Dense(30, name="fc")(z)))
            return nn.Conv(3, (1, 1), use_bias=False, name="conv")(
                x.reshape(-1, 2, 3, 5)
            )

    shapes = {"fc.weight": (30, 4), "fc.bias": (30,), "conv.weight": (3, 5, 1, 1)}
    values, z = tensors(shapes | NORMS[norm][0]), IMAGE[:, :, 0, 0]
    flat = np.maximum(NORMS[norm][1](of_norm(values), linear(values, z, "fc.")), 0)
    image = flat.reshape(2, 5, 2, 3).transpose(0, 2, 3, 1)
    variables = jinit.init(KEY, Generator(), z, rules=rules_for(values))
    expected = image @ values["conv.weight"][..., 0, 0].T
    np.testing.assert_allclose(
        jax.jit(Generator().apply)(variables, z), expected, atol=1e-5
    )
    with pytest.raises(ValueError, match=r"flattened image.*inputs="):
        jinit.plan(variables, rules_for(values))


def test_a_flatten_between_equinox_and_nnx():
    def in_equinox(key):
        return {
            "conv": eqx.nn.Conv2d(3, 5, 3, key=key),
            "fc": eqx.nn.Linear(40, 2, key=key),
        }

    def in_nnx(key):
        rngs = nnx.Rngs(key)
        conv = nnx.Conv(3, 5, (3, 3), padding="VALID", rngs=rngs)
        return {"conv": conv, "fc": nnx.Linear(40, 2, rngs=rngs)}

    def run(model, x):
        return model["fc"](model["conv"](x).ravel())

    models = [(in_equinox, IMAGE[0].transpose(2, 0, 1)), (in_nnx, IMAGE[0])]
    for (make_old, old_input), (make_new, x) in (models, models[::-1]):
        old = jinit.init(KEY, make_old)
        rules = {"**": jinit.copy_from(old)}
        with pytest.raises(ValueError, match="inputs="):
            jinit.init(KEY, make_new, rules=rules)
        new = jinit.init(KEY, make_new, rules=rules, inputs=(x,), forward=run)
        np.testing.assert_allclose(run(new, x), run(old, old_input), atol=1e-5)


class Patches(nn.Module):
    tokens: int = 0
    is_lookup: bool = False

    @nn.compact
    def __call__(self, image):
        x = nn.Conv(2, (2, 2), 2, use_bias=False, name="conv")(image).reshape(1, -1, 2)
        x = jnp.concatenate([jnp.zeros((1, self.tokens, 2)), x], 1)
        if self.is_lookup:
            return x + nn.Embed(x.shape[1], 2, name="table")(jnp.arange(x.shape[1]))
        return x + self.param("table", nn.initializers.zeros, x.shape)


def coordinates(*grid):
    centres = [(np.arange(side) + 0.5) / side for side in grid]
    return np.stack(np.meshgrid(*centres, indexing="ij"), -1).reshape(-1, 2)


def table_on(grid, net, table, **options):
    values = {"conv.weight": zeros(2, 3, 2, 2), "table.weight": table.astype("f4")}
    image = zeros(1, 2 * grid[0], 2 * grid[1], 3)
    variables = jinit.init(KEY, net, image, rules=rules_for(values, **options))
    return jax.tree.leaves(variables["params"]["table"])[0].reshape(-1, 2)


@pytest.mark.parametrize(
    ("grid", "tokens", "is_lookup"),
    [((12, 12), 1, False), ((24, 6), 0, False), ((16, 4), 5, True)],
)
def test_a_table_is_resized_to_the_grid_of_the_computation(grid, tokens, is_lookup):
    first, net = tensors({"x": (tokens, 2)})["x"], Patches(tokens, is_lookup)
    table = table_on(grid, net, np.vstack([first, coordinates(8, 8)]), resize="grid")
    np.testing.assert_array_equal(table[:tokens], first)
    assert abs(table[tokens:] - coordinates(*grid)).max() < 0.03


def test_a_grid_is_interpolated_as_timm_does():
    torch = pytest.importorskip("torch")
    old = tensors({"x": (1, 6, 6, 2)})["x"]
    ours = table_on((4, 10), Patches(), old.reshape(36, 2), resize="grid")
    theirs = torch.nn.functional.interpolate(
        torch.tensor(old).permute(0, 3, 1, 2), (4, 10), mode="bicubic", antialias=True
    )
    np.testing.assert_allclose(ours.T, theirs.reshape(2, -1), atol=1e-5)


def test_no_grid_is_guessed_or_grown():
    with pytest.raises(ValueError, match=r"would scramble.*resize='grid'"):
        table_on((6, 6), Patches(), coordinates(4, 4), grow=jinit.zeros)
    with pytest.raises(ValueError, match="no square grid"):
        table_on((6, 6), Patches(), coordinates(4, 5), resize="grid")
    source, bare = {"pos_embed": zeros(1, 196, 2)}, {"pos_embed": zeros(1, 256, 2)}
    for options in ({"resize": "grid"}, {"grow": jinit.zeros}):
        with pytest.raises(ValueError, match="inputs="):
            jinit.plan(bare, {"**": jinit.copy_from(source, **options)})


def test_a_table_of_text_positions_grows_and_one_stored_as_a_grid_is_resized():
    copy = jinit.copy_from({"pos": zeros(512, 2) + 1}, grow=jinit.zeros)
    assert jinit.reinit(KEY, {"pos": zeros(600, 2)}, {"**": copy})["pos"].sum() == 1024
    copy = jinit.copy_from(
        {"pos": coordinates(8, 8).reshape(1, 8, 8, 2)}, resize="grid"
    )
    table = jinit.reinit(KEY, {"pos": zeros(1, 8, 12, 2)}, {"**": copy})["pos"]
    assert abs(table.reshape(-1, 2) - coordinates(8, 12)).max() < 0.03


def test_a_group_norm_of_haiku_hides_no_image():
    def forward(z):
        image = hk.GroupNorm(2)(hk.Linear(24, name="fc")(z).reshape(1, 2, 3, 4))
        image = hk.GroupNorm(2)(hk.Conv2D(4, 1)(image))
        return hk.Linear(2, name="head")(hk.Flatten()(image))

    net, z = hk.transform(forward), zeros(1, 3)
    shapes = jax.eval_shape(net.init, KEY, z)
    layers = jinit.describe(shapes, z, forward=lambda tree, z: net.apply(tree, None, z))
    images = {path: context_of(layers[path]).flat_images for path in layers}
    assert {path: image for path, image in images.items() if image} == {
        "fc/w": ((1, (4, 6, False)),),
        "fc/b": ((0, (4, 6, False)),),
        "head/w": ((0, (4, 6, False)),),
    }
