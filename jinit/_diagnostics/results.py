"""Which of the arrays that a model returns are its results, and not its state."""

from collections.abc import Sequence
from typing import Any

from jinit._graph.elementwise import FUNCTIONS
from jinit._graph.flattening import flatten
from jinit._graph.nodes import REARRANGING, Node, reachable

_SUMS = ("reduce_sum", "psum")


def _is_running_average(output: Node) -> bool:
    """Whether it only blends a share of an argument with sums over other data."""

    def back(node: Node) -> list[Node]:
        return node.inputs if node.op in FUNCTIONS or node.op in REARRANGING else []

    blend = reachable([output], back)
    ends = [node for node in blend if not back(node) and node.shape]
    sums = [node for node in ends if node.op in _SUMS]
    summed = reachable(sums, lambda node: node.inputs)
    old = [node for node in ends if node.op not in _SUMS and node.value is None]
    return (
        bool(sums)
        and all(node.op != "parameter" and not node.inputs for node in old)
        and any(
            node.shape == output.shape
            and node not in summed
            and any(user.op == "mul" and user in blend for user in node.users)
            for node in old
        )
    )


def state_among(jaxpr: Any, sources: Sequence[str]) -> set[int]:
    """The places of running averages, and of what no parameter reaches.

    Training sends no gradient into those, and they follow the input even where the
    results don't. Empty if there would be nothing else.
    """
    nodes, outputs = flatten(jaxpr, sources)
    parameters = (node for node in nodes if node.op == "parameter")
    learned = reachable(parameters, lambda node: node.users)
    found = {
        place
        for place, output in enumerate(outputs)
        if output not in learned or _is_running_average(output)
    }
    return found if len(found) < len(outputs) else set()
