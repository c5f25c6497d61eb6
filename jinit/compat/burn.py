"""The initializers of Burn, and the JSON form in which Burn saves them."""

import inspect
import json
from collections.abc import Callable
from typing import Any

from jinit._core.axes import Axes, Layout
from jinit._core.errors import Scalar, check_flag, check_number, did_you_mean
from jinit._core.factory import factory
from jinit._core.scheme import Resolver, Scheme, arguments_of, definition_of
from jinit._schemes import basic
from jinit._schemes.foreign import checked
from jinit._schemes.scaling import Mode, by_gain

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
    """Fills with `value`.

    Args:
        value: A number.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.constant(0.5)
        >>> init(key, (2,))
        Array([0.5, 0.5], dtype=float32)
    """
    check_number("value", value, infinite=True)
    return basic.constant(value)


@factory
def ones() -> Scheme:
    """Fills with ones.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.ones()
        >>> init(key, (2,))
        Array([1., 1.], dtype=float32)
    """
    return basic.ones


@factory
def zeros() -> Scheme:
    """Fills with zeros.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.zeros()
        >>> init(key, (2,))
        Array([0., 0.], dtype=float32)
    """
    return basic.zeros


@factory
def uniform(min: Scalar, max: Scalar) -> Scheme:
    """Uniform on [min, max).

    Args:
        min: The lower bound.
        max: The upper bound.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.uniform(2.0, 3.0)
        >>> round(float(init(key, (400, 400)).mean()), 2)
        2.5
    """
    return basic.uniform(low=min, high=max)


@factory
def normal(mean: Scalar, std: Scalar) -> Scheme:
    """An untruncated normal.

    Args:
        mean: The mean.
        std: The standard deviation.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.normal(0.0, 0.1)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    return basic.normal(std, mean=mean)


def _kaiming_mode(fan_out_only: bool) -> Mode:
    """The `mode` that Burn's flag stands for."""
    check_flag("fan_out_only", fan_out_only)
    return "fan_out" if fan_out_only else "fan_in"


@factory
def kaiming_uniform(
    gain: Scalar,
    fan_out_only: bool = False,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    layout: Layout | None = None,
) -> Resolver:
    """Uniform with a std of `gain / sqrt(fan)`. There is no built-in sqrt(2).

    Args:
        gain: A factor on the standard deviation.
        fan_out_only: Whether the fan is the fan out instead of the fan in.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.kaiming_uniform(2.0)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    return by_gain(
        gain,
        _kaiming_mode(fan_out_only),
        "uniform",
        Axes(layout=layout).fans,
        fan_in,
        fan_out,
    )


@factory
def kaiming_normal(
    gain: Scalar,
    fan_out_only: bool = False,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    layout: Layout | None = None,
) -> Resolver:
    """An untruncated normal with a std of `gain / sqrt(fan)`.

    Args:
        gain: A factor on the standard deviation.
        fan_out_only: Whether the fan is the fan out instead of the fan in.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.kaiming_normal(2.0)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    return by_gain(
        gain,
        _kaiming_mode(fan_out_only),
        "normal",
        Axes(layout=layout).fans,
        fan_in,
        fan_out,
    )


@factory
def xavier_uniform(
    gain: Scalar,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    layout: Layout | None = None,
) -> Resolver:
    """Uniform with a std of `gain * sqrt(2 / (fan_in + fan_out))`.

    Args:
        gain: A factor on the standard deviation.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.xavier_uniform(2.0)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    return by_gain(
        gain, "fan_avg", "uniform", Axes(layout=layout).fans, fan_in, fan_out
    )


@factory
def xavier_normal(
    gain: Scalar,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    *,
    layout: Layout | None = None,
) -> Resolver:
    """An untruncated normal with a std of `gain * sqrt(2 / (fan_in + fan_out))`.

    Args:
        gain: A factor on the standard deviation.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.burn.xavier_normal(2.0)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    return by_gain(gain, "fan_avg", "normal", Axes(layout=layout).fans, fan_in, fan_out)


# The presets, by the names of the variants of Burn's `Initializer`.
_VARIANTS: dict[str, Callable[..., Scheme]] = {
    "Constant": constant,
    "Ones": ones,
    "Zeros": zeros,
    "Uniform": uniform,
    "Normal": normal,
    "KaimingUniform": kaiming_uniform,
    "KaimingNormal": kaiming_normal,
    "XavierUniform": xavier_uniform,
    "XavierNormal": xavier_normal,
}
# Every other argument of a preset is a field in Burn's JSON.
_NOT_IN_JSON = ("fan_in", "fan_out", "layout")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object as a dict. `json` alone would keep the last of two equal keys."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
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
    if isinstance(text, str):
        text = text.encode()  # `json` skips a byte-order mark only in bytes
    try:
        data = json.loads(text, object_pairs_hook=_without_duplicates)
    except (TypeError, ValueError) as error:
        raise ValueError(f"This is not valid JSON: {error}. {example}") from None
    if isinstance(data, str):
        data = {data: {}}
    if not isinstance(data, dict) or list(map(type, data.values())) != [dict]:
        raise ValueError(f"This JSON is not one initializer. {example}")
    ((variant, fields),) = data.items()
    if variant not in _VARIANTS:
        raise ValueError(
            f"Burn's initializer {variant!r} is not one of {', '.join(_VARIANTS)}."
            + did_you_mean(variant, _VARIANTS)
        )
    parameters = inspect.signature(_VARIANTS[variant]).parameters
    known = [name for name in parameters if name not in _NOT_IN_JSON]
    unknown = sorted(fields.keys() - known)
    if unknown:
        raise ValueError(f"{variant} has the fields {known}, but not {unknown}.")
    return _VARIANTS[variant](**fields)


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
    variants = {definition_of(preset): name for name, preset in _VARIANTS.items()}
    if not isinstance(scheme, Scheme) or definition_of(scheme) not in variants:
        raise TypeError(
            f"{scheme!r} is not a preset of jinit.compat.burn, and only those have "
            "Burn's form. For any other, use jinit.to_config."
        )
    variant = variants[definition_of(scheme)]
    fields = {}
    for name, value in arguments_of(scheme).items():
        if name not in _NOT_IN_JSON:
            fields[name] = value if isinstance(value, bool) else float(value)
        elif value is not None:
            raise ValueError(
                f"Burn's JSON has no place for {name}=, so {scheme!r} would change. "
                "Leave it out, or save with jinit.to_config."
            )
    # Burn saves a variant without fields as its bare name.
    return json.dumps({variant: fields} if fields else variant, allow_nan=False)
