"""Along which axes a source's tensor holds its layers, if it is a stack itself.

PyTorch stacks along the first axes, and a tree's modules say where they do. In a bare
tree the shapes must tell, since Flax scans along the first axis or along the second.
Where one shape allows both, as with 12 heads in 12 layers, the other tensors decide.
"""

from collections.abc import Mapping

from jinit._checkpoints.checkpoint import Checkpoint
from jinit._checkpoints.lazy import Lazy
from jinit._checkpoints.matching import TensorMatch
from jinit._checkpoints.names import TensorPiece
from jinit._checkpoints.trees import is_named_alike
from jinit._core.geometry import Shape, without_axes


class SourceStacks:
    """Finds the stack axes of a source's tensors, given the match of each piece."""

    def __init__(
        self, source: Checkpoint, matches: Mapping[TensorPiece, TensorMatch]
    ) -> None:
        self._source, self._matches = source, matches
        # If any tensor's shape proves another axis than expected, all are taken so.
        self._unusual_axes: Shape | None = None
        for piece, match in matches.items():
            if piece.layer or (match.stacking.axes and () in match.inputs[0]):
                fitting = self._fitting_axes(piece)
                expected = (0,) if piece.layer else match.stacking.axes
                if len(fitting) == 1 and fitting[0] != expected:
                    self._unusual_axes = fitting[0]

    def _fitting_axes(self, piece: TensorPiece) -> list[Shape]:
        """Which of a tensor's first two axes leave our layer's shape when removed."""
        match, shape = (
            self._matches[piece],
            self._source.plain_tensors[piece.name].shape,
        )
        layer = match.stacking.layer.weight.shape
        if len(shape) != len(layer) + 1 or not is_named_alike(piece.name, match.leaf):
            return []
        options = [(axis,) for axis in range(min(len(shape), 2))]
        # A source of another width may fit by chance, but then not with our depth too.
        if match.stacking.axes:
            depth = match.leaf.shape[match.stacking.axes[0]]
            options = [axes for axes in options if shape[axes[0]] == depth]
        return [axes for axes in options if without_axes(shape, axes) == layer]

    def axes(self, piece: TensorPiece, expected: Shape) -> Shape:
        """The axes along which a piece's tensor stacks. `expected` is the default."""
        param = self._source.params.get(piece.name)
        if not expected or self._source.layout_of(piece.name) == "torch":
            return tuple(range(len(expected)))
        if param and not param.guessed and len(param.stack_axis) == len(expected):
            return param.stack_axis
        if len(expected) > 1:
            return expected
        fitting = self._fitting_axes(piece)
        if len(fitting) == 1:
            return fitting[0]
        if self._source.plain_tensors[piece.name].ndim == 1:
            return (0,)
        return self._unusual_axes or expected

    def _looped_axes(self, piece: TensorPiece) -> Shape:
        """The axes that `piece.layer` indexes. () if the piece is no single layer."""
        return self.axes(piece, tuple(range(len(piece.layer))))

    def layer_counts(self, piece: TensorPiece) -> Shape:
        """The sizes of the stack of which a piece is one layer, or else ()."""
        shape = self._source.plain_tensors[piece.name].shape
        return tuple(shape[axis] for axis in self._looped_axes(piece))

    def has_layer(self, piece: TensorPiece) -> bool:
        """False for a layer beyond the end of its stack."""
        return all(map(int.__lt__, piece.layer, self.layer_counts(piece)))

    def layer(self, piece: TensorPiece, tensor: Lazy) -> Lazy:
        """The piece's layer of `tensor`, or all of it if the piece is no layer."""
        return tensor.layer(self._looped_axes(piece), piece.layer)
