"""What the axes of a weight mean, and the fans that follow from that."""

import dataclasses
import math
from collections.abc import Collection
from typing import TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
Fans: TypeAlias = tuple[float, float]


def int_if_whole(fan: float) -> float:
    """4.0 as 4, and 4.5 as it is."""
    return int(fan) if fan == int(fan) else fan


def without_axes(shape: Shape, axes: Shape) -> Shape:
    """`shape` with these axes left out."""
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def other_axes(rank: int, axes: Collection[int | None]) -> Shape:
    """The axes of an array of this rank that are not among `axes`."""
    return tuple(axis for axis in range(rank) if axis not in axes)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    """`shape` with another size on one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclasses.dataclass(frozen=True)
class Section:
    """One of the gates or projections that lie side by side along an axis of a weight.

    The keys of a fused q, k and v of width 64 are number 1 of the sizes (64, 64, 64).
    If they are stored head by head, for 4 heads, the sizes are (16, 16, 16) and repeat
    4 times.
    """

    axis: int
    sizes: Shape  # of all the sections, in one repeat
    repeats: int = 1
    number: int = 0  # which of them this is
    # Whether the rule is written for this section alone, and not for the whole axis.
    is_singled_out: bool = False

    @property
    def lengths(self) -> Shape:
        """How much of the axis each section takes, over all repeats."""
        return tuple(self.repeats * size for size in self.sizes)

    @property
    def siblings(self) -> list["Section"]:
        """All the sections along this axis, in their order, itself included."""
        return [dataclasses.replace(self, number=n) for n in range(len(self.sizes))]

    @property
    def indices(self) -> np.ndarray:
        """The positions of this section along the whole axis."""
        first = sum(self.sizes[: self.number])
        starts = first + sum(self.sizes) * np.arange(self.repeats)
        return np.add.outer(starts, np.arange(self.sizes[self.number])).ravel()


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
    # Other frameworks store gates, or attention's projections, as one matrix that has
    # this many times the outputs.
    fused_gates: int = 1
    fused_projections: float = 1
    is_in_cell: bool = False  # a recurrent cell holds it
    # Where it lies in its layer's weight: a section for each axis that was cut.
    sections: tuple[Section, ...] = ()
    in_tree: bool = False  # whether a rule draws it, and not a direct call
    stack_axes: Shape = ()  # where the stored leaf stacks such weights
    input_dilation: int = 1  # its product, for a convolution not stored as transposed
    # For each axis of the window, where in it the output's own position lies. None
    # where the padding changes the size, and a fraction where dilation steps over it.
    own_taps: tuple[float | None, ...] = ()
    window: Shape = ()  # a locally connected layer's, folded into its input axis

    def size_of(self, axes: Shape | None) -> int:
        """The product of these axes' sizes."""
        return math.prod(self.shape[axis] for axis in axes or ())

    @property
    def has_axes(self) -> bool:
        """Whether the input and output axes are known."""
        return self.in_axes is not None and self.out_axes is not None

    @property
    def spatial_axes(self) -> Shape:
        """The axes of the window: all but the input, output and batch axes."""
        named = {*(self.in_axes or ()), *(self.out_axes or ()), *self.batch_axes}
        return other_axes(len(self.shape), named)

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
        groups = self.groups or 1
        return int_if_whole(fan_in / spacing), int_if_whole(fan_out / groups)

    @property
    def centre(self) -> Shape:
        """The tap that reads the output's own position, or else the middle one."""
        # Of an even window's two middle taps, an unmirrored transpose takes the later.
        is_late = self.transposed_stride is not None and not self.flipped
        own_taps = dict(enumerate(self.own_taps))
        centre = []
        for number, axis in enumerate(self.spatial_axes):
            size, tap = self.shape[axis], own_taps.get(number)
            if tap is not None and tap in range(size):
                centre.append(int(tap))
            else:
                centre.append(size // 2 if is_late else (size - 1) // 2)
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

    @property
    def as_stack_of_one(self) -> Shape:
        """The shape with size 1 inserted for each stack axis of the stored leaf."""
        shape = list(self.shape)
        for axis in self.stack_axes:
            shape.insert(axis, 1)
        return tuple(shape)

    def resized(self, axis: int, size: int) -> "Geometry":
        return dataclasses.replace(self, shape=with_size(self.shape, axis, size))

    def block(self, axis: int, size: int) -> "Geometry":
        """A slice of `size` along `axis`. Fewer outputs hold fewer of the groups."""
        block = self.resized(axis, size)
        if self.groups and size and axis in (self.out_axes or ()):
            groups = max(self.groups * size // self.shape[axis], 1)
            return dataclasses.replace(block, groups=groups)
        return block

    def section_on(self, axis: int) -> Section | None:
        """Which section of `axis` this weight is, or None if it has all of the axis."""
        return next((cut for cut in self.sections if cut.axis == axis), None)
