import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jinit
from tests.helpers import assert_orthonormal

NARROW = [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2]


def floats(array):
    return np.asarray(array).astype(np.float64)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_narrow_normal_is_the_float32_draw_rounded(dtype, key):
    wide = np.asarray(jinit.normal(1.0)(key, (512, 512)))
    np.testing.assert_array_equal(
        floats(jinit.normal(1.0)(key, (512, 512), dtype)), floats(wide.astype(dtype))
    )


@pytest.mark.slow
def test_he_in_bfloat16_keeps_a_signal(key):
    x = np.random.default_rng(0).normal(size=(32, 2048)).astype(np.float32)
    for layer_key in jax.random.split(key, 10):
        x = np.maximum(
            x
            @ np.asarray(
                jinit.he_normal()(layer_key, (2048, 2048), jnp.bfloat16), np.float32
            ),
            0,
        )
    assert 0.7 < np.sqrt(np.mean(x**2)) < 1.4


def test_small_scales_survive(key):
    eight = floats(jinit.lecun_normal()(key, (2048, 256), jnp.float8_e4m3fn))
    assert eight.std() == pytest.approx(2048**-0.5, rel=0.01)
    half = jinit.variance_scaling(1e-4, "fan_in", "normal")(
        key, (4096, 64), jnp.float16
    )
    assert floats(half).std() == pytest.approx(1.5625e-4, rel=0.01)


BOUNDS = {
    jinit.glorot_uniform(): (-((6 / 600) ** 0.5), (6 / 600) ** 0.5),
    jinit.uniform(low=0.3, high=1): (0.3, np.nextafter(1, 0)),
    jinit.truncated_normal(0.33, mean=1): (0.34, 1.66),
    jinit.scaled(jinit.uniform(1.0), -0.47): (-0.47, 0),
    jinit.blocks([jinit.he_uniform(), jinit.zeros]): (
        -((6 / 300) ** 0.5),
        (6 / 300) ** 0.5,
    ),
}


@functools.cache
def bounded_draws():
    """One program for all cases. With an rbg key, they share its random bits too."""
    cases = list(itertools.product(BOUNDS, [jnp.float32, *NARROW]))
    draw = jax.jit(lambda key: [init(key, (300, 300), dtype) for init, dtype in cases])
    return dict(zip(cases, draw(jax.random.key(0, impl="rbg")), strict=True))


@pytest.mark.parametrize("dtype", [jnp.float32, *NARROW])
@pytest.mark.parametrize("init", BOUNDS, ids=repr)
def test_rounding_stays_inside_the_bounds(init, dtype):
    low, high = BOUNDS[init]
    values = floats(bounded_draws()[init, dtype])
    assert low <= values.min() < values.max() <= high


def test_float8_saturates_and_gives_no_nan(key):
    assert floats(jinit.normal(200.0)(key, (1000,), jnp.float8_e4m3fn)).max() == 448


@pytest.mark.slow
def test_orthogonal_in_bfloat16_and_an_lstm(key):
    assert_orthonormal(
        floats(jinit.orthogonal()(key, (64, 64), jnp.bfloat16)), atol=0.01
    )
    cell = nn.LSTMCell(
        8, recurrent_kernel_init=jinit.orthogonal(), param_dtype=jnp.bfloat16
    )
    params = cell.init(key, (jnp.ones(8),) * 2, jnp.ones(3))["params"]
    assert_orthonormal(floats(params["hf"]["kernel"]), atol=0.01)


@pytest.mark.parametrize(
    ("init", "dtype"),
    [
        (jinit.constant(0.5), jnp.int32),
        (jinit.constant(300), jnp.int8),
        (jinit.constant(-1), jnp.uint8),
        (jinit.constant([1, 2]), bool),
        (jinit.constant(1e5), jnp.float16),
        (jinit.constant(1e-10), jnp.float16),
        (jinit.constant(-np.inf), jnp.float8_e4m3fn),
        (jinit.constant(1j), jnp.float32),
        (jinit.identity(0.5), jnp.int32),
        (jinit.scaled(jinit.ones, 0.5), jnp.int32),
        (jinit.normal(1e-12), jnp.float16),
        (jinit.normal(1e6), jnp.float16),
        (jinit.uniform(1e5), jnp.float16),
        (jinit.normal(), jnp.int32),
    ],
    ids=str,
)
def test_what_a_dtype_would_silently_change_is_an_error(init, dtype, key):
    with pytest.raises((ValueError, TypeError), match=np.dtype(dtype).name):
        init(key, (2, 2), dtype)


def test_what_a_dtype_can_hold_is_exact(key):
    assert jinit.constant(2**31 - 1)(key, (), jnp.int32) == 2**31 - 1
    assert jinit.constant(3.0)(key, (), jnp.int8) == 3
    assert jinit.constant(-np.inf)(key, (), jnp.bfloat16) == -np.inf
