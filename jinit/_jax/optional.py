"""Interfaces of JAX that only make jinit faster, and that it can do without.

JAX may change `jax.extend` in any release. So each such interface is tried once, when
first needed. If the trial fails, jinit warns and takes a slower way to the same values.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jinit._display.warnings import warn

_T = TypeVar("_T")


def optional(loss: str) -> Callable[[Callable[[], _T]], Callable[[], _T | None]]:
    """Decorates a function that fetches an interface and tries it out.

    The function runs once, and its result is kept. If it fails, the result is None,
    and a warning names the error and the `loss`.
    """

    def decorate(fetch: Callable[[], _T]) -> Callable[[], _T | None]:
        @functools.cache
        def fetch_once() -> _T | None:
            try:
                return fetch()
            except Exception as error:  # a changed interface can fail in any way
                warn(
                    f"JAX {jax.__version__} has changed an interface that jinit uses "
                    f"({error!r}). The values stay the same, but {loss}."
                )
                return None

        return fetch_once

    return decorate


def threefry_with(random_bits: Callable[..., jax.Array], tag: str) -> Any:
    """JAX's Threefry generator, with `random_bits(key_data, width, shape)` swapped in.

    The result is an `impl` for `jax.random.wrap_key_data`, and `tag` names its dtype.
    """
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
