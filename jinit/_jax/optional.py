"""Doing without a part of JAX that a release has changed."""

import functools
import logging
from collections.abc import Callable
from typing import TypeVar

import jax

_T = TypeVar("_T")


def optional(loss: str) -> Callable[[Callable[[], _T]], Callable[[], _T | None]]:
    """Runs a function that fetches and tries an interface, once, when first needed.

    If that fails in any way the result is None, and the logger says what is lost.
    """

    def decorate(fetch: Callable[[], _T]) -> Callable[[], _T | None]:
        @functools.cache
        def fetched() -> _T | None:
            try:
                return fetch()
            except Exception as error:
                logging.getLogger("jinit").warning(
                    "JAX %s has changed an interface that jinit uses (%r). The values "
                    "stay the same, but %s.",
                    jax.__version__,
                    error,
                    loss,
                )
                return None

        return fetched

    return decorate
