"""Fans as PyTorch, Paddle and Caffe count them: from the shape that they store."""

import dataclasses
import math

from jinit._core.axes import Axes, Layout, UnknownAxesError
from jinit._core.geometry import Fans, Geometry


def stored_fans(kernel: Geometry, *, fuses_projections: bool = False) -> Fans:
    """Groups and strides don't count, and gates share one matrix."""
    fan_in, fan_out = kernel.plain_fans
    if kernel.is_lookup:
        return fan_out, fan_in
    if kernel.transposed_stride is not None:
        # Stored as (inputs, outputs / groups, ...), and read as (outputs, inputs, ...).
        groups = kernel.groups or 1
        return fan_out // groups, fan_in * groups
    fused = kernel.fused_gates * (kernel.fused_projections if fuses_projections else 1)
    return fan_in, fan_out * fused


def fused_orthogonal_scale(kernel: Geometry, fused: int) -> float:
    """The scale at which one orthogonal block has the variance of its fused matrix."""
    columns = kernel.size_of(kernel.out_axes)
    rows = kernel.size_of(kernel.in_axes) * kernel.size_of(kernel.spatial_axes)
    return math.sqrt(max(rows, columns, 1) / max(rows, columns * fused, 1))


@dataclasses.dataclass(frozen=True)
class Counting:
    framework: Layout  # the layout that says what vectors and scalars count as
    layout: Layout | None  # the user's

    def __post_init__(self) -> None:
        Axes(layout=self.layout)

    def axes(self, weight: Geometry) -> Geometry:
        if len(weight.shape) < 2 or weight.kernel is not None:
            flat = (math.prod(weight.shape),) if weight.shape else ()
            try:
                return Axes(layout=self.framework).apply(Geometry(flat))
            except UnknownAxesError as error:
                # These presets take no fans, so none may be suggested further up.
                raise ValueError(*error.args) from None
        return Axes(layout=self.layout).apply(weight)

    def __call__(self, weight: Geometry) -> Fans:
        kernel = self.axes(weight)
        if len(kernel.shape) < 2:
            return kernel.fans or kernel.plain_fans
        fan_in, fan_out = stored_fans(
            kernel, fuses_projections=self.framework == "torch"
        )
        # Paddle stores tables and cells as PyTorch does, but a matrix's fan in is
        # always its first axis.
        if self.framework == "paddle" and (kernel.is_lookup or kernel.fused_gates > 1):
            return fan_out, fan_in
        return fan_in, fan_out
