"""`from_config` and `to_config`."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from jinit._config.fields import (
    Fields,
    as_flag,
    as_number,
    as_whole,
    at,
    entries,
    expects,
    is_list,
    is_mapping,
    named,
    plain,
)
from jinit._core import registry
from jinit._core.arguments import non_default, show
from jinit._core.errors import in_context
from jinit._core.factory import definition_behind
from jinit._core.scheme import InitializerLike, Scheme, arguments_of, definition_of
from jinit._schemes.foreign import checked


def read_argument(value: Any, parameter: inspect.Parameter, is_built_in: bool) -> Any:
    if value is None:
        return None
    if isinstance(value, str) and (
        expects(parameter, str) or parameter.name == "dtype"
    ):
        if not is_built_in:
            return value
        # FanOut, FAN_OUT and fan-out all mean fan_out.
        return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[ -]", "_", value.strip()).lower()
    if expects(parameter, bool) or (
        isinstance(value, str) and value.lower() in ("true", "false")
    ):
        return as_flag(value)
    read = _read_value(value)
    return as_whole(read) if expects(parameter, int) else read


def _read_value(value: Any) -> Any:
    if is_list(value):
        items = []
        for index, item in enumerate(value):
            with at(f"[{index}]"):
                items.append(_read_value(item))
        return items
    if not is_mapping(value):
        return as_number(value)
    if any(registry.canonical(str(key)) == "name" for key, _, _ in entries(value)):
        return read_scheme(value)
    mapping = {}
    for key, item, line in entries(value):
        with at(f".{key}", line):
            number = as_whole(as_number(key))
            if number in mapping:
                raise ValueError(f"Duplicate key {key!r}. Remove one of the two.")
            mapping[number] = _read_value(item)
    return mapping


def read_scheme(data: Any) -> Scheme:
    name, data = named(data, "a scheme")
    if registry.canonical(name) in ("copyfrom", "perparam"):
        raise ValueError(f"{name} needs arrays or code, so add that rule in Python.")
    make = registry.lookup(name)
    definition = definition_behind(make)
    assert definition is not None
    parameters = definition.signature.parameters
    fields = Fields(data, ["name", *parameters], "{name: normal, stddev: 0.02}")
    arguments = {}
    for label in fields.keys() - {"name"}:
        with fields.at(label):
            arguments[label] = read_argument(
                fields[label], parameters[label], registry.is_built_in(make)
            )
    scheme: Scheme = make(**arguments)
    return scheme


def _write_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _write_value(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_write_value(item) for item in value]
    return write_scheme(value) if callable(value) else plain(value)


def write_scheme(init: Any) -> dict[str, Any]:
    scheme = checked(init)
    if not isinstance(scheme, Scheme):
        raise TypeError(
            f"{show(init)} is a plain function, which can't be saved. Use one of "
            "jinit's schemes, or give it a name with @jinit.scheme."
        )
    definition = definition_of(scheme)
    arguments = non_default(definition.signature, arguments_of(scheme))
    return {"name": definition.name} | {
        label: _write_value(v) for label, v in arguments.items()
    }


def from_config(config: str | Mapping[str, object] | Scheme) -> Scheme:
    """An initializer from a name, or from a dict of `name` and arguments.

    Names and keys match in any letter case, and numbers may be strings. Only built-in
    and registered schemes are found: nothing is imported.

    Args:
        config: A name or a dict. A scheme is returned as it is.

    Returns:
        The initializer.

    Examples:
        >>> jinit.from_config("XavierUniform")
        xavier_uniform()
        >>> jinit.from_config({"name": "gaussian", "stddev": "1e-3"})
        normal(stddev=0.001)
    """
    return config if isinstance(config, Scheme) else read_scheme(config)


def to_config(init: InitializerLike) -> dict[str, Any]:
    """An initializer as a dict of plain data, from which `from_config` rebuilds it.

    Args:
        init: A scheme or its name. A plain function can't be saved.

    Returns:
        The scheme's `name`, and each argument that differs from its default.

    Examples:
        >>> jinit.to_config(jinit.scaled(jinit.he_normal(mode="fan_out"), 0.5))
        {'name': 'scaled', 'init': {'name': 'he_normal', 'mode': 'fan_out'},
         'factor': 0.5}
    """
    config = write_scheme(init)
    try:
        if (reread := read_scheme(config)) != checked(init):
            raise ValueError(
                f"It would be read back as {reread!r}. If that looks the same, its "
                "scheme has been redefined since. Annotate any text option with str."
            )
    except (TypeError, ValueError) as error:
        raise in_context(error, f"{init!r} can't be saved") from None
    return config
