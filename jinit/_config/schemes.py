"""Schemes to and from data, such as `{name: normal, stddev: 0.02}`."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from jinit._config.fields import (
    as_data,
    as_flag,
    as_number,
    as_whole,
    at,
    called_arguments,
    called_name,
    entries,
    expected_types,
    find_entry,
    is_list,
    is_mapping,
    read_items,
)
from jinit._core import registry
from jinit._core.arguments import non_default, show
from jinit._core.errors import in_context
from jinit._core.scheme import InitializerLike, Scheme, arguments_of, definition_of
from jinit._schemes.foreign import checked

# A space, a hyphen, or the gap before a capital that starts a word.
_BETWEEN_WORDS = re.compile(r"[ -]|(?<=[a-z])(?=[A-Z][a-z])")


def read_argument(data: Any, parameter: inspect.Parameter, is_built_in: bool) -> Any:
    """An argument as the type that its parameter takes: text, a flag or a number."""
    if data is None:
        return None
    types = expected_types(parameter)
    if isinstance(data, str) and ("str" in types or parameter.name == "dtype"):
        if not is_built_in:
            return data
        # FanOut, FAN_OUT and fan-out all mean fan_out.
        return _BETWEEN_WORDS.sub("_", data.strip()).lower()
    takes_a_flag = "bool" in types and not is_list(data) and not is_mapping(data)
    if takes_a_flag or (isinstance(data, str) and data.lower() in ("true", "false")):
        return as_flag(data)
    value = _read_value(data)
    return as_whole(value) if "int" in types else value


def _read_value(data: Any) -> Any:
    """A number, a list or a mapping. A mapping with a `name` is a nested scheme."""
    if is_list(data):
        return read_items(data, _read_value)
    if not is_mapping(data):
        return as_number(data)
    if find_entry(data, "name"):
        return read_scheme(data)
    mapping = {}
    for written_key, value, line in entries(data):
        with at(f".{written_key}", line):
            key = as_whole(written_key)  # such as a row's number in `with_rows`
            if key in mapping:
                raise ValueError(
                    f"Duplicate key {written_key!r}. Remove one of the two."
                )
            mapping[key] = _read_value(value)
    return mapping


def read_scheme(data: Any) -> Scheme:
    """Builds the scheme that `data` names, with the arguments that it gives."""
    name = called_name(data, "a scheme")
    if registry.canonical(name) in ("copyfrom", "perparam"):
        raise ValueError(f"{name} needs arrays or code, so add that rule in Python.")
    factory: Callable[..., Scheme] = registry.lookup(name)
    parameters = definition_of(factory).signature.parameters
    read = functools.partial(read_argument, is_built_in=registry.is_built_in(factory))
    return factory(**called_arguments(data, parameters, read))


def _write_value(value: Any) -> Any:
    """An argument as data, with any schemes in it as their mappings."""
    if isinstance(value, dict):
        return {str(key): _write_value(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_write_value(item) for item in value]
    return _write_scheme(value) if callable(value) else as_data(value)


def _write_scheme(init: Any) -> dict[str, Any]:
    """The scheme's name, and each argument that differs from its default."""
    scheme = checked(init)
    if not isinstance(scheme, Scheme):
        raise TypeError(
            f"{show(init)} is a plain function, which can't be saved. Use one of "
            "jinit's schemes, or give it a name with @jinit.scheme."
        )
    definition = definition_of(scheme)
    arguments = non_default(definition.signature, arguments_of(scheme))
    return {"name": definition.name, **_write_value(arguments)}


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
    config = _write_scheme(init)
    try:
        reread = read_scheme(config)
        if reread != checked(init):
            raise ValueError(
                f"It would be read back as {reread!r}. If that looks the same, its "
                "scheme has been redefined since. Annotate any text option with str."
            )
    except (TypeError, ValueError) as error:
        raise in_context(error, f"{init!r} can't be saved") from None
    return config


def write_action(action: Any) -> Any:
    """A scheme as a rule holds it: its config, or its name if it has no arguments."""
    config = to_config(action)
    return config if len(config) > 1 else config["name"]
