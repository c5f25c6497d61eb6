import inspect

import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from tests.schemes.catalogue import SHAPE


@pytest.mark.parametrize("module", [nn.initializers, nnx.initializers])
def test_every_initializer_of_flax_is_here(module):
    names = {name for name, value in vars(module).items() if callable(value)}
    names.discard("DtypeLikeInexact")  # an alias of Any
    assert "zeros_init" in names
    assert names <= set(jinit.__all__)


def test_flaxs_names_for_the_constants():
    assert jinit.zeros_init() is jinit.from_config("zeros_init") is jinit.zeros
    assert jinit.ones_init() is jinit.from_config("ones_init") is jinit.ones
    with pytest.raises(TypeError, match=r"Write zeros_init\(\)"):
        jinit.scaled(jinit.zeros_init, 2)


@pytest.mark.parametrize("kind", ["uniform", "normal"])
@pytest.mark.parametrize("names", [("xavier", "glorot"), ("kaiming", "he")])
def test_a_second_name_is_the_same_scheme(names, kind, key):
    alias, original = (getattr(jinit, f"{name}_{kind}") for name in names)
    assert inspect.signature(alias) == inspect.signature(original)
    assert alias() == original()
    assert hash(alias()) == hash(original())
    assert repr(alias()) == f"{names[0]}_{kind}()"
    options = {"mode": "fan_out", "gain": 3.0}
    np.testing.assert_array_equal(
        alias(**options)(key, SHAPE), original(**options)(key, SHAPE)
    )
