"""Weight norm: a kernel is used as `magnitude * direction / norm(direction)`."""

import dataclasses
import itertools
from collections.abc import Iterator

from jinit._core.geometry import Geometry, Shape, without_axes
from jinit._params.spec import Magnitude, Spec, stack_candidates


def magnitude_spec(shape: Shape, magnitude: Magnitude, kernel: Spec) -> Spec:
    """A magnitude is stacked as its kernel is."""
    axes = enumerate(magnitude.axes)
    stack = tuple(own for own, axis in axes if axis in kernel.weight.stack_axes)
    weight = Geometry(without_axes(shape, stack), in_tree=True, stack_axes=stack)
    return Spec("other", "scale", weight, magnitude=magnitude)


def _layouts(features: Shape, rank: int) -> Iterator[tuple[int | None, ...]]:
    """A magnitude has only the feature axes, or ones in place of the others."""
    yield features
    yield tuple(axis if axis in features else None for axis in range(rank))


def _fitting(
    shape: Shape, kernel: Geometry, features: Shape
) -> Iterator[tuple[int | None, ...]]:
    rank, stack = len(kernel.shape), kernel.stack_axes
    stored = without_axes(tuple(range(rank + len(stack))), stack)
    for layout in _layouts(features, rank):
        layer = tuple(1 if axis is None else kernel.shape[axis] for axis in layout)
        choices = stack_candidates(shape, layer)
        for choice in sorted(choices, key=lambda each: each != stack):
            if len(choice) == len(stack):
                axes = [None if axis is None else stored[axis] for axis in layout]
                for own, axis in zip(choice, stack, strict=True):
                    axes.insert(own, axis)
                yield tuple(axes)


def stock_magnitude(
    shape: Shape, path: str, stored: Shape, kernel: Spec, features: Shape | None
) -> Spec | None:
    """The spec of a magnitude of this shape, or None if that doesn't fit the kernel.

    Args:
        shape: The magnitude's.
        path: The kernel's.
        stored: The kernel's shape.
        kernel: The kernel's spec.
        features: The axes of one layer's kernel that the norm spares, if known.
    """
    rank = len(kernel.weight.shape)
    if features is not None:
        options = [tuple(sorted({axis % max(rank, 1) for axis in features}))]
    else:
        # Flax spares the last axis, unless it is told otherwise.
        options = [
            each[::-1]
            for count in range(rank + 1)
            for each in itertools.combinations(reversed(range(rank)), count)
        ]
    for option in options:
        for axes in _fitting(shape, kernel.weight, option):
            if shape == tuple(1 if axis is None else stored[axis] for axis in axes):
                spec = magnitude_spec(shape, Magnitude(path, axes), kernel)
                return dataclasses.replace(spec, inferred=features is None)
    return None
