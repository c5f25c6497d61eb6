import jax
import pytest

import jinit
from benchmarks.odd_inits import PIECES, odd_init
from jinit._engine import stages
from tests.engine.helpers import under_jit
from tests.helpers import assert_same_tree


def assert_same_values(ours, theirs):
    with jax.enable_x64(True):
        assert_same_tree(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize("name", PIECES)
def test_each_piece_whole_and_in_stages(name, key, monkeypatch):
    init = odd_init(0, 8, 3, [name])
    expected = under_jit(init)(key)
    assert_same_values(jinit.init(key, init), expected)
    monkeypatch.setattr(stages, "is_short", lambda values: False)
    assert_same_values(jinit.init(key, init), expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_pieces_that_build_on_each_other(seed, key):
    init = odd_init(seed, 8, 3)
    assert_same_values(jinit.init(key, init), under_jit(init)(key))
