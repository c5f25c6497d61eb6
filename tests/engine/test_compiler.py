import numpy as np
from flax import linen as nn

import jinit
from tests.helpers import Mlp, by_path, compilations

X = np.ones((4, 6), "f4")


def test_compilation_does_not_grow_with_depth(key):
    init = nn.initializers.variance_scaling(1.0, "fan_in", "uniform")
    jinit.init(key, Mlp(2, kernel_init=init), X)
    with compilations() as compiled:
        assert len(by_path(jinit.init(key, Mlp(20, kernel_init=init), X))) == 42
    assert not compiled
