"""Attention: a product of data with data, whose exponential weighs further data."""

import dataclasses
import math
from collections.abc import Sequence

from jinit._graph.layout import Layout, dot_dims, through
from jinit._graph.nodes import Node
from jinit._graph.signals import is_rescaling
from jinit._graph.uses import Uses
from jinit._graph.weights import is_contraction


@dataclasses.dataclass(frozen=True)
class Attention:
    scores: Node
    query_side: int  # which operand of `scores`
    factor: float  # on the scores
    mixture: Node
    weights_side: int  # which operand of `mixture`

    @property
    def head_size(self) -> int:
        shape = self.scores.inputs[0].shape
        return math.prod(shape[dim] for dim in dot_dims(self.scores, 0)[0])

    def operand_of(self, node: Node, side: int) -> str | None:
        if node is self.scores:
            return "query" if side == self.query_side else "key"
        return None if side == self.weights_side else "value"


def factor_of(node: Node) -> float:
    """The fixed number that a node multiplies its data by, or else 1."""
    if not is_rescaling(node):
        return 1.0
    first, second = (each.value for each in node.inputs)
    if node.op == "mul":
        return float(first if second is None else second)
    return 1 / second if second else 1.0


@dataclasses.dataclass(frozen=True)
class _Scores:
    origin: Node
    layout: Layout | None  # of the origin's dimensions
    factor: float = 1.0
    is_exponential: bool = False


def _running_order(node: Node) -> tuple[int, list[int]]:
    """When the product behind `node` runs, and where `node` was cut from it."""
    starts: list[int] = []
    while node.inputs and node.op != "dot_general":
        starts = [*node.params.get("start_indices", ()), *starts]
        node = max(node.inputs, key=lambda each: (each.is_learned, each.is_data))
    return node.number, starts


def _query_side(scores: _Scores, mixture: Node, side: int) -> int:
    """Keys are what the weights are summed over. With one token, queries come first."""
    origin = scores.origin
    summed = scores.layout.axes(dot_dims(mixture, side)[0]) if scores.layout else ()
    first_of_right = len(origin.shape) - len(dot_dims(origin, 1)[2])
    if sides := {dim >= first_of_right for dim in summed if origin.shape[dim] > 1}:
        return 0 if sides.pop() else 1
    return min((0, 1), key=lambda side: _running_order(origin.inputs[side]))


def find_attention(nodes: Sequence[Node], uses: Uses) -> list[Attention]:
    found = []
    seen: dict[Node, _Scores] = {}
    for node in nodes:
        if not node.is_data or uses.kernels(node):
            continue
        given = [(side, seen[x]) for side, x in enumerate(node.inputs) if x in seen]
        is_product = node.op == "dot_general" and all(x.is_data for x in node.inputs)
        if is_product and is_contraction(node):
            weighing = [(side, each) for side, each in given if each.is_exponential]
            for side, scores in weighing[:1]:
                query_side = _query_side(scores, node, side)
                found.append(
                    Attention(scores.origin, query_side, scores.factor, node, side)
                )
            if not weighing and all(x.is_learned for x in node.inputs):
                seen[node] = _Scores(node, Layout.whole(node.shape))
        elif given:
            # A softmax divides by a sum of the same scores, which has lost an axis.
            side, scores = max(given, key=lambda each: _richness(each[1]))
            seen[node] = _Scores(
                scores.origin,
                scores.layout and through(scores.layout, node, side),
                scores.factor * (1 if scores.is_exponential else factor_of(node)),
                scores.is_exponential or node.op in ("exp", "exp2"),
            )
    return found


def _richness(scores: _Scores) -> int:
    return len(scores.layout.axes()) if scores.layout else 0
