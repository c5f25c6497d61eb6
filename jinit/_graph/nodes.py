"""A computation as one flat graph, and what is known of each array in it."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jinit._core.geometry import Shape

# These hand an array on as it is.
UNCHANGED = frozenset(
    "convert_element_type copy device_put mesh_cast name optimization_barrier pvary "
    "reduce_precision reshard sharding_constraint stop_gradient".split()
)
# These move or pick elements, and compute nothing.
REARRANGING = UNCHANGED | set(
    "broadcast_in_dim collect reshape rev slice squeeze tile transpose".split()
)


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One array, and the operation that makes it."""

    op: str
    inputs: list["Node"]
    params: Mapping[str, Any]
    shape: Shape
    is_float: bool
    number: int  # in running order
    # The numbers of the equations that lead to it, from the outermost jaxpr inwards,
    # with the branch's after that of a cond; and the step of each scan around it.
    address: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()
    value: Any = None  # the number that fills it, if that is known
    users: list["Node"] = dataclasses.field(default_factory=list)

    is_noise: bool = False  # a normal draw, or a function of one with no shift
    typical: float | None = None  # stands for it in an activation; see `typical`

    # Set by `signals`, for arrays that depend on the model's input.
    is_data: bool = False
    is_learned: bool = False  # it depends on parameters too
    is_gate: bool = False  # it weighs other data, as a sigmoid or a softmax does
    reduction: "Node | None" = None  # the sum that it is a statistic of
    is_spread: bool = False  # the root of a variance, or its inverse
    normalized_by: "Node | None" = None

    def __repr__(self) -> str:
        return f"<{self.number}: {self.op}{list(self.shape)}>"


def reachable(
    starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]
) -> dict[Node, None]:
    """The starts and all that they lead to, as an ordered set."""
    found = dict.fromkeys(starts)
    pending = list(found)
    while pending:
        for each in neighbours(pending.pop()):
            if each not in found:
                found[each] = None
                pending.append(each)
    return found


def before_rearranging(node: Node) -> Node:
    while node.op in REARRANGING:
        node = node.inputs[-1]
    return node


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.number)
