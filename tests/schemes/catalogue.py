"""One instance of every scheme, for the tests that hold for all."""

import jax

import jinit

SHAPE = (3, 8, 12)


@jinit.scheme
def shifted_exponential(key, shape, dtype, *, shift=0.0):
    return jax.random.exponential(key, shape, dtype) + shift


SOURCES = [
    "zeros",
    "ones",
    "constant(0.25)",
    "uniform(low=-0.3, high=0.7)",
    "normal(stddev=0.5, mean=1.0)",
    "truncated_normal(stddev=0.5, corrected=True)",
    "truncated_normal(stddev=0.5, lower=4, upper=float('inf'))",
    "variance_scaling(2.0, 'fan_geo_avg', 'normal')",
    "glorot_uniform()",
    "xavier_normal(truncated=False)",
    "he_uniform(groups=2, mode='fan_out')",
    "kaiming_normal(layout='torch')",
    "lecun_uniform(fan_in=7)",
    "lecun_normal(gain=2.0)",
    "orthogonal(scale=2.0)",
    "delta_orthogonal()",
    "identity()",
    "bilinear()",
    "positive_unitball()",
    "sparse(0.5, stddev=0.5)",
    "scaled(he_uniform(), -0.3)",
    "blocks((zeros, he_normal()), sizes=(4, 8))",
    "with_rows(normal(stddev=1.0), {1: normal(stddev=0.5)})",
    "shifted_exponential(shift=1.0)",
]


def build(source):
    return eval(source, {**vars(jinit), "shifted_exponential": shifted_exponential})
