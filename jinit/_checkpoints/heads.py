"""The heads of an attention's projections: where they lie in a leaf, and their size.

A file holds all heads along one axis, one after the other, and doesn't say how many.
"""

from collections.abc import Iterable

from jinit._checkpoints.converting import holds_qkv
from jinit._checkpoints.lazy import Lazy
from jinit._core.geometry import Shape
from jinit._params.param import Param, spec_of
from jinit._params.stock import QUERY_KEY_VALUE


def head_axes(leaf: Param) -> Shape:
    """The axes of one layer that hold the heads: one, or two for count and size."""
    spec = spec_of(leaf)
    weight = spec.weight
    if leaf.projection == "output":
        return weight.in_axes or ()
    if leaf.projection in QUERY_KEY_VALUE or holds_qkv(spec):
        return weight.out_axes or tuple(range(len(weight.shape)))
    return ()


def head_size_of(leaf: Param) -> int | None:
    """The size of a head, if the leaf's own layer tells."""
    spec, axes = spec_of(leaf), head_axes(leaf)
    if axes and spec.heads:
        return spec.weight.size_of(axes) // spec.heads
    if len(axes) > 1:
        return spec.weight.shape[axes[-1]]
    return None


def shared_head_size(leaves: Iterable[Param]) -> int | None:
    """The size of the heads of all the queries and keys in a model, if that is one."""
    sizes = {leaf.head_size for leaf in leaves} - {None}
    return sizes.pop() if len(sizes) == 1 else None


def with_heads_last(values: Lazy, leaf: Param, head_size: int | None) -> Lazy:
    """Reorders a layer that was filled as (heads, size), if ours is (size, heads)."""
    axes = head_axes(leaf)
    if len(axes) != 2 or values.shape != spec_of(leaf).weight.shape:
        return values
    first, second = axes
    is_size_first = values.shape[first] == head_size != values.shape[second]
    if not is_size_first or second != first + 1:
        return values
    return values.reshaped(values.swapped(first).shape).swapped(first)
