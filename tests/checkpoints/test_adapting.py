"""Each way to adapt is held to the function that it keeps."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from tests.checkpoints.helpers import KEY, rules_for, tensors
from tests.checkpoints.test_matching import Scanned, X, blocks, through
from tests.checkpoints.torch_layers import LAYERS, conv


def data(*shape):
    return tensors({"x": shape}, 1)["x"]


def copied(net, x, source, **how):
    return jinit.init(KEY, net, x, rules={"**": jinit.copy_from(source, **how)})


def test_new_tokens_at_the_mean_take_almost_no_probability():
    # As in trained tables, all rows share a direction that makes every logit very low.
    table, hidden = data(50, 8) - 3, np.ones(8)
    ours = {"embed": {"embedding": np.zeros((53, 8), "f4")}}
    ours["head"] = {"kernel": np.zeros((8, 53), "f4"), "bias": np.zeros(53, "f4")}
    values = {"embed.weight": table, "head.weight": table, "head.bias": data(50)}
    grown = jinit.reinit(KEY, ours, rules_for(values, grow="mean"))
    np.testing.assert_array_equal(grown["embed"]["embedding"][:50], table)
    np.testing.assert_allclose(
        grown["embed"]["embedding"][50:], [table.mean(0)] * 3, 1e-6
    )
    logits = hidden @ grown["head"]["kernel"] + grown["head"]["bias"]
    np.testing.assert_allclose(logits[50:], logits[:50].mean(), 1e-6)
    assert jax.nn.softmax(logits)[50:].sum() < 3 / 53
    tree = {"embed": {"embedding": jnp.asarray(table)}}
    again = jinit.reinit(KEY, ours, {"embed/*": jinit.copy_from(tree, grow="mean")})
    np.testing.assert_allclose(
        again["embed"]["embedding"], grown["embed"]["embedding"], 1e-6
    )


@pytest.mark.parametrize(
    ("layer", "small", "large", "options"),
    [
        (nn.Conv, (3, 3), (5, 5), {}),
        (nn.Conv, (1, 2), (4, 5), {"use_bias": False}),
        (nn.Conv, (3,), (5,), {"padding": "CAUSAL"}),
        (nn.ConvTranspose, (2,), (5,), {}),
    ],
)
def test_a_window_that_grows_with_zeros_keeps_its_function(
    layer, small, large, options
):
    x = data(1, *[6] * len(small), 2)
    old, new = layer(3, small, **options), layer(3, large, **options)
    source = jinit.init(KEY, old, x)
    grown = copied(new, x, source, grow=jinit.zeros)
    np.testing.assert_allclose(new.apply(grown, x), old.apply(source, x), atol=1e-5)
    back = copied(old, x, grown, resize="slice")
    np.testing.assert_array_equal(back["params"]["kernel"], source["params"]["kernel"])


def test_a_window_is_centred_where_only_its_shape_is_known():
    rules = {"**": jinit.copy_from({"kernel": np.ones((3, 3, 1, 1))}, grow="zeros")}
    grown = jinit.reinit(KEY, {"kernel": np.ones((5, 5, 1, 1), "f4")}, rules)
    np.testing.assert_array_equal(grown["kernel"].squeeze(), np.pad(np.ones((3, 3)), 1))


def test_a_slice_has_the_first_layers():
    values, net = blocks(4), Scanned(depth=2)
    rules = rules_for(values, rename={"h": "blocks"}, resize="slice")
    output = net.apply(jinit.init(KEY, net, X, rules=rules), X)
    np.testing.assert_allclose(output, through(values, 2), atol=1e-6)
    looped = {f"blocks_{n}/fc/bias": np.zeros(2, "f4") for n in range(2)}
    biases = {name: each for name, each in values.items() if "bias" in name}
    loaded = jinit.reinit(
        KEY, looped, rules_for(biases, rename={"h": "blocks"}, resize="slice")
    )
    np.testing.assert_array_equal(loaded["blocks_1/fc/bias"], values["h.1.fc.bias"][:2])


def test_a_slice_of_a_cell_is_the_cell_without_its_other_units():
    values, x = LAYERS["lstm"].tensors, data(4)
    state = (np.zeros(2, "f4"), data(2))
    small = nn.OptimizedLSTMCell(2)
    rules = rules_for(values, resize="slice")
    gates = (
        values["weight_ih_l0"][:, :3] @ x[:3] + values["weight_hh_l0"][:, :2] @ state[1]
    )
    i, _, g, o = (gates + values["bias_ih_l0"] + values["bias_hh_l0"]).reshape(4, 4)[
        :, :2
    ]
    expected = nn.sigmoid(o) * np.tanh(nn.sigmoid(i) * np.tanh(g))
    variables = jinit.init(KEY, small, state, x[:3], rules=rules)
    np.testing.assert_allclose(
        small.apply(variables, state, x[:3])[1], expected, atol=1e-6
    )
    cell = jinit.reinit(KEY, nnx.OptimizedLSTMCell(3, 2, rngs=nnx.Rngs(0)), rules)
    np.testing.assert_allclose(cell(state, x[:3])[1], expected, atol=1e-6)


def test_a_slice_of_attention_has_the_first_heads():
    layer, net = LAYERS["attention"], nn.MultiHeadAttention(1, qkv_features=2)
    values = layer.tensors
    with pytest.raises(ValueError, match="head_size="):
        jinit.init(KEY, net, layer.x, rules=rules_for(values, resize="slice"))
    rules = rules_for(values, resize="slice", head_size=2)
    variables = jinit.init(KEY, net, layer.x, rules=rules)
    values["out_proj.weight"][:, 2:] = 0
    expected = layer.function(values, layer.x)
    np.testing.assert_allclose(net.apply(variables, layer.x), expected, atol=1e-5)


def test_narrower_heads_are_cut_one_by_one_also_where_they_share_an_axis():
    def attention(key, heads, size):
        return eqx.nn.MultiheadAttention(heads, 4, qk_size=size, vo_size=size, key=key)

    wide = attention(KEY, 3, 4)
    rules = {"**": jinit.copy_from(wide, resize="slice")}
    narrow = jinit.init(KEY, attention, 2, 3, rules=rules)
    query = wide.query_proj.weight.reshape(3, 4, 4)[:2, :3].reshape(6, 4)
    output = wide.output_proj.weight.reshape(4, 3, 4)[:, :2, :3].reshape(4, 6)
    np.testing.assert_array_equal(narrow.query_proj.weight, query)
    np.testing.assert_array_equal(narrow.output_proj.weight, output)


@pytest.mark.parametrize("count", [1, 2, 4, 6])
def test_other_channels_keep_the_response_to_a_grey_image(count):
    values, grey = tensors({"weight": (2, 3, 2, 2), "bias": (2,)}), data(3, 3, 1)
    net, x = nn.Conv(2, (2, 2), padding="VALID"), grey.repeat(count, -1)
    variables = jinit.init(KEY, net, x, rules=rules_for(values, resize="channels"))
    expected = conv(values, grey.repeat(3, -1))
    np.testing.assert_allclose(net.apply(variables, x), expected, atol=1e-5)
    if count == 6:
        kernel = values["weight"].transpose(2, 3, 1, 0)
        np.testing.assert_allclose(
            variables["params"]["kernel"], np.tile(kernel, (2, 1)) / 2
        )


def test_an_inflated_window_sees_a_still_video_as_its_image():
    values, image = tensors({"weight": (2, 3, 2, 2), "bias": (2,)}), data(3, 3, 3)
    video, expected = np.stack([image] * 4), conv(values, image)
    net = nn.Conv(2, (4, 2, 2), padding="VALID")
    rules = rules_for(values, resize="inflate")
    output = net.apply(jinit.init(KEY, net, video, rules=rules), video)
    np.testing.assert_allclose(output[0], expected, atol=1e-5)
    layer = jinit.init(
        KEY, lambda k: eqx.nn.Conv3d(3, 2, (4, 2, 2), key=k), rules=rules
    )
    output = layer(video.transpose(3, 0, 1, 2))
    np.testing.assert_allclose(output[:, 0].transpose(1, 2, 0), expected, atol=1e-5)
    with pytest.raises(ValueError, match="resize= adapt other sizes"):
        jinit.init(KEY, net, video, rules=rules_for(values))


def test_no_adapting_hides_a_wrong_layout():
    rules = rules_for({"weight": data(2, 3)}, grow="zeros", resize="slice")
    with pytest.raises(ValueError, match="fits only as layout='flax'"):
        jinit.plan({"kernel": data(2, 3)}, rules)
    with pytest.raises(ValueError, match="Did you mean 'channels'"):
        jinit.copy_from({"w": data(1)}, resize="channel")


def test_a_files_heads_are_cut_one_by_one():
    values = LAYERS["attention"].tensors
    rules = rules_for(values, resize="slice", head_size=2)
    first_of_each_head = values["in_proj_weight"][:4:2]
    narrow = nn.MultiHeadAttention(2, qkv_features=2)
    kernel = jinit.init(KEY, narrow, data(3, 4), rules=rules)["params"]["query"][
        "kernel"
    ]
    np.testing.assert_array_equal(kernel[..., 0].T, first_of_each_head)
    biases = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
    flat = eqx.nn.MultiheadAttention(2, 4, qk_size=1, vo_size=1, **biases, key=KEY)
    flat = jinit.reinit(KEY, flat, rules)
    np.testing.assert_array_equal(flat.query_proj.weight, first_of_each_head)


@pytest.mark.parametrize("grow", [None, jinit.zeros])
@pytest.mark.parametrize("width", [3, 6])
def test_a_tuple_of_layers_repeats_one(width, grow):
    values, rename = blocks(2), {"h.0": ("h.0", "h.2")}
    model = {
        "h": {"fc": {"kernel": np.ones((3, 3, width)), "bias": np.ones((3, width))}}
    }
    rules = rules_for(values, rename=rename, grow=grow)
    if width > 3 and grow is None:
        with pytest.raises(ValueError, match="do not fit"):
            jinit.plan(model, rules)
        return
    kernel = jinit.reinit(KEY, model, rules)["h"]["fc"]["kernel"]
    expected = [values[f"h.{n}.fc.weight"].T for n in (0, 1, 0)]
    np.testing.assert_array_equal(kernel[..., :3], expected)
