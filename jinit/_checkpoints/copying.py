"""`copy_from`: parameters taken from another tree, such as a checkpoint."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinit._core.distributions import Keep
from jinit._core.draws import DETERMINISTIC, Draw, Slot, draw_type
from jinit._core.errors import bullets
from jinit._core.geometry import without_axes
from jinit._core.scheme import Action, InitializerLike, Scheme, resolve
from jinit._frameworks.walk import OTHER
from jinit._jax.tracers import is_traced
from jinit._model.tree import Tree
from jinit._params.param import Param, spec_of, stack_axes_of, stack_sizes
from jinit._params.paths import join, path_of
from jinit._params.spec import positions
from jinit._random.precision import DType, float_info, kind_of
from jinit._rules.advice import nearest_paths
from jinit._rules.matching import Claim
from jinit._schemes.foreign import as_scheme

# A flattened dict of variables has the collection in each of its keys.
_COLLECTION = re.compile("^(params|batch_stats)/")
_MOST_ADVISED = 20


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

    def found(self, claim: Claim, paths: Sequence[str]) -> list[Any]:
        """The source's arrays under any of a leaf's paths, as the rule names them."""
        root = claim.winner.root if claim.winner else ""
        own = (path.removeprefix(root) for path in paths if path.startswith(root))
        return [self.arrays[path] for path in own if path in self.arrays]

    def mismatch(self, leaf: Param, source: Any) -> str | None:
        """Why this array of the source can't fill the leaf, if it can't."""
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

    def draw(self, values: Any, leaf: Param, part: Param) -> Draw:
        """The draw for one part of a leaf, from values that have no mismatch."""
        spec, rest = spec_of(part), None
        if self.grow is not None and values.shape != leaf.shape:
            rest = resolve(self.grow, spec.weight, leaf.dtype)
        if part.index is not None:
            place = np.unravel_index(part.index, stack_sizes(leaf))
            for axis, position in reversed(
                [*zip(stack_axes_of(leaf), place, strict=True)]
            ):
                if rest is not None and position >= values.shape[axis]:
                    return rest
                values = values[(slice(None),) * axis + (int(position),)]
        if spec.share is not None:
            values = values[positions(spec)]
        if spec.corner:
            region = [
                slice(n, n + size)
                for n, size in zip(spec.corner, part.shape, strict=True)
            ]
            # The source's gates may be narrower than ours.
            axis, (gate, gates) = spec.weight.block_axis, spec.weight.gate
            size = values.shape[axis] // gates
            region[axis] = slice(gate * size, (gate + 1) * size)
            values = values[tuple(region)]
        return Copy(values, None if values.shape == part.shape else rest)

    def __repr__(self) -> str:
        at = f", at={self.at!r}" if self.at else ""
        grow = f", grow={self.grow!r}" if self.grow else ""
        return f"copy_from(...{at}{grow})"


class Copier:
    """Makes the draws of one plan's copies, and gathers what doesn't fit."""

    def __init__(self) -> None:
        self._mismatches: dict[str, str] = {}

    def part(
        self, action: CopyFrom, claim: Claim, leaf: Param, paths: Sequence[str]
    ) -> Draw:
        if (values := self._values(action, claim, leaf, paths)) is None:
            return Keep()
        return action.draw(values, leaf, claim.part)

    def whole(
        self, claims: Sequence[Claim], leaf: Param, paths: Sequence[str]
    ) -> Draw | None:
        """One copy of the leaf, if all its parts come unchanged from one array."""
        action = claims[0].action
        if not isinstance(action, CopyFrom) or any(
            c.action is not action for c in claims
        ):
            return None
        values = action.found(claims[0], paths)[0]
        return Copy(values, None) if values.shape == leaf.shape else None

    def check(self) -> None:
        if self._mismatches:
            raise ValueError(
                "copy_from cannot fill these parameters. Check at=, or give them "
                "another rule first:" + bullets(list(self._mismatches.values()))
            )

    def _values(
        self, action: CopyFrom, claim: Claim, leaf: Param, paths: Sequence[str]
    ) -> Any:
        """The source's array for a leaf, or None with the mismatch noted."""
        path, arrays = claim.part.path, action.found(claim, paths)
        if path in self._mismatches:
            return None
        if not arrays:
            self._mismatches[path] = f"{path}: not in the source"
            if len(self._mismatches) <= _MOST_ADVISED:
                for nearest in nearest_paths(path, action.arrays, 1, cutoff=0.5):
                    self._mismatches[path] += f" (nearest: {nearest})"
        elif mismatch := action.mismatch(leaf, arrays[0]) or _untied(arrays, paths):
            self._mismatches[path] = mismatch
        return None if path in self._mismatches else arrays[0]


def _untied(arrays: Sequence[Any], paths: Sequence[str]) -> str | None:
    first, *rest = arrays
    if is_traced(*arrays) or all(a is first or np.array_equal(a, first) for a in rest):
        return None
    return (
        f"{' = '.join(paths)}: tied here, but different in the source (drop one there)"
    )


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


def copy_from(
    source: object, *, at: str = "", grow: InitializerLike | None = None
) -> Action:
    """Takes parameters, and their layers' batch statistics, from another tree.

    A missing path or a wrong shape is an error that lists every mismatch.

    Args:
        source: Any tree of arrays, such as a model or a restored checkpoint.
        at: The path in the target tree at which the source's root sits.
        grow: An initializer for what a smaller source lacks, such as new tokens.

    Returns:
        An action for a rule, or for `blend`, `scaled` or `with_rows`.

    Examples:
        >>> copy = jinit.copy_from({"w": jnp.ones(2)}, at="encoder", grow=jinit.zeros)
        >>> jinit.reinit(key, {"encoder": {"w": jnp.full(3, 7.0)}}, {"**": copy})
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
