"""A dataflow graph that can be cut at any value, and the programs cut from it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Protocol

from jinit._core.geometry import Shape

# Numbers things as they are made, which is an order in which they can be computed.
next_serial = itertools.count().__next__


class Op(Protocol):
    """One step of a program. Ops are equal if they compute the same."""

    @property
    def name(self) -> str: ...

    @property
    def is_local(self) -> bool:
        """Whether each output element needs only a few input elements."""

    def __call__(self, *operands: Any) -> list[Any]: ...


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    op: Op
    inputs: Sequence["Value"]
    origin: Any = None  # for a loop, its scan and which of the scan's results it gives
    serial: int = dataclasses.field(default_factory=next_serial)


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array that is computed (`node`), known (`data`), or supplied later."""

    shape: Shape
    dtype: Any
    node: Node | None = None
    output: int = 0  # which of its node's results
    data: Any = None  # for a key, its raw words
    sharding: Any = None  # what the traced code asked for

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def computed(op: Op, inputs: Sequence[Value], shape: Shape, dtype: Any) -> Value:
    return Value(shape, dtype, Node(op, inputs))


@dataclasses.dataclass(frozen=True)
class Program:
    """A computation without its numbers, so that leaves of a kind share one."""

    inputs: tuple[tuple[Shape, Any], ...]
    # Operands are (step, result); step -1 stands for the inputs.
    steps: tuple[tuple[Op, tuple[tuple[int, int], ...]], ...]
    outputs: tuple[tuple[int, int], ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.steps, self.outputs))

    def __hash__(self) -> int:
        return self._hash

    @property
    def is_local(self) -> bool:
        return all(op.is_local for op, _ in self.steps)

    def __call__(self, *inputs: Any) -> list[Any]:
        results: dict[int, Sequence[Any]] = {-1: inputs}
        for number, (op, operands) in enumerate(self.steps):
            results[number] = op(*(results[step][which] for step, which in operands))
        return [results[step][which] for step, which in self.outputs]


def upstream(values: Sequence[Value], begins: int = 0) -> list[Node]:
    """The nodes that `values` need, from the serial number `begins` on and in order."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().node
        if node is not None and node.serial >= begins and node not in found:
            found.add(node)
            pending += node.inputs
    return sorted(found, key=lambda node: node.serial)


def cut(outputs: Sequence[Value], begins: int = 0) -> tuple[Program, list[Value]]:
    """The program that computes `outputs`, and the values that it takes.

    It also takes those that were computed before the serial number `begins`.
    """
    sources: dict[Value, int] = {}
    numbers: dict[Node, int] = {}
    steps = []

    def operand(value: Value) -> tuple[int, int]:
        if value.node not in numbers:
            return -1, sources.setdefault(value, len(sources))
        return numbers[value.node], value.output

    def missing(values: Sequence[Value]) -> list[Node]:
        nodes = (value.node for value in reversed(values))
        return [n for n in nodes if n and n.serial >= begins and n not in numbers]

    pending = missing(outputs)
    while pending:
        node = pending[-1]
        if needed := missing(node.inputs):
            pending += needed
        elif pending.pop() not in numbers:
            steps.append((node.op, tuple(map(operand, node.inputs))))
            numbers[node] = len(numbers)
    results = tuple(map(operand, outputs))
    inputs = tuple((value.shape, value.dtype) for value in sources)
    return Program(inputs, tuple(steps), results), list(sources)
