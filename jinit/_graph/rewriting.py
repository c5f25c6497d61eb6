"""Bringing each node into a standard form, so that equal functions look alike.

Whatever scales or adds arrays becomes a "linear" node: a product with a number, a
scatter of a whole array, the sum of a stack, and dropout, which counts as its mean. The
sum of a product becomes a "dot", and a dot with a constant becomes a "sum". A lookup at
a known index becomes a slice, and a slice that undoes a concatenation disappears.

A rewritten node stays in the list, and is dropped later because nothing uses it.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from jinit._core.geometry import Shape, with_size, without_axes
from jinit._graph.constants import array_of, samples_of, uniform_value
from jinit._graph.nodes import Node, before_rearranging, dot_dims
from jinit._jax.primitives import (
    CONSTANT,
    RANDOM,
    RESHAPE,
    SQUARE,
    UNKNOWN,
    Destinations,
    Operation,
    without_dims,
)
from jinit._jax.tracers import is_traced
from jinit._random.precision import kind_of


class Rewriter:
    """Makes a graph's nodes, and rewrites them in the standard form.

    Attributes:
        nodes: All that were made, in running order.
        jaxpr: The one whose equation is being read.
        address: That of the equation, for the new nodes.
        steps: Those of the loops around the equation, for the new nodes.
        weight_slices: How many slices of parameters have been taken.
        data_slices: How many times a known index has picked from the data.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.jaxpr: Any = None
        self.address: tuple[int, ...] = ()
        self.steps: tuple[int, ...] = ()
        self.weight_slices = self.data_slices = 0
        self._use_counts = functools.cache(_count_uses)

    def add(
        self,
        op: Operation,
        inputs: Sequence[Node],
        shape: Shape,
        is_float: bool,
        equation: Any = None,
    ) -> Node:
        """A new node, marked with what it depends on."""
        node = Node(op, op.kind, list(inputs), shape, is_float, len(self.nodes))
        node.address, node.steps, node.equation = self.address, self.steps, equation
        node.from_input = op.kind == "input"
        node.from_parameter = op.kind == "parameter"
        node.from_key = op.kind in ("random", "uniform")
        node.is_fixed = bool(inputs)
        for operand in inputs:
            node.from_input |= operand.from_input
            node.from_parameter |= operand.from_parameter
            node.from_key |= operand.from_key
            node.is_fixed &= operand.is_fixed
        self.nodes.append(node)
        if node.is_fixed:
            node.value = uniform_value(node)
        return node

    def typed(
        self, op: Operation, inputs: Sequence[Node], aval: Any, equation: Any = None
    ) -> Node:
        """A new node of the type `aval`. A key is random, however it was made."""
        shape, dtype_kind = tuple(getattr(aval, "shape", ())), _dtype_kind(aval)
        if not dtype_kind:
            return self.add(RANDOM, [], shape, False)
        return self.add(op, inputs, shape, dtype_kind != "i", equation)

    def constant(self, array: Any, aval: Any) -> Node:
        """A new node for a literal, or for an array that a jaxpr closes over."""
        node = self.typed(CONSTANT, [], aval)
        if node.kind == "constant" and not is_traced(array):
            node.array, node.is_fixed = getattr(array, "val", array), True
            if node.size == 1 and _dtype_kind(aval) != "c":
                node.value = float(np.asarray(node.array).item())
        return node

    def number(self, value: float, shape: Shape = ()) -> Node:
        """A new node that is filled with one number."""
        node = self.add(CONSTANT, [], shape, True)
        node.value, node.is_fixed = value, True
        return node

    def move(self, node: Node, destinations: Destinations, shape: Shape) -> Node:
        """A node transposed, broadcast or squeezed to `shape`."""
        op = Operation("move", destinations=(destinations,))
        return self.add(op, [node], shape, node.is_float)

    def _like(self, node: Node, op: Operation, inputs: Sequence[Node]) -> Node:
        """A new node of the same type as `node`."""
        return self.add(op, inputs, node.shape, node.is_float)

    def standard_form(self, node: Node) -> Node:
        """The node itself, or one that computes the same in the standard way."""
        if node.value is not None:
            return node
        op = node.op
        match node.kind:
            case "constant":  # one that counts along an axis
                shape = with_size((1,) * len(node.shape), op.axis or 0, -1)
                node.array = np.arange(node.shape[op.axis or 0]).reshape(shape)
                node.is_fixed = True
            case "uniform" if not (node.is_float and node.inputs[0].from_key):
                return self._like(node, UNKNOWN, node.inputs)  # a cast of other bits
            case "random" | "uniform":
                # Random numbers are no data, even if their key is an input.
                return self._like(node, op, [])
            case "stack":
                return self._stack(node)
            case "tile":
                return self._tile(node)
            case "reshape" if op.destinations:
                return self._transposing_reshape(node)
            case "slice" if op.entries == 1 and not op.strides:
                return self._slice(node.inputs[0], op.starts, node.shape)
            case "pick":
                return self._pick(node)
            case "insert" if not node.is_fixed:
                return self._like(node, op, [node.inputs[0], _inserted_values(node)])
            case "scatter" if not node.is_fixed:
                return self._scatter(node)
            case "linear":
                return self._linear(node, node.inputs, op.coefficients)
            case "product" if node.is_float and not op.destinations:
                return self._product(node)
            case "select":
                return self.select(node)
            case "sum" if op.consumed and not node.is_fixed:
                return self._sum(node)
            case "dot" | "conv" if not node.is_fixed:
                return self._contraction(node)
        return node

    # Linear nodes.

    def _linear(
        self, node: Node, terms: Sequence[Node], coefficients: Sequence[float]
    ) -> Node:
        """Rewrites `node` as a weighted sum. Terms that are numbers are its shift."""
        shift = 0.0
        form: dict[Node, float] = {}
        for term, coefficient in zip(terms, coefficients, strict=True):
            if term.value is None:
                form[term] = form.get(term, 0.0) + coefficient
            else:
                shift += coefficient * term.value
        if not form or (node.is_noise and not any(form.values())):
            return self.number(shift, node.shape)
        op = Operation("linear", coefficients=tuple(form.values()), shift=shift)
        return self._like(node, op, list(form))

    def _product(self, node: Node) -> Node:
        """Rewrites a product with a number, or with a dropout mask, as linear."""
        left, right = node.inputs
        if node.op.coefficients[1] < 0:  # a division
            return (
                self._linear(node, [left], [1 / right.value]) if right.value else node
            )
        for array, other in ((left, right), (right, left)):
            factor = _mean_factor(other)
            if factor is not None:
                return self._linear(node, [array], [factor])
        return node

    def select(self, node: Node) -> Node:
        """Rewrites a known choice as its case, and a random one as the cases' mean."""
        which, *cases = node.inputs
        if which.value is not None:
            return cases[min(max(int(which.value), 0), len(cases) - 1)]
        # Under vmap, a cond selects between an array and itself without a gradient.
        plain = {case.inputs[0] if case.op.stops_gradient else case for case in cases}
        if len(plain) == 1 and plain <= set(cases):
            return plain.pop()
        share = _mean_factor(which)
        if share is not None and len(cases) == 2 and not node.is_noise:
            return self._linear(node, cases, [1 - share, share])
        return node

    def _scatter(self, node: Node) -> Node:
        """Rewrites `target.at[indices].add(updates)` as a linear node."""
        target, indices, updates = node.inputs
        if updates.shape != node.shape or None in node.destinations(0):
            # Updates that reach only some of the entries add less to the mean square.
            count = max(node.op.entries, math.sqrt(node.op.entries))
            op = Operation("sum", destinations=node.op.destinations, entries=count)
            updates = self._like(node, op, [updates, indices])
        return self._linear(node, [target, updates], node.op.coefficients or (1, 1))

    # Sums and contractions.

    def _sum(self, node: Node) -> Node:
        """Rewrites the sum of a stack as linear, and that of a product as a dot."""
        (operand,), (dims,) = node.inputs, node.op.consumed
        if _is_stack(operand, dims):
            return self._sum_of_stack(node, operand, [1.0] * len(operand.inputs))
        # A product that has other users stays one, as where a norm takes its mean.
        if not (_is_dot_when_summed(operand, dims) and self._is_only_user(node)):
            return node
        op = node.op._replace(
            kind="dot", destinations=node.op.destinations * 2, consumed=(dims, dims)
        )
        return self._contraction(self._like(node, op, operand.inputs))

    def _is_only_user(self, node: Node) -> bool:
        """Whether no equation but a node's own takes the result of its operand's."""
        var, earlier = node.equation.invars[0], node.inputs[0].equation
        is_direct = earlier is not None and earlier.outvars[0] is var
        return is_direct and self._use_counts(self.jaxpr)[id(var)] == 1

    def _sum_of_stack(
        self, node: Node, stack: Node, coefficients: Sequence[float]
    ) -> Node:
        """Rewrites `node` as a weighted sum of the arrays that were stacked."""
        return self._linear(node, self.split(stack, stack.op.axis or 0), coefficients)

    def _contraction(self, node: Node) -> Node:
        """Rewrites a dot of an array with itself, or with a constant, as a sum."""
        op = node.op
        left, right = node.inputs = node.inputs[:2]  # A ragged dot has a third.
        if left is right and len(set(op.destinations)) == 1:
            squares = self._like(left, SQUARE, [left])
            return self._like(node, op._replace(kind="sum"), [squares])
        if left.from_input and right.is_fixed:
            return self._dot_with_constant(node, 0)
        if right.from_input and left.is_fixed:
            return self._dot_with_constant(node, 1)
        return node

    def _dot_with_constant(self, node: Node, side: int) -> Node:
        """Rewrites a contraction of data, its input `side`, as a sum over that data."""
        data, matrix = node.inputs[side], array_of(node.inputs[1 - side])
        destinations, dims = node.op.destinations[side], node.op.consumed[side]
        keeps_order = destinations == without_dims(len(data.shape), dims)
        weighs_stack = keeps_order and _is_stack(data, dims)
        if weighs_stack and matrix is not None and matrix.size == node.op.entries:
            return self._sum_of_stack(node, data, matrix.ravel().tolist())
        gain = _gain(node, 1 - side, matrix)
        total = Operation("sum", "", (destinations,), (dims,), entries=gain)
        return self._like(node, total, [data])

    # Rearrangements.

    def _stack(self, node: Node) -> Node:
        """Rewrites a stack as a concatenation along a new axis."""
        axis = node.op.axis or 0
        kept = without_axes(tuple(range(len(node.shape))), (axis,))
        shape = with_size(node.shape, axis, 1)
        pieces = [self.move(operand, kept, shape) for operand in node.inputs]
        return self._like(node, Operation("concat", axis=axis), pieces)

    def _tile(self, node: Node) -> Node:
        """Rewrites a tiling as a broadcast to (copies, size, ...) and a reshape."""
        (operand,) = node.inputs
        shape = tuple(itertools.chain(*zip(node.op.sizes, operand.shape, strict=True)))
        copies = self.move(operand, tuple(range(1, len(shape), 2)), shape)
        return self._like(node, RESHAPE, [copies])

    def _transposing_reshape(self, node: Node) -> Node:
        """Rewrites a reshape that also transposes as a move and a plain reshape."""
        (operand,), (destinations,) = node.inputs, node.op.destinations
        dims = map(destinations.index, range(len(destinations)))
        shape = tuple(operand.shape[dim] for dim in dims)
        return self._like(node, RESHAPE, [self.move(operand, destinations, shape)])

    def _pick(self, node: Node) -> Node:
        """Rewrites a lookup at one known index, as a loop's counter, as a slice."""
        (operand, *indices), op = node.inputs, node.op
        if sum(index.size for index in indices) != len(op.starts):
            return node
        arrays = [array_of(index) for index in indices]
        if any(array is None for array in arrays):
            return node
        starts = [0] * len(operand.shape)
        for dim, index in zip(op.starts, np.ravel(np.array(arrays)), strict=True):
            starts[dim] = int(np.clip(index, 0, operand.shape[dim] - op.sizes[dim]))
        if operand.from_input:
            self.data_slices += 1
        piece = self._slice(operand, tuple(starts), op.sizes)
        if op.destinations:
            return self.move(piece, op.destinations[0], node.shape)
        return piece

    def _slice(
        self, node: Node, starts: Shape, shape: Shape, is_scanned: bool = False
    ) -> Node:
        """A slice of `node`, or the very piece of a concatenation that it takes."""
        if node.from_parameter and not node.from_input:
            self.weight_slices += 1
        cut = [dim for dim, size in enumerate(shape) if size != node.shape[dim]]
        piece = None
        if len(cut) == 1:
            piece = self._piece(node, cut[0], starts[cut[0]], shape[cut[0]])
        op = Operation("slice", starts=starts, is_scanned=is_scanned)
        return piece or self.add(op, [node], shape, node.is_float)

    def _piece(
        self, node: Node, dim: int, start: int, size: int, depth: int = 8
    ) -> Node | None:
        """The array whose concatenation this slice of `node` undoes, or None.

        Up to `depth` linear steps may lie in between, and are then applied to that
        array. A synchronized norm so stacks its two statistics, to take one mean.
        """
        if node.kind == "concat" and node.op.axis == dim:
            for piece in node.inputs:
                if start == 0 and piece.shape[dim] == size:
                    return piece
                start -= piece.shape[dim]
        source_dim = _untouched_dim(node, dim)
        if source_dim is None or not depth:
            return None
        inner = self._piece(node.inputs[0], source_dim, start, size, depth - 1)
        shape = with_size(node.shape, dim, size)
        return self.add(node.op, [inner], shape, node.is_float) if inner else None

    def _slice_along(
        self, node: Node, axis: int, start: int, size: int, is_scanned: bool = False
    ) -> Node:
        starts = with_size((0,) * len(node.shape), axis, start)
        return self._slice(node, starts, with_size(node.shape, axis, size), is_scanned)

    def entry(
        self, node: Node, axis: int, index: int, is_scanned: bool = False
    ) -> Node:
        """`node` at one index of an axis, without that axis."""
        piece = self._slice_along(node, axis, index, 1, is_scanned)
        kept = without_axes(tuple(range(len(node.shape))), (axis,))
        shape = without_axes(node.shape, (axis,))
        is_expanded = piece.kind == "move" and piece.op.destinations == (kept,)
        if is_expanded and piece.inputs[0].shape == shape:
            return piece.inputs[0]
        return self.move(piece, without_dims(len(node.shape), [axis]), shape)

    def split(self, node: Node, axis: int, sizes: Shape = ()) -> list[Node]:
        """A slice for each of the sizes. Without sizes, the axis is unstacked."""
        if not sizes:
            return [self.entry(node, axis, index) for index in range(node.shape[axis])]
        spans = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
        return [self._slice_along(node, axis, start, size) for start, size in spans]


_cached_kind_of = functools.cache(kind_of)


def _dtype_kind(aval: Any) -> str:
    """A letter: "f", "c" or "i" for the type of an array, and "" for that of a key."""
    return _cached_kind_of(aval.dtype) if hasattr(aval, "dtype") else ""


def _count_uses(jaxpr: Any) -> Counter[int]:
    """How often a jaxpr reads or returns each variable, by its `id`."""
    operands = [equation.invars for equation in jaxpr.eqns]
    return Counter(map(id, itertools.chain(jaxpr.outvars, *operands)))


def _inserted_values(insert: Node) -> Node:
    """Of the operands that update an array, the new values and not their indices."""
    operands = reversed(insert.inputs[1:])
    return max(operands, key=lambda operand: (operand.is_float, len(operand.shape)))


def _mean_factor(node: Node) -> float | None:
    """The number that a node is, or its mean if it is a random mask, as in dropout."""
    samples = samples_of(node) if node.is_noise else None
    if samples is None:
        return node.value
    is_mask = ((samples == 0) | (samples == samples.max())).all()
    return float(samples.mean()) if is_mask else None


def _is_stack(node: Node, dims: Shape) -> bool:
    """Whether `dims` is one dimension, along which `node` stacks its inputs."""
    is_along = node.kind == "concat" and dims == (node.op.axis,)
    return is_along and len(node.inputs) == node.shape[dims[0]]


def _is_dot_when_summed(node: Node, dims: Shape) -> bool:
    """Whether a node is a product with data, whose two factors vary along `dims`."""
    is_product = node.kind == "product" and node.op.coefficients == (1, 1)
    if not is_product or node.op.destinations or not node.from_input:
        return False
    left, right = node.inputs
    return left is not right and _varies(left, dims) and _varies(right, dims)


def _varies(node: Node, dims: Shape) -> bool:
    """Whether a node has entries of its own along these dimensions, and no copies."""
    if not dims or not node.shape or any(node.shape[dim] == 1 for dim in dims):
        return False
    return before_rearranging(node).size >= node.size


def _untouched_dim(node: Node, dim: int) -> int | None:
    """The dimension of its only input that a linear step carries over as `dim`."""
    is_plain_sum = node.kind == "sum" and bool(node.op.consumed)
    is_linear = is_plain_sum or node.kind in ("linear", "move")
    is_simple = is_linear and len(node.inputs) == 1 and not node.op.flipped
    if not is_simple or dim not in node.destinations(0):
        return None
    source_dim = node.destinations(0).index(dim)
    return source_dim if node.inputs[0].shape[source_dim] == node.shape[dim] else None


def _gain(node: Node, side: int, matrix: np.ndarray | None) -> float:
    """How much a contraction with a constant matrix, its input `side`, enlarges data.

    A matrix that averages keeps the size of equal entries, and one that rotates keeps
    the size of independent entries. Whichever gives more counts.
    """
    if matrix is None or not matrix.size:
        return math.nan
    dims, spacing = dot_dims(node, side).summed, 1
    if node.op.window:
        dims += node.op.window.kernel_dims
        spacing = math.prod(node.op.window.input_dilation)
    matrix = matrix.astype(float)
    of_equal = np.mean(np.square(matrix.sum(dims) / spacing))
    of_independent = np.mean(np.square(matrix).sum(dims) / spacing)
    return math.sqrt(max(of_equal, of_independent))
