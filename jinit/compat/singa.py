"""The initializers of Apache SINGA."""

from typing import Any

from jinit._core.axes import Axes
from jinit._core.errors import Scalar
from jinit._core.geometry import Fans, Geometry
from jinit._core.scheme import Resolver, Scheme, factory
from jinit._schemes import basic
from jinit._schemes.scaling import FanCounter, by_fans
from jinit.compat._counting import stored_fans
from jinit.compat._filler import from_message

__all__ = ["constant", "from_conf", "gaussian", "msra", "uniform", "xavier"]


@factory
def constant(value: Any = 0.0) -> Scheme:
    """Fills with `value`."""
    return basic.constant(value)


@factory
def uniform(low: Scalar = 0.0, high: Scalar = 1.0) -> Scheme:
    """Uniform on [low, high)."""
    return basic.uniform(low=low, high=high)


@factory
def gaussian(mean: Scalar = 0.0, std: Scalar = 1.0) -> Scheme:
    """An untruncated normal."""
    return basic.normal(std, mean=mean)


def _of_matrices(layout: str | None) -> FanCounter:
    axes = Axes(layout=layout)

    def count(weight: Geometry) -> Fans:
        is_vector = len(weight.shape) < 2 or weight.kernel is not None
        if is_vector or (matrix := axes.apply(weight)).spatial_axes:
            raise ValueError(
                "SINGA defines this for matrices only, "
                f"and shape {weight.shape} is not "
                "one. For a convolution use jinit.xavier_uniform() or "
                "jinit.he_normal()."
            )
        return matrix.plain_fans if matrix.is_lookup else stored_fans(matrix)

    return count


@factory
def xavier(*, layout: str | None = None) -> Resolver:
    """Uniform on ±sqrt(6 / (rows + columns)), for matrices."""
    return by_fans(1.0, "fan_avg", "uniform", _of_matrices(layout))


@factory
def msra(*, layout: str | None = None) -> Resolver:
    """An untruncated normal with variance 2 / rows, for matrices."""
    return by_fans(2.0, "fan_in", "normal", _of_matrices(layout))


def from_conf(conf: Any, *, layout: str | None = None) -> Scheme:
    """The initializer for a `FillerConf`: protobuf bytes, protobuf text or a dict.

    >>> jinit.compat.singa.from_conf('type: "Gaussian" std: 0.1')
    compat.singa.gaussian(std=0.1)
    """
    types: dict[str, Any] = {
        "constant": (constant, "value"),
        "uniform": (uniform, "low high"),
        "gaussian": (gaussian, "mean std"),
        "xavier": (xavier, "layout"),
        "msra": (msra, "layout"),
    }
    return from_message(conf, types, layout=layout)
