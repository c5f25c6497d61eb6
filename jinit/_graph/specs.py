"""From a parameter's use to its `Spec`."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from jinit._core.geometry import Geometry, Shape, without_axes
from jinit._graph.layout import AxisMap
from jinit._graph.nodes import Normalization
from jinit._graph.uses import Use
from jinit._jax.primitives import ConvWindow
from jinit._params.spec import Fused, Spec
from jinit._params.stock import dense, plain

_ATTENTION = {"query", "key", "value", "output"}


def other_spec(shape: Shape) -> Spec:
    """The spec of a leaf in no layer. A matrix gets JAX's axes, for use by a scheme."""
    return Spec("other", "other", dense(shape) if len(shape) == 2 else plain(shape))


def _within_layer(axes: Iterable[int], stack: Shape) -> Shape:
    """A leaf's axes as those of one layer, if the leaf has these stack axes."""
    return tuple(sorted(axis - bisect.bisect_left(stack, axis) for axis in axes))


def _vector(use: Use) -> Geometry:
    """The geometry of a parameter without inputs and outputs."""
    stack = tuple(use.view.place)
    return Geometry(without_axes(use.view.shape, stack), in_tree=True, stack_axes=stack)


def _matrix(use: Use, inputs: Shape, outputs: Shape, batch: Shape) -> Geometry:
    """The geometry of a parameter with these axes of its leaf."""
    stack = tuple(use.view.place)
    return Geometry(
        without_axes(use.view.shape, stack),
        in_axes=_within_layer(inputs, stack),
        out_axes=_within_layer(outputs, stack),
        batch_axes=_within_layer(batch, stack),
        groups=1,
        in_tree=True,
        stack_axes=stack,
    )


def _table(use: Use) -> Geometry:
    """The geometry of an embedding or of tokens. Both fans are a row's width."""
    view = use.view
    rows = use.in_axes if use.kind == "lookup" else view.axes_except(view.place)[:-1]
    columns = view.axes_except((*view.place, *rows))
    width = view.size_of(columns)
    table = _matrix(use, rows, columns, ())
    return dataclasses.replace(table, fixed_fans=(width, width), is_lookup=True)


def _output_axes(use: Use) -> Shape:
    """The leaf's axes that are still there after the use."""
    return use.view.leaf_axes(use.layout) if use.layout else ()


def _kernel(use: Use) -> Geometry | None:
    """A kernel's geometry. None if an input axis holds outputs or experts too."""
    outputs = tuple(axis for axis in _output_axes(use) if axis not in use.batch_axes)
    if {*outputs, *use.batch_axes} & set(use.in_axes):
        return None
    if use.node.op.window:
        kernel = _matrix(use, use.in_axes, outputs, use.batch_axes)
        return _convolution(use, use.node.op.window, kernel)
    batch = use.view.axes_except((*use.in_axes, *outputs, *use.view.place))
    return _matrix(use, use.in_axes, outputs, batch)


def _convolution(use: Use, window: ConvWindow, kernel: Geometry) -> Geometry:
    """A kernel's geometry with its groups, and its stride or its centre taps."""
    groups = max(window.groups // kernel.size_of(kernel.batch_axes), 1)
    kernel = dataclasses.replace(kernel, groups=groups)
    is_flipped = bool(use.view.flipped)
    stride = math.prod(window.input_dilation)
    if stride > 1:
        return dataclasses.replace(kernel, transposed_stride=stride, flipped=is_flipped)
    data, weight = use.node.inputs
    taps: list[float | None] = []
    for number, dim in enumerate(window.data_dims):
        padded = data.op.padding[dim] if data.op.padding else 0
        low, high = np.add(window.padding[number], padded)
        last_tap = weight.shape[window.kernel_dims[number]] - 1
        dilation = window.dilation[number]
        # The tap that reads an output's own position, if the padding keeps the size.
        tap = last_tap - low / dilation if is_flipped else low / dilation
        taps.append(float(tap) if low + high == last_tap * dilation else None)
    return dataclasses.replace(kernel, own_taps=tuple(taps))


def _layer_kind(use: Use, kernel: Geometry) -> str:
    """The `layer` of a kernel's spec."""
    if use.is_recurrent:
        return "rnn"
    if labels_of(use) & _ATTENTION:
        return "attention"
    if use.node.kind == "dot":
        return "dense"
    return "conv" if kernel.transposed_stride is None else "conv_transpose"


def _norm_kind(use: Use, norm: Normalization) -> str:
    """Which norm it is, from the axes that its statistics take in."""
    if norm.reduction is None or use.layout is None:
        return "batch"
    reduction = norm.reduction
    summed = reduction.op.consumed[0] if reduction.op.consumed else ()
    rank = len(reduction.inputs[0].shape)
    if rank > len(use.node.shape):
        return "group"
    sums_features = rank == len(use.node.shape) and any(
        use.layout.extent(dim) > 1 for dim in summed
    )
    if not sums_features:
        # A synchronized norm's last mean is over devices, which are no axis here.
        return "batch" if 0 in summed or not summed else "instance"
    return "layer" if norm.is_centred else "rms"


def spec_of_use(use: Use) -> Spec | None:
    """What one use says that its leaf is. None if no axes can describe the use."""
    layer, offset = use.main, float(use.view.offset)
    if use.kind == "other" or use.is_time_step:
        weight = _vector(use)
        spec = other_spec(weight.shape).with_weight(stack_axes=weight.stack_axes)
        return dataclasses.replace(spec, offset=offset)
    if use.kind in ("lookup", "token"):
        kind = "embed" if use.kind == "lookup" else "token"
        return Spec(kind, "embedding", _table(use))
    if layer.norm:
        kind = _norm_kind(layer, layer.norm)
        return Spec("norm", use.kind, _vector(use), norm=kind, offset=offset)
    kernel = _kernel(layer)
    if kernel is None:
        return None
    if use.kind == "bias":
        of_one_layer = dataclasses.replace(kernel, stack_axes=())
        bias = dataclasses.replace(_vector(use), kernel=of_one_layer)
        return Spec(_layer_kind(layer, kernel), "bias", bias, offset=offset)
    role = "recurrent_kernel" if use.is_recurrent else "kernel"
    return Spec(_layer_kind(use, kernel), role, kernel)


def labels_of(use: Use) -> set[str | None]:
    """The projections that a kernel's outputs serve as."""
    labels = {label for _, label in use.shares}
    if not any(labels):
        return {use.projection}
    for axis in _output_axes(use) if len(use.shares) > 1 else ():
        segments = _segments([use], axis)
        if len(segments) > 1:
            return {label for label, _ in segments}
    return {use.shares[-1][1]}


def _segments(uses: Sequence[Use], axis: int) -> list[tuple[str | None, int]]:
    """Cuts an output axis into runs of positions that serve as one projection.

    For a fused attention it may give [("query", 64), ("key", 64), ("value", 64)].
    """
    size = uses[0].view.shape[axis]
    shares: list[tuple[AxisMap, str | None]] = []
    for use in uses:
        shares += use.shares or [
            (use.view.layout, label) for label in labels_of(use.main)
        ]
    # Each position is painted with the number of the way that it goes.
    ways: dict[tuple[str | None, int | None], int] = {(None, None): 0}
    painted = np.zeros(size, int)
    # What a norm does to all positions counts less than where a few of them go.
    for layout, label in sorted(shares, key=lambda share: -share[0].indices(axis).size):
        indices = layout.indices(axis)
        # Both halves of a gated kernel go up, yet each is a layer of its own.
        way = (label, int(indices[0]) if label == "up" else None)
        inside = indices[(indices >= 0) & (indices < size)]
        painted[inside] = ways.setdefault(way, len(ways))
    names = [label for label, _ in ways]
    ends = itertools.pairwise([0, *np.flatnonzero(np.diff(painted)) + 1, size])
    return [(names[painted[start]], int(stop - start)) for start, stop in ends]


def fused_layout(uses: Sequence[Use], stack: Shape) -> Fused | None:
    """How one layer's weight holds several projections, if it does."""
    is_plain = len(uses) == 1 and len(uses[0].shares) < 2
    if is_plain or uses[0].main.kind != "kernel":
        return None
    for axis in _output_axes(uses[0]):
        segments = _segments(uses, axis) if axis not in stack else []
        if len(segments) < 2 or not any(label for label, _ in segments):
            continue
        # Stored head by head, the projections take turns.
        for period in range(2, len(segments) + 1):
            turns = len(segments) // period
            if segments == segments[:period] * turns:
                labels, sizes = zip(*segments[:period], strict=True)
                return Fused(_within_layer([axis], stack)[0], turns, sizes, labels)
    return None
