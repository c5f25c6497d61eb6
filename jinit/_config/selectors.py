"""Selectors to and from data, such as `{match: "**/kernel", not: "head/**"}`."""

import re
from collections.abc import Callable
from typing import Any

from jinit._config.fields import (
    Fields,
    as_flag,
    as_whole,
    brief,
    is_list,
    is_mapping,
    read_items,
    respell,
)
from jinit._core.errors import is_integer
from jinit._rules.selectors import (
    FIELDS,
    FLAGS,
    NUMBERS,
    AllOf,
    AnyOf,
    Glob,
    Not,
    Regex,
    Selector,
    Where,
    as_selector,
    where,
)

_TYPOGRAPHIC_QUOTES = tuple("“”„‘’«`")


def _read_text(data: Any, what: str) -> str:
    """Reads a glob, a regex or a name. Raises if its quoting has gone wrong."""
    if not isinstance(data, str) and not is_integer(data):
        raise ValueError(f"Expected {what}, but found {brief(data)}. Put it in quotes.")
    text = str(data)
    # A verbose regex may have several lines.
    if not text.isprintable() and "\n" not in text:
        raise ValueError(
            f"{text!r} has an invisible character, as from a backslash between double "
            "quotes. Double the backslash, or in YAML and TOML use single quotes."
        )
    if text.startswith(_TYPOGRAPHIC_QUOTES):
        raise ValueError(f"{text} is in typographic quotes. Use straight ones.")
    return text


def _read_selectors(data: Any) -> tuple[Selector, ...]:
    """The selectors of a list, which may not be empty."""
    if not is_list(data) or not data:
        raise ValueError(f"Expected a list of selectors, but found {brief(data)}.")
    return tuple(read_items(data, read_selector))


def _read_match(data: Any) -> Selector:
    """A glob, or a list of selectors of which any may match."""
    if is_list(data):
        return AnyOf(_read_selectors(data))
    return Glob(_read_text(data, "a glob"))


def _read_regex(data: Any) -> Selector:
    try:
        return as_selector(re.compile(_read_text(data, "a regular expression")))
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(
            f"Bad regular expression: {error}. For a glob, use match."
        ) from None


def _read_condition(data: Any, name: str) -> Any:
    """The value for the keyword `name` of `where`."""
    condition: Any
    if name == "path":
        condition = read_selector(data)
    elif name in FIELDS:
        words = data if is_list(data) else [data]
        condition = [
            respell(_read_text(word, "a name"), FIELDS[name]) for word in words
        ]
    elif data is None:
        example = "[0, 1]" if name in NUMBERS else "true"
        raise ValueError(f"The value is missing. Write {name}: {example}.")
    elif name in NUMBERS:
        condition = as_whole(data)
    else:
        condition = as_flag(data)
    where(**{name: condition})  # checked alone, so that a fault gets this key's line
    return condition


def _read_where(data: Any) -> Selector:
    """A selector from a mapping of the keywords of `where`."""
    fields = Fields(data, ["path", *FIELDS, *FLAGS, *NUMBERS], "{role: bias}")
    return where(**{name: fields.read(name, _read_condition, name) for name in fields})


# The keys that make a selector, each with the function that reads its value.
READERS: dict[str, Callable[[Any], Selector]] = {
    "match": _read_match,
    "regex": _read_regex,
    "where": _read_where,
    "all": lambda data: AllOf(_read_selectors(data)),
    "any": lambda data: AnyOf(_read_selectors(data)),
    "not": lambda data: Not(read_selector(data)),
}


def selector_in(fields: Fields) -> Selector:
    """The selector that a mapping's keys make. Several must all match."""
    selectors = [fields.read(key, READERS[key]) for key in fields if key in READERS]
    if not selectors:
        raise ValueError(
            'A selector is missing. Add match: "**/kernel", or where: {role: bias}.'
        )
    return selectors[0] if len(selectors) == 1 else AllOf(tuple(selectors))


def read_selector(data: Any) -> Selector:
    """A selector from a glob, a list of selectors, or a mapping of `READERS`' keys."""
    if is_mapping(data):
        return selector_in(Fields(data, READERS, '{match: "**/kernel"}'))
    return _read_match(data)


def write_selector(selector: Selector) -> dict[str, Any]:
    """The selector as a mapping of one of `READERS`' keys."""
    if isinstance(selector, Glob):
        return {"match": selector.pattern}
    if isinstance(selector, Regex):
        return {"regex": selector.pattern.pattern}
    if isinstance(selector, Where):
        conditions = {}
        if selector.path is not None:
            conditions["path"] = write_nested(selector.path)
        for name, allowed in selector.fields:
            conditions[name] = allowed[0] if len(allowed) == 1 else list(allowed)
        return {"where": conditions}
    if isinstance(selector, Not):
        return {"not": write_nested(selector.selector)}
    if isinstance(selector, AllOf):
        return {"all": list(map(write_nested, selector.selectors))}
    if isinstance(selector, AnyOf):
        return {"any": list(map(write_nested, selector.selectors))}
    raise TypeError(
        f"The selector {selector!r} is a function, which can't be saved. Use a glob, a "
        "regex or jinit.where."
    )


def write_nested(selector: Selector) -> Any:
    """As `write_selector`, for use as a value, where a glob needs no `match:`."""
    return selector.pattern if isinstance(selector, Glob) else write_selector(selector)
