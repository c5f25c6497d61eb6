"""WeightNormPlan parameters through what is computed from parameters alone."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from jinit._core.geometry import Shape
from jinit._graph.layout import (
    Layout,
    Run,
    dot_dims,
    gathered,
    is_tracked,
    through,
    window,
)
from jinit._graph.nodes import REARRANGING, Node

CONTRACTIONS = ("dot_general", "conv_general_dilated")


@dataclasses.dataclass(frozen=True)
class View:
    """`multiplier * leaf + offset`, with its entries moved or some of them picked."""

    leaf: int
    shape: Shape  # the leaf's. The layout has one axis more, for leaves stacked later
    layout: Layout
    multiplier: float = 1.0
    offset: float = 0.0
    scanned: Shape = ()  # the axes that a scan runs along
    picked: Shape = ()  # the axes that the data indexes
    mirrored: frozenset[int] = frozenset()  # the axes that run backwards

    @property
    def is_flipped(self) -> bool:
        return bool(self.mirrored)

    def axes(self, dims: Sequence[int] | None = None) -> Shape:
        return tuple(a for a in self.layout.axes(dims) if a < len(self.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes())

    @property
    def place(self) -> dict[int, int]:
        """Its index on each axis along which the leaf is a stack of such views."""
        present = (*self.axes(), *self.picked)
        return {
            axis: self.layout.starts[axis]
            for axis, size in enumerate(self.shape)
            if axis not in present and (size > 1 or axis in self.scanned)
        }


@dataclasses.dataclass(frozen=True)
class Weight:
    """An array that depends on parameters and not on the data."""

    views: tuple[View, ...] = ()  # added up, or side by side
    factors: tuple[View, ...] = ()  # smaller ones that multiply those
    mixed: frozenset[int] = frozenset()  # the leaves that entered in any other way
    is_contracted: bool = False  # whether a contraction was such a way
    is_reduced: bool = False  # whether a sum or a maximum over its entries was

    @property
    def leaves(self) -> frozenset[int]:
        return self.mixed | {view.leaf for view in (*self.views, *self.factors)}


def is_contraction(node: Node) -> bool:
    if node.op == "dot_general":
        return bool(dot_dims(node, 0)[0])
    return node.op in CONTRACTIONS


def indexed_dims(node: Node) -> Shape:
    """The dimensions of which `node` picks one entry, by an index that varies."""
    if node.op == "gather":
        sizes, own = node.params["slice_sizes"], node.inputs[0].shape
        indexed = node.params["dimension_numbers"].start_index_map
        return tuple(d for d in indexed if sizes[d] < own[d] or own[d] == 1)
    if node.op == "dynamic_slice":
        indices = enumerate(node.inputs[1:])
        return tuple(d for d, i in indices if i.is_data and node.shape[d] == 1)
    return ()


def picked(view: View, node: Node) -> View:
    dims = indexed_dims(node)
    if node.op == "gather":
        layout = gathered(view.layout, node)
    else:
        runs = enumerate(view.layout.dims)
        layout = view.layout.placed(() if n in dims else dim for n, dim in runs)
    return dataclasses.replace(view, layout=layout, picked=view.axes(dims))


def _joined(view: View, node: Node, side: int) -> Layout | None:
    """A view that reaches across its neighbours in a concatenation."""
    dim, layout = node.params["dimension"], view.layout
    if not is_tracked(layout.dims[dim]) and node.inputs[side].shape[dim] == 1:
        dims = list(layout.dims)
        dims[dim] = (Run(1, len(view.shape)),)
        layout = layout.placed(dims)
    start = sum(each.shape[dim] for each in node.inputs[:side])
    return window(layout, dim, -start, node.shape[dim])


def _moved(view: View, node: Node, side: int) -> View | None:
    if node.op == "concatenate":
        layout = _joined(view, node, side)
    else:
        layout = through(view.layout, node, side)
    if layout is None:
        return None
    if node.params.get("is_scanned"):
        view = dataclasses.replace(view, scanned=view.scanned + view.axes([0]))
    turned = view.axes(node.params["dimensions"]) if node.op == "rev" else ()
    return dataclasses.replace(view, layout=layout, mirrored=view.mirrored ^ {*turned})


def is_in_range(view: View) -> bool:
    """False for a view of which a slice left only its neighbours."""
    for axis, size in enumerate((*view.shape, 1)):
        runs = [run for dim in view.layout.dims for run in dim if run.axis == axis]
        first = view.layout.starts[axis]
        if first >= size or first + sum((r.size - 1) * r.step for r in runs) < 0:
            return False
    return True


def _with_number(view: View, node: Node, side: int) -> View | None:
    """The view after arithmetic with a fixed number. None if that is not affine."""
    number, scale, shift = node.inputs[side - 1].value, 1.0, 0.0
    if node.op == "div" and (side or number == 0):
        return None
    if node.op == "neg":
        scale = -1.0
    elif number is None or node.op == "select_n":
        return view
    elif node.op == "sub":
        scale, shift = (-1.0, number) if side else (1.0, -number)
    elif node.op == "add":
        shift = number
    else:
        scale = number if node.op == "mul" else 1 / number
    multiplier, offset = view.multiplier * scale, view.offset * scale + shift
    return dataclasses.replace(view, multiplier=multiplier, offset=offset)


_AFFINE = ("add", "sub", "mul", "div", "neg", "select_n")
_KEEPS_VIEWS = REARRANGING | {*_AFFINE, "concatenate", "dynamic_slice", "resize"}


def _after(view: View, node: Node, side: int) -> View | None:
    """What `node` makes of a view, or None if that is no view."""
    moved = _moved(view, node, side) if node.op in _KEEPS_VIEWS else None
    if moved is not None and node.op in _AFFINE:
        return _with_number(moved, node, side)
    return moved


def _combined(node: Node, operands: Mapping[int, Weight]) -> Weight:
    views: list[View] = []
    factors: list[View] = []
    mixed = {leaf for each in operands.values() for leaf in each.mixed}

    # A choice by a leaf's own values is a function of it, as inside softplus.
    choosing = operands[0].leaves if node.op == "select_n" and 0 in operands else ()

    def follow(own: Sequence[View], side: int) -> Iterator[View]:
        for view in own:
            new = _after(view, node, side)
            if new is None or view.leaf in choosing:
                mixed.add(view.leaf)
            elif node.op != "slice" or is_in_range(new):
                yield new

    for side, weight in operands.items():
        views += follow(weight.views, side)
        factors += follow(weight.factors, side)
    if node.op == "mul" and sum(bool(each.views) for each in operands.values()) == 2:
        largest = max(views, key=lambda view: view.size)
        views, factors = [largest], factors + [v for v in views if v is not largest]
    is_contracted = any(each.is_contracted for each in operands.values())
    is_contracted |= is_contraction(node)
    is_reduced = any(each.is_reduced for each in operands.values())
    is_reduced |= node.op in ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod")
    return Weight((*views,), (*factors,), frozenset(mixed), is_contracted, is_reduced)


def whole_view(node: Node) -> View:
    whole = Layout.whole(node.shape)
    layout = Layout(whole.dims, (*whole.starts, 0))
    return View(node.params["argument"], node.shape, layout)


def tokens_in(node: Node, weights: Mapping[Node, Weight]) -> int | None:
    """The leaf that stands in for data where two weights meet, as learned queries do.

    None if both are factors of one matrix: those meet in their narrowest axis.
    """
    if node.op != "dot_general" or not is_contraction(node):
        return None
    operands = [weights.get(each, Weight()) for each in node.inputs]
    if not all(each.views for each in operands):
        return None
    views = [max(each.views, key=lambda view: view.size) for each in operands]
    inner, outer, is_batched = 0, [], []
    for side, operand in enumerate(node.inputs):
        contracted, _, free = dot_dims(node, side)
        inner = math.prod(operand.shape[dim] for dim in contracted)
        outer.append(math.prod(operand.shape[dim] for dim in free))
        is_batched.append(any(views[side].layout.extent(dim) == 1 for dim in free))
    if views[0].leaf == views[1].leaf or (inner < min(outer) and not any(is_batched)):
        return None

    def likeness(side: int) -> tuple[bool, bool, bool]:
        """How much an operand looks like data, the strongest sign first."""
        is_computed = bool(operands[side].mixed) or len(operands[side].views) > 1
        return is_batched[side], is_computed, outer[side] != inner

    return views[max((0, 1), key=likeness)].leaf


def weight_of(node: Node, weights: Mapping[Node, Weight]) -> Weight | None:
    """What `node` is of the parameters, or None if it is data or a constant."""
    if node.op == "parameter":
        return Weight((whole_view(node),))
    operands = {n: weights[x] for n, x in enumerate(node.inputs) if x in weights}
    if not operands:
        return None
    if 0 in operands and indexed_dims(node):
        # Whole matrices are experts, still to meet the data. Rows are embeddings.
        views = tuple(picked(view, node) for view in operands[0].views)
        ranks = [sum(view.shape[a] > 1 for a in view.axes()) for view in views]
        return Weight(views) if min(ranks, default=0) > 1 else None
    is_index = node.op == "dynamic_slice" and 0 in operands
    if any(each.is_data for each in node.inputs) and not is_index:
        return None
    if node.op == "mul" and any(each.is_noise for each in node.inputs):
        return Weight()  # the size of a noise is its author's to set
    if len(operands) == 1 and is_contraction(node):
        return None
    is_root = node.op in ("sqrt", "rsqrt") and operands[0].views
    is_picked = any(view.picked for each in operands.values() for view in each.views)
    if is_root or (is_picked and node.op not in _KEEPS_VIEWS):
        return None
    return _combined(node, operands)
