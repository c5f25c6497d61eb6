"""The work of `Param.replace`: a spec with the user's corrections.

The user numbers axes in the stored leaf, which may be a stack of layers. A spec numbers
them in one layer's weight. Most of this file translates between the two, and decides
what becomes of the axes that the user didn't name. Throughout, `changes` holds the
arguments that were passed to `replace`, and `shape` is the stored leaf's.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jinit._core.errors import (
    check_choice,
    check_count,
    check_flag,
    check_number,
    is_integer,
)
from jinit._core.geometry import Geometry, Shape, other_axes, without_axes
from jinit._params.context import LayerContext
from jinit._params.spec import LAYERS, PROJECTIONS, ROLES, Spec

AxisOrAxes: TypeAlias = int | Sequence[int]
_SPEC_FIELDS = ("role", "layer", "offset")
_AXIS_FIELDS = ("in_axis", "out_axis", "batch_axis")
_CONTEXT_FIELDS = ("projection", "residual", "depth", "head")


def corrected(spec: Spec, shape: Shape, changes: Mapping[str, Any]) -> Spec:
    """`spec` with the changes made. It no longer counts as a guess."""
    _check(changes)
    spec = dataclasses.replace(spec, inferred=False, **_only(_SPEC_FIELDS, changes))
    if changes.keys() & _AXIS_FIELDS:
        spec = _with_axes(spec, shape, changes)
    spec = dataclasses.replace(spec, weight=_with_fans_for(spec.role, spec.weight))
    if "groups" in changes:
        spec = spec.with_kernel(groups=changes["groups"])
    if "projection" in changes:
        # The new one goes into the contexts, which these two would override.
        spec = dataclasses.replace(spec, projection=None, fused=None)
    place = _only(_CONTEXT_FIELDS, changes)
    if place:
        contexts = spec.contexts or (LayerContext(),)
        contexts = tuple(dataclasses.replace(context, **place) for context in contexts)
        spec = dataclasses.replace(spec, contexts=contexts)
    return spec


def _only(names: Sequence[str], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The changes to the fields with these names."""
    return {name: changes[name] for name in names if name in changes}


def _check(changes: Mapping[str, Any]) -> None:
    """Raises for a value that its field can't have. Axes are checked when read."""
    check_choice("role", changes.get("role", "other"), ROLES)
    check_choice("layer", changes.get("layer", "other"), LAYERS)
    if changes.get("projection") is not None:
        check_choice("projection", changes["projection"], PROJECTIONS)
    depth = changes.get("depth")
    if depth is not None and not (is_integer(depth) and depth >= 0):
        raise ValueError(f"depth={depth!r} must be a branch's number, from 0, or None.")
    check_flag("residual", changes.get("residual", False))
    check_flag("head", changes.get("head", False))
    check_count("groups", changes.get("groups", 1))
    check_number("offset", changes.get("offset", 0))


def _with_axes(spec: Spec, shape: Shape, changes: Mapping[str, Any]) -> Spec:
    """`spec` with new input, output and batch axes, and the fans that follow."""
    inputs, outputs, batch = _assign_axes(spec, shape, changes)
    stack = tuple(axis for axis in spec.weight.stack_axes if axis in batch)
    layer_axes = other_axes(len(shape), stack)

    def in_one_layer(axes: set[int]) -> Shape:
        """These axes of the leaf, renumbered without the stack's."""
        return tuple(number for number, axis in enumerate(layer_axes) if axis in axes)

    is_matrix = bool(inputs) and bool(outputs)
    weight = dataclasses.replace(
        spec.weight,
        shape=without_axes(shape, stack),
        in_axes=in_one_layer(inputs) if is_matrix else None,
        out_axes=in_one_layer(outputs) if is_matrix else None,
        batch_axes=in_one_layer(batch),
        stack_axes=stack,
        groups=spec.weight.groups or 1,
        kernel=None if is_matrix else spec.weight.kernel,
        fixed_fans=None,
        is_lookup=False,
    )
    contexts = spec.contexts
    if stack != spec.weight.stack_axes:
        contexts = contexts[:1] * math.prod(shape[axis] for axis in stack)
    # Gates and fused projections lay along the old axes, so the new spec has none.
    return Spec(
        spec.layer,
        spec.role,
        weight,
        norm=spec.norm,
        projection=spec.projection,
        offset=spec.offset,
        contexts=contexts,
    )


def _assign_axes(
    spec: Spec, shape: Shape, changes: Mapping[str, Any]
) -> tuple[set[int], set[int], set[int]]:
    """The leaf's input, output and batch axes: as named, or else as they were."""
    weight = spec.weight
    named = {
        name: _parse_axes(name, axes, shape)
        for name, axes in _only(_AXIS_FIELDS, changes).items()
    }
    taken = set().union(*named.values())
    if len(taken) < sum(map(len, named.values())):
        raise ValueError(f"An axis is named twice in {' and '.join(named)}.")
    layer_axes = other_axes(len(shape), weight.stack_axes)

    def still_free(old_axes: Shape | None) -> set[int]:
        """These axes of a layer as the leaf's, less those that the user has named."""
        return {layer_axes[axis] for axis in old_axes or ()} - taken

    stack = set(weight.stack_axes) - taken
    batch = named.get("batch_axis", still_free(weight.batch_axes) | stack)
    inputs = named.get("in_axis", still_free(weight.in_axes))
    outputs = named.get("out_axis", still_free(weight.out_axes))
    if "conv" in spec.layer and inputs and outputs:
        return inputs, outputs, batch  # the remaining axes are its window

    # Axes that are left over join the side that wasn't named.
    left_over = set(range(len(shape))) - batch - inputs - outputs
    if weight.has_axes:
        left_over -= still_free(weight.spatial_axes)
    if "out_axis" not in named and inputs:
        outputs |= left_over
    elif "in_axis" not in named and outputs:
        inputs |= left_over
    return inputs, outputs, batch


def _parse_axes(name: str, given: AxisOrAxes, shape: Shape) -> set[int]:
    """The argument `name`, checked, as axes that count from 0."""
    axes = np.ravel(np.asarray(given, object)).tolist()
    rank = len(shape)
    if not all(is_integer(axis) and -rank <= axis < rank for axis in axes):
        raise ValueError(f"{name}={given!r} must name axes of the shape {shape}.")
    return {int(axis) % rank for axis in axes}


def _with_fans_for(role: str, weight: Geometry) -> Geometry:
    """An embedding's fans are both its width. Any other role's follow from the axes."""
    if role == "embedding" and weight.has_axes:
        width = weight.size_of(weight.out_axes)
        return dataclasses.replace(weight, fixed_fans=(width, width), is_lookup=True)
    if weight.is_lookup:
        return dataclasses.replace(weight, fixed_fans=None, is_lookup=False)
    return weight
