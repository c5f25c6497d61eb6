"""What a model under muP multiplies its attention logits and its branches by.

Head sizes and branches show in a model's computation, which may have been read for the
model, for the base, for both or for neither. Shapes fill the gaps where they can.
`base_leaves` is the base's `describe`, or empty if the base was given in another form.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Mapping

from jinit._core.geometry import Shape
from jinit._params.param import Param
from jinit.recipes._mup.growth import BaseComparison, Growth, has_computation, shapes_of
from jinit.recipes._mup.pairing import family_of
from jinit.recipes._recipe import KERNELS, QUERIES

_DESCRIBE_BOTH = (
    "Pass inputs for both models: base=jinit.describe(narrow, x) and "
    "layers=jinit.describe(wide, x)."
)


@dataclasses.dataclass(frozen=True, repr=False)
class UnknownFactor:
    """Stands for a factor that can't be told, which is an error only if it is used."""

    reason: str

    def __repr__(self) -> str:
        return "unknown"


def require_known(factor: float | UnknownFactor) -> float:
    """The factor, or the error that says why it is unknown."""
    if isinstance(factor, UnknownFactor):
        raise ValueError(factor.reason)
    return factor


def attention_factor(
    comparison: BaseComparison,
    base_leaves: Mapping[str, Param],
    growths: Mapping[str, Growth],
) -> float | UnknownFactor | None:
    """√d₀/d, for head size d and the base's d₀. None if there is no attention."""
    unknown = UnknownFactor(
        f"Only the computation tells the head sizes. {_DESCRIBE_BOTH}"
    )
    path_by_factor: dict[float, str] = {}
    for path, growth in growths.items():
        if not any(map(QUERIES, growth.param.parts)):
            continue
        base_leaf = base_leaves.get(comparison.partners[path])
        sizes = _head_sizes(growth, base_leaf, comparison.leaves[path])
        if sizes is None:
            return unknown
        narrow, wide = sizes
        path_by_factor[narrow**0.5 / wide] = path

    if len(path_by_factor) > 1:
        listed = [
            f"{factor:.3g} at {path!r}" for factor, path in path_by_factor.items()
        ]
        return UnknownFactor(
            f"The attention layers need different factors: {', '.join(listed)}. Give "
            "each √d₀/d, for its head size d and the base's d₀."
        )
    if path_by_factor:
        return next(iter(path_by_factor))
    if has_computation(comparison.leaves) or has_computation(base_leaves):
        return None
    return unknown  # there may be attention that is written by hand


def _head_sizes(
    growth: Growth, base_leaf: Param | None, leaf: Param
) -> tuple[int, int] | None:
    """A query kernel's head size in the base and in the model, or None if unknown."""
    narrow = base_leaf.head_size if base_leaf else None
    wide = leaf.head_size
    if narrow and wide:
        return narrow, wide

    # With several output axes, the last is the head size, unless a known size differs.
    output_axes = growth.param.out_axis or ()
    if len(output_axes) > 1:
        sizes = growth.narrow[output_axes[-1]], growth.wide[output_axes[-1]]
        if narrow in (None, sizes[0]) and wide in (None, sizes[1]):
            return sizes

    # Otherwise more heads look like larger ones, so the outputs must not have grown.
    size = narrow or wide
    if size and growth.of_outputs == 1:
        return size, size
    return None


def branch_factor(
    comparison: BaseComparison, base_leaves: Mapping[str, Param]
) -> float | UnknownFactor:
    """The base's number of residual branches over the model's."""
    leaves, base_shapes = comparison.leaves, comparison.base_shapes
    if has_computation(leaves) and has_computation(base_leaves):
        base_count = len(branches_of(*base_leaves.values()))
        count = len(branches_of(*leaves.values()))
        return base_count / count if base_count and count else 1.0

    if has_computation(leaves):
        ratio = _depth_ratio(leaves, base_shapes)
        if ratio:
            return ratio
    elif has_computation(base_leaves):
        ratio = _depth_ratio(base_leaves, shapes_of(leaves))
        if ratio:
            return 1 / ratio
    elif _layer_counts(shapes_of(leaves), leaves) == _layer_counts(base_shapes, leaves):
        return 1.0
    return UnknownFactor(f"Only the computation tells the branches. {_DESCRIBE_BOTH}")


def branches_of(*leaves: Param) -> set[int]:
    """The numbers of the branches that any part of these leaves is in."""
    parts = itertools.chain.from_iterable(leaf.parts for leaf in leaves)
    return {part.depth for part in parts if part.depth is not None}


def _depth_ratio(
    traced: Mapping[str, Param], other: Mapping[str, Shape]
) -> float | None:
    """How many times as many branches `other` has as the traced model.

    Its branches are counted by their kernels, on the assumption that only layers inside
    branches come and go. None unless all families of them have multiplied alike.
    """
    branch_kernels = {
        path: leaf.shape
        for path, leaf in traced.items()
        if KERNELS(leaf) and branches_of(leaf)
    }
    if not branch_kernels:
        return 1.0
    counts = _layer_counts(shapes_of(traced), traced)
    other_counts = _layer_counts(other, traced)
    ratios = set()
    for family, in_branches in _layer_counts(branch_kernels, traced).items():
        added = other_counts[family] - counts[family]
        ratios.add((in_branches + added) / in_branches)
    if len(ratios) == 1 and min(ratios) > 0:
        return ratios.pop()
    return None


def _layer_counts(
    shapes: Mapping[str, Shape], examples: Mapping[str, Param]
) -> Counter[str]:
    """How many layers each family of paths has, counting each layer of a stack.

    Shapes don't tell which axes stack layers, so `examples` of each family must.
    """
    by_family = {family_of(path): leaf for path, leaf in examples.items()}
    counts: Counter[str] = Counter()
    for path, shape in shapes.items():
        example = examples.get(path) or by_family.get(family_of(path))
        if example is None:
            continue
        extra_axes = len(shape) - len(example.shape)
        # Where only one of the two is scanned, the extra axes are the leading ones.
        stack_axes = range(extra_axes) if extra_axes else example.stack_axis
        counts[family_of(path)] += math.prod(shape[axis] for axis in stack_axes)
    return counts
