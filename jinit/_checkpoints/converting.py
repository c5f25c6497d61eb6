"""One layer's tensor, from the source's layout into that of our leaf.

A kernel is first brought into Flax's order, (*batch, *window, inputs, outputs). Then
its inputs and outputs are split into heads if ours are, and its axes go where ours lie.

A `Spec` says what our leaf is to its layer, and its `weight` what each axis means. A
*fused* weight holds several projections side by side, such as q, k and v. Each of them
is a *share* of it.
"""

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np

from jinit._checkpoints.checkpoint import TensorLayout
from jinit._checkpoints.lazy import Computed, Lazy, joined
from jinit._checkpoints.names import leaf_name
from jinit._core.geometry import Geometry, Shape, with_size, without_axes
from jinit._params.param import Param, spec_of
from jinit._params.spec import Fused, Spec, split
from jinit._params.stock import QUERY_KEY_VALUE, by_name

ASK_COMPUTATION = (
    "Pass inputs=, and forward= if the tree can't be called, so that the computation "
    "tells"
)

_TABLE = re.compile(r"(.*_)?(pos|positions?|cls|tokens?)")


class MisfitError(Exception):
    """A tensor can't fill its leaf. Without a message, the shapes are to blame."""


def layer_spec(leaf: Param) -> Spec:
    """The leaf's spec, filled in by convention if only its name and shape are known.

    A position table is no kernel, and a kernel of unknown axes lies as a convolution of
    its name would.
    """
    spec = spec_of(leaf)
    if spec.inferred and _TABLE.fullmatch(leaf_name(leaf.path)):
        return dataclasses.replace(spec, role="embedding")
    if spec.role != "kernel" or spec.weight.has_axes or len(spec.weight.shape) < 2:
        return spec
    return dataclasses.replace(spec, weight=by_name(leaf.path, spec.weight.shape))


def is_matrix(spec: Spec) -> bool:
    """Whether this is a kernel with known inputs and outputs, so layout matters."""
    is_kernel = spec.role in ("kernel", "recurrent_kernel") or spec.layer == "lora"
    return is_kernel and spec.weight.has_axes


def is_square(spec: Spec) -> bool:
    """Whether a weight has as many inputs as outputs, and so fits either way."""
    weight = spec.weight
    if is_matrix(spec):
        return weight.size_of(weight.in_axes) == weight.size_of(weight.out_axes) > 1
    return len(weight.shape) == 2 and weight.shape[0] == weight.shape[1] > 1


def has_heads(weight: Geometry) -> bool:
    """Whether a kernel's inputs or outputs lie along several axes."""
    return len(weight.in_axes or ()) > 1 or len(weight.out_axes or ()) > 1


def is_transposed(weight: Geometry) -> bool:
    """Whether PyTorch has this layer as a transposed convolution."""
    # Only those dilate their input there.
    return weight.transposed_stride is not None or weight.input_dilation > 1


def width_of(spec: Spec) -> int:
    """How long a share this weight takes of a fused tensor's output axis."""
    weight = spec.weight
    if is_matrix(spec):
        return weight.size_of(weight.out_axes)
    return math.prod(weight.shape)


def share_of(
    tensor: Lazy,
    spec: Spec,
    layout: TensorLayout | None,
    widths: Sequence[int],
    number: int,
) -> Lazy:
    """Cuts share `number` out of a fused tensor. `widths` give the proportions."""
    axis = tensor.ndim - 1
    if is_matrix(spec) and layout == "torch":
        axis = len(spec.weight.batch_axes)
        if is_transposed(spec.weight):
            axis += 1
    if not 0 <= axis < tensor.ndim:
        raise MisfitError
    ends = np.cumsum([0, *widths]) * tensor.shape[axis]
    if (ends % sum(widths)).any():
        raise MisfitError
    start, stop = (ends[number : number + 2] // sum(widths)).tolist()
    return tensor.cut(axis, start, stop)


def fused_from(shares: Sequence[Lazy], fused: Fused) -> Lazy:
    """Joins projections into one fused weight, in which they may alternate by head."""
    axis = fused.axis
    rests = {without_axes(share.shape, (axis,)) for share in shares}
    if len(rests) > 1 or any(share.shape[axis] % fused.repeats for share in shares):
        raise MisfitError
    turns = [
        share.unflattened(axis, (fused.repeats, share.shape[axis] // fused.repeats))
        for share in shares
    ]
    total = sum(share.shape[axis] for share in shares)
    return joined(turns, axis + 1).reshaped(with_size(shares[0].shape, axis, total))


def holds_qkv(spec: Spec) -> bool:
    """Whether a weight is a query, a key and a value projection in one."""
    labels = spec.fused.labels if spec.fused else ()
    return sorted(map(str, labels)) == sorted(QUERY_KEY_VALUE)


def from_packed(tensor: Lazy, spec: Spec) -> Lazy:
    """Converts PyTorch's `in_proj` of q, k and v to the order of our fused weight."""
    assert spec.fused
    shares = []
    for label, share in zip(spec.fused.labels, split(spec), strict=True):
        number = QUERY_KEY_VALUE.index(str(label))
        third = share_of(tensor, share, "torch", (1, 1, 1), number)
        shares.append(converted(third, share, "torch"))
    return fused_from(shares, spec.fused)


def _into_heads(size: int, like: Shape) -> Shape:
    """The sizes into which to split an axis, so that it resembles the axes `like`.

    If the totals differ, the number of heads gives way: 96 like (4, 16) is (6, 16).
    """
    if size == math.prod(like):
        return like
    slow = next((axis for axis, length in enumerate(like) if length > 1), 0)
    count, remainder = divmod(size, max(math.prod(like[slow + 1 :]), 1))
    if remainder or not like:
        raise MisfitError
    return (*like[:slow], count, *like[slow + 1 :])


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _with_rank_of(tensor: Lazy, shape: Shape) -> Lazy:
    """Reshapes a vector or a table: adds or drops axes of size 1, or splits heads."""
    sizes = _without_ones(tensor.shape)
    if sizes == _without_ones(shape):
        return tensor.reshaped(shape)
    if tensor.ndim == len(shape):
        return tensor
    if len(sizes) == len(_without_ones(shape)):
        remaining = iter(sizes)
        return tensor.reshaped(tuple(n if n == 1 else next(remaining) for n in shape))
    if tensor.ndim != 1:
        raise MisfitError
    return tensor.reshaped(_into_heads(tensor.shape[0], shape))


def _from_transposed(tensor: Lazy, weight: Geometry) -> Lazy:
    """Rewrites PyTorch's kernel of a transposed convolution as a plain one's.

    (inputs, outputs / groups, *window) becomes (outputs, inputs / groups, *window). The
    window is mirrored, unless our layer mirrors it itself.
    """
    groups = weight.groups or 1
    inputs, outputs, *window = tensor.shape
    if inputs % groups:
        raise MisfitError
    swapped = tensor.unflattened(0, (groups, inputs // groups)).swapped(1)
    kernel = swapped.reshaped((groups * outputs, inputs // groups, *window))
    if weight.flipped:
        return kernel
    mirror = (..., *[slice(None, None, -1)] * len(window))
    return Computed(kernel.shape, kernel.dtype, (kernel,), lambda array: array[mirror])


def merged_in_flax_order(tensor: Lazy, weight: Geometry) -> Lazy:
    """From the axes of `weight` to (*batch, *window, inputs, outputs)."""
    others = [weight.shape[axis] for axis in weight.batch_axes + weight.spatial_axes]
    inputs, outputs = weight.size_of(weight.in_axes), weight.size_of(weight.out_axes)
    return tensor.transposed(weight.flax_order).reshaped((*others, inputs, outputs))


def from_flax_order(kernel: Lazy, weight: Geometry) -> Lazy:
    """From (*batch, *window, inputs, outputs) to the axes of `weight`."""
    batch, spatial = weight.batch_axes, weight.spatial_axes
    if kernel.ndim < len(batch) + 2:
        raise MisfitError
    window = kernel.shape[len(batch) : -2]
    our_window = tuple(weight.shape[axis] for axis in spatial)
    if not _without_ones(window + our_window):  # a dense layer, as a 1×1 convolution
        window = our_window
    elif window and len(window) == len(spatial) - 1:  # for resize="inflate"
        spatial = spatial[1:]
    elif len(window) != len(spatial):
        raise MisfitError

    shape, order = (*kernel.shape[: len(batch)], *window), (*batch, *spatial)
    sides = (weight.in_axes or (), weight.out_axes or ())
    for size, axes in zip(kernel.shape[-2:], sides, strict=True):
        shape += _into_heads(size, tuple(weight.shape[axis] for axis in axes))
        order += axes
    return kernel.reshaped(shape).moved_to(order)


def _from_many_axes(tensor: Lazy, spec: Spec) -> Lazy:
    """Converts a PyTorch parameter that has each of our axes, its outputs first.

    Experts that our layer sums over count as inputs here, yet PyTorch has them before
    the outputs. So several orders are tried, and the first that gives our shape wins.
    """
    weight = spec.weight
    batch = weight.batch_axes
    inputs, outputs = weight.in_axes or (), weight.out_axes or ()
    orders = [(*batch, *outputs, *inputs)]
    for experts in reversed(inputs if len(inputs) > 1 else ()):
        rest = [axis for axis in inputs if axis != experts]
        # In an attention, several input axes are more likely heads.
        position = len(orders) if spec.layer == "attention" else 0
        orders.insert(position, (*batch, experts, *outputs, *rest))
    options = [tensor.moved_to(order) for order in orders]
    fitting = [option for option in options if option.shape == weight.shape]
    return (fitting or options)[0]


def _kernel(tensor: Lazy, spec: Spec, layout: TensorLayout) -> Lazy:
    """Converts a kernel from this layout to the axes of `spec`."""
    weight = spec.weight
    batch = len(weight.batch_axes)
    has_our_rank = tensor.ndim == len(weight.shape)
    if layout == "flax":
        is_as_ours = has_our_rank and (has_heads(weight) or weight.flipped)
        return tensor if is_as_ours else from_flax_order(tensor, weight)
    if has_our_rank and has_heads(weight) and not weight.spatial_axes:
        return _from_many_axes(tensor, spec)
    if tensor.ndim < batch + 2:
        raise MisfitError
    if is_transposed(weight) and not batch:
        tensor = _from_transposed(tensor, weight)
    order = (*range(batch), *range(batch + 2, tensor.ndim), batch + 1, batch)
    return from_flax_order(tensor.transposed(order), weight)


def converted(tensor: Lazy, spec: Spec, layout: TensorLayout) -> Lazy:
    """Gives a tensor the axes of `spec`. Their sizes are still the tensor's own."""
    if is_matrix(spec):
        return _kernel(tensor, spec, layout)
    shape = spec.weight.shape
    has_heads_apart = spec.role == "bias" and tensor.ndim == 2
    if has_heads_apart and shape == (math.prod(tensor.shape),):
        return tensor.reshaped(shape)
    return _with_rank_of(tensor, shape)
