"""A model beside its base: which layer is which, and how much each has grown."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from jinit._core.errors import is_integer
from jinit._core.geometry import Shape
from jinit._model.reading import parameter_shapes
from jinit._model.tree import Tree
from jinit._params.param import Param, context_of, spec_of, stack_axes_of

_NUMBER = re.compile(r"[/_.-]?(\d+)")


def base_shapes(base: object) -> dict[str, Shape]:
    """Paths and shapes from a model, its tree, `describe`'s result, or such a dict."""
    if isinstance(base, Mapping) and base:
        shapes = {
            path: each.shape if isinstance(each, Param) else each
            for path, each in base.items()
        }
        if all(
            isinstance(s, list | tuple) and all(map(is_integer, s))
            for s in shapes.values()
        ):
            return {str(path): tuple(shape) for path, shape in shapes.items()}
    if found := parameter_shapes(Tree(base)):
        return found
    raise TypeError(
        f"base, a {type(base).__name__}, holds no parameters. Pass the narrow model's "
        "variables, the model itself if it holds them, or jinit.describe(model, x)."
    )


def is_read(leaves: Mapping[str, Param]) -> bool:
    """Whether the model's computation was."""
    return any(map(context_of, leaves.values()))


def family_of(path: str) -> str:
    """The path without its numbers."""
    return _NUMBER.sub("", path).lstrip("/")


def _numbers(path: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(path)))


def families(paths: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for path in sorted(paths, key=_numbers):
        found[family_of(path)].append(path)
    return dict(found)


def _namesakes(ours: list[str], theirs: list[str]) -> list[tuple[list[str], list[str]]]:
    """Splits a family by the numbers that are no depth, as those of fc1 and fc2."""
    numbers = {path: _numbers(path) for path in (*ours, *theirs)}
    fixed = [
        place
        for place in range(-min(map(len, numbers.values())), 0)
        if {numbers[p][place] for p in ours} == {numbers[p][place] for p in theirs}
    ]
    groups: dict[Shape, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, paths in enumerate((ours, theirs)):
        for path in paths:
            groups[tuple(numbers[path][place] for place in fixed)][side].append(path)
    return list(groups.values()) if all(map(all, groups.values())) else [(ours, theirs)]


def _shortened(shapes: Sequence[Shape], length: int) -> list[int] | None:
    """Each layer's place once a run that repeats the layers before it is cut out."""
    extra = len(shapes) - length
    periods = [period for period in range(1, extra + 1) if extra % period == 0]
    for period in periods:
        for start in range(length, period - 1, -1):
            run = range(start, start + extra)
            if all(shapes[n] == shapes[n - period] for n in run):
                repeats = [start - period + n % period for n in range(extra)]
                return [*range(start), *repeats, *range(start, length)]
    return None


def _aligned(ours: Sequence[Shape], theirs: Sequence[Shape]) -> list[int] | None:
    """For each of our numbered layers, the place of its like among theirs.

    Numbers alone would mislead: Dense_3 may be one model's head, and hidden in another.
    """
    places: list[int] | None = None
    if len(ours) == len(theirs):
        return list(range(len(ours)))
    if len(ours) > len(theirs):
        places = _shortened(ours, len(theirs))
    elif shortened := _shortened(theirs, len(ours)):
        places = [shortened.index(place) for place in range(len(ours))]
    our_kinds, their_kinds = list(dict.fromkeys(ours)), list(dict.fromkeys(theirs))
    if places:
        pairs = {(ours[n], theirs[place]) for n, place in enumerate(places)}
        if len(pairs) == max(len(our_kinds), len(their_kinds)):
            return places
    if len(our_kinds) == len(their_kinds):  # several stages have grown
        return [theirs.index(their_kinds[our_kinds.index(shape)]) for shape in ours]
    return None


@dataclasses.dataclass(frozen=True)
class Growth:
    """One leaf in the base and in the model. `param` may describe either."""

    param: Param
    narrow: Shape
    wide: Shape

    def along(self, axes: Iterable[int] | None) -> float:
        own = list(axes or ())
        narrow = math.prod(self.narrow[axis] for axis in own)
        return math.prod(self.wide[axis] for axis in own) / narrow if narrow else 1.0

    @property
    def axes(self) -> list[int]:
        """Those along which one layer has changed its size."""
        own = (n for n in range(len(self.wide)) if n not in self.param.batch_axis)
        return [axis for axis in own if self.wide[axis] != self.narrow[axis]]

    @property
    def outputs(self) -> float:
        return self.along(self.param.out_axis)

    def inputs(self, role: str) -> float:
        """m, for the parts with this role. That of a table is its width's."""
        if role == "embedding":
            return self.outputs
        if not spec_of(self.param).rows:
            return self.along(self.param.in_axis)
        # This LSTM holds the rows for its input and its state in one matrix.
        narrow, wide = (
            columns // 4 if role == "recurrent_kernel" else rows - columns // 4
            for *_, rows, columns in (self.narrow, self.wide)
        )
        return wide / narrow

    @property
    def is_readout(self) -> bool:
        """A last kernel whose outputs grow as its inputs do gives features instead."""
        if self.param.role == "embedding":
            return self.param.head
        return self.param.head and not 1 != self.outputs == self.inputs("kernel")


class Pairing:
    """Finds each of a model's leaves in a base of any width and depth."""

    def __init__(self, leaves: Mapping[str, Param], base: Mapping[str, Shape]) -> None:
        self.leaves, self.base = leaves, base
        self.partners: dict[str, str] = {}
        self._families = families(base)
        for name, paths in families(leaves).items():
            if name not in self._families:
                continue
            for ours, theirs in _namesakes(paths, self._families[name]):
                shapes = [leaves[path].shape for path in ours]
                if places := _aligned(shapes, [base[path] for path in theirs]):
                    partners = [theirs[place] for place in places]
                    self.partners.update(zip(ours, partners, strict=True))
                else:
                    self.partners |= {path: path for path in ours if path in base}

    def growth(self, path: str) -> Growth:
        leaf, partner = self.leaves[path], self.partners.get(path)
        found = "has no such parameter"
        if partner is not None:
            narrow, stack = list(self.base[partner]), stack_axes_of(leaf)
            if len(narrow) == len(leaf.shape) - len(stack):  # the base is looped
                for axis in stack:
                    narrow.insert(axis, 1)
            if len(narrow) == len(leaf.shape):
                return Growth(leaf, tuple(narrow), leaf.shape)
            if partner == path:
                found = f"has shape {self.base[path]} there"
            else:
                found += f", only {partner!r} of shape {self.base[partner]}"
        elif namesakes := self._families.get(family_of(path)):
            found += f", and it is unclear which of {namesakes[:4]} is its like"
        raise ValueError(
            f"The base model {found}. It must be the same model, only narrower or "
            "shallower."
        )
