"""The JAX model's forward pass as a graph whose steps can be run one at a time.

Calls are inlined and loops unrolled, so each layer of a scanned stack is a weight of
its own. What depends on neither weights nor inputs is computed at once.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jinit._core.geometry import Shape, with_size
from jinit._jax.jaxprs import bind, callee, is_literal, opened
from jinit._jax.primitives import Loop, Operation, loop_of, operation_of
from jinit._port.formula import TensorFormula, concat
from jinit._port.graph import (
    ForwardGraph,
    GraphArray,
    GraphStep,
    GraphWeight,
    SliceSpan,
    StepKind,
    steps_before,
)
from jinit._port.numpy_steps import in_numpy, is_cast
from jinit._random.keys import is_key_dtype
from jinit._random.precision import kind_of, working_dtype

_STEP_KINDS: dict[str, StepKind] = {
    **dict.fromkeys(["move", "slice", "reshape", "pick", "split", "tile"], "move"),
    **dict.fromkeys(["concat", "stack"], "join"),
    **dict.fromkeys(["dot", "conv"], "contract"),
    **dict.fromkeys(["elementwise", "select"], "function"),
}


class JaxGraph(ForwardGraph):
    """The graph of a jaxpr.

    Args:
        jaxpr: A closed jaxpr.
        arguments: For each of its arguments a `GraphArray`, or the value of a constant.
        output_names: A name for each of its results.
    """

    def __init__(
        self, jaxpr: Any, arguments: Sequence[Any], output_names: Sequence[str]
    ) -> None:
        super().__init__()
        self.constants: dict[GraphArray, Any] = {}
        self.dtypes: dict[GraphArray, Any] = {}
        self.draws_random_numbers = False
        self.has_low_precision = False
        self._slices: dict[object, list[GraphArray]] = {}
        results = self._inline(jaxpr, list(map(self._as_array, arguments)))
        for name, array in zip(output_names, results, strict=True):
            if array.is_data:
                self.outputs[name] = array
        # The steps that no output needs are dropped.
        self.steps = steps_before(self.outputs.values(), lambda array: False)
        self.link_readers()

    def _as_array(self, value: Any) -> GraphArray:
        """A `GraphArray` as it is, and any other value as a new constant."""
        if isinstance(value, GraphArray):
            return value
        array = GraphArray(np.shape(value))
        self.constants[array] = value
        if array.size == 1 and kind_of(_dtype_of(value)) == "f":
            array.scalar = float(np.asarray(value).item())
        return array

    def _inline(self, closed: Any, arguments: Sequence[GraphArray]) -> list[GraphArray]:
        """Adds the steps of a jaxpr on these arguments, and returns its results."""
        jaxpr, constants = opened(closed)
        arrays = dict(zip(jaxpr.invars, arguments, strict=True))
        arrays.update(zip(jaxpr.constvars, map(self._as_array, constants), strict=True))

        def array_of(var: Any) -> GraphArray:
            return self._as_array(var.val) if is_literal(var) else arrays[var]

        for equation in jaxpr.eqns:
            results = self._add_equation(equation, list(map(array_of, equation.invars)))
            arrays.update(zip(equation.outvars, results, strict=True))
        self.dtypes.update((array, var.aval.dtype) for var, array in arrays.items())
        return list(map(array_of, jaxpr.outvars))

    def _add_equation(
        self, equation: Any, inputs: list[GraphArray]
    ) -> list[GraphArray]:
        """Adds the steps of one equation, and returns its results."""
        if callee(equation) is not None:
            return self._inline(callee(equation), inputs)
        operation = operation_of(equation)
        if operation.kind == "cond" and inputs[0] in self.constants:
            branch = equation.params["branches"][int(self.constants[inputs[0]])]
            return self._inline(branch, inputs[1:])
        if operation.kind == "loop":
            results = self._unroll(loop_of(equation), inputs)
            if results is not None:
                return results

        in_jax = functools.partial(bind, equation.primitive, equation.params)
        name = operation.function or operation.kind
        step = GraphStep(_step_kind(operation), name, inputs, in_jax)
        imitation = in_numpy(operation, equation)
        if imitation is not None:
            step.run, step.run_in_jax = imitation, in_jax
        shapes = [tuple(var.aval.shape) for var in equation.outvars]
        if operation.kind == "random":
            self.draws_random_numbers = True
        elif step.kind == "contract":
            step.contraction = operation
            self.has_low_precision |= equation.outvars[0].aval.dtype.itemsize < 4
        elif step.kind == "move":
            self._describe_move(step, operation, shapes)
        return self._add(step, shapes)

    def _describe_move(
        self, step: GraphStep, operation: Operation, shapes: Sequence[Shape]
    ) -> None:
        """Notes whether a move slices, transposes or only reshapes its array.

        Its indices become part of its function. If they are computed, it is no move.
        """
        source, *indices = step.inputs
        if not all(index in self.constants for index in indices):
            step.kind = "other"
            return
        run, index_values = step.run, [self.constants[index] for index in indices]
        step.inputs = [source]
        step.run = lambda operands: run([*operands, *index_values])

        if operation.kind == "split":
            ends = np.cumsum([0, *(operation.sizes or [1] * len(shapes))]).tolist()
            axis = operation.axis or 0
            step.spans = [SliceSpan(axis, *span) for span in itertools.pairwise(ends)]
        elif operation.kind == "slice" and set(operation.strides) <= {1}:
            step.spans = _spans_of_slice(source.shape, operation.starts, shapes[0])
        elif operation.kind == "pick" and not operation.destinations:
            step.spans = _spans_of_slice(source.shape, index_values, shapes[0])
        elif operation.kind == "move" and operation.destinations:
            kept = [axis for axis in operation.destinations[0] if axis is not None]
            repeats = math.prod(shapes[0]) != source.size
            if kept == sorted(kept) and not repeats:
                step.name = "reshape"
            elif not repeats:
                step.axes = tuple(np.argsort(kept).tolist())

    def _add(self, step: GraphStep, shapes: Sequence[Shape]) -> list[GraphArray]:
        """Adds a step, unless it is constant, or a slice that was taken before."""
        if all(array in self.constants for array in step.inputs):
            results = step.run_exactly([self.constants[array] for array in step.inputs])
            return list(map(self._as_array, results))
        if not step.spans:
            return self.add_step(step, shapes)
        key = (step.inputs[0], tuple(step.spans), tuple(shapes))
        if key not in self._slices:
            self._slices[key] = self.add_step(step, shapes)
        return self._slices[key]

    def _unroll(self, loop: Loop, inputs: list[GraphArray]) -> list[GraphArray] | None:
        """Adds each turn of a loop. None if the data decide how long it runs."""
        constants, carries = inputs[loop.constants], inputs[loop.carries]
        while loop.length is None:
            operands = inputs[: loop.constants.start] + carries
            (goes_on,) = self._inline(loop.condition, operands)
            if goes_on not in self.constants:
                return None
            if not self.constants[goes_on]:
                return carries
            carries = self._inline(loop.body, constants + carries)
        if not loop.length:
            return None

        direction = -1 if loop.is_reversed else 1
        turns = []
        for index in range(loop.length)[::direction]:
            rows = [self._row(array, index) for array in inputs[loop.carries.stop :]]
            results = self._inline(loop.body, constants + carries + rows)
            turns.append(results[len(carries) :])
            carries = results[: len(carries)]
        return carries + list(map(self._stack, zip(*turns[::direction], strict=True)))

    def _row(self, array: GraphArray, index: int) -> GraphArray:
        """Adds the step `array[index]`, and returns its result."""
        step = GraphStep("move", "slice", [array], lambda stacks: [stacks[0][index]])
        step.spans = [SliceSpan(0, index, index + 1)]
        return self._add(step, [array.shape[1:]])[0]

    def _stack(self, rows: Sequence[GraphArray]) -> GraphArray:
        """Adds the step `stack(rows)`, and returns its result."""

        def run(values: Sequence[Any]) -> list[Any]:
            library = jnp if is_key_dtype(_dtype_of(values[0])) else np
            return [library.stack(values)]

        step = GraphStep("join", "stack", list(rows), run)
        return self._add(step, [(len(rows), *rows[0].shape)])[0]


def _dtype_of(value: Any) -> Any:
    return value.dtype if hasattr(value, "dtype") else np.result_type(value)


def _step_kind(operation: Operation) -> StepKind:
    """Sorts one of JAX's operations into the kinds that PyTorch's graph has too."""
    if is_cast(operation):
        return "function"
    if operation.kind == "linear":
        return "add" if min(operation.coefficients) > 0 else "subtract"
    if operation.kind == "product" and not operation.destinations:
        return "multiply" if min(operation.coefficients) > 0 else "divide"
    return _STEP_KINDS.get(operation.kind, "other")


def _spans_of_slice(
    whole: Shape, starts: Sequence[Any], part: Shape
) -> list[SliceSpan]:
    """The span of a slice that cuts exactly one axis. Empty for any other slice."""
    spans = []
    for axis, start in enumerate(map(int, starts)):
        if part[axis] != whole[axis]:
            spans.append(SliceSpan(axis, start, start + part[axis]))
    return spans if len(spans) == 1 else []


@dataclasses.dataclass(eq=False)
class LeafParts:
    """An array that is one weight, or that the model only ever cuts into parts."""

    array: GraphArray
    parts: Sequence["LeafParts"] = ()
    axis: int | None = None  # None: its only part is the same array, rearranged

    def weights(self) -> list[GraphWeight]:
        """The weights that make up the array, in order."""
        if self.array.weight is not None:
            return [self.array.weight]
        return list(itertools.chain(*map(LeafParts.weights, self.parts)))

    def formula(self, formulas: Mapping[GraphWeight, TensorFormula]) -> TensorFormula:
        """How the array is made from PyTorch's tensors, given how its weights are."""
        if self.array.weight is not None:
            return formulas[self.array.weight]
        shape = self.array.shape
        if self.axis is None:
            rearranged = self.parts[0].formula(formulas)
            axes = self.array.readers[0].axes
            if axes is None:
                return rearranged.reshaped(shape)
            return rearranged.transposed(np.argsort(axes).tolist())
        pieces = []
        for part in self.parts:
            length = shape[self.axis] * part.array.size // self.array.size
            part_shape = with_size(shape, self.axis, length)
            pieces.append(part.formula(formulas).reshaped(part_shape))
        return concat(pieces, self.axis)


def leaf_parts(graph: JaxGraph, name: str, array: GraphArray) -> LeafParts:
    """Adds a leaf to the graph's weights: whole, or in the parts that it is cut in."""
    tiles = _tiles(array)
    if tiles:
        parts = []
        for span, tile in tiles:
            _, start, stop = span
            place = f"{start}" if stop == start + 1 else f"{start}:{stop}"
            parts.append(leaf_parts(graph, f"{name}[{place}]", tile))
            if tile.weight is not None:
                tile.weight.part_of = (array.shape, span)
        return LeafParts(array, parts, span.axis)
    if _is_cut_once_rearranged(array):
        return LeafParts(array, [leaf_parts(graph, name, array.readers[0].outputs[0])])
    graph.add_weight(name, array)
    return LeafParts(array)


def _tiles(array: GraphArray) -> list[tuple[SliceSpan, GraphArray]]:
    """The slices of an array in order, if they cover it and nothing else reads it."""
    tiles: list[tuple[SliceSpan, GraphArray]] = []
    for step in array.readers:
        if not step.spans:
            return []
        tiles += zip(step.spans, step.outputs, strict=True)
    tiles.sort(key=lambda tile: tile[0])
    axes = {span.axis for span, _ in tiles}
    if len(axes) != 1:
        return []
    starts = [span.start for span, _ in tiles]
    stops = [span.stop for span, _ in tiles]
    return tiles if [*starts, array.shape[axes.pop()]] == [0, *stops] else []


def _is_cut_once_rearranged(array: GraphArray) -> bool:
    """Whether an array only goes through reshapes, transposes and casts into tiles."""
    if len(array.readers) != 1:
        return False
    (step,) = array.readers
    if step.name not in ("reshape", "copy") and step.axes is None:
        return False
    return bool(_tiles(step.outputs[0])) or _is_cut_once_rearranged(step.outputs[0])


class GraphRunner:
    """Computes arrays on demand, and again only if a weight before them changes.

    Args:
        graph: What to run.
        sources: The arrays that are given, and not computed.
        load: Gives the value of one of those.
    """

    def __init__(
        self,
        graph: JaxGraph,
        sources: Collection[GraphArray],
        load: Callable[[GraphArray], Any],
    ) -> None:
        self._constants, self._sources, self._load = graph.constants, sources, load
        self._values: dict[GraphArray, Any] = {}
        self._done: set[GraphStep] = set()

    def value(self, array: GraphArray) -> np.ndarray:
        """The array's values in NumPy, with floats of at least 32 bits."""
        for step in steps_before([array], self._is_known):
            self.run(step)
        values = np.asarray(self._get(array))
        return values.astype(working_dtype(values.dtype), copy=False)

    def run(self, step: GraphStep, *, exactly: bool = False) -> None:
        """Runs a step whose inputs are known. With `exactly`, never in NumPy."""
        function = step.run_exactly if exactly else step.run
        results = function(list(map(self._get, step.inputs)))
        self._values.update(zip(step.outputs, results, strict=True))
        self._done.add(step)

    def _is_known(self, array: GraphArray) -> bool:
        return array in self._values or array in self._sources

    def _get(self, array: GraphArray) -> Any:
        """The value of a constant, a source, or an array that has been computed."""
        if array in self._constants:
            return self._constants[array]
        if array not in self._values:
            self._values[array] = self._load(array)
        return self._values[array]

    def forget(self, source: GraphArray) -> None:
        """Drops a source's value, and all that was computed from it."""
        pending = [source]
        while pending:
            array = pending.pop()
            self._values.pop(array, None)
            for step in self._done.intersection(array.readers):
                self._done.remove(step)
                pending += step.outputs

    def override(self, source: GraphArray, values: np.ndarray) -> None:
        """Gives a source other values, until it is forgotten or released."""
        self.forget(source)
        self._values[source] = values

    def release(self) -> None:
        """Frees the values that no step still waits for."""
        for array in list(self._values):
            if array.readers and self._done.issuperset(array.readers):
                del self._values[array]
