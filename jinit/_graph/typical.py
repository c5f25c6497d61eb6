"""Numbers to stand for a learned slope or a random mask, inside an activation."""

from collections.abc import Sequence

from jinit._graph.elementwise import FUNCTIONS, evaluate, number_of, operands_of
from jinit._graph.fills import Fills
from jinit._graph.nodes import REARRANGING, Node, before_rearranging, reachable
from jinit._graph.uses import Uses


def _mean_of_mask(node: Node) -> float | None:
    """The mean of floats that compare a uniform draw with a number."""
    if node.op != "convert_element_type" or node.inputs[0].is_float:
        return None
    test = before_rearranging(node)
    if test.op not in ("lt", "le", "gt", "ge"):
        return None
    draw, bound = test.inputs
    if bound.value is None or draw.is_noise or not 0 < bound.value < 1:
        return None
    if all(each.op != "random_bits" for each in reachable([draw], lambda x: x.inputs)):
        return None
    return float(bound.value if test.op in ("lt", "le") else 1 - bound.value)


def _typical(node: Node) -> float | None:
    if all(each.typical is None for each in node.inputs):
        return _mean_of_mask(node) if node.is_float else None
    numbers = [number_of(each) for each in operands_of(node)]
    if None in numbers:
        return None
    if node.op in FUNCTIONS:
        return float(evaluate(node.op, numbers))
    return numbers[0] if node.op in REARRANGING else None


def mark_typical(nodes: Sequence[Node], uses: Uses, fills: Fills) -> None:
    """A parameter of no layer counts as its author starts it, a mask as its mean."""
    of_layers = {use.view.leaf for use in uses if use.kind != "other"}
    of_layers |= uses.factors | uses.unclear
    for node in nodes:
        if node.is_data or node.value is not None:
            continue
        if node.op != "parameter":
            node.typical = _typical(node)
        elif node.params["argument"] not in of_layers:
            node.typical = fills(node.params["argument"])
