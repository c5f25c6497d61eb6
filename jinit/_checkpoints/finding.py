"""Which of a checkpoint's tensors belong to each leaf. Only names are compared."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from jinit._checkpoints.cells import CellLeaf
from jinit._checkpoints.checkpoint import Checkpoint
from jinit._checkpoints.converting import layer_of
from jinit._checkpoints.names import Catalogue, Offer, Place, Run, key_of, offers_of
from jinit._checkpoints.resizing import stored_axes
from jinit._checkpoints.targets import Names, Target
from jinit._core.geometry import Geometry, Shape, without_axes
from jinit._frameworks.conventions import running_statistic
from jinit._params import stock
from jinit._params.param import Param, spec_of, stack_axes_of, stack_sizes
from jinit._params.spec import Spec, split

Layers: TypeAlias = Mapping[Place, Offer]  # at the place () if it has no number


@dataclasses.dataclass(frozen=True)
class Stacking:
    """One way to see a leaf as layers, each of which is a tensor of the source."""

    axes: Shape
    layer: Spec


@dataclasses.dataclass(frozen=True)
class Match:
    """The tensors for one leaf: one, a cell's, or one for each fused projection."""

    view: Param
    stacking: Stacking
    inputs: Sequence[Layers]
    cell: CellLeaf | None = None

    @property
    def specs(self) -> list[Spec]:
        """What each input becomes."""
        if self.cell is None and len(self.inputs) > 1:
            return split(self.stacking.layer)
        return [self.stacking.layer] * len(self.inputs)

    @property
    def places(self) -> list[Place]:
        """Those that the source has in full, and that our stack has room for."""
        sizes = [self.view.shape[axis] for axis in self.stacking.axes]
        shared = set.intersection(*map(set, self.inputs))
        return sorted(p for p in shared if all(map(int.__lt__, p, sizes)))

    def index_of(self, place: Place) -> int | None:
        """The `Param.index` of the layer in which a place lies."""
        stack = stack_axes_of(self.view)
        if not stack or not place:
            return None
        numbers = dict(zip(self.stacking.axes, place, strict=True))
        own = [numbers[axis] for axis in stack]
        return int(np.ravel_multi_index(own, stack_sizes(self.view)))

    @property
    def offers(self) -> Iterator[Offer]:
        return (offer for layers in self.inputs for offer in layers.values())


def _numbered(view: Param, numbered: Shape) -> Stacking:
    """The leaf with these axes of its layer numbered too, as experts are."""
    spec = spec_of(view)

    def own(axes: Shape | None) -> Shape:
        kept = (axis for axis in axes or () if axis not in numbered)
        return tuple(axis - sum(n < axis for n in numbered) for axis in kept)

    weight, fused = spec.weight, spec.fused
    shape = without_axes(weight.shape, numbered)
    inner = Geometry(shape, own(weight.in_axes), own(weight.out_axes), groups=1)
    if fused is not None:
        axis = own((fused.axis,))
        fused = dataclasses.replace(fused, axis=axis[0]) if axis else None
    axes = sorted((*stack_axes_of(view), *stored_axes(view, numbered)))
    return Stacking(tuple(axes), dataclasses.replace(spec, weight=inner, fused=fused))


def stackings(view: Param) -> Iterator[Stacking]:
    spec, axes = layer_of(view), stack_axes_of(view)
    weight, is_guess = spec.weight, spec.inferred or spec.role == "other"
    yield Stacking(axes, spec)
    if weight.batch_axes:
        yield _numbered(view, weight.batch_axes)
    if weight.out_axes and weight.out_axes[1:]:
        yield _numbered(view, (*weight.batch_axes, weight.out_axes[0]))
    elif is_guess and not axes and view.shape[1:] and spec.role != "embedding":
        shape = view.shape[1:]
        weight = stock.plain(shape)
        if spec.role == "kernel" and len(shape) > 1:
            weight = stock.by_name(view.path, shape)
        yield Stacking((0,), Spec(spec.layer, spec.role, weight))


def _as_tied(match: Match, target: Target) -> Match:
    """A head that is tied to a table is stored as that table."""
    table = next((view for view in target.views if view.role == "embedding"), None)
    if table is None or table is match.view:
        return match
    return dataclasses.replace(match, view=table, stacking=next(stackings(table)))


class Finder:
    def __init__(
        self, source: Checkpoint, targets: Sequence[Target], root: str
    ) -> None:
        self.names = Names(targets, root)
        self.offers = offers_of(source.tensors, source.renames)
        self._source = source
        self._catalogue = Catalogue(o for own in self.offers.values() for o in own)
        self._taken: set[Offer] = set()
        self.matches: dict[Target, list[Match]] = {each: [] for each in targets}
        views = [(t, v) for t in targets for v in t.views if self.names.covers(v)]
        # The same path beats a name that only fits, whichever leaf comes first.
        same = [self._same_path(view) for _, view in views]
        for (target, view), found in zip(views, same, strict=True):
            if match := found or self._match(view):
                self.matches[target].append(_as_tied(match, target))

    def _same_path(self, view: Param) -> Match | None:
        run = self.names.spellings(view.path)[0]
        offers = self._catalogue.find(key_of(run), 0).get((), [])
        offer = next((each for each in offers if each.run == run), None)
        if offer is None or spec_of(view).cell:
            return None
        self._taken.add(offer)
        return Match(view, next(stackings(view)), [{(): offer}])

    def _match(self, view: Param) -> Match | None:
        names = self.names
        for stacking in stackings(view):
            if stacking.layer.cell:
                cell = names.cell_leaf(view)
                wanted = [
                    [(*c, name) for c in names.cells(view)] for name in cell.tensors
                ]
                # A cell's leaves share its tensors, so they take none.
                if inputs := self._all(wanted, view, stacking):
                    return Match(view, stacking, inputs, cell)
            ways = [[names.tensors(view)]]
            if fused := stacking.layer.fused:
                labels = enumerate(fused.labels)
                ways.append([names.shares(view, *each) for each in labels])
            for wanted in ways:
                if inputs := self._all(wanted, view, stacking):
                    match = Match(view, stacking, inputs)
                    # Haiku keeps a running mean twice.
                    if not running_statistic(view.path):
                        self._taken.update(match.offers)
                    return match
        return None

    def _all(
        self, wanted: Sequence[Iterable[Run]], view: Param, stacking: Stacking
    ) -> list[Layers]:
        inputs = [self._first(runs, view, stacking) for runs in wanted]
        return inputs if all(inputs) else []

    def _first(self, runs: Iterable[Run], view: Param, stacking: Stacking) -> Layers:
        is_own_stack = stacking.axes == stack_axes_of(view)
        depths = {len(stacking.axes), *([0] if is_own_stack else [])}
        for run in runs:
            for depth in sorted(depths):
                layers: dict[Place, Offer] = {}
                for place, offers in self._catalogue.find(key_of(run), depth).items():
                    if free := [each for each in offers if each not in self._taken]:
                        layers[place] = free[0]
                if layers and (is_own_stack or self._fills(layers, view, stacking)):
                    return layers
        return {}

    def _fills(self, layers: Layers, view: Param, stacking: Stacking) -> bool:
        """Where only the source's numbers say that it is a stack, they must fit."""
        if stacking.axes == view.batch_axis:
            return True
        places = np.ndindex(*(view.shape[axis] for axis in stacking.axes))
        ranks = {self._source.tensors[each.name].ndim for each in layers.values()}
        return layers.keys() >= {*places} and max(ranks) < len(view.shape)
