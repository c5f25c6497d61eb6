"""A computation as one flat graph, and what is known of each array in it."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

from jinit._core.geometry import Shape
from jinit._graph.curves import IDENTITY, Curve
from jinit._jax.primitives import Destinations, Operation, OperationKind

# Groups of the kinds of operation.
REARRANGING = frozenset({"move", "slice", "reshape"})
ENTRYWISE = frozenset({"linear", "product", "select", "elementwise"})
CONTRACTIONS = frozenset({"dot", "conv"})
REDUCTIONS = frozenset({"sum", "max"})

_Vertex = TypeVar("_Vertex")


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One array, and the operation that makes it."""

    op: Operation
    kind: OperationKind  # that of `op`
    inputs: list["Node"]
    shape: Shape
    is_float: bool
    number: int  # in running order
    # The numbers of the equations that lead to it, from the outermost jaxpr inwards,
    # with the branch's after that of a cond; and the step of each loop around it.
    address: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()
    # The last step that is read of a long loop stands for this many. Infinite if the
    # loop's bound is not known.
    repeats: float = 1
    users: list["Node"] = dataclasses.field(default_factory=list)

    argument: int = -1  # its place among the jaxpr's arguments, if it is one
    equation: Any = None  # if it is the only result of one, from the same operands
    array: Any = None  # of a constant
    value: float | None = None  # the number that fills it, if that is known
    is_fixed: bool = False  # it depends on known constants alone
    from_input: bool = False
    from_parameter: bool = False
    from_key: bool = False

    # The rest is set by `signals.py` and `norms.py`.
    is_data: bool = False  # a signal, as against a weight or a constant
    is_gate: bool = False  # it weighs other data, as a sigmoid or a softmax does
    curve: Curve = IDENTITY  # it is this function of `root`, entry by entry
    root: "Node | None" = None  # None if it is no function of one earlier array
    norm: "Normalization | None" = None  # that it is part of, or holds the result of

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_learned(self) -> bool:
        """Whether it is data that has passed a parameter."""
        return self.is_data and self.from_parameter

    def destinations(self, side: int) -> Destinations:
        """For each dimension of an input, the dimension here that it becomes."""
        if side < len(self.op.destinations):
            return self.op.destinations[side]
        rank = len(self.inputs[side].shape)
        if rank == len(self.shape):
            return tuple(range(rank))
        return (None,) * rank

    def __repr__(self) -> str:
        return f"<{self.number}: {self.op.function or self.kind}{list(self.shape)}>"


@dataclasses.dataclass(eq=False)
class Normalization:
    """An array set against a statistic of itself.

    A "norm" ignores its input's scale, and a "centring" subtracts the mean. A "softmax"
    stands for all else that ignores scale or shift, such as a log-softmax.
    """

    kind: Literal["norm", "centring", "softmax"]
    input: Node
    output: Node
    reduction: Node | None  # None if the statistics are running averages
    statistic: Node  # the operand of `output` that holds them
    size: float = 1.0  # a norm's root mean square; a softmax's value on equal entries
    is_centred: bool = False
    scales: tuple[Node, ...] = ()  # weights that multiply it before `output`


class DotDims(NamedTuple):
    """An operand's dimensions in a product: summed over, paired up, and its own."""

    summed: Shape
    batch: Shape
    free: Shape


def dot_dims(node: Node, side: int) -> DotDims:
    """What a dot or a product does with the dimensions of its input `side`."""
    summed = node.op.consumed[side] if node.op.consumed else ()
    other_shape = node.inputs[1 - side].shape
    other_sizes = dict(zip(node.destinations(1 - side), other_shape, strict=True))
    batch, free = [], []
    for dim, destination in enumerate(node.destinations(side)):
        if dim in summed:
            continue
        is_paired = other_sizes.get(destination) == node.inputs[side].shape[dim]
        if destination is None or is_paired:
            batch.append(dim)
        else:
            free.append(dim)
    return DotDims(summed, tuple(batch), tuple(free))


def reachable(
    starts: Iterable[_Vertex], neighbours: Callable[[_Vertex], Iterable[_Vertex]]
) -> dict[_Vertex, None]:
    """The starts and all that they lead to, as an ordered set."""
    reached = dict.fromkeys(starts)
    pending = list(reached)
    while pending:
        for neighbour in neighbours(pending.pop()):
            if neighbour not in reached:
                reached[neighbour] = None
                pending.append(neighbour)
    return reached


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.number)


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """The nodes and all that they are computed from, in running order."""
    return in_order(reachable(nodes, lambda node: node.inputs))


def before_rearranging(node: Node) -> Node:
    while node.kind in REARRANGING:
        node = node.inputs[0]
    return node


def factor_of(node: Node) -> float:
    """The fixed number that a node multiplies its only input by, or else 1."""
    if node.kind == "linear" and len(node.inputs) == 1:
        return node.op.coefficients[0]
    return 1.0


def is_rescaling(node: Node) -> bool:
    """Whether a node only moves its input, or multiplies it by a fixed number."""
    is_multiple = node.kind == "linear" and len(node.inputs) == 1 and not node.op.shift
    return is_multiple or node.kind in REARRANGING


def is_partial_sum(node: Node) -> bool:
    """Whether a linear node is only a part of a larger linear form."""
    if node.kind != "linear" or len(node.users) != 1:
        return False
    if node.norm and node.norm.output is node:
        return False
    return node.users[0].kind == "linear" and node.users[0].shape == node.shape


def partial_sums(total: Node) -> list[Node]:
    """A linear node and the partial sums that it is made of, in running order."""
    return in_order(
        reachable([total], lambda node: filter(is_partial_sum, node.inputs))
    )


def linear_form(total: Node) -> dict[Node, float]:
    """A node as `{source: coefficient}`, in whichever order it was added and scaled."""
    form = {total: 1.0}
    if total.kind != "linear":
        return form
    for node in reversed(partial_sums(total)):
        outer = form.pop(node)
        for term, coefficient in zip(node.inputs, node.op.coefficients, strict=True):
            form[term] = form.get(term, 0.0) + outer * coefficient
    return form
