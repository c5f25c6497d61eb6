"""The draws for all the copies of one plan."""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jinit._checkpoints.accounts import CheckpointAccount, TreeAccount
from jinit._checkpoints.adapting import Adapted, adapted
from jinit._checkpoints.checkpoint import Checkpoint
from jinit._checkpoints.converting import MisfitError
from jinit._checkpoints.copying import Copy, CopyFrom
from jinit._checkpoints.lazy import Computed, Lazy, stacked
from jinit._checkpoints.resizing import looks_like_a_grid
from jinit._checkpoints.targets import Target
from jinit._core.distributions import Constant, Keep
from jinit._core.draws import Draw
from jinit._display.warnings import warn
from jinit._params.param import Param, spec_of, stack_axes_of, stack_sizes
from jinit._params.spec import positions
from jinit._random.precision import kind_of
from jinit._rules.matching import Claim

_UNSEEN = Constant(0)  # under a copied part


def _part_of(values: Lazy, leaf: Param, part: Param) -> Lazy:
    if part.index is not None:
        place = np.unravel_index(part.index, stack_sizes(leaf))
        for axis, position in zip(stack_axes_of(leaf), place, strict=True):
            values = values.cut(axis, int(position), int(position) + 1)
        values = values.reshaped(spec_of(leaf).weight.shape)
    if values.shape == part.shape:
        return values
    index = positions(spec_of(part))
    if not all(isinstance(each, slice) for each in index):
        return Computed(part.shape, values.dtype, (values,), lambda each: each[index])
    for axis, span in enumerate(index):
        assert isinstance(span, slice)
        values = values.cut(axis, span.start, span.stop)
    return values


def _mask_of(leaf: Param, parts: Sequence[Param]) -> Lazy:
    """True within these parts of the leaf."""
    shape, sizes, axes = (
        spec_of(leaf).weight.shape,
        stack_sizes(leaf),
        stack_axes_of(leaf),
    )

    def layer(index: int) -> np.ndarray:
        mask = np.zeros(shape, bool)
        for part in parts:
            if part.index in (None, index):
                mask[positions(spec_of(part))] = True
        return mask

    layers = [
        Computed(shape, np.dtype(bool), (), functools.partial(layer, index))
        for index in range(int(np.prod(sizes)))
    ]
    order = [*axes, *(n for n in range(len(leaf.shape)) if n not in axes)]
    stack = stacked(layers).reshaped((*sizes, *shape))
    return stack.transposed(np.argsort(order).tolist())


def _both(first: Lazy | None, second: Lazy) -> Lazy:
    """True where both masks are. A mask of None is True everywhere."""
    if first is None:
        return second
    return Computed(first.shape, first.dtype, (first, second), operator.and_, True)


def _warn_of_a_grid(values: Lazy, leaf: Param) -> None:
    if looks_like_a_grid(values, leaf):
        warn(
            f"{leaf.path} looks like a grid of positions, which growing or slicing "
            "scrambles. Give it a rule with copy_from(source, resize='grid')."
        )


class Copier:
    """Makes the draws of one plan's copies, and gathers what doesn't fit."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = targets
        self._accounts: dict[object, CheckpointAccount | TreeAccount] = {}
        self._fitted: dict[object, Adapted | None] = {}
        self._origins: dict[Draw, Adapted] = {}  # of each part's copy
        self._sources: dict[Claim, tuple[str, ...]] = {}  # a checkpoint's names

    def _account(self, action: CopyFrom) -> CheckpointAccount | TreeAccount:
        source = action.source
        if source not in self._accounts:
            if isinstance(source, Checkpoint):
                self._accounts[source] = CheckpointAccount(source, self._targets)
            else:
                self._accounts[source] = TreeAccount(source, self._targets)
        return self._accounts[source]

    def _fit(self, action: CopyFrom, target: Target, root: str) -> Adapted | None:
        account, leaf = self._account(action), target.leaf
        if (found := account.find(target, root, action)) is None:
            return None
        values = found.values
        if kind_of(values.dtype) != kind_of(leaf.dtype):
            problem = f"{leaf.dtype} here, {values.dtype} in the source"
            account.refuse(target, root, problem)
            return None
        try:
            result = adapted(found, leaf, action.grow, action.resize)
        except MisfitError:
            account.refuse_shape(target, root, values)
            return None
        if values.shape != leaf.shape and action.resize != "grid":
            _warn_of_a_grid(values, leaf)
        return result

    def _fitted_to(
        self, action: CopyFrom, claim: Claim, target: Target
    ) -> Adapted | None:
        """The source's values for the whole leaf, or None if it has none that fit."""
        root = action.root(claim)
        growth = action.grow if isinstance(action.grow, str) else bool(action.grow)
        key = (target, action.source, root, growth, action.resize)
        if key not in self._fitted:
            self._fitted[key] = self._fit(action, target, root)
        return self._fitted[key]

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
        root, leaf, part = action.root(claim), target.leaf, claim.part
        fitted = self._fitted_to(action, claim, target)
        if fitted is None:
            return Keep()
        account = self._account(action)
        is_absent = part.index in fitted.absent
        if isinstance(account, CheckpointAccount):
            self._sources[claim] = account.names_of(target, root, part.index)
            if is_absent and growth is None:
                account.miss_layer(target, root, part)
        if is_absent:
            return growth or Keep()
        mask = None if fitted.mask is None else _part_of(fitted.mask, leaf, part)
        draw = Copy(_part_of(fitted.values, leaf, part), mask, growth)
        self._origins[draw] = fitted
        return draw

    def without_copies(self, draws: Sequence[Draw]) -> list[Draw]:
        """The draws of a leaf's parts, with each plain copy swapped for its growth."""
        remaining = list(draws)
        for number, draw in enumerate(draws):
            if isinstance(draw, Copy):
                remaining[number] = draw.rest or _UNSEEN
        return remaining

    def with_copies(self, drawn: Draw, draws: Sequence[Draw], target: Target) -> Draw:
        """Lays the plain copies among the parts' `draws` over the leaf's `drawn`."""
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
        """The names in a checkpoint from which the claimed part is copied."""
        return self._sources.get(claim, ())

    def check(self) -> None:
        accounts = self._accounts.values()
        if errors := list(dict.fromkeys(filter(None, (a.error() for a in accounts)))):
            raise ValueError("\n\n".join(errors))
        for warning in dict.fromkeys(filter(None, (a.warning() for a in accounts))):
            warn(warning)
