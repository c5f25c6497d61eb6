"""Reading mappings and values as people write them, and placing their faults."""

import contextlib
import inspect
import math
import re
import types
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jinit._core.errors import did_you_mean
from jinit._core.registry import canonical


class Pairs(list[tuple[Any, Any]]):
    """A mapping as it stands in a file: with any duplicates, and with line numbers."""

    lines: tuple[int, ...] = ()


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
    try:
        yield
    except PlacedError as error:
        raise PlacedError(
            error.problem, step + error.place, error.line or line
        ) from None
    except (TypeError, ValueError) as error:
        raise PlacedError(str(error), step, line) from None


def is_mapping(data: Any) -> bool:
    return isinstance(data, Pairs | Mapping)


def is_list(data: Any) -> bool:
    return isinstance(data, list | tuple) and not isinstance(data, Pairs)


def entries(data: Any) -> list[tuple[Any, Any, int | None]]:
    """Keys, values and lines."""
    pairs = list(data.items() if isinstance(data, Mapping) else data)
    lines = getattr(data, "lines", ()) or [None] * len(pairs)
    return [(key, value, line) for (key, value), line in zip(pairs, lines, strict=True)]


class Fields(dict[str, Any]):
    """A mapping with known keys, which may be written in any letter case."""

    def __init__(self, data: Any, allowed: Collection[str], example: str) -> None:
        if not is_mapping(data):
            raise ValueError(
                f"Expected a mapping such as {example}, but found {brief(data)}."
            )
        self._lines: dict[str, int | None] = {}
        names = {canonical(name): name for name in allowed}
        for key, value, line in entries(data):
            name = key if key in list(allowed) else names.get(canonical(str(key)))
            if name is None and value is None and str(key).isdigit():
                raise PlacedError(
                    f"Stray digits {key}. Write decimals with a point, as 0.{key}.",
                    line=line,
                )
            if name is None:
                raise PlacedError(
                    f"Unknown key {key!r}.{did_you_mean(key, allowed)} "
                    f"The keys here are: {', '.join(allowed)}.",
                    line=line,
                )
            if name in self:
                raise PlacedError(
                    f"Duplicate key {key!r}. Remove one of the two.", line=line
                )
            self[name], self._lines[name] = value, line

    def at(self, name: str) -> contextlib.AbstractContextManager[None]:
        return at(f".{name}", self._lines.get(name))


def first_line(data: Any) -> int | None:
    return next(iter(getattr(data, "lines", ())), None)


def brief(data: Any) -> str:
    if is_mapping(data):
        return "a mapping"
    if is_list(data):
        return "a list"
    return "nothing" if data is None else repr(data)[:80]


def named(data: Any, what: str) -> tuple[str, Any]:
    """The name in `name` or in `{name: name, ...}`, and that mapping."""
    if isinstance(data, str):
        return data, {}
    if is_mapping(data):
        for key, value, _ in entries(data):
            if canonical(str(key)) == "name" and isinstance(value, str):
                return value, data
    raise ValueError(
        f"Expected the name of {what}, or a mapping of `name:` and its arguments, but "
        f"found {brief(data)}{' without a name' * is_mapping(data)}."
    )


def as_flag(value: Any) -> bool:
    words = {"true": True, "yes": True, "on": True, "1": True}
    words |= {"false": False, "no": False, "off": False, "0": False}
    if (word := str(value).strip().lower()) not in words:
        raise ValueError(f"Expected true or false, but found {brief(value)}.")
    return words[word]


def as_number(value: Any) -> Any:
    """A number from its text, also within lists. Anything else stays as it is."""
    if is_list(value):
        return [as_number(item) for item in value]
    if isinstance(value, str):
        text = re.sub(r"\.(inf|nan)", r"\1", value.strip().lower()).replace(
            "\N{MINUS SIGN}", "-"
        )
        for kind in (int, float, complex) if text != "j" else ():
            with contextlib.suppress(ValueError):
                return kind(text)
    return value


def as_whole(value: Any) -> Any:
    """12.0 as 12, also within lists. Anything else stays as it is."""
    if is_list(value):
        return [as_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _type_names(annotation: Any) -> set[str]:
    """The types in an annotation, through its unions, literals and sequences."""
    if isinstance(annotation, str):
        is_text = re.search(r"Literal\[['\"]", annotation)
        return {"str"} if is_text else set(re.findall(r"\w+", annotation))
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return {type(option).__name__ for option in options}
    if origin in (typing.Union, types.UnionType, Sequence, tuple, list):
        return set().union(*map(_type_names, options))
    return {getattr(annotation, "__name__", "")}


def expects(parameter: inspect.Parameter, kind: type) -> bool:
    """Whether a parameter takes text, a flag, or whole numbers and no fractions."""
    names = _type_names(parameter.annotation)
    if kind is not int and isinstance(parameter.default, kind):
        return True
    return kind.__name__ in names and (kind is str or "float" not in names)


def plain(value: Any) -> Any:
    """A frozen argument as data that YAML and strict JSON can hold."""
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, np.ndarray):
        if not value.size:
            raise TypeError(
                "An empty array would lose its shape, so it can't be saved."
            )
        return plain(value.tolist())
    if is_list(value):
        return [plain(item) for item in value]
    if isinstance(value, complex) or (
        isinstance(value, float) and not math.isfinite(value)
    ):
        return str(value)
    if isinstance(value, bool | int | float | str | None):
        return value
    raise TypeError(
        f"{value!r:.80} is not data, so it can't be saved. Use numbers, strings, lists "
        "and schemes."
    )
