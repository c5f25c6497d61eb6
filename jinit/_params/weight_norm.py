"""Weight norm: a kernel is used as `magnitude * direction / norm(direction)`.

The magnitude is a leaf of its own. It has an entry for each place along the kernel's
"feature axes", and the norm sums over all others. To set both leaves from one rule,
jinit must know which of the kernel's axes each axis of the magnitude stands for.
"""

import dataclasses
import itertools
from collections.abc import Iterator

from jinit._core.geometry import Geometry, Shape, other_axes, without_axes
from jinit._params.spec import Magnitude, Spec, stack_candidates


def magnitude_spec(shape: Shape, magnitude: Magnitude, kernel: Spec) -> Spec:
    """The spec of a magnitude, which is stacked as its kernel is."""
    stack_axes = tuple(
        axis
        for axis, kernel_axis in enumerate(magnitude.axes)
        if kernel_axis in kernel.weight.stack_axes
    )
    layer_shape = without_axes(shape, stack_axes)
    weight = Geometry(layer_shape, in_tree=True, stack_axes=stack_axes)
    return Spec("other", "scale", weight, magnitude=magnitude)


def fit_magnitude(
    shape: Shape,
    kernel_path: str,
    kernel_shape: Shape,
    kernel: Spec,
    feature_axes: Shape | None,
) -> Spec | None:
    """The spec of a magnitude of this shape, or None if it doesn't fit the kernel.

    Both shapes are as stored. `feature_axes` count in one layer's kernel. If they are
    not known or don't fit, as in a stack of unknown layers, the shapes decide.
    """
    for features, is_guess in _feature_axes_to_try(kernel.weight, feature_axes):
        for axes in _alignments(shape, kernel.weight, features):
            if shape == _sizes_along(axes, kernel_shape):
                spec = magnitude_spec(shape, Magnitude(kernel_path, axes), kernel)
                return dataclasses.replace(spec, inferred=is_guess)
    return None


def _feature_axes_to_try(
    kernel: Geometry, known: Shape | None
) -> Iterator[tuple[Shape, bool]]:
    """Each choice of feature axes, the likeliest first, and whether it is a guess."""
    rank = len(kernel.shape)
    if known is not None:
        yield tuple(sorted({axis % max(rank, 1) for axis in known})), False
    # Flax's default is the last axis, so later axes come first.
    for count in range(rank + 1):
        for axes in itertools.combinations(reversed(range(rank)), count):
            yield axes[::-1], True


def _alignments(
    shape: Shape, kernel: Geometry, features: Shape
) -> Iterator[tuple[int | None, ...]]:
    """The values of `Magnitude.axes` that a magnitude of this shape could have."""
    rank, kernel_stack = len(kernel.shape), kernel.stack_axes
    stored_axes = other_axes(rank + len(kernel_stack), kernel_stack)
    # A magnitude has only the feature axes, or also size 1 in place of the others.
    keeping_dims = tuple(axis if axis in features else None for axis in range(rank))
    for layer_axes in (features, keeping_dims):
        stacks = stack_candidates(shape, _sizes_along(layer_axes, kernel.shape))
        # It is most likely stacked along the same axes as its kernel.
        for stack in sorted(stacks, key=lambda stack: stack != kernel_stack):
            if len(stack) != len(kernel_stack):
                continue
            axes = [None if axis is None else stored_axes[axis] for axis in layer_axes]
            for position, kernel_axis in zip(stack, kernel_stack, strict=True):
                axes.insert(position, kernel_axis)
            yield tuple(axes)


def _sizes_along(axes: tuple[int | None, ...], shape: Shape) -> Shape:
    """The size of each of these axes, and 1 for None."""
    return tuple(1 if axis is None else shape[axis] for axis in axes)
