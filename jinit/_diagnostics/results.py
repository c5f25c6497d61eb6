"""Which of the arrays that a model returns are its results, and not its state."""

from collections.abc import Sequence
from typing import Any

from jinit._graph.building import build_graph
from jinit._graph.nodes import ENTRYWISE, REARRANGING, Node, factor_of, reachable
from jinit._jax.primitives import OperationKind


def _is_share(node: Node) -> bool:
    return node.kind == "product" or factor_of(node) != 1


def _is_running_average(output: Node) -> bool:
    """Whether it only blends a share of an argument with sums over other data."""

    def back(node: Node) -> list[Node]:
        return node.inputs if node.kind in ENTRYWISE | REARRANGING else []

    blend = reachable([output], back)
    ends = [node for node in blend if not back(node) and node.shape]
    sums = [node for node in ends if node.kind == "sum"]
    summed = reachable(sums, lambda node: node.inputs)
    old = [node for node in ends if node.kind != "sum" and node.value is None]
    return (
        bool(sums)
        and all(node.kind != "parameter" and not node.inputs for node in old)
        and any(
            node.shape == output.shape
            and node not in summed
            and any(_is_share(user) and user in blend for user in node.users)
            for node in old
        )
    )


def state_among(jaxpr: Any, sources: Sequence[OperationKind]) -> set[int]:
    """The places of running averages, and of what no parameter reaches.

    Training sends no gradient into those, and they follow the input even where the
    results don't. Empty if there would be nothing else.
    """
    nodes, outputs = build_graph(jaxpr, sources)
    parameters = (node for node in nodes if node.kind == "parameter")
    learned = reachable(parameters, lambda node: node.users)
    found = {
        place
        for place, output in enumerate(outputs)
        if output not in learned or _is_running_average(output)
    }
    return found if len(found) < len(outputs) else set()
