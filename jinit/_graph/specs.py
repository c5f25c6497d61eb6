"""From a parameter's use to its `Spec`."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from jinit._core.geometry import Geometry, Shape, without_axes
from jinit._graph.layout import Layout
from jinit._graph.nodes import before_rearranging
from jinit._graph.uses import Use
from jinit._params.spec import Fused, Spec
from jinit._params.stock import dense, plain

_ATTENTION = {"query", "key", "value", "output"}


def other(shape: Shape) -> Spec:
    """A matrix keeps JAX's axes, so that a rule may still give it a scheme."""
    return Spec("other", "other", dense(shape) if len(shape) == 2 else plain(shape))


def _within_layer(axes: Iterable[int], stack: Shape) -> Shape:
    return tuple(sorted(axis - sum(each < axis for each in stack) for axis in axes))


def _vector(use: Use) -> Geometry:
    stack = tuple(use.view.place)
    return Geometry(without_axes(use.view.shape, stack), in_tree=True, stack_axes=stack)


def _with_axes(use: Use, inputs: Shape, outputs: Shape, batch: Shape) -> Geometry:
    weight = _vector(use)
    own = (_within_layer(axes, weight.stack_axes) for axes in (inputs, outputs, batch))
    in_axes, out_axes, batch_axes = own
    return dataclasses.replace(
        weight, in_axes=in_axes, out_axes=out_axes, batch_axes=batch_axes, groups=1
    )


def _table(use: Use) -> Geometry:
    view = use.view
    axes = [axis for axis in range(len(view.shape)) if axis not in view.place]
    rows = use.in_axes if use.kind == "lookup" else tuple(axes[:-1])
    width = tuple(axis for axis in axes if axis not in rows)
    size = math.prod(view.shape[axis] for axis in width)
    table = _with_axes(use, rows, width, ())
    return dataclasses.replace(table, fixed_fans=(size, size), is_lookup=True)


def _output_axes(use: Use) -> list[int]:
    """The leaf's axes that are still there after the use."""
    present = use.layout.axes() if use.layout else ()
    return [axis for axis in present if axis < len(use.view.shape)]


def _kernel(use: Use) -> Geometry | None:
    view = use.view
    outputs = tuple(axis for axis in _output_axes(use) if axis not in use.batch_axes)
    if {*outputs, *use.batch_axes} & set(use.in_axes):
        return None
    if use.node.op != "dot_general":
        return _convolution(use, _with_axes(use, use.in_axes, outputs, use.batch_axes))
    named = (*use.in_axes, *outputs, *view.place)
    batch = tuple(axis for axis in range(len(view.shape)) if axis not in named)
    return _with_axes(use, use.in_axes, outputs, batch)


def _convolution(use: Use, kernel: Geometry) -> Geometry:
    params = use.node.params
    groups = max(params["feature_group_count"] // kernel.size_of(kernel.batch_axes), 1)
    kernel = dataclasses.replace(kernel, groups=groups)
    if (stride := math.prod(params["lhs_dilation"])) > 1:
        flipped = use.view.is_flipped
        return dataclasses.replace(kernel, transposed_stride=stride, flipped=flipped)
    assert use.data is not None
    numbers, taps = params["dimension_numbers"], []
    padded = use.data.params.get("padding_config") if use.data.op == "pad" else None
    for n, dim in enumerate(numbers.lhs_spec[2:]):
        low, high = np.add(params["padding"][n], padded[dim][:2] if padded else 0)
        size = use.node.inputs[1].shape[numbers.rhs_spec[2 + n]]
        dilation = params["rhs_dilation"][n]
        # The tap that reads an output's own position, if the padding keeps the size.
        tap = size - 1 - low / dilation if use.view.is_flipped else low / dilation
        taps.append(float(tap) if low + high == (size - 1) * dilation else None)
    return dataclasses.replace(kernel, own_taps=tuple(taps))


def _layer(use: Use, kernel: Geometry) -> str:
    if use.is_recurrent:
        return "rnn"
    if labels_of(use) & _ATTENTION:
        return "attention"
    if use.node.op == "dot_general":
        return "dense"
    return "conv" if kernel.transposed_stride is None else "conv_transpose"


def _norm_kind(use: Use) -> str:
    assert use.spread is not None
    assert use.layout is not None
    reduction = use.spread.reduction
    if reduction is None:
        return "batch"
    summed, rank = reduction.params["axes"], len(reduction.inputs[0].shape)
    if rank > len(use.node.shape):
        return "group"
    if rank < len(use.node.shape) or not any(use.layout.extent(d) > 1 for d in summed):
        return "batch" if 0 in summed else "instance"
    # Only a variance subtracts: the mean before squaring, or its square after.
    squared = before_rearranging(reduction.inputs[0])
    is_centred = any(before_rearranging(each).op == "sub" for each in squared.inputs)
    node = use.spread
    while node is not reduction and not is_centred:
        is_centred = node.op == "sub"
        node = next(each for each in node.inputs if each.reduction is reduction)
    return "layer" if is_centred else "rms"


def spec_of_use(use: Use) -> Spec | None:
    """None if no axes can say what this use does."""
    layer, offset = use.owner or use, float(use.view.offset)
    if use.kind == "other" or use.is_time_step:
        weight = _vector(use)
        spec = other(weight.shape).with_weight(stack_axes=weight.stack_axes)
        return dataclasses.replace(spec, offset=offset)
    if use.kind in ("lookup", "token"):
        kind = "embed" if use.kind == "lookup" else "token"
        return Spec(kind, "embedding", _table(use))
    if layer.spread:
        kind = _norm_kind(layer)
        return Spec("norm", use.kind, _vector(use), norm=kind, offset=offset)
    if (kernel := _kernel(layer)) is None:
        return None
    if use.kind == "bias":
        lender = dataclasses.replace(kernel, stack_axes=())
        bias = dataclasses.replace(_vector(use), kernel=lender)
        return Spec(_layer(layer, kernel), "bias", bias, offset=offset)
    role = "recurrent_kernel" if use.is_recurrent else "kernel"
    return Spec(_layer(use, kernel), role, kernel)


def _shares(use: Use) -> list[tuple[Layout, str | None]]:
    if use.shares:
        return use.shares
    layer = use.owner or use
    return [(use.view.layout, label) for label in labels_of(layer)]


def labels_of(use: Use) -> set[str | None]:
    """The projections that a kernel's outputs serve as."""
    if all(label is None for _, label in use.shares):
        return {use.projection}
    for axis in _output_axes(use):
        runs = _runs([use], axis)
        if len(runs) > 1:
            return {label for label, _ in runs}
    return {use.shares[-1][1]}


def _runs(uses: Sequence[Use], axis: int) -> list[tuple[str | None, int]]:
    """The runs of positions along an axis that go the same way, with their labels."""
    size = uses[0].view.shape[axis]
    shares = []
    for use in uses:
        shares += [(layout.indices(axis), label) for layout, label in _shares(use)]
    labels: dict[tuple[str | None, int | None], int] = {(None, None): 0}
    painted = np.zeros(size, int)
    # What a norm does to all positions counts less than where a few of them go.
    for indices, label in sorted(shares, key=lambda share: -len(share[0])):
        # Both halves of a gated kernel go up, yet each is a layer of its own.
        way = (label, int(indices[0]) if label == "up" else None)
        inside = indices[(indices >= 0) & (indices < size)]
        painted[inside] = labels.setdefault(way, len(labels))
    names = [label for label, _ in labels]
    ends = [0, *np.flatnonzero(np.diff(painted)) + 1, size]
    return [(names[painted[a]], int(b - a)) for a, b in itertools.pairwise(ends)]


def _period(runs: list[tuple[str | None, int]]) -> int:
    for length in range(2, len(runs)):
        if runs == runs[:length] * (len(runs) // length):
            return length
    return len(runs)


def fused_layout(uses: Sequence[Use], stack: Shape) -> Fused | None:
    """How one layer's weight holds several projections, if it does."""
    layer = uses[0].owner or uses[0]
    is_plain = len(uses) == 1 and len(uses[0].shares) < 2
    if is_plain or layer.kind != "kernel":
        return None
    for axis in _output_axes(uses[0]):
        if axis in stack:
            continue
        runs = _runs(uses, axis)
        if len(runs) < 2 or not any(label for label, _ in runs):
            continue
        period = _period(runs)  # stored head by head, the projections take turns
        labels, sizes = zip(*runs[:period], strict=True)
        (own,) = _within_layer([axis], stack)
        return Fused(own, len(runs) // period, sizes, labels)
    return None
