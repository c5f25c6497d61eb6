"""One layer's tensor, from a checkpoint's layout into its target's."""

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np

from jinit._checkpoints.checkpoint import Layout
from jinit._checkpoints.lazy import Computed, Lazy, joined
from jinit._core.geometry import Geometry, Shape, without_axes
from jinit._params.param import Param, spec_of
from jinit._params.spec import Fused, Spec, split
from jinit._params.stock import by_name

_TABLE = re.compile(r"(.*_)?(pos|positions?|cls|tokens?)")
_QKV = ("query", "key", "value")


class MisfitError(Exception):
    """A tensor can't fill its target. Without a message, its shape says why."""


def layer_of(view: Param) -> Spec:
    """Where only names are known: a position table is no kernel, and a kernel of
    unknown axes lies as a convolution of its name would."""
    spec = spec_of(view)
    if spec.inferred and _TABLE.fullmatch(view.path.rpartition("/")[2]):
        return dataclasses.replace(spec, role="embedding")
    if spec.role != "kernel" or spec.weight.has_axes or len(spec.weight.shape) < 2:
        return spec
    return dataclasses.replace(spec, weight=by_name(view.path, spec.weight.shape))


def is_matrix(spec: Spec) -> bool:
    """Whether the layout matters: for a kernel, but not for a table."""
    is_kernel = spec.role in ("kernel", "recurrent_kernel") or spec.layer == "lora"
    return is_kernel and spec.weight.has_axes


def is_transposed(weight: Geometry) -> bool:
    # PyTorch dilates an input only in its transposed convolutions.
    return weight.transposed_stride is not None or weight.input_dilation > 1


def width_of(spec: Spec) -> int:
    """What a target takes of a fused tensor's output axis."""
    weight = spec.weight
    if is_matrix(spec):
        return weight.size_of(weight.out_axes)
    return math.prod(weight.shape)


def piece_of(
    tensor: Lazy, spec: Spec, layout: Layout | None, widths: Sequence[int], piece: int
) -> Lazy:
    """One piece of a fused tensor, whose pieces are as `widths` to each other."""
    axis = tensor.ndim - 1
    if is_matrix(spec) and layout == "torch":
        axis = len(spec.weight.batch_axes) + is_transposed(spec.weight)
    if not 0 <= axis < tensor.ndim:
        raise MisfitError
    ends = np.cumsum([0, *widths]) * tensor.shape[axis]
    if (ends % sum(widths)).any():
        raise MisfitError
    start, stop = (ends[piece : piece + 2] // sum(widths)).tolist()
    return tensor.cut(axis, start, stop)


def fused_from(shares: Sequence[Lazy], fused: Fused) -> Lazy:
    """Projections in one weight, where they may take turns head by head."""
    axis = fused.axis
    rests = {without_axes(each.shape, (axis,)) for each in shares}
    if len(rests) > 1 or any(each.shape[axis] % fused.repeats for each in shares):
        raise MisfitError
    before, after = shares[0].shape[:axis], shares[0].shape[axis + 1 :]
    sizes = [each.shape[axis] // fused.repeats for each in shares]
    turns = [
        each.reshaped((*before, fused.repeats, size, *after))
        for each, size in zip(shares, sizes, strict=True)
    ]
    whole = (*before, fused.repeats * sum(sizes), *after)
    return joined(turns, axis + 1).reshaped(whole)


def holds_qkv(spec: Spec) -> bool:
    labels = spec.fused.labels if spec.fused else ()
    return len(labels) == len(_QKV) and set(labels) == set(_QKV)


def from_packed(tensor: Lazy, spec: Spec) -> Lazy:
    """PyTorch's q, k and v, for a weight that may hold them in any other order."""
    assert spec.fused
    shares = []
    for label, share in zip(spec.fused.labels, split(spec), strict=True):
        third = piece_of(tensor, share, "torch", (1, 1, 1), _QKV.index(str(label)))
        shares.append(converted(third, share, "torch"))
    return fused_from(shares, spec.fused)


def _unflattened(size: int, like: Shape) -> Shape:
    """Heads are the slow part of an axis. At another size, their count differs."""
    if size == math.prod(like):
        return like
    slow = next((n for n, each in enumerate(like) if each > 1), 0)
    count, remainder = divmod(size, max(math.prod(like[slow + 1 :]), 1))
    if remainder or not like:
        raise MisfitError
    return (*like[:slow], count, *like[slow + 1 :])


def _long(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _with_rank_of(tensor: Lazy, shape: Shape) -> Lazy:
    """A vector or a table, which differs at most in axes of size 1, and in heads."""
    sizes = _long(tensor.shape)
    if sizes == _long(shape):
        return tensor.reshaped(shape)
    if tensor.ndim == len(shape):
        return tensor
    if len(sizes) == len(_long(shape)):
        remaining = iter(sizes)
        return tensor.reshaped(tuple(n if n == 1 else next(remaining) for n in shape))
    if tensor.ndim != 1:
        raise MisfitError
    return tensor.reshaped(_unflattened(tensor.shape[0], shape))


def _from_transposed(tensor: Lazy, weight: Geometry) -> Lazy:
    """PyTorch's (I, O/g, *k) as the (O, I/g, *k) of the same operation."""
    groups = weight.groups or 1
    inputs, outputs, *window = tensor.shape
    if inputs % groups:
        raise MisfitError
    grouped = tensor.reshaped((groups, inputs // groups, outputs, *window))
    swapped = grouped.transposed((0, 2, 1, *range(3, grouped.ndim)))
    kernel = swapped.reshaped((groups * outputs, inputs // groups, *window))
    if weight.flipped:
        return kernel
    mirror = (..., *[slice(None, None, -1)] * len(window))
    return Computed(kernel.shape, kernel.dtype, (kernel,), lambda each: each[mirror])


def _in_flax_order(tensor: Lazy, weight: Geometry, layout: Layout) -> Lazy:
    """(*batch, *window, inputs, outputs), with whatever window the tensor has."""
    batch = len(weight.batch_axes)
    if tensor.ndim < batch + 2:
        raise MisfitError
    if layout == "flax":
        return tensor
    if is_transposed(weight) and not batch:
        tensor = _from_transposed(tensor, weight)
    window = range(batch + 2, tensor.ndim)
    return tensor.transposed((*range(batch), *window, batch + 1, batch))


def _kernel(tensor: Lazy, weight: Geometry, layout: Layout) -> Lazy:
    assert weight.in_axes is not None
    assert weight.out_axes is not None
    batch, inputs, outputs = weight.batch_axes, weight.in_axes, weight.out_axes
    has_heads = (len(inputs), len(outputs)) != (1, 1)
    if tensor.ndim == len(weight.shape):
        if layout == "flax" and (has_heads or weight.flipped):
            return tensor
        if has_heads and not weight.spatial_axes:
            return tensor.transposed(np.argsort((*batch, *outputs, *inputs)).tolist())

    ordered = _in_flax_order(tensor, weight, layout)
    window, spatial = ordered.shape[len(batch) : -2], weight.spatial_axes
    our_window = tuple(weight.shape[axis] for axis in spatial)
    if not _long(window + our_window):  # a dense layer, as a 1×1 convolution
        window = our_window
    elif window and len(window) == len(spatial) - 1:  # for resize="inflate"
        spatial = spatial[1:]
    elif len(window) != len(spatial):
        raise MisfitError
    features = (
        _unflattened(size, tuple(weight.shape[axis] for axis in axes))
        for size, axes in zip(ordered.shape[-2:], (inputs, outputs), strict=True)
    )
    shape = sum(features, (*ordered.shape[: len(batch)], *window))
    order = (*batch, *spatial, *inputs, *outputs)
    return ordered.reshaped(shape).transposed(np.argsort(order).tolist())


def converted(tensor: Lazy, spec: Spec, layout: Layout) -> Lazy:
    """The tensor with its target's axes. Their sizes are still the tensor's own."""
    if is_matrix(spec):
        return _kernel(tensor, spec.weight, layout)
    return _with_rank_of(tensor, spec.weight.shape)


def of_unknown_kind(tensor: Lazy, shape: Shape) -> Lazy:
    """A PyTorch layer's `weight` for a matrix that may be a kernel, or a table."""
    if tensor.shape == shape == shape[::-1] and shape[0] > 1:
        raise MisfitError(
            "it is square, and jinit can't tell whether to transpose it. Pass example "
            "inputs, so that the computation tells, or give it the layout 'flax' to "
            "copy it as it is"
        )
    return tensor.transposed((1, 0)) if tensor.shape == shape[::-1] else tensor
