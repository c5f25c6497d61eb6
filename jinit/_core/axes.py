"""Which axes of a weight are its inputs and its outputs.

There are three sources, in this order:

1. The scheme's arguments, such as `in_axis=` or `layout=`, which `Axes` holds.
2. What is known about the weight's layer, which its `Geometry` holds.
3. JAX's default, the last two axes. A leaf of a tree gets this default only if the
   scheme names some axis. Otherwise its unknown axes are an error.

A leaf that stacks several layers is drawn one layer at a time, so its `Geometry`
describes one layer. A user may number the axes for the layer or for the whole leaf.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from jinit._core.arguments import freeze
from jinit._core.errors import check_choice, check_count, is_integer
from jinit._core.geometry import Fans, Geometry, Shape, other_axes

Axis: TypeAlias = int | Sequence[int] | np.ndarray | None

Layout: TypeAlias = Literal["flax", "torch", "paddle", "caffe"]
LAYOUTS = get_args(Layout)


class UnknownAxesError(ValueError):
    """The shape does not say which axes are inputs and which are outputs."""


def as_shape(shape: Any) -> Shape:
    """A user's shape as a tuple of ints."""
    sizes = (shape,) if is_integer(shape) else shape
    try:
        result = tuple(operator.index(size) for size in sizes)
    except TypeError:
        raise TypeError(
            f"shape={shape!r} must be a sequence of whole numbers, such as (64, 32), "
            "and static under jit. The call is init(key, shape, dtype)."
        ) from None
    if any(size < 0 for size in result):
        raise ValueError(f"shape={result} has a negative size. Sizes start at 0.")
    return result


def _as_tuple(axis: Any) -> Shape:
    """An axis argument as a tuple of axis numbers."""
    if axis is None:
        return ()
    return (axis,) if is_integer(axis) else tuple(axis)


def locate(name: str, axis: Axis, shape: Shape) -> Shape:
    """An axis argument as non-negative positions in `shape`."""
    rank = len(shape)
    if not all(-rank <= number < rank for number in _as_tuple(axis)):
        valid = f"Use axes from {-rank} to {rank - 1}." if rank else "It has no axes."
        raise ValueError(f"{name}={axis} is out of range for shape {shape}. {valid}")
    positions = tuple(number % rank for number in _as_tuple(axis))
    if len(set(positions)) < len(positions):
        raise ValueError(f"{name}={axis} names an axis twice. List each one once.")
    return positions


def _positions(axes: Shape | None, rank: int) -> set[int]:
    """Axis numbers, which may be negative, as positions counted from 0."""
    return {axis % rank for axis in axes or ()}


def _layout_axes(layout: str, axes: Shape) -> tuple[Shape | None, Shape | None]:
    """The input and output axes that a layout picks among `axes`.

    Flax ends with (inputs, outputs), and so does a matrix of Paddle's. The others start
    with (outputs, inputs). Both are None if the layout has no reading for so few axes.
    """
    if len(axes) >= 2:
        if layout == "flax" or (layout == "paddle" and len(axes) == 2):
            return axes[-2:-1], axes[-1:]
        return axes[1:2], axes[:1]
    if layout == "paddle" or (layout == "caffe" and axes):
        return (), axes
    return None, None


@dataclasses.dataclass(frozen=True)
class Axes:
    """The axis arguments of a scheme. What is `None` comes from the weight itself."""

    in_axis: Axis = None
    out_axis: Axis = None
    batch_axis: Axis = None
    layout: str | None = None
    groups: int | None = None

    def __post_init__(self) -> None:
        for name in ("in_axis", "out_axis", "batch_axis"):
            axis = getattr(self, name)
            if hasattr(axis, "tolist"):  # an array
                axis = freeze(axis.tolist())
                object.__setattr__(self, name, axis)
            is_sequence = isinstance(axis, Sequence) and all(map(is_integer, axis))
            if not (axis is None or is_integer(axis) or is_sequence):
                raise TypeError(
                    f"{name}={axis!r} must be an axis number, or a tuple of them."
                )
        if self.groups is not None:
            check_count("groups", self.groups)
        if self.layout is not None:
            check_choice("layout", self.layout, LAYOUTS)
            if self.in_axis is not None or self.out_axis is not None:
                raise ValueError(
                    f"layout={self.layout!r} already fixes the input and output axes. "
                    "Give either a layout or those axes."
                )

    @property
    def overrides(self) -> bool:
        """Whether the user said where inputs or outputs are."""
        return (self.in_axis, self.out_axis, self.layout) != (None, None, None)

    def apply(self, weight: Geometry) -> Geometry:
        """`weight` with its input and output axes settled, or an error."""
        if self.numbers_whole_leaf(weight):
            layer = dataclasses.replace(weight, stack_axes=())
            return self._renumbered_for_layer(weight).apply(layer)
        batch = weight.batch_axes
        if self.batch_axis is not None:
            batch = locate("batch_axis", self.batch_axis, weight.shape)
        if weight.has_axes and not self.overrides:
            settled = dataclasses.replace(weight, groups=self.groups or weight.groups)
            if batch != weight.batch_axes:
                settled = _with_batch_axes(settled, batch)
        elif weight.in_tree and not self.overrides and self.batch_axis is None:
            raise _unknown_axes(weight)
        else:
            settled = self._from_arguments(weight, batch)
        outputs = settled.size_of(settled.out_axes)
        if outputs % (settled.groups or 1):
            raise ValueError(
                f"groups={settled.groups} does not divide the {outputs} outputs of "
                f"shape {weight.shape}. Give the layer's feature_group_count."
            )
        return settled

    def fans(self, weight: Geometry) -> Fans:
        """The weight's fans. A bias has its kernel's, unless the user named axes."""
        if weight.kernel is None or self.overrides:
            weight = self.apply(weight)
        assert weight.fans is not None
        return weight.fans

    def _from_arguments(self, weight: Geometry, batch: Shape) -> Geometry:
        """A geometry with the axes that the user named, and defaults for the rest.

        A convolution's groups, stride, dilation and padding are kept only if these are
        the layer's true axes.
        """
        shape = weight.shape
        all_axes = tuple(range(len(shape)))
        unbatched = other_axes(len(shape), batch)
        if self.layout is not None:
            inputs, outputs = _layout_axes(self.layout, unbatched)
        elif weight.has_axes:
            inputs, outputs = weight.in_axes, weight.out_axes
        else:
            # JAX takes the last two axes even if one is a batch axis. A direct call
            # must give JAX's values, so only a leaf of a tree skips batch axes.
            candidates = unbatched if weight.in_tree else all_axes
            inputs = candidates[-2:-1] or None
            outputs = candidates[-1:] or None
        if self.in_axis is not None:
            inputs = locate("in_axis", self.in_axis, shape)
        if self.out_axis is not None:
            outputs = locate("out_axis", self.out_axis, shape)
        if inputs is None or outputs is None:
            raise _unknown_axes(weight)
        settled = Geometry(shape, inputs, outputs, batch, self.groups)
        if (inputs, outputs) == (weight.in_axes, weight.out_axes):
            # The user named the layer's true axes, so its other facts still hold.
            settled = dataclasses.replace(
                settled,
                groups=self.groups or weight.groups,
                transposed_stride=weight.transposed_stride,
                flipped=weight.flipped,
                input_dilation=weight.input_dilation,
                own_taps=weight.own_taps,
            )
        if self.layout == "paddle" and len(unbatched) < 2:
            # Paddle counts a vector's length as both its fans.
            size = settled.size_of(unbatched)
            return dataclasses.replace(settled, fixed_fans=(size, size))
        return settled

    def numbers_whole_leaf(self, weight: Geometry) -> bool:
        """Whether the user numbered the axes of a stacked leaf, not of one layer."""
        if not weight.stack_axes:
            return False
        stack = set(weight.stack_axes)
        layer_rank = len(weight.shape)
        leaf_rank = layer_rank + len(stack)
        inputs = _as_tuple(self.in_axis)
        outputs = _as_tuple(self.out_axis)
        batch = _as_tuple(self.batch_axis)

        # Yes, if a layer has no such axis.
        named = inputs + outputs + batch
        if not all(-layer_rank <= axis < layer_rank for axis in named):
            return True

        # Yes, if in a layer one axis would be both input and output, while in the leaf
        # neither is a stack axis.
        layer_inputs = _positions(inputs or weight.in_axes, layer_rank)
        layer_outputs = _positions(outputs or weight.out_axes, layer_rank)
        fits_leaf = stack.isdisjoint(_positions(inputs + outputs, leaf_rank))
        if layer_inputs & layer_outputs and fits_leaf:
            return True

        # Yes, if the batch axes cover the stack and aren't just the layer's own.
        covers_stack = stack <= _positions(batch, leaf_rank)
        return covers_stack and _positions(batch, layer_rank) != set(weight.batch_axes)

    def _renumbered_for_layer(self, weight: Geometry) -> "Axes":
        """These axes of a stacked leaf, renumbered for one of its layers."""
        stack, leaf_shape = weight.stack_axes, weight.as_stack_of_one
        layer_axes = other_axes(len(leaf_shape), stack)

        def renumbered(name: str, axis: Axis) -> Axis:
            if axis is None:
                return None
            positions = locate(name, axis, leaf_shape)
            within = [position for position in positions if position in layer_axes]
            if name != "batch_axis" and len(within) < len(positions):
                raise ValueError(
                    f"{name}={axis} is the axis along which layers are stacked. "
                    "Leave the axes out, and each layer gets its own."
                )
            return tuple(map(layer_axes.index, within))

        return dataclasses.replace(
            self,
            in_axis=renumbered("in_axis", self.in_axis),
            out_axis=renumbered("out_axis", self.out_axis),
            batch_axis=renumbered("batch_axis", self.batch_axis),
        )


def _with_batch_axes(weight: Geometry, batch: Shape) -> Geometry:
    """A layer's weight, with these axes no longer among its inputs or outputs.

    This serves a mixture of experts, where the layer's einsum makes the experts' axis
    look like an output or an input, and the user names it as `batch_axis`.
    """
    inputs = tuple(axis for axis in weight.in_axes or () if axis not in batch)
    outputs = tuple(axis for axis in weight.out_axes or () if axis not in batch)
    if not inputs or not outputs:
        raise ValueError(
            f"batch_axis={batch} leaves this layer of shape {weight.shape} no inputs "
            "or no outputs. Leave it out, or select only leaves that have that axis."
        )
    return dataclasses.replace(
        weight, in_axes=inputs, out_axes=outputs, batch_axes=batch
    )


def _unknown_axes(weight: Geometry) -> UnknownAxesError:
    """The error for a weight whose input and output axes are not known."""
    if len(weight.shape) < 2 or weight.kernel is not None:
        return UnknownAxesError(
            f"Shape {weight.shape} has no input and output axes: this scheme needs a "
            "matrix or a convolution's kernel. Use another scheme for such a leaf."
        )
    return UnknownAxesError(
        f"Shape {weight.shape} is ambiguous: it could be a stack of matrices, "
        "attention heads or a convolution. Pass inputs=(x,), for Linen or Haiku with "
        "forward=net.apply, or layers=jinit.describe(model, x). Or give the scheme its "
        "axes (in_axis=, out_axis=, batch_axis= or layout=)."
    )


def fans(
    shape: Sequence[int],
    in_axis: Axis = None,
    out_axis: Axis = None,
    batch_axis: Axis = None,
    *,
    groups: int | None = None,
    layout: Layout | None = None,
) -> tuple[float, float]:
    """The fan in and fan out of a weight of this shape.

    Each is the size of its axes times the receptive field, which is every axis that
    is not an input, output or batch axis. `groups` divides the fan out.

    Args:
        shape: The weight's shape.
        in_axis: The input axes. By default -2.
        out_axis: The output axes. By default -1.
        batch_axis: Axes that hold independent weights.
        groups: A convolution's groups, which divide the fan out.
        layout: Whose order of axes to read the shape in, if not Flax's.

    Returns:
        The pair `(fan_in, fan_out)`.

    Examples:
        >>> jinit.fans((3, 3, 16, 32))
        (144, 288)
        >>> jinit.fans((32, 16, 3, 3), layout="torch")
        (144, 288)
        >>> jinit.fans((512, 8, 64), in_axis=0, out_axis=(1, 2))
        (512, 512)
    """
    axes = Axes(in_axis, out_axis, batch_axis, layout, groups)
    return axes.fans(Geometry(as_shape(shape)))
