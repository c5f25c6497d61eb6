"""A zero kernel or scale is a design, as in LoRA. A recipe that fills one says so."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jinit._core.scheme import expected_moments
from jinit._core.sharding import in_device_memory
from jinit._jax.tracers import is_traced, is_tracing
from jinit._model.tree import Tree
from jinit._params.param import spec_of
from jinit._rules.planned import PlannedLeaf, PlannedPart, draw_of
from jinit._rules.rules import origin_of

_MOST_NAMED = 6


def _is_filled_by_recipe(part: PlannedPart) -> bool:
    if not (part.changes and part.rule and origin_of(part.rule)):
        return False
    is_kernel = part.param.role in ("kernel", "recurrent_kernel")
    is_scale = part.param.role == "scale" and not part.param.offset
    return is_kernel or is_scale


def _stays_zero(part: PlannedPart) -> bool:
    return expected_moments(draw_of(part)) == (0, 0)


def _holds_zeros(value: Any) -> bool:
    if isinstance(value, jax.ShapeDtypeStruct) or is_traced(value) or not value.size:
        return False
    if isinstance(value, jax.Array):
        if value.is_deleted() or is_tracing():
            return False
        is_on_host = all(each.platform == "cpu" for each in value.devices())
        if not (is_on_host and value.is_fully_addressable):
            return not in_device_memory(value).any()
        return all(_holds_zeros(np.asarray(s.data)) for s in value.addressable_shards)
    # The first entry nearly always settles it.
    return not (value.flat[0] or value.any())


def filled_zeros(tree: Tree, plans: Mapping[int, PlannedLeaf]) -> str | None:
    """A note on the kernels and scales that start at zero, but not under a recipe."""
    paths = []
    for number, planned in plans.items():
        parts = [part for part in planned.parts if _is_filled_by_recipe(part)]
        is_zero = spec_of(planned.param).starts_at_zero
        if parts and (is_zero or _holds_zeros(tree.leaves[number].value)):
            paths += [] if all(map(_stays_zero, parts)) else [planned.param.path]
    values = (leaf.value for leaf in tree.parameters)
    if not paths or all(map(_holds_zeros, values)):  # a mere placeholder
        return None
    named = ", ".join(paths[:_MOST_NAMED])
    if len(paths) > _MOST_NAMED:
        named += f" and {len(paths) - _MOST_NAMED} more"
    return (
        f"The model starts these at zero, but a recipe fills them: {named}. "
        f"To keep the zeros, add a rule such as ({paths[0]!r}, jinit.keep)."
    )
