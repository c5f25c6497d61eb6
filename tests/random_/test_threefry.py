import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import jinit
from jinit._random import threefry


@pytest.mark.parametrize("width", [8, 16, 32])
def test_unrolled_bits(width, key):
    dtype, shape = f"uint{width}", (3, 5, 7)
    ours = jax.random.bits(threefry.unrolled(key, shape), shape, dtype)
    np.testing.assert_array_equal(ours, jax.random.bits(key, shape, dtype))


def test_a_large_draw_needs_no_scratch(key):
    for init in (
        jinit.normal(),
        jinit.he_normal(),
        jinit.he_uniform(dtype=jnp.bfloat16),
    ):
        compiled = (
            jax.jit(lambda key, init=init: init(key, (4096, 4096))).lower(key).compile()
        )
        assert compiled.memory_analysis().temp_size_in_bytes < 4096


@pytest.mark.parametrize("shape", [(2**17, 2**16), (3, 70001, 50021, 7)])
def test_values_do_not_repeat_past_2_to_the_32(shape, key):
    """Only slices are computed, since they fuse with the draw."""
    flat = [5, 2**32 - 2, 2**32 + 5, np.prod(shape) - 3]
    places = [tuple(map(int, np.unravel_index(index, shape))) for index in flat]

    def picked(draw):
        return [
            jax.jit(
                lambda key, at=at: jax.lax.slice(
                    draw(key), at, [n + 1 for n in at]
                ).ravel()[0]
            )(key)
            for at in places
        ]

    counters = np.array([divmod(index, 2**32) for index in flat], "u4").T
    first, second = jax.extend.random.threefry_2x32(jax.random.key_data(key), counters)
    np.testing.assert_array_equal(
        picked(lambda key: jax.random.bits(threefry.unrolled(key, shape), shape)),
        first ^ second,
    )
    assert len(set(map(float, picked(lambda key: jinit.normal()(key, shape))))) == 4
