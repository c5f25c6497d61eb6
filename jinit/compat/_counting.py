"""Fans as PyTorch, Paddle and Caffe count them.

These frameworks read the fans off the shape of the array that they store, and know
nothing else about the layer. So a preset first works out what that shape would be.
"""

import dataclasses
import math

from jinit._core.axes import Axes, Layout, UnknownAxesError
from jinit._core.geometry import Fans, Geometry


def whole_array(weight: Geometry) -> Geometry:
    """The fused q, k and v that this projection was cut from, or else the weight."""
    if not weight.sections or weight.fused_projections == 1:
        return weight
    axis = weight.sections[-1].axis
    size = round(weight.shape[axis] * weight.fused_projections)
    return dataclasses.replace(
        weight.resized(axis, size), fused_projections=1, sections=()
    )


def stored_fans(kernel: Geometry, *, fuses_projections: bool = False) -> Fans:
    """The fans that PyTorch would read off this kernel's shape.

    Groups and strides don't count, and a cell's gates share one matrix. So do the
    query, key and value if the framework `fuses_projections`.
    """
    fan_in, fan_out = kernel.plain_fans
    if kernel.is_lookup:
        # Stored as (rows, width), and read as (outputs, inputs).
        return fan_out, fan_in
    if kernel.transposed_stride is not None:
        # Stored as (inputs, outputs / groups, ...), and read as (outputs, inputs, ...).
        groups = kernel.groups or 1
        return fan_out // groups, fan_in * groups
    if fuses_projections:
        fan_out = round(fan_out * kernel.fused_projections)
    return fan_in, fan_out * kernel.fused_gates


def block_scale(rows: float, columns: float, blocks: float) -> float:
    """The scale that gives an orthogonal block the variance of a wider such matrix.

    That matrix is `blocks` of them side by side, as a framework fuses a cell's gates.
    The entries of an orthogonal matrix have the variance 1 / (its longer side).
    """
    return math.sqrt(max(rows, columns, 1) / max(rows, columns * blocks, 1))


@dataclasses.dataclass(frozen=True)
class FrameworkFans:
    """A function from a weight to its fans, as one framework counts them."""

    framework: Layout
    layout: Layout | None  # the order of axes that the user named, if not Flax's

    def __post_init__(self) -> None:
        Axes(layout=self.layout)  # refuses an unknown layout at once

    def with_axes(self, weight: Geometry) -> Geometry:
        """The weight with its input and output axes settled.

        A bias of any rank is a vector. Vectors and scalars are read by the framework's
        own convention, whatever the layout.
        """
        is_bias = weight.kernel is not None
        if len(weight.shape) >= 2 and not is_bias:
            return Axes(layout=self.layout).apply(weight)
        flat_shape = (math.prod(weight.shape),) if weight.shape else ()
        try:
            return Axes(layout=self.framework).apply(Geometry(flat_shape))
        except UnknownAxesError as error:
            # Callers add "pass fan_in=" to this type of error, but most presets have no
            # such argument.
            raise ValueError(*error.args) from None

    def __call__(self, weight: Geometry) -> Fans:
        kernel = self.with_axes(whole_array(weight))
        if len(kernel.shape) < 2:
            return kernel.fans or kernel.plain_fans
        fan_in, fan_out = stored_fans(
            kernel, fuses_projections=self.framework == "torch"
        )
        # Paddle stores tables and cells as PyTorch does, but a matrix's fan in is
        # always its first axis.
        if self.framework == "paddle" and (kernel.is_lookup or kernel.is_in_cell):
            return fan_out, fan_in
        return fan_in, fan_out
