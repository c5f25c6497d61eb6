"""What a kernel is for, from where its output goes."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jinit._graph.attention import Attention
from jinit._graph.branches import Branch
from jinit._graph.layout import AxisMap, AxisRange, at_destinations, through
from jinit._graph.nodes import REDUCTIONS, Node, dot_dims, reachable
from jinit._graph.signals import activations, carriers, is_meeting
from jinit._graph.uses import Use, Uses
from jinit._graph.weights import View


class Arrival(NamedTuple):
    """Part of a layer's output at a kernel, at an attention or at a join."""

    node: Node
    side: int
    layout: AxisMap  # as it last was known
    is_exact: bool  # whether that is its layout here


@dataclasses.dataclass
class _Route:
    """Where a layer's output arrives, and the axes along which other data weighs it."""

    arrivals: list[Arrival] = dataclasses.field(default_factory=list)
    weighed_axes: set[int] = dataclasses.field(default_factory=set)


def _weighed_axes(layout: AxisMap, node: Node, side: int) -> tuple[int, ...]:
    """The axes along which other data weighs the output, while the rest pass freely."""
    if node.kind not in ("product", "dot") or node.norm:
        return ()
    summed, batch, free = dot_dims(node, side)
    weighed = layout.axes([dim for dim in summed + batch if layout.extent(dim) > 1])
    passes = any(layout.extent(dim) > 1 for dim in free)
    is_apart = set(layout.axes(free)).isdisjoint(weighed)
    return weighed if passes and is_apart and node.inputs[1 - side].is_data else ()


class Projections:
    """Follows each kernel's output, and marks recurrences, experts and projections.

    Attributes:
        unit_slices: The slices that take some of a kernel's units, with its use and
            which of the units they hold.
    """

    def __init__(
        self,
        uses: Uses,
        branches: Mapping[Node, Branch],
        attentions: Sequence[Attention],
    ) -> None:
        self._uses, self._branches = uses, branches
        self._on_paths = set[Node]().union(
            *(branch.path for branch in branches.values())
        )
        self._attentions = {attention.scores: attention for attention in attentions}
        self._attentions |= {attention.mixture: attention for attention in attentions}
        self.unit_slices: dict[Node, tuple[View, AxisMap]] = {}
        self._routes = {
            use: self._follow(use.node, use.layout, use.view)
            for use in uses
            if use.kind == "kernel" and use.layout
        }
        for attention in attentions:
            self._mark_output(attention)
        feeders: dict[Use, list[Use]] = {use: [] for use in self._routes}
        for use, route in self._routes.items():
            for _, fed in self._fed_by(route):
                if use.node in self._on_paths:
                    feeders[fed].append(use)
                if fed.identity == use.identity:
                    use.is_recurrent = fed.is_recurrent = True
            if not any(arrival.node in self._attentions for arrival in route.arrivals):
                self._mark_experts(use)
        for use in self._routes:
            if use.projection is None and self._is_down(use, feeders[use]):
                use.projection = "down"
        for use, route in self._routes.items():
            if use.projection is None:
                use.shares = self._shares(use, route)
            if use.bias and use.bias.layout and len(use.shares) > 1:
                of_bias = self._follow(use.bias.node, use.bias.layout, use.bias.view)
                use.bias.shares = self._shares(use, of_bias)

    def _follow(self, start: Node, layout: AxisMap, view: View | None = None) -> _Route:
        """The route of the array at `start`, in which `view` has that layout."""
        route = _Route()
        seen: set[Arrival] = set()
        pending = [(start, layout, True)]
        while pending:
            source, layout, is_exact = pending.pop()
            for node in source.users:
                arrival = Arrival(node, node.inputs.index(source), layout, is_exact)
                if arrival in seen or (node.norm and node.kind in REDUCTIONS):
                    continue
                seen.add(arrival)
                is_end = node in self._branches or node in self._attentions
                if is_end or self._uses.kernels(node):
                    route.arrivals.append(arrival)
                    continue
                moved = through(layout, node, arrival.side) if is_exact else None
                if node.kind == "slice" and moved and view:
                    if not view.overlaps(moved):
                        continue
                    if moved.size < layout.size:
                        self.unit_slices.setdefault(node, (view, moved))
                if is_exact:
                    route.weighed_axes.update(_weighed_axes(layout, node, arrival.side))
                pending.append((node, moved or layout, moved is not None))
        return route

    def _fed_by(self, route: _Route) -> list[tuple[Arrival, Use]]:
        """The kernels whose input it is. An expert that it only picks is none."""
        fed = []
        for arrival in route.arrivals:
            for use in self._uses.kernels(arrival.node):
                if arrival.node.inputs[arrival.side] is use.data:
                    fed.append((arrival, use))
        return fed

    def _mark_output(self, attention: Attention) -> None:
        """Heads may be joined on the way to that kernel, but no positions pooled."""
        mixture, side = attention.mixture, attention.weights_side
        shape, free = mixture.inputs[side].shape, dot_dims(mixture, side).free
        dims = [
            (AxisRange(size, dim if dim in free else None),)
            for dim, size in enumerate(shape)
        ]
        positions = at_destinations(AxisMap.whole(shape).with_dims(dims), mixture, side)
        for arrival in self._follow(mixture, positions).arrivals:
            if arrival.is_exact:
                for use in self._uses.kernels(arrival.node):
                    use.projection = "output"

    def _way_in(self, use: Use) -> Collection[Node]:
        """What carries a kernel's input from the kernels before it. No router does."""

        def back(node: Node) -> list[Node]:
            is_end = node in self._branches or self._uses.kernels(node)
            return [] if is_end else carriers(node)

        return reachable(filter(None, [use.data]), back)

    def _is_first(self, use: Use) -> bool:
        """Whether it is a dense layer, and no other in its branch makes its input."""
        for node in self._way_in(use):
            kernels = self._uses.kernels(node)
            is_earlier = any(kernel.depth == use.depth for kernel in kernels)
            if is_earlier and node.kind == "dot" and node in self._on_paths:
                return False
        return use.node.kind == "dot"

    def _is_down(self, use: Use, feeders: Sequence[Use]) -> bool:
        """Whether it is the second of two dense layers that end a branch."""
        if use.join is None or use.node.kind != "dot":
            return False
        ups = [feeder for feeder in feeders if _width(feeder) >= _input_count(use)]
        if not ups or any(map(_mixes_positions, self._way_in(use))):
            return False
        return all(up.depth == use.depth and self._is_first(up) for up in ups)

    def _mark_experts(self, use: Use) -> None:
        """An output axis holds experts if a router weighs it, or a kernel pairs it."""
        outputs = set(use.view.axes()) - {*use.in_axes, *use.batch_axes}
        if use.node.kind != "dot" or len(outputs) < 2:
            return
        experts = set(self._routes[use].weighed_axes)
        readers = []
        for arrival, fed in self._fed_by(self._routes[use]):
            if arrival.is_exact and arrival.node.kind == "dot":
                readers.append((arrival, fed))
                paired = dot_dims(arrival.node, arrival.side).batch
                experts.update(arrival.layout.axes(paired))
        if experts & outputs and not outputs <= experts:
            use.batch_axes = tuple(sorted({*use.batch_axes, *experts & outputs}))
            for arrival, fed in readers:
                _mark_summed_experts(fed, arrival, experts)

    def _shares(self, use: Use, route: _Route) -> list[tuple[AxisMap, str | None]]:
        """Each part of a layer's output that goes its own way, and its projection."""
        shares: list[tuple[AxisMap, str | None]] = []
        for arrival in route.arrivals:
            attention = self._attentions.get(arrival.node)
            label = (
                attention.operand_of(arrival.node, arrival.side) if attention else None
            )
            if label is not None:
                shares.append((arrival.layout, label))
            if attention and label in ("query", "key"):
                use.head_size = attention.head_size
        for arrival, fed in self._fed_by(route):
            is_up = fed.projection == "down" and _width(use) >= _input_count(fed)
            if arrival.is_exact or not shares:
                shares.append((arrival.layout, "up" if is_up else None))
        return shares

    def mark_heads(self, outputs: Sequence[Node]) -> None:
        """A head's output reaches the model's and no further layer, unrectified."""
        inner = {use.identity for use, route in self._routes.items() if route.arrivals}

        def back(node: Node) -> list[Node]:
            is_layer = any(
                use.kind in ("kernel", "scale") for use in self._uses.at.get(node, ())
            )
            is_scaled = node.norm is not None and bool(node.norm.scales)
            is_mixed = node in self._branches or node in self._attentions
            if is_layer or is_scaled or is_mixed or is_meeting(node):
                return []
            return carriers(node)

        for node in reachable(outputs, back):
            for use in self._uses.kernels(node):
                activation = activations(use.output)[-1].curve.kind
                is_last = use.identity not in inner and use.projection is None
                use.is_head = is_last and activation not in ("relu", "rectifier")


def _input_count(use: Use) -> int:
    """How many inputs a kernel sums over."""
    return math.prod(use.view.shape[axis] for axis in use.in_axes)


def _width(use: Use) -> int:
    """How many outputs a kernel has, in one of its experts."""
    outputs = set(use.view.axes()) - {*use.in_axes, *use.batch_axes}
    return math.prod(use.view.shape[axis] for axis in outputs)


def _mark_summed_experts(use: Use, arrival: Arrival, experts: set[int]) -> None:
    """A kernel may sum over the experts of the one before, along with its inputs."""
    of_data = arrival.node.op.consumed[arrival.side]
    of_kernel = arrival.node.op.consumed[1 - arrival.side]
    for data_dim, kernel_dim in zip(of_data, of_kernel, strict=True):
        axes = set(arrival.layout.axes([data_dim]))
        if axes and axes <= experts:
            moved = use.view.axes([kernel_dim])
            use.in_axes = tuple(axis for axis in use.in_axes if axis not in moved)
            use.batch_axes = tuple(sorted({*use.batch_axes, *moved}))


def _mixes_positions(node: Node) -> bool:
    """As linear attention and a recurrence do, and a feed-forward block doesn't."""
    if node.kind == "concat":
        return node.op.is_scanned
    return node.kind in ("dot", "conv") and len(carriers(node)) > 1
