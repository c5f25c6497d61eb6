"""Initializers in Haiku's signature. Unlike the adapter, this loads without Haiku."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import DTypeLike

from jinit._core.scheme import InitializerLike, Scheme, definition_of
from jinit._schemes import foreign


def for_haiku(init: InitializerLike) -> Callable[..., jax.Array]:
    """Adapts an initializer to Haiku's `(shape, dtype)` signature, for `w_init`.

    Args:
        init: A scheme, a scheme's name, or a function `(key, shape, dtype)`.

    Returns:
        A function `(shape, dtype) -> array` that takes its key from Haiku.

    Examples:
        >>> import haiku as hk
        >>> w_init = jinit.for_haiku(jinit.he_normal())
        >>> net = hk.transform(lambda x: hk.Linear(4, w_init=w_init)(x))
        >>> net.init(key, jnp.ones((1, 3)))["linear"]["w"].shape
        (3, 4)
    """
    return ForHaiku(foreign.as_scheme(init))


@dataclasses.dataclass(frozen=True)
class ForHaiku:
    """What `for_haiku` returns. Stored pickles name this class and its module."""

    init: Scheme

    def __call__(self, shape: Any, dtype: DTypeLike | None = None) -> jax.Array:
        import haiku as hk

        # Haiku's own constants take no key. If ours did, later keys would shift.
        is_constant = definition_of(self.init).name in ("zeros", "ones", "constant")
        key = None if is_constant else hk.next_rng_key()
        return self.init(key, shape, dtype)

    def __repr__(self) -> str:
        return f"for_haiku({self.init!r})"


# Stored models may hold a pickle that knows the class under this name.
vars(foreign)["_ForHaiku"] = ForHaiku
