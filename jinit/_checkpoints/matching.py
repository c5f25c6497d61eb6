"""Which of a source's tensors belong to each leaf. Their names decide.

A leaf takes the tensor with its very path, if there is one. Otherwise it tries the
other spellings of its name: as one tensor, as numbered ones that make a stack, and as
one layer of a tensor that is a stack. No piece of a tensor goes to two leaves.
"""

import dataclasses
import itertools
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
    """The tensors for one leaf.

    Attributes:
        view: The leaf, under the path that matched.
        stacking: How it divides into the source's layers.
        inputs: One, or those of a cell, or one for each fused projection.
        cell: What the leaf is to its cell, if PyTorch's cell fills it.
        problem: Why the tensors can't be placed, though their names fit.
    """

    view: Param
    stacking: Stacking
    inputs: Sequence[LayerPieces]
    cell: CellLeaf | None = None
    problem: str | None = None

    @property
    def specs(self) -> list[Spec]:
        """What each input becomes."""
        if self.cell is None and len(self.inputs) > 1:
            return split(self.stacking.layer)
        return [self.stacking.layer] * len(self.inputs)

    @property
    def places(self) -> list[StackPlace]:
        """Those that the source has in full, and that our stack has room for."""
        sizes = [self.view.shape[axis] for axis in self.stacking.axes]
        shared = set.intersection(*map(set, self.inputs))
        return sorted(place for place in shared if all(map(int.__lt__, place, sizes)))

    @property
    def pieces(self) -> Iterator[TensorPiece]:
        """Those that go into the leaf."""
        for place in self.places:
            yield from (layers[place] for layers in self.inputs)

    def index_of(self, place: StackPlace) -> int | None:
        """The `Param.index` of the layer in which a place lies."""
        if not self.view.stack_axis or not place:
            return None
        by_axis = dict(zip(self.stacking.axes, place, strict=True))
        in_stack = [by_axis[axis] for axis in self.view.stack_axis]
        return int(np.ravel_multi_index(in_stack, stack_sizes(self.view)))


class NameMatcher:
    """Matches the leaves under `root` with a source's tensors.

    Attributes:
        names: The spellings of our paths.
        pieces: Of each tensor, by its name.
        matches: For each target, one for each of its paths that the source has.
    """

    def __init__(
        self, source: Checkpoint, targets: Sequence[Target], root: str
    ) -> None:
        self.names = TargetNames(targets, root)
        self.pieces = pieces_of(source.plain_tensors, source.renames)
        self.matches: dict[Target, list[TensorMatch]] = {one: [] for one in targets}
        self._source = source
        self._index = PieceIndex(itertools.chain.from_iterable(self.pieces.values()))
        self._taken: set[TensorPiece] = set()

        # The same path beats a name that only fits, whichever leaf comes first.
        by_path = []
        for target in targets:
            for view in filter(self.names.covers, target.views):
                by_path.append((target, view, self._by_same_path(view)))
        for target, view, match in by_path:
            match = match or self._by_spellings(view)
            if match is not None:
                self.matches[target].append(self._as_tied(match, target))

    @property
    def all_matches(self) -> Iterator[TensorMatch]:
        return itertools.chain.from_iterable(self.matches.values())

    @property
    def matched_targets(self) -> list[Target]:
        return [target for target, matches in self.matches.items() if matches]

    def _as_tied(self, match: TensorMatch, target: Target) -> TensorMatch:
        """A head that is tied to a table is stored as that table."""
        tables = [view for view in target.views if view.role == "embedding"]
        if not tables or tables[0] is match.view:
            return match
        stacking = next(stackings(tables[0]))
        return dataclasses.replace(match, view=tables[0], stacking=stacking)

    def _rank(self, piece: TensorPiece) -> int:
        return self._source.plain_tensors[piece.name].ndim

    def _is_as_named(self, piece: TensorPiece) -> bool:
        """Whether a piece goes by the first spelling of its tensor's name."""
        return piece.paths == self.pieces[piece.name][0].paths

    def _by_same_path(self, view: Param) -> TensorMatch | None:
        source, path = self._source, self.names.spellings(view.path)[0]
        for piece in self._index.find(key_of(path), 0).get((), []):
            # PyTorch's cells have other gates and biases than any of ours.
            is_as_stored = source.is_tree or piece.name in source.exact
            is_convertible = is_as_stored or not spec_of(view).cell
            if piece.path == path and self._is_as_named(piece) and is_convertible:
                self._taken.add(piece)
                return TensorMatch(view, next(stackings(view)), [{(): piece}])
        return None

    def _by_spellings(self, view: Param) -> TensorMatch | None:
        for stacking in stackings(view):
            for cell, wanted in self._ways_to_fill(view, stacking.layer):
                keys_and_inputs = [self._find(way, view, stacking) for way in wanted]
                keys, inputs = zip(*keys_and_inputs, strict=True)
                if not all(inputs):
                    continue
                # A cell's leaves share its tensors, and Haiku keeps a mean twice.
                if cell is None and not running_statistic(view.path):
                    for layers in inputs:
                        self._taken.update(layers.values())
                return _with_order(TensorMatch(view, stacking, inputs, cell), keys[0])
        return None

    def _ways_to_fill(
        self, view: Param, layer: Spec
    ) -> Iterator[tuple[CellLeaf | None, list[list[Segments]]]]:
        """For each way, the possible names of each tensor that it needs."""
        names = self.names
        if layer.cell and not self._source.is_tree:
            cell = names.cell_leaf(view)
            yield cell, [names.in_cell(view, name) for name in cell.tensors]
        yield None, [names.tensors(view)]
        if layer.fused:
            labels = enumerate(layer.fused.labels)
            yield None, [names.shares(view, *share) for share in labels]

    def _find(
        self, paths: Iterable[Segments], view: Param, stacking: Stacking
    ) -> tuple[NameKey, LayerPieces]:
        """The first of these names that the source has, and its pieces."""
        is_own_stack = stacking.axes == view.stack_axis
        for key in map(key_of, paths):
            whole = self._free(key, 0) if is_own_stack else {}
            numbered = self._free(key, len(stacking.axes)) if stacking.axes else {}
            if whole and not self._is_first_layer(whole[()], key, view):
                return key, whole
            if numbered and (is_own_stack or self._fills(numbered, view, stacking)):
                return key, numbered
            layer = self._in_stacked_tensor(key, stacking) if is_own_stack else None
            if layer is not None:
                return key, {(): layer}
        return (), {}

    def _is_first_layer(self, piece: TensorPiece, key: NameKey, view: Param) -> bool:
        """Whether Haiku's first `block` has the name of our stack of all the blocks."""
        may_be_stack = bool(view.stack_axis) or self._rank(piece) < len(view.shape)
        # A single number is no stack. It may be the 0 of `(model, state)`.
        has_numbers = not self._is_as_named(piece) and len(self._free(key, 1)) > 1
        return may_be_stack and has_numbers

    def _free(self, key: NameKey, depth: int) -> dict[StackPlace, TensorPiece]:
        """For each place, a piece with this key that no leaf has taken."""
        layers: dict[StackPlace, TensorPiece] = {}
        for place, pieces in self._index.find(key, depth).items():
            for piece in pieces:
                if piece not in self._taken:
                    layers.setdefault(place, piece)
        return layers

    def _fills(self, layers: LayerPieces, view: Param, stacking: Stacking) -> bool:
        """Where only the source's numbers say that it is a stack, they must fit."""
        if sorted(stacking.axes) == list(view.batch_axis):
            return True
        size = np.prod([view.shape[axis] for axis in stacking.axes])
        is_smaller = max(map(self._rank, layers.values())) < len(view.shape)
        return bool(len(layers) >= size) and is_smaller

    def _in_stacked_tensor(
        self, key: NameKey, stacking: Stacking
    ) -> TensorPiece | None:
        """For `layers_3/kernel`, layer 3 of a tensor `layers/kernel`."""
        for depth in (1, 2):
            for stack_key, place, _ in without_numbers(key, depth):
                stack = self._free(stack_key, 0).get(())
                if stack is None:
                    continue
                layer_rank = self._rank(stack) - depth - len(stacking.axes)
                if layer_rank >= _least_rank(stacking.layer):
                    return dataclasses.replace(stack, layer=place)
        return None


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
        axes = in_source_order(match.view, match.stacking.axes, match.inputs[0], words)
    except MisfitError as error:
        return dataclasses.replace(match, problem=str(error))
    stacking = dataclasses.replace(match.stacking, axes=axes)
    return dataclasses.replace(match, stacking=stacking)
