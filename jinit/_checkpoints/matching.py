"""Which of a source's tensors belong to each leaf. Their names decide.

A leaf takes the tensor with its very path, if there is one. Otherwise it tries the
other spellings of its name in three ways. `layers/kernel` may be one tensor, or a stack
of `layers.0.weight`, `layers.1.weight` and so on. And `layers_1/kernel` may be one
layer of a tensor `layers/kernel`.

What is matched is a `TensorPiece`: a tensor under one spelling of its name, or a share
of a fused tensor. No piece goes to two leaves. A *place* is a layer's index in a stack.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from jinit._checkpoints.cells import CellLeaf
from jinit._checkpoints.checkpoint import Checkpoint
from jinit._checkpoints.converting import MisfitError, is_matrix
from jinit._checkpoints.names import (
    NameKey,
    PieceIndex,
    Segments,
    StackPlace,
    TensorPiece,
    key_of,
    pieces_of,
    without_numbers,
)
from jinit._checkpoints.stacks import (
    Stacking,
    in_source_order,
    stackings,
    words_before_numbers,
)
from jinit._checkpoints.targets import Target, TargetNames
from jinit._frameworks.conventions import running_statistic
from jinit._params.param import Param, spec_of, stack_sizes
from jinit._params.spec import Spec, split

# A piece for each layer of a stack, or under () one for the whole leaf.
LayerPieces: TypeAlias = Mapping[StackPlace, TensorPiece]


@dataclasses.dataclass(frozen=True)
class TensorMatch:
    """The tensors that fill one leaf.

    Attributes:
        leaf: The leaf, under the path that matched.
        stacking: How the leaf divides into the source's layers.
        inputs: The pieces for each tensor that a layer is made of. That is usually one
            tensor, but several for a recurrent cell or for fused projections.
        cell: What the leaf is to its cell, if a cell of PyTorch fills it.
        problem: Why the tensors can't be placed, though their names fit.
    """

    leaf: Param
    stacking: Stacking
    inputs: Sequence[LayerPieces]
    cell: CellLeaf | None = None
    problem: str | None = None

    @property
    def specs(self) -> list[Spec]:
        """For each of the inputs, the part of our layer that it fills."""
        if self.cell is None and len(self.inputs) > 1:
            return split(self.stacking.layer)
        return [self.stacking.layer] * len(self.inputs)

    @functools.cached_property
    def places(self) -> list[StackPlace]:
        """The places for which the source has every input, and our stack has room."""
        sizes = [self.leaf.shape[axis] for axis in self.stacking.axes]
        shared = set.intersection(*map(set, self.inputs))
        return sorted(place for place in shared if all(map(int.__lt__, place, sizes)))

    @property
    def pieces(self) -> Iterator[TensorPiece]:
        """All the pieces that go into the leaf."""
        for place in self.places:
            yield from (layers[place] for layers in self.inputs)

    def index_of(self, place: StackPlace) -> int | None:
        """The `Param.index` of the layer in which a place lies."""
        if not self.leaf.stack_axis or not place:
            return None
        by_axis = dict(zip(self.stacking.axes, place, strict=True))
        in_stack = [by_axis[axis] for axis in self.leaf.stack_axis]
        return int(np.ravel_multi_index(in_stack, stack_sizes(self.leaf)))


class NameMatcher:
    """Matches the leaves under `root` with a source's tensors.

    Attributes:
        names: The names that the source may have for our leaves.
        pieces: The pieces of each tensor, by its name.
        matches: For each target, a match for each of its paths that the source has.
    """

    def __init__(
        self, source: Checkpoint, targets: Sequence[Target], root: str
    ) -> None:
        self.names = TargetNames(targets, root)
        self.pieces = pieces_of(source.plain_tensors, source.renames)
        self.matches: dict[Target, list[TensorMatch]] = {
            target: [] for target in targets
        }
        self._source = source
        self._index = PieceIndex(itertools.chain.from_iterable(self.pieces.values()))
        self._taken: set[TensorPiece] = set()

        # The same path beats a name that only fits, whichever leaf comes first.
        by_path = []
        for target in targets:
            for leaf in filter(self.names.covers, target.by_path):
                by_path.append((target, leaf, self._by_same_path(leaf)))
        for target, leaf, match in by_path:
            match = match or self._by_spellings(leaf)
            if match is not None:
                self.matches[target].append(self._as_tied(match, target))

    @property
    def all_matches(self) -> Iterator[TensorMatch]:
        return itertools.chain.from_iterable(self.matches.values())

    def _as_tied(self, match: TensorMatch, target: Target) -> TensorMatch:
        """If the target is a head tied to a table, the match for it as that table."""
        tables = [leaf for leaf in target.by_path if leaf.role == "embedding"]
        if not tables or tables[0] is match.leaf:
            return match
        stacking = next(stackings(tables[0]))
        return dataclasses.replace(match, leaf=tables[0], stacking=stacking)

    def _rank(self, piece: TensorPiece) -> int:
        """The number of axes of the piece's tensor."""
        return self._source.plain_tensors[piece.name].ndim

    def _is_as_named(self, piece: TensorPiece) -> bool:
        """Whether a piece goes by the first spelling of its tensor's name."""
        return piece.paths == self.pieces[piece.name][0].paths

    def _by_same_path(self, leaf: Param) -> TensorMatch | None:
        """Takes the tensor that has the leaf's very path, if there is one."""
        source, path = self._source, self.names.spellings(leaf.path)[0]
        for piece in self._index.find(key_of(path), 0).get((), []):
            # PyTorch's cells have other gates and biases than any of ours.
            is_as_stored = source.is_tree or piece.name in source.exact
            is_convertible = is_as_stored or not spec_of(leaf).cell
            if piece.path == path and self._is_as_named(piece) and is_convertible:
                self._taken.add(piece)
                return TensorMatch(leaf, next(stackings(leaf)), [{(): piece}])
        return None

    def _by_spellings(self, leaf: Param) -> TensorMatch | None:
        """Takes the first tensors that fit another spelling of the leaf's path."""
        for stacking in stackings(leaf):
            for cell, wanted in self._ways_to_fill(leaf, stacking.layer):
                keys_and_inputs = [self._find(way, leaf, stacking) for way in wanted]
                keys, inputs = zip(*keys_and_inputs, strict=True)
                if not all(inputs):
                    continue
                # A cell's leaves share its tensors, and Haiku keeps a mean twice.
                if cell is None and not running_statistic(leaf.path):
                    for layers in inputs:
                        self._taken.update(layers.values())
                return _with_order(TensorMatch(leaf, stacking, inputs, cell), keys[0])
        return None

    def _ways_to_fill(
        self, leaf: Param, layer: Spec
    ) -> Iterator[tuple[CellLeaf | None, list[list[Segments]]]]:
        """Yields the ways to fill a leaf: from a cell, from one tensor, or from shares.

        Each comes with the possible names of each tensor that it needs.
        """
        names = self.names
        if layer.cell and not self._source.is_tree:
            cell = names.cell_leaf(leaf)
            yield cell, [names.in_cell(leaf, name) for name in cell.tensors]
        yield None, [names.tensors(leaf)]
        if layer.fused:
            labels = enumerate(layer.fused.labels)
            yield None, [names.shares(leaf, *share) for share in labels]

    def _find(
        self, paths: Iterable[Segments], leaf: Param, stacking: Stacking
    ) -> tuple[NameKey, LayerPieces]:
        """The key and the free pieces of the first of these names that fits."""
        for key in map(key_of, paths):
            if stacking.axes == leaf.stack_axis:
                pieces = self._for_known_stack(key, leaf, stacking)
            else:
                pieces = self._for_guessed_stack(key, leaf, stacking)
            if pieces:
                return key, pieces
        return (), {}

    def _for_known_stack(
        self, key: NameKey, leaf: Param, stacking: Stacking
    ) -> LayerPieces:
        """The pieces for a leaf as it is stacked, or for one that is no stack.

        They are one tensor, numbered tensors, or a layer of a stacked tensor.
        """
        whole = self._free(key, 0)
        if whole and not self._is_first_layer(whole[()], key, leaf):
            return whole
        numbered = self._free(key, len(stacking.axes)) if stacking.axes else {}
        return numbered or self._in_stacked_tensor(key, stacking)

    def _for_guessed_stack(
        self, key: NameKey, leaf: Param, stacking: Stacking
    ) -> LayerPieces:
        """Numbered tensors for axes that are not known to be a stack, if they fit."""
        layers = self._free(key, len(stacking.axes))
        if not layers or sorted(stacking.axes) == list(leaf.batch_axis):
            return layers
        size = math.prod(leaf.shape[axis] for axis in stacking.axes)
        is_smaller = max(map(self._rank, layers.values())) < len(leaf.shape)
        return layers if len(layers) >= size and is_smaller else {}

    def _is_first_layer(self, piece: TensorPiece, key: NameKey, leaf: Param) -> bool:
        """Whether a piece is only the first of several layers, named without its 0."""
        may_be_stack = bool(leaf.stack_axis) or self._rank(piece) < len(leaf.shape)
        # A single number is no stack. It may be the 0 of `(model, state)`.
        has_numbers = not self._is_as_named(piece) and len(self._free(key, 1)) > 1
        return may_be_stack and has_numbers

    def _free(self, key: NameKey, depth: int) -> dict[StackPlace, TensorPiece]:
        """The pieces that no leaf has taken, whose keys have `depth` numbers more.

        There is one for each place that those numbers give.
        """
        layers: dict[StackPlace, TensorPiece] = {}
        for place, pieces in self._index.find(key, depth).items():
            for piece in pieces:
                if piece not in self._taken:
                    layers.setdefault(place, piece)
        return layers

    def _in_stacked_tensor(self, key: NameKey, stacking: Stacking) -> LayerPieces:
        """Finds a leaf such as `layers_3/kernel` as layer 3 of `layers/kernel`."""
        for depth in (1, 2):
            for stack_key, place, _ in without_numbers(key, depth):
                stack = self._free(stack_key, 0).get(())
                if stack is None:
                    continue
                layer_rank = self._rank(stack) - depth - len(stacking.axes)
                if layer_rank >= _least_rank(stacking.layer):
                    return {(): dataclasses.replace(stack, layer=place)}
        return {}


def _least_rank(layer: Spec) -> int:
    """The fewest axes with which a library could store this weight."""
    weight = layer.weight
    if is_matrix(layer):
        return len(weight.batch_axes) + len(weight.spatial_axes) + 2
    long_axes = [size for size in weight.shape if size > 1]
    return min(len(long_axes), 1) if layer.role == "bias" else len(long_axes)


def _with_order(match: TensorMatch, key: NameKey) -> TensorMatch:
    """The match with its stack's axes in the order of the source's numbers."""
    place, piece = next(iter(match.inputs[0].items()))
    if len(place) < 2:
        return match
    words = words_before_numbers(key_of(piece.path), key)
    try:
        axes = in_source_order(match.leaf, match.stacking.axes, match.inputs[0], words)
    except MisfitError as error:
        return dataclasses.replace(match, problem=str(error))
    stacking = dataclasses.replace(match.stacking, axes=axes)
    return dataclasses.replace(match, stacking=stacking)
