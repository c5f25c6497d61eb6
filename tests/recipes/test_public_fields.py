"""A user can write our recipes: they need only the public fields of `Param`."""

import ast
import collections
import functools
import math
import pathlib

import numpy as np
import pytest

import jinit
from tests.helpers import by_path
from tests.recipes.models import TOKENS, WIDTH, Language

KERNELS = jinit.where(role="kernel")
RESIDUALS = KERNELS & jinit.where(residual=True)
EMBEDDINGS = jinit.where(role="embedding")
BIASES = jinit.where(role="bias")
DEFAULTS = [(BIASES, jinit.zeros), (jinit.where(role="scale"), jinit.ones)]


def branch_count(parts):
    return sum({part.depth: part.calls for part in parts if RESIDUALS(part)}.values())


def gpt2(parts):
    scaled = jinit.normal(0.02 / math.sqrt(branch_count(parts)))
    return [(RESIDUALS, scaled), (KERNELS | EMBEDDINGS, jinit.normal(0.02)), *DEFAULTS]


def fixup(parts):
    kernel_counts = collections.Counter(part.depth for part in parts if KERNELS(part))

    def in_branch(part):
        factor = branch_count(parts) ** (-1 / (kernel_counts[part.depth] - 1))
        return jinit.variance_scaling(2 * factor, "fan_in", "normal")

    return [
        (RESIDUALS | (KERNELS & jinit.where(head=True)), jinit.zeros),
        (KERNELS & (lambda part: part.depth is not None), jinit.per_param(in_branch)),
        (KERNELS | EMBEDDINGS, jinit.he_normal(truncated=False)),
        *DEFAULTS,
    ]


def t5(parts):
    def kernel(part):
        head_size = part.head_size if part.projection == "query" else 1
        return jinit.normal((part.fan_in * head_size) ** -0.5)

    def embedding(part):
        logit_std = part.output_multiplier * part.fan_out**0.5 if part.head else 1
        return jinit.normal(1 / max(1, logit_std))

    return [
        (KERNELS, jinit.per_param(kernel)),
        (EMBEDDINGS, jinit.per_param(embedding)),
        *DEFAULTS,
    ]


def siren(parts):
    def kernel(part):
        bound = 1 / part.fan_in if part.level == 1 else math.sqrt(6 / part.fan_in) / 30
        return jinit.uniform(low=-bound, high=bound)

    def bias(part):
        return jinit.uniform(low=-(part.fan_in**-0.5), high=part.fan_in**-0.5)

    return [
        (KERNELS, jinit.per_param(kernel)),
        (BIASES, jinit.per_param(bias)),
        *DEFAULTS[1:],
    ]


SCANNED = Language(is_fused=True, stack="scanned", is_tied=True, after_head=0.5)
SHARED = Language(stack="shared", is_tied=True, after_head=0.5)


@functools.cache
def describe(net):
    return jinit.describe(net, TOKENS)


@pytest.mark.parametrize("by_user", [gpt2, fixup, t5, siren])
@pytest.mark.parametrize(
    "net",
    [SHARED, pytest.param(SCANNED, marks=pytest.mark.slow)],
    ids=["shared", "scanned"],
)
def test_a_users_version_gives_the_same_values(by_user, net, key):
    layers = describe(net)
    parts = [part for leaf in layers.values() for part in leaf.parts]
    tree = {path: np.ones(leaf.shape, leaf.dtype) for path, leaf in layers.items()}
    ours = getattr(jinit.recipes, by_user.__name__)()
    expected = by_path(jinit.reinit(key, tree, ours, layers=layers))
    drawn = by_path(jinit.reinit(key, tree, by_user(parts), layers=layers))
    for path in layers:
        np.testing.assert_array_equal(drawn[path], expected[path], err_msg=path)


def test_the_fields_of_a_scanned_leaf_and_its_parts():
    leaf = describe(SCANNED)["blocks/qkv/kernel"]
    assert (leaf.stack_axis, leaf.traced, leaf.level) == ((0,), True, None)
    assert [part.index for part in leaf.parts] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert [part.level for part in leaf.parts[::3]] == [1, 5, 9]
    query = leaf.parts[0]
    assert (query.shape, query.stack_axis) == ((WIDTH, WIDTH), ())
    assert query.parts == (query,)
    assert (query.head_size, query.calls, query.stock_block) == (12, 1, False)
    table = describe(SCANNED)["embed/embedding"]
    assert table.output_multiplier == pytest.approx(0.5)
    assert describe(SHARED)["blocks/down/kernel"].calls == 3


def test_the_fields_where_only_names_are_known():
    leaf = jinit.describe({"kernel": np.ones((2, 3))})["kernel"]
    assert (leaf.guessed, leaf.traced) == (True, False)
    assert (leaf.level, leaf.head_size) == (None, None)
    assert (leaf.calls, leaf.bias_count, leaf.output_multiplier) == (1, 1, 1)
    assert not leaf.replace(role="kernel").guessed


def test_no_recipe_but_auto_reaches_past_the_public_fields():
    allowed = {"jinit._params.param.Param", "jinit._params.stock.GRU_GATES"}
    private = {name for name in dir(jinit.Param) if name.startswith("_")}
    private |= {"_spec"}
    private -= set(dir(object))
    folder = pathlib.Path(jinit.recipes.__file__).parent
    files = set(folder.rglob("*.py")) - {
        *folder.glob("_auto*"),
        *folder.glob("_auto/*"),
    }
    assert len(files) > 5
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute):
                assert node.attr not in private, f"{file} reads {node.attr}"
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = f"{getattr(node, 'module', '')}.{alias.name}"
                    if "jinit._params" in name or "jinit._graph" in name:
                        assert name in allowed, f"{file} imports {name}"
