"""Leftovers are one error, and what it says to paste mends them."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from tests.checkpoints.helpers import KEY, pasted, rules_for, tensors
from tests.checkpoints.test_finding import Scanned, X, blocks, dense
from tests.checkpoints.torch_layers import LAYERS

TOKENS = np.zeros((1, 5), int)


def complaint(model, values, **options):
    with pytest.raises(ValueError, match="does not fit the model") as caught:
        jinit.plan(model, rules_for(values, **options))
    return str(caught.value)


def followed(model, values, layers=None, rounds=1, **options):
    """The plan's sources by path, after doing as the messages say."""
    for _ in range(rounds):
        with pytest.raises(ValueError, match="does not fit the model") as caught:
            jinit.plan(model, rules_for(values, **options), layers=layers)
        options |= pasted(caught.value)
    plan = jinit.plan(model, rules_for(values, **options), layers=layers)
    sources = {path: plan[path][-1].source[0] for path in plan}
    return sources, options


def layer(name, *shape, bias=True):
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


def encoder(depth):
    """Named as BERT's tensors are."""
    shapes = layer("bert.embeddings.word_embeddings", 11, 4, bias=False)
    shapes |= layer("bert.pooler.dense", 4, 4)
    for n in range(depth):
        block = f"bert.encoder.layer.{n}"
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            shapes |= layer(f"{block}.attention.{name}", 4, 4)
        shapes |= layer(f"{block}.attention.output.LayerNorm", 4)
        shapes |= layer(f"{block}.intermediate.dense", 8, 4)
        shapes |= layer(f"{block}.output.dense", 4, 8)
        shapes |= layer(f"{block}.output.LayerNorm", 4)
    return tensors(shapes)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = nn.LayerNorm()(x + nn.MultiHeadAttention(2)(x))
        hidden = nn.gelu(nn.Dense(8)(x))
        return nn.LayerNorm()(x + nn.Dense(4)(hidden)), None


class Encoder(nn.Module):
    """With no name of its author's choosing."""

    is_scanned: bool

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(11, 4)(tokens)
        if self.is_scanned:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            return nn.scan(Block, length=3, **axes)()(x, None)[0]
        for _ in range(3):
            x, _ = Block()(x)
        return x


@pytest.mark.parametrize("depth", [3, 5])
@pytest.mark.parametrize("is_scanned", [False, True])
def test_one_round_places_an_encoder(is_scanned, depth):
    net = Encoder(is_scanned)
    model, layers = jax.eval_shape(net.init, KEY, TOKENS), jinit.describe(net, TOKENS)
    sources, options = followed(model, encoder(depth), layers)
    block = "ScanBlock_0" if is_scanned else "Block_2"
    for ours, theirs in {
        "MultiHeadAttention_0/key/kernel": "attention.self.key.weight",
        "MultiHeadAttention_0/out/bias": "attention.output.dense.bias",
        "LayerNorm_0/scale": "attention.output.LayerNorm.weight",
        "LayerNorm_1/bias": "output.LayerNorm.bias",
        "Dense_1/kernel": "output.dense.weight",
    }.items():
        assert sources[f"{block}/{ours}"] == f"bert.encoder.layer.2.{theirs}"
    assert len(options["rename"]) <= 10
    assert "bert.pooler.**" in options["ignore"]


@pytest.mark.parametrize("is_stacked", [False, True])
def test_one_round_places_a_model_without_named_blocks(is_stacked):
    def block(x):
        x = hk.LayerNorm(-1, True, True)(x)
        x += hk.Linear(4)(jax.nn.relu(hk.Linear(4)(x)))
        return hk.LayerNorm(-1, True, True)(x)

    def forward(x):
        return hk.layer_stack(2)(block)(x) if is_stacked else block(block(x))

    shapes = {}
    for name in ("0.linear1", "0.linear2", "1.linear1", "1.linear2"):
        shapes |= layer(f"h.{name}", 4, 4)
        shapes |= layer(f"h.{name.replace('linear', 'norm')}", 4)
    net, x = hk.transform(forward), np.ones((1, 4), "f4")
    model, layers = jax.eval_shape(net.init, KEY, x), jinit.describe(net, x)
    sources, options = followed(model, tensors(shapes), layers)
    if is_stacked:
        assert len(options["rename"]) <= 5
    else:
        assert sources["linear_1/w"] == "h.0.linear2.weight"
        assert sources["layer_norm_2/scale"] == "h.1.norm1.weight"


def test_the_whole_message():
    model = {f"blocks_{n}": {"fc": dense(3, 3)} for n in range(3)} | {
        "out": dense(3, 2)
    }
    values = blocks(3) | tensors(layer("out", 5, 3) | {"mask": (7,)})
    assert complaint(model, values, rename={"hh": "blocks"}).splitlines() == [
        "checkpoint(a mapping, 9 tensors) does not fit the model.",
        "These have no source:",
        "  - blocks_{0..2}/fc/bias (3,), kernel (3, 3)",
        "Nothing uses these tensors:",
        "  - h.{0..2}.fc.bias (3,), weight (3, 3)",
        "  - mask (7,)",
        "These do not fit:",
        "  - out/bias, from out.bias: (2,) here, (5,) in the source (resize='slice' "
        "would take its leading part)",
        "  - out/kernel, from out.weight: (3, 2) here, (5, 3) in the source "
        "(resize='slice' would take its leading part)",
        "If the model needs none of what remains, pass ignore=['mask']",
        "No name has these whole segments to rename: ['hh'].",
        "Shapes, names and order suggest the renaming below. Check it.",
        "rename={'h': 'blocks'}",
    ]


def test_two_rounds_for_a_fused_tensor_in_the_other_layout():
    shapes = {"attn.c_attn.weight": (4, 12), "attn.c_attn.bias": (12,)}
    values = tensors(shapes | layer("attn.c_proj", 4, 4))
    model = {"mha": nnx.MultiHeadAttention(2, 4, rngs=nnx.Rngs(0))}
    sources, options = followed(model, values, rounds=2)
    assert options["layout"] == "flax"
    assert sources["mha/value/kernel"] == "attn.c_attn.weight"


def test_a_mixed_layout_is_not_turned_round_as_a_whole():
    values = tensors({"a.weight": (2, 3), "b.weight": (3, 2)})
    model = {name: {"kernel": np.zeros((3, 2), "f4")} for name in "ab"}
    assert followed(model, values)[1] == {"layout": {"b.weight": "flax", "**": "torch"}}


def test_pytorchs_packed_attention_and_cells_are_paired_as_wholes():
    values = {f"self_attn.{n}": x for n, x in LAYERS["attention"].tensors.items()}
    values |= {f"rnn.{n}": x for n, x in LAYERS["deep lstm"].tensors.items()}
    biases = {f"use_{each}_bias": True for each in ("query", "key", "value", "output")}
    model = {
        "mixer": eqx.nn.MultiheadAttention(2, 4, **biases, key=KEY),
        "cells": [
            {way: eqx.nn.LSTMCell(4, 2, key=KEY) for way in ("forward", "backward")}
            for _ in range(2)
        ],
    }
    sources, _ = followed(model, values)
    assert sources["mixer/key_proj/weight"] == "self_attn.in_proj_weight"
    assert sources["cells/1/backward/weight_hh"] == "rnn.weight_hh_l1_reverse"
    assert sources["cells/0/forward/weight_hh"] == "rnn.weight_hh_l0"


def test_a_name_that_means_one_thing_in_the_stem_and_another_in_blocks():
    shapes = layer("conv1", 4, 3, 3, 3, bias=False) | {"cls_token": (1, 1, 4)}
    for block in ("layer1.0", "layer1.1", "layer2.0", "layer2.1"):
        for name in ("conv1", "conv2"):
            shapes |= layer(f"{block}.{name}", 4, 4, 3, 3, bias=False)

    class Pair(hk.Module):
        def __call__(self, x):
            first, second = (hk.Conv2D(4, 3, with_bias=False) for _ in range(2))
            return second(first(x))

    def forward(x):
        x = hk.Conv2D(4, 3, with_bias=False, name="stem")(x)
        x += hk.get_parameter("cls", (4,), init=jnp.zeros)
        return hk.Sequential([Pair() for _ in range(4)])(x)

    model = jax.eval_shape(
        hk.transform(forward).init, KEY, np.zeros((1, 3, 3, 3), "f4")
    )
    sources, _ = followed(model, tensors(shapes))
    assert sources["cls"] == "cls_token"
    assert sources["stem/w"] == "conv1.weight"
    assert sources["pair/conv2_d/w"] == "layer1.0.conv1.weight"
    assert sources["pair_2/conv2_d_1/w"] == "layer2.0.conv2.weight"


def test_a_sequential_goes_by_its_order_and_the_message_says_so():
    values = tensors(
        {k: v for n in range(12) for k, v in layer(f"net.{2 * n}", 3, 3).items()}
    )
    model = {f"Dense_{n}": dense(3, 3) for n in range(12)}
    assert "Little but their order places net.{0,2..22}" in complaint(model, values)
    sources, _ = followed(model, values)
    assert all(sources[f"Dense_{n}/bias"] == f"net.{2 * n}.bias" for n in range(12))


def test_what_fits_already_is_not_renamed_away():
    values = tensors(layer("norm", 3) | layer("h.0.norm", 3) | layer("h.1.norm", 3))
    norm = {"scale": np.zeros(3, "f4"), "bias": np.zeros(3, "f4")}
    sources, _ = followed({"final_norm": norm, "h": [{"norm": norm}] * 2}, values)
    assert sources["final_norm/scale"] == "norm.weight"
    assert sources["h/1/norm/scale"] == "h.1.norm.weight"


def test_the_layers_that_a_shallower_model_leaves_are_named():
    model = jax.eval_shape(Scanned(depth=2).init, KEY, X)
    message = complaint(model, blocks(4), rename={"h": "blocks"})
    assert "h.{2..3}.fc.bias" in message
    assert "resize='slice'" in message
    tree = {f"h_{n}": dense(3, 3) for n in range(4)}
    with pytest.warns(UserWarning, match=r"h_\{2..3\}/kernel"):
        jinit.plan(
            {"h_0": tree["h_0"], "h_1": tree["h_1"]}, {"**": jinit.copy_from(tree)}
        )


def test_a_tensor_is_no_leftover_if_another_rule_claims_its_target():
    values = tensors(layer("body", 3, 3) | layer("head", 9, 3))
    model, (copy,) = (
        {"body": dense(3, 3), "head": dense(3, 2)},
        rules_for(values).values(),
    )
    assert not jinit.plan(model, {"head/*": jinit.keep, "**": copy})["head/bias"][
        0
    ].changes
    with pytest.raises(ValueError, match=r"no rule claims it:\n  - head\.bias"):
        jinit.plan(model, {"body/*": copy})


def test_statistics_are_never_dropped_in_silence():
    values = {f"bn.{name}": x for name, x in LAYERS["batch norm"].tensors.items()}
    model = {"bn": nnx.BatchNorm(4, rngs=nnx.Rngs(0))}
    message = complaint({"bn": nnx.state(model["bn"], nnx.Param)}, values)
    assert "The tree has no running statistics" in message
    parameters = {name: x for name, x in values.items() if "running" not in name}
    assert "bn/mean (4,), var (4,)" in complaint(model, parameters)
    assert "bn/mean" not in jinit.plan(
        model, rules_for(parameters, ignore="**.running_*")
    )

    own = {"scale": values["bn.weight"], "bias": values["bn.bias"]}
    running = {name: values[f"bn.{name}"] for name in ("running_mean", "running_var")}
    loaded = jinit.reinit(KEY, model, {"**": jinit.copy_from({"bn": own | running})})
    np.testing.assert_array_equal(loaded["bn"].var[...], running["running_var"])
    for misplaced in ({"norm": running}, {"bn": {"mu": own["bias"]}}):
        source = {"params": {"bn": own}, "batch_stats": misplaced}
        with pytest.raises(ValueError, match=r"statistics of bn.*fit nowhere"):
            jinit.plan(model, {"**": jinit.copy_from(source)})


def test_numbers_that_tell_a_blocks_parts_apart_and_blocks_that_say_nothing():
    parts = {"encoder": ["self_attn"], "decoder": ["self_attn", "encoder_attn"]}
    shapes, model = {}, {}
    for (side, attentions), ours in zip(parts.items(), "ba", strict=True):
        for n in range(3):
            for place, attention in enumerate(attentions):
                shapes |= layer(f"{side}.layers.{n}.{attention}.q_proj", 3, 3)
                model[f"{ours}/Block_{n}/Mixer_{place}/wq"] = dense(3, 3)
    sources, _ = followed(model, tensors(shapes))
    assert (
        sources["b/Block_1/Mixer_0/wq/bias"] == "encoder.layers.1.self_attn.q_proj.bias"
    )
    assert (
        sources["a/Block_2/Mixer_1/wq/bias"]
        == "decoder.layers.2.encoder_attn.q_proj.bias"
    )


def test_blocks_within_blocks_take_one_rename_for_each_level():
    places = list(np.ndindex(3, 4))
    layers = {"up": (2, 5), "down": (5, 3)}
    source = tensors(
        {
            f"layers.{n}.mlp.experts.{e}.{name}_proj.weight": shape[::-1]
            for n, e in places
            for name, shape in layers.items()
        }
    )
    expert = {name: {"kernel": np.zeros(shape, "f4")} for name, shape in layers.items()}
    model = {f"b_{n}": {f"e_{e}": expert for e in range(4)} for n in range(3)}
    with pytest.raises(ValueError, match="rename=") as caught:
        jinit.reinit(KEY, model, rules_for(source))
    rename = pasted(caught.value)["rename"]
    assert len(rename) == 4
    loaded = jinit.reinit(KEY, model, rules_for(source, rename=rename))
    for n, e in places:
        expected = source[f"layers.{n}.mlp.experts.{e}.up_proj.weight"].T
        np.testing.assert_array_equal(
            loaded[f"b_{n}"][f"e_{e}"]["up"]["kernel"], expected
        )


def test_a_search_that_was_given_up_is_not_reported_as_fruitless(monkeypatch):
    for module in ("message", "pairing"):
        limit = f"jinit._checkpoints.suggestions.{module}.MOST_COMPARISONS"
        monkeypatch.setattr(limit, 3)
    model = {name: {"bias": np.zeros(3, "f4")} for name in "ab"}
    source = tensors({"x.bias": (3,), "y.bias": (3,)})
    with pytest.raises(ValueError, match="Too many are left") as caught:
        jinit.reinit(KEY, model, rules_for(source))
    assert "Nothing in the source looks like" not in str(caught.value)


def test_a_suggested_split_says_that_its_order_is_a_guess():
    model = {name: {"kernel": np.zeros((4, 4), "f4")} for name in ("q", "k", "v")}
    source = tensors({"query_key_value.weight": (12, 4)})
    with pytest.raises(ValueError, match="the order within query_key_value") as caught:
        jinit.reinit(KEY, model, rules_for(source))
    assert pasted(caught.value)["rename"] == {"query_key_value": ("q", "k", "v")}
