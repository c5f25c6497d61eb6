"""Telling data from weights, and gates from other data."""

from collections.abc import Collection, Sequence

from jinit._graph.curves import Curve
from jinit._graph.nodes import (
    CONTRACTIONS,
    REARRANGING,
    UNMIXING,
    Node,
    data_inputs,
    downstream,
    in_order,
)
from jinit._graph.weights import DerivedWeight, leaf_used_as_data, weight_of
from jinit._jax.primitives import compute


def mark_curves(nodes: Sequence[Node]) -> None:
    """Sets `root` and `curve` on each elementwise function of one earlier array."""
    # Two nodes with the same anchor hold the root's entries in the same positions.
    anchors: dict[Node, Node] = {}
    for node in nodes:
        arrays = [operand for operand in node.inputs if operand.value is None]
        if not arrays or node.kind not in UNMIXING:
            continue
        anchor = anchors.get(arrays[0], arrays[0])
        if any(anchors.get(array, array) is not anchor for array in arrays[1:]):
            continue
        node.root = arrays[0].root or arrays[0]
        if node.kind in REARRANGING:
            node.curve = arrays[0].curve
        else:
            operands = [
                operand.curve.values if operand.value is None else operand.value
                for operand in node.inputs
            ]
            node.curve = Curve(compute(node.op, operands))
        is_in_place = not node.op.destinations and not node.op.flipped
        if is_in_place and node.shape == arrays[0].shape:
            anchors[node] = anchor


def activations(start: Node) -> list[Node]:
    """The elementwise functions of `start` that the model goes on with, in order."""
    root = start.root or start
    family = downstream([start], through=lambda node: node.root is root)
    return in_order(
        node
        for node in family
        if not node.users or any(user.root is not root for user in node.users)
    )


def separate(nodes: Sequence[Node]) -> dict[Node, DerivedWeight]:
    """Marks the nodes that are data, and returns those that are weights.

    Where two weights meet in a dot, one may stand in for data, as learned queries do.
    A second pass then counts its leaf as data.
    """
    weights = _separate(nodes, ())
    tokens = {leaf_used_as_data(node, weights) for node in weights} - {None}
    return _separate(nodes, tokens) if tokens else weights


def _separate(
    nodes: Sequence[Node], tokens: Collection[int | None]
) -> dict[Node, DerivedWeight]:
    """One pass of `separate`, in which the leaves in `tokens` count as data."""
    weights: dict[Node, DerivedWeight] = {}
    for node in nodes:
        weight = None
        if node.from_parameter and node.argument not in tokens:
            weight = weight_of(node, weights)
        if weight is not None:
            weights[node] = weight
        else:
            node.is_data = node.from_input or node.from_parameter
    return weights


def mark_gates(nodes: Sequence[Node]) -> None:
    """Marks each sigmoid, exponential and mask, and what is made of those alone."""
    for node in nodes:
        data = data_inputs(node)
        if not data:
            continue
        floats = [operand for operand in data if operand.is_float]
        has_weight = any(operand.is_weight for operand in node.inputs)
        is_layer = has_weight and (node.kind in CONTRACTIONS or not floats)
        inherits = all(operand.is_gate for operand in floats) and not is_layer
        is_squashed = node.curve.kind in ("sigmoid", "exponential")
        node.is_gate = inherits or is_squashed or node.kind == "top"


def carriers(node: Node) -> list[Node]:
    """The inputs whose signal a node passes on, without those that only weigh it."""
    data = [operand for operand in node.inputs if operand.is_data and operand.is_float]
    if node.norm and node.norm.output is node:
        return [operand for operand in data if operand is not node.norm.statistic]
    if len(data) > 1 and node.kind not in ("linear", "concat", "insert"):
        data = [operand for operand in data if not operand.is_gate] or data
    if node.kind == "product":
        return [operand for operand in data if operand.size == node.size] or data
    return data


def multiplies_signals(node: Node) -> bool:
    """Whether a node multiplies two signals that have both passed a parameter."""
    if node.kind not in ("product", "dot") or node.norm:
        return False
    return len({operand for operand in node.inputs if operand.is_learned}) > 1
