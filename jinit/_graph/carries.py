"""Gates that keep an older signal: a cell's forget gate, a highway's carry gate."""

from collections.abc import Collection, Iterator

from jinit._graph.layout import Layout, through
from jinit._graph.nodes import REARRANGING, Node, reachable
from jinit._graph.uses import Use, Uses
from jinit._params.context import Carry


def _is_summing(node: Node, joins: Collection[Node]) -> bool:
    return (node.op == "add" and node not in joins) or node.op in REARRANGING


def _sigmoids(
    start: Node, layout: Layout, joins: Collection[Node]
) -> Iterator[tuple[Node, Layout, float]]:
    """Each that `start` reaches by sums, its layout there, and the number added."""
    pending, seen = [(start, layout, 0.0)], set()
    while pending:
        source, layout, shift = pending.pop()
        for node in source.users:
            if node.op == "logistic":
                yield node, layout, shift
            elif _is_summing(node, joins) and node not in seen:
                seen.add(node)
                numbers = [each.value or 0 for each in node.inputs if node.op == "add"]
                if moved := through(layout, node, node.inputs.index(source)):
                    pending.append((node, moved, shift + sum(numbers)))


def _kernels_behind(sigmoid: Node, uses: Uses, joins: Collection[Node]) -> list[Use]:
    def back(node: Node) -> list[Node]:
        return node.inputs if _is_summing(node, joins) else []

    summed = reachable(sigmoid.inputs, back)
    return [use for node in summed for use in uses.kernels(node)]


def _kept(
    sigmoid: Node, since: int, joins: Collection[Node]
) -> tuple[Node, int] | None:
    """The sum that takes gated older data, and the sign of a bias that keeps more."""
    opposites = [u for u in sigmoid.users if u.op == "sub" and u.inputs[0].value == 1]
    for weight, sign in [(sigmoid, 1), *((each, -1) for each in opposites)]:
        for product in (user for user in weight.users if user.op == "mul"):
            is_older = any(x.is_data and x.number < since for x in product.inputs)
            sums = [u for u in product.users if u.op == "add" and u not in joins]
            if is_older and sums:
                return sums[0], sign
    return None


def find_carries(uses: Uses, joins: Collection[Node]) -> dict[Node, tuple[Use, Carry]]:
    """Each sum of old and new, with the first bias of its gate."""
    found: dict[Node, tuple[Use, Carry]] = {}
    for bias in uses:
        if bias.kind != "bias" or not bias.owner or not bias.layout:
            continue
        view = bias.view
        axes = [a for a, n in enumerate(view.shape) if n > 1 and a not in view.place]
        for sigmoid, layout, shift in _sigmoids(bias.node, bias.layout, joins):
            kernels = _kernels_behind(sigmoid, uses, joins)
            since = max((use.node.number for use in kernels), default=0)
            if kept := _kept(sigmoid, since, joins):
                entries = tuple(tuple(layout.indices(axis).tolist()) for axis in axes)
                is_in_cell = any(use.is_recurrent for use in kernels)
                carry = Carry(entries, kept[1], shift + view.offset, is_in_cell)
                found.setdefault(kept[0], (bias, carry))
    return found
