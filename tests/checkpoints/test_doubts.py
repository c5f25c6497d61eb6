"""Where the shapes fit and the result may still be wrong, a warning has the mend."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jinit
from tests.checkpoints.helpers import KEY, rules_for, tensors

IMAGE = tensors({"x": (1, 4, 4, 3)}, seed=1)["x"]
VALUES = tensors({"conv.weight": (3, 3, 1, 1), "fc.weight": (2, 12)})


def last_line(caught):
    return eval(f"dict({str(caught[0].message).splitlines()[-1]})")


class Classifier(nn.Module):
    axes: tuple

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(3, (1, 1), use_bias=False, name="conv")(x))
        x = nn.max_pool(x, (2, 2), (2, 2)).transpose(self.axes)
        return nn.Dense(2, False, name="fc")(jnp.tanh(x.reshape(1, -1)))


def assert_classifies(net, **options):
    features = np.maximum(IMAGE[0] @ VALUES["conv.weight"][..., 0, 0].T, 0)
    pooled = features.reshape(2, 2, 2, 2, 3).max((1, 3)).transpose(2, 0, 1)
    variables = jinit.init(KEY, net, IMAGE, rules=rules_for(VALUES, **options))
    expected = VALUES["fc.weight"] @ np.tanh(pooled.ravel())
    np.testing.assert_allclose(net.apply(variables, IMAGE)[0], expected, atol=1e-5)


def test_an_image_that_is_flattened_with_its_channels_last():
    net = Classifier((0, 1, 2, 3))
    with pytest.warns(UserWarning, match="channels last") as caught:
        jinit.init(KEY, net, IMAGE, rules=rules_for(VALUES))
    assert_classifies(net, **last_line(caught))


def test_an_image_that_is_flattened_as_in_pytorch():
    assert_classifies(Classifier((0, 3, 1, 2)))


def test_a_square_parameter_that_belongs_to_no_layer():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x @ self.param("projection", nn.initializers.zeros, (3, 3))

    values = tensors({"projection": (3, 3)})

    def loaded(**options):
        rules = rules_for(values, **options)
        return jinit.init(KEY, Net(), IMAGE, rules=rules)["params"]["projection"]

    with pytest.warns(UserWarning, match="projection: square") as caught:
        loaded()
    np.testing.assert_array_equal(loaded(**last_line(caught)), values["projection"])
    confirmed = loaded(layout={"projection": "torch"})
    np.testing.assert_array_equal(confirmed, values["projection"].T)
