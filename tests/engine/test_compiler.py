import numpy as np
from flax import linen as nn

import jinit
from tests.engine.helpers import under_jit
from tests.helpers import Mlp, assert_same_tree, by_path, compilations

X = np.ones((4, 6), "f4")


def test_compilation_does_not_grow_with_depth(key):
    init = nn.initializers.variance_scaling(1.0, "fan_in", "uniform")
    jinit.init(key, Mlp(2, kernel_init=init), X)
    with compilations() as compiled:
        assert len(by_path(jinit.init(key, Mlp(20, kernel_init=init), X))) == 42
    assert not compiled


SETTINGS = {"std": 1.0}


class Configured(nn.Module):
    widths: list

    @nn.compact
    def __call__(self, x):
        normal = nn.initializers.normal(SETTINGS["std"])
        return nn.Dense(self.widths[0], kernel_init=normal)(x)


def test_a_second_init_sees_what_changed_since_the_first(key, monkeypatch):
    net = Configured([3])
    jinit.init(key, net, X)
    monkeypatch.setitem(SETTINGS, "std", 5.0)
    net.widths[0] = 4
    assert_same_tree(jinit.init(key, net, X), under_jit(lambda: net.init(key, X))())
