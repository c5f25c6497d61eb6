"""A computation as one flat graph, and what is known of each array in it.

A node is a *weight* if it is made of parameters alone, and *data* (or a *signal*) if
the model's inputs flow into it. Data is *learned* once it has passed a parameter. The
place of an operand among a node's inputs is its *side*.
"""

import dataclasses
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from jinit._core.geometry import Shape
from jinit._graph.curves import IDENTITY, Curve
from jinit._jax.primitives import Destinations, Operation, OperationKind

# Groups of the kinds of operation.
REARRANGING = frozenset({"move", "slice", "reshape"})
ENTRYWISE = frozenset({"linear", "product", "select", "elementwise"})
CONTRACTIONS = frozenset({"dot", "conv"})
REDUCTIONS = frozenset({"sum", "max"})
UNMIXING = ENTRYWISE | REARRANGING  # these never pool an array's entries

_T = TypeVar("_T")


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
    is_data: bool = False
    is_gate: bool = False  # it weighs other data, as a sigmoid or a softmax does
    curve: Curve = IDENTITY  # it is this function of `root`, entry by entry
    root: "Node | None" = None  # None if it is no function of one earlier array
    norm: "Normalization | None" = None  # that it is part of, or holds the result of

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_learned(self) -> bool:
        return self.is_data and self.from_parameter

    @property
    def is_weight(self) -> bool:
        return self.from_parameter and not self.is_data

    @property
    def is_noise(self) -> bool:
        """Whether it depends on a random key, and on no parameter or input."""
        return self.from_key and not self.from_parameter and not self.from_input

    @property
    def is_affine(self) -> bool:
        """Whether it is `factor * array + shift`, for one array and two numbers."""
        return self.kind == "linear" and len(self.inputs) == 1

    @property
    def is_addition(self) -> bool:
        """Whether it adds up several arrays."""
        return self.kind == "linear" and len(self.inputs) > 1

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
    """The steps that divide an array by a statistic of itself, or subtract one.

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


def data_inputs(node: Node) -> list[Node]:
    return [operand for operand in node.inputs if operand.is_data]


def by_side(node: Node, facts: Mapping[Node, _T]) -> dict[int, _T]:
    """What `facts` holds for a node's inputs, by their sides."""
    operands = enumerate(node.inputs)
    return {side: facts[operand] for side, operand in operands if operand in facts}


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
    starts: Iterable[_T],
    neighbours: Callable[[_T], Iterable[_T]],
    until: Callable[[_T], object] | None = None,
) -> dict[_T, None]:
    """The starts and all that they lead to, as an ordered set.

    A vertex for which `until` is true is part of the result, but leads no further.
    """
    reached = dict.fromkeys(starts)
    pending = list(reached)
    while pending:
        vertex = pending.pop()
        for neighbour in () if until and until(vertex) else neighbours(vertex):
            if neighbour not in reached:
                reached[neighbour] = None
                pending.append(neighbour)
    return reached


def upstream(
    nodes: Iterable[Node], until: Callable[[Node], object] | None = None
) -> dict[Node, None]:
    """The nodes and what they are computed from, back to where `until` is true."""
    return reachable(nodes, lambda node: node.inputs, until)


def downstream(
    nodes: Iterable[Node], through: Callable[[Node], object]
) -> dict[Node, None]:
    """The nodes and what is computed from them, in steps for which `through` holds."""
    return reachable(nodes, lambda node: filter(through, node.users))


def walk_in_order(
    starts: Iterable[Node],
    neighbours: Callable[[Node], Iterable[Node]],
    direction: Literal[1, -1] = 1,
) -> Iterator[Node]:
    """As `reachable`, but lazily and in running order, or against it for -1.

    A node's neighbours are asked for only after the caller has dealt with the node.
    """
    seen = set(starts)
    pending = sorted((direction * node.number, node) for node in seen)
    while pending:
        _, node = heapq.heappop(pending)
        yield node
        for neighbour in set(neighbours(node)) - seen:
            seen.add(neighbour)
            heapq.heappush(pending, (direction * neighbour.number, neighbour))


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.number)


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """The nodes and all that they are computed from, in running order."""
    return in_order(upstream(nodes))


def before_rearranging(node: Node) -> Node:
    """The array that a node only slices, transposes or reshapes, or else itself."""
    while node.kind in REARRANGING:
        node = node.inputs[0]
    return node


def factor_of(node: Node) -> float:
    """The fixed number that a node multiplies its only input by, or else 1."""
    return node.op.coefficients[0] if node.is_affine else 1.0


def is_rescaling(node: Node) -> bool:
    """Whether a node only moves its input, or multiplies it by a fixed number."""
    return node.kind in REARRANGING or (node.is_affine and not node.op.shift)


def is_partial_sum(node: Node) -> bool:
    """Whether a linear node only feeds another, as `a + b` does in `a + b + c`."""
    if node.kind != "linear" or len(node.users) != 1:
        return False
    is_norm_output = node.norm is not None and node.norm.output is node
    (user,) = node.users
    return user.kind == "linear" and user.shape == node.shape and not is_norm_output


def partial_sums(total: Node) -> list[Node]:
    """A linear node and the partial sums that it is made of, in running order."""
    sums = reachable([total], lambda node: filter(is_partial_sum, node.inputs))
    return in_order(sums)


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


def has_both_signs(form: Mapping[Node, float]) -> bool:
    """Whether a linear form subtracts some terms from others."""
    return min(form.values()) < 0 < max(form.values())
