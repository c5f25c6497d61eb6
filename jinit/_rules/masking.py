"""`masked`: an action on some entries of a leaf.

A mask is given for a whole leaf, but actions are resolved part by part. So a plan first
calls `with_masks_cut`, which leaves each mask with the entries of one part.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jinit._core import registry
from jinit._core.distributions import Keep
from jinit._core.draws import DETERMINISTIC, Draw, Slot, draw_type
from jinit._core.factory import factory_with
from jinit._core.geometry import Geometry, Shape
from jinit._core.scheme import Resolver, Scheme, arguments_of, definition_of, resolve
from jinit._jax.tracers import is_traced
from jinit._params.param import Param, spec_of, stack_sizes
from jinit._random.precision import DType
from jinit._rules.actions import ActionLike, keep, nested_actions
from jinit._schemes.foreign import as_scheme, checked


@draw_type
class Masked(Draw):
    """`inner` where `mask` is True, and `rest` elsewhere."""

    own_traits = DETERMINISTIC
    inner: Draw
    mask: Any  # may be traced. It has the slot's rank, and broadcasts to its shape
    rest: Draw

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        chosen, others = self.inner.sample(key, slot), self.rest.sample(key, slot)
        return jnp.where(self.mask, chosen, others)


def as_mask(mask: Any) -> Any:
    """Checks a mask, and makes it a NumPy array unless it is traced."""
    is_nested = isinstance(mask, tuple) and is_traced(*jax.tree.leaves(mask))
    if not is_traced(mask):
        mask = jnp.asarray(mask) if is_nested else np.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(
            f"A mask must be an array of booleans, but this one holds {mask.dtype}. "
            "Make it with a comparison, such as mask != 0."
        )
    return mask


def is_all_false(mask: Any) -> bool:
    """Whether a mask is known to choose nothing. A traced one is not."""
    return not is_traced(mask) and not mask.any()


def _fits(mask: Any, shape: Shape) -> bool:
    """Whether a mask broadcasts to this shape."""
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    return mask.ndim <= len(shape) and all(size in (1, full) for size, full in pairs)


def _with_rank_of(mask: Any, shape: Shape) -> Any:
    """The mask with leading axes of size 1, so that it has as many as `shape`."""
    if not _fits(mask, shape):
        raise ValueError(
            f"A mask of shape {mask.shape} doesn't broadcast to the shape {shape}. Its "
            "axes line up from the right, so a mask of rows is mask[:, None]."
        )
    return mask.reshape((1,) * (len(shape) - mask.ndim) + mask.shape)


@factory_with(action=checked, mask=as_mask)
def masked(action: ActionLike, mask: ArrayLike) -> Resolver:
    """The action where `mask` is true. Elsewhere the value stays.

    The chosen entries get the values that the action alone would give them.

    Args:
        action: An initializer, or any other action.
        mask: Booleans that broadcast to the whole leaf, also if that is a stack or
            holds several gates. They may be traced.

    Returns:
        An action for a rule.

    Examples:
        >>> rules = {"w": jinit.masked(jinit.zeros, jnp.array([True, False]))}
        >>> jinit.reinit(key, {"w": jnp.ones((1, 2))}, rules)
        {'w': Array([[0., 1.]], dtype=float32)}
    """
    return _resolver(action, mask, keep)


@factory_with(action=checked, mask=as_mask, rest=checked)
def masked_over(action: ActionLike, mask: ArrayLike, rest: ActionLike) -> Resolver:
    """As `masked`, with the action `rest` for the other entries."""
    return _resolver(action, mask, rest)


def _resolver(action: ActionLike, mask: Any, rest: ActionLike) -> Resolver:
    """The resolver that draws `action` where the mask is True, and else `rest`."""

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        inner = resolve(as_scheme(action), weight, dtype)
        others = resolve(as_scheme(rest), weight, dtype)
        aligned = _with_rank_of(mask, weight.shape)
        keeps_all = isinstance(inner, Keep) and isinstance(others, Keep)
        if keeps_all or is_all_false(mask):
            return others
        return Masked(inner, aligned, others)

    return resolver


def mask_of(action: object) -> Any:
    """The mask of an action that `masked` or `masked_over` made. Else None."""
    names = ("masked", "masked_over")
    if isinstance(action, Scheme) and definition_of(action).name in names:
        return arguments_of(action)["mask"]
    return None


def _leaf_shape(part: Param) -> Shape:
    """The shape of the leaf that a part belongs to."""
    weight = spec_of(part).weight
    shape = list(weight.shape)
    for section in weight.sections:
        shape[section.axis] = sum(section.lengths)
    for axis, size in zip(weight.stack_axes, stack_sizes(part), strict=True):
        shape.insert(axis, size)
    return tuple(shape)


def _cut(mask: Any, part: Param) -> Any:
    """The entries of a leaf's mask that lie in this part."""
    weight = spec_of(part).weight
    mask = _with_rank_of(mask, _leaf_shape(part))
    place = np.unravel_index(part.index or 0, stack_sizes(part))
    # From the last axis on, so that taking one out doesn't renumber the others.
    for axis, index in reversed(list(zip(weight.stack_axes, place, strict=True))):
        mask = mask.take(index if mask.shape[axis] > 1 else 0, axis)
    for section in weight.sections:
        if mask.shape[section.axis] > 1:
            mask = mask.take(section.indices, section.axis)
    return mask


def with_masks_cut(action: Any, part: Param) -> Any:
    """`action`, with each mask in it cut down from the leaf to this part."""
    if all(mask_of(inner) is None for inner in nested_actions(action)):
        return action
    arguments = jax.tree.map(
        lambda inner: with_masks_cut(inner, part), arguments_of(action)
    )
    if mask_of(action) is not None:
        arguments["mask"] = _cut(arguments["mask"], part)
    return registry.lookup(definition_of(action).name)(**arguments)


def masked_alike(action: ActionLike, statistic: Param, leader: ActionLike) -> Any:
    """`action` for a statistic, under the mask of `leader`, its norm's action."""
    mask = mask_of(leader)
    if mask is None:
        return action
    # A statistic of another shape, such as a count of batches, serves all units.
    return masked(action, mask) if _fits(mask, _leaf_shape(statistic)) else keep
