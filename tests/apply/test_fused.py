"""Actions that are written for a whole leaf of several gates or projections."""

import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jinit
from jinit import blocks, constant, keep, where, with_rows
from tests.graph import zoo

D, HEAD = 8, 2
X = jnp.ones((1, 3, D))
KEY = jax.random.key(0)
# The heads of the queries, keys and values, and whether they are stored head by head.
LAYOUTS = {
    "equal": ((4, 4, 4), False),
    "unequal": ((4, 1, 1), False),
    "head by head": ((4, 4, 4), True),
}
A, B, C = constant(1.0), constant(2.0), constant(3.0)


def take_apart(y, layout):
    """The queries, keys and values in the last axis of `y`, each as (heads, HEAD)."""
    heads, by_head = LAYOUTS[layout]
    if by_head:
        return jnp.split(y.reshape(*y.shape[:-1], heads[0], -1), 3, -1)
    parts = jnp.split(y, np.cumsum(heads)[:2] * HEAD, -1)
    return [part.reshape(*y.shape[:-1], -1, HEAD) for part in parts]


class Attention(nn.Module):
    layout: str

    @nn.compact
    def __call__(self, x):
        heads, _ = LAYOUTS[self.layout]
        q, k, v = take_apart(nn.Dense(sum(heads) * HEAD, name="qkv")(x), self.layout)
        k, v = (jnp.repeat(y, heads[0] // heads[1], -2) for y in (k, v))
        return x + nn.Dense(D, name="out")(zoo.attend(q, k, v).reshape(x.shape))


@functools.cache
def model(layout):
    """Parameters that are all 7, and their layers."""
    net = Attention(layout)
    shapes = jax.eval_shape(net.init, KEY, X)["params"]
    layers = jinit.describe(net, X)
    plan = jinit.plan(shapes, [], layers=layers)
    assert len(plan["qkv/kernel"]) == len(plan["qkv/bias"]) == 3
    return jax.tree.map(lambda leaf: np.full(leaf.shape, 7, "f4"), shapes), layers


def drawn(layout, rules, leaf="kernel"):
    params, layers = model(layout)
    return np.asarray(jinit.reinit(KEY, params, rules, layers=layers)["qkv"][leaf])


def counting(layout, leaf="kernel"):
    shape = model(layout)[0]["qkv"][leaf].shape
    return np.arange(np.prod(shape), dtype="f4").reshape(shape)


def values_of_projections(values, layout):
    return [set(np.unique(part).tolist()) for part in take_apart(values, layout)]


every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@every_layout
@pytest.mark.parametrize("leaf", ["kernel", "bias"])
def test_blocks_are_the_projections(layout, leaf):
    sizes = [heads * HEAD for heads in LAYOUTS[layout][0]]
    for action in (blocks([A, B, C]), blocks([A, B, C], axis=-1, sizes=sizes)):
        values = drawn(layout, {f"qkv/{leaf}": action}, leaf)
        assert values_of_projections(values, layout) == [{1}, {2}, {3}]


def test_a_block_may_be_kept_copied_chosen_or_cut_again():
    source = {"qkv": {"kernel": counting("equal")}}
    chosen = jinit.per_param(lambda part: blocks([A, B]))
    action = blocks([keep, jinit.copy_from(source), chosen])
    expected = counting("equal")
    expected[:, :8], expected[:, 16:20], expected[:, 20:] = 7, 1, 2
    np.testing.assert_array_equal(drawn("equal", {"qkv/kernel": action}), expected)


@pytest.mark.parametrize(
    "action", [blocks([A, B]), blocks([A] * 6), blocks([A, B, C], sizes=[12, 6, 6])]
)
@pytest.mark.parametrize("selector", ["qkv/kernel", where(projection=("key", "value"))])
def test_other_blocks_are_refused(action, selector):
    with pytest.raises(ValueError, match=r"3 gates or projections, of sizes \(8, 8, 8"):
        drawn("equal", [(selector, action)])


def test_a_rule_for_one_projection_may_cut_it():
    values = drawn("equal", [(where(projection="key"), blocks([A, B]))])
    assert values[0].tolist() == [7] * 8 + [1] * 4 + [2] * 4 + [7] * 8


@every_layout
def test_arrays_of_the_leaf_give_each_projection_its_entries(layout):
    array = counting(layout)
    cases = [
        (constant(array), array),
        (constant(array[0]), np.broadcast_to(array[0], array.shape)),
        (jinit.normal(0 * array, mean=array), array),
        (jinit.blend(constant(array), 1, 2), 7 + 2 * array),
        (blocks([constant(array[:4]), constant(array[4:])], axis=0), array),
    ]
    for action, expected in cases:
        np.testing.assert_array_equal(drawn(layout, {"qkv/kernel": action}), expected)


@every_layout
def test_rows_are_those_of_the_leaf(layout):
    rules = {"qkv/bias": with_rows(keep, {0: A, 9: B, -1: C})}
    expected = 7 + 0 * counting(layout, "bias")
    expected[[0, 9, -1]] = 1, 2, 3
    np.testing.assert_array_equal(drawn(layout, rules, "bias"), expected)

    row = counting(layout, "bias")
    rules = {"qkv/kernel": with_rows(keep, {0: constant(row), 1: blocks([A, B, C])})}
    values = drawn(layout, rules)
    np.testing.assert_array_equal(values[0], row)
    assert values_of_projections(values[1], layout) == [{1}, {2}, {3}]
    assert (values[2:] == 7).all()


def test_the_rows_of_one_projection_count_within_it():
    rules = [(where(projection="key", role="bias"), with_rows(keep, {0: A}))]
    assert np.flatnonzero(drawn("equal", rules, "bias") == 1).tolist() == [8]


@pytest.mark.parametrize("layout", ["equal", "head by head"])
def test_identity_makes_each_projection_pass_its_input(layout):
    for part in take_apart(drawn(layout, {"qkv/kernel": jinit.identity()}), layout):
        np.testing.assert_array_equal(part.reshape(D, D), np.eye(D))


def test_a_function_that_returns_the_whole_leaf_is_refused():
    rules = {"qkv/kernel": lambda key, shape, dtype: counting("equal")}
    with pytest.raises(ValueError, match=r"returned shape \(8, 24\)"):
        drawn("equal", rules)


@every_layout
def test_torch_presets_count_the_fans_of_the_fused_matrix(layout):
    params, layers = model(layout)
    outputs = params["qkv"]["kernel"].shape[1]
    torch = jinit.compat.torch
    stds = [
        ({"qkv/kernel": torch.xavier_uniform()}, (2 / (D + outputs)) ** 0.5),
        ({"qkv/kernel": torch.kaiming_normal(mode="fan_out")}, (2 / outputs) ** 0.5),
        ({"qkv/kernel": torch.orthogonal()}, outputs**-0.5),
        (jinit.recipes.torch_default(), (3 * D) ** -0.5),
    ]
    for rules, std in stds:
        parts = jinit.plan(params, rules, layers=layers)["qkv/kernel"]
        assert [part.std for part in parts] == pytest.approx([std] * 3)


def test_the_rows_and_arrays_of_a_cell_span_its_gates():
    cell = eqx.nn.GRUCell(2, 2, key=KEY)
    mean = np.arange(6.0)
    rules = {
        "weight_ih": with_rows(jinit.zeros, {3: A}),
        "bias": jinit.normal(0.0, mean=mean),
    }
    cell = jinit.reinit(KEY, cell, rules)
    assert cell.weight_ih[:, 0].tolist() == [0, 0, 0, 1, 0, 0]
    np.testing.assert_array_equal(cell.bias, mean)


def test_a_cell_that_stacks_its_inputs_is_cut_along_both_axes():
    net = hk.transform(lambda x: hk.LSTM(2)(x, hk.LSTMState(x[:, :2], x[:, :2])))

    def kernel(action):
        params = jinit.init(KEY, net.init, jnp.ones((1, 3)), rules={"**/w": action})
        return params["lstm/linear"]["w"]

    array = np.arange(40.0).reshape(5, 8)
    np.testing.assert_array_equal(kernel(constant(array)), array)
    assert kernel(blocks([A, B], axis=0))[:, 0].tolist() == [1, 1, 1, 2, 2]
