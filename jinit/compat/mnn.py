"""The initializers of MNN, which are Caffe's fillers."""

import math
from typing import Any, Literal, TypeAlias

from jinit._core.axes import Axes, Layout
from jinit._core.distributions import Dropped
from jinit._core.draws import Draw
from jinit._core.errors import Scalar, check_choice, check_number
from jinit._core.factory import factory
from jinit._core.geometry import Geometry
from jinit._core.scheme import Resolver, Scheme, resolve
from jinit._jax.tracers import is_traced
from jinit._random.precision import DType
from jinit._schemes import basic, structured
from jinit._schemes.arranged import Arranged, flax_shape, in_flax_layout
from jinit._schemes.scaling import Distribution, Mode, by_fans
from jinit.compat._counting import FrameworkFans, whole_array
from jinit.compat._filler import FillerConf, preset_for_filler

__all__ = [
    "bilinear",
    "constant",
    "from_filler",
    "gauss",
    "msra",
    "positive_unitball",
    "uniform",
    "xavier",
]

VarianceNorm: TypeAlias = Literal["fan_in", "fan_out", "average"]

_MODES: dict[VarianceNorm, Mode] = {
    "fan_in": "fan_in",
    "fan_out": "fan_out",
    "average": "fan_avg",
}


def _stores_inputs_first(kernel: Geometry) -> bool:
    """True of embeddings and transposed convolutions. Others have outputs first."""
    return kernel.is_lookup or kernel.transposed_stride is not None


def _first_axis_size(kernel: Geometry) -> int:
    """The length of the first axis of the array that Caffe stores."""
    if _stores_inputs_first(kernel):
        return kernel.size_of(kernel.in_axes) * (kernel.groups or 1)
    return kernel.size_of(kernel.out_axes) * kernel.fused_gates


@factory
def constant(value: basic.Fill) -> Scheme:
    """Fills with `value`.

    Args:
        value: A number, or an array that broadcasts.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.mnn.constant(0.5)
        >>> init(key, (2,))
        Array([0.5, 0.5], dtype=float32)
    """
    return basic.constant(value)


@factory
def uniform(min: Scalar = 0.0, max: Scalar = 1.0) -> Scheme:
    """Uniform on [min, max).

    Args:
        min: The lower bound.
        max: The upper bound.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.mnn.uniform(2.0, 3.0)
        >>> round(float(init(key, (400, 400)).mean()), 2)
        2.5
    """
    return basic.uniform(low=min, high=max)


@factory
def gauss(
    mean: Scalar = 0.0,
    std: Scalar = 1.0,
    *,
    sparse: int | None = None,
    layout: Layout | None = None,
) -> Resolver | Scheme:
    """An untruncated normal, which may be sparse.

    With `sparse`, each entry stays with probability `sparse / n`. As in Caffe, n counts
    the outputs, or the inputs of an embedding or a transposed convolution.

    Args:
        mean: The mean.
        std: The standard deviation.
        sparse: Caffe's `sparse`. None keeps every entry.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.mnn.gauss(0.0, 0.1)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    dense = basic.normal(std, mean=mean)
    caffe = FrameworkFans("caffe", layout)
    if sparse is None:
        return dense
    check_number("sparse", sparse, at_least=0)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        units = max(_first_axis_size(caffe.with_axes(whole_array(weight))), 1)
        if not is_traced(sparse) and sparse > units and 0 not in weight.shape:
            raise ValueError(
                f"sparse={sparse} is more than the {units} outputs of shape "
                f"{weight.shape}, as Caffe counts them. Give {units} or less."
            )
        return Dropped(resolve(dense, weight, dtype), sparse / units)

    return resolver


def _by_norm(
    scale: float, distribution: Distribution, norm: VarianceNorm, layout: Layout | None
) -> Resolver:
    """Variance `scale / n`, for the fan n that `norm` names."""
    check_choice("norm", norm, _MODES)
    return by_fans(scale, _MODES[norm], distribution, FrameworkFans("caffe", layout))


@factory
def xavier(norm: VarianceNorm = "fan_in", *, layout: Layout | None = None) -> Resolver:
    """Uniform on ±sqrt(3 / n), for the fan n that `norm` names.

    Args:
        norm: Which fan: in, out or their average.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.mnn.xavier()
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.05
    """
    return _by_norm(1.0, "uniform", norm, layout)


@factory
def msra(norm: VarianceNorm = "fan_in", *, layout: Layout | None = None) -> Resolver:
    """An untruncated normal with variance 2 / n, for the fan n that `norm` names.

    Args:
        norm: Which fan: in, out or their average.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.mnn.msra()
        >>> round(float(init(key, (200, 400)).std()), 2)
        0.1
    """
    return _by_norm(2.0, "normal", norm, layout)


@factory
def bilinear(*, layout: Layout | None = None) -> Resolver:
    """Bilinear taps in every channel pair, which mixes channels unless depthwise.

    Args:
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.mnn.bilinear()
        >>> init(key, (4, 4, 1, 1))[1].ravel()
        Array([0.1875, 0.5625, 0.5625, 0.1875], dtype=float32)
    """
    axes = Axes(layout=layout)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        kernel = axes.apply(weight)
        window = flax_shape(kernel)[:-2]
        if len(window) != 2 or window[0] != window[1]:
            raise ValueError(
                f"Shape {weight.shape} is not a square 2-D kernel, which Caffe's "
                "filler needs. Check layout=, or use jinit.bilinear()."
            )
        taps = structured.bilinear_taps(window)[..., None, None]
        return in_flax_layout(basic.constant_draw(taps, dtype), kernel)

    return resolver


@factory
def positive_unitball(*, layout: Layout | None = None) -> Resolver:
    """Uniform on (0, 1], with each output unit scaled to sum to 1.

    For an embedding or a transposed convolution it is each input unit, which Caffe
    stores first.

    Args:
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.mnn.positive_unitball()
        >>> init(key, (5, 2)).sum(0).round(5)
        Array([1., 1.], dtype=float32)
    """
    caffe = FrameworkFans("caffe", layout)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        kernel = caffe.with_axes(weight)
        if _stores_inputs_first(kernel):
            # One row for each input of each group, with that group's outputs and taps.
            order = (
                *kernel.batch_axes,
                *(kernel.in_axes or ()),
                *(kernel.out_axes or ()),
                *kernel.spatial_axes,
            )
            rows = _first_axis_size(kernel)
            columns = math.prod(flax_shape(kernel)) // max(rows, 1)
            return Arranged(structured.UnitBall(columns, (1,)), (rows, columns), order)
        if len(kernel.shape) < 2:
            # Each entry of a vector is an output unit of its own.
            return resolve(basic.ones, kernel, dtype)
        return resolve(structured.positive_unitball(), kernel, dtype)

    return resolver


def from_filler(conf: FillerConf, *, layout: Layout | None = None) -> Scheme:
    """The initializer for a Caffe filler: protobuf bytes, protobuf text or a dict.

    Args:
        conf: The message, or its bytes, text or dict.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The initializer.

    Examples:
        >>> jinit.compat.mnn.from_filler('type: "msra" variance_norm: FAN_OUT')
        compat.mnn.msra(norm='fan_out')
    """
    presets: dict[str, Any] = {
        "constant": constant,
        "uniform": uniform,
        "gaussian": gauss,
        "xavier": xavier,
        "msra": msra,
        "bilinear": bilinear,
        "positive_unitball": positive_unitball,
    }
    return preset_for_filler(conf, presets, layout)
