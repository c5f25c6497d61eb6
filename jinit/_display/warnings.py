"""The one channel for warnings."""

import inspect
import traceback
import warnings


def warn(message: str) -> None:
    """Warns at the line that called jinit, however deep the cause was found."""
    stacklevel = 1
    frames = traceback.walk_stack(inspect.currentframe())
    for level, (frame, _) in enumerate(frames, start=1):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "jinit":
            stacklevel = level + 1
    warnings.warn(message, stacklevel=stacklevel)
