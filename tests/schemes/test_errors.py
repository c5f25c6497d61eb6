import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit

NAMES = {**vars(jinit), "jax": jax, "nn": nn, "nnx": nnx, "np": np}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("truncated_normal(1, lower=2, upper=-2)", "lower bound first"),
        ("normal(-1)", "stddev=-1 must be 0 or more"),
        ("normal(np.nan)", "finite"),
        ("normal('0.1')", "real number"),
        ("normal(0, 0.02)", "mean="),
        ("truncated_normal(0, 0.02)", "mean="),
        ("uniform(-1, 1)", "low=-1, high=1"),
        ("uniform(low=-1)", "together"),
        ("uniform(2, low=0, high=1)", "either scale"),
        ("uniform(low=1, high=0)", "lower bound first"),
        ("variance_scaling(1, 'fanin', 'normal')", "Did you mean 'fan_in'"),
        (
            "variance_scaling(1, 'fan_in', 'gauss')",
            "'truncated_normal', 'normal', 'uniform'",
        ),
        ("he_normal(layout='pytorch')", "Did you mean 'torch'"),
        ("he_normal(0, layout='torch')", "either a layout or"),
        ("he_normal(0.02)", "in_axis=0.02 must be an axis"),
        ("he_normal(fan_in=0)", "greater than 0"),
        ("he_normal(groups=3)(key, (4, 4))", "does not divide"),
        ("he_normal(in_axis=2)(key, (4, 4))", "axes from -2 to 1"),
        ("he_normal(in_axis=(0, -2))(key, (4, 4))", "twice"),
        ("he_normal()(key, (5,))", "fan_in="),
        ("glorot_normal(fan_in=3)(key, (5,))", "With fan_out="),
        ("he_normal()(key, (-1, 4))", "negative size"),
        ("he_normal()(key, (2.0, 4))", "whole numbers"),
        ("he_normal()((4, 4), key)", "init\\(key, shape, dtype\\)"),
        ("he_normal()(np.zeros(4, 'u4'), (4, 4))", "wrap_key_data"),
        ("he_normal()(0, (4, 4))", "jax.random.key"),
        ("he_normal()(jax.random.split(key), (4, 4))", "batch of keys"),
        ("he_normal()(key, (4, 4), 'text')", "not a numeric dtype"),
        (
            "nnx.Linear(2, 2, kernel_init=he_normal, rngs=nnx.Rngs(0))",
            "Write he_normal\\(\\)",
        ),
        (
            "nn.Dense(2, kernel_init=normal).init(jax.random.PRNGKey(0), np.ones(2))",
            "Write normal\\(\\)",
        ),
        ("scaled(orthogonal, 2)", "Write orthogonal\\(\\)"),
        ("orthogonal()(key, (4,))", "needs a matrix"),
        ("orthogonal(column_axis=0)(key, (4,))", "no matrix"),
        ("orthogonal(column_axis=3)(key, (4, 4))", "column_axis=3 is out of range"),
        ("delta_orthogonal()(key, (4, 4))", "Use orthogonal"),
        ("bilinear()(key, (4, 4))", "1 to 3 spatial"),
        ("sparse(1.5)", "1 or less"),
        ("constant('a')", "must be a number"),
        ("constant([1, 2])(key, (3,))", "does not broadcast"),
        ("blocks(zeros)", "one initializer a block"),
        ("blocks([zeros] * 3)(key, (4, 4))", "add up to 4"),
        ("with_rows(ones, {4: zeros})(key, (4, 4))", "first axis has 4"),
        ("with_rows(ones, {0: 0.0})", "Write constant\\(0.0\\)"),
        ("keep(key, (2,))", "only as the action of a rule"),
        ("gain('rellu')", "Did you mean 'relu'"),
        ("scheme(lambda key, shape, dtype, size=1: 0)", "Put a \\*"),
    ],
)
def test_the_error_names_the_fix(source, message, key):
    with pytest.raises((ValueError, TypeError), match=message):
        eval(source, {**NAMES, "key": key})


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(ValueError, match="Rename"):

        @jinit.scheme
        def he_normal(key, shape, dtype):
            return 0
