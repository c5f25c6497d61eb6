"""Layers that meet an image as one flat axis, in which the channels come first or last.

PyTorch and Equinox flatten (channels, height, width), and Flax and Haiku (height,
width, channels). Across that divide, each parameter along the flat axis needs its
entries reordered: the dense layer after a flatten, the one before a reshape to an
image, and a norm beside either. The computation shows which those are. Without it, a
model's sizes still show which layers might be.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

from jinit._checkpoints.checkpoint import Checkpoint
from jinit._checkpoints.converting import (
    ASK_COMPUTATION,
    MisfitError,
    is_matrix,
    is_transposed,
    layer_spec,
)
from jinit._checkpoints.lazy import Lazy
from jinit._checkpoints.matching import TensorMatch
from jinit._checkpoints.names import TensorPiece, leaf_name
from jinit._core.geometry import without_axes
from jinit._graph.nodes import reachable
from jinit._params.context import FlatImage
from jinit._params.param import Param, context_of

_Widths: TypeAlias = tuple[int, int]  # a layer's inputs and outputs


def flat_images(leaf: Param) -> dict[int, FlatImage]:
    """The leaf's axes that run along a flattened image, as the computation shows."""
    context = context_of(leaf)
    return dict(context.flat_images) if context else {}


class ChannelOrder:
    """Reorders flattened images for our model, given the match of each piece."""

    def __init__(
        self,
        source: Checkpoint,
        matches: Mapping[TensorPiece, TensorMatch],
        leaves: Collection[Param],
    ) -> None:
        self._source, self._leaves = source, leaves
        # For a source in JAX: whether it has its channels first, if it differs from us.
        self._were_first: bool | None = None
        # The images for which the user has reordered some tensor in `convert`.
        self._converted_by_hand: set[FlatImage] = set()
        for piece, match in matches.items():
            layer = match.stacking.layer
            theirs = source.is_tree and _has_channels_first(piece.name)
            is_convolution = is_matrix(layer) and layer.weight.spatial_axes
            if is_convolution and theirs != _has_channels_first(match.leaf.path):
                self._were_first = theirs
            if source.has_own_converter(piece.name):
                self._converted_by_hand.update(flat_images(match.leaf).values())

    @functools.cached_property
    def _suspects(self) -> set[str]:
        """The paths of the kernels that may meet an image, to judge by sizes alone."""
        return _may_meet_images(self._leaves)

    def as_ours(self, layer: Lazy, match: TensorMatch, name: str) -> Lazy:
        """Puts one layer's values, which come from the tensor `name`, in our order."""
        leaf, were_first = match.leaf, self._were_first
        if self._source.layout_of(name) == "torch":
            were_first = True
        if were_first is None or self._source.has_own_converter(name):
            return layer
        crosses = were_first != _has_channels_first(leaf.path)
        if crosses and not leaf.traced and leaf.path in self._suspects:
            raise MisfitError(
                "it may meet a flattened image, whose channels lie otherwise in the "
                f"source. {ASK_COMPUTATION}"
            )
        layer_axes = without_axes(tuple(range(len(leaf.shape))), match.stacking.axes)
        for stored_axis, image in flat_images(leaf).items():
            if image.channels_first == were_first or layer.ndim != len(layer_axes):
                continue
            axis = layer_axes.index(stored_axis)
            is_whole = layer.shape[axis] == image.channels * image.pixels
            is_clear = image.channels_first is not None and is_whole
            if not is_clear or image in self._converted_by_hand:
                raise MisfitError(
                    "it meets a flattened image, and jinit can't tell where the source "
                    "has the channels. Give it a function in convert= that puts its "
                    "entries in your model's order"
                )
            sizes = (image.channels, image.pixels)
            unflattened = layer.unflattened(axis, sizes if were_first else sizes[::-1])
            layer = unflattened.swapped(axis).reshaped(layer.shape)
        return layer


def _has_channels_first(name: str) -> bool:
    """Whether a kernel is named as in PyTorch and Equinox, where channels lead."""
    return leaf_name(name).startswith("weight")


def _after(widths: Iterable[int], layers: Iterable[_Widths]) -> Collection[int]:
    """These widths, and each that a chain of these layers leads to from them."""
    outputs_of = defaultdict(list)
    for inputs, outputs in layers:
        outputs_of[inputs].append(outputs)
    return reachable(widths, outputs_of.__getitem__)


def _last_channels(convolutions: Collection[_Widths]) -> set[int]:
    """The numbers of channels with which a chain of these convolutions can end.

    A width is such an end if every width that can follow it leads back to it.
    """
    after = {width: _after([width], convolutions) for _, width in convolutions}
    ends = set()
    for width, later_widths in after.items():
        if all(width in after[later] for later in later_widths):
            ends.add(width)
    return ends


def _is_multiple(size: int, channels: Iterable[int]) -> bool:
    """Whether `size` could be several pixels of one of these numbers of channels."""
    return any(1 < count < size and size % count == 0 for count in channels)


def _may_meet_images(leaves: Iterable[Param]) -> set[str]:
    """The dense kernels whose sizes suggest a flatten, or a reshape to an image.

    Such a kernel's width is a multiple of the last or the first convolution's channels,
    and no chain of other dense layers explains it.
    """
    convolutions, dense, table_widths, has_decoder = set(), {}, set(), False
    for leaf in leaves:
        spec = layer_spec(leaf)
        weight = spec.weight
        widths = (weight.size_of(weight.in_axes), weight.size_of(weight.out_axes))
        if spec.layer == "embed":
            table_widths.add(widths[1])
        elif is_matrix(spec) and weight.spatial_axes:
            convolutions.add((widths[0] * leaf.groups, widths[1]))
            has_decoder |= is_transposed(weight)
        elif is_matrix(spec):
            # A cell's gates lie side by side, and some have rows for the state.
            inputs = spec.rows[0][1] if spec.rows else widths[0]
            dense[leaf.path] = (inputs, widths[1] // max(len(spec.gates), 1))

    last = _last_channels(convolutions)
    first = _last_channels({widths[::-1] for widths in convolutions})
    after_last = _after(last | table_widths, dense.values())
    before_first = _after(first, [widths[::-1] for widths in dense.values()])
    paths = set()
    for path, (inputs, outputs) in dense.items():
        if inputs not in after_last and _is_multiple(inputs, last):
            paths.add(path)
        # What follows the last convolution is a head, unless an image is made again.
        is_head = inputs in after_last and not has_decoder
        if outputs not in before_first and _is_multiple(outputs, first) and not is_head:
            paths.add(path)
    return paths
