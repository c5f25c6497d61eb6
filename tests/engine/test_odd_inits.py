import jax
import pytest

import jinit
from benchmarks.odd_inits import PIECES, odd_init
from tests.helpers import assert_same_tree


def assert_as_under_jit(init, key, **options):
    ours, theirs = jinit.init(key, init, **options), jax.jit(init)(key)
    with jax.enable_x64(True):
        assert_same_tree(ours, theirs, rtol=1e-5)
    return ours


@pytest.mark.parametrize("name", PIECES)
def test_each_piece(name, key):
    assert_as_under_jit(odd_init(0, 8, 4, [name]), key)


@pytest.mark.parametrize("seed", range(4))
def test_pieces_that_build_on_each_other(seed, key):
    assert_as_under_jit(odd_init(seed, 8, 3), key)
