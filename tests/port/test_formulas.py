"""Formulas give the same in NumPy, as text, and backwards. These need no PyTorch."""

import sys

import flax.linen as nn
import jax
import numpy as np
import pytest

import jinit
from jinit._port import formula

SHAPE = (6, 4, 2)
TENSORS = dict(
    zip(["a.0", "b"], np.random.default_rng(0).random((2, *SHAPE), "f4"), strict=True)
)


def load(leaves, shape, tensors=TENSORS):
    source = jinit.checkpoint(tensors, layout="flax", leaves=leaves, ignore="**")
    rules = {"**": jinit.copy_from(source)}
    return jinit.reinit(jax.random.key(0), {"w": np.zeros(shape, "f4")}, rules)["w"]


def random_formula(rng):
    result = formula.tensor("a.0", SHAPE)
    if rng.random() < 0.3:
        result = result.plus(formula.tensor("b", SHAPE))
    elif rng.random() < 0.3:
        result = formula.concat([result, formula.tensor("b", SHAPE)], 1)
    for _ in range(4):
        axis = int(rng.integers(len(result.shape)))
        size = result.shape[axis]
        options = [
            result.transposed(rng.permutation(len(result.shape))),
            result.reshaped((1, int(np.prod(result.shape[:-1])), result.shape[-1])),
            result.take(rng.permutation(size), axis),
            result.take(np.arange(size)[::-1], axis),
            result.take(np.arange(size // 2, size), axis),
            result.shifted(-1),
        ]
        result = options[rng.integers(len(options))]
    return result


@pytest.mark.parametrize("seed", range(20))
def test_a_formula_reads_back_and_inverts(seed):
    made = random_formula(np.random.default_rng(seed))
    expected = made.evaluate(TENSORS)
    np.testing.assert_allclose(load({"w": made.text}, made.shape), expected, atol=1e-6)
    inverse = {name: np.ma.filled(part, 0) for name, part in made.invert(2 * expected)}
    np.testing.assert_allclose(made.evaluate(inverse), 2 * expected, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<c>.T", "no tensor 'c'"),
        ("<b>.T", "other axes"),
        ("<b>.chunk(4, 0)[0]", "no such chunk"),
        ("<b>.take(0, (4, (3, 1)))", "too few entries"),
        ("print(<b>)", "no operation"),
        ("<b>.(", "can't make 'w'"),
    ],
)
def test_a_wrong_formula_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        load({"w": text}, SHAPE)


def test_a_formulas_result_can_grow():
    source = jinit.checkpoint({"b": TENSORS["b"]}, layout="flax", leaves={"w": "<b>"})
    tree, key = {"w": np.ones((7, 4, 2), "f4")}, jax.random.key(0)
    with pytest.raises(ValueError, match=r"\(6, 4, 2\)"):
        jinit.reinit(key, tree, {"**": jinit.copy_from(source)})
    grown = jinit.reinit(key, tree, {"**": jinit.copy_from(source, grow=jinit.zeros)})
    np.testing.assert_array_equal(grown["w"], [*TENSORS["b"], np.zeros((4, 2))])


def test_a_prefix_that_the_source_lacks():
    np.testing.assert_array_equal(load({"w": "<model.b>"}, SHAPE), TENSORS["b"])


def test_without_pytorch_the_error_says_how_to_install_it(key, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"pip install 'jinit\[torch\]'"):
        jinit.port(key, nn.Dense(2), np.ones(2), reference=None)
