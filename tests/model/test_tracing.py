import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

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


def build(key):
    return {"kernel": jax.random.normal(key, (3, 2))}


def multiply(params, x):
    return x @ params["kernel"]


def test_a_forward_pass_that_fails_is_the_users_fault():
    with pytest.raises(ValueError, match=r"forward pass fails\. The cause: TypeError"):
        jinit.describe(build, inputs=(jnp.ones(5),), forward=multiply)


@pytest.mark.parametrize(
    "step",
    [
        "jinit._graph.computation.Computation.__init__",
        "jinit._model.tracing.read_params",
    ],
)
def test_a_fault_of_ours_is_raised_as_it_is(step, monkeypatch):
    def broken(*args, **kwargs):
        raise IndexError("ours")

    monkeypatch.setattr(step, broken)
    with pytest.raises(IndexError, match=r"^ours$"):
        jinit.describe(build, inputs=(jnp.ones(3),), forward=multiply)


def test_a_linen_modules_rules_may_call_its_other_methods(key):
    class Scaled(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x * self.param("gain", nn.initializers.ones, ())

        def start(self):
            return 3.0

        def init_rules(self):
            return {"gain": jinit.constant(self.start())}

    assert jinit.init(key, Scaled(), jnp.ones(3))["params"]["gain"] == 3
