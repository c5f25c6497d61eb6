"""Checks of arguments, which say what was given and what to write instead."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jinit._jax.tracers import is_traced

# A Python or NumPy number, or an array, which may be traced.
Scalar: TypeAlias = float | np.integer[Any] | np.floating[Any] | np.ndarray | jax.Array


def is_integer(value: object) -> bool:
    """Whether this is a Python or NumPy integer. A bool is not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def did_you_mean(word: object, options: Iterable[str]) -> str:
    """A sentence that suggests the closest option, or "" if none is close."""
    close = difflib.get_close_matches(str(word).lower(), list(options), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def bullets(lines: Sequence[str], limit: int | None = None) -> str:
    """An indented list to end a message with, cut off after `limit` lines."""
    shown = list(lines[:limit])
    if len(shown) < len(lines):
        shown.append(f"and {len(lines) - len(shown)} more")
    return "".join(f"\n  - {line}" for line in shown)


def in_context(error: Exception, context: str) -> Exception:
    """A new TypeError or ValueError, whose message starts with `context`."""
    kind = TypeError if isinstance(error, TypeError) else ValueError
    label = "" if isinstance(error, kind) else f"{type(error).__name__}: "
    return kind(f"{context}: {label}{error}")


def check_choice(name: str, value: object, options: Collection[str]) -> None:
    """Requires one of the strings in `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(
            f"{name}={value!r} is not one of {', '.join(map(repr, options))}."
            + did_you_mean(value, options)
        )


def check_flag(name: str, value: object) -> None:
    """Requires True or False."""
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r} must be True or False.")


def check_count(name: str, value: Any) -> None:
    """Requires a whole number, 1 or more."""
    if not is_integer(value):
        raise TypeError(f"{name}={value!r} must be a whole number, 1 or more.")
    if value < 1:
        raise ValueError(f"{name}={value!r} must be 1 or more.")


def check_number(
    name: str,
    value: Scalar,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    infinite: bool = False,
    arrays: bool = False,
) -> None:
    """Requires a real number within the given limits. A traced value always passes.

    `infinite` allows ±inf. `arrays` allows a NumPy array, and checks every entry.
    """
    if is_traced(value):
        return
    if arrays and isinstance(value, np.ndarray) and value.size:
        lowest, highest = float(value.min()), float(value.max())
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        lowest = highest = float(value)
    else:
        raise TypeError(f"{name}={value!r} must be a real number.")
    is_infinite = math.isinf(lowest) or math.isinf(highest)
    if math.isnan(lowest) or (is_infinite and not infinite):
        raise ValueError(f"{name}={value!r} must be a finite number.")
    if at_least is not None and lowest < at_least:
        raise ValueError(f"{name}={value!r} must be {at_least} or more.")
    if above is not None and lowest <= above:
        raise ValueError(f"{name}={value!r} must be greater than {above}.")
    if at_most is not None and highest > at_most:
        raise ValueError(f"{name}={value!r} must be {at_most} or less.")


def check_interval(*, strict: bool = False, **ends: Scalar) -> None:
    """Requires that two numbers are in order, as in `check_interval(low=0, high=1)`.

    With `strict`, they may not be equal either.
    """
    (low_name, low), (high_name, high) = ends.items()
    if is_traced(low, high):
        return
    if np.any(low > high) or (strict and np.any(low == high)):
        raise ValueError(
            f"{low_name}={low!r} must be below {high_name}={high!r}. "
            "Give the lower bound first."
        )
