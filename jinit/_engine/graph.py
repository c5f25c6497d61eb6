"""The engine's dataflow graph, and the programs that are cut from it.

A `Value` stands for an array, and a `Step` applies an `Op` to some values. Unlike a
jaxpr, the graph has no fixed inputs and outputs, so it can be cut at any value. Cutting
gives a `Program`, which holds the steps but none of the numbers. Leaves that differ
only in their key or scale get equal programs, and equal programs are compiled once.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jinit._core.geometry import Shape

# Numbers steps as they are made, so that each comes after its inputs.
next_serial = itertools.count().__next__


class LoweringError(ValueError):
    """A computation needs the context that it was cut from, such as a mesh."""


class Op:
    """What a step computes. Two ops are equal if they compute the same."""

    name: str = ""  # of the JAX primitive that it stands for, if any
    params: tuple[tuple[str, Any], ...] = ()

    @property
    def is_local(self) -> bool:
        """Whether each element of the result needs only a few input elements.

        An op that is not local, such as a sum or a factorization, "couples" elements.
        """
        return True

    def param(self, name: str) -> Any:
        """One of the primitive's parameters, or None if it has no such parameter."""
        return dict(self.params).get(name)

    def __call__(self, *operands: Any) -> list[Any]:
        raise NotImplementedError


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """One application of an op."""

    op: Op
    inputs: Sequence["Value"]
    origin: Any = None  # for a loop, its scan and which of the scan's results it gives
    serial: int = dataclasses.field(default_factory=next_serial)


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array that a `step` computes, or whose `data` is known.

    With neither, it is a placeholder for an array that is supplied later.
    """

    shape: Shape
    dtype: Any
    step: Step | None = None
    output: int = 0  # which of its step's results it is
    data: Any = None  # for a key, its raw words
    sharding: Any = None  # what the traced code asked for

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def computed(op: Op, inputs: Sequence[Value], shape: Shape, dtype: Any) -> Value:
    """The result of a new step that has one output."""
    return Value(shape, dtype, Step(op, inputs))


def to_numpy(data: Any, dtype: Any = None) -> np.ndarray:
    """Known data on the host, provided that this process holds all of it."""
    is_jax = isinstance(data, jax.Array)
    if is_jax and not (data.is_fully_addressable or data.is_fully_replicated):
        raise LoweringError("The values depend on an array that spans processes.")
    return np.asarray(data, dtype)


def upstream(values: Sequence[Value], since: int = 0) -> list[Step]:
    """The steps that `values` need, in running order, from the serial `since` on."""
    steps: set[Step] = set()
    to_visit = list(values)
    while to_visit:
        step = to_visit.pop().step
        if step is not None and step.serial >= since and step not in steps:
            steps.add(step)
            to_visit += step.inputs
    return sorted(steps, key=lambda step: step.serial)


class GraphCopy:
    """Copies steps, given in running order, and lets the caller swap some of them."""

    def __init__(self) -> None:
        self._targets: dict[Step | None, tuple[Step, int]] = {}
        self._values: dict[Value, Value] = {}

    def add(self, step: Step) -> Step:
        """Copies a step, so that it reads the copies of its inputs."""
        if step not in self._targets:
            self.swap(step, Step(step.op, list(map(self.value, step.inputs))))
        return self._targets[step][0]

    def swap(self, step: Step, substitute: Step, first_output: int = 0) -> None:
        """Makes the readers of `step` read `substitute`, from one output on."""
        self._targets[step] = substitute, first_output

    def value(self, value: Value) -> Value:
        """The counterpart of a value: itself, if its step was not copied."""
        if value.step in self._targets and value not in self._values:
            step, first_output = self._targets[value.step]
            output = first_output + value.output
            self._values[value] = dataclasses.replace(value, step=step, output=output)
        return self._values.get(value, value)


# Where a program finds an array: the number of a step, and which of its results.
ResultIndex: TypeAlias = tuple[int, int]
_INPUTS = -1  # in place of a step's number, the program's own inputs


@dataclasses.dataclass(frozen=True)
class Program:
    """A computation without its numbers. Call it under `jit` to compile it."""

    inputs: tuple[tuple[Shape, Any], ...]  # shapes and dtypes
    steps: tuple[tuple[Op, tuple[ResultIndex, ...]], ...]  # ops and their operands
    outputs: tuple[ResultIndex, ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.steps, self.outputs))

    def __hash__(self) -> int:
        return self._hash

    @property
    def is_local(self) -> bool:
        """Whether no step couples elements."""
        return all(op.is_local for op, _ in self.steps)

    def __call__(self, *inputs: Any) -> list[Any]:
        results: dict[int, Sequence[Any]] = {_INPUTS: inputs}
        for number, (op, operands) in enumerate(self.steps):
            results[number] = op(*(results[step][output] for step, output in operands))
        return [results[step][output] for step, output in self.outputs]


def cut(outputs: Sequence[Value], since: int = 0) -> tuple[Program, list[Value]]:
    """The program that computes `outputs`, and its sources: the values that it takes.

    The sources are known values, placeholders, and results of steps before the serial
    `since`. Steps are listed depth first, so that equal computations give equal
    programs in whatever order they were traced.
    """
    sources: dict[Value, int] = {}
    numbers: dict[Step, int] = {}
    listing = []

    def index_of(value: Value) -> ResultIndex:
        """Where a value is found. One that no listed step makes becomes a source."""
        if value.step not in numbers:
            return _INPUTS, sources.setdefault(value, len(sources))
        return numbers[value.step], value.output

    def unlisted_steps(values: Sequence[Value]) -> list[Step]:
        """The steps of these values that are yet to be listed, the last first."""
        steps = [value.step for value in reversed(values) if value.step]
        return [step for step in steps if step.serial >= since and step not in numbers]

    stack = unlisted_steps(outputs)
    while stack:
        step = stack[-1]
        needed_first = unlisted_steps(step.inputs)
        if needed_first:
            stack += needed_first
        elif stack.pop() not in numbers:
            listing.append((step.op, tuple(map(index_of, step.inputs))))
            numbers[step] = len(numbers)
    results = tuple(map(index_of, outputs))
    inputs = tuple((value.shape, value.dtype) for value in sources)
    return Program(inputs, tuple(listing), results), list(sources)
