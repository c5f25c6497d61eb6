"""A note for when a recipe fills a kernel or a scale that the model starts at zero.

Such a zero is usually meant, as in the second factor of a LoRA.
"""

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


def _is_weight_under_recipe(part: PlannedPart) -> bool:
    """Whether a recipe changes this part, and it is a kernel or a plain scale."""
    if not part.changes or part.rule is None or origin_of(part.rule) is None:
        return False
    is_kernel = part.param.role in ("kernel", "recurrent_kernel")
    is_scale = part.param.role == "scale" and not part.param.offset
    return is_kernel or is_scale


def _holds_zeros(value: Any) -> bool:
    """Whether a leaf's values are at hand, and all zero."""
    if isinstance(value, jax.ShapeDtypeStruct) or is_traced(value) or not value.size:
        return False
    if not isinstance(value, jax.Array):
        # The first entry nearly always settles it.
        return not (value.flat[0] or value.any())
    if value.is_deleted() or is_tracing():
        return False
    is_on_host = all(device.platform == "cpu" for device in value.devices())
    if is_on_host and value.is_fully_addressable:  # NumPy needs no program and no copy
        shards = value.addressable_shards
        return all(_holds_zeros(np.asarray(shard.data)) for shard in shards)
    return not in_device_memory(value).any()


def _fills_zeros(planned: PlannedLeaf, value: Any) -> bool:
    """Whether the leaf starts at zero, and a recipe draws something else for it."""
    parts = list(filter(_is_weight_under_recipe, planned.parts))
    if not parts or not (spec_of(planned.param).starts_at_zero or _holds_zeros(value)):
        return False
    return any(expected_moments(draw_of(part)) != (0, 0) for part in parts)


def filled_zeros(tree: Tree, plans: Mapping[int, PlannedLeaf]) -> str | None:
    """A note on the kernels and scales that start at zero, but not under a recipe."""
    paths = [
        planned.param.path
        for number, planned in plans.items()
        if _fills_zeros(planned, tree.leaves[number].value)
    ]
    # A tree of nothing but zeros is a placeholder, and none of its zeros is meant.
    if not paths or all(_holds_zeros(leaf.value) for leaf in tree.parameters):
        return None
    named = ", ".join(paths[:_MOST_NAMED])
    if len(paths) > _MOST_NAMED:
        named += f" and {len(paths) - _MOST_NAMED} more"
    return (
        f"The model starts these at zero, but a recipe fills them: {named}. "
        f"To keep the zeros, add a rule such as ({paths[0]!r}, jinit.keep)."
    )
