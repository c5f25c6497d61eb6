"""Following parameters through what is computed from parameters alone.

Before it meets the data, a parameter may be transposed, sliced, scaled or joined with
others. Such an array is a `DerivedWeight`. Each parameter that is still plain to see in
it has a `View`: `0.5 * w.T[:4]` holds one view of w, and `w + a @ b` holds a view of w,
with a and b mixed in.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from jinit._core.geometry import Shape
from jinit._graph.layout import (
    AxisMap,
    AxisRange,
    at_destinations,
    is_tracked,
    through,
    window,
)
from jinit._graph.nodes import (
    CONTRACTIONS,
    REARRANGING,
    REDUCTIONS,
    Node,
    by_side,
    dot_dims,
)

_KEEPS_VIEWS = REARRANGING | {"linear", "product", "select", "concat", "pick"}


@dataclasses.dataclass(frozen=True)
class View:
    """`multiplier * leaf + offset`, with its entries moved or some of them picked."""

    leaf: int
    shape: Shape  # the leaf's. The layout has one axis more, for leaves stacked later
    layout: AxisMap
    multiplier: float = 1.0
    offset: float = 0.0
    is_exact: bool = True  # False if an array multiplies it too, such as a mask
    scanned: Shape = ()  # the axes that a scan runs along
    picked: Shape = ()  # the axes that the data indexes
    flipped: frozenset[int] = frozenset()  # the axes that run backwards

    def axes(self, dims: Sequence[int] | None = None) -> Shape:
        """The leaf's axes that lie in these dimensions, or in any."""
        return self.leaf_axes(self.layout, dims)

    def leaf_axes(self, layout: AxisMap, dims: Sequence[int] | None = None) -> Shape:
        """As `axes`, for a later array in which the leaf has this layout."""
        return tuple(axis for axis in layout.axes(dims) if axis < len(self.shape))

    def axes_except(self, excluded: Collection[int]) -> Shape:
        """All of the leaf's axes but these."""
        return tuple(axis for axis in range(len(self.shape)) if axis not in excluded)

    def size_of(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    @property
    def identity(self) -> tuple[int, Shape]:
        """Equal for the views of one layer's weight, in each step of a loop."""
        return self.leaf, self.layout.starts

    @property
    def size(self) -> int:
        return self.size_of(self.axes())

    @property
    def rank(self) -> int:
        """How many of its axes are longer than 1."""
        return len([axis for axis in self.axes() if self.shape[axis] > 1])

    @functools.cached_property
    def place(self) -> dict[int, int]:
        """Its index on each axis along which the leaf is a stack of such views."""
        return {
            axis: self.layout.starts[axis]
            for axis in self.axes_except((*self.axes(), *self.picked))
            if self.shape[axis] > 1 or axis in self.scanned
        }

    @property
    def layer(self) -> tuple[int, Shape]:
        """Equal for all views of one layer of a stack, whichever part they take."""
        return self.leaf, tuple(self.place.values())

    def overlaps(self, layout: AxisMap) -> bool:
        """Whether a slice of joined leaves, with this layout, holds any of this one."""
        for axis, size in enumerate((*self.shape, 1)):
            ranges = [part for part in layout.ranges() if part.axis == axis]
            first = layout.starts[axis]
            last = first + sum((part.size - 1) * part.step for part in ranges)
            if first >= size or last < 0:
                return False
        return True


@dataclasses.dataclass(frozen=True)
class DerivedWeight:
    """An array that depends on parameters and not on the data."""

    views: tuple[View, ...] = ()  # added up, or side by side
    factors: frozenset[int] = frozenset()  # smaller leaves that multiply those
    mixed: frozenset[int] = frozenset()  # the leaves that entered in any other way
    is_contracted: bool = False  # whether a contraction was such a way
    is_reduced: bool = False  # whether a sum or a maximum over its entries was

    @property
    def leaves(self) -> frozenset[int]:
        return self.mixed | self.factors | {view.leaf for view in self.views}


def whole_view(node: Node) -> View:
    """The view that a parameter's own node is."""
    whole = AxisMap.whole(node.shape)
    return View(node.argument, node.shape, AxisMap(whole.dims, (*whole.starts, 0)))


def indexed_dims(node: Node) -> Shape:
    """The dimensions of which `node` picks one entry, by an index that varies."""
    if node.kind != "pick":
        return ()
    if node.op.consumed:
        return node.op.consumed[0]
    indices = enumerate(node.inputs[1:])
    return tuple(
        dim for dim, index in indices if index.is_data and node.shape[dim] == 1
    )


def picked_rows(view: View, node: Node) -> View:
    """The rows of a view that `node` looks up."""
    layout = at_destinations(view.layout, node, 0)
    return dataclasses.replace(
        view, layout=layout, picked=view.axes(indexed_dims(node))
    )


def _joined(view: View, node: Node, side: int, dim: int) -> AxisMap | None:
    """The layout of a view that reaches across its neighbours in a concatenation."""
    layout = view.layout
    if not is_tracked(layout.dims[dim]) and node.inputs[side].shape[dim] == 1:
        dims = list(layout.dims)
        dims[dim] = (AxisRange(1, len(view.shape)),)
        layout = layout.with_dims(dims)
    start = sum(piece.shape[dim] for piece in node.inputs[:side])
    return window(layout, dim, -start, node.shape[dim])


def _view_after(view: View, node: Node, side: int) -> View | None:
    """What `node` makes of a view in its input `side`, or None if that is no view."""
    op = node.op
    is_divisor = node.kind == "product" and op.coefficients[side] < 0
    if node.kind not in _KEEPS_VIEWS or is_divisor:
        return None
    if node.kind == "concat" and op.axis is not None:
        layout = _joined(view, node, side, op.axis)
    else:
        layout = through(view.layout, node, side)
    if layout is None:
        return None
    coefficient = op.coefficients[side] if node.kind == "linear" else 1
    is_scanned = node.kind == "slice" and op.is_scanned
    return View(
        view.leaf,
        view.shape,
        layout,
        multiplier=view.multiplier * coefficient,
        offset=view.offset * coefficient + op.shift,
        is_exact=view.is_exact and node.kind != "product",
        scanned=view.scanned + view.axes([0]) if is_scanned else view.scanned,
        picked=view.picked,
        flipped=view.flipped ^ set(view.axes(op.flipped)),
    )


def _combined(node: Node, operands: Mapping[int, DerivedWeight]) -> DerivedWeight:
    """The weight that `node` computes from others, which are given by their sides."""
    weights = operands.values()
    factors = set[int]().union(*(weight.factors for weight in weights))
    mixed = set[int]().union(*(weight.mixed for weight in weights))
    # A choice by a leaf's own values is a function of it, as inside softplus.
    choosing = operands.get(0, DerivedWeight()).leaves if node.kind == "select" else ()
    views_by_side: list[list[View]] = []
    for side, weight in operands.items():
        views_by_side.append([])
        for view in weight.views:
            after = _view_after(view, node, side)
            if after is None or view.leaf in choosing:
                mixed.add(view.leaf)
            elif node.kind != "slice" or after.overlaps(after.layout):
                views_by_side[-1].append(after)
    if node.kind not in _KEEPS_VIEWS:
        mixed, factors = mixed | factors, set()
    elif node.kind == "product" and len(operands) == 2 and all(views_by_side):
        # Of two leaves that are multiplied, the larger one stays a view.
        views_by_side.sort(key=lambda views: -views[0].size)
        factors.update(view.leaf for view in views_by_side.pop())
    return DerivedWeight(
        tuple(dict.fromkeys(itertools.chain(*views_by_side))),
        frozenset(factors),
        frozenset(mixed),
        node.kind in CONTRACTIONS or any(weight.is_contracted for weight in weights),
        node.kind in REDUCTIONS or any(weight.is_reduced for weight in weights),
    )


def weight_of(
    node: Node, weights: Mapping[Node, DerivedWeight]
) -> DerivedWeight | None:
    """What `node` is of the parameters, or None if it is data or a constant."""
    if node.kind == "parameter":
        return DerivedWeight((whole_view(node),))
    operands = by_side(node, weights)
    if not operands:
        return None
    if 0 in operands and indexed_dims(node):
        # Whole matrices are experts, still to meet the data. Rows are embeddings.
        views = tuple(picked_rows(view, node) for view in operands[0].views)
        return (
            DerivedWeight(views)
            if views and all(view.rank > 1 for view in views)
            else None
        )
    is_window = node.kind == "pick" and 0 in operands
    if any(operand.is_data for operand in node.inputs) and not is_window:
        return None
    if len(operands) == 1 and node.kind in CONTRACTIONS:
        return None  # a layer on a constant input
    has_noise = any(
        operand.from_key and not operand.from_parameter for operand in node.inputs
    )
    if node.kind == "product" and has_noise:
        return DerivedWeight()  # the size of a noise is its author's to set
    views = tuple(itertools.chain(*(weight.views for weight in operands.values())))
    if node.kind not in _KEEPS_VIEWS and any(view.picked for view in views):
        return None  # The data has picked them, so a function of them is data.
    return _combined(node, operands)


def leaf_used_as_data(node: Node, weights: Mapping[Node, DerivedWeight]) -> int | None:
    """The leaf that stands in for data where two weights meet, as learned queries do.

    None if both are factors of one matrix: those meet in their narrowest axis.
    """
    if node.kind != "dot":
        return None
    leaves, widths, signs_of_data = [], [], []
    for side, operand in enumerate(node.inputs):
        weight = weights.get(operand, DerivedWeight())
        if not weight.views:
            return None
        view = max(weight.views, key=lambda view: view.size)
        free = dot_dims(node, side).free
        leaves.append(view.leaf)
        widths.append(math.prod(operand.shape[dim] for dim in free))
        is_batched = any(view.layout.extent(dim) == 1 for dim in free)
        is_computed = bool(weight.mixed) or len(weight.views) > 1
        # What looks like data is broadcast, or computed, or else no square matrix.
        signs_of_data.append((is_batched, is_computed, widths[-1] != node.op.entries))
    strongest = max(signs_of_data)
    is_low_rank = node.op.entries < min(widths) and not strongest[0]
    if leaves[0] == leaves[1] or is_low_rank:
        return None
    return leaves[signs_of_data.index(strongest)]
