"""What a key gives is a promise. A change here is a break, unless it fixes a fault."""

import functools
import hashlib
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jinit
from tests.helpers import by_path
from tests.released import catalogue
from tests.schemes.catalogue import SHAPE, SOURCES, build

GOLDEN = pathlib.Path(__file__).with_name("golden.json")


def summary(array):
    """A few entries, and a weighted sum that any other entry would move."""
    flat = np.asarray(array, float).ravel()
    return [
        *flat[[0, flat.size // 2, -1]],
        flat @ np.cos(np.arange(flat.size)) / flat.size**0.5,
    ]


def tree_values():
    def stack(key):
        return nnx.vmap(lambda k: nnx.GRUCell(4, 6, rngs=nnx.Rngs(k)))(
            jax.random.split(key, 3)
        )

    def model(key):
        rngs = nnx.Rngs(key)
        cell, attention = (
            nnx.OptimizedLSTMCell(4, 6, rngs=rngs),
            nnx.MultiHeadAttention(2, 8, rngs=rngs),
        )
        return {"stack": stack(key), "cell": cell, "attention": attention}

    rules = [
        (jinit.where(role="recurrent_kernel"), jinit.orthogonal()),
        ("attention/query/kernel", jax.nn.initializers.he_uniform()),
        ("**", jinit.lecun_normal()),
    ]
    return by_path(jinit.init(jax.random.key(7), model, rules=rules))


@functools.cache
def every_layer():
    return jinit.init(jax.random.key(7), catalogue.EveryLayer)


def recipe_values(rules):
    values = by_path(jinit.reinit(jax.random.key(7), every_layer(), rules))
    return {path: summary(array)[-1] for path, array in values.items()}


def test_every_preset_and_recipe_is_pinned():
    pinned = {source.partition("(")[0] for source in catalogue.PRESETS}
    no_schemes = ("calculate_gain", "from_", "to_")
    assert pinned == {
        f"{framework}.{name}"
        for framework in jinit.compat.__all__
        for name in getattr(jinit.compat, framework).__all__
        if not name.startswith(no_schemes)
    }
    sources = catalogue.RECIPES + catalogue.COMPUTED_RECIPES
    pinned = {source.partition("(")[0] for source in sources}
    assert pinned == set(jinit.recipes.__all__) - {"mup_multipliers", "auto", "recycle"}


@pytest.mark.parametrize("source", catalogue.PRESETS)
def test_presets(source):
    drawn = catalogue.build(source)(jax.random.key(7), catalogue.PRESETS[source])
    expected = json.loads(GOLDEN.read_text())["presets"][source]
    np.testing.assert_allclose(summary(drawn), expected, atol=3e-6)


@pytest.mark.parametrize("source", catalogue.RECIPES)
def test_recipes(source):
    expected = json.loads(GOLDEN.read_text())["recipes"][source]
    assert recipe_values(catalogue.build(source)) == pytest.approx(expected, abs=3e-6)


@pytest.mark.parametrize("source", SOURCES)
def test_schemes(source):
    drawn = build(source)(jax.random.key(7), SHAPE)
    np.testing.assert_allclose(
        summary(drawn), json.loads(GOLDEN.read_text())["schemes"][source], atol=3e-6
    )


@pytest.mark.slow
def test_paths_stacks_and_gates():
    expected, values = json.loads(GOLDEN.read_text())["paths"], tree_values()
    assert values.keys() == expected.keys()
    for path, array in values.items():
        np.testing.assert_allclose(
            summary(array), expected[path], atol=3e-6, err_msg=path
        )


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_leaf_key_is_the_root_folded_with_the_sha256_of_its_path(impl):
    root = leaf_key = jax.random.key(7, impl=impl)
    digest = hashlib.sha256(b"encoder/0/w").digest()
    for word in (digest[:4], digest[4:8]):
        leaf_key = jax.random.fold_in(leaf_key, np.uint32(int.from_bytes(word, "big")))
    drawn = jinit.reinit(
        root, {"encoder": [{"w": jnp.zeros((4, 5))}]}, {"**": jinit.normal(1.0)}
    )
    np.testing.assert_allclose(
        drawn["encoder"][0]["w"], jax.random.normal(leaf_key, (4, 5)), rtol=2e-6
    )
