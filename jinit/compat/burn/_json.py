"""The JSON form in which Burn saves an initializer."""

import json
from collections.abc import Callable
from typing import Any

from jinit._core.errors import did_you_mean
from jinit._core.factory import definition_behind
from jinit._core.scheme import Scheme, arguments_of
from jinit._schemes.foreign import checked
from jinit.compat.burn._presets import (
    constant,
    kaiming_normal,
    kaiming_uniform,
    normal,
    ones,
    uniform,
    xavier_normal,
    xavier_uniform,
    zeros,
)

_VARIANTS: dict[str, tuple[Callable[..., Scheme], tuple[str, ...]]] = {
    "Constant": (constant, ("value",)),
    "Ones": (ones, ()),
    "Zeros": (zeros, ()),
    "Uniform": (uniform, ("min", "max")),
    "Normal": (normal, ("mean", "std")),
    "KaimingUniform": (kaiming_uniform, ("gain", "fan_out_only")),
    "KaimingNormal": (kaiming_normal, ("gain", "fan_out_only")),
    "XavierUniform": (xavier_uniform, ("gain",)),
    "XavierNormal": (xavier_normal, ("gain",)),
}


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key is a duplicate")
    return fields


def from_json(text: str | bytes) -> Scheme:
    """The initializer that Burn saved as `text`.

    Args:
        text: The JSON of one initializer.

    Returns:
        One of this module's presets.

    Examples:
        >>> jinit.compat.burn.from_json('{"XavierNormal": {"gain": 2.0}}')
        compat.burn.xavier_normal(2.0)
    """
    example = 'Burn saves \'"Zeros"\' or \'{"XavierNormal": {"gain": 1.0}}\'.'
    try:
        data = json.loads(
            text.removeprefix("\ufeff") if isinstance(text, str) else text,
            object_pairs_hook=_without_duplicates,
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"This is not valid JSON: {error}. {example}") from None
    if isinstance(data, str):
        data = {data: {}}
    if not isinstance(data, dict) or [type(each) for each in data.values()] != [dict]:
        raise ValueError(f"This JSON is not one initializer. {example}")
    ((variant, fields),) = data.items()
    if variant not in _VARIANTS:
        raise ValueError(
            f"Burn's initializer {variant!r} is not one of {', '.join(_VARIANTS)}."
            + did_you_mean(variant, _VARIANTS)
        )
    preset, names = _VARIANTS[variant]
    if unknown := fields.keys() - set(names):
        raise ValueError(
            f"{variant} has the fields {list(names)}, but not {sorted(unknown)}."
        )
    return preset(**fields)


def to_json(init: Scheme | str) -> str:
    """One of this module's presets as Burn saves it.

    Args:
        init: A preset without fans or a layout, for which Burn has no place.

    Returns:
        The JSON text.

    Examples:
        >>> jinit.compat.burn.to_json(jinit.compat.burn.kaiming_uniform(1))
        '{"KaimingUniform": {"gain": 1.0, "fan_out_only": false}}'
    """
    scheme = checked(init)
    variants = {
        definition_behind(preset): name for name, (preset, _) in _VARIANTS.items()
    }
    variant = variants.get(definition_behind(scheme))
    if variant is None:
        raise TypeError(
            f"{scheme!r} is not a preset of jinit.compat.burn, and only those have "
            "Burn's form. For any other, use jinit.to_config."
        )
    fields = {}
    for name, value in arguments_of(scheme).items():
        if name in _VARIANTS[variant][1]:
            fields[name] = value if isinstance(value, bool) else float(value)
        elif value is not None:
            raise ValueError(
                f"Burn's JSON has no place for {name}=, so {scheme!r} would change. "
                "Leave it out, or save with jinit.to_config."
            )
    return json.dumps({variant: fields} if fields else variant, allow_nan=False)
