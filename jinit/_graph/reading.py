"""Reading each parameter from a traced forward pass."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from jinit._core.geometry import Shape
from jinit._graph.attention import Attention, factor_of, find_attention
from jinit._graph.branches import find_branches, mark_depths
from jinit._graph.carries import find_carries
from jinit._graph.elementwise import (
    is_dropout,
    is_pointwise,
    stretch_after,
    stretch_before,
)
from jinit._graph.fills import Fills
from jinit._graph.flattening import flatten
from jinit._graph.flows import Flows
from jinit._graph.images import flattened_channels
from jinit._graph.magnitudes import find_weight_norms
from jinit._graph.nodes import REARRANGING, Node, before_rearranging, reachable
from jinit._graph.signals import separate
from jinit._graph.specs import fused_layout, labels_of, other, spec_of_use
from jinit._graph.time_steps import mark_time_steps
from jinit._graph.typical import mark_typical
from jinit._graph.uses import Use, Uses, find_uses
from jinit._params.context import LayerContext, Source
from jinit._params.spec import Spec


class Computation:
    """A forward pass, with its layers, branches and attention found.

    Args:
        jaxpr: Takes the model's arrays and its inputs, in any order.
        sources: For each of those: "parameter", "statistic", "input" or "constant".
        fills: The number that a parameter starts at, by its place among those.
    """

    def __init__(
        self, jaxpr: Any, sources: Sequence[str], fills: Fills = lambda _: None
    ) -> None:
        self.nodes, self.outputs = flatten(jaxpr, sources)
        weights = separate(self.nodes)
        norms = find_weight_norms(self.nodes)
        self.weight_norms = {n: each for n, each in norms.items() if each.is_direct}
        # Magnitudes that pass a function first, so that no rule can set them.
        self.indirect_magnitudes = [n for n in norms if n not in self.weight_norms]
        self.uses: Uses = find_uses(self.nodes, weights, self.weight_norms)
        self.attention: list[Attention] = find_attention(self.nodes, self.uses)
        mixtures = {each.mixture for each in self.attention}
        self.branches = find_branches(self.nodes, self.uses)
        mark_depths(self.branches, self.uses, mixtures)
        flows = Flows(self.uses, self.branches, self.attention)
        flows.mark()
        flows.mark_heads(self.outputs)
        mark_time_steps(self.uses)
        # Last, so that what a parameter is never depends on any one's value.
        mark_typical(self.nodes, self.uses, fills)
        self._by_leaf = self.uses.by_leaf()
        self._shapes = {
            node.params["argument"]: node.shape
            for node in self.nodes
            if node.op == "parameter"
        }
        self._levels: dict[Node, int] = {}
        for node in self.nodes:
            before = max((self._levels[each] for each in node.inputs), default=0)
            self._levels[node] = before + bool(self.uses.kernels(node))
        carries = find_carries(self.uses, self.branches)
        self._carries = dict(carries.values())
        highways = [node for node, (_, c) in carries.items() if not c.is_in_cell]
        self._sources: dict[Node, Source] = {
            **dict.fromkeys([*self.branches, *highways], "stream"),
            **dict.fromkeys(mixtures, "attention"),
        }
        for use in self.uses:
            if use.kind == "other" and is_pointwise(use.node):
                continue  # a part of an activation
            self._sources[use.node] = _SOURCES[(use.owner or use).kind]
            if use.kind in ("kernel", "lookup"):
                self._sources[_scaled_output(use)[0]] = _SOURCES[use.kind]

    def read(self, leaf: int) -> Spec | str | None:
        """What the argument `leaf` is; or why that is unclear; None if it is unused."""
        if leaf not in self._shapes:
            return None
        uses, shape = self._by_leaf.get(leaf, []), self._shapes[leaf]
        if not uses and leaf in self.uses.factors:
            return dataclasses.replace(other(shape), layer="lora")
        if not uses and leaf in self.uses.unclear and len(shape) > 1:
            return "it is transformed in a way that jinit can't follow"
        if not uses:
            return other(shape)
        if any(use.kind == "lookup" for use in uses):
            # A table may also be the head, and its rows tokens.
            uses = [use for use in uses if use.kind not in ("kernel", "token")]
        if len({use.node.address for use in uses}) == 1:
            # A loop's last step drops its carry, so a term may look like a bias there.
            uses = [use for use in uses if use.kind == "other"] or uses
        if any(use.is_recurrent for use in uses):
            uses = [dataclasses.replace(use, is_recurrent=True) for use in uses]
        specs = [spec_of_use(use) for use in uses]
        if None in specs:
            return "one of its axes holds both inputs and outputs, or experts"
        meanings = {_meaning(spec): spec for spec in specs if spec}
        if len(meanings) > 1:
            roles = " and as ".join(sorted({spec.role for spec in meanings.values()}))
            return f"it is used in conflicting ways, as {roles}"
        (spec,) = meanings.values()
        if any(each and each.offset != spec.offset for each in specs):
            return dataclasses.replace(spec, offset=0.0)
        return spec

    def located(self, leaf: int, spec: Spec) -> Spec:
        """`spec` with the place in the model of each of its layers."""
        uses = self._by_leaf.get(leaf)
        if not uses:
            return dataclasses.replace(spec, contexts=(LayerContext(),))
        axes, shape = spec.weight.stack_axes, self._shapes[leaf]
        by_place: dict[tuple[int | None, ...], list[Use]] = {}
        for use in uses:
            by_place.setdefault(tuple(map(use.view.place.get, axes)), []).append(use)
        contexts = {place: self._site(own) for place, own in by_place.items()}
        first = next(iter(contexts))
        # Where the computation takes all of an axis at once, its layers share a site.
        indices = [
            [None] * shape[axis] if index is None else range(shape[axis])
            for axis, index in zip(axes, first, strict=True)
        ]
        places = itertools.product(*indices)
        located = tuple(contexts.get(place, contexts[first]) for place in places)
        fused = None if spec.gates else fused_layout(by_place[first], axes)
        return dataclasses.replace(
            spec, contexts=located or (LayerContext(),), fused=fused
        )

    def is_time_step(self, leaf: int) -> bool:
        return any(use.is_time_step for use in self._by_leaf.get(leaf, ()))

    def _site(self, uses: Sequence[Use]) -> LayerContext:
        layers = [use.owner or use for use in uses]
        first = layers[0]
        labels = {label for use in layers for label in labels_of(use)}
        site = LayerContext(
            projection=labels.pop() if len(labels) == 1 else None,
            residual=first.is_residual,
            depth=first.depth,
            head=any(use.is_head for use in layers),
            order=first.node.number,
            level=self._levels[first.node],
            turns=len({self._levels[use.node] for use in layers}),
            multiplier=uses[0].view.multiplier,
            output_factor=_scaled_output(first)[1],
            is_strided=max(first.node.params.get("window_strides") or [1]) > 1,
            carry=next(filter(None, map(self._carries.get, uses)), None),
            head_size=first.head_size,
            logit_factor=first.logit_factor,
        )
        # A recurrent kernel meets its real input only in the second step.
        kernels = [use for use in layers if use.kind == "kernel" and use.data]
        kernel = next((use for use in kernels if use.data and use.data.is_data), None)
        if kernel is None or kernel.data is None or uses[0].kind == "bias":
            return site
        before, origins = stretch_before(kernel.data, self._sources)
        if kernel.is_recurrent and (again := kernels[-1].data):
            function, taken = stretch_before(again, self._sources)
            # A cell adds an input at each step, or gates its state.
            is_alone = [*map(self._source, taken)] == ["kernel"]
            if is_alone and self._feeders(again) == (site.order,):
                before, origins = function, taken
                site = dataclasses.replace(site, is_looped=True)
        sources = tuple(map(self._source, origins))
        end, _ = _scaled_output(kernel)
        # A tied table's `output_factor` is that of its rows, so `after` has the head's.
        after = stretch_after(end if kernel is first else kernel.output)
        is_dense = kernel.node.op == "dot_general"
        return dataclasses.replace(
            site,
            before=before,
            sources=sources,
            after=after,
            feeders=self._feeders(kernel.data),
            first_half=_first_half(origins, self.uses),
            flattened_channels=flattened_channels(kernel.data) if is_dense else 0,
        )

    def _feeders(self, data: Node) -> tuple[int, ...]:
        def back(node: Node) -> list[Node]:
            is_end = self._sources.get(node) in ("stream", "attention")
            if is_end or self.uses.kernels(node):
                return []
            return [x for x in node.inputs if x.is_learned and not x.is_spread]

        def order(node: Node) -> int:
            use = self.uses.kernels(node)[0]
            runs = self._by_leaf[use.view.leaf] if use.is_recurrent else [use]
            return next(x.node.number for x in runs if x.identity == use.identity)

        kernels = filter(self.uses.kernels, reachable([data], back))
        return tuple(sorted({order(each) for each in kernels}))

    def _source(self, node: Node) -> Source:
        node = before_rearranging(node)
        if node.normalized_by:
            return "norm"
        return self._sources.get(node, "other" if node.is_learned else "input")


_SOURCES: Mapping[str, Source] = {
    "kernel": "kernel",
    "lookup": "embedding",
    "token": "embedding",
    "scale": "norm",
    "bias": "norm",
    "other": "other",
}


def _scaled_output(use: Use) -> tuple[Node, float]:
    """A layer's output after the fixed numbers that multiply it, and their product."""
    node, end, factor = use.node, use.output, 1.0
    while len(node.users) == 1:
        (node,) = node.users
        step = factor_of(node)
        keeps_all = node.op in REARRANGING and node.op != "slice"
        if step not in (0, 1) and not any(map(is_dropout, node.users)):
            end, factor = max(end, node, key=lambda each: each.number), factor * step
        elif node is not use.output and not keeps_all:
            break
    return end, factor


def _first_half(arrays: Sequence[Node], uses: Uses) -> int | None:
    """Which of two arrays comes first, if they are the halves of a layer's units."""
    if [each.op for each in arrays] != ["slice"] * 2:
        return None
    (whole,), (same,) = (each.inputs for each in arrays)
    cut = [dim for dim, size in enumerate(arrays[0].shape) if size != whole.shape[dim]]
    if whole is not same or len(cut) != 1:
        return None
    starts = [int(each.params["start_indices"][cut[0]]) for each in arrays]
    for use in uses.at.get(whole, ()):
        units = use.layout.extent(cut[0]) if use.layout else 0
        if units == 2 * arrays[0].shape[cut[0]] and {*starts} == {0, units // 2}:
            return starts.index(0)
    return None


def _meaning(spec: Spec) -> tuple[str, Shape | None, Shape, Shape, float]:
    weight = spec.weight
    # A share may be used both as `mix` and as `1 - mix`.
    offset = 0.0 if spec.role == "other" else spec.offset
    return spec.role, weight.in_axes, weight.batch_axes, weight.stack_axes, offset
