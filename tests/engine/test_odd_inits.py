import jax
import pytest

import jinit
from benchmarks.odd_inits import PIECES, odd_init
from jinit._engine import stages
from tests.helpers import assert_same_tree


def assert_as_under_jit(init, key):
    ours, theirs = jinit.init(key, init), jax.jit(init)(key)
    with jax.enable_x64(True):
        assert_same_tree(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize("name", PIECES)
def test_each_piece_whole_and_in_stages(name, key, monkeypatch):
    init = odd_init(0, 8, 4, [name])
    assert_as_under_jit(init, key)
    monkeypatch.setattr(stages, "is_short", lambda values: False)
    assert_as_under_jit(init, key)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_pieces_that_build_on_each_other(seed, key):
    assert_as_under_jit(odd_init(seed, 8, 3), key)
