"""Under weight norm, a rule on a kernel sets its magnitude too, so that what the layer
multiplies with is the draw."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jinit._apply.assembly import assemble
from jinit._apply.regions import changed_entries
from jinit._checkpoints.copying import Copy
from jinit._core.draws import DETERMINISTIC, Draw, Slot, Traits, draw_type, static
from jinit._core.scheme import Action
from jinit._params.param import Param, spec_of, stack_axes_of, stack_sizes
from jinit._params.spec import Magnitude
from jinit._rules.matching import Claim
from jinit._rules.planned import PlannedLeaf, PlannedPart, WeightNormPlan, draw_of
from jinit._rules.rules import origin_of


class _KernelNorm(Action):
    def __repr__(self) -> str:
        return "<its kernel's norm>"


_KERNEL_NORM = _KernelNorm()


@draw_type
class _Pending(Draw):
    """Holds a magnitude's place until its kernel is drawn."""

    own_traits = DETERMINISTIC
    keeps_old: bool = static()

    @property
    def traits(self) -> Traits:
        return dataclasses.replace(self.own_traits, reads_old=self.keeps_old)

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        return slot.finish(slot.old if self.keeps_old else jnp.zeros(()))


def _copies(draw: Draw) -> bool:
    return isinstance(draw, Copy) or any(map(_copies, draw.children()))


def _yields(claim: Claim, causes: Sequence[PlannedPart]) -> bool:
    """Whether no rule has claimed a magnitude apart from its kernel."""
    if claim.rule is None or origin_of(claim.rule):  # a recipe means effective values
        return True
    return any(
        c.rule is claim.rule and c.action == claim.action and not _copies(draw_of(c))
        for c in causes
    )


def _redrawn(kernel: PlannedLeaf, leaf: Param, magnitude: Magnitude) -> np.ndarray:
    """For each entry of the magnitude, whether its share of the kernel changes."""
    changed = changed_entries(kernel)
    spanned = magnitude.spanned(changed.ndim)
    own = changed.any(spanned).transpose(np.argsort(magnitude.order).tolist())
    ones = tuple(n for n, axis in enumerate(magnitude.axes) if axis is None)
    return np.broadcast_to(np.expand_dims(own, ones), leaf.shape)


def _region(leaf: Param, part: Param) -> tuple[int | slice, ...]:
    if part.index is None:
        return ()
    place = np.unravel_index(part.index, stack_sizes(leaf))
    at = dict(zip(stack_axes_of(leaf), map(int, place), strict=True))
    return tuple(at.get(axis, slice(None)) for axis in range(len(leaf.shape)))


def plan_magnitude(
    leaf: Param,
    claims: Sequence[Claim],
    kernel: PlannedLeaf,
    plan: Callable[[Sequence[Claim]], PlannedLeaf],
) -> PlannedLeaf:
    """`plan` plans the leaf from some claims, as if it were no magnitude."""
    magnitude = spec_of(leaf).magnitude
    if kernel.draw is None or magnitude is None:
        return plan(claims)
    causes = [part for part in kernel.parts if part.changes]
    redrawn = _redrawn(kernel, leaf, magnitude)
    follows = [
        _yields(claim, causes) and redrawn[_region(leaf, claim.part)].any()
        for claim in claims
    ]
    pairs = list(zip(claims, follows, strict=True))
    planned = plan([Claim(claim.part) if does else claim for claim, does in pairs])
    if not any(follows) and (planned.draw is None or _copies(planned.draw)):
        return planned
    pending = _Pending(kernel.draw.traits.reads_old or not redrawn.all())
    parts, taken = list(planned.parts), np.zeros(leaf.shape, bool)
    for number, (claim, does) in enumerate(pairs):
        if does:
            part = claim.part
            cause = next((c for c in causes if c.param.index == part.index), causes[0])
            parts[number] = PlannedPart(part, cause.rule, _KERNEL_NORM, pending)
            taken[_region(leaf, part)] = True
    draw = assemble(leaf, [*map(draw_of, parts)]) if any(follows) else planned.draw
    following = WeightNormPlan(kernel.param.path, magnitude, redrawn, taken)
    return PlannedLeaf(leaf, planned.paths, tuple(parts), draw, following=following)
