"""A forward pass as a graph of arrays and steps, in one form for JAX and PyTorch."""

import dataclasses
import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jinit._core.geometry import Shape
from jinit._port.formula import Formula

StepKind: TypeAlias = Literal[
    "move",  # rearranges, repeats or selects the entries of its first input
    "join",  # puts its inputs side by side
    "add", "subtract", "multiply", "divide", "function",  # entry by entry
    "contract",  # a matrix product or a convolution
    "other",
]  # fmt: skip
ENTRYWISE = ("add", "subtract", "multiply", "divide", "function")


class Convolution(NamedTuple):
    """How a kernel slides. The tuples have an entry for each spatial axis."""

    data_axes: Shape
    kernel_axes: Shape
    strides: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape
    groups: int
    is_transposed: bool


class Contraction(NamedTuple):
    """For each of two inputs, its summed axes, and where its axes are in the result."""

    summed: tuple[Shape, ...]
    destinations: tuple[tuple[int | None, ...], ...]
    convolution: Convolution | None = None


class SliceSpan(NamedTuple):
    axis: int
    start: int
    stop: int


@dataclasses.dataclass(eq=False)
class GraphArray:
    shape: Shape
    step: "GraphStep | None" = None  # the one that makes it
    readers: list["GraphStep"] = dataclasses.field(default_factory=list)
    is_data: bool = False  # it comes from the model's inputs, or out of a layer
    scalar: float | None = None  # its value, if it is one constant number
    weight: "Weight | None" = None
    upstream: int = 0  # a bit for each weight that it depends on

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False)
class GraphStep:
    """One operation. Ours can all be `run` again, the reference's moves and joins."""

    kind: StepKind
    name: str
    inputs: list[GraphArray]
    run: Callable[[Sequence[Any]], Sequence[Any]] | None = None
    contraction: Contraction | None = None
    spans: Sequence[SliceSpan] = ()  # for each output, if it slices along one axis
    axes: Shape | None = None  # their new order, if it only transposes
    outputs: list[GraphArray] = dataclasses.field(default_factory=list)
    number: int = 0  # in running order

    @property
    def scalar(self) -> float | None:
        """The constant number among its inputs, if there is one."""
        scalars = [array.scalar for array in self.inputs if array.scalar is not None]
        return scalars[0] if scalars else None


@dataclasses.dataclass(eq=False)
class Weight:
    """A stored array. Ours may be a part of a leaf, such as one layer of a stack."""

    name: str
    array: GraphArray
    bit: int
    formula: Formula | None = None  # the reference's: which of its tensors this is
    part_of: tuple[Shape, SliceSpan] | None = (
        None  # ours: the array that it is cut from
    )


class ForwardGraph:
    """The steps of a forward pass in running order, its weights and its outputs."""

    def __init__(self) -> None:
        self.steps: list[GraphStep] = []
        self.weights: list[Weight] = []
        self.outputs: dict[str, GraphArray] = {}

    def add_step(self, step: GraphStep, shapes: Iterable[Shape]) -> list[GraphArray]:
        """Appends a step, and returns its outputs, which have these shapes."""
        step.number = len(self.steps)
        self.steps.append(step)
        is_data = step.kind == "contract" or any(a.is_data for a in step.inputs)
        step.outputs = [GraphArray(shape, step, is_data=is_data) for shape in shapes]
        return step.outputs

    def add_weight(
        self, name: str, array: GraphArray, formula: Formula | None = None
    ) -> Weight:
        array.weight = Weight(name, array, 1 << len(self.weights), formula)
        self.weights.append(array.weight)
        return array.weight

    def link_readers(self) -> None:
        """Tells each array which steps read it."""
        for step in self.steps:
            for array in dict.fromkeys(step.inputs):
                array.readers.append(step)

    def mark_upstream(self) -> None:
        """Tells each array which weights it depends on."""
        for weight in self.weights:
            weight.array.upstream = weight.bit
        for step in self.steps:
            upstream = 0
            for array in step.inputs:
                upstream |= array.upstream
            for array in step.outputs:
                array.upstream |= upstream

    def weights_in(self, bits: int) -> list[Weight]:
        weights = []
        while bits:
            number = bits.bit_length() - 1
            weights.append(self.weights[number])
            bits ^= 1 << number
        return weights[::-1]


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


class EntryLabels(NamedTuple):
    """For each entry of an array, the feature that it carries, or -1."""

    values: np.ndarray  # they broadcast to the array's shape
    distance: int = 0  # how many steps have computed on the data since the start
    is_additive: bool = True  # those steps have only added


def moved_labels(
    step: GraphStep, source: GraphArray, labels: np.ndarray
) -> list[np.ndarray]:
    """What a move or a join makes of the labels of one of its inputs."""
    assert step.run is not None
    operands = []
    for array in step.inputs:
        values = labels if array is source else np.int32(-1)
        operands.append(np.broadcast_to(values, array.shape))
    return [np.asarray(result) for result in step.run(operands)]


def follow(
    start: GraphArray, labels: np.ndarray, reach: int
) -> dict[GraphArray, EntryLabels]:
    """Carries labels forward through moves, and through `reach` entrywise steps."""
    labelled = {start: EntryLabels(labels)}
    pending = [(step.number, step) for step in start.readers]
    heapq.heapify(pending)
    seen = set(start.readers)
    while pending:
        _, step = heapq.heappop(pending)
        source = next(array for array in step.inputs if array in labelled)
        before = labelled[source]
        is_data = step.outputs[0].is_data
        if step.kind in ENTRYWISE:
            distance = before.distance + 1 if is_data else before.distance
            is_additive = before.is_additive and step.kind == "add"
            results = [EntryLabels(before.values, distance, is_additive)]
            if distance > reach:
                continue
        elif step.kind == "move" or (step.kind == "join" and not is_data):
            moved = moved_labels(step, source, before.values)
            results = [before._replace(values=values) for values in moved]
        else:
            continue
        for array, result in zip(step.outputs, results, strict=True):
            labelled[array] = result
            for reader in set(array.readers) - seen:
                seen.add(reader)
                heapq.heappush(pending, (reader.number, reader))
    return labelled
