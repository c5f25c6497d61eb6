"""What a kernel is for, from where its output goes."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jinit._graph.attention import Attention, factor_of
from jinit._graph.branches import Branch
from jinit._graph.elementwise import stretch_after
from jinit._graph.layout import Layout, Run, dot_dims, dotted, through
from jinit._graph.nodes import Node, reachable
from jinit._graph.signals import PRODUCTS, carriers
from jinit._graph.uses import Use, Uses
from jinit._graph.weights import View, is_contraction, is_in_range


class Arrival(NamedTuple):
    """Part of a layer's output at a kernel, at an attention or at a stream."""

    node: Node
    side: int
    layout: Layout  # as it last was known
    is_exact: bool  # whether that is its layout here
    factor: float


@dataclasses.dataclass
class Flow:
    arrivals: list[Arrival] = dataclasses.field(default_factory=list)
    weighed_axes: set[int] = dataclasses.field(default_factory=set)


def _is_a_neighbours(layout: Layout | None, view: View | None) -> bool:
    """Whether these are the outputs of another leaf that the view was joined with."""
    if layout is None or view is None:
        return False
    return not is_in_range(dataclasses.replace(view, layout=layout))


def _is_weighing(node: Node, side: int) -> bool:
    is_product = node.op in ("mul", "dot_general") and not node.normalized_by
    return is_product and node.inputs[1 - side].is_data


def _weighed_axes(layout: Layout, node: Node, side: int) -> tuple[int, ...]:
    """The axes along which other data weighs the output, while the rest pass freely."""
    if node.op == "dot_general":
        contracted, batch, free = dot_dims(node, side)
        weighed = (*contracted, *batch)
    else:
        sizes = node.inputs[1 - side].shape
        weighed = tuple(dim for dim, size in enumerate(sizes) if size > 1)
        free = tuple(dim for dim, size in enumerate(sizes) if size == 1)
    passes = any(layout.extent(dim) > 1 for dim in free)
    is_apart = set(layout.axes(free)).isdisjoint(layout.axes(weighed))
    return layout.axes(weighed) if passes and is_apart else ()


class Flows:
    def __init__(
        self, uses: Uses, joins: Mapping[Node, Branch], attention: Sequence[Attention]
    ) -> None:
        self._uses, self._joins = uses, joins
        self._on_paths = {node for branch in joins.values() for node in branch.path}
        self._attention = {
            node: each for each in attention for node in (each.scores, each.mixture)
        }
        self._of = {
            use: self._follow(use.node, use.layout, use.view)
            for use in uses
            if use.kind == "kernel" and use.layout
        }
        for each in attention:
            self._mark_output(each)

    def _mark_output(self, attention: Attention) -> None:
        """Heads may be joined on the way to that kernel, but no positions pooled."""
        mixture, side = attention.mixture, attention.weights_side
        weights = Layout.whole(mixture.inputs[side].shape)
        free = dot_dims(mixture, side)[2]
        positions = weights.placed(
            runs if dim in free else (Run(runs[0].size),)
            for dim, runs in enumerate(weights.dims)
        )
        for arrival in self._follow(mixture, dotted(positions, mixture, side)).arrivals:
            if arrival.is_exact:
                for use in self._uses.kernels(arrival.node):
                    use.projection = "output"

    def _is_destination(self, node: Node) -> bool:
        is_layer = bool(self._uses.kernels(node))
        return is_layer or node in self._joins or node in self._attention

    def _follow(self, start: Node, layout: Layout, view: View | None = None) -> Flow:
        flow, seen = Flow(), set()
        pending = [(start, layout, True, 1.0)]
        while pending:
            source, layout, is_exact, factor = pending.pop()
            for node in source.users:
                side = node.inputs.index(source)
                if node.is_spread or (node, side, layout, is_exact) in seen:
                    continue
                seen.add((node, side, layout, is_exact))
                if self._is_destination(node):
                    flow.arrivals.append(Arrival(node, side, layout, is_exact, factor))
                    continue
                new = through(layout, node, side) if is_exact else None
                if node.op == "slice" and _is_a_neighbours(new, view):
                    continue
                if is_exact and _is_weighing(node, side):
                    flow.weighed_axes.update(_weighed_axes(layout, node, side))
                scaled = factor * factor_of(node)
                pending.append((node, new or layout, new is not None, scaled))
        return flow

    def _fed_by(self, flow: Flow) -> list[tuple[Arrival, Use]]:
        """The kernels whose input it is. An expert that it only picks is none."""
        return [
            (arrival, fed)
            for arrival in flow.arrivals
            for fed in self._uses.kernels(arrival.node)
            if arrival.node.inputs[arrival.side] is fed.data
        ]

    def _way_in(self, use: Use) -> Collection[Node]:
        """What carries a kernel's input from the kernels before it. No router does."""

        def back(node: Node) -> list[Node]:
            is_end = node in self._joins or self._uses.kernels(node)
            return [] if is_end else carriers(node)

        return reachable([use.data] if use.data else [], back)

    def _is_first(self, use: Use) -> bool:
        """Whether no dense layer in its branch makes its input."""
        inside = (node for node in self._way_in(use) if node in self._on_paths)
        earlier = (each for node in inside for each in self._uses.kernels(node))
        return not any(_is_dense_in(each, use.depth) for each in earlier)

    def _is_down(self, use: Use, feeders: Sequence[Use]) -> bool:
        """Whether it is the second of two dense layers that end a branch."""
        if not use.is_residual or use.node.op != "dot_general":
            return False
        ups = [each for each in feeders if _width(each) >= _inputs(use)]
        if not ups or any(map(_mixes_positions, self._way_in(use))):
            return False
        return all(_is_dense_in(up, use.depth) and self._is_first(up) for up in ups)

    def mark(self) -> None:
        """Finds recurrences, experts and projections."""
        feeders: dict[Use, list[Use]] = {use: [] for use in self._of}
        for use, flow in self._of.items():
            for _, fed in self._fed_by(flow):
                if use.node in self._on_paths:
                    feeders[fed].append(use)
                if fed.identity == use.identity:
                    use.is_recurrent = fed.is_recurrent = True
            if not any(a.node in self._attention for a in flow.arrivals):
                self._mark_experts(use)
        for use in self._of:
            if use.projection is None and self._is_down(use, feeders[use]):
                use.projection = "down"
        for use, flow in self._of.items():
            if use.projection is None:
                self._mark_shares(use, flow)

    def _mark_experts(self, use: Use) -> None:
        outputs = set(use.view.axes()) - {*use.in_axes, *use.batch_axes}
        if use.node.op != "dot_general" or len(outputs) < 2:
            return
        experts = set(self._of[use].weighed_axes)
        fed = [
            (arrival, each)
            for arrival, each in self._fed_by(self._of[use])
            if arrival.is_exact and arrival.node.op == "dot_general"
        ]
        for arrival, _ in fed:
            experts.update(arrival.layout.axes(dot_dims(arrival.node, arrival.side)[1]))
        if not experts & outputs or outputs <= experts:
            return
        use.batch_axes = tuple(sorted({*use.batch_axes, *experts & outputs}))
        for arrival, each in fed:
            _mark_summed_experts(each, arrival, experts)

    def _shares(self, use: Use, flow: Flow) -> list[tuple[Layout, str | None]]:
        shares: list[tuple[Layout, str | None]] = []
        factors: dict[str, float] = {}
        for arrival in flow.arrivals:
            if attention := self._attention.get(arrival.node):
                label = attention.operand_of(arrival.node, arrival.side)
                if label in ("query", "key"):
                    use.head_size = attention.head_size
                    on_scores = attention.factor if label == "query" else 1
                    factors[label] = abs(arrival.factor * on_scores)
                shares += [(arrival.layout, label)] if label else []
        use.logit_factor = math.prod(factors.values())
        for arrival, fed in self._fed_by(flow):
            is_up = fed.projection == "down" and _width(use) >= _inputs(fed)
            if arrival.is_exact or not shares:
                shares.append((arrival.layout, "up" if is_up else None))
        return shares

    def _mark_shares(self, use: Use, flow: Flow) -> None:
        use.shares = self._shares(use, flow)
        bias = use.bias
        if bias and bias.layout and len(use.shares) > 1:
            factor = use.logit_factor
            of_bias = self._follow(bias.node, bias.layout, bias.view)
            bias.shares = self._shares(use, of_bias)
            use.logit_factor = factor

    def mark_heads(self, outputs: Sequence[Node]) -> None:
        """A head's output reaches the model's and no further layer, unrectified."""
        inner = {use.identity for use, flow in self._of.items() if flow.arrivals}

        def back(node: Node) -> list[Node]:
            kinds = {use.kind for use in self._uses.at.get(node, ())}
            if node in self._joins or node in self._attention or kinds & _LAYER_KINDS:
                return []
            inputs = carriers(node)
            learned = {each for each in inputs if each.is_learned}
            is_meeting = node.op in PRODUCTS and len(learned) > 1
            is_scaled = any(x.is_spread and x in self._uses.at for x in node.inputs)
            return [] if is_meeting or is_scaled else inputs

        for node in reachable(outputs, back):
            for use in self._uses.kernels(node):
                is_last = use.identity not in inner and use.projection is None
                use.is_head = is_last and not _is_rectified(use.output)


_LAYER_KINDS = {"kernel", "scale"}


def _is_rectified(node: Node) -> bool:
    below, middle, above = stretch_after(node)(np.array([-4.0, 0.0, 4.0]))
    return bool(abs(middle) < 1e-6 and abs(above) > 2 * abs(below))


def _inputs(use: Use) -> int:
    return math.prod(use.view.shape[axis] for axis in use.in_axes)


def _width(use: Use) -> int:
    own = set(use.view.axes()) - {*use.in_axes, *use.batch_axes}
    return math.prod(use.view.shape[axis] for axis in own)


def _mark_summed_experts(use: Use, arrival: Arrival, experts: set[int]) -> None:
    """A kernel may sum over the experts of the one before, along with its inputs."""
    of_data = dot_dims(arrival.node, arrival.side)[0]
    of_kernel = dot_dims(arrival.node, 1 - arrival.side)[0]
    for data_dim, kernel_dim in zip(of_data, of_kernel, strict=True):
        axes = set(arrival.layout.axes([data_dim]))
        if axes and axes <= experts:
            moved = use.view.axes([kernel_dim])
            use.in_axes = tuple(axis for axis in use.in_axes if axis not in moved)
            use.batch_axes = tuple(sorted({*use.batch_axes, *moved}))


def _mixes_positions(node: Node) -> bool:
    """As linear attention and a recurrence do, and a feed-forward block doesn't."""
    if node.op == "collect":
        return True
    return is_contraction(node) and len(carriers(node)) > 1


def _is_dense_in(use: Use, depth: int | None) -> bool:
    return use.node.op == "dot_general" and use.depth == depth
