"""The draws for all the copies of one plan.

Rules claim a leaf part by part, such as layer by layer or gate by gate. But a source is
fitted to the whole leaf, once, and each part's `Copy` is a cut of that.

When the parts' draws are joined into the leaf's, joining those cuts again would cost a
copy in memory. So the planner takes them out with `without_copies`, joins the rest, and
lays the whole fitted source over the result with `with_copies`.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jinit._checkpoints.binding import SourceBinding
from jinit._checkpoints.checkpoint import LAYOUTS, Checkpoint
from jinit._checkpoints.converting import MisfitError
from jinit._checkpoints.copying import Copy, CopyFrom
from jinit._checkpoints.lazy import Computed, Lazy, stacked_along
from jinit._checkpoints.leftovers import Leftovers
from jinit._checkpoints.resizing import adapted, check_is_no_grid
from jinit._checkpoints.targets import Target
from jinit._core.distributions import Constant, Keep
from jinit._core.draws import Draw
from jinit._params.param import Param, spec_of, stack_sizes
from jinit._params.spec import positions
from jinit._random.precision import kind_of
from jinit._rules.matching import Claim


@dataclasses.dataclass(frozen=True, eq=False)
class _FittedLeaf:
    """A source's values at the very shape of a leaf."""

    values: Lazy
    mask: Lazy | None  # False where `grow` has to draw
    absent: frozenset[int]  # the layers of a stack that the source lacks
    names: dict[int | None, list[str]]  # of the tensors, by layer, or all under None


def _part_of(values: Lazy, leaf: Param, part: Param) -> Lazy:
    """The entries of a leaf's values that belong to one of its parts."""
    if part.index is not None:
        place = np.unravel_index(part.index, stack_sizes(leaf))
        values = values.layer(leaf.stack_axis, list(map(int, place)))
    if values.shape == part.shape:
        return values
    index = positions(spec_of(part))
    if not all(isinstance(span, slice) for span in index):
        return Computed(part.shape, values.dtype, (values,), operator.itemgetter(index))
    for axis, span in enumerate(index):
        assert isinstance(span, slice)
        values = values.cut(axis, span.start, span.stop)
    return values


def _mask_of(leaf: Param, parts: Sequence[Param]) -> Lazy:
    """A mask of the leaf's shape that is True within these parts."""
    shape, sizes = spec_of(leaf).weight.shape, stack_sizes(leaf)

    def mask_of_layer(index: int) -> np.ndarray:
        mask = np.zeros(shape, bool)
        for part in parts:
            if part.index in (None, index):
                mask[positions(spec_of(part))] = True
        return mask

    layers = [
        Computed(shape, np.dtype(bool), (), functools.partial(mask_of_layer, index))
        for index in range(math.prod(sizes))
    ]
    return stacked_along(layers, leaf.stack_axis, sizes)


def _both(first: Lazy | None, second: Lazy) -> Lazy:
    """True where both masks are. A mask of None is True everywhere."""
    if first is None:
        return second
    return Computed(first.shape, first.dtype, (first, second), operator.and_, True)


def _fitting_layout(binding: SourceBinding, target: Target) -> str | None:
    """A layout in which the leaf's tensors would have its very shape, if any."""
    if binding.source.is_tree:
        return None
    for layout in LAYOUTS:
        try:
            source = binding.values_for(target, layout)
        except MisfitError:
            continue
        if source is not None and source.values.shape == target.leaf.shape:
            return layout
    return None


class Copier:
    """Makes the draws of one plan's copies, and gathers what doesn't fit."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = targets
        self._leftovers: dict[Checkpoint, Leftovers] = {}
        self._fitted: dict[object, _FittedLeaf | None] = {}
        self._origins: dict[Draw, _FittedLeaf] = {}  # of each part's copy
        self._claimed_names: dict[Claim, tuple[str, ...]] = {}

    def _leftovers_of(self, source: Checkpoint) -> Leftovers:
        if source not in self._leftovers:
            self._leftovers[source] = Leftovers(source, self._targets)
        return self._leftovers[source]

    def _fit(
        self, action: CopyFrom, target: Target, binding: SourceBinding
    ) -> _FittedLeaf | None:
        """The source's values at the leaf's shape, or None if it has none for it."""
        leaf, source = target.leaf, binding.values_for(target)
        if source is None:
            return None
        values = source.values
        if kind_of(values.dtype) != kind_of(leaf.dtype):
            raise MisfitError(f"it is {values.dtype}, and ours is {leaf.dtype}")
        if values.shape != leaf.shape:
            # No growing or slicing may hide a wrong layout.
            if _fitting_layout(binding, target):
                raise MisfitError
            if action.resize != "grid":
                check_is_no_grid(values, leaf, (other.leaf for other in self._targets))
        if source.head_size is None:
            source = dataclasses.replace(source, head_size=action.head_size)
        grow, resize = action.grow, action.resize
        values, mask = adapted(source, leaf, grow, resize, binding.head_size)
        return _FittedLeaf(values, mask, source.absent, binding.names_of(target))

    def _fitted_to(
        self, action: CopyFrom, claim: Claim, target: Target
    ) -> _FittedLeaf | None:
        """Calls `_fit` once for a leaf. If that fails, notes why and returns None."""
        root = action.root(claim)
        # Which initializer grows it makes no difference to the fit.
        growth = action.grow if isinstance(action.grow, str) else bool(action.grow)
        key = (target, action.source, root, growth, action.resize, action.head_size)
        if key in self._fitted:
            return self._fitted[key]
        leftovers = self._leftovers_of(action.source)
        leftovers.may_be_deeper |= action.resize == "slice"
        binding = leftovers.binding(root)
        try:
            self._fitted[key] = self._fit(action, target, binding)
            if self._fitted[key] is None:
                leftovers.note_missing(target, root)
        except MisfitError as error:
            names = list(itertools.chain(*binding.names_of(target).values()))
            problem = str(error) or _shapes_differ(binding, target, names)
            leftovers.misfits[target] = (names, problem)
        return self._fitted.setdefault(key, None)

    def lacks(self, action: CopyFrom, claim: Claim, target: Target) -> bool:
        """Whether the source leaves entries of the claimed part for `grow` to draw."""
        fitted = self._fitted_to(action, claim, target)
        if fitted is None:
            return False
        return fitted.mask is not None or claim.part.index in fitted.absent

    def copy_part(
        self, action: CopyFrom, claim: Claim, target: Target, growth: Draw | None
    ) -> Draw:
        """The draw that copies the claimed part, and takes what it lacks from `growth`.

        A part that can't be copied stays, and `check` reports it.
        """
        leaf, part = target.leaf, claim.part
        leftovers = self._leftovers_of(action.source)
        leftovers.note_copy(claim)
        fitted = self._fitted_to(action, claim, target)
        if fitted is None:
            return Keep()
        if part.index is not None and part.index in fitted.absent:
            if growth is None:
                leftovers.missing_layers[target].add(part.index)
            return growth or Keep()

        in_part = tuple(fitted.names.get(part.index) or fitted.names.get(None, ()))
        if not action.source.is_tree or in_part != (part.path,):
            self._claimed_names[claim] = in_part
        mask = None if fitted.mask is None else _part_of(fitted.mask, leaf, part)
        draw = Copy(_part_of(fitted.values, leaf, part), mask, growth)
        self._origins[draw] = fitted
        return draw

    def without_copies(self, draws: Sequence[Draw]) -> list[Draw]:
        """The draws of a leaf's parts, with each `Copy` swapped for what it grows."""
        remaining = list(draws)
        for number, draw in enumerate(draws):
            if isinstance(draw, Copy):
                remaining[number] = draw.rest or Constant(0)  # which the copy will hide
        return remaining

    def with_copies(self, drawn: Draw, draws: Sequence[Draw], target: Target) -> Draw:
        """Lays each `Copy` among the parts' `draws` over the whole leaf's `drawn`."""
        copied_parts = defaultdict(list)
        for claim, draw in zip(target.claims, draws, strict=True):
            if isinstance(draw, Copy):
                copied_parts[self._origins[draw]].append(claim.part)
        for fitted, parts in copied_parts.items():
            mask = fitted.mask
            if len(parts) < len(draws):
                mask = _both(mask, _mask_of(target.leaf, parts))
            if mask is None:
                return Copy(fitted.values)
            drawn = Copy(fitted.values, mask, drawn)
        return drawn

    def tensor_names(self, claim: Claim) -> tuple[str, ...]:
        """The names of a part's tensors. () if a tree has it under the same path."""
        return self._claimed_names.get(claim, ())

    def check(self) -> None:
        """Raises one error for all that the sources lack, or have left over."""
        errors = dict.fromkeys(map(Leftovers.error, self._leftovers.values()))
        if any(errors):
            raise ValueError("\n\n".join(filter(None, errors)))


def _shapes_differ(binding: SourceBinding, target: Target, names: Sequence[str]) -> str:
    """Says that the tensors with these names have another shape than the leaf."""
    shapes = dict.fromkeys(binding.source.plain_tensors[name].shape for name in names)
    theirs = " and ".join(map(str, shapes))
    problem = f"{target.leaf.shape} here, {theirs} in the source"
    layout = _fitting_layout(binding, target)
    return f"{problem}. It fits only as layout={layout!r}" if layout else problem
