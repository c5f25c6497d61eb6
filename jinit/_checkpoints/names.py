"""The names of a source's tensors: renamed, respelled, and looked up.

A name is cut into *segments* at its dots and slashes. Names are compared by their
*keys*, which hold only their words and numbers: `blocks/3`, `blocks_3` and `blocks3`
all have the key ("blocks", 3).

A tensor may have several spellings, and a rename may split it among several leaves.
Each of these readings is a `TensorPiece`, and it is pieces that are matched to leaves.
"""

import dataclasses
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeAlias

from jinit._display.folding import split_numbers

Segments: TypeAlias = tuple[str, ...]  # a name, cut at its dots and slashes
Renames: TypeAlias = Mapping[Segments, tuple[Segments, ...]]
NameKey: TypeAlias = tuple[str | int, ...]
StackPlace: TypeAlias = tuple[int, ...]  # an index for each axis of a stack

# These stand for the layers that nn.MultiheadAttention holds in one tensor.
_IN_PROJECTIONS = {"q": "<query>", "k": "<key>", "v": "<value>"}
_IN_PYTORCH_RNN = re.compile(r"((?:weight|bias)_[ih]h)_l(\d+)(_reverse)?")
# What Linen calls a scanned `Block`, and the module that Haiku puts around a stack.
_STACK_WRAPPER = re.compile(r"(?:Scan|Vmap)(?:Checkpoint)?(\w+)_0|__layer_stack\w+")


def segments_of(name: str) -> Segments:
    """Cuts a name at its dots and slashes."""
    return tuple(filter(None, re.split(r"[./]", name)))


def leaf_name(name: str) -> str:
    """The last segment of a tensor's name or a leaf's path."""
    return re.split(r"[./]", name)[-1]


@functools.lru_cache(maxsize=4096)
def _key_of_segment(segment: str) -> NameKey:
    """The words and numbers of one segment: ("fc", 1) for "fc_1"."""
    texts, numbers = split_numbers(segment.replace("_reverse", "/reverse"))
    key: list[str | int] = []
    for text, number in itertools.zip_longest(texts, numbers):
        key += segments_of(text.strip("_"))
        if number is not None:
            key.append(number)
    return tuple(key)


def key_of(path: Segments) -> NameKey:
    """The words and the numbers of a name, however they are separated."""
    return tuple(itertools.chain.from_iterable(map(_key_of_segment, path)))


def without_numbers(
    key: NameKey, count: int
) -> Iterator[tuple[NameKey, StackPlace, NameKey]]:
    """Yields each way to take `count` numbers out of a key.

    A way is the rest of the key, the numbers, and the positions that they had. Later
    numbers go first: in stages.1.0, a stack named stages/1 takes the 0.
    """
    positions = [n for n, token in enumerate(key) if isinstance(token, int)]
    for taken in reversed(list(itertools.combinations(positions, count))):
        rest = tuple(token for n, token in enumerate(key) if n not in taken)
        yield rest, tuple(int(key[n]) for n in taken), taken


class Spellings:
    """How other libraries would write the paths of one model.

    Args:
        paths: All of the model's paths.
        may_have_name: Whether a first segment that all paths share may be the model's
            own name, as in Haiku. The 0 of `(model, state)` always counts as one.

    Attributes:
        model_name: That first segment, which other libraries leave out, or ().
    """

    def __init__(self, paths: Collection[Segments], may_have_name: bool) -> None:
        self._modules: set[Segments] = set()
        for path in paths:
            self._modules.update(path[:length] for length in range(len(path)))
        # The slots of Equinox's `State` have only numbers.
        named = [path for path in paths if not "".join(path).isdecimal()]
        starts = {path[:1] for path in named}
        is_name = may_have_name and all(len(path) > 2 for path in named)
        self.model_name: Segments = ()
        if len(starts) == 1 and (is_name or starts == {("0",)}):
            self.model_name = starts.pop()

    def of(self, path: Segments) -> list[Segments]:
        """The path's spellings. The first is the path, with the _0 that Haiku omits."""
        options = [self._of_segment(path[:n], name) for n, name in enumerate(path)]
        spellings = [tuple(filter(None, way)) for way in itertools.product(*options)]
        if self.model_name and path[:1] == self.model_name:
            spellings += [spelling[1:] for spelling in spellings]
        return spellings

    def _of_segment(self, parent: Segments, segment: str) -> list[str]:
        """The spellings of one segment. With "", it may be left out."""
        wrapper = _STACK_WRAPPER.fullmatch(segment)
        if wrapper:
            return [segment, wrapper[1] or ""]
        # Haiku numbers all of its like modules but the first.
        first, second = (*parent, f"{segment}_0"), (*parent, f"{segment}_1")
        if second in self._modules and first not in self._modules:
            return [first[-1], segment]
        return [segment]


def _runs_in(names: Iterable[str]) -> set[Segments]:
    """Every run of neighbouring segments in these names."""
    runs = set()
    for path in map(segments_of, names):
        for start, stop in itertools.combinations(range(len(path) + 1), 2):
            runs.add(path[start:stop])
    return runs


def with_numbered_forms(renames: Renames, names: Iterable[str]) -> Renames:
    """Rewrites the renames that spell a number otherwise than these names do.

    So "Block" and "Block.3" can both rename Block_3, if no name has them as they are.
    """
    if not renames:
        return renames
    runs, extended = _runs_in(names), dict(renames)
    # A name without its number: "Block" for Block_3, which keeps the 3.
    for run in runs:
        stem, _, number = run[-1].rpartition("_")
        old = (*run[:-1], stem)
        if number.isdecimal() and old in renames and old not in runs:
            extended.setdefault(run, tuple((*new, number) for new in renames[old]))
            extended.pop(old, None)
    # The same words and numbers, separated otherwise.
    absent = {key_of(old): old for old in renames if old not in runs}
    for run in runs - renames.keys():
        respelled = absent.get(key_of(run))
        if respelled is not None:
            extended[run] = renames[respelled]
            extended.pop(respelled, None)
    return extended


def idle_renames(renames: Collection[Segments], names: Iterable[str]) -> list[str]:
    """The renames that change none of these names."""
    runs = _runs_in(names) if renames else set()
    return [".".join(old) for old in renames if old not in runs]


def _renamed(path: Segments, renames: Renames) -> list[Segments]:
    """The new paths of a tensor: one, or several if a rename gives a tuple.

    Renames apply from left to right, and the longest run of segments comes first.
    """
    options: list[tuple[Segments, ...]] = []
    start = 0
    while start < len(path):
        stops = range(len(path), start, -1)
        stop = next((n for n in stops if path[start:n] in renames), start + 1)
        options.append(renames.get(path[start:stop], (path[start:stop],)))
        start = stop
    return [sum(runs, ()) for runs in itertools.product(*options)]


@dataclasses.dataclass(frozen=True)
class TensorPiece:
    """A tensor under one spelling of its name, or a piece of it.

    Attributes:
        name: The tensor's name in the source.
        paths: What the tensor is renamed to. Several paths split it, or repeat it.
        number: Which of those paths is this piece's.
        layer: If the tensor is a stack and our layers are separate leaves, the layer
            that this piece is.
    """

    name: str
    paths: tuple[Segments, ...]
    number: int = 0
    layer: StackPlace = ()

    @property
    def path(self) -> Segments:
        return self.paths[self.number]

    @property
    def siblings(self) -> list["TensorPiece"]:
        """All the pieces that the same renaming makes, this one included."""
        return [dataclasses.replace(self, number=n) for n in range(len(self.paths))]


def _rnn_spellings(path: Segments, deep_rnns: Collection[Segments]) -> list[Segments]:
    """The spellings of a name. `rnn.bias_ih_l1_reverse` is `rnn.1.reverse.bias_ih`.

    Unless its module is one of `deep_rnns`, the layer's number may be left out too.
    """
    in_rnn = _IN_PYTORCH_RNN.fullmatch("".join(path[-1:]))
    if in_rnn is None:
        return [path]
    module, (tensor, number, reverse) = path[:-1], in_rnn.groups()
    rest = ("reverse", tensor) if reverse else (tensor,)
    spellings = [(*module, number, *rest), path]
    if module in deep_rnns:
        return spellings
    return [(*module, *rest), *spellings]


def _plain_paths(path: Segments) -> Iterator[tuple[Segments, ...]]:
    """Yields the paths that plain layers would have for a library's special name.

    A tuple of several paths splits the tensor, as `in_proj_weight` is q, k and v.
    """
    module, leaf = path[:-1], "".join(path[-1:])
    if leaf in ("in_proj_weight", "in_proj_bias"):
        leaf = leaf.removeprefix("in_proj_")
        yield tuple((*module, layer, leaf) for layer in _IN_PROJECTIONS.values())
        yield ((*module, "in_proj", leaf),)
    elif re.fullmatch("[qkv]_proj_weight", leaf):
        yield ((*module, _IN_PROJECTIONS[leaf[0]], "weight"),)
    elif path[-2:] in (("mean_ema", "average"), ("var_ema", "average")):
        yield ((*path[:-2], path[-2].removesuffix("_ema")),)


def pieces_of(names: Iterable[str], renames: Renames) -> dict[str, list[TensorPiece]]:
    """For each tensor, its pieces under each spelling of its new name."""
    paths = {name: segments_of(name) for name in names}
    second_layers = [name for name in paths if name.endswith(("_ih_l1", "_hh_l1"))]
    deep_rnns = {paths[name][:-1] for name in second_layers}

    new_names: list[tuple[str, list[Segments]]] = []
    for name, path in paths.items():
        for spelling in _rnn_spellings(path, deep_rnns):
            new_names.append((name, _renamed(spelling, renames)))
    spellings = Spellings([new[0] for _, new in new_names], may_have_name=False)

    pieces: dict[str, list[TensorPiece]] = {name: [] for name in paths}
    for name, new_paths in new_names:
        if len(new_paths) > 1:
            pieces[name] += TensorPiece(name, tuple(new_paths)).siblings
            continue
        for path in spellings.of(new_paths[0]):
            pieces[name].append(TensorPiece(name, (path,)))
            for plain_paths in _plain_paths(path):
                pieces[name] += TensorPiece(name, plain_paths).siblings
    return pieces


_PiecesByPlace: TypeAlias = dict[StackPlace, list[TensorPiece]]


class PieceIndex:
    """Finds pieces by their keys, also with some numbers taken as places in a stack."""

    def __init__(self, pieces: Iterable[TensorPiece]) -> None:
        self._pieces = [(key_of(piece.path), piece) for piece in pieces]
        # By depth, then by the rest of a key, then by where the numbers stood in it.
        self._indexes: dict[int, dict[NameKey, dict[NameKey, _PiecesByPlace]]] = {}

    def find(self, key: NameKey, depth: int) -> _PiecesByPlace:
        """The pieces whose keys are this one with `depth` numbers more, by those.

        At depth 1, the key of `layers/bias` finds `layers.3.bias` under (3,).
        """
        if depth not in self._indexes:
            self._add_index(depth)
        by_positions = self._indexes[depth].get(key)
        # If the extra numbers could stand in several positions, the last ones count.
        return by_positions[max(by_positions)] if by_positions else {}

    def _add_index(self, depth: int) -> None:
        index = self._indexes[depth] = defaultdict(dict)
        for key, piece in self._pieces:
            for rest, place, positions in without_numbers(key, depth):
                by_place = index[rest].setdefault(positions, {})
                by_place.setdefault(place, []).append(piece)
