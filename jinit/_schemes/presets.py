"""Schemes under well-known names: Glorot's, He's and LeCun's, and Flax's constants.

All but the constants are variance scaling with other defaults. Each is written out,
because editors read signatures and docstrings from the source.
"""

from jax.typing import DTypeLike

from jinit._core.axes import Axes, Axis, Layout
from jinit._core.errors import Scalar
from jinit._core.factory import alias_of, factory
from jinit._core.scheme import Resolver, Scheme
from jinit._schemes.basic import ones, zeros
from jinit._schemes.scaling import Mode, by_gain, which_normal


@factory
def glorot_uniform(
    in_axis: Axis = None,
    out_axis: Axis = None,
    batch_axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    groups: int | None = None,
    layout: Layout | None = None,
    mode: Mode = "fan_avg",
    gain: Scalar = 1.0,
) -> Resolver:
    """A uniform draw that balances the forward and the backward signal.

    The std is `gain / sqrt(fan)`, by default `sqrt(2 / (fan_in + fan_out))`.
    The bound is sqrt(3) times the std.

    Reference: Glorot and Bengio, 2010.

    Args:
        in_axis: The input axes. By default -2, or in a tree the leaf's own.
        out_axis: The output axes. By default -1, or in a tree the leaf's own.
        batch_axis: Axes that hold independent weights.
        dtype: The dtype for calls that name none.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        groups: A convolution's groups, which divide the fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.
        mode: Which fan: in, out, or their arithmetic or geometric mean.
        gain: A factor on the standard deviation.

    Returns:
        The initializer.

    Examples:
        >>> round(float(jinit.glorot_uniform()(key, (400, 400)).std()), 3)
        0.05
    """
    axes = Axes(in_axis, out_axis, batch_axis, layout, groups)
    return by_gain(gain, mode, "uniform", axes.fans, fan_in, fan_out)


@factory
def glorot_normal(
    in_axis: Axis = None,
    out_axis: Axis = None,
    batch_axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    groups: int | None = None,
    layout: Layout | None = None,
    mode: Mode = "fan_avg",
    gain: Scalar = 1.0,
    truncated: bool = True,
) -> Resolver:
    """A normal draw that balances the forward and the backward signal.

    The std is `gain / sqrt(fan)`, by default `sqrt(2 / (fan_in + fan_out))`.
    As in JAX, the draw is cut at ±2 sigma and stretched to that std.

    Reference: Glorot and Bengio, 2010.

    Args:
        in_axis: The input axes. By default -2, or in a tree the leaf's own.
        out_axis: The output axes. By default -1, or in a tree the leaf's own.
        batch_axis: Axes that hold independent weights.
        dtype: The dtype for calls that name none.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        groups: A convolution's groups, which divide the fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.
        mode: Which fan: in, out, or their arithmetic or geometric mean.
        gain: A factor on the standard deviation.
        truncated: False gives a plain normal.

    Returns:
        The initializer.

    Examples:
        >>> round(float(jinit.glorot_normal()(key, (400, 400)).std()), 3)
        0.05
    """
    axes = Axes(in_axis, out_axis, batch_axis, layout, groups)
    return by_gain(gain, mode, which_normal(truncated), axes.fans, fan_in, fan_out)


@alias_of(glorot_uniform)
def xavier_uniform(  # type: ignore[empty-body]
    in_axis: Axis = None,
    out_axis: Axis = None,
    batch_axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    groups: int | None = None,
    layout: Layout | None = None,
    mode: Mode = "fan_avg",
    gain: Scalar = 1.0,
) -> Resolver:
    """A uniform draw that balances the forward and the backward signal.

    The std is `gain / sqrt(fan)`, by default `sqrt(2 / (fan_in + fan_out))`.
    The bound is sqrt(3) times the std.
    This is another name for `glorot_uniform`.

    Reference: Glorot and Bengio, 2010.

    Args:
        in_axis: The input axes. By default -2, or in a tree the leaf's own.
        out_axis: The output axes. By default -1, or in a tree the leaf's own.
        batch_axis: Axes that hold independent weights.
        dtype: The dtype for calls that name none.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        groups: A convolution's groups, which divide the fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.
        mode: Which fan: in, out, or their arithmetic or geometric mean.
        gain: A factor on the standard deviation.

    Returns:
        The initializer.

    Examples:
        >>> round(float(jinit.xavier_uniform()(key, (400, 400)).std()), 3)
        0.05
    """


@alias_of(glorot_normal)
def xavier_normal(  # type: ignore[empty-body]
    in_axis: Axis = None,
    out_axis: Axis = None,
    batch_axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    groups: int | None = None,
    layout: Layout | None = None,
    mode: Mode = "fan_avg",
    gain: Scalar = 1.0,
    truncated: bool = True,
) -> Resolver:
    """A normal draw that balances the forward and the backward signal.

    The std is `gain / sqrt(fan)`, by default `sqrt(2 / (fan_in + fan_out))`.
    As in JAX, the draw is cut at ±2 sigma and stretched to that std.
    This is another name for `glorot_normal`.

    Reference: Glorot and Bengio, 2010.

    Args:
        in_axis: The input axes. By default -2, or in a tree the leaf's own.
        out_axis: The output axes. By default -1, or in a tree the leaf's own.
        batch_axis: Axes that hold independent weights.
        dtype: The dtype for calls that name none.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        groups: A convolution's groups, which divide the fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.
        mode: Which fan: in, out, or their arithmetic or geometric mean.
        gain: A factor on the standard deviation.
        truncated: False gives a plain normal.

    Returns:
        The initializer.

    Examples:
        >>> round(float(jinit.xavier_normal()(key, (400, 400)).std()), 3)
        0.05
    """


@factory
def he_uniform(
    in_axis: Axis = None,
    out_axis: Axis = None,
    batch_axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    groups: int | None = None,
    layout: Layout | None = None,
    mode: Mode = "fan_in",
    gain: Scalar = 2**0.5,
) -> Resolver:
    """A uniform draw that keeps the signal's size through a ReLU.

    The std is `gain / sqrt(fan)`, by default `sqrt(2 / fan_in)`.
    The bound is sqrt(3) times the std.

    Reference: He, Zhang, Ren and Sun, 2015.

    Args:
        in_axis: The input axes. By default -2, or in a tree the leaf's own.
        out_axis: The output axes. By default -1, or in a tree the leaf's own.
        batch_axis: Axes that hold independent weights.
        dtype: The dtype for calls that name none.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        groups: A convolution's groups, which divide the fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.
        mode: Which fan: in, out, or their arithmetic or geometric mean.
        gain: A factor on the standard deviation.

    Returns:
        The initializer.

    Examples:
        >>> round(float(jinit.he_uniform()(key, (400, 400)).std()), 3)
        0.071
    """
    axes = Axes(in_axis, out_axis, batch_axis, layout, groups)
    return by_gain(gain, mode, "uniform", axes.fans, fan_in, fan_out)


@factory
def he_normal(
    in_axis: Axis = None,
    out_axis: Axis = None,
    batch_axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    groups: int | None = None,
    layout: Layout | None = None,
    mode: Mode = "fan_in",
    gain: Scalar = 2**0.5,
    truncated: bool = True,
) -> Resolver:
    """A normal draw that keeps the signal's size through a ReLU.

    The std is `gain / sqrt(fan)`, by default `sqrt(2 / fan_in)`.
    As in JAX, the draw is cut at ±2 sigma and stretched to that std.

    Reference: He, Zhang, Ren and Sun, 2015.

    Args:
        in_axis: The input axes. By default -2, or in a tree the leaf's own.
        out_axis: The output axes. By default -1, or in a tree the leaf's own.
        batch_axis: Axes that hold independent weights.
        dtype: The dtype for calls that name none.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        groups: A convolution's groups, which divide the fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.
        mode: Which fan: in, out, or their arithmetic or geometric mean.
        gain: A factor on the standard deviation.
        truncated: False gives a plain normal.

    Returns:
        The initializer.

    Examples:
        >>> round(float(jinit.he_normal()(key, (400, 400)).std()), 3)
        0.071
    """
    axes = Axes(in_axis, out_axis, batch_axis, layout, groups)
    return by_gain(gain, mode, which_normal(truncated), axes.fans, fan_in, fan_out)


@alias_of(he_uniform)
def kaiming_uniform(  # type: ignore[empty-body]
    in_axis: Axis = None,
    out_axis: Axis = None,
    batch_axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    groups: int | None = None,
    layout: Layout | None = None,
    mode: Mode = "fan_in",
    gain: Scalar = 2**0.5,
) -> Resolver:
    """A uniform draw that keeps the signal's size through a ReLU.

    The std is `gain / sqrt(fan)`, by default `sqrt(2 / fan_in)`.
    The bound is sqrt(3) times the std.
    This is another name for `he_uniform`.

    Reference: He, Zhang, Ren and Sun, 2015.

    Args:
        in_axis: The input axes. By default -2, or in a tree the leaf's own.
        out_axis: The output axes. By default -1, or in a tree the leaf's own.
        batch_axis: Axes that hold independent weights.
        dtype: The dtype for calls that name none.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        groups: A convolution's groups, which divide the fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.
        mode: Which fan: in, out, or their arithmetic or geometric mean.
        gain: A factor on the standard deviation.

    Returns:
        The initializer.

    Examples:
        >>> round(float(jinit.kaiming_uniform()(key, (400, 400)).std()), 3)
        0.071
    """


@alias_of(he_normal)
def kaiming_normal(  # type: ignore[empty-body]
    in_axis: Axis = None,
    out_axis: Axis = None,
    batch_axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    groups: int | None = None,
    layout: Layout | None = None,
    mode: Mode = "fan_in",
    gain: Scalar = 2**0.5,
    truncated: bool = True,
) -> Resolver:
    """A normal draw that keeps the signal's size through a ReLU.

    The std is `gain / sqrt(fan)`, by default `sqrt(2 / fan_in)`.
    As in JAX, the draw is cut at ±2 sigma and stretched to that std.
    This is another name for `he_normal`.

    Reference: He, Zhang, Ren and Sun, 2015.

    Args:
        in_axis: The input axes. By default -2, or in a tree the leaf's own.
        out_axis: The output axes. By default -1, or in a tree the leaf's own.
        batch_axis: Axes that hold independent weights.
        dtype: The dtype for calls that name none.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        groups: A convolution's groups, which divide the fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.
        mode: Which fan: in, out, or their arithmetic or geometric mean.
        gain: A factor on the standard deviation.
        truncated: False gives a plain normal.

    Returns:
        The initializer.

    Examples:
        >>> round(float(jinit.kaiming_normal()(key, (400, 400)).std()), 3)
        0.071
    """


@factory
def lecun_uniform(
    in_axis: Axis = None,
    out_axis: Axis = None,
    batch_axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    groups: int | None = None,
    layout: Layout | None = None,
    mode: Mode = "fan_in",
    gain: Scalar = 1.0,
) -> Resolver:
    """A uniform draw that keeps the signal's size through a linear layer.

    The std is `gain / sqrt(fan)`, by default `sqrt(1 / fan_in)`.
    The bound is sqrt(3) times the std.

    Reference: LeCun, Bottou, Orr and Müller, 1998.

    Args:
        in_axis: The input axes. By default -2, or in a tree the leaf's own.
        out_axis: The output axes. By default -1, or in a tree the leaf's own.
        batch_axis: Axes that hold independent weights.
        dtype: The dtype for calls that name none.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        groups: A convolution's groups, which divide the fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.
        mode: Which fan: in, out, or their arithmetic or geometric mean.
        gain: A factor on the standard deviation.

    Returns:
        The initializer.

    Examples:
        >>> round(float(jinit.lecun_uniform()(key, (400, 400)).std()), 3)
        0.05
    """
    axes = Axes(in_axis, out_axis, batch_axis, layout, groups)
    return by_gain(gain, mode, "uniform", axes.fans, fan_in, fan_out)


@factory
def lecun_normal(
    in_axis: Axis = None,
    out_axis: Axis = None,
    batch_axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    fan_in: Scalar | None = None,
    fan_out: Scalar | None = None,
    groups: int | None = None,
    layout: Layout | None = None,
    mode: Mode = "fan_in",
    gain: Scalar = 1.0,
    truncated: bool = True,
) -> Resolver:
    """A normal draw that keeps the signal's size through a linear layer.

    The std is `gain / sqrt(fan)`, by default `sqrt(1 / fan_in)`.
    As in JAX, the draw is cut at ±2 sigma and stretched to that std.

    Reference: LeCun, Bottou, Orr and Müller, 1998.

    Args:
        in_axis: The input axes. By default -2, or in a tree the leaf's own.
        out_axis: The output axes. By default -1, or in a tree the leaf's own.
        batch_axis: Axes that hold independent weights.
        dtype: The dtype for calls that name none.
        fan_in: Replaces the counted fan in.
        fan_out: Replaces the counted fan out.
        groups: A convolution's groups, which divide the fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.
        mode: Which fan: in, out, or their arithmetic or geometric mean.
        gain: A factor on the standard deviation.
        truncated: False gives a plain normal.

    Returns:
        The initializer.

    Examples:
        >>> round(float(jinit.lecun_normal()(key, (400, 400)).std()), 3)
        0.05
    """
    axes = Axes(in_axis, out_axis, batch_axis, layout, groups)
    return by_gain(gain, mode, which_normal(truncated), axes.fans, fan_in, fan_out)


def zeros_init() -> Scheme:
    """`zeros`, as Flax spells it.

    Returns:
        `zeros`.

    Examples:
        >>> jinit.zeros_init()(key, (2,))
        Array([0., 0.], dtype=float32)
    """
    return zeros


def ones_init() -> Scheme:
    """`ones`, as Flax spells it.

    Returns:
        `ones`.

    Examples:
        >>> jinit.ones_init()(key, (2,))
        Array([1., 1.], dtype=float32)
    """
    return ones
