"""Our forward pass as a graph whose steps can be run one at a time.

Calls are inlined and loops unrolled, so each layer of a scanned stack is a weight of
its own. What depends on neither weights nor inputs is computed at once.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jinit._core.geometry import with_size
from jinit._jax.jaxprs import bind, callee, is_literal, opened
from jinit._jax.primitives import Loop, Operation, loop_of, operation_of
from jinit._port.formula import Formula, concat
from jinit._port.graph import (
    Contraction,
    Convolution,
    ForwardGraph,
    GraphArray,
    GraphStep,
    SliceSpan,
    StepKind,
    Weight,
    steps_before,
)
from jinit._port.numpy_steps import in_numpy
from jinit._random.keys import is_key_dtype
from jinit._random.precision import kind_of

_MOVES = ("move", "slice", "reshape", "pick", "split", "tile")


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
        self.steps = steps_before(self.outputs.values(), lambda array: False)
        self.link_readers()

    def _as_array(self, value: Any) -> GraphArray:
        if isinstance(value, GraphArray):
            return value
        array = GraphArray(np.shape(value))
        self.constants[array] = value
        if array.size == 1 and kind_of(_dtype_of(value)) == "f":
            array.scalar = float(np.asarray(value).item())
        return array

    def _inline(self, closed: Any, arguments: Sequence[GraphArray]) -> list[GraphArray]:
        jaxpr, constants = opened(closed)
        arrays = dict(zip(jaxpr.invars, arguments, strict=True))
        self.dtypes.update((arrays[var], var.aval.dtype) for var in jaxpr.invars)
        arrays.update(zip(jaxpr.constvars, map(self._as_array, constants), strict=True))

        def array_of(var: Any) -> GraphArray:
            return self._as_array(var.val) if is_literal(var) else arrays[var]

        for equation in jaxpr.eqns:
            results = self._add_equation(equation, list(map(array_of, equation.invars)))
            arrays.update(zip(equation.outvars, results, strict=True))
            self.dtypes.update(
                (arrays[var], var.aval.dtype) for var in equation.outvars
            )
        return list(map(array_of, jaxpr.outvars))

    def _add_equation(
        self, equation: Any, inputs: list[GraphArray]
    ) -> list[GraphArray]:
        if callee(equation) is not None:
            return self._inline(callee(equation), inputs)
        operation = operation_of(equation)
        avals = [var.aval for var in equation.outvars]
        if operation.kind == "random":
            self.draws_random_numbers = True
        if operation.kind in ("dot", "conv") and avals[0].dtype.itemsize < 4:
            self.has_low_precision = True
        if operation.kind == "cond" and inputs[0] in self.constants:
            branch = equation.params["branches"][int(self.constants[inputs[0]])]
            return self._inline(branch, inputs[1:])
        if operation.kind == "loop":
            results = self._unroll(loop_of(equation), inputs)
            if results is not None:
                return results

        in_jax = functools.partial(bind, equation.primitive, equation.params)
        run = in_numpy(operation, equation) or in_jax
        kind = _kind_of(operation)
        step = GraphStep(kind, operation.function or operation.kind, inputs, run)
        shapes = [tuple(aval.shape) for aval in avals]
        if kind == "contract":
            step.contraction = _contraction_of(operation)
        elif kind == "move":
            self._describe_move(step, operation, shapes)
        elif operation.padding:
            step.name = "pad"
        return self._add(step, shapes)

    def _describe_move(
        self, step: GraphStep, operation: Operation, shapes: Sequence[tuple[int, ...]]
    ) -> None:
        """Fills in what a move does, if its indices are constants."""
        source, *indices = step.inputs
        if not all(index in self.constants for index in indices):
            step.kind = "other"
            return
        run, index_values = step.run, [self.constants[index] for index in indices]
        assert run is not None
        step.inputs = [source]
        step.run = lambda operands: run([*operands, *index_values])

        starts: Sequence[int] = ()
        if operation.kind == "split":
            assert operation.axis is not None
            ends = np.cumsum([0, *(operation.sizes or [1] * len(shapes))]).tolist()
            step.spans = [
                SliceSpan(operation.axis, *ends[number : number + 2])
                for number in range(len(shapes))
            ]
        elif operation.kind == "slice" and set(operation.strides) <= {1}:
            starts = operation.starts
        elif operation.kind == "pick" and not operation.destinations:
            starts = list(map(int, index_values))
        elif operation.flipped:
            step.name = "flip"
        elif operation.kind == "move" and math.prod(shapes[0]) == source.size:
            kept = [axis for axis in operation.destinations[0] if axis is not None]
            if kept == sorted(kept):
                step.name = "reshape"
            else:
                step.axes = tuple(np.argsort(kept).tolist())
        cut = [n for n in range(len(starts)) if shapes[0][n] != source.shape[n]]
        if len(cut) == 1:
            start = starts[cut[0]]
            step.spans = [SliceSpan(cut[0], start, start + shapes[0][cut[0]])]

    def _add(
        self, step: GraphStep, shapes: Sequence[tuple[int, ...]]
    ) -> list[GraphArray]:
        """Adds a step, unless it is constant, or a slice that was taken before."""
        assert step.run is not None
        if all(array in self.constants for array in step.inputs):
            results = step.run([self.constants[array] for array in step.inputs])
            return list(map(self._as_array, results))
        if not step.spans:
            return self.add_step(step, shapes)
        key = (step.inputs[0], tuple(step.spans), tuple(shapes))
        if key not in self._slices:
            self._slices[key] = self.add_step(step, shapes)
        return self._slices[key]

    def _unroll(self, loop: Loop, inputs: list[GraphArray]) -> list[GraphArray] | None:
        """The loop's results, or None if the data decide how long it runs."""
        constants, carries = inputs[loop.constants], inputs[loop.carries]
        if loop.length is None:
            while True:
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
        step = GraphStep("move", "slice", [array], lambda stacks: [stacks[0][index]])
        step.spans = [SliceSpan(0, index, index + 1)]
        return self._add(step, [array.shape[1:]])[0]

    def _stack(self, rows: Sequence[GraphArray]) -> GraphArray:
        step = GraphStep("join", "stack", list(rows), _stacked)
        return self._add(step, [(len(rows), *rows[0].shape)])[0]


def _dtype_of(value: Any) -> Any:
    return value.dtype if hasattr(value, "dtype") else np.result_type(value)


def _stacked(rows: Sequence[Any]) -> list[Any]:
    if is_key_dtype(_dtype_of(rows[0])):
        return [jnp.stack(rows)]
    return [np.stack(rows)]


def _kind_of(operation: Operation) -> StepKind:
    if operation.kind in _MOVES:
        # A cast of integers to floats is listed as a move, but can't move labels.
        is_cast = operation.kind == "move" and not operation.destinations
        return "function" if is_cast and not operation.flipped else "move"
    if operation.kind in ("concat", "stack"):
        return "join"
    if operation.kind in ("dot", "conv"):
        return "contract"
    if operation.kind == "linear":
        return "add" if min(operation.coefficients) > 0 else "subtract"
    if operation.kind == "product" and not operation.destinations:
        return "multiply" if min(operation.coefficients) > 0 else "divide"
    if operation.kind in ("elementwise", "select", "copy"):
        return "function"
    return "other"


def _contraction_of(operation: Operation) -> Contraction:
    window, convolution = operation.window, None
    if window is not None:
        convolution = Convolution(
            tuple(window.data_dims),
            tuple(window.kernel_dims),
            tuple(window.strides),
            tuple((int(low), int(high)) for low, high in window.padding),
            tuple(window.dilation),
            window.groups,
            is_transposed=max(window.input_dilation, default=1) > 1,
        )
    return Contraction(operation.consumed, operation.destinations, convolution)


@dataclasses.dataclass(eq=False)
class LeafParts:
    """An array that is one weight, or that the model only ever cuts into parts."""

    array: GraphArray
    parts: Sequence["LeafParts"] = ()
    axis: int | None = None  # None: its only part is the same array, rearranged

    def weights(self) -> list[Weight]:
        if self.array.weight is not None:
            return [self.array.weight]
        return [weight for part in self.parts for weight in part.weights()]

    def formula(self, formulas: Mapping[Weight, Formula]) -> Formula:
        """The whole array's formula, from those of its weights."""
        shape = self.array.shape
        if self.array.weight is not None:
            return formulas[self.array.weight]
        pieces = [part.formula(formulas) for part in self.parts]
        if self.axis is None:
            axes = self.array.readers[0].axes
            if axes is None:
                return pieces[0].reshaped(shape)
            return pieces[0].transposed(np.argsort(axes).tolist())
        for number, part in enumerate(self.parts):
            length = shape[self.axis] * part.array.size // self.array.size
            pieces[number] = pieces[number].reshaped(
                with_size(shape, self.axis, length)
            )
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
        return LeafParts(array, parts, tiles[0][0].axis)
    rearranged = _rearranged(array)
    while rearranged is not None and not _tiles(rearranged):
        rearranged = _rearranged(rearranged)
    if rearranged is not None:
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


def _rearranged(array: GraphArray) -> GraphArray | None:
    """What an array becomes, if it is only read by one reshape, transpose or cast."""
    if len(array.readers) != 1:
        return None
    (step,) = array.readers
    if step.name in ("reshape", "copy") or step.axes is not None:
        return step.outputs[0]
    return None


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
        if kind_of(values.dtype) == "f" and values.dtype.itemsize < 4:
            return values.astype(np.float32)
        return values

    def run(self, step: GraphStep) -> None:
        """Runs a step whose inputs are known."""
        assert step.run is not None
        results = step.run(list(map(self._get, step.inputs)))
        self._values.update(zip(step.outputs, results, strict=True))
        self._done.add(step)

    def _is_known(self, array: GraphArray) -> bool:
        return array in self._values or array in self._sources

    def _get(self, array: GraphArray) -> Any:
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

    def release(self) -> None:
        """Frees the values that no step still waits for."""
        for array in list(self._values):
            if array.readers and self._done.issuperset(array.readers):
                del self._values[array]
