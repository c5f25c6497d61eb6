"""What a parameter is, from the operation that joins it with the data."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

from jinit._core.geometry import Shape
from jinit._graph.elementwise import FUNCTIONS
from jinit._graph.layout import Layout, Run, dot_dims, dotted, through
from jinit._graph.magnitudes import WeightNorm
from jinit._graph.nodes import REARRANGING, Node, before_rearranging
from jinit._graph.signals import PRODUCTS
from jinit._graph.weights import (
    View,
    Weight,
    indexed_dims,
    is_contraction,
    picked,
    whole_view,
)

UseKind: TypeAlias = Literal["kernel", "lookup", "token", "scale", "bias", "other"]
_INSERTING = ("concatenate", "select_n", "dynamic_update_slice", "scatter")


@dataclasses.dataclass(eq=False)
class Use:
    """One meeting of a parameter with the data, and what is found out about it."""

    kind: UseKind
    view: View
    node: Node
    data: Node | None = None
    layout: Layout | None = None  # where the parameter's axes are in `node`
    in_axes: Shape = ()
    batch_axes: Shape = ()
    owner: "Use | None" = None  # of a bias
    bias: "Use | None" = None
    spread: Node | None = None  # of a norm

    projection: str | None = None
    # For a fused kernel or its bias, the layout of each share and what that is for.
    shares: list[tuple[Layout, str | None]] = dataclasses.field(default_factory=list)
    is_recurrent: bool = False
    is_residual: bool = False
    is_head: bool = False
    is_time_step: bool = False
    depth: int | None = None
    head_size: int | None = None
    logit_factor: float = 1.0

    @property
    def identity(self) -> tuple[int, Shape]:
        """Equal for the uses of one layer, in each step of a loop."""
        return self.view.leaf, self.view.layout.starts

    @property
    def output(self) -> Node:
        return self.bias.node if self.bias else self.node


@dataclasses.dataclass
class Uses:
    at: dict[Node, list[Use]] = dataclasses.field(default_factory=dict)
    unclear: set[int] = dataclasses.field(default_factory=set)  # leaves
    # The leaves whose product is added to a kernel.
    factors: set[int] = dataclasses.field(default_factory=set)
    # Products of data with a function of parameters, such as -exp(A), and that data.
    decays: dict[Node, Node] = dataclasses.field(default_factory=dict)

    def __iter__(self) -> Iterator[Use]:
        return (use for uses in self.at.values() for use in uses)

    def kernels(self, node: Node) -> list[Use]:
        return [use for use in self.at.get(node, ()) if use.kind == "kernel"]

    def by_leaf(self) -> dict[int, list[Use]]:
        found = defaultdict(list)
        for use in self:
            found[use.view.leaf].append(use)
        return found


def _is_one_hot(node: Node) -> bool:
    source = before_rearranging(node)
    origins = [before_rearranging(each).op for each in source.inputs]
    return source.op == "eq" and "iota" in origins


def _kernel(view: View, node: Node, side: int) -> Use:
    data = node.inputs[1 - side]
    if node.op == "dot_general":
        contracted, batch, _ = dot_dims(node, side)
        batch += node.params.get("groups", ())
        kind: UseKind = "lookup" if _is_one_hot(data) else "kernel"
        axes = view.axes(contracted), view.axes(batch) + view.picked
        return Use(kind, view, node, data, dotted(view.layout, node, side), *axes)
    numbers = node.params["dimension_numbers"]
    outputs, inputs, *_ = numbers.rhs_spec
    dims = [(Run(size),) for size in node.shape]
    layout = view.layout.placed(
        view.layout.dims[outputs] if dim == numbers.out_spec[1] else runs
        for dim, runs in enumerate(dims)
    )
    # Under vmap, the kernels of several models become the groups of one.
    models = {run.axis for run in view.layout.dims[outputs][:-1]} & {*view.axes()}
    batch = tuple(axis for axis in view.axes() if axis in models)
    return Use("kernel", view, node, data, layout, view.axes([inputs]), batch)


def _is_summed(view: View, node: Node) -> bool:
    """Whether a matrix weighs a sum, though it has no outputs of its own."""
    is_matrix = sum(view.shape[axis] > 1 for axis in view.axes()) > 1
    is_summed = all(user.op == "reduce_sum" for user in node.users) and bool(node.users)
    return is_matrix and node.op == "mul" and is_summed


def _spread_beside(node: Node, data: Node) -> Node | None:
    """The spread in the product that `node` is part of, in whichever order."""
    if data.is_spread:
        return data
    later = node.users[0].normalized_by if len(node.users) == 1 else None
    return data.normalized_by or later


def _covers(view: View, layout: Layout, owner: Use, outputs: Layout) -> bool:
    """Whether a view has one entry for each of a layer's outputs, and no more."""
    for dim in range(len(layout.dims)):
        own, wanted = layout.extent(dim), outputs.extent(dim)
        # A single number is added as it is, with no dimensions.
        axes = view.axes([dim] if view.layout.dims else None)
        is_cut_to_one = own == 1 and any(view.shape[a] > 1 for a in axes)
        is_shared = own == 1 and set(outputs.axes([dim])) <= set(owner.batch_axes)
        if is_cut_to_one or not (own == wanted or is_shared):
            return False
    return True


class _Finder:
    def __init__(
        self, weights: Mapping[Node, Weight], norms: Mapping[int, WeightNorm]
    ) -> None:
        self._weights = weights
        self._magnitudes = norms.keys()
        self._normalized = {each.kernel for each in norms.values()}
        # The nodes that hold the whole output of layers which have no bias yet.
        self._unbiased: dict[Node, list[tuple[Use, Layout]]] = {}
        self.uses = Uses()

    def _is_normalizing(self, node: Node) -> bool:
        """Whether this applies a weight norm to the output of its kernel."""
        own = [self._weights[each] for each in node.inputs if each in self._weights]
        if node.op not in ("mul", "div") or len(own) != 1:
            return False
        viewed = {view.leaf for view in own[0].views}
        others = own[0].leaves - self._magnitudes - self._normalized
        return viewed <= self._magnitudes and not others

    def visit(self, node: Node) -> None:
        if self._magnitudes and self._is_normalizing(node):
            self._unbiased[node] = self._passed_on(node, is_linear=True)
            return
        found = [
            use
            for side, operand in enumerate(node.inputs)
            if operand in self._weights
            for use in self._uses(self._weights[operand], node, side)
        ]
        found = found or self._experts_bias(node)
        if node.op == "parameter":
            found = [Use("token", whole_view(node), node)]
        if found:
            self.uses.at[node] = found
            layers = [use for use in found if use.kind in ("kernel", "scale")]
            self._unbiased[node] = [(u, u.layout) for u in layers if u.layout]
        elif passed := self._passed_on(node):
            self._unbiased[node] = passed

    def _experts_bias(self, node: Node) -> list[Use]:
        """Rows that the data picks are an embedding, unless they meet an expert."""
        if node.op != "add":
            return []
        for data, rows in (node.inputs, node.inputs[::-1]):
            source = before_rearranging(rows)
            lookups = [u for u in self.uses.at.get(source, ()) if u.kind == "lookup"]
            experts = [u for u, _ in self._unbiased.get(data, ()) if u.batch_axes]
            if lookups and experts:
                del self.uses.at[source]
                owner = experts[0]
                owner.bias = Use("bias", lookups[0].view, node, data, owner=owner)
                return [owner.bias]
        return []

    def _passed_on(
        self, node: Node, is_linear: bool = False
    ) -> list[tuple[Use, Layout]]:
        """The layers whose whole output `node` still holds, ready for a bias."""
        passed = []
        is_linear |= node.op in _LINEAR or (
            node.op in PRODUCTS and sum(x.is_learned for x in node.inputs) == 1
        )
        for side, operand in enumerate(node.inputs):
            for use, layout in self._unbiased.get(operand, ()):
                # A norm may multiply its scale with the statistics before the data.
                is_norm = use.kind == "scale" and node.op in ("mul", "div")
                is_kept = len(operand.users) == 1 or node.op != "add"
                if (is_linear or is_norm) and is_kept:
                    new = through(layout, node, side)
                    if new is not None and new.size == layout.size:
                        passed.append((use, new))
        return passed

    def _uses(self, weight: Weight, node: Node, side: int) -> Iterator[Use]:
        """A use for each view in `weight`. Its other leaves are only noted."""
        is_layer = is_contraction(node) and (node.op == "dot_general" or side == 1)
        is_lookup = bool(indexed_dims(node)) and side == 0
        is_known = node.op in _KNOWN or (node.op == "dot_general" and not is_layer)
        is_summary = weight.is_reduced and not weight.views
        if is_layer and weight.is_contracted and weight.views:
            self.uses.factors |= weight.mixed
        elif weight.is_contracted or is_summary or not is_known:
            self.uses.unclear |= weight.mixed
        is_decay = weight.mixed and not weight.views and not is_layer
        if is_decay and node.op in ("mul", "dot_general"):
            self.uses.decays[node] = node.inputs[1 - side]
        for view in weight.views:
            if is_layer:
                yield _kernel(view, node, side)
            elif is_lookup or view.picked:
                rows = picked(view, node) if is_lookup else view
                yield Use("lookup", rows, node, None, rows.layout, rows.picked)
            elif is_known and not _is_summed(view, node):
                yield self._elementwise(view, node, side)
            else:
                self.uses.unclear.add(view.leaf)

    def _elementwise(self, view: View, node: Node, side: int) -> Use:
        data = next((each for each in node.inputs if each.is_data), None)
        layout = through(view.layout, node, side)
        use = Use("other", view, node, data, layout)
        if node.op in _INSERTING:
            use.kind = "token" if view.size > 1 else "other"
        elif data is None or layout is None:
            pass
        elif node.op == "mul" and view.size > 1:
            use.spread = _spread_beside(node, data)
            use.kind = "scale" if use.spread else "other"
            is_added_back = any(u.op == "add" and data in u.inputs for u in node.users)
            if use.spread and is_added_back:  # x + x * scale
                use.view = dataclasses.replace(view, offset=view.offset + 1)
        elif node.op == "add" or (node.op == "sub" and side == 0):
            self._added(use, data, layout)
        return use

    def _added(self, use: Use, data: Node, layout: Layout) -> None:
        view, side = use.view, use.node.inputs.index(data)
        # Of joined kernels, a bias has the one that is as far along as itself.
        shift, layers = min(layout.starts), self._unbiased.get(data, ())
        for owner, outputs in sorted(layers, key=lambda x: min(x[1].starts) != shift):
            moved = through(outputs, use.node, side)
            if len(data.users) == 1 and moved and _covers(view, layout, owner, moved):
                use.kind, use.owner, owner.bias = "bias", owner, use
                return
        lengths = [view.shape[axis] for axis in view.axes()]
        if data.normalized_by and sum(size > 1 for size in lengths) == 1:
            use.kind, use.spread = "bias", data.normalized_by
        elif len(lengths) > 1 and view.size > 1:
            use.kind = "token"


_LINEAR = REARRANGING | {"add", "gather", "pad", "reduce_sum", "scatter-add"}
_KNOWN = {*FUNCTIONS, *_INSERTING}


def find_uses(
    nodes: Sequence[Node],
    weights: Mapping[Node, Weight],
    norms: Mapping[int, WeightNorm],
) -> Uses:
    finder = _Finder(weights, norms)
    for node in nodes:
        if node.is_data:
            finder.visit(node)
    return finder.uses
