import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.nn import initializers

import jinit
from tests.schemes.catalogue import SHAPE

NAMES = [name for name in dir(initializers) if not name.startswith("_")]
PRESETS = [
    name
    for name in NAMES
    if name.endswith(("_uniform", "_normal")) and "trunc" not in name
]
CALLS = [
    *((name, ()) for name in PRESETS),
    ("he_normal", ((0, 1), 2)),
    ("glorot_uniform", (1, 2, 0)),
    ("constant", (1.5,)),
    ("uniform", ()),
    ("uniform", (3.0,)),
    ("normal", ()),
    ("normal", (np.linspace(0.1, 1, 40, dtype="float32"),)),
    ("truncated_normal", ()),
    ("truncated_normal", (0.5, jnp.float32, -1.0, 3.0)),
    ("variance_scaling", (1.0, "fan_in", "normal", -2, 0)),
    *(
        ("variance_scaling", (0.3, mode, "uniform"))
        for mode in ("fan_out", "fan_avg", "fan_geo_avg")
    ),
]


def assert_same(ours, theirs):
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.dtype == theirs.dtype
    np.testing.assert_allclose(
        ours, theirs, rtol=2e-6, atol=5e-7 * float(abs(theirs).max())
    )


@pytest.mark.parametrize(
    "name", [name for name in NAMES if name not in ("Initializer", "zeros", "ones")]
)
def test_positional_arguments_are_those_of_jax(name):
    ours = inspect.signature(getattr(jinit, name)).parameters
    theirs = inspect.signature(getattr(initializers, name)).parameters
    assert [n for n, p in ours.items() if p.kind is not p.KEYWORD_ONLY] == list(theirs)
    for label, parameter in theirs.items():
        assert ours[label].default == (
            None if label.endswith("axis") else parameter.default
        )


@pytest.mark.parametrize(("name", "args"), CALLS)
def test_values_are_those_of_jax(name, args, key):
    ours, theirs = (
        getattr(library, name)(*args)(key, (5, 30, 40))
        for library in (jinit, initializers)
    )
    assert_same(ours, theirs)


def test_zeros_and_ones(key):
    for name in ("zeros", "ones"):
        assert getattr(jinit, name)() is getattr(jinit, name)
        for dtype in (jnp.float32, jnp.int8, bool, jnp.complex64):
            ours, theirs = (
                getattr(library, name)(None, (2,), dtype)
                for library in (jinit, initializers)
            )
            np.testing.assert_array_equal(ours, theirs, strict=True)


def test_the_far_tails_of_a_large_normal(key):
    assert_same(
        *(library.normal(1.0)(key, (2048, 2048)) for library in (jinit, initializers))
    )


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg", "philox2x32"])
def test_other_key_types(impl):
    key = jax.random.key(1, impl=impl)
    assert_same(*(library.he_normal()(key, SHAPE) for library in (jinit, initializers)))


def test_threefry_that_is_not_partitionable(key):
    with jax.threefry_partitionable(False):
        assert_same(
            *(library.he_normal()(key, SHAPE) for library in (jinit, initializers))
        )


@pytest.mark.parametrize("name", ["normal", "he_normal", "he_uniform"])
def test_float64(name, key):
    with jax.enable_x64(True):
        ours, theirs = (
            getattr(library, name)()(key, SHAPE) for library in (jinit, initializers)
        )
        assert ours.dtype == "float64"
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)


@pytest.mark.parametrize("distribution", ["normal", "uniform"])
def test_complex(distribution, key):
    inits = (
        library.variance_scaling(1.0, "fan_in", distribution)
        for library in (jinit, initializers)
    )
    assert_same(*(init(key, SHAPE, jnp.complex64) for init in inits))


@pytest.mark.slow
@settings(max_examples=25)
@given(data=st.data(), shape=st.lists(st.integers(1, 3), min_size=2, max_size=4))
def test_fans_are_those_that_jax_scales_by(data, shape):
    axes = st.integers(-len(shape), len(shape) - 1)
    several = st.lists(axes, max_size=2, unique_by=lambda axis: axis % len(shape))
    chosen = data.draw(st.tuples(axes | several, axes | several, several))
    key, ours = jax.random.key(0), jinit.fans(shape, *chosen)
    unit = jax.random.uniform(key, shape, minval=-1)
    for mode, fan in zip(("fan_in", "fan_out"), ours, strict=True):
        theirs = initializers.variance_scaling(1 / 3, mode, "uniform", *chosen)(
            key, shape
        )
        np.testing.assert_allclose(theirs, np.asarray(unit) / fan**0.5, rtol=1e-5)
