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
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def did_you_mean(word: object, options: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word).lower(), list(options), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def bullets(lines: Sequence[str], limit: int | None = None) -> str:
    shown = list(lines[:limit])
    if len(shown) < len(lines):
        shown.append(f"and {len(lines) - len(shown)} more")
    return "".join(f"\n  - {line}" for line in shown)


def in_context(error: Exception, context: str) -> Exception:
    """The same complaint, prefixed with where it arose."""
    kind = TypeError if isinstance(error, TypeError) else ValueError
    label = "" if isinstance(error, kind) else f"{type(error).__name__}: "
    return kind(f"{context}: {label}{error}")


def check_choice(name: str, value: object, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(
            f"{name}={value!r} is not one of {', '.join(map(repr, options))}."
            + did_you_mean(value, options)
        )


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r} must be True or False.")


def check_count(name: str, value: Any) -> None:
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
    """Requires a real number in range. A traced value cannot be checked."""
    if is_traced(value):
        return
    if arrays and isinstance(value, np.ndarray) and value.size:
        lowest, highest = float(value.min()), float(value.max())
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        lowest = highest = float(value)
    else:
        raise TypeError(f"{name}={value!r} must be a real number.")
    if math.isnan(lowest) or (
        not infinite and (math.isinf(lowest) or math.isinf(highest))
    ):
        raise ValueError(f"{name}={value!r} must be a finite number.")
    if at_least is not None and lowest < at_least:
        raise ValueError(f"{name}={value!r} must be {at_least} or more.")
    if above is not None and lowest <= above:
        raise ValueError(f"{name}={value!r} must be greater than {above}.")
    if at_most is not None and highest > at_most:
        raise ValueError(f"{name}={value!r} must be {at_most} or less.")


def check_interval(*, strict: bool = False, **ends: Scalar) -> None:
    """Requires that the first of two named numbers is not above the second."""
    (low_name, low), (high_name, high) = ends.items()
    if is_traced(low, high):
        return
    if np.any(low >= high if strict else low > high):
        raise ValueError(
            f"{low_name}={low!r} must be below {high_name}={high!r}. "
            "Give the lower bound first."
        )
