"""A source's values for each leaf of one model, with that leaf's axes.

`matching` has said which tensors belong to a leaf. Here each layer is converted on its
own, and the layers are stacked as ours are. Their sizes may still differ from ours.

Many methods pass on a `layout`. It is None, except when the caller wants to learn
whether the tensors would fit in another layout than the user gave.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jinit._checkpoints import converting
from jinit._checkpoints.ambiguities import check_is_unambiguous, is_packed
from jinit._checkpoints.checkpoint import Checkpoint, TensorLayout
from jinit._checkpoints.converting import MisfitError, is_matrix, is_transposed
from jinit._checkpoints.flattening import ChannelOrder, flat_images
from jinit._checkpoints.heads import head_size_of, shared_head_size, with_heads_last
from jinit._checkpoints.lazy import (
    Held,
    Lazy,
    Unreadable,
    filled,
    overflows,
    stacked_along,
)
from jinit._checkpoints.matching import NameMatcher, TensorMatch
from jinit._checkpoints.names import StackPlace, TensorPiece, leaf_name
from jinit._checkpoints.targets import Target
from jinit._checkpoints.ties import agreeing, with_copies_checked
from jinit._checkpoints.trees import from_tree, is_named_alike
from jinit._checkpoints.unstacking import SourceStacks
from jinit._core.geometry import Shape
from jinit._display.folding import split_numbers
from jinit._frameworks.conventions import running_statistic
from jinit._jax.tracers import is_traced
from jinit._params.param import Param
from jinit._params.spec import Spec

# A trained norm has seen so many batches that no correction for its start remains.
_WHEN_TRAINED = {"counter": 10**8, "first_time": False}


@dataclasses.dataclass(frozen=True)
class SourceValues:
    """A source's values with the axes of a leaf. Their sizes may still differ.

    Attributes:
        values: The values. A layer that the source lacks is zeros.
        absent: The indices of the layers of our stack that the source lacks.
        head_size: The size of the source's attention heads, if its layers tell.
        has_our_rank: Whether the source stores the tensor with as many axes as we do.
            Its heads then have an axis of their own if ours do.
    """

    values: Lazy
    absent: frozenset[int] = frozenset()
    head_size: int | None = None
    has_our_rank: bool = False


class SourceBinding:
    """A source whose root sits at the path `root` in a model.

    Attributes:
        matcher: Has the tensors for each leaf.
        head_size: The size of our model's attention heads, if they all have one.
        tied_copies: The tensors that nothing uses, but that repeat a used table.
    """

    def __init__(
        self, source: Checkpoint, targets: Sequence[Target], root: str
    ) -> None:
        self.source, self.matcher = source, NameMatcher(source, targets, root)
        self._match_of: dict[TensorPiece, TensorMatch] = {}
        self._specs: dict[TensorPiece, Spec] = {}  # of the layer that each piece fills
        self._used: set[TensorPiece] = set()  # without layers that we have no room for
        for match in self.matcher.all_matches:
            self._used.update(match.pieces)
            for layers, spec in zip(match.inputs, match.specs, strict=True):
                self._match_of |= dict.fromkeys(layers.values(), match)
                self._specs |= dict.fromkeys(layers.values(), spec)

        leaves = [target.leaf for target in targets if target.is_parameter]
        self.head_size = shared_head_size(leaves)
        self._stacks = SourceStacks(source, self._match_of)
        self._channels = ChannelOrder(source, self._match_of, leaves)

        # An 8-bit weight stays as it is if the model has a place for its scale.
        matched = {piece.name for piece in self._match_of}
        self._folded = {
            name: weight
            for name, weight in source.folded.items()
            if name not in source.tensors or weight.pieces[-1] not in matched
        }
        whole = {name: weight.values for name, weight in self._folded.items()}

        tables = {
            piece.name for piece in self._used if self._specs[piece].layer == "embed"
        }
        unused = source.tensors.keys() - self.used_names
        self._tensors, self.tied_copies = with_copies_checked(
            source, {**source.tensors, **whole}, tables, unused
        )

    @functools.cached_property
    def used_names(self) -> set[str]:
        """The tensors of which every piece and every layer goes into some leaf."""
        layers: dict[str, set[StackPlace]] = defaultdict(set)
        for piece in filter(self._stacks.has_layer, self._used):
            if self._used.issuperset(piece.siblings):
                layers[piece.name].add(piece.layer)
        names = set()
        for piece in self._used:
            if len(layers[piece.name]) >= math.prod(self._stacks.layer_counts(piece)):
                names.add(piece.name)
        for name in names & self._folded.keys():
            names.update(self._folded[name].pieces)
        # The paths of a tie in a tree share their tensor.
        tensors = self.source.tensors
        used = {tensors[name] for name in names & tensors.keys()}
        return {name for name, tensor in tensors.items() if tensor in used}

    def names_of(self, target: Target) -> dict[int | None, list[str]]:
        """The names of a leaf's tensors, by its layers' indices, or all under None."""
        names: dict[int | None, list[str]] = defaultdict(list)
        for match in self.matcher.matches[target][:1]:
            for place in match.places:
                in_layer = dict.fromkeys(layers[place].name for layers in match.inputs)
                names[match.index_of(place)] += in_layer
        return dict(names)

    def values_for(
        self, target: Target, layout: TensorLayout | None = None
    ) -> SourceValues | None:
        """The source's values for a leaf, or None if it has none."""
        leaf, matches = target.leaf, []
        for match in self.matcher.matches[target]:
            if match.problem:
                raise MisfitError(match.problem)
            if match.places and all(map(self._stacks.has_layer, match.pieces)):
                matches.append(match)
        if matches:  # several, if the leaf is tied
            first, *twins = (self._values_of(match, layout) for match in matches)
            twin_values = [twin.values for twin in twins]
            values = agreeing(self.source, first.values, twin_values, target.paths)
            return dataclasses.replace(first, values=values)
        _, kind = running_statistic(leaf.path) or ("", "")
        if kind in _WHEN_TRAINED and not target.is_parameter:
            return SourceValues(filled(leaf.shape, leaf.dtype, _WHEN_TRAINED[kind]))
        return None

    def _values_of(
        self, match: TensorMatch, layout: TensorLayout | None
    ) -> SourceValues:
        """Converts the tensors of a match, and stacks them if the leaf is a stack."""
        leaf, axes, places = match.leaf, match.stacking.axes, match.places
        piece = match.inputs[0][places[0]]
        tensor, param = self._tensor(piece), self.source.params.get(piece.name)
        self._check_range(match)
        if piece.name in self.source.exact:
            if math.prod(tensor.shape) == math.prod(leaf.shape):
                return SourceValues(tensor.reshaped(leaf.shape))
            if tensor.ndim != len(leaf.shape):
                raise MisfitError
            return SourceValues(tensor)  # for `grow` or `resize`

        absent: frozenset[int] = frozenset()
        rank = len(leaf.shape)
        if places != [()]:  # The source has a tensor for each layer.
            layers = {place: self._layer(match, place, (), layout) for place in places}
            values, absent = _stack(match, layers, tuple(leaf.shape[n] for n in axes))
            rank -= len(axes)
        elif not axes:  # Our leaf is no stack.
            values = self._layer(match, (), (), layout)
        elif self._is_stacked_as_ours(match, piece, tensor):
            values = tensor
        else:  # The tensor is a stack too, but its layers need converting.
            their_axes = self._stacks.axes(piece, axes)
            if max(their_axes) >= tensor.ndim:
                raise MisfitError
            sizes = tuple(tensor.shape[axis] for axis in their_axes)
            layers = {n: self._layer(match, (), n, layout) for n in np.ndindex(sizes)}
            values, absent = _stack(match, layers, sizes)
        head_size = head_size_of(param) if param else None
        return SourceValues(values, absent, head_size, tensor.ndim == rank)

    def _check_range(self, match: TensorMatch) -> None:
        """Raises if an array that is in memory has values beyond the leaf's dtype."""
        dtype = match.leaf.dtype
        for piece in match.pieces:
            tensor = self._tensors[piece.name]
            # A stack is checked once, with its first layer.
            if not isinstance(tensor, Held) or any(piece.layer):
                continue
            if not is_traced(tensor.array) and overflows(tensor.array, dtype):
                raise MisfitError(f"it has values beyond the range of {dtype}")

    def _is_stacked_as_ours(
        self, match: TensorMatch, piece: TensorPiece, tensor: Lazy
    ) -> bool:
        """Whether a tree's stack can be taken whole, and not layer by layer."""
        leaf, axes = match.leaf, match.stacking.axes
        is_whole = len(match.inputs) == len(piece.paths) == 1
        is_alike = tensor.ndim == len(leaf.shape) and is_named_alike(piece.name, leaf)
        if not (self.source.is_tree and is_whole and is_alike) or flat_images(leaf):
            return False
        # A guess at our axes is no reason to move any.
        return leaf.guessed or self._stacks.axes(piece, axes) == axes

    def _tensor(self, piece: TensorPiece) -> Lazy:
        """The tensor that a piece is cut from, or its layer if that is a stack."""
        tensor = self._tensors[piece.name]
        if isinstance(tensor, Unreadable):
            raise MisfitError(tensor.reason)
        if piece.name in self._folded and is_transposed(self._specs[piece].weight):
            tensor = self._folded[piece.name].in_transposed_conv
        return self._stacks.layer(piece, tensor)

    def _layer(
        self,
        match: TensorMatch,
        place: StackPlace,
        within: StackPlace,
        layout: TensorLayout | None,
    ) -> Lazy:
        """The values for one layer of our leaf.

        `place` picks among the source's numbered tensors. If the tensor is a stack
        itself, `within` picks a layer of it. Either may be ().
        """
        leaf, layer = match.leaf, match.stacking.layer
        pieces = [layers[place] for layers in match.inputs]
        tensors = []
        for piece in pieces:
            axes = self._stacks.axes(piece, match.stacking.axes) if within else ()
            tensors.append(self._tensor(piece).layer(axes, within))

        if match.cell is not None:
            values = match.cell.values(tensors)
        elif is_packed(self.source, pieces[0]) and converting.holds_qkv(layer):
            values = converting.from_packed(tensors[0], layer)
        elif layer.fused and len(pieces) > 1:
            inputs = zip(pieces, tensors, match.specs, strict=True)
            shares = [self._converted(*share, leaf, layout) for share in inputs]
            values = converting.fused_from(shares, layer.fused)
        else:
            values = self._converted(pieces[0], tensors[0], layer, leaf, layout)
            if tensors[0].ndim < values.ndim:
                values = with_heads_last(values, leaf, self.head_size)
        return self._channels.as_ours(values, match, pieces[0].name)

    def _converted(
        self,
        piece: TensorPiece,
        tensor: Lazy,
        spec: Spec,
        leaf: Param,
        layout: TensorLayout | None,
    ) -> Lazy:
        """Gives a piece the axes of `spec`. A share of a fused tensor is cut out."""
        name, source = piece.name, self.source
        layout = layout or source.layout_of(name)
        # A rename to a tuple gives the tensor to several layers.
        specs = [self._specs.get(sibling, spec) for sibling in piece.siblings]
        if len(specs) > 1 and any(other.role == "embedding" for other in specs):
            # A table that serves as the head too lies as PyTorch's kernels do.
            return converting.converted(tensor, spec, "torch")
        if len(specs) > 1 and not _is_repeated(piece, tensor, specs):
            if source.is_tree and leaf_name(name) == "weight":
                layout = "torch"
            widths = list(map(converting.width_of, specs))
            tensor = converting.share_of(tensor, spec, layout, widths, piece.number)
        if source.is_tree:
            return from_tree(source, name, tensor, leaf, spec)

        if layout is None and is_matrix(spec):
            raise MisfitError("no glob of layout= matches it. End with '**'")
        values = converting.converted(tensor, spec, layout or "flax")
        # For a matrix of unknown use, only the shape can show that it is a kernel.
        is_layers = layout == "torch" and leaf_name(name) == "weight"
        is_reversed = values.ndim == 2 and values.shape == spec.weight.shape[::-1]
        if spec.role == "other" and not is_matrix(spec) and is_layers and is_reversed:
            values = values.transposed((1, 0))
        check_is_unambiguous(source, name, leaf, spec)
        return values


def _is_repeated(piece: TensorPiece, tensor: Lazy, specs: Sequence[Spec]) -> bool:
    """Whether a rename to a tuple repeats a tensor, as opposed to splitting it.

    `specs` describe the layers that get it. It is repeated if each of them has room for
    all of it, or if a numbered layer such as "layers.0" becomes other such layers.
    """
    sizes = {math.prod(spec.weight.shape) for spec in specs}
    if sizes == {math.prod(tensor.shape)}:
        return True
    old = split_numbers(piece.name)
    first, second = (split_numbers("/".join(path)) for path in piece.paths[:2])
    if first.texts != second.texts or len(first.numbers) != len(old.numbers):
        return False
    # In "w12", the digits are a part of the word.
    numbers = zip(first.texts, first.numbers, second.numbers, strict=False)
    return any(text[-1:] in "/_" for text, one, other in numbers if one != other)


def _stack(
    match: TensorMatch, layers: dict[StackPlace, Lazy], sizes: Shape
) -> tuple[Lazy, frozenset[int]]:
    """Stacks layers to these sizes. Also returns the indices of those left blank."""
    if len({layer.shape for layer in layers.values()}) > 1:
        raise MisfitError("the source's layers differ in their shapes")
    axes, places = match.stacking.axes, list(np.ndindex(sizes))
    first = next(iter(layers.values()), None)
    if first is None or max(axes) >= first.ndim + len(axes):
        raise MisfitError
    absent = {match.index_of(place) for place in places if place not in layers}
    if absent and absent & {match.index_of(place) for place in layers}:
        raise MisfitError(f"the source has only {len(layers)} of its {len(places)}")
    blank = filled(first.shape, first.dtype, 0)
    stack = stacked_along([layers.get(place, blank) for place in places], axes, sizes)
    return stack, frozenset(index for index in absent if index is not None)
