"""What is left over on either side is one short error, for a tree as for a file."""

import jax
import numpy as np
import pytest
from flax import nnx

import jinit
from tests.checkpoints.helpers import KEY, dense, rules_for, tensors, zeros
from tests.checkpoints.test_matching import Scanned, X, blocks
from tests.checkpoints.torch_layers import LAYERS

MODEL = {"encoder": {f"layers_{n}": dense(3, 3) for n in range(2)}, "head": dense(3, 2)}
del MODEL["encoder"]["layers_1"]["bias"]


def complaint(model, rules):
    with pytest.raises(ValueError, match="does not fit the model") as caught:
        jinit.plan(model, rules)
    return str(caught.value)


def layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


@pytest.fixture(params=["tree", "checkpoint"])
def copy_with(request):
    """Makes a copy of `MODEL` with one more array, from either kind of source."""

    def copy(path, **options):
        entries = jax.tree.leaves_with_path(MODEL)
        names = [
            jax.tree_util.keystr(keys, simple=True, separator="/")
            for keys, _ in entries
        ]
        source = dict(zip(names, jax.tree.leaves(MODEL), strict=True))
        source[path] = zeros(3)
        if request.param == "checkpoint":
            source = jinit.checkpoint(source, layout="flax")
        return jinit.copy_from(source, **options)

    return copy


@pytest.mark.parametrize("selector", ["**", "encoder/**", "encoder/layers_*/*"])
@pytest.mark.parametrize(
    "extra", ["layers_1/bias", "layers_2/bias", "layers_0/adapter/scale"]
)
def test_a_bias_a_layer_or_an_adapter_more_is_refused(selector, extra, copy_with):
    path = f"encoder/{extra}"
    message = complaint(MODEL, {selector: copy_with(path)})
    assert f"Nothing uses these tensors:\n  - {path} (3,)" in message
    assert jinit.plan(MODEL, {selector: copy_with(path, ignore=path)})


def test_a_partial_copy_answers_only_for_its_part(copy_with):
    for rules in (
        {"encoder/**": copy_with("decoder/bias")},
        {"head/**": jinit.zeros, "**": copy_with("head/hidden/bias")},
    ):
        assert jinit.plan(MODEL, rules)["encoder/layers_0/bias"][0].changes
    for selector in ("**", ~jinit.where("head/*")):
        rules = [("head/*", jinit.zeros), (selector, copy_with("decoder/bias"))]
        assert "decoder/bias" in complaint(MODEL, rules)


def test_the_whole_message():
    model = {f"blocks_{n}": {"fc": dense(3, 3)} for n in range(3)} | {
        "out": dense(3, 2)
    }
    values = blocks(3) | tensors(layer("out", 5, 3) | {"mask": (7,)})
    message = complaint(model, rules_for(values, rename={"hh": "blocks"}))
    assert message.splitlines()[:11] == [
        "checkpoint(a mapping, 9 tensors) does not fit the model.",
        "These have no source:",
        "  - blocks_{0..2}/fc/bias (3,), kernel (3, 3)",
        "Nothing uses these tensors:",
        "  - h.{0..2}.fc.bias (3,), weight (3, 3)",
        "  - mask (7,)",
        "These do not fit:",
        "  - out/bias, from out.bias: (2,) here, (5,) in the source",
        "  - out/kernel, from out.weight: (3, 2) here, (5, 3) in the source",
        "No name has these whole segments to rename: ['hh'].",
        "Where only the names differ, pass rename=.",
    ]
    assert "jinit.port" in message


def test_nothing_is_suggested_by_order():
    norm = {"scale": zeros(3), "bias": zeros(3)}
    values = tensors(layer("sa_layer_norm", 3) | layer("output_layer_norm", 3))
    message = complaint({"LayerNorm_0": norm, "LayerNorm_1": norm}, rules_for(values))
    assert not any(paste in message for paste in ("rename={", "ignore=[", "layout={"))


@pytest.mark.slow
def test_a_missing_prefix_takes_a_screenful_and_is_named():
    words = [
        f"{n:o}".translate(str.maketrans("01234567", "abcdefgh")) for n in range(1500)
    ]
    bare = {f"{word}.bias": zeros(1) for word in words}
    nested = {f"bert.{name}": array for name, array in bare.items()}
    model = {word: {"bias": zeros(1)} for word in words}
    lines = complaint(model, rules_for(nested)).splitlines()
    assert len(lines) < 25
    assert lines[-1].endswith("Pass rename={'bert': ''}.")
    model = {"bert": model, "other": {"w": zeros(1)}}
    message = complaint(model, {"bert/**": jinit.copy_from(bare)})
    assert message.endswith("Pass at='bert' to copy_from.")


def test_a_prefix_that_could_be_either_is_not_suggested():
    values = tensors(layer("teacher.fc", 3, 3) | layer("student.fc", 3, 3))
    assert "rename={" not in complaint({"fc": dense(3, 3)}, rules_for(values))


def test_a_rename_that_changes_nothing_is_refused():
    with pytest.raises(ValueError, match=r"\['decoder'\], but no name"):
        jinit.copy_from(MODEL, rename={"decoder": "encoder"})


def test_the_layers_that_a_shallower_model_leaves_are_named():
    model = jax.eval_shape(Scanned(depth=2).init, KEY, X)
    message = complaint(model, rules_for(blocks(4), rename={"h": "blocks"}))
    assert "h.{2..3}.fc.bias" in message
    assert "resize='slice'" in message
    looped = {f"blocks_{n}": {"fc": dense(3, 3)} for n in range(2)}
    deeper = {"blocks": {"fc": {"kernel": zeros(4, 3, 3), "bias": zeros(4, 3)}}}
    assert "Nothing uses" in complaint(looped, {"**": jinit.copy_from(deeper)})
    assert jinit.plan(looped, {"**": jinit.copy_from(deeper, resize="slice")})
    looped |= {f"blocks_{n}": {"fc": dense(3, 3)} for n in range(5)}
    assert "blocks_4/fc" in complaint(looped, {"**": jinit.copy_from(deeper)})


def test_statistics_are_never_dropped_in_silence():
    values = {f"bn.{name}": x for name, x in LAYERS["batch norm"].tensors.items()}
    model = {"bn": nnx.BatchNorm(4, rngs=nnx.Rngs(0))}
    message = complaint({"bn": nnx.state(model["bn"], nnx.Param)}, rules_for(values))
    assert "a model that includes its state" in message
    parameters = {name: x for name, x in values.items() if "running" not in name}
    assert "bn/mean (4,), var (4,)" in complaint(model, rules_for(parameters))
    rules = rules_for(parameters, ignore="**.running_*")
    assert "bn/mean" not in jinit.plan(model, rules)

    norm = {"scale": values["bn.weight"], "bias": values["bn.bias"]}
    running = {name: values[f"bn.{name}"] for name in ("running_mean", "running_var")}
    loaded = jinit.reinit(KEY, model, {"**": jinit.copy_from({"bn": norm | running})})
    np.testing.assert_array_equal(loaded["bn"].var[...], running["running_var"])
    source = {"params": {"bn": norm}, "batch_stats": {"norm": running}}
    assert "norm/running_mean" in complaint(model, {"**": jinit.copy_from(source)})


def test_an_integer_tensor_is_left_over_if_it_may_be_a_buffer_of_ours():
    values = tensors(layer("fc", 3, 3)) | {"shuffle": np.array([2, 0, 1])}
    model = {"fc": dense(3, 3)}
    assert jinit.plan(model, rules_for(values))
    model["order"] = np.arange(3)
    assert "shuffle (3,)" in complaint(model, rules_for(values))
    loaded = jinit.reinit(KEY, model, rules_for(values, rename={"shuffle": "order"}))
    assert loaded["order"].tolist() == [2, 0, 1]
