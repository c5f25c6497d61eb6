import jax
import numpy as np
import pytest

import jinit
from jinit._apply import drawing
from jinit._random.keys import path_key

SHAPES = {"a": (3, 5), "b": (2, 70, 90), "c": (1,), "d": (7,), "e": (0, 2)}


@pytest.mark.parametrize(
    "scheme",
    [jinit.normal(0.5), jinit.uniform(0.5), jinit.truncated_normal(0.5)],
    ids=repr,
)
def test_one_trace_serves_every_shape_on_a_cpu(scheme, key, monkeypatch):
    traced, trace = [], drawing._jaxpr_of
    monkeypatch.setattr(
        drawing,
        "_jaxpr_of",
        lambda *args: traced.append(args[-1].shape) or trace(*args),
    )
    with jax.default_device(jax.devices("cpu")[0]):
        tree = {name: np.zeros(shape, "f4") for name, shape in SHAPES.items()}
        drawn = jinit.reinit(key, tree, {"**": scheme})
    assert (2, 70, 90) not in traced
    for name in "bcd":
        expected = scheme(path_key(key, name), SHAPES[name])
        np.testing.assert_allclose(drawn[name], expected, rtol=2e-6, strict=True)
