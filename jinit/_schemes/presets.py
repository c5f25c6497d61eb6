"""Glorot, He and LeCun: variance scaling with their papers' gain and fan."""

import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from jinit._core.axes import Axes, Axis
from jinit._core.errors import Scalar, check_flag, check_number
from jinit._core.scheme import Resolver, Scheme, alias, factory
from jinit._schemes.scaling import by_fans


class UniformPreset(Protocol):
    def __call__(
        self,
        in_axis: Axis = ...,
        out_axis: Axis = ...,
        batch_axis: Axis = ...,
        dtype: Any = ...,
        *,
        fan_in: Scalar | None = ...,
        fan_out: Scalar | None = ...,
        groups: int | None = ...,
        layout: str | None = ...,
        mode: str = ...,
        gain: Scalar = ...,
    ) -> Scheme: ...


class NormalPreset(Protocol):
    def __call__(
        self,
        in_axis: Axis = ...,
        out_axis: Axis = ...,
        batch_axis: Axis = ...,
        dtype: Any = ...,
        *,
        fan_in: Scalar | None = ...,
        fan_out: Scalar | None = ...,
        groups: int | None = ...,
        layout: str | None = ...,
        mode: str = ...,
        gain: Scalar = ...,
        truncated: bool = ...,
    ) -> Scheme: ...


_DOC = """{summary}

    The std is `gain / sqrt(fan)`, by default with gain={gain:.4g} and mode="{mode}".
    {detail}
    The other arguments are those of `variance_scaling`.

    >>> round(float(jinit.{name}()(key, (400, 400)).std()), 3)
    {std:.3g}

    Reference: {paper}.
    """
_F = TypeVar("_F", bound=Callable[..., Any])


def _family(
    family: str, default_gain: float, default_mode: str, purpose: str, paper: str
) -> tuple[UniformPreset, NormalPreset]:
    def uniform(
        in_axis: Axis = None,
        out_axis: Axis = None,
        batch_axis: Axis = None,
        dtype: Any = None,
        *,
        fan_in: Scalar | None = None,
        fan_out: Scalar | None = None,
        groups: int | None = None,
        layout: str | None = None,
        mode: str = default_mode,
        gain: Scalar = default_gain,
    ) -> Resolver:
        check_number("gain", gain, at_least=0)
        axes = Axes(in_axis, out_axis, batch_axis, layout, groups)
        return by_fans(gain**2, mode, "uniform", axes.fans, fan_in, fan_out)

    def normal(
        in_axis: Axis = None,
        out_axis: Axis = None,
        batch_axis: Axis = None,
        dtype: Any = None,
        *,
        fan_in: Scalar | None = None,
        fan_out: Scalar | None = None,
        groups: int | None = None,
        layout: str | None = None,
        mode: str = default_mode,
        gain: Scalar = default_gain,
        truncated: bool = True,
    ) -> Resolver:
        check_number("gain", gain, at_least=0)
        check_flag("truncated", truncated)
        axes = Axes(in_axis, out_axis, batch_axis, layout, groups)
        distribution = "truncated_normal" if truncated else "normal"
        return by_fans(gain**2, mode, distribution, axes.fans, fan_in, fan_out)

    def named(build: _F, detail: str) -> _F:
        summary = f"A {build.__name__} draw {purpose}."
        build.__name__ = f"{family}_{build.__name__}"
        build.__doc__ = _DOC.format(
            summary=summary,
            gain=default_gain,
            mode=default_mode,
            detail=detail,
            name=build.__name__,
            std=round(default_gain / 20, 3),
            paper=paper,
        )
        return build

    cut = "As in JAX it is cut at ±2 sigma and stretched, unless truncated=False."
    return (
        factory(named(uniform, "The bound is sqrt(3) times the std.")),
        factory(named(normal, cut)),
    )


glorot_uniform, glorot_normal = _family(
    "glorot",
    1.0,
    "fan_avg",
    "that balances the forward and the backward signal",
    "Glorot and Bengio, 2010",
)
he_uniform, he_normal = _family(
    "he",
    math.sqrt(2),
    "fan_in",
    "that keeps the signal's size through a ReLU",
    "He, Zhang, Ren and Sun, 2015",
)
lecun_uniform, lecun_normal = _family(
    "lecun",
    1.0,
    "fan_in",
    "that keeps the signal's size through a linear layer",
    "LeCun, Bottou, Orr and Müller, 1998",
)
xavier_uniform = alias(glorot_uniform, "xavier_uniform")
xavier_normal = alias(glorot_normal, "xavier_normal")
kaiming_uniform = alias(he_uniform, "kaiming_uniform")
kaiming_normal = alias(he_normal, "kaiming_normal")
