"""A spec as the user corrects it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jinit._core.errors import (
    check_choice,
    check_count,
    check_flag,
    check_number,
    is_integer,
)
from jinit._core.geometry import Geometry, Shape, without_axes
from jinit._params.context import LayerContext
from jinit._params.spec import LAYERS, PROJECTIONS, ROLES, Spec

Axes: TypeAlias = int | Sequence[int]
_AXES = ("in_axis", "out_axis", "batch_axis")
_OF_SITE = ("projection", "residual", "depth", "head")


def _check(given: Mapping[str, Any]) -> None:
    for name, choices in {"role": ROLES, "layer": LAYERS}.items():
        check_choice(name, given.get(name, "other"), choices)
    if given.get("projection") is not None:
        check_choice("projection", given["projection"], PROJECTIONS)
    depth = given.get("depth")
    if depth is not None and not (is_integer(depth) and depth >= 0):
        raise ValueError(f"depth={depth!r} must be a branch's number, from 0, or None.")
    check_flag("residual", given.get("residual", False))
    check_flag("head", given.get("head", False))
    check_count("groups", given.get("groups", 1))
    check_number("offset", given.get("offset", 0))


def _axes(name: str, given: Axes, shape: Shape) -> set[int]:
    axes: list[Any] = [*given] if isinstance(given, list | tuple | range) else [given]
    rank = len(shape)
    if not all(is_integer(axis) and axis in range(-rank, rank) for axis in axes):
        raise ValueError(f"{name}={given!r} must name axes of the shape {shape}.")
    return {int(axis) % rank for axis in axes}


def _divided(
    weight: Geometry, shape: Shape, given: Mapping[str, Any]
) -> tuple[set[int], set[int], set[int]]:
    """The leaf's input, output and batch axes: as named, or else as they were."""
    named = {name: _axes(name, given[name], shape) for name in _AXES if name in given}
    taken = set().union(*named.values())
    if len(taken) < sum(map(len, named.values())):
        raise ValueError(f"An axis is named twice in {' and '.join(named)}.")
    stored = without_axes(tuple(range(len(shape))), weight.stack_axes)

    def kept(axes: Shape | None) -> set[int]:
        return {stored[axis] for axis in axes or ()} - taken

    stack = set(weight.stack_axes) - taken
    batch = named.get("batch_axis", kept(weight.batch_axes) | stack)
    inputs = named.get("in_axis", kept(weight.in_axes))
    outputs = named.get("out_axis", kept(weight.out_axes))
    if "conv" in given["layer"] and inputs and outputs:
        return inputs, outputs, batch  # the rest is its window
    # Axes that are left over join the side that wasn't named.
    rest = set(range(len(shape))) - batch - inputs - outputs
    if weight.has_axes:
        rest -= kept(weight.spatial_axes)
    if "out_axis" not in named and inputs:
        outputs |= rest
    elif "in_axis" not in named and outputs:
        inputs |= rest
    return inputs, outputs, batch


def _with_axes(weight: Geometry, shape: Shape, given: Mapping[str, Any]) -> Geometry:
    inputs, outputs, batch = _divided(weight, shape, given)
    stack = tuple(axis for axis in weight.stack_axes if axis in batch)
    own = without_axes(tuple(range(len(shape))), stack)

    def within(axes: set[int]) -> Shape:
        return tuple(n for n, axis in enumerate(own) if axis in axes)

    has_axes = bool(inputs and outputs)
    return dataclasses.replace(
        weight,
        shape=without_axes(shape, stack),
        in_axes=within(inputs) if has_axes else None,
        out_axes=within(outputs) if has_axes else None,
        batch_axes=within(batch),
        stack_axes=stack,
        groups=weight.groups or 1,
        kernel=None if has_axes else weight.kernel,
        fixed_fans=None,
        is_lookup=False,
    )


def _as_role(weight: Geometry, role: str) -> Geometry:
    """A table's fans are its width, and a kernel's come from its axes."""
    if role == "embedding" and weight.has_axes:
        width = weight.size_of(weight.out_axes)
        return dataclasses.replace(weight, fixed_fans=(width, width), is_lookup=True)
    if weight.is_lookup:
        return dataclasses.replace(weight, fixed_fans=None, is_lookup=False)
    return weight


def corrected(spec: Spec, shape: Shape, given: Mapping[str, Any]) -> Spec:
    """`given` has the arguments of `Param.replace`, and `shape` is the leaf's."""
    _check(given)
    plain = {name: given[name] for name in ("role", "layer", "offset") if name in given}
    spec = dataclasses.replace(spec, inferred=False, **plain)
    if given.keys() & _AXES:
        weight = _with_axes(spec.weight, shape, {**given, "layer": spec.layer})
        contexts = spec.contexts
        if weight.stack_axes != spec.weight.stack_axes:
            contexts = contexts[:1] * math.prod(
                shape[axis] for axis in weight.stack_axes
            )
        # The blocks that were found lay along the former axes.
        spec = Spec(
            spec.layer,
            spec.role,
            weight,
            norm=spec.norm,
            projection=spec.projection,
            offset=spec.offset,
            contexts=contexts,
        )
    spec = dataclasses.replace(spec, weight=_as_role(spec.weight, spec.role))
    if "groups" in given:
        spec = spec.with_kernel(groups=given["groups"])
    if "projection" in given:
        spec = dataclasses.replace(spec, projection=None, fused=None)
    if changes := {name: given[name] for name in _OF_SITE if name in given}:
        contexts = tuple(
            dataclasses.replace(s, **changes) for s in spec.contexts or [LayerContext()]
        )
        spec = dataclasses.replace(spec, contexts=contexts)
    return spec
