"""A forward pass as a graph of arrays and steps, in one form for JAX and PyTorch.

"Ours" is the JAX model's graph, and "the reference's" is the PyTorch model's. A set of
weights is an integer, in which each weight of the graph has one bit.
"""

import dataclasses
import heapq
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from jinit._core.geometry import Shape
from jinit._jax.primitives import UNKNOWN, Operation
from jinit._port.formula import TensorFormula, tensor

StepKind: TypeAlias = Literal[
    "move",  # rearranges, repeats or selects the entries of its first input
    "join",  # puts its inputs side by side
    "add", "subtract", "multiply", "divide", "function",  # entry by entry
    "contract",  # a matrix product or a convolution
    "other",
]  # fmt: skip
ENTRYWISE = ("add", "subtract", "multiply", "divide", "function")
# From the values of a step's inputs to those of its outputs.
StepFunction: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


class SliceSpan(NamedTuple):
    axis: int
    start: int
    stop: int


@dataclasses.dataclass(eq=False)
class GraphArray:
    """An array that the forward pass reads or computes, without its values."""

    shape: Shape
    step: "GraphStep | None" = None  # the one that makes it
    readers: list["GraphStep"] = dataclasses.field(default_factory=list)
    is_data: bool = False  # it comes from the model's inputs, or out of a layer
    scalar: float | None = None  # its value, if it is one constant number
    weight: "GraphWeight | None" = None  # set if the array is a weight itself
    upstream: int = 0  # the bits of the weights that it depends on

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _cannot_run(operands: Sequence[Any]) -> Sequence[Any]:
    raise NotImplementedError("Of the reference's steps, only moves and joins can run.")


@dataclasses.dataclass(eq=False)
class GraphStep:
    """One operation of the forward pass."""

    kind: StepKind
    name: str
    inputs: list[GraphArray]
    run: StepFunction = _cannot_run
    run_in_jax: StepFunction | None = None  # JAX's own, if `run` imitates it in NumPy
    contraction: Operation = UNKNOWN  # the "dot" or "conv", if its kind is "contract"
    spans: Sequence[SliceSpan] = ()  # for each output, if it slices along one axis
    axes: Shape | None = None  # their new order, if it only transposes
    outputs: list[GraphArray] = dataclasses.field(default_factory=list)
    number: int = 0  # in running order

    @property
    def run_exactly(self) -> StepFunction:
        """The step as the model's own library runs it, which may be slower."""
        return self.run_in_jax or self.run

    @property
    def scalar(self) -> float | None:
        """The constant number among its inputs, if there is one."""
        scalars = (array.scalar for array in self.inputs if array.scalar is not None)
        return next(scalars, None)


@dataclasses.dataclass(eq=False)
class GraphWeight:
    """A stored array. Ours may be a part of a leaf, such as one layer of a stack."""

    name: str
    array: GraphArray
    bit: int
    formula: TensorFormula  # for the reference's: the tensors that it is made of
    # For ours: the shape of the array that it is cut from, and where it is cut.
    part_of: tuple[Shape, SliceSpan] | None = None


class ForwardGraph:
    """The steps of a forward pass in running order, its weights and its outputs."""

    def __init__(self) -> None:
        self.steps: list[GraphStep] = []
        self.weights: list[GraphWeight] = []
        self.outputs: dict[str, GraphArray] = {}

    def add_step(self, step: GraphStep, shapes: Iterable[Shape]) -> list[GraphArray]:
        """Appends a step, and returns its outputs, which have these shapes."""
        step.number = len(self.steps)
        self.steps.append(step)
        is_data = step.kind == "contract" or any(array.is_data for array in step.inputs)
        step.outputs = [GraphArray(shape, step, is_data=is_data) for shape in shapes]
        return step.outputs

    def add_weight(
        self, name: str, array: GraphArray, formula: TensorFormula | None = None
    ) -> GraphWeight:
        """Makes an array a weight. By default its formula is the tensor `name`."""
        bit = 1 << len(self.weights)
        array.weight = GraphWeight(
            name, array, bit, formula or tensor(name, array.shape)
        )
        array.upstream = bit
        self.weights.append(array.weight)
        return array.weight

    def link_readers(self) -> None:
        """Tells each array which steps read it, in running order."""
        for step in self.steps:
            for array in dict.fromkeys(step.inputs):
                array.readers.append(step)

    def mark_upstream(self) -> None:
        """Tells each computed array which weights it depends on."""
        for step in self.steps:
            upstream = upstream_of(step.inputs)
            for array in step.outputs:
                array.upstream |= upstream

    def weights_in(self, bits: int) -> list[GraphWeight]:
        """The weights whose bits are set."""
        weights = []
        while bits:
            weights.append(self.weights[bits.bit_length() - 1])
            bits ^= weights[-1].bit
        return weights[::-1]


def upstream_of(arrays: Iterable[GraphArray]) -> int:
    """The bits of the weights that any of these arrays depends on."""
    bits = 0
    for array in arrays:
        bits |= array.upstream
    return bits


def steps_before(
    arrays: Iterable[GraphArray], is_known: Callable[[GraphArray], bool]
) -> list[GraphStep]:
    """In running order, the steps that make these arrays from the known ones."""
    steps: set[GraphStep] = set()
    pending = list(arrays)
    while pending:
        array = pending.pop()
        if array.step is not None and array.step not in steps and not is_known(array):
            steps.add(array.step)
            pending += array.step.inputs
    return sorted(steps, key=lambda step: step.number)


def steps_after(
    start: GraphArray, reached: Container[GraphArray]
) -> Iterator[tuple[GraphStep, GraphArray]]:
    """Walks forward in running order, and yields each step with its reached input.

    `reached` holds `start`. To go on past a step, the caller adds the step's outputs.
    """
    pending = [(step.number, step) for step in start.readers]
    seen = set(start.readers)
    while pending:
        _, step = heapq.heappop(pending)
        yield step, next(array for array in step.inputs if array in reached)
        for array in step.outputs:
            if array in reached:
                for reader in set(array.readers) - seen:
                    seen.add(reader)
                    heapq.heappush(pending, (reader.number, reader))
