"""Where an image's positions share one axis: in a flatten, and in a row of patches.

A copy between libraries has to know, since they order such an axis differently. Both
are found by following one axis of an array through the operations that keep it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jinit._core.geometry import Shape
from jinit._graph.nodes import CONTRACTIONS, ENTRYWISE, Node, downstream, reachable
from jinit._params.context import FlatImage


class _NodeAxis(NamedTuple):
    """One dimension of one array."""

    node: Node
    dim: int

    @property
    def size(self) -> int:
        return self.node.shape[self.dim]


def _merged_dims(flat: _NodeAxis, other: Node) -> list[int]:
    """The dimensions of `other`, a reshape of the same array, that make up `flat`.

    Those of size 1 are left out. There are none if the reshape cuts across `flat`.
    """
    start = math.prod(flat.node.shape[: flat.dim])
    dims = []
    for dim, size in enumerate(other.shape):
        if size > 1 and start <= math.prod(other.shape[:dim]) < start * flat.size:
            dims.append(dim)
    is_aligned = bool(dims) and math.prod(other.shape[: dims[0]]) == start
    is_whole = math.prod(other.shape[dim] for dim in dims) == flat.size
    return dims if is_aligned and is_whole else []


def _earlier(axis: _NodeAxis) -> Iterator[_NodeAxis]:
    """The same axis in the operands. A slice or a concatenation changes its size."""
    node, dim = axis
    for side, operand in enumerate(node.inputs):
        if node.kind == "reshape":
            dims = _merged_dims(axis, operand)
        else:
            dims = [
                source
                for source, target in enumerate(node.destinations(side))
                if target == dim
            ]
        if node.kind in CONTRACTIONS:
            dims = [source for source in dims if source not in node.op.consumed[side]]
        # A number that fills an array may be shared by axes that are not related.
        if len(dims) == 1 and operand.shape[dims[0]] > 1 and operand.value is None:
            yield _NodeAxis(operand, dims[0])


def _later(axis: _NodeAxis) -> Iterator[_NodeAxis]:
    """The same axis in the results that use this array."""
    for user in axis.node.users:
        for dim in range(len(user.shape)):
            if axis in _earlier(_NodeAxis(user, dim)):
                yield _NodeAxis(user, dim)


def _summed_with(axis: _NodeAxis) -> Iterator[tuple[Node, _NodeAxis]]:
    """Each contraction that sums over the axis, and the other operand's axis there."""
    contractions = [user for user in axis.node.users if user.kind in CONTRACTIONS]
    for user in contractions:
        for side, operand in enumerate(user.inputs):
            summed, others = user.op.consumed[side], user.op.consumed[1 - side]
            if operand is axis.node and axis.dim in summed:
                other = _NodeAxis(user.inputs[1 - side], others[summed.index(axis.dim)])
                yield user, other


def _after_grouping(axis: _NodeAxis) -> Iterator[_NodeAxis]:
    """The same axis after a reshape and its inverse, such as a group norm makes."""
    reshapes = [user for user in axis.node.users if user.kind == "reshape"]
    for grouped in downstream(reshapes, through=lambda node: node.kind in ENTRYWISE):
        for user in grouped.users:
            if user.kind == "reshape" and user.shape == axis.node.shape:
                yield _NodeAxis(user, axis.dim)


def _before_grouping(axis: _NodeAxis) -> list[_NodeAxis]:
    """The same axis before such a pair of reshapes, if this array is their result."""

    def entrywise_inputs(node: Node) -> list[Node]:
        operands = node.inputs if node.kind in ENTRYWISE else []
        return [operand for operand in operands if operand.shape == node.shape]

    ends = axis.node.inputs if axis.node.kind == "reshape" else []
    return [
        _NodeAxis(grouped.inputs[0], axis.dim)
        for grouped in reachable(ends, entrywise_inputs)
        if grouped.kind == "reshape" and grouped.inputs[0].shape == axis.node.shape
    ]


def _kinds_making(axis: _NodeAxis) -> set[str]:
    """The kinds of layer whose outputs lie along an image's axis.

    A "reshape" among them merged the positions, so the image was a row of tokens.
    """

    def sources(step: _NodeAxis) -> Iterator[_NodeAxis]:
        for earlier in _before_grouping(step) or _earlier(step):
            # A gate or a shift with one number for each channel is no image.
            is_spread = (
                step.node.kind in ENTRYWISE and earlier.node.size < step.node.size
            )
            if earlier.node.is_data and not is_spread:
                yield earlier

    kinds: set[str] = set()
    for step in reachable([axis], sources):
        node = step.node
        if node.kind in CONTRACTIONS and not any(sources(step)):
            kinds.add(node.kind)
        merges = node.kind == "reshape" and _rank(node) < _rank(node.inputs[0])
        if merges and not _before_grouping(step):
            kinds.add(node.kind)
    return kinds


def _kinds_reading(axis: _NodeAxis) -> set[str]:
    """The kinds of layer that take an image's axis as their inputs."""
    kinds: set[str] = set()
    for step in reachable([axis], lambda step: [*_later(step), *_after_grouping(step)]):
        kinds.update(layer.kind for layer, _ in _summed_with(step))
    return kinds


def _rank(node: Node) -> int:
    """How many of a node's dimensions are longer than 1."""
    return len([size for size in node.shape if size > 1])


def _flat_image(reshape: Node) -> tuple[_NodeAxis, FlatImage] | None:
    """The flat axis of a reshape from an image or to one, and that image.

    The image's channels are the dimension that a convolution makes or reads.
    """
    (operand,) = reshape.inputs
    flattening = (reshape, operand, _kinds_making)
    unflattening = (operand, reshape, _kinds_reading)
    for flat, image, layers_at in (flattening, unflattening):
        axis = _NodeAxis(flat, len(flat.shape) - 1)
        dims = _merged_dims(axis, image) if flat.shape else []
        for dim in dims if len(dims) > 1 else ():
            kinds = layers_at(_NodeAxis(image, dim))
            if "conv" not in kinds:
                continue
            # For a dense layer on the channels, PyTorch moves them last too.
            channels_first = None
            if dim == dims[0] or (dim == dims[-1] and kinds == {"conv"}):
                channels_first = dim == dims[0]
            channels = image.shape[dim]
            return axis, FlatImage(channels, axis.size // channels, channels_first)
    return None


def _neighbours(axis: _NodeAxis) -> list[_NodeAxis]:
    """The axes whose entries meet this one's, one to one."""
    partners = [other for _, other in _summed_with(axis)]
    return [*_earlier(axis), *_later(axis), *partners]


def find_flat_images(nodes: Sequence[Node]) -> dict[int, dict[int, FlatImage]]:
    """By leaf, the axes of parameters that run along a flattened image."""
    images: dict[int, dict[int, FlatImage]] = defaultdict(dict)
    if not any(node.kind == "conv" for node in nodes):
        return images
    for node in nodes:
        flat = _flat_image(node) if node.kind == "reshape" and node.is_data else None
        if flat is None:
            continue
        start, image = flat
        axes = reachable([start], _neighbours)
        parameters = [axis for axis in axes if axis.node.kind == "parameter"]
        # Statistics are reordered as their norm's parameters are, so it needs some.
        statistics = [axis for axis in axes if axis.node.kind == "statistic"]
        vectors = [axis for axis in parameters if _rank(axis.node) == 1]
        if statistics and len(vectors) < 2:
            image = image._replace(channels_first=None)
        for parameter, dim in parameters:
            images[parameter.argument][dim] = image
    return images


def _grid_behind(tokens: _NodeAxis) -> Shape:
    """The sizes of the image whose patches are the last of these tokens, or ()."""
    is_last = True
    while True:
        node = tokens.node
        dims = _merged_dims(tokens, node.inputs[0]) if node.kind == "reshape" else []
        if len(dims) > 1:
            grid = tuple(node.inputs[0].shape[dim] for dim in dims)
            # If other tokens follow the patches, the table is no plain grid.
            return grid if is_last else (tokens.size,)
        sources = [axis for axis in _earlier(tokens) if axis.node.from_input]
        if not sources:
            return ()
        if node.kind == "concat" and node.op.axis == tokens.dim:
            is_last = is_last and sources[-1].node is node.inputs[-1]
        tokens = sources[-1]


def grid_of(table: Node) -> Shape:
    """The sizes of the image to whose patches a table's last rows are added, or ()."""
    if len(table.shape) < 2:
        return ()
    for node in reachable(
        [table], lambda step: step.users, until=lambda step: step.from_input
    ):
        is_sum = node.from_input and node.kind == "linear" and len(node.shape) > 1
        # The row of a class token may be added apart.
        if is_sum and node.shape[-2] > 1 and table.shape[-2] - node.shape[-2] in (0, 1):
            return _grid_behind(_NodeAxis(node, len(node.shape) - 2))
    return ()
