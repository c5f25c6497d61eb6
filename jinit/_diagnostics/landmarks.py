"""Taps beside the layers: on streams, on attention, and on what the ends take in."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from jinit._diagnostics.layers import Layer, Steps
from jinit._diagnostics.measuring import (
    Measure,
    entropy_meter,
    mean_square,
    sampler,
    variation_meter,
)
from jinit._diagnostics.model import TracedModel
from jinit._diagnostics.probing import Tap, can_tap, can_tap_operands
from jinit._graph.attention import Attention
from jinit._graph.branches import Branch
from jinit._graph.nodes import Node, dot_dims, in_order, linear_form, reachable

Kind = Literal[
    "input",
    "skip",
    "branch",
    "stream",
    "scores",
    "entropy",
    "tokens",
    "features",
    "last stream",
]


@dataclasses.dataclass(frozen=True, eq=False)
class Landmark:
    kind: Kind
    layer: Layer  # in whose row it is shown
    node: Node
    measure: Measure
    operand: int | None = None

    @property
    def tap(self) -> Tap:
        return Tap(self.node.address, self.measure, self.operand)

    @property
    def steps(self) -> Steps:
        """Its own, but pooled over time where its layer is."""
        pooled = [
            n for n, step in enumerate(self.layer.steps) if isinstance(step, slice)
        ]
        return tuple(
            slice(None) if n in pooled else step
            for n, step in enumerate(self.node.steps)
        )


def _of_branch(branch: Branch, layers: Mapping[Node, Layer]) -> Iterator[Landmark]:
    # The sum itself, before any factor or bias that the join has after it.
    join = branch.join
    while sum(x.is_data for x in join.inputs) == 1:
        join = next(x for x in join.inputs if x.is_data)
    if len(join.inputs) != 2:
        return
    for last in in_order(node for node in branch.path if node in layers)[-1:]:
        side = next(
            side
            for side, operand in enumerate(join.inputs)
            if operand is branch.stream or branch.stream in linear_form(operand)
        )
        yield Landmark("skip", layers[last], join, mean_square, side)
        yield Landmark("branch", layers[last], join, mean_square, 1 - side)
        yield Landmark("stream", layers[last], join, mean_square)


def _layer_before(node: Node, layers: Mapping[Node, Layer]) -> Layer | None:
    def back(each: Node) -> list[Node]:
        return [] if each in layers else [x for x in each.inputs if x.is_learned]

    found = in_order(each for each in reachable([node], back) if each in layers)
    return layers[found[-1]] if found else None


def _softmax(attention: Attention) -> tuple[Node, tuple[int, ...]] | None:
    """The exponential of the scores, and the axes that it is normalized over."""

    def back(node: Node) -> list[Node]:
        return [x for x in node.inputs if x.number > attention.scores.number]

    def onwards(node: Node) -> list[Node]:
        return [user for user in node.users if user.kind in ("move", "select")]

    weights = attention.mixture.inputs[attention.weights_side]
    for node in in_order(reachable([weights], back))[::-1]:
        users = (user for each in reachable([node], onwards) for user in each.users)
        for user in (
            users
            if node.curve.kind == "exponential" and node.kind == "elementwise"
            else ()
        ):
            if user.kind == "sum" and user.op.consumed:
                return node, user.op.consumed[0]
    return None


def _of_attention(
    attention: Attention, layers: Mapping[Node, Layer]
) -> Iterator[Landmark]:
    mixture, side = attention.mixture, 1 - attention.weights_side
    values, token_axes = mixture.inputs[side], dot_dims(mixture, side)[0]
    if math.prod(values.shape[axis] for axis in token_axes) < 2:
        return
    query = _layer_before(attention.scores.inputs[attention.query_side], layers)
    if query and (softmax := _softmax(attention)):
        yield Landmark("entropy", query, softmax[0], entropy_meter(softmax[1]), 0)
        yield Landmark("scores", query, attention.scores, mean_square)
    if value := _layer_before(values, layers):
        yield Landmark("tokens", value, mixture, variation_meter(token_axes), side)


def _features(head: Layer) -> Iterator[Landmark]:
    node = head.use.node
    if head.use.data not in node.inputs:
        return
    side = node.inputs.index(head.use.data)
    axis = node.op.consumed[side][-1] if node.op.consumed else -1
    yield Landmark("features", head, node, sampler(axis), side)


def _input(first: Layer) -> Iterator[Landmark]:
    node, data = first.use.node, first.use.data
    if first.use.kind == "kernel" and data in node.inputs and not data.is_learned:
        yield Landmark("input", first, node, mean_square, node.inputs.index(data))


def find_landmarks(traced: TracedModel) -> Sequence[Landmark]:
    layers = {layer.node: layer for layer in traced.layers}
    found: list[Landmark] = []
    for branch in traced.computation.branches.values():
        found += _of_branch(branch, layers)
    for last in found[-1:]:
        found.append(Landmark("last stream", last.layer, last.node, sampler(-1)))
    for attention in traced.computation.attentions:
        found += _of_attention(attention, layers)
    for layer in traced.layers:
        found += _features(layer) if layer.use.is_head else ()
    found += _input(traced.layers[0])
    # The landmarks of one join are read together, so all are kept or none.
    rewritten = {
        landmark.node
        for landmark in found
        if landmark.operand is not None
        and not can_tap_operands(traced.jaxpr, landmark.node)
    }
    return [
        x for x in found if can_tap(traced.jaxpr, x.node) and x.node not in rewritten
    ]
