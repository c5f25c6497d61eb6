"""Single values: from the way that people write them, and to data that a file holds."""

import contextlib
import inspect
import math
import re
from typing import Any

import numpy as np

from jinit._config.fields import brief, is_list

_TEXT_LITERAL = re.compile(r"Literal\[[^\]]*['\"]")
_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")


def as_flag(value: Any) -> bool:
    """True or False, from any of the usual words for them."""
    word = str(value).strip().lower()
    if word not in _TRUE_WORDS + _FALSE_WORDS:
        raise ValueError(f"Expected true or false, but found {brief(value)}.")
    return word in _TRUE_WORDS


def as_number(value: Any) -> Any:
    """The number that a text spells. Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower().replace("\N{MINUS SIGN}", "-")
    text = text.replace(".inf", "inf").replace(".nan", "nan")  # as YAML spells them
    if text != "j":  # which Python would read as 1j
        for number_type in (int, float, complex):
            with contextlib.suppress(ValueError):
                return number_type(text)
    return value


def as_whole(value: Any) -> Any:
    """As `as_number`, but 12.0 becomes 12, and a list is read item by item."""
    if is_list(value):
        return [as_whole(item) for item in value]
    number = as_number(value)
    if isinstance(number, float) and number.is_integer():
        return int(number)
    return number


def expected_types(parameter: inspect.Parameter) -> set[str]:
    """The names of the types that a parameter takes, by its annotation and default."""
    # Searched as text, which also works where the annotation is in quotes.
    annotation = str(parameter.annotation)
    names = set(re.findall(r"(?<![.\w])\w+", annotation))
    if "float" in names:
        # Where a fraction is allowed, 1.0 must stay as it is.
        names -= {"int", "bool"}
    if isinstance(parameter.default, str) or _TEXT_LITERAL.search(annotation):
        names.add("str")
    if isinstance(parameter.default, bool):
        names.add("bool")
    return names


def as_data(value: Any) -> Any:
    """An argument as the lists, numbers and text that YAML and strict JSON can hold."""
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, np.ndarray):
        if not value.size:
            raise TypeError(
                "An empty array would lose its shape, so it can't be saved."
            )
        return as_data(value.tolist())
    if is_list(value):
        return [as_data(item) for item in value]
    is_inf_or_nan = isinstance(value, float) and not math.isfinite(value)
    if is_inf_or_nan or isinstance(value, complex):
        return str(value)
    if isinstance(value, bool | int | float | str | None):
        return value
    raise TypeError(
        f"{value!r:.80} is not data, so it can't be saved. Use numbers, strings, lists "
        "and schemes."
    )
