"""A scheme's values can be differentiated by each of its numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jinit
from jinit.compat import burn, mnn, paddle, singa, torch

SHAPE = (3, 4, 5)
INF = float("inf")
slow = pytest.mark.slow


def drawn(make, key, dtype=None):
    """The values as a function of a vector that holds the scheme's numbers."""
    return lambda numbers: make(*numbers)(key, SHAPE, dtype)


def truncated(stddev, mean, lower, upper, corrected=False):
    return jinit.truncated_normal(
        stddev, mean=mean, lower=lower, upper=upper, corrected=corrected
    )


def scaling(distribution):
    return lambda scale, fan_in, fan_out: jinit.variance_scaling(
        scale, "fan_geo_avg", distribution, fan_in=fan_in, fan_out=fan_out
    )


@pytest.mark.parametrize(
    ("make", "numbers"),
    [
        (jinit.uniform, [0.5]),
        (lambda low, high: jinit.uniform(low=low, high=high), [-1, 2]),
        (lambda stddev, mean: jinit.normal(stddev, mean=mean), [0.5, 1]),
        pytest.param(truncated, [0.5, 1, -1, 2], marks=slow),
        pytest.param(truncated, [0.5, 1, 3, 4], marks=slow),
        pytest.param(truncated, [0.5, 1, -9, -7], marks=slow),
        pytest.param(lambda *n: truncated(*n, True), [0.5, 1, 0, 2], marks=slow),
        pytest.param(lambda *n: truncated(*n, INF, True), [0.5, 1, -1], marks=slow),
        pytest.param(torch.trunc_normal, [0.1, 0.5, -1, 1], marks=slow),
        pytest.param(lambda *n: torch.trunc_normal(*n, INF), [0, 2, -1], marks=slow),
        (scaling("uniform"), [2, 3, 4]),
        (scaling("truncated_normal"), [2, 3, 4]),
        (jinit.constant, [0]),
        (jinit.identity, [0]),
        pytest.param(jinit.orthogonal, [0], marks=slow),
        pytest.param(jinit.delta_orthogonal, [0], marks=slow),
        (lambda stddev: jinit.sparse(0.5, stddev), [0.5]),
        (lambda factor: jinit.scaled(jinit.uniform(1.0), factor), [0]),
        (torch.kaiming_uniform, [0.2]),
        (lambda mean, std: mnn.gauss(mean, std, sparse=2), [1, 2]),
    ],
)
def test_against_finite_differences(make, numbers, key):
    with jax.enable_x64(True):
        values = jax.jit(drawn(make, key))
        check_grads(values, (jnp.array(numbers, float),), order=1, modes=["rev"])


@pytest.mark.parametrize(
    "make",
    [
        jinit.uniform,
        jinit.normal,
        jinit.truncated_normal,
        lambda gain: jinit.he_normal(gain=gain),
        lambda gain: jinit.glorot_uniform(gain=gain),
        torch.xavier_normal,
        burn.kaiming_uniform,
        lambda high: paddle.uniform(0, high),
        lambda high: singa.uniform(0, high),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=slow)])
def test_the_gradient_by_a_size_of_zero_is_the_draw_of_size_one(make, dtype, key):
    slopes = jax.jit(jax.jacfwd(drawn(make, key, dtype)))(jnp.zeros(1))
    expected = make(1.0)(key, SHAPE)
    tolerance = 8 * float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(np.float32(slopes[..., 0]), expected, rtol=tolerance)
