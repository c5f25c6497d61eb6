import gc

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


@pytest.mark.parametrize("is_on", [True, False])
def test_the_cycle_collector_rests_during_a_trace_and_is_left_as_found(is_on, key):
    during = []

    def init(key):
        during.append(gc.isenabled())
        return jax.random.normal(key, (2,))

    gc.enable() if is_on else gc.disable()
    try:
        jinit.init(key, init)
        assert (during, gc.isenabled()) == ([False], is_on)
        with pytest.raises(ZeroDivisionError):
            jinit.init(key, lambda key, x: 1 / 0, jax.ShapeDtypeStruct((), "f4"))
        assert gc.isenabled() == is_on
    finally:
        gc.enable()
