import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jinit._checkpoints.lazy import held, joined

SHAPES = [(24,), (4, 6), (6, 4), (2, 3, 4), (1, 12, 1, 2), (3, 2, 2, 2), (8, 3, 1)]


def span(data, size):
    start = data.draw(st.integers(0, size - 1))
    return slice(start, data.draw(st.integers(start + 1, size)))


@pytest.mark.slow
@settings(max_examples=200)
@given(st.data())
def test_any_box_of_any_rearrangement_is_numpys(data):
    expected = np.arange(24.0)
    lazy = held(expected)
    for _ in range(3):
        shape = data.draw(st.sampled_from(SHAPES))
        axes = data.draw(st.permutations(range(len(shape))))
        lazy = lazy.reshaped(shape).transposed(axes)
        expected = expected.reshape(shape).transpose(axes)
        size = lazy.shape[0]
        turn = data.draw(st.integers(0, size))
        lazy = joined([lazy.cut(0, turn, size), lazy.cut(0, 0, turn)], 0)
        expected = np.roll(expected, -turn, 0)
    box = tuple(span(data, size) for size in lazy.shape)
    np.testing.assert_array_equal(lazy.read(box), expected[box])


def test_a_jax_array_stays_in_jax():
    source = held(jnp.arange(6.0)).reshaped((2, 3)).transposed((1, 0)).cut(0, 1, 3)
    whole = joined([source, held(np.zeros((1, 2), "f4"))], 0)
    assert not whole.is_on_host
    assert whole.in_jax().tolist() == [[1, 4], [2, 5], [0, 0]]
