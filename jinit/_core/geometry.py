"""What the axes of a weight mean, and the fans that follow from that."""

import dataclasses
import math
from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]
Fans: TypeAlias = tuple[float, float]


def int_if_whole(fan: float) -> float:
    return int(fan) if fan == int(fan) else fan


def without_axes(shape: Shape, axes: Shape) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A weight's shape, and as much as is known about the layer around it.

    Axes that are not input, output or batch axes form the receptive field.
    """

    shape: Shape
    in_axes: Shape | None = None
    out_axes: Shape | None = None
    batch_axes: Shape = ()
    groups: int | None = None  # None: not known
    transposed_stride: int | None = None  # the strides' product, if transposed
    flipped: bool = False  # a transposed convolution that mirrors its kernel
    fixed_fans: Fans | None = None  # where the axes don't tell, as for an embedding
    is_lookup: bool = False
    kernel: "Geometry | None" = None  # a bias counts its kernel's fans
    # Other frameworks store this many gates or attention projections as one matrix.
    fused_gates: int = 1
    fused_projections: int = 1
    gate: tuple[int, int] = (0, 1)  # which of how many gates in its leaf this is
    in_tree: bool = False
    stack_axes: Shape = ()  # where the stored leaf stacks such weights
    input_dilation: int = 1  # its product, for a convolution not stored as transposed
    # For each axis of the window, where in it the output's own position lies. None
    # where the padding changes the size, and a fraction where dilation steps over it.
    own_taps: tuple[float | None, ...] = ()
    window: Shape = ()  # a locally connected layer's, folded into its input axis

    def size_of(self, axes: Shape | None) -> int:
        return math.prod(self.shape[axis] for axis in axes or ())

    @property
    def has_axes(self) -> bool:
        return self.in_axes is not None and self.out_axes is not None

    @property
    def spatial_axes(self) -> Shape:
        named = {*(self.in_axes or ()), *(self.out_axes or ()), *self.batch_axes}
        return tuple(axis for axis in range(len(self.shape)) if axis not in named)

    @property
    def plain_fans(self) -> Fans:
        """Fans by JAX's formula, which knows no groups and lets axes overlap."""
        inputs, outputs = self.size_of(self.in_axes), self.size_of(self.out_axes)
        named = inputs * outputs * self.size_of(self.batch_axes)
        size = math.prod(self.shape)
        if not size:
            field = self.size_of(self.spatial_axes)
            return inputs * field, outputs * field
        return int_if_whole(inputs * size / named), int_if_whole(outputs * size / named)

    @property
    def fans(self) -> Fans | None:
        """How many inputs feed one output, and how many outputs one input feeds."""
        if self.fixed_fans is not None:
            return self.fixed_fans
        if self.kernel is not None:
            return self.kernel.fans
        if not self.has_axes:
            return None
        fan_in, fan_out = self.plain_fans
        spacing = (self.transposed_stride or 1) * self.input_dilation
        return int_if_whole(fan_in / spacing), int_if_whole(
            fan_out / (self.groups or 1)
        )

    @property
    def centre(self) -> Shape:
        """The tap that reads the output's own position, or else the middle one."""
        is_late = self.transposed_stride is not None and not self.flipped
        own_taps = dict(enumerate(self.own_taps))
        centre = []
        for number, axis in enumerate(self.spatial_axes):
            size, own = self.shape[axis], own_taps.get(number)
            middle = size // 2 if is_late else (size - 1) // 2
            centre.append(
                int(own) if own is not None and own in range(size) else middle
            )
        return tuple(centre)

    @property
    def block_axis(self) -> int:
        """The axis along which gates or fused projections follow one another."""
        if self.out_axes:
            return self.out_axes[0]
        is_bias = self.kernel is not None
        return 0 if is_bias else len(self.shape) - 1

    @property
    def flax_order(self) -> Shape:
        """The axes in the order (*batch, *spatial, *in, *out)."""
        inputs, outputs = self.in_axes or (), self.out_axes or ()
        return (*self.batch_axes, *self.spatial_axes, *inputs, *outputs)

    def resized(self, axis: int, size: int) -> "Geometry":
        return dataclasses.replace(self, shape=with_size(self.shape, axis, size))
