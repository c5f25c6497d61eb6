"""The axes and layouts that users name, applied to a weight."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

from jinit._core.errors import check_choice, check_count, is_integer
from jinit._core.geometry import Fans, Geometry, Shape

Axis: TypeAlias = int | Sequence[int] | None

Layout: TypeAlias = Literal["flax", "torch", "paddle", "caffe"]
LAYOUTS = get_args(Layout)


class UnknownAxesError(ValueError):
    """The shape does not say which axes are inputs and which are outputs."""


def as_shape(shape: Any) -> Shape:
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


def _listed(axis: Any) -> Shape:
    if axis is None:
        return ()
    return (axis,) if is_integer(axis) else tuple(axis)


def check_axis(name: str, axis: object) -> None:
    is_sequence = isinstance(axis, Sequence) and all(map(is_integer, axis))
    if not (axis is None or is_integer(axis) or is_sequence):
        raise TypeError(f"{name}={axis!r} must be an axis number, or a tuple of them.")


def locate(name: str, axis: Axis, shape: Shape) -> Shape:
    """An axis argument as non-negative positions in `shape`."""
    rank = len(shape)
    if not all(-rank <= each < rank for each in _listed(axis)):
        valid = f"Use axes from {-rank} to {rank - 1}." if rank else "It has no axes."
        raise ValueError(f"{name}={axis} is out of range for shape {shape}. {valid}")
    positions = tuple(each % rank for each in _listed(axis))
    if len(set(positions)) < len(positions):
        raise ValueError(f"{name}={axis} names an axis twice. List each one once.")
    return positions


def _layout_axes(layout: str, axes: Shape) -> tuple[Shape | None, Shape | None]:
    """The input and output axes that a layout picks among `axes`."""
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
            check_axis(name, getattr(self, name))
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
        if self._means_whole_stack(weight):
            return self._without_stack(weight).apply(
                dataclasses.replace(weight, stack_axes=())
            )
        shape = weight.shape
        batch = weight.batch_axes
        if self.batch_axis is not None:
            batch = locate("batch_axis", self.batch_axis, shape)
        groups = self.groups or weight.groups
        if weight.has_axes and not self.overrides:
            found = dataclasses.replace(weight, batch_axes=batch, groups=groups)
        elif weight.in_tree and not self.overrides and self.batch_axis is None:
            raise _unknown_axes(weight)
        else:
            found = self._from_arguments(weight, batch)
        outputs = found.size_of(found.out_axes)
        if outputs % (found.groups or 1):
            raise ValueError(
                f"groups={found.groups} does not divide the {outputs} outputs of shape "
                f"{shape}. Give the layer's feature_group_count."
            )
        return found

    def fans(self, weight: Geometry) -> Fans:
        borrows = weight.kernel is not None and not self.overrides
        found = weight.fans if borrows else self.apply(weight).fans
        assert found is not None
        return found

    def _from_arguments(self, weight: Geometry, batch: Shape) -> Geometry:
        shape = weight.shape
        every = tuple(range(len(shape)))
        free = tuple(axis for axis in every if axis not in batch)
        if self.layout is not None:
            inputs, outputs = _layout_axes(self.layout, free)
        elif weight.has_axes:
            inputs, outputs = weight.in_axes, weight.out_axes
        else:
            # JAX's defaults may land on a batch axis, and a direct call must agree.
            last = free if weight.in_tree else every
            inputs, outputs = last[-2:-1] or None, last[-1:] or None
        if self.in_axis is not None:
            inputs = locate("in_axis", self.in_axis, shape)
        if self.out_axis is not None:
            outputs = locate("out_axis", self.out_axis, shape)
        if inputs is None or outputs is None:
            raise _unknown_axes(weight)
        found = Geometry(shape, inputs, outputs, batch, self.groups)
        if (inputs, outputs) == (weight.in_axes, weight.out_axes):
            found = dataclasses.replace(
                found,
                groups=self.groups or weight.groups,
                transposed_stride=weight.transposed_stride,
                flipped=weight.flipped,
                input_dilation=weight.input_dilation,
                own_taps=weight.own_taps,
            )
        if self.layout == "paddle" and len(free) < 2:
            size = found.size_of(free)
            return dataclasses.replace(found, fixed_fans=(size, size))
        return found

    def _means_whole_stack(self, weight: Geometry) -> bool:
        """Whether the axes count those of a stacked leaf, not those of one layer."""
        if not weight.stack_axes:
            return False
        stack, rank = set(weight.stack_axes), len(weight.shape)
        inputs, outputs = _listed(self.in_axis), _listed(self.out_axis)
        batch = _listed(self.batch_axis)
        if not all(-rank <= axis < rank for axis in (*inputs, *outputs, *batch)):
            return True

        def in_layer(axes: Shape | None) -> set[int]:
            return {axis % rank for axis in axes or ()}

        def in_leaf(axes: Shape) -> set[int]:
            return {axis % (rank + len(stack)) for axis in axes}

        # Read for one layer, an axis would be both an input and an output.
        layer_inputs = in_layer(inputs or weight.in_axes)
        clash_in_layer = layer_inputs & in_layer(outputs or weight.out_axes)
        fit_leaf = stack.isdisjoint(in_leaf((*inputs, *outputs)))
        if clash_in_layer and fit_leaf:
            return True
        # The batch axes are those of the stack, and not those that a layer has anyway.
        return stack <= in_leaf(batch) and in_layer(batch) != set(weight.batch_axes)

    def _without_stack(self, weight: Geometry) -> "Axes":
        """These axes of a stacked leaf, renumbered for one of its layers."""
        stack, leaf_shape = weight.stack_axes, list(weight.shape)
        for axis in stack:
            leaf_shape.insert(axis, 1)
        layer_axes = [axis for axis in range(len(leaf_shape)) if axis not in stack]

        def renumbered(name: str, axis: Axis) -> Axis:
            if axis is None:
                return None
            positions = locate(name, axis, tuple(leaf_shape))
            within = [each for each in positions if each in layer_axes]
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


def _unknown_axes(weight: Geometry) -> UnknownAxesError:
    if len(weight.shape) < 2 or weight.kernel is not None:
        return UnknownAxesError(
            f"Shape {weight.shape} has no input and output axes: this scheme needs a "
            "matrix or a convolution's kernel. Use another scheme for such a leaf."
        )
    return UnknownAxesError(
        f"Shape {weight.shape} is ambiguous: it could be a stack of matrices, "
        "attention heads or a convolution. For a standard layer of Linen or Haiku, "
        "pass layers=jinit.describe(model, x). Otherwise give the scheme its axes "
        "(in_axis=, out_axis=, batch_axis= or layout=)."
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
