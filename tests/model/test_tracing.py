import jax
import jax.numpy as jnp
import pytest

import jinit


def untraceable(key, x):
    return {"kernel": jnp.ones((3, 2)) * float(jax.random.normal(key) + x.sum())}


@pytest.mark.runs_as_is
def test_describe_says_when_it_runs_the_init(caplog):
    assert jinit.describe(untraceable, jnp.ones(3))["kernel"].fan_in == 3
    assert "Running the model's init as it is" in caplog.text


def test_describe_on_shapes_says_that_arrays_would_do():
    with pytest.raises(jax.errors.ConcretizationTypeError, match="With arrays in"):
        jinit.describe(untraceable, jax.ShapeDtypeStruct((3,), jnp.float32))
