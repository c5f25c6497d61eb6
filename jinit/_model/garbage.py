"""Keeping Python's garbage collector from scanning the process during a trace."""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 2**31 - 1  # a threshold that the garbage collector never reaches


@contextlib.contextmanager
def postponing_full_collections() -> Iterator[None]:
    """Has Python's garbage collector look only at young objects for a while.

    A trace makes many objects that live on. That would set off scans of every object
    in the process, which take 5% of a cold GPT-2 and 10% of a ResNet-50 with a recipe.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # Otherwise an outer call, or another thread, restores it.
            gc.set_threshold(young, middle, old)
