"""The initializers of Burn, and the JSON form in which Burn saves them."""

import json
from collections.abc import Callable
from typing import Any

from jinit._core.axes import Axes
from jinit._core.errors import Scalar, check_flag, check_number, did_you_mean
from jinit._core.scheme import Resolver, Scheme, factory
from jinit._schemes import basic
from jinit._schemes.foreign import checked
from jinit._schemes.scaling import by_fans

__all__ = [
    "constant",
    "from_json",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "ones",
    "to_json",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]


@factory
def constant(value: Scalar) -> Scheme:
    """Fills with `value`."""
    check_number("value", value, infinite=True)
    return basic.constant(value)


@factory
def ones() -> Scheme:
    """Fills with ones."""
    return basic.ones


@factory
def zeros() -> Scheme:
    """Fills with zeros."""
    return basic.zeros


@factory
def uniform(min: Scalar, max: Scalar) -> Scheme:
    """Uniform on [min, max)."""
    return basic.uniform(low=min, high=max)


@factory
def normal(mean: Scalar, std: Scalar) -> Scheme:
    """An untruncated normal."""
    return basic.normal(std, mean=mean)


def _scaled(
    gain: Scalar, mode: str, distribution: str, layout: str | None, *fans: Any
) -> Resolver:
    check_number("gain", gain, at_least=0)
    return by_fans(gain**2, mode, distribution, Axes(layout=layout).fans, *fans)


def _mode(fan_out_only: bool) -> str:
    check_flag("fan_out_only", fan_out_only)
    return "fan_out" if fan_out_only else "fan_in"


@factory
def kaiming_uniform(
    gain: Scalar,
    fan_out_only: bool = False,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    layout: str | None = None,
) -> Resolver:
    """Uniform with a std of `gain / sqrt(fan)`. There is no built-in sqrt(2)."""
    return _scaled(gain, _mode(fan_out_only), "uniform", layout, fan_in, fan_out)


@factory
def kaiming_normal(
    gain: Scalar,
    fan_out_only: bool = False,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    layout: str | None = None,
) -> Resolver:
    """An untruncated normal with a std of `gain / sqrt(fan)`."""
    return _scaled(gain, _mode(fan_out_only), "normal", layout, fan_in, fan_out)


@factory
def xavier_uniform(
    gain: Scalar,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    layout: str | None = None,
) -> Resolver:
    """Uniform with a std of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _scaled(gain, "fan_avg", "uniform", layout, fan_in, fan_out)


@factory
def xavier_normal(
    gain: Scalar,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    layout: str | None = None,
) -> Resolver:
    """An untruncated normal with a std of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _scaled(gain, "fan_avg", "normal", layout, fan_in, fan_out)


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
    entries = (
        [(data, {})]
        if isinstance(data, str)
        else list(data.items())
        if isinstance(data, dict)
        else []
    )
    if len(entries) != 1 or not isinstance(entries[0][1], dict):
        raise ValueError(f"This JSON is not one initializer. {example}")
    ((variant, fields),) = entries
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


def to_json(init: Any) -> str:
    """One of this module's presets as Burn saves it.

    >>> jinit.compat.burn.to_json(jinit.compat.burn.kaiming_uniform(1))
    '{"KaimingUniform": {"gain": 1.0, "fan_out_only": false}}'
    """
    init = checked(init)
    for variant, (preset, names) in _VARIANTS.items():
        if (
            not isinstance(init, Scheme)
            or init._definition is not vars(preset)["_definition"]
        ):
            continue
        given = init._arguments
        if lost := [
            name for name in given if name not in names and given[name] is not None
        ]:
            raise ValueError(
                f"Burn's JSON has no place for {lost[0]}=, so {init!r} would change. "
                "Leave it out, or save with jinit.to_config."
            )
        fields = {
            n: given[n] if isinstance(given[n], bool) else float(given[n])
            for n in names
        }
        return json.dumps({variant: fields} if fields else variant, allow_nan=False)
    raise TypeError(
        f"{init!r} is not a preset of jinit.compat.burn, "
        "and only those have Burn's form. "
        "For any other, use jinit.to_config."
    )
