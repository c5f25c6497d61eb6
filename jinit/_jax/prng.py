"""Threefry keys whose bits come from a function of ours."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def threefry_with(random_bits: Callable[..., jax.Array], tag: str) -> Any:
    """A PRNG for `wrap_key_data`, with `random_bits(key_data, width, shape)`."""
    from jax.extend.random import define_prng_impl, threefry_prng_impl

    prng = define_prng_impl(
        key_shape=(2,),
        seed=threefry_prng_impl.seed,
        split=threefry_prng_impl.split,
        fold_in=threefry_prng_impl.fold_in,
        random_bits=random_bits,
        name="jinit_threefry2x32",
        tag=tag,
    )
    # Lowering is what calls `random_bits`, so a changed convention shows here.
    with jax.disable_jit(False):
        trial = jax.jit(
            lambda data: jax.random.bits(jax.random.wrap_key_data(data, impl=prng))
        )
        trial.trace(jax.ShapeDtypeStruct((2,), np.uint32)).lower()
    return prng
