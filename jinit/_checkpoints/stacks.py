"""A leaf of ours as a stack of the source's numbered tensors.

A scanned model keeps all its layers in one leaf, where a source may have a tensor for
each. The numbers in `layers.3.experts.5.weight` are then places along axes of that
leaf. This file says which axes those may be, and which number belongs to which.
"""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from jinit._checkpoints.converting import ASK_COMPUTATION, MisfitError, layer_spec
from jinit._checkpoints.names import NameKey, StackPlace
from jinit._core.geometry import Geometry, Shape, without_axes
from jinit._params import stock
from jinit._params.param import Param, spec_of, stack_sizes
from jinit._params.spec import Spec

_RUN_IN_TURN = re.compile(r".*(layers?|blocks?|stages?)|h", re.IGNORECASE)
_RUN_SIDE_BY_SIDE = re.compile(r".*(experts?|members?|ensemble)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Stacking:
    """One way to see a leaf as layers, each of which is a tensor of the source."""

    axes: Shape  # of the leaf, in the order of the source's numbers
    layer: Spec  # describes what remains without those axes


def stored_axes(leaf: Param, axes: Shape | None) -> Shape:
    """Renumbers axes of one layer as axes of the whole leaf, which may be a stack."""
    layer_axes = without_axes(tuple(range(len(leaf.shape))), leaf.stack_axis)
    return tuple(layer_axes[axis] for axis in axes or ())


def _with_numbered(leaf: Param, numbered: Shape) -> Stacking:
    """A stacking that also splits each layer along its axes `numbered`."""
    spec = spec_of(leaf)

    def remaining(axes: Shape | None) -> Shape:
        kept = without_axes(tuple(range(len(spec.weight.shape))), numbered)
        return tuple(kept.index(axis) for axis in axes or () if axis in kept)

    weight, fused = spec.weight, spec.fused
    shape = without_axes(weight.shape, numbered)
    inputs, outputs = remaining(weight.in_axes), remaining(weight.out_axes)
    inner = Geometry(shape, inputs, outputs, groups=1)
    if fused is not None:
        axis = remaining((fused.axis,))
        fused = dataclasses.replace(fused, axis=axis[0]) if axis else None
    axes = (*leaf.stack_axis, *stored_axes(leaf, numbered))
    return Stacking(axes, dataclasses.replace(spec, weight=inner, fused=fused))


def stackings(leaf: Param) -> Iterator[Stacking]:
    """The ways to cut a leaf into layers. The first is its own stack, if any."""
    spec = layer_spec(leaf)
    weight = spec.weight
    yield Stacking(leaf.stack_axis, spec)
    if weight.batch_axes:
        yield _with_numbered(leaf, weight.batch_axes)
    # Experts that all see the input are outputs, and those that are summed are inputs.
    for axes in (weight.out_axes, weight.in_axes):
        if axes and len(axes) > 1:
            yield _with_numbered(leaf, (*weight.batch_axes, axes[0]))
    # Where nothing is known of the leaf, the source's numbers may show a stack.
    if (spec.inferred or spec.role == "other") and leaf.shape and not leaf.stack_axis:
        shape = leaf.shape[1:]
        weight = stock.plain(shape)
        if spec.role == "kernel" and len(shape) > 1:
            weight = stock.by_name(leaf.path, shape)
        yield Stacking((0,), Spec(spec.layer, spec.role, weight))


def _steps_between_layers(leaf: Param, axis: int) -> int | None:
    """How many layers later the next entry along an axis of the leaf runs.

    That is 0 for experts, which run side by side, and None if it is not known.
    """
    if axis not in leaf.stack_axis:
        return 0
    sizes, contexts = stack_sizes(leaf), spec_of(leaf).contexts
    if len(contexts) != np.prod(sizes):
        # Beside an axis of experts, the one axis of a stack holds layers.
        return 1 if len(sizes) == 1 else None
    orders = np.reshape([context.order for context in contexts], sizes)
    along_axis = np.moveaxis(orders, leaf.stack_axis.index(axis), -1)
    return int(np.ptp(along_axis[(0,) * (len(sizes) - 1)][:2]))


def words_before_numbers(longer: NameKey, key: NameKey) -> list[str]:
    """The word before each number that the key `longer` has beyond `key`."""
    words, remaining = [], list(key)
    for position, token in enumerate(longer):
        if remaining[:1] == [token]:
            del remaining[0]
        else:
            words.append(str(longer[position - 1]) if position else "")
    return words


def in_source_order(
    leaf: Param, axes: Shape, places: Collection[StackPlace], words: Sequence[str]
) -> Shape:
    """Sorts a stack's axes into the order of the numbers in the source's names.

    `places` are the numbers that the source has, and `words` the word before each of
    them. The counts decide if they can. Otherwise the outer loop's number comes first,
    and words such as "layers" and "experts" tell those two kinds of axis apart.
    """
    counts = tuple((np.max(list(places), axis=0) + 1).tolist())
    orders = []
    for order in itertools.permutations(axes):
        if tuple(leaf.shape[axis] for axis in order) == counts:
            orders.append(order)
    if len(orders) == 1 or max(counts) == 1:
        return orders[0] if orders else axes

    steps = {axis: _steps_between_layers(leaf, axis) for axis in axes}
    problem = "nothing says which of its numbers belongs to which axis."
    if None in steps.values():
        raise MisfitError(f"{problem} {ASK_COMPUTATION}")
    outer_first = tuple(sorted(axes, key=lambda axis: -(steps[axis] or 0)))
    if all(steps.values()) or not any(steps.values()):
        return outer_first
    first, last = words[0], words[-1]
    layers_lead = _RUN_IN_TURN.fullmatch(first) or _RUN_SIDE_BY_SIDE.fullmatch(last)
    layers_end = _RUN_IN_TURN.fullmatch(last) or _RUN_SIDE_BY_SIDE.fullmatch(first)
    if layers_lead and not layers_end:
        return outer_first
    if layers_end and not layers_lead:
        return (*outer_first[1:], outer_first[0])
    raise MisfitError(
        f"{problem} Call the stack of layers 'layers' or the other one 'experts'"
    )
