"""Attention: a product of data with data, whose exponential weighs further data."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jinit._graph.layout import AxisMap, through
from jinit._graph.nodes import Node, dot_dims, reachable
from jinit._graph.uses import Uses


@dataclasses.dataclass(frozen=True)
class Attention:
    scores: Node  # the product of queries and keys
    query_side: int  # which operand of `scores`
    factor: float  # on the scores; NaN if a parameter or an array multiplies them too
    logits: tuple[Node, ...]  # all that is made of the scores before the exponential
    mixture: Node  # the product of weights and values
    weights_side: int  # which operand of `mixture`

    @property
    def head_size(self) -> int:
        return int(self.scores.op.entries)

    def operand_of(self, node: Node, side: int) -> str | None:
        """What the input `side` of `scores` or `mixture` is: query, key or value."""
        if node is self.scores:
            return "query" if side == self.query_side else "key"
        return None if side == self.weights_side else "value"


class _FromScores(NamedTuple):
    """What is known of a node that was made from a product of data with data."""

    scores: Node
    layout: AxisMap | None  # of the dimensions of `scores`
    factor: float = 1.0
    is_exponential: bool = False


def _running_order(node: Node) -> tuple[int, list[int]]:
    """When the product behind `node` runs, and where `node` was cut from it."""
    starts: list[int] = []
    while node.inputs and node.kind != "dot":
        if node.kind == "slice":
            starts = [*node.op.starts, *starts]
        node = max(
            node.inputs, key=lambda operand: (operand.is_learned, operand.is_data)
        )
    return node.number, starts


def _query_side(weights: _FromScores, mixture: Node, side: int) -> int:
    """Keys are what the weights are summed over. With one token, queries come first."""
    scores = weights.scores
    summed = weights.layout.axes(mixture.op.consumed[side]) if weights.layout else ()
    for key_side in (0, 1):
        for dim in dot_dims(scores, key_side).free:
            is_long = scores.inputs[key_side].shape[dim] > 1
            if is_long and scores.destinations(key_side)[dim] in summed:
                return 1 - key_side
    return min((0, 1), key=lambda side: _running_order(scores.inputs[side]))


def _passed_on(node: Node, operands: Mapping[int, _FromScores]) -> _FromScores:
    """What `node` makes of its inputs that come from scores, given by their sides."""

    def axes_left(side: int) -> int:
        layout = operands[side].layout
        return len(layout.axes()) if layout else 0

    # A softmax divides by a sum of the same scores, which has lost an axis.
    side = max(operands, key=axes_left)
    scores, layout, factor, is_exponential = operands[side]
    if not is_exponential and node.kind == "linear":
        factor *= node.op.coefficients[side]
    elif not is_exponential and node.kind == "product":
        factor = math.nan
    is_exponential |= node.curve.kind == "exponential"
    return _FromScores(
        scores, layout and through(layout, node, side), factor, is_exponential
    )


def find_attention(nodes: Sequence[Node], uses: Uses) -> list[Attention]:
    """Follows each product of two signals, to see if its exponential weighs data."""
    attentions = []
    made: dict[Node, _FromScores] = {}

    def earlier(node: Node) -> list[Node]:
        if made[node].scores is node:
            return []
        return [operand for operand in node.inputs if operand in made]

    for node in nodes:
        if not node.is_learned or uses.kernels(node):
            continue
        operands = {
            side: made[operand]
            for side, operand in enumerate(node.inputs)
            if operand in made
        }
        sides = [side for side in operands if operands[side].is_exponential]
        if node.kind != "dot" or not all(operand.is_data for operand in node.inputs):
            if operands:
                made[node] = _passed_on(node, operands)
        elif sides:
            weights = operands[sides[0]]
            steps = reachable([node.inputs[sides[0]]], earlier)
            logits = tuple(step for step in steps if not made[step].is_exponential)
            query_side = _query_side(weights, node, sides[0])
            attentions.append(
                Attention(
                    weights.scores, query_side, weights.factor, logits, node, sides[0]
                )
            )
        elif all(operand.is_learned and not operand.is_gate for operand in node.inputs):
            made[node] = _FromScores(node, AxisMap.whole(node.shape))
    return attentions
