"""Source names: how they are renamed, and the spellings in which they are offered."""

import dataclasses
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

Run: TypeAlias = tuple[str, ...]  # whole segments of a name
Renames: TypeAlias = Mapping[Run, tuple[Run, ...]]  # to several runs: a split
Key: TypeAlias = tuple[str | int, ...]  # equal for blocks/3, blocks_3 and blocks3
Place: TypeAlias = tuple[int, ...]  # in a stack

# Stand for the layers that nn.MultiheadAttention holds in one tensor.
IN_PROJECTIONS = ("<query>", "<key>", "<value>")
CELL_TENSORS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")

_IN_RNN = re.compile(rf"({'|'.join(CELL_TENSORS)})_l(\d+)(_reverse)?")
_SUFFIX = re.compile(r"(.*?)_?(\d+|(?<=_)reverse)")


def run_of(name: str) -> Run:
    return tuple(filter(None, re.split(r"[./]", name)))


def glob_of(name: str) -> str:
    """Matches the name in each of the numbered blocks."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


@functools.lru_cache(maxsize=4096)
def _key_of_segment(segment: str) -> Key:
    found = _SUFFIX.fullmatch(segment)
    if found is None:
        return (segment,) if segment else ()
    last = int(found[2]) if found[2].isdecimal() else found[2]
    return (*_key_of_segment(found[1]), last)


def key_of(run: Run) -> Key:
    return tuple(token for segment in run for token in _key_of_segment(segment))


def renamed(run: Run, renames: Renames) -> list[Run]:
    """Left to right, the longest run first. A split gives several names."""
    options: list[tuple[Run, ...]] = []
    start = 0
    while start < len(run):
        stops = range(len(run), start, -1)
        stop = next((n for n in stops if run[start:n] in renames), start + 1)
        options.append(renames.get(run[start:stop], (run[start:stop],)))
        start = stop
    return [sum(runs, ()) for runs in itertools.product(*options)]


@dataclasses.dataclass(frozen=True)
class Offer:
    """A tensor, or one piece of a fused one, under one spelling of its name."""

    name: str
    spelling: Run  # before renaming
    pieces: tuple[Run, ...]  # after it
    piece: int = 0

    @property
    def run(self) -> Run:
        return self.pieces[self.piece]

    @property
    def siblings(self) -> list["Offer"]:
        return [dataclasses.replace(self, piece=n) for n in range(len(self.pieces))]


def _spellings(name: str, deep_rnns: set[Run]) -> list[Run]:
    """`rnn.bias_ih_l1_reverse` is also `rnn.1.reverse.bias_ih`."""
    *module, leaf = run = run_of(name) or ("",)
    if not (found := _IN_RNN.fullmatch(leaf)):
        return [run]
    rest = ("reverse", found[1]) if found[3] else (found[1],)
    numbered = [(*module, found[2], *rest), run]
    return numbered if run[:-1] in deep_rnns else [(*module, *rest), *numbered]


def _unpacked(run: Run) -> Iterator[tuple[Run, ...]]:
    """The layers that a tensor of nn.MultiheadAttention stands for."""
    module, leaf = run[:-1], "".join(run[-1:])
    if found := re.fullmatch("in_proj_(weight|bias)", leaf):
        yield tuple((*module, each, found[1]) for each in IN_PROJECTIONS)
        yield ((*module, "in_proj", found[1]),)
    elif found := re.fullmatch("([qkv])_proj_weight", leaf):
        yield ((*module, IN_PROJECTIONS["qkv".index(found[1])], "weight"),)
    yield (run,)


def offers_of(names: Iterable[str], renames: Renames) -> dict[str, list[Offer]]:
    """Each tensor's offers. The first is the one that messages speak of."""
    runs = {name: run_of(name) for name in names}
    deep_rnns = {
        run[:-1]
        for run in runs.values()
        if run and (found := _IN_RNN.fullmatch(run[-1])) and int(found[2])
    }
    offers: dict[str, list[Offer]] = {name: [] for name in runs}
    for name, own in offers.items():
        for spelling in _spellings(name, deep_rnns):
            results = renamed(spelling, renames)
            ways = _unpacked(results[0]) if len(results) == 1 else [tuple(results)]
            for pieces in ways:
                own += Offer(name, spelling, pieces).siblings
    return offers


class Catalogue:
    """Finds offers by their keys, also with some numbers taken as places in a stack."""

    def __init__(self, offers: Iterable[Offer]) -> None:
        self._offers = [(key_of(each.run), each) for each in offers]
        self._indices: dict[int, dict[Key, dict[Place, dict[Place, list[Offer]]]]] = {}

    def find(self, key: Key, depth: int) -> dict[Place, list[Offer]]:
        """The offers whose keys are this one with `depth` numbers more."""
        if depth not in self._indices:
            self._indices[depth] = self._index(depth)
        by_position = self._indices[depth].get(key)
        # In stages.1.0, a scanned stages/1 takes the 0: its own numbers come first.
        return by_position[max(by_position)] if by_position else {}

    def _index(self, depth: int) -> dict[Key, dict[Place, dict[Place, list[Offer]]]]:
        index: dict[Key, dict[Place, dict[Place, list[Offer]]]] = defaultdict(dict)
        for key, offer in self._offers:
            numbers = [n for n, token in enumerate(key) if isinstance(token, int)]
            for taken in itertools.combinations(numbers, depth):
                rest = tuple(token for n, token in enumerate(key) if n not in taken)
                place = tuple(int(key[n]) for n in taken)
                index[rest].setdefault(taken, {}).setdefault(place, []).append(offer)
        return index
