"""The values that a model starts with, as far as they show what its author meant.

A kernel or a scale at zero is meant, as in the second factor of a LoRA, so a recipe
leaves it at zero. A model whose kernels are mostly zero only holds placeholders.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jinit._core.sharding import in_device_memory
from jinit._jax.tracers import is_traced, is_tracing
from jinit._model.tree import Tree
from jinit._params.param import Param, spec_of

_KERNEL_ROLES = ("kernel", "recurrent_kernel")
_MOST_ZERO_KERNELS = 0.6  # Fixup starts half of them at zero, and means it.


def _is_at_hand(value: Any) -> bool:
    """Whether a leaf has values that can be looked at now."""
    if isinstance(value, jax.ShapeDtypeStruct) or is_traced(value) or not value.size:
        return False
    return not (isinstance(value, jax.Array) and value.is_deleted())


def _holds_zeros(value: Any) -> bool:
    """Whether a leaf's values are at hand, and all zero."""
    if not _is_at_hand(value):
        return False
    if not isinstance(value, jax.Array):
        # The first entry nearly always settles it.
        return not (value.flat[0] or value.any())
    is_on_host = all(device.platform == "cpu" for device in value.devices())
    if is_on_host and value.is_fully_addressable:  # NumPy needs no program and no copy
        shards = value.addressable_shards
        return all(_holds_zeros(np.asarray(shard.data)) for shard in shards)
    return not is_tracing() and not in_device_memory(value).any()


def mean_of(value: Any, scale: Param) -> float | None:
    """The mean of a scale: as its init makes it, or as it is held. None if unknown."""
    start = spec_of(scale).start
    if start is not None:
        return start
    if not _is_at_hand(value) or not getattr(value, "is_fully_addressable", True):
        return None
    return float(np.asarray(value).real.astype(float).mean())


def meant_zeros(tree: Tree, layers: Mapping[str, Param]) -> set[str]:
    """The paths of the kernels and scales that the model starts at zero on purpose."""
    kernels, zeros = set(), set()
    for leaf in tree.parameters:
        for path in leaf.paths:
            param = layers[path]
            if param.role in _KERNEL_ROLES:
                kernels.add(path)
            elif param.role != "scale" or param.offset:
                continue
            if spec_of(param).start == 0 or _holds_zeros(leaf.value):
                zeros.add(path)
    if len(zeros & kernels) > _MOST_ZERO_KERNELS * len(kernels):
        return set()
    is_blank = all(_holds_zeros(leaf.value) for leaf in tree.parameters)
    return set() if is_blank else zeros
