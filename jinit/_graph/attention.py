"""Finding attention: a product of data with data, whose exponential weighs more data.

Each dot of two learned signals may be the *scores* of an attention. What is computed
from it is followed. If that passes an exponential, and then enters another dot with
data, that dot is the *mixture* of the values.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jinit._graph.layout import AxisMap, through
from jinit._graph.nodes import Node, by_side, dot_dims, reachable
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

    def axes(self, dims: Sequence[int] | None = None) -> tuple[int, ...]:
        """The dimensions of `scores` that lie in these of the node, or in any."""
        return self.layout.axes(dims) if self.layout else ()


def find_attention(nodes: Sequence[Node], uses: Uses) -> list[Attention]:
    """The attentions, in running order."""
    attentions = []
    made: dict[Node, _FromScores] = {}
    for node in nodes:
        if not node.is_learned or uses.kernels(node):
            continue
        operands = by_side(node, made)
        weights_sides = [side for side in operands if operands[side].is_exponential]
        is_dot = node.kind == "dot" and all(operand.is_data for operand in node.inputs)
        if not is_dot:
            if operands:
                made[node] = _passed_on(node, operands)
        elif weights_sides:
            attentions.append(_attention(node, weights_sides[0], made))
        elif all(operand.is_learned and not operand.is_gate for operand in node.inputs):
            made[node] = _FromScores(node, AxisMap.whole(node.shape))
    return attentions


def _passed_on(node: Node, operands: Mapping[int, _FromScores]) -> _FromScores:
    """What `node` makes of its inputs that come from scores, given by their sides."""
    # A softmax divides by a sum of the same scores, which has lost an axis.
    side = max(operands, key=lambda side: len(operands[side].axes()))
    scores, layout, factor, is_exponential = operands[side]
    if not is_exponential and node.kind == "linear":
        factor *= node.op.coefficients[side]
    elif not is_exponential and node.kind == "product":
        factor = math.nan
    is_exponential |= node.curve.kind == "exponential"
    layout = through(layout, node, side) if layout else None
    return _FromScores(scores, layout, factor, is_exponential)


def _attention(mixture: Node, side: int, made: Mapping[Node, _FromScores]) -> Attention:
    """The attention whose weights are the input `side` of `mixture`."""
    weights = made[mixture.inputs[side]]
    steps = reachable(
        [mixture.inputs[side]],
        lambda node: filter(made.__contains__, node.inputs),
        until=lambda node: made[node].scores is node,
    )
    logits = tuple(step for step in steps if not made[step].is_exponential)
    query_side = _query_side(weights.scores, weights.axes(mixture.op.consumed[side]))
    return Attention(weights.scores, query_side, weights.factor, logits, mixture, side)


def _query_side(scores: Node, summed: Sequence[int]) -> int:
    """Which input of `scores` holds the queries. The mixture sums over `summed`.

    Those dimensions run along the keys. With one token, the queries are made first.
    """
    for key_side in (0, 1):
        for dim in dot_dims(scores, key_side).free:
            is_long = scores.inputs[key_side].shape[dim] > 1
            if is_long and scores.destinations(key_side)[dim] in summed:
                return 1 - key_side
    return min((0, 1), key=lambda side: _running_order(scores.inputs[side]))


def _running_order(node: Node) -> tuple[int, list[int]]:
    """When the dot behind `node` runs, and where `node` was sliced from its result."""
    starts: list[int] = []
    while node.inputs and node.kind != "dot":
        if node.kind == "slice":
            starts = [*node.op.starts, *starts]
        node = max(node.inputs, key=lambda source: (source.is_learned, source.is_data))
    return node.number, starts
