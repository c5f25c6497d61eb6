"""Pausing Python's cycle collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """For tracing and planning, which make many small objects and keep most of them.

    The collector would only scan the whole process, again and again.
    """
    if not gc.isenabled():  # by the user or another thread, who also ends the pause
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
