import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import jinit
from tests.helpers import assert_drawn_from, assert_orthonormal, symmetric

CUT = stats.truncnorm(-2, 2).std()
INF = float("inf")


@pytest.mark.parametrize(
    ("init", "distribution"),
    [
        (jinit.uniform(low=-3, high=-1), stats.uniform(-3, 2)),
        (jinit.normal(2.0, mean=-1), stats.norm(-1, 2)),
        (jinit.truncated_normal(2.0, mean=5), stats.truncnorm(-2, 2, 5, 2)),
        (
            jinit.truncated_normal(2.0, corrected=True),
            stats.truncnorm(-2, 2, 0, 2 / CUT),
        ),
        (jinit.he_normal(), stats.truncnorm(-2, 2, 0, 0.1 / CUT)),
        (
            jinit.he_normal(truncated=False, mode="fan_out"),
            stats.norm(0, (2 / 400) ** 0.5),
        ),
        (jinit.glorot_uniform(gain=3), symmetric(3 * (6 / 600) ** 0.5)),
        (jinit.lecun_uniform(layout="torch"), symmetric((3 / 400) ** 0.5)),
        (jinit.scaled(jinit.uniform(1.0), -2), stats.uniform(-2, 2)),
    ],
)
def test_against_scipy(init, distribution, key):
    assert_drawn_from(init(key, (200, 400)), distribution)


@pytest.mark.parametrize(
    "bounds",
    [
        (6, 7),
        (-7, -6),
        (2.4, 2.6),
        (2.6, 2.61),
        (3, INF),
        (-INF, -40),
        (0, INF),
        (-100, 100),
        (-INF, INF),
    ],
)
def test_truncation_anywhere(bounds, key):
    init = jinit.truncated_normal(1.0, None, *bounds)
    assert_drawn_from(init(key, (200, 400)), stats.truncnorm(*bounds))
    corrected = jinit.truncated_normal(0.5, None, *bounds, corrected=True)(
        key, (200, 400)
    )
    assert np.asarray(corrected, float).std() == pytest.approx(0.5, rel=0.02)


@pytest.mark.slow
def test_an_unbounded_truncation_is_the_plain_normal():
    init = jinit.truncated_normal(1.0, lower=-INF, upper=INF)
    extremes = []
    for key in jax.random.split(jax.random.key(0), 6):
        values = init(key, (2048, 2048))
        np.testing.assert_allclose(
            values, jinit.normal(1.0)(key, (2048, 2048)), atol=2e-6
        )
        extremes.append(float(values.min()))
    # The lowest variate, which JAX turns into -3.4e38, is among them.
    assert -5.5 < min(extremes) < -5.4


def test_complex_lecun_has_the_exact_std(key):
    values = np.asarray(jinit.lecun_normal()(key, (1024, 1024), jnp.complex64))
    assert values.std() * 32 == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.complex64])
def test_orthogonal_is_orthonormal(dtype):
    shapes = [(6, 6), (9, 4), (4, 9), (1, 1), (200, 130)]
    init = jinit.orthogonal(2.0)
    # One program with an rbg key compiles faster than five with Threefry's.
    draw = jax.jit(lambda key: [init(key, shape, dtype) for shape in shapes])
    for matrix in draw(jax.random.key(0, impl="rbg")):
        assert_orthonormal(np.asarray(matrix) / 2)


@pytest.mark.parametrize("shape", [(4, 4), (4, 2), (3, 4)])
def test_orthogonal_is_haar(shape, key):
    ours = np.asarray(
        jax.vmap(lambda k: jinit.orthogonal()(k, shape))(jax.random.split(key, 4000))
    )
    haar = stats.ortho_group.rvs(4, size=4000, random_state=0)[
        :, : shape[0], : shape[1]
    ]
    for row, column in np.ndindex(shape):
        assert stats.ks_2samp(ours[:, row, column], haar[:, row, column]).pvalue > 1e-4
    traces = (np.trace(batch, axis1=1, axis2=2) for batch in (ours, haar))
    assert stats.ks_2samp(*traces).pvalue > 1e-3
    if shape == (4, 4):
        assert np.mean(np.linalg.det(ours) > 0) == pytest.approx(0.5, abs=0.03)


def test_complex_orthogonal_is_haar(key):
    draw = jax.vmap(lambda k: jinit.orthogonal()(k, (3, 3), jnp.complex64))
    ours = np.asarray(draw(jax.random.split(key, 4000)))
    haar = stats.unitary_group.rvs(3, size=4000, random_state=0)
    for statistic in (
        lambda m: m[:, 0, 0].real,
        lambda m: np.angle(m[:, 2, 2]),
        lambda m: np.angle(np.linalg.det(m)),
        lambda m: np.trace(m, axis1=1, axis2=2).real,
    ):
        assert stats.ks_2samp(statistic(ours), statistic(haar)).pvalue > 1e-3


@pytest.mark.slow
def test_orthogonal_axes(key):
    assert_orthonormal(
        jinit.orthogonal(column_axis=1)(key, (3, 4, 5)).swapaxes(1, 2).reshape(15, 4)
    )
    assert_orthonormal(jinit.orthogonal(layout="torch")(key, (4, 3, 5)).reshape(4, 15))
    stack = jinit.orthogonal(batch_axis=1)(key, (5, 3, 4)).swapaxes(0, 1)
    assert_orthonormal(stack)
    assert not np.allclose(stack[0], stack[1])


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("relu", lambda z: max(z, 0)),
        ("tanh", np.tanh),
        ("silu", lambda z: z * stats.logistic.cdf(z)),
        ("hard_tanh", lambda z: np.clip(z, -1, 1)),
        (lambda z: jax.nn.gelu(z, approximate=False), lambda z: z * stats.norm.cdf(z)),
    ],
)
def test_gain(name, function):
    energy, _ = integrate.quad(
        lambda z: function(z) ** 2 * stats.norm.pdf(z), -12, 12, points=[-1, 0, 1]
    )
    assert jinit.gain(name) == pytest.approx(energy**-0.5, rel=1e-5)
