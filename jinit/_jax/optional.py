"""Doing without a part of JAX that a release has changed."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax

from jinit._display.warnings import warn

_T = TypeVar("_T")


def optional(loss: str) -> Callable[[Callable[[], _T]], Callable[[], _T | None]]:
    """Runs a function that fetches and tries an interface, once, when first needed.

    If that fails in any way the result is None, and a warning says what is lost.
    """

    def decorate(fetch: Callable[[], _T]) -> Callable[[], _T | None]:
        @functools.cache
        def fetched() -> _T | None:
            try:
                return fetch()
            except Exception as error:
                warn(
                    f"JAX {jax.__version__} has changed an interface that jinit uses "
                    f"({error!r}). The values stay the same, but {loss}."
                )
                return None

        return fetched

    return decorate
