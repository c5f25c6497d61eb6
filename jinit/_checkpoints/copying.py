"""`copy_from`: parameters taken from another tree, such as a checkpoint."""

import dataclasses
import difflib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinit._core.draws import DETERMINISTIC, Draw, Slot, draw_type
from jinit._core.geometry import without_axes
from jinit._core.scheme import Action, Scheme, resolve
from jinit._frameworks.walk import OTHER
from jinit._jax.tracers import is_traced
from jinit._model.tree import Tree
from jinit._params.param import Param, spec_of, stack_axes_of, stack_sizes
from jinit._params.paths import join, path_of
from jinit._random.precision import DType, float_info, kind_of
from jinit._schemes.foreign import as_scheme

# A flattened dict of variables has the collection in each of its keys.
_COLLECTION = re.compile("^(params|batch_stats)/")


@draw_type
class Copy(Draw):
    """`values`, in the leading corner of what `rest` draws if they are too few."""

    own = DETERMINISTIC
    values: Any
    rest: Draw | None

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        if self.rest is None:
            return slot.finish(self.values)
        corner = dataclasses.replace(slot, shape=jnp.shape(self.values)).finish(
            self.values
        )
        return lax.dynamic_update_slice(
            self.rest.sample(key, slot), corner, (0,) * corner.ndim
        )

    def children(self) -> tuple[Draw, ...]:
        return () if self.rest is None else (self.rest,)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CopyFrom(Action):
    arrays: Mapping[str, Any]  # by their paths in the target tree
    at: str
    grow: Scheme | None

    def under(self, module: str) -> "CopyFrom":
        """The same action for a module's own rule, whose paths start at the module."""
        arrays = {join(module, path): array for path, array in self.arrays.items()}
        return dataclasses.replace(self, arrays=arrays)

    def mismatch(self, leaf: Param) -> str | None:
        """Why the source can't fill this leaf, if it can't."""
        source = self.arrays.get(leaf.path)
        if source is None:
            close = difflib.get_close_matches(
                leaf.path, list(self.arrays), n=1, cutoff=0.5
            )
            return f"{leaf.path}: not in the source" + "".join(
                f" (nearest: {c})" for c in close
            )
        if isinstance(source, jax.ShapeDtypeStruct):
            return f"{leaf.path}: the source has only its shape, and no values"
        if kind_of(source.dtype) != kind_of(leaf.dtype):
            return f"{leaf.path}: {leaf.dtype} here, {source.dtype} in the source"
        if _overflows(source, leaf.dtype):
            return (
                f"{leaf.path}: the source has values beyond the range of {leaf.dtype}"
            )
        if source.shape == leaf.shape:
            return None
        is_smaller = len(source.shape) == len(leaf.shape) and all(
            np.less_equal(source.shape, leaf.shape)
        )
        if is_smaller and self.grow is not None and _can_grow(leaf, source.shape):
            return None
        advice = (
            " (grow= would fill the rest)" if is_smaller and self.grow is None else ""
        )
        return f"{leaf.path}: {leaf.shape} here, {source.shape} in the source{advice}"

    def untied(self, paths: Sequence[str]) -> str | None:
        """The mismatch, if the source has different values under one tie's paths."""
        first, *rest = [self.arrays[path] for path in paths if path in self.arrays]
        if is_traced(first, *rest) or all(
            each is first or np.array_equal(each, first) for each in rest
        ):
            return None
        return (
            f"{' = '.join(paths)}: tied here, "
            "but different in the source (drop one there)"
        )

    def draw(self, leaf: Param, part: Param, region: tuple[slice, ...]) -> Draw:
        """The draw for one part of a leaf that has no mismatch."""
        values, spec = self.arrays[leaf.path], spec_of(leaf)
        rest = None
        if self.grow is not None and values.shape != leaf.shape:
            rest = resolve(self.grow, spec_of(part).weight, leaf.dtype)
        if part.index is not None:
            place = np.unravel_index(part.index, stack_sizes(leaf))
            for axis, position in reversed(
                list(zip(stack_axes_of(leaf), place, strict=True))
            ):
                if rest is not None and position >= values.shape[axis]:
                    return rest
                values = values[(slice(None),) * axis + (int(position),)]
        if len(spec.gates) > 1:
            axis = spec.weight.block_axis
            size, gate = (
                values.shape[axis] // len(spec.gates),
                spec.gates.index(part.gate),
            )
            span = slice(gate * size, (gate + 1) * size)
            values = values[(*region[:axis], span, *region[axis + 1 :])]
        return Copy(values, None if values.shape == part.shape else rest)

    def __repr__(self) -> str:
        at = f", at={self.at!r}" if self.at else ""
        grow = f", grow={self.grow!r}" if self.grow else ""
        return f"copy_from(...{at}{grow})"


def _overflows(source: Any, dtype: DType) -> bool:
    if kind_of(dtype) != "f" or is_traced(source) or not source.size:
        return False
    largest = float(float_info(dtype).max)
    # bfloat16 has float32's range, to rounding.
    may_overflow = largest < min(float(float_info(source.dtype).max), 1e38)
    return may_overflow and largest < float(abs(source).max()) < math.inf


def _can_grow(leaf: Param, source: tuple[int, ...]) -> bool:
    """Gates grow one by one, so the source must show where each of its own ends."""
    spec = spec_of(leaf)
    layer = without_axes(source, stack_axes_of(leaf))
    if spec.rows:
        return layer == spec.weight.shape
    return len(spec.gates) < 2 or layer[spec.weight.block_axis] % len(spec.gates) == 0


def copy_from(source: Any, *, at: str = "", grow: Any = None) -> Action:
    """Takes parameters, and their layers' batch statistics, from another tree.

    A missing path or a wrong shape is an error that lists every mismatch.

    Args:
        source: Any tree of arrays, such as a model or a restored checkpoint.
        at: The path in the target tree at which the source's root sits.
        grow: An initializer for what a smaller source lacks, such as new tokens.

    >>> copy = jinit.copy_from({"w": jnp.ones(2)}, at="encoder", grow=jinit.zeros)
    >>> jinit.reinit(key, {"encoder": {"w": jnp.full(3, 7.0)}}, {"encoder/**": copy})
    {'encoder': {'w': Array([1., 1., 0.], dtype=float32)}}
    """
    if not isinstance(at, str) or any(sign in at for sign in "*{"):
        raise TypeError(f"at={at!r} must be a plain path, such as 'encoder'.")
    leaves = Tree(source).leaves
    if not leaves:
        raise TypeError(
            f"The source, a {type(source).__name__}, holds no arrays. Pass the "
            "restored tree of a checkpoint, not its path, and tensors as NumPy arrays."
        )
    root = f"{path_of([at])}/".removeprefix("params/").rstrip("/")
    # Parameters come last, so that they win over other state at the same path.
    leaves.sort(key=lambda leaf: leaf.purpose != OTHER)
    arrays = {
        join(root, _COLLECTION.sub("", path)): leaf.value
        for leaf in leaves
        for path in leaf.paths
    }
    # Restored without a target, a checkpoint has {"value": array} for each box.
    unboxed = {path.removesuffix("/value"): array for path, array in arrays.items()}
    return CopyFrom(unboxed | arrays, at, None if grow is None else as_scheme(grow))
