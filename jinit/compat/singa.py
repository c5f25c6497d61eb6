"""The initializers of Apache SINGA."""

from typing import Any

from jinit._core.axes import Axes, Layout
from jinit._core.errors import Scalar
from jinit._core.factory import factory
from jinit._core.geometry import Fans, Geometry
from jinit._core.scheme import Resolver, Scheme
from jinit._schemes import basic
from jinit._schemes.scaling import FanCounter, by_fans
from jinit.compat._counting import stored_fans, whole_array
from jinit.compat._filler import FillerConf, preset_for_filler

__all__ = ["constant", "from_conf", "gaussian", "msra", "uniform", "xavier"]


@factory
def constant(value: basic.Fill = 0.0) -> Scheme:
    """Fills with `value`.

    Args:
        value: A number, or an array that broadcasts.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.singa.constant(0.5)
        >>> init(key, (2,))
        Array([0.5, 0.5], dtype=float32)
    """
    return basic.constant(value)


@factory
def uniform(low: Scalar = 0.0, high: Scalar = 1.0) -> Scheme:
    """Uniform on [low, high).

    Args:
        low: The lower bound.
        high: The upper bound.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.singa.uniform(2.0, 3.0)
        >>> round(float(init(key, (400, 400)).mean()), 2)
        2.5
    """
    return basic.uniform(low=low, high=high)


@factory
def gaussian(mean: Scalar = 0.0, std: Scalar = 1.0) -> Scheme:
    """An untruncated normal.

    Args:
        mean: The mean.
        std: The standard deviation.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.singa.gaussian(0.0, 0.1)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    return basic.normal(std, mean=mean)


def _rows_and_columns(layout: Layout | None) -> FanCounter:
    """Counts as fans the rows and the columns of the matrix that SINGA stores."""
    axes = Axes(layout=layout)

    def count(weight: Geometry) -> Fans:
        is_bias = weight.kernel is not None
        if len(weight.shape) >= 2 and not is_bias:
            kernel = axes.apply(whole_array(weight))
            if kernel.is_lookup:
                return kernel.plain_fans
            if not kernel.spatial_axes:
                return stored_fans(kernel)
            if weight.in_tree and kernel.transposed_stride is None:
                # A row for each output, and a column for each input and tap.
                return kernel.size_of(kernel.out_axes), kernel.plain_fans[0]
        raise ValueError(
            f"SINGA defines this for matrices only, and shape {weight.shape} is not "
            "one. In a rule, a convolution counts as SINGA's matrix, unless it is "
            "transposed. Otherwise use jinit.xavier_uniform() or jinit.he_normal()."
        )

    return count


@factory
def xavier(*, layout: Layout | None = None) -> Resolver:
    """Uniform on ±sqrt(6 / (rows + columns)).

    It is for matrices. In a rule, a convolution counts as the matrix that SINGA
    stores, with a row for each output and a column for each input and tap.

    Args:
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.singa.xavier()
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.05
    """
    return by_fans(1.0, "fan_avg", "uniform", _rows_and_columns(layout))


@factory
def msra(*, layout: Layout | None = None) -> Resolver:
    """An untruncated normal with variance 2 / rows.

    It is for matrices. In a rule, a convolution counts as the matrix that SINGA
    stores, with a row for each output and a column for each input and tap.

    Args:
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.singa.msra()
        >>> round(float(init(key, (200, 400)).std()), 2)
        0.1
    """
    return by_fans(2.0, "fan_in", "normal", _rows_and_columns(layout))


def from_conf(conf: FillerConf, *, layout: Layout | None = None) -> Scheme:
    """The initializer for a `FillerConf`: protobuf bytes, protobuf text or a dict.

    Args:
        conf: The message, or its bytes, text or dict.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> jinit.compat.singa.from_conf('type: "Gaussian" std: 0.1')
        compat.singa.gaussian(std=0.1)
    """
    presets: dict[str, Any] = {
        "constant": constant,
        "uniform": uniform,
        "gaussian": gaussian,
        "xavier": xavier,
        "msra": msra,
    }
    return preset_for_filler(conf, presets, layout)
