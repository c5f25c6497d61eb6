"""The arguments of a call, frozen so that they can be compared, hashed and printed."""

import inspect
import math
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jinit._jax.tracers import is_traced


def freeze(value: Any) -> Any:
    """A private copy in plain types, which later changes to `value` don't reach."""
    if is_traced(value):
        return value
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        array = np.array(value)
        array.flags.writeable = False
        return array if array.ndim else array.item()
    if type(value) in (list, tuple, range):
        return tuple(freeze(item) for item in value)
    if isinstance(value, Mapping):
        return {freeze(name): freeze(item) for name, item in value.items()}
    return value


def fingerprint(value: Any) -> Hashable:
    """A hashable stand-in for a frozen value. Equal values get equal stand-ins."""
    if is_traced(value):
        raise TypeError(
            "An initializer with a traced argument cannot be hashed or compared. "
            "Build it inside the traced function that uses it."
        )
    if isinstance(value, np.ndarray):
        # As nested tuples, an array equals the list that a rule file holds. For a
        # large array that would be too slow.
        if value.size <= 2**18:
            return fingerprint(freeze(value.tolist()))
        return (value.shape, value.dtype, value.tobytes())
    if isinstance(value, tuple):
        return tuple(fingerprint(item) for item in value)
    if isinstance(value, dict):
        return frozenset((name, fingerprint(item)) for name, item in value.items())
    if isinstance(value, float) and math.isnan(value):
        return (float, "nan")  # NaN itself equals nothing
    return value if isinstance(value, Hashable) else id(value)


def show(value: Any) -> str:
    """A frozen value as a user would type it. A long array shows only its shape."""
    if isinstance(value, np.dtype):
        return repr(value.name)
    if isinstance(value, np.ndarray):
        is_small = value.size <= 16
        return (
            repr(value.tolist()) if is_small else f"<{value.dtype} array {value.shape}>"
        )
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, tuple):
        items = ", ".join(map(show, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, dict):
        items = ", ".join(f"{key!r}: {show(item)}" for key, item in value.items())
        return "{" + items + "}"
    if callable(value) and hasattr(value, "__qualname__"):
        return str(value.__qualname__).replace(".<locals>", "")
    return repr(value)


def non_default(
    signature: inspect.Signature, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments that differ from their defaults in `signature`."""
    changed = {}
    for name, value in arguments.items():
        default = signature.parameters[name].default
        # An array or a tracer has no plain answer to ==, so it counts as changed.
        is_plain = isinstance(value, int | float | str | tuple | None)
        is_default = value is default or (is_plain and value == default)
        if not is_default:
            changed[name] = value
    return changed


def show_call(
    name: str, signature: inspect.Signature, arguments: Mapping[str, Any]
) -> str:
    """A call as text, without defaults. Required arguments go by position."""
    shown = []
    for label, value in non_default(signature, arguments).items():
        parameter = signature.parameters[label]
        is_required = parameter.default is parameter.empty
        by_position = is_required and parameter.kind is not parameter.KEYWORD_ONLY
        shown.append(show(value) if by_position else f"{label}={show(value)}")
    return f"{name}({', '.join(shown)})"
