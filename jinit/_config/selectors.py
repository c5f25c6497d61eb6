"""Selectors to and from data."""

import re
from typing import Any

from jinit._config.fields import (
    Fields,
    as_flag,
    as_number,
    as_whole,
    at,
    brief,
    is_list,
    is_mapping,
)
from jinit._core.errors import is_integer
from jinit._core.registry import canonical
from jinit._rules.selectors import (
    FIELDS,
    PLACES,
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

KEYS = ("match", "regex", "where", "all", "any", "not")


def _text(data: Any, what: str) -> str:
    if not isinstance(data, str) and not is_integer(data):
        raise ValueError(f"Expected {what}, but found {brief(data)}. Put it in quotes.")
    text = str(data)
    if not text.isprintable() and "\n" not in text:
        raise ValueError(
            f"{text!r} has an invisible character, as from a backslash between double "
            "quotes. Double the backslash, or in YAML and TOML use single quotes."
        )
    if text.startswith(tuple("“”„‘’«`")):
        raise ValueError(f"{text} is in typographic quotes. Use straight ones.")
    return text


def _each(data: Any) -> tuple[Selector, ...]:
    if not is_list(data) or not data:
        raise ValueError(f"Expected a list of selectors, but found {brief(data)}.")
    found = []
    for number, item in enumerate(data):
        with at(f"[{number}]"):
            found.append(read_selector(item))
    return tuple(found)


def _place(name: str, data: Any) -> Any:
    if data is None:
        example = "[0, 1]" if name == "depth" else "true"
        raise ValueError(f"The value is missing. Write {name}: {example}.")
    if is_list(data):
        return [_place(name, each) for each in data]
    return as_whole(as_number(data)) if name == "depth" else as_flag(data)


def _where(data: Any) -> Selector:
    fields = Fields(data, ["path", *FIELDS, *PLACES], "{role: bias}")
    conditions: dict[str, Any] = {}
    for name, value in fields.items():
        with fields.at(name):
            if name == "path":
                conditions[name] = read_selector(value)
                continue
            if name in PLACES:
                conditions[name] = _place(name, value)
                where(**{name: conditions[name]})
                continue
            spellings = {canonical(option): option for option in FIELDS[name]}
            words = [
                _text(each, "a name") for each in (value if is_list(value) else [value])
            ]
            conditions[name] = [spellings.get(canonical(word), word) for word in words]
            where(**{name: conditions[name]})
    return where(**conditions)


def _one(key: str, data: Any) -> Selector:
    if key == "match":
        return AnyOf(_each(data)) if is_list(data) else Glob(_text(data, "a glob"))
    if key == "regex":
        try:
            return as_selector(re.compile(_text(data, "a regular expression")))
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(
                f"Bad regular expression: {error}. For a glob, use match."
            ) from None
    if key == "where":
        return _where(data)
    if key == "not":
        return Not(read_selector(data))
    return (AllOf if key == "all" else AnyOf)(_each(data))


def selector_in(fields: Fields) -> Selector:
    """The selector that a mapping's keys make. Several must all match."""
    found = []
    for key in (key for key in fields if key in KEYS):
        with fields.at(key):
            found.append(_one(key, fields[key]))
    if not found:
        raise ValueError(
            'A selector is missing. Add match: "**/kernel", or where: {role: bias}.'
        )
    return found[0] if len(found) == 1 else AllOf(tuple(found))


def read_selector(data: Any) -> Selector:
    if is_mapping(data):
        return selector_in(Fields(data, KEYS, '{match: "**/kernel"}'))
    return _one("match", data)


def write_selector(selector: Selector) -> dict[str, Any]:
    if isinstance(selector, Glob):
        return {"match": selector.pattern}
    if isinstance(selector, Regex):
        return {"regex": selector.pattern.pattern}
    if isinstance(selector, Where):
        path = {} if selector.path is None else {"path": write_short(selector.path)}
        return {
            "where": path
            | {name: v[0] if len(v) == 1 else list(v) for name, v in selector.fields}
        }
    if isinstance(selector, Not):
        return {"not": write_short(selector.selector)}
    if isinstance(selector, AllOf | AnyOf):
        key = "all" if isinstance(selector, AllOf) else "any"
        return {key: [write_short(each) for each in selector.selectors]}
    raise TypeError(
        f"The selector {selector!r} is a function, which can't be saved. Use a glob, a "
        "regex or jinit.where."
    )


def write_short(selector: Selector) -> Any:
    return selector.pattern if isinstance(selector, Glob) else write_selector(selector)
