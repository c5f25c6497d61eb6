"""Saved plans. A file is read back on bare arrays, of which nothing is known."""

import functools
import json
import pathlib

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from jinit import recipes, where
from jinit._apply.plan import planned_leaves
from jinit._model.tree import Tree
from tests.helpers import TOKENS, Mlp, Tied, Transformer, by_path, scanned

HERE = pathlib.Path(__file__).parent
X = np.ones((2, 8), "f4")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "plan.yaml"


def reloaded(plan, file):
    """The rules that come back, which are the same from YAML and from JSON."""
    jinit.save_rules(plan, file)
    jinit.save_rules(plan, file.with_suffix(".json"))
    rules = jinit.load_rules(file)
    assert jinit.load_rules(file.with_suffix(".json")) == rules
    return rules


def bare(tree):
    """The parameters in a flat dict, which tells nothing of their layers."""
    return {leaf.path: leaf.value for leaf in Tree(tree).parameters}


def assert_same_draws(plan, other):
    """Equal draws give equal values for every key, and need nothing compiled."""
    draws = {leaf.param.path: leaf.draw for leaf in planned_leaves(other)}
    for leaf in planned_leaves(plan):
        numbers, kind = jax.tree.flatten(leaf.draw)
        other_numbers, other_kind = jax.tree.flatten(draws[leaf.param.path])
        assert kind == other_kind, leaf.param.path
        np.testing.assert_equal(numbers, other_numbers)


def assert_same_values(tree, other):
    ours, theirs = (
        [np.asarray(leaf.value) for leaf in Tree(root).leaves if leaf.shape]
        for root in (tree, other)
    )
    np.testing.assert_equal(ours, theirs)


class FusedBlock(nn.Module):
    """Queries, keys and values in one kernel, head by head, and a scale of 1 + w."""

    @nn.compact
    def __call__(self, x, _):
        scale = 1 + self.param("scale", nn.initializers.zeros, (8,))
        normed = scale * x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
        qkv = nn.Dense(24, name="qkv")(normed).reshape(*x.shape[:2], 2, 12)
        mixed = nn.dot_product_attention(*jnp.split(qkv, 3, -1)).reshape(x.shape)
        return x + nn.Dense(8, name="out")(mixed), None


class FusedStack(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(16, 8, name="embed")
        x, _ = scanned(FusedBlock, 2, axis=1)(name="blocks")(embed(tokens), None)
        return embed.attend(x)


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.GroupNorm(2)(nn.Conv(4, (3, 3), feature_group_count=2)(x)))
        x += nn.Conv(4, (3, 3), padding="CIRCULAR", kernel_dilation=2)(x)
        x = nn.ConvTranspose(4, (4, 4), strides=(2, 2))(nn.relu(x))
        return nn.Dense(3)(x.mean((1, 2)))


def haiku_cell(x):
    cell = hk.LSTM(4)
    return hk.Linear(2)(cell(x, cell.initial_state(len(x)))[0])


def linen(net, x):
    layers = jinit.describe(net, x)
    shapes = {
        path: jax.ShapeDtypeStruct(param.shape, param.dtype)
        for path, param in layers.items()
    }
    return shapes, layers


def haiku():
    net = hk.without_apply_rng(hk.transform(haiku_cell))
    shapes = jax.eval_shape(net.init, jax.random.key(0), X)
    return shapes, jinit.describe(net.init, X, forward=net.apply)


def equinox():
    def build(key):
        return eqx.nn.GRUCell(8, 4, key=key)

    shapes = eqx.filter_eval_shape(build, jax.random.key(0))
    return shapes, jinit.describe(build, inputs=(X[0], X[0, :4]))


MODELS = {
    "scanned transformer": lambda: linen(Transformer(2, 8, scan=True), TOKENS),
    "fused": lambda: linen(FusedStack(), TOKENS),
    "deep relu": lambda: linen(Mlp(24), X),
    "deep sigmoid": lambda: linen(Mlp(12, activation=nn.sigmoid), X),
    "convolutions": lambda: linen(Convolutions(), np.ones((1, 6, 6, 2), "f4")),
    "haiku lstm": haiku,
    "equinox gru": equinox,
}


@functools.cache
def model(name):
    return MODELS[name]()


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


# That a recipe leaves some weight as it is doesn't matter here.
@pytest.mark.filterwarnings("ignore:recipes")
@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        slow("scanned transformer", recipes.auto()),
        slow("deep relu", recipes.auto()),
        slow("deep sigmoid", recipes.auto()),
        ("fused", recipes.auto()),
        ("convolutions", recipes.auto()),
        ("haiku lstm", recipes.auto()),
        ("equinox gru", recipes.auto()),
        slow("scanned transformer", recipes.torch_default()),
        slow("scanned transformer", recipes.t5()),
        slow("scanned transformer", recipes.vit()),
        ("fused", recipes.gpt2()),
        ("fused", recipes.llama()),
        ("convolutions", recipes.resnet()),
        ("convolutions", recipes.espnet("xavier_uniform")),
        ("convolutions", recipes.fixup()),
        ("convolutions", recipes.ppo(policy="Dense_0/*")),
        ("haiku lstm", recipes.keras_default()),
        ("haiku lstm", recipes.forget_bias()),
        ("equinox gru", recipes.torch_default()),
    ],
)
def test_a_recipes_choices_need_neither_the_recipe_nor_the_reader(name, recipe, file):
    shapes, layers = model(name)
    plan = jinit.plan(shapes, recipe, layers=layers)
    rules = reloaded(plan, file)
    assert "recipe" not in file.read_text()
    assert_same_draws(plan, jinit.plan(bare(shapes), rules))
    assert_same_draws(plan, jinit.plan(shapes, rules, layers=layers))


@pytest.mark.slow
def test_init_gives_the_same_weights(key, file):
    shapes, layers = model("fused")
    plan = jinit.plan(shapes, recipes.gpt2(), layers=layers)
    rules = reloaded(plan, file)
    assert_same_values(
        jinit.init(key, FusedStack(), TOKENS, rules=rules),
        jinit.init(key, FusedStack(), TOKENS, rules=recipes.gpt2()),
    )


def test_a_choice_for_each_layer_and_projection(key, file):
    def by_place(part):
        number = ("query", "key", "value").index(part.projection)
        return jinit.constant(10 * part.index + number) if number else jinit.keep

    shapes, layers = model("fused")
    rules = {"**/qkv/kernel": jinit.per_param(by_place)}
    saved = reloaded(jinit.plan(shapes, rules, layers=layers), file)
    arrays = jax.tree.map(lambda leaf: np.full(leaf.shape, -1, "f4"), shapes)
    kernel = jinit.reinit(key, arrays, saved)["blocks/qkv/kernel"]
    by_head = np.asarray(kernel)[0].reshape(2, 2, 3, 4)
    assert by_head[:, 1, :, 0].tolist() == [[-1, 1, 2], [-1, 11, 12]]


def test_a_later_reading_that_cuts_and_stacks_a_leaf_changes_nothing(file):
    shapes, layers = model("fused")
    plan = jinit.plan(shapes, {"**": jinit.normal()})
    assert len(plan["blocks/qkv/kernel"]) < len(layers["blocks/qkv/kernel"].parts)
    assert_same_draws(plan, jinit.plan(shapes, reloaded(plan, file), layers=layers))


@pytest.mark.parametrize(
    "rules",
    [
        {"weight_hh": jinit.with_rows(jinit.normal(), {5: jinit.zeros})},
        {"weight_hh": jinit.blocks(["zeros", "orthogonal", "keep"])},
        {"weight_hh": jinit.per_param(lambda _: jinit.blocks(["zeros", "ones"]))},
        {where(gate="new"): jinit.with_rows(jinit.normal(), {-1: jinit.zeros})},
        {"bias": jinit.constant(np.arange(12.0))},
        {"bias": jinit.masked(jinit.ones, np.arange(12) % 5 == 0)},
        {"weight_*": jinit.blend(jinit.compat.torch.xavier_uniform(), 0.5, 0.1)},
    ],
)
def test_rows_and_blocks_count_as_they_did(rules, file):
    shapes, _ = model("equinox gru")
    plan = jinit.plan(shapes, rules)
    assert_same_draws(plan, jinit.plan(bare(shapes), reloaded(plan, file)))


@pytest.mark.parametrize("path", ["embed/*", "head/kernel"])
def test_a_tie_has_the_axes_of_the_path_that_won(path, key, file):
    tied = nnx.eval_shape(Tied, key)
    plan = jinit.plan(tied, {path: jinit.orthogonal()})
    assert_same_draws(plan, jinit.plan(tied, reloaded(plan, file)))


def test_no_character_of_a_path_is_special(file):
    names = ["*", "**", "a{b,c}", "ab", "{", "[0]", "010", "true", "", "a: b", "“é\t"]
    shapes = dict.fromkeys(names, jax.ShapeDtypeStruct((2,), "f4"))
    numbered = jinit.per_param(lambda part: jinit.constant(names.index(part.path)))
    plan = jinit.plan(shapes, [(lambda part: part.path != "ab", numbered)])
    assert_same_draws(plan, jinit.plan(shapes, reloaded(plan, file)))


def test_a_modules_rules_are_saved_and_its_later_ones_are_not_asked(key, file):
    class Gate(nnx.Module):
        rules = (("proj/bias", jinit.constant(-2.0)),)

        def __init__(self, key):
            self.proj = nnx.Linear(2, 2, rngs=nnx.Rngs(key))

        def init_rules(self):
            return self.rules

    gate = nnx.eval_shape(Gate, key)
    plan = jinit.plan(gate, [])
    rules = reloaded(plan, file)
    Gate.rules = [("proj/*", jinit.ones)]
    made = jinit.init(key, Gate, rules=rules)
    assert made.proj.bias[...].tolist() == [-2, -2]
    np.testing.assert_allclose(made.proj.kernel[...], Gate(key).proj.kernel[...], 1e-6)


class NormedStep(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.WeightNorm(nn.Dense(8, use_bias=False))(x), None


def test_a_magnitude_follows_its_kernel_in_the_layers_that_change(key, file):
    net = scanned(NormedStep, 2)()
    layers = jinit.describe(net, X, None)
    shapes = jax.eval_shape(net.init, key, X, None)
    variables = jax.tree.map(lambda leaf: np.ones(leaf.shape, "f4"), shapes)
    second_kernel = where(role="kernel") & (lambda part: part.index == 1)
    plan = jinit.plan(variables, [(second_kernel, jinit.constant(2))], layers=layers)
    rules = reloaded(plan, file)
    redrawn = jinit.reinit(key, bare(variables), rules)
    (magnitude,) = [leaf for path, leaf in redrawn.items() if "scale" in path]
    np.testing.assert_allclose(magnitude, [[1] * 8, [32**0.5] * 8], 1e-6)
    np.testing.assert_equal(by_path(redrawn), by_path(plan.apply(key, variables)))


def test_statistics_restart_where_they_did(key, file):
    half = np.full(2, 0.5, "f4")
    variables = {
        "params": {name: {"scale": half, "bias": half} for name in "ab"},
        "batch_stats": {name: {"mean": half, "var": half} for name in "abc"},
    }
    plan = jinit.plan(variables, {"{a,c}/*": jinit.ones}, statistics="reset")
    rules = reloaded(plan, file)
    statistics = jinit.reinit(key, variables, rules)["batch_stats"]
    firsts = [float(leaf[0]) for leaf in jax.tree.leaves(statistics)]
    assert firsts == [0, 1, 0.5, 0.5, 0, 1]
    assert jinit.reinit(key, variables["params"], rules)["a"]["bias"][0] == 1


@pytest.mark.parametrize("statistics", [None, "keep", "reset"])
@pytest.mark.parametrize("recipe", [{"a/*": jinit.ones}, recipes.torch_default()])
def test_a_file_needs_no_word_on_statistics(recipe, statistics, key, file):
    half = np.full(2, 0.5, "f4")
    variables = {
        "params": {"a": {"scale": half, "bias": half}},
        "batch_stats": {name: {"mean": half, "var": half} for name in "ab"},
    }
    plan = jinit.plan(variables, recipe, statistics=statistics)
    redrawn = jinit.reinit(key, variables, reloaded(plan, file))
    assert_same_values(redrawn, plan.apply(key, variables))


def test_loaded_rules_can_be_overridden_and_saved_again(file):
    shapes, layers = model("haiku lstm")
    saved = reloaded(jinit.plan(shapes, recipes.keras_default(), layers=layers), file)
    rules = [jinit.Rule("linear/*", jinit.ones), *saved]
    assert reloaded(rules, file) == rules
    plan = jinit.plan(shapes, rules)
    assert plan["linear/w"][0].action == jinit.ones
    assert_same_draws(plan, jinit.plan(shapes, reloaded(plan, file)))


def test_another_model_is_refused(file):
    plan = jinit.plan({"a": X, "b": X}, {"a": jinit.normal()})
    with pytest.raises(ValueError, match="saved plan for another model") as error:
        jinit.plan({"a": X.T}, reloaded(plan, file))
    assert "a: (8, 2), but saved as (2, 8)" in str(error.value)
    assert "b: not in the model" in str(error.value)


@pytest.mark.parametrize(
    ("action", "fix"),
    [
        (jax.nn.initializers.normal(), "@jinit.scheme"),
        (jinit.scaled(lambda key, shape, dtype: X, 2), "@jinit.scheme"),
        (jinit.copy_from({"w": X}), "after load_rules"),
        (jinit.blend(jinit.copy_from({"w": X}), 0.5, 0.5), "after load_rules"),
    ],
)
def test_what_no_file_can_hold_is_refused(action, fix, file):
    file.write_text("old")
    with pytest.raises(TypeError, match=f"(?s)plan for 'w' can't be saved.*{fix}"):
        jinit.save_rules(jinit.plan({"w": X}, {"w": action}), file)
    assert [path.read_text() for path in file.parent.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"paths": "w"}, r"rules\[0\].paths: Expected a list"),
        ({"parts": ["ones"]}, "make no entry of a saved plan"),
        ({"init": None, "parts": ["ones"] * 2}, "a list of 1 schemes"),
        ({"layout": {"shape": [2]}}, "'weight' is missing"),
        ({"layout": {"shape": [2.5], "weight": {}}}, "shape: Expected a whole"),
        ({"layout": {"shape": [2], "weight": {"shape": [3]}}}, "disagree"),
        ({"layout": {"shape": [], "weight": {"shape": [], "in_axes": [0]}}}, "disagr"),
    ],
)
def test_a_damaged_entry_is_refused(changes, message, tmp_path):
    layout = {"shape": [2], "weight": {"shape": [2]}}
    item = {"paths": ["w"], "init": "ones", "layout": layout} | changes
    file = tmp_path / "plan.json"
    file.write_text(json.dumps([{key: item[key] for key in item if item[key]}]))
    with pytest.raises(ValueError, match=message):
        jinit.load_rules(file)


@pytest.mark.slow
def test_a_file_that_was_saved_earlier_gives_its_values():
    """Never change these two files: users hold such plans."""
    pinned = json.loads((HERE / "pinned_values.json").read_text())
    shapes = {
        path: jax.ShapeDtypeStruct(np.shape(values), "f4")
        for path, values in pinned.items()
    }
    rules = jinit.load_rules(HERE / "pinned_plan.yaml")
    drawn = jinit.reinit(jax.random.key(7), shapes, rules)
    for path, values in pinned.items():
        np.testing.assert_allclose(drawn[path], values, atol=2e-6, err_msg=path)


def test_mup_needs_no_base_model_once_it_is_saved(file):
    base, _ = linen(Mlp(2, 4), X)
    shapes, layers = linen(Mlp(2, 16), X)
    plan = jinit.plan(shapes, recipes.mup(base, check_readout=False), layers=layers)
    assert_same_draws(plan, jinit.plan(shapes, reloaded(plan, file)))


def test_the_statistics_of_masked_units_restart_as_they_did(key, file):
    half = np.full(2, 0.5, "f4")
    variables = {
        "params": {"norm": {"scale": half, "bias": half}},
        "batch_stats": {"norm": {"mean": half, "var": half}},
    }
    rules = {"norm/*": jinit.masked(jinit.ones, np.array([True, False]))}
    plan = jinit.plan(variables, rules, statistics="reset")
    redrawn = jinit.reinit(key, variables, reloaded(plan, file))
    assert_same_values(redrawn, plan.apply(key, variables))
