"""What a kernel is for, from where its output goes.

Each kernel's output is followed until it arrives at another kernel, at an attention or
at a join. That shows queries, keys and values, the output projection of an attention,
the "up" and "down" of a feed-forward block, recurrences, experts and heads.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jinit._graph.attention import Attention
from jinit._graph.branches import Branch
from jinit._graph.layout import AxisMap, AxisRange, at_destinations, through
from jinit._graph.nodes import REDUCTIONS, Node, dot_dims, reachable
from jinit._graph.signals import activations, carriers, multiplies_signals
from jinit._graph.uses import Use, Uses
from jinit._graph.weights import View


class _Arrival(NamedTuple):
    """Part of a layer's output, as the input `side` of `node`."""

    node: Node
    side: int
    layout: AxisMap  # as it last was known
    is_exact: bool  # whether that is its layout here


@dataclasses.dataclass
class _Route:
    """Where a layer's output ends up, and the axes along which other data weighs it."""

    arrivals: list[_Arrival] = dataclasses.field(default_factory=list)
    # The kernels whose input it is. An expert that it only picks is none.
    readers: list[tuple[_Arrival, Use]] = dataclasses.field(default_factory=list)
    weighed_axes: set[int] = dataclasses.field(default_factory=set)


class Projections:
    """Follows each kernel's output, and marks on its use what it is for.

    Attributes:
        unit_slices: The slices that take some of a kernel's units, with its view and
            the layout of the units that they hold.
    """

    def __init__(
        self,
        uses: Uses,
        branches: Mapping[Node, Branch],
        attention_at: Mapping[Node, Attention],
    ) -> None:
        self._uses, self._branches, self._attention_at = uses, branches, attention_at
        paths = [branch.path for branch in branches.values()]
        self._on_paths = set[Node]().union(*paths)
        self.unit_slices: dict[Node, tuple[View, AxisMap]] = {}
        self._routes = {
            use: self._follow(use.node, use.kernel_layout, use.view)
            for use in uses
            if use.kind == "kernel"
        }

    def mark(self, attentions: Sequence[Attention], outputs: Sequence[Node]) -> None:
        """Marks all kernels. Each step needs the marks of those before it."""
        for attention in attentions:
            self._mark_output(attention)
        feeders: dict[Use, list[Use]] = {use: [] for use in self._routes}
        for use, route in self._routes.items():
            for _, reader in route.readers:
                if use.node in self._on_paths:
                    feeders[reader].append(use)
                if reader.identity == use.identity:
                    use.is_recurrent = reader.is_recurrent = True
            if not any(end.node in self._attention_at for end in route.arrivals):
                _mark_experts(use, route)
        for use in self._routes:
            if use.projection is None and self._is_down(use, feeders[use]):
                use.projection = "down"
        for use, route in self._routes.items():
            if use.projection is None:
                use.shares = self._shares(use, route)
            if use.bias and use.bias.layout and len(use.shares) > 1:
                of_bias = self._follow(use.bias.node, use.bias.layout, use.bias.view)
                use.bias.shares = self._shares(use, of_bias)
        self._mark_heads(outputs)

    def _is_stop(self, node: Node) -> bool:
        """Whether a route ends here: at a join, an attention or a kernel."""
        is_mixed = node in self._branches or node in self._attention_at
        return is_mixed or bool(self._uses.kernels(node))

    def _follow(self, start: Node, layout: AxisMap, view: View | None = None) -> _Route:
        """The route of the array at `start`, in which `view` has that layout."""
        route = _Route()
        seen: set[_Arrival] = set()
        pending = [(start, layout, True)]
        while pending:
            source, layout, is_exact = pending.pop()
            for node in source.users:
                arrival = _Arrival(node, node.inputs.index(source), layout, is_exact)
                if arrival in seen or (node.norm and node.kind in REDUCTIONS):
                    continue
                seen.add(arrival)
                if self._is_stop(node):
                    route.arrivals.append(arrival)
                    fed = [
                        use for use in self._uses.kernels(node) if use.data is source
                    ]
                    route.readers += [(arrival, use) for use in fed]
                    continue
                moved = None
                if is_exact:
                    moved = through(layout, node, arrival.side)
                    route.weighed_axes.update(_weighed_axes(arrival))
                if node.kind == "slice" and moved and view:
                    if not view.overlaps(moved):
                        continue
                    if moved.size < layout.size:
                        self.unit_slices.setdefault(node, (view, moved))
                pending.append((node, moved or layout, moved is not None))
        return route

    def _mark_output(self, attention: Attention) -> None:
        """Marks the kernels that take an attention's result, position by position.

        Heads may be joined on the way there, but no positions pooled.
        """
        mixture, side = attention.mixture, attention.weights_side
        shape, free = mixture.inputs[side].shape, dot_dims(mixture, side).free
        dims = [
            (AxisRange(size, dim if dim in free else None),)
            for dim, size in enumerate(shape)
        ]
        positions = at_destinations(AxisMap.whole(shape).with_dims(dims), mixture, side)
        arrivals = self._follow(mixture, positions).arrivals
        for use in self._uses.kernels_in(end.node for end in arrivals if end.is_exact):
            use.projection = "output"

    def _way_in(self, use: Use) -> Collection[Node]:
        """The nodes that carry a kernel's input from the kernels or joins before it."""
        return reachable(
            [use.kernel_input],
            carriers,
            until=lambda node: node in self._branches or self._uses.kernels(node),
        )

    def _is_first(self, use: Use) -> bool:
        """Whether it is a dense layer, and no other in its branch makes its input."""
        earlier = self._uses.kernels_in(self._on_paths.intersection(self._way_in(use)))
        depths = {kernel.depth for kernel in earlier if kernel.node.kind == "dot"}
        return use.node.kind == "dot" and use.depth not in depths

    def _is_down(self, use: Use, feeders: Sequence[Use]) -> bool:
        """Whether it is the second of two dense layers that end a branch."""
        if use.join is None or use.node.kind != "dot":
            return False
        ups = [feeder for feeder in feeders if _fills(feeder, use)]
        if not ups or any(map(_mixes_positions, self._way_in(use))):
            return False
        return all(up.depth == use.depth and self._is_first(up) for up in ups)

    def _shares(self, use: Use, route: _Route) -> list[tuple[AxisMap, str | None]]:
        """Each part of a layer's output that goes its own way, and its projection.

        It also notes the head size of queries and keys on `use`.
        """
        shares: list[tuple[AxisMap, str | None]] = []
        for node, side, layout, _ in route.arrivals:
            attention = self._attention_at.get(node)
            label = attention.operand_of(node, side) if attention else None
            if label is not None:
                shares.append((layout, label))
            if attention and node is attention.scores:
                use.head_size = attention.head_size
        for arrival, reader in route.readers:
            is_up = reader.projection == "down" and _fills(use, reader)
            if arrival.is_exact or not shares:
                shares.append((arrival.layout, "up" if is_up else None))
        return shares

    def _mark_heads(self, outputs: Sequence[Node]) -> None:
        """Marks the kernels that reach the outputs unrectified, and no other layer."""
        inner = {use.identity for use, route in self._routes.items() if route.arrivals}

        def is_end(node: Node) -> bool:
            has_scales = node.norm is not None and bool(node.norm.scales)
            is_scaled = has_scales or bool(self._uses.of_kind(node, "scale"))
            return is_scaled or self._is_stop(node) or multiplies_signals(node)

        for use in self._uses.kernels_in(reachable(outputs, carriers, until=is_end)):
            activation = activations(use.output)[-1].curve.kind
            is_last = use.identity not in inner and use.projection is None
            use.is_head = is_last and activation not in ("relu", "rectifier")


def _weighed_axes(arrival: _Arrival) -> tuple[int, ...]:
    """The axes along which other data weighs the output, while the rest pass freely."""
    node, side, layout, _ = arrival
    if node.kind not in ("product", "dot") or node.norm:
        return ()
    summed, batch, free = dot_dims(node, side)
    weighed = layout.axes([dim for dim in summed + batch if layout.extent(dim) > 1])
    passes = any(layout.extent(dim) > 1 for dim in free)
    is_apart = set(layout.axes(free)).isdisjoint(weighed)
    return weighed if passes and is_apart and node.inputs[1 - side].is_data else ()


def _width_axes(kernel: Use) -> set[int]:
    """The axes of a kernel's outputs, in one of its experts."""
    return set(kernel.view.axes()) - {*kernel.in_axes, *kernel.batch_axes}


def _fills(feeder: Use, reader: Use) -> bool:
    """Whether one kernel has as many outputs as the next has inputs, or more."""
    width = feeder.view.size_of(_width_axes(feeder))
    return width >= reader.view.size_of(reader.in_axes)


def _mark_experts(use: Use, route: _Route) -> None:
    """Marks an output axis as one of experts, where the route shows that it is.

    A router then weighs the output along it, or the next kernel has a matrix for each.
    """
    outputs = _width_axes(use)
    if use.node.kind != "dot" or len(outputs) < 2:
        return
    experts = set(route.weighed_axes)
    readers = [
        (arrival, reader)
        for arrival, reader in route.readers
        if arrival.is_exact and arrival.node.kind == "dot"
    ]
    for arrival, _ in readers:
        experts.update(arrival.layout.axes(dot_dims(arrival.node, arrival.side).batch))
    if experts & outputs and not outputs <= experts:
        use.batch_axes = tuple(sorted({*use.batch_axes, *experts & outputs}))
        for arrival, reader in readers:
            _mark_summed_experts(reader, arrival, experts)


def _mark_summed_experts(reader: Use, arrival: _Arrival, experts: set[int]) -> None:
    """Marks the axes on which a kernel sums over the experts of the one before it."""
    of_data = arrival.node.op.consumed[arrival.side]
    of_kernel = arrival.node.op.consumed[1 - arrival.side]
    for data_dim, kernel_dim in zip(of_data, of_kernel, strict=True):
        axes = set(arrival.layout.axes([data_dim]))
        if axes and axes <= experts:
            moved = reader.view.axes([kernel_dim])
            reader.in_axes = tuple(axis for axis in reader.in_axes if axis not in moved)
            reader.batch_axes = tuple(sorted({*reader.batch_axes, *moved}))


def _mixes_positions(node: Node) -> bool:
    """Whether a node mixes a sequence, as linear attention and a recurrence do."""
    if node.kind == "concat":
        return node.op.is_scanned
    return node.kind in ("dot", "conv") and len(carriers(node)) > 1
