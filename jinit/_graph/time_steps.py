"""The time step of a selective state space, which looks like any other bias."""

from jinit._graph.elementwise import FUNCTIONS
from jinit._graph.nodes import REARRANGING, Node, reachable
from jinit._graph.uses import Uses


def mark_time_steps(uses: Uses) -> None:
    """A bias whose softplus multiplies a decay sets a time step, as in Mamba."""

    def back(node: Node) -> list[Node]:
        is_passed = node.op in FUNCTIONS or node.op in REARRANGING
        if not is_passed or node in uses.at:
            return []
        return [each for each in node.inputs if each.is_data]

    for node, data in uses.decays.items():
        passed = reachable([data], back)
        if any(each.op in ("log1p", "log") for each in passed):
            for use in (use for each in passed for use in uses.at.get(each, ())):
                if use.kind == "bias" and use.view.size in node.shape:
                    use.is_time_step = True
