"""Reading a configuration as people write it, and saying where a fault is.

Keys match in any letter case, and numbers and flags may be text.

A reader raises a plain `ValueError`. On its way out, the error passes an `at` for each
key and index that led to it. These add up to a place: "line 4, rules[1].init".
"""

import contextlib
import dataclasses
import inspect
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jinit._core.errors import did_you_mean
from jinit._core.registry import canonical

_T = TypeVar("_T")


class FileEntry(NamedTuple):
    """A key and its value, with the line of the file if that is known."""

    key: Any
    value: Any
    line: int | None = None


@dataclasses.dataclass
class FileMapping:
    """A mapping as a file has it. Unlike a dict, it keeps duplicates and lines."""

    entries: list[FileEntry]


class PlacedError(ValueError):
    """A fault in a configuration, with the keys that lead to it."""

    def __init__(self, problem: str, place: str = "", line: int | None = None) -> None:
        super().__init__(problem, place, line)
        self.problem, self.place, self.line = problem, place, line

    def __str__(self) -> str:
        line = f"line {self.line}" if self.line else ""
        where = ", ".join(filter(None, [line, self.place.lstrip(".")]))
        return f"{where}: {self.problem}" if where else self.problem


@contextlib.contextmanager
def at(step: str, line: int | None = None) -> Iterator[None]:
    """Puts `step`, such as ".init" or "[2]", before the place of a fault inside."""
    try:
        yield
    except PlacedError as error:
        place = step + error.place
        raise PlacedError(error.problem, place, error.line or line) from None
    except (TypeError, ValueError) as error:
        # Schemes, selectors and recipes refuse a bad argument with one of these.
        raise PlacedError(str(error), step, line) from None


def is_mapping(data: Any) -> bool:
    """Whether this is a mapping, from a file or from Python."""
    return isinstance(data, FileMapping | Mapping)


def is_list(data: Any) -> bool:
    return isinstance(data, list | tuple)


def entries(data: Any) -> list[FileEntry]:
    """The entries of either kind of mapping. Anything else has none."""
    if isinstance(data, Mapping):
        return [FileEntry(key, value) for key, value in data.items()]
    return data.entries if isinstance(data, FileMapping) else []


def find_entry(data: Any, key: str) -> FileEntry | None:
    """The first entry with this key, in any letter case."""
    matches = (entry for entry in entries(data) if canonical(str(entry.key)) == key)
    return next(matches, None)


def brief(data: Any) -> str:
    """A few words for what was found, to end an error message with."""
    if is_mapping(data):
        return "a mapping"
    if is_list(data):
        return "a list"
    return "nothing" if data is None else repr(data)[:80]


def respell(word: str, known: Collection[str]) -> str:
    """The known name that `word` means, as "HeNormal" means "he_normal", or `word`."""
    if word in known:
        return word
    return {canonical(name): name for name in known}.get(canonical(word), word)


def read_items(items: Iterable[Any], read: Callable[[Any], _T]) -> list[_T]:
    """Applies `read` to each item of a list. A fault gets the item's index and line."""
    results = []
    for index, item in enumerate(items):
        lines = [entry.line for entry in entries(item)]
        with at(f"[{index}]", lines[0] if lines else None):
            results.append(read(item))
    return results


class Fields(dict[str, Any]):
    """A mapping whose keys are all `allowed`, though written in any letter case."""

    def __init__(self, data: Any, allowed: Collection[str], example: str) -> None:
        if not is_mapping(data):
            raise ValueError(
                f"Expected a mapping such as {example}, but found {brief(data)}."
            )
        self._lines: dict[str, int | None] = {}
        for key, value, line in entries(data):
            name = respell(str(key), allowed)
            if name in self:
                raise PlacedError(
                    f"Duplicate key {key!r}. Remove one of the two.", line=line
                )
            if name not in allowed and name.isdigit() and value is None:
                # YAML reads {stddev: 0,02} as {stddev: 0, 02: null}.
                raise PlacedError(
                    f"Stray digits {key}. Write decimals with a point, as 0.{key}.",
                    line=line,
                )
            if name not in allowed:
                raise PlacedError(
                    f"Unknown key {key!r}.{did_you_mean(key, allowed)} "
                    f"The keys here are: {', '.join(allowed)}.",
                    line=line,
                )
            self[name] = value
            self._lines[name] = line

    def read(self, name: str, read: Callable[..., _T], *arguments: Any) -> _T:
        """Calls `read(self[name], *arguments)`. A fault gets the key and its line."""
        with at(f".{name}", self._lines.get(name)):
            return read(self.get(name), *arguments)


def called_name(data: Any, what: str) -> str:
    """The name in a call, which is written as `bert` or as `{name: bert, ...}`."""
    if isinstance(data, str):
        return data
    entry = find_entry(data, "name")
    if entry is not None and isinstance(entry.value, str):
        return entry.value
    given = "a mapping without a name" if is_mapping(data) else brief(data)
    raise ValueError(
        f"Expected the name of {what}, or a mapping of `name:` and its arguments, but "
        f"found {given}."
    )


def called_arguments(
    data: Any,
    parameters: Mapping[str, inspect.Parameter],
    read: Callable[[Any, inspect.Parameter], Any],
) -> dict[str, Any]:
    """The arguments in a call that `called_name` has accepted, each through `read`."""
    if isinstance(data, str):
        return {}
    fields = Fields(data, ["name", *parameters], "{name: normal, stddev: 0.02}")
    keys = [key for key in fields if key != "name"]
    return {key: fields.read(key, read, parameters[key]) for key in keys}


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
