"""The initializers of MNN, which are Caffe's fillers."""

from typing import Any

from jinit._core.axes import Axes
from jinit._core.distributions import Dropped
from jinit._core.draws import Draw
from jinit._core.errors import Scalar, check_choice, check_number
from jinit._core.geometry import Geometry
from jinit._core.scheme import Resolver, Scheme, factory, resolve
from jinit._jax.tracers import is_traced
from jinit._random.precision import DType
from jinit._schemes import basic, structured
from jinit._schemes.arranged import flax_shape, in_flax_layout
from jinit._schemes.scaling import by_fans
from jinit.compat._counting import Counting
from jinit.compat._filler import from_message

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

_MODES = {"fan_in": "fan_in", "fan_out": "fan_out", "average": "fan_avg"}


@factory
def constant(value: Any) -> Scheme:
    """Fills with `value`."""
    return basic.constant(value)


@factory
def uniform(min: Scalar = 0.0, max: Scalar = 1.0) -> Scheme:
    """Uniform on [min, max)."""
    return basic.uniform(low=min, high=max)


@factory
def gauss(
    mean: Scalar = 0.0,
    std: Scalar = 1.0,
    *,
    sparse: int | None = None,
    layout: str | None = None,
) -> Resolver | Scheme:
    """An untruncated normal. With `sparse`, each entry stays with probability
    `sparse / outputs`, as in Caffe."""
    dense, counting = basic.normal(std, mean=mean), Counting("caffe", layout)
    if sparse is None:
        return dense
    check_number("sparse", sparse, at_least=0)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        kernel = counting.axes(weight)
        outputs = max(kernel.size_of(kernel.out_axes) * kernel.fused_gates, 1)
        if not is_traced(sparse) and sparse > outputs and 0 not in weight.shape:
            raise ValueError(
                f"sparse={sparse} is more than the {outputs} outputs of shape "
                f"{weight.shape}. It counts the nonzero weights of each input."
            )
        return Dropped(resolve(dense, weight, dtype), sparse / outputs)

    return resolver


def _by_norm(
    scale: float, distribution: str, norm: str, layout: str | None
) -> Resolver:
    check_choice("norm", norm, _MODES)
    return by_fans(scale, _MODES[norm], distribution, Counting("caffe", layout))


@factory
def xavier(norm: str = "fan_in", *, layout: str | None = None) -> Resolver:
    """Uniform on ±sqrt(3 / n), where n is "fan_in", "fan_out" or their "average"."""
    return _by_norm(1.0, "uniform", norm, layout)


@factory
def msra(norm: str = "fan_in", *, layout: str | None = None) -> Resolver:
    """An untruncated normal with variance 2 / n, with n as in `xavier`."""
    return _by_norm(2.0, "normal", norm, layout)


@factory
def bilinear(*, layout: str | None = None) -> Resolver:
    """Bilinear taps in every channel pair, which mixes channels unless depthwise."""
    axes = Axes(layout=layout)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        kernel = axes.apply(weight)
        sizes = flax_shape(kernel)[:-2]
        if len(sizes) != 2 or sizes[0] != sizes[1]:
            raise ValueError(
                f"Shape {weight.shape} is not a square 2-D kernel, "
                "which Caffe's filler "
                "needs. Check layout=, or use jinit.bilinear()."
            )
        taps = structured.bilinear_taps(sizes)[..., None, None]
        return in_flax_layout(basic.constant_draw(taps, dtype), kernel)

    return resolver


@factory
def positive_unitball(*, layout: str | None = None) -> Resolver:
    """Uniform on (0, 1], with each output unit scaled to sum to 1."""
    counting = Counting("caffe", layout)
    core = structured.positive_unitball()

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        kernel = counting.axes(weight)
        # Each entry of a vector is an output unit of its own.
        return resolve(core if len(kernel.shape) > 1 else basic.ones, kernel, dtype)

    return resolver


def from_filler(conf: Any, *, layout: str | None = None) -> Scheme:
    """The initializer for a Caffe filler: protobuf bytes, protobuf text or a dict.

    >>> jinit.compat.mnn.from_filler('type: "msra" variance_norm: FAN_OUT')
    compat.mnn.msra(norm='fan_out')
    """
    types: dict[str, Any] = {
        "constant": (constant, "value"),
        "uniform": (uniform, "min max"),
        "gaussian": (gauss, "mean std sparse layout"),
        "xavier": (xavier, "norm layout"),
        "msra": (msra, "norm layout"),
        "bilinear": (bilinear, "layout"),
        "positive_unitball": (positive_unitball, "layout"),
    }
    return from_message(conf, types, layout=layout)
