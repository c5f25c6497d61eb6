"""Rules on a kernel under weight norm.

Such a layer multiplies with `magnitude * kernel / norm(kernel)`, so the scale of the
stored kernel has no effect. For the layer to use what a rule draws, the magnitude must
become the norm of the draw. That takes three steps:

1. `follow_kernel`, in planning, finds the entries of the magnitude to be set.
2. `as_used`, before drawing, scales the old kernel to what the layer used, for actions
   such as `blend` that read it.
3. `as_stored`, after drawing, sets the magnitude from the new kernel.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinit._apply import placement
from jinit._apply.regions import changed_entries, numpy_for
from jinit._checkpoints.copying import contains_copy
from jinit._checkpoints.targets import Target
from jinit._core.draws import DETERMINISTIC, Draw, Slot, Traits, draw_type, static
from jinit._core.scheme import expected_moments
from jinit._core.sharding import in_device_memory, sharded_call
from jinit._jax.tracers import is_traced, is_tracing
from jinit._params.param import Param, layer_index, spec_of
from jinit._params.spec import Magnitude
from jinit._random.keys import path_key
from jinit._random.precision import working_dtype
from jinit._rules.actions import ResolvedScheme
from jinit._rules.matching import Claim
from jinit._rules.planned import PlannedLeaf, WeightNormPlan, draw_of
from jinit._rules.rules import origin_of
from jinit._rules.saved import kernel_norm


@draw_type
class _MagnitudePlaceholder(Draw):
    """Holds a magnitude's place until `as_stored` sets it: its old values, or zeros."""

    own_traits = DETERMINISTIC
    keeps_old: bool = static()

    @property
    def traits(self) -> Traits:
        return dataclasses.replace(self.own_traits, reads_old=self.keeps_old)

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        return slot.finish(slot.old if self.keeps_old else jnp.zeros(()))


def _is_left_to_kernel(claim: Claim, kernel: PlannedLeaf) -> bool:
    """Whether a magnitude has no rule, a recipe's, or the one that draws its kernel."""
    if claim.rule is None or origin_of(claim.rule) or claim.action == kernel_norm:
        return True
    for part in kernel.parts:
        is_drawn = part.changes and not contains_copy(draw_of(part))
        if is_drawn and part.rule is claim.rule and part.action == claim.action:
            return True
    return False


def _redrawn(kernel: PlannedLeaf, leaf: Param, link: Magnitude) -> Any:
    """True for the entries of the magnitude `leaf` that scale changed weights."""
    changed = changed_entries(kernel)
    changed = changed.any(link.spanned(changed.ndim))
    changed = changed.transpose(np.argsort(link.order).tolist())
    numpy = numpy_for(changed)
    return numpy.broadcast_to(numpy.expand_dims(changed, link.unit_axes), leaf.shape)


def _check_has_own_rule(magnitude: Target, kernel: PlannedLeaf) -> None:
    """Raises unless the magnitude has a rule of its own, and the kernel is not zero.

    A magnitude that the layer uses as `exp(log_g)` can't be set from its kernel.
    """
    path, kernel_path = magnitude.leaf.path, kernel.param.path
    if any(expected_moments(draw_of(part)) == (0, 0) for part in kernel.parts):
        raise ValueError(
            f"{kernel_path!r} is divided by its norm, so zeros would give NaN. For a "
            f"small start, give {path!r} a rule instead."
        )
    if any(_is_left_to_kernel(claim, kernel) for claim in magnitude.claims):
        raise ValueError(
            f"A rule on {kernel_path!r} sets only its direction: its size is a "
            f"function of {path!r}, such as exp. Give that a rule too, as in "
            f"({path!r}, jinit.keep)."
        )


def follow_kernel(
    magnitude: Target, kernel_claims: Sequence[Claim], kernel: PlannedLeaf
) -> tuple[list[Claim], WeightNormPlan]:
    """The claims on a magnitude, where those that follow the kernel are replaced."""
    leaf, link = magnitude.leaf, spec_of(magnitude.leaf).magnitude
    assert link is not None
    assert kernel.draw is not None
    redrawn = _redrawn(kernel, leaf, link)
    if not link.is_direct:
        _check_has_own_rule(magnitude, kernel)
        follows_nowhere = np.zeros(leaf.shape, bool)
        plan = WeightNormPlan(kernel.param.path, link, follows_nowhere, follows_nowhere)
        return list(magnitude.claims), plan
    keeps_old = kernel.draw.traits.reads_old or not redrawn.all()
    action = ResolvedScheme(_MagnitudePlaceholder(keeps_old), "<its kernel's norm>")
    kernel_parts = zip(kernel_claims, kernel.parts, strict=True)
    causes = [claim for claim, part in kernel_parts if part.changes]

    claims, follows = [], np.zeros(leaf.shape, bool)
    for claim in magnitude.claims:
        part, layer = claim.part, layer_index(claim.part)
        may_change = is_traced(redrawn) or redrawn[layer].any()
        if _is_left_to_kernel(claim, kernel) and may_change:
            # The plan shows the rule that changes the same layer of the kernel.
            same_layer = (cause for cause in causes if cause.part.index == part.index)
            claims.append(Claim(part, next(same_layer, causes[0]).winner, action))
            follows[layer] = True
        else:
            claims.append(claim)
    return claims, WeightNormPlan(kernel.param.path, link, redrawn, follows)


def _widened(values: jax.Array) -> jax.Array:
    """The values in float32, if their dtype is narrower."""
    return values.astype(working_dtype(values.dtype))


def _norm(kernel: jax.Array, link: Magnitude) -> jax.Array:
    """The norms by which the layer divides, shaped to broadcast to the kernel."""
    squares = jnp.square(jnp.abs(_widened(kernel)))
    return jnp.sqrt(squares.sum(link.spanned(kernel.ndim), keepdims=True))


def _along_kernel(values: jax.Array, kernel: jax.Array, link: Magnitude) -> jax.Array:
    """An array of the magnitude's shape, rearranged to broadcast to the kernel."""
    values = values.squeeze(link.unit_axes).transpose(link.order)
    return jnp.expand_dims(values, link.spanned(kernel.ndim))


def _used_kernel(kernel: Any, magnitude: Any, mask: Any, *, link: Magnitude) -> Any:
    """The kernel as its layer uses it, where the magnitude's `mask` is True."""
    norm = _norm(kernel, link)
    gain = link.factor * _along_kernel(_widened(magnitude), kernel, link)
    used = _widened(kernel) * (gain / jnp.where(norm == 0, 1, norm))
    mask = _along_kernel(mask, kernel, link)
    return jnp.where(mask, used.astype(kernel.dtype), kernel)


def _new_magnitude(magnitude: Any, kernel: Any, mask: Any, *, link: Magnitude) -> Any:
    """The magnitude that makes the layer use `kernel` as is, where `mask` is True."""
    norm = _norm(kernel, link).squeeze(link.spanned(kernel.ndim)) / link.factor
    norm = norm.transpose(np.argsort(link.order)).reshape(magnitude.shape)
    return jnp.where(mask, norm.astype(magnitude.dtype), magnitude)


def _with_directions(
    kernel: Any, magnitude: Any, mask: Any, key: Any, *, link: Magnitude
) -> Any:
    """The kernel with a random direction wherever it and its magnitude are both zero.

    A zero kernel would give NaN, or no gradient ever. The magnitude keeps the zero.
    """
    has_no_magnitude = _along_kernel(mask & (magnitude == 0), kernel, link)
    is_zero = has_no_magnitude & (_norm(kernel, link) == 0)
    noise = jax.random.normal(key, kernel.shape, jnp.float32)
    direction = noise / _norm(noise, link)
    return jnp.where(is_zero, direction.astype(kernel.dtype), kernel)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_sharded(
    step: Callable[..., Any], link: Magnitude, sharding: Any, *args: Any
) -> Any:
    """`step(*args, link=link)` as one program, whose result has this sharding."""
    step = functools.partial(step, link=link)
    return sharded_call(step, sharding, *map(in_device_memory, args))


def _update(step: Callable[..., Any], link: Magnitude, value: Any, *args: Any) -> Any:
    """`step(value, *args, link=link)`, compiled, and placed as `value` is."""
    sharding = placement.own_sharding(value)
    if is_tracing(value, args):
        return _run_sharded(step, link, sharding, value, *args)
    # Offloaded arrays go to their devices for the step, and the result goes back.
    value, *others = jax.tree.map(in_device_memory, [value, *args])
    new = _run_sharded(step, link, placement.own_sharding(value), value, *others)
    return new if sharding is None else jax.device_put(new, sharding)


def _weight_norms(
    plans: Mapping[int, PlannedLeaf],
) -> Iterator[tuple[int, int, WeightNormPlan]]:
    """The leaf numbers of each changing kernel and its magnitude, with their plan."""
    numbers = {plan.param.path: n for n, plan in plans.items() if not plan.is_statistic}
    for number, plan in plans.items():
        if plan.weight_norm:
            yield numbers[plan.weight_norm.kernel], number, plan.weight_norm


def as_used(plans: Mapping[int, PlannedLeaf], values: Sequence[Any]) -> list[Any]:
    """`values`, with each kernel that a draw reads scaled to what its layer uses."""
    values = list(values)
    for kernel, magnitude, plan in _weight_norms(plans):
        draw = plans[kernel].draw
        if draw is not None and draw.traits.reads_old and plan.follows.any():
            inputs = (values[kernel], values[magnitude], plan.redrawn & plan.follows)
            values[kernel] = _update(_used_kernel, plan.magnitude, *inputs)
    return values


def as_stored(
    key: jax.Array, plans: Mapping[int, PlannedLeaf], values: Sequence[Any]
) -> list[Any]:
    """`values`, with each drawn kernel taken apart into magnitude and direction."""
    values = list(values)
    for kernel, magnitude, plan in _weight_norms(plans):
        inputs = (values[magnitude], values[kernel], plan.redrawn & plan.follows)
        values[magnitude] = _update(_new_magnitude, plan.magnitude, *inputs)
        direction_key = path_key(key, f"{plan.kernel}//direction")
        inputs = (values[kernel], values[magnitude], plan.redrawn)
        values[kernel] = _update(
            _with_directions, plan.magnitude, *inputs, direction_key
        )
    return values
