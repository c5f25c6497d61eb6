"""From a jaxpr to a flat graph, in which equal functions look alike.

Calls are inlined and loops are unrolled. Each equation is then brought into one usual
form. Whatever scales or adds arrays becomes a "linear" node: a product with a number,
a scatter of a whole array, the sum of a stack, and dropout, which counts as its mean.
The sum of a product becomes a "dot", and a dot with a constant becomes a "sum".
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from jinit._core.geometry import Shape, with_size, without_axes
from jinit._graph.constants import array_of, samples_of, uniform_value
from jinit._graph.nodes import Node, ancestors, before_rearranging, dot_dims
from jinit._jax.jaxprs import callee, is_literal, opened
from jinit._jax.primitives import (
    SELECT,
    SQUARE,
    Loop,
    Operation,
    OperationKind,
    loop_of,
    operation_of,
    without_dims,
)
from jinit._jax.tracers import is_traced
from jinit._random.precision import kind_of

_MOST_LAYERS = 4096  # of a loop that takes other parameters in each step
_MOST_NODES = 20_000  # of any other loop that is unrolled
_CONSTANT = Operation("constant")


class GraphBuilder:
    """Runs jaxprs on nodes in place of arrays."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._address: tuple[int, ...] = ()
        self._steps: tuple[int, ...] = ()
        self._jaxpr: Any = None  # the one whose equation is being read
        self._use_counts: dict[Any, Counter[int]] = {}  # of each jaxpr's variables
        self._dtype_kinds: dict[Any, str] = {}
        # How often a step of a loop has taken a slice of parameters, or of data.
        self._weight_slices = 0
        self._data_slices = 0

    def add(
        self,
        op: Operation,
        inputs: Sequence[Node],
        shape: Shape,
        is_float: bool,
        equation: Any = None,
    ) -> Node:
        """A new node, which knows what it depends on."""
        node = Node(op, op.kind, list(inputs), shape, is_float, len(self.nodes))
        node.address, node.steps, node.equation = self._address, self._steps, equation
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

    def _dtype_kind(self, aval: Any) -> str:
        dtype = getattr(aval, "dtype", None)
        if dtype not in self._dtype_kinds:
            self._dtype_kinds[dtype] = "" if dtype is None else kind_of(dtype)
        return self._dtype_kinds[dtype]

    def typed(
        self, op: Operation, inputs: Sequence[Node], aval: Any, equation: Any = None
    ) -> Node:
        """A new node with the shape and the kind of dtype of `aval`."""
        shape = tuple(getattr(aval, "shape", ()))
        is_float = self._dtype_kind(aval) in ("f", "c")
        if not self._dtype_kind(aval):  # a key
            return self.add(Operation("random"), [], shape, is_float)
        return self.add(op, inputs, shape, is_float, equation)

    def _constant(self, array: Any, aval: Any) -> Node:
        node = self.typed(_CONSTANT, [], aval)
        if node.kind == "constant" and not is_traced(array):
            node.array, node.is_fixed = getattr(array, "val", array), True
            if node.size == 1 and self._dtype_kind(aval) != "c":
                node.value = float(np.asarray(node.array).item())
        return node

    def _number(self, value: float, shape: Shape = ()) -> Node:
        node = self.add(_CONSTANT, [], shape, True)
        node.value, node.is_fixed = value, True
        return node

    def equations(self, jaxpr: Any) -> Sequence[Any]:
        """Those of a jaxpr's equations that are to be read."""
        equations: Sequence[Any] = jaxpr.eqns
        return equations

    def run(self, closed: Any, arguments: Sequence[Node]) -> list[Node]:
        """The nodes of a jaxpr's results."""
        jaxpr, constants = opened(closed)
        nodes = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, array in zip(jaxpr.constvars, constants, strict=True):
            nodes[var] = self._constant(array, var.aval)

        def read(var: Any) -> Node:
            return self._constant(var.val, var.aval) if is_literal(var) else nodes[var]

        outside = self._address
        for number, equation in enumerate(self.equations(jaxpr)):
            self._jaxpr, self._address = jaxpr, (*outside, number)
            results = self.apply(equation, [read(var) for var in equation.invars])
            nodes.update(zip(equation.outvars, results, strict=True))
        self._address = outside
        return [read(var) for var in jaxpr.outvars]

    def apply(self, equation: Any, inputs: list[Node]) -> list[Node]:
        """The nodes of an equation's results."""
        op = operation_of(equation)
        avals = [var.aval for var in equation.outvars]
        match op.kind:
            case "call":
                return self.run(callee(equation), inputs)
            case "loop":
                return self.loop(loop_of(equation), inputs, avals)
            case "cond":
                return self._cond(equation.params["branches"], inputs, avals)
            case "copy":
                return inputs[: len(avals)]
            case "split":
                return self._split(op, inputs[0])
            case "sum" if len(inputs) > 1:
                pairs = zip(inputs, avals, strict=True)
                return [self.typed(op, [operand], aval) for operand, aval in pairs]
        if len(avals) != 1:
            return [self.typed(op, inputs, aval) for aval in avals]
        if op.exponent is not None:
            inputs = [*inputs, self._number(op.exponent)]
        return [self._usual_form(self.typed(op, inputs, avals[0], equation))]

    def _usual_form(self, node: Node) -> Node:
        """The node itself, or one that computes the same in the usual way."""
        if node.value is not None:
            return node
        match node.kind:
            case "constant":  # one that counts along an axis
                shape = with_size((1,) * len(node.shape), node.op.axis or 0, -1)
                node.array = np.arange(node.shape[node.op.axis or 0]).reshape(shape)
                node.is_fixed = True
            case "random" | "uniform":
                # Random numbers are no data, even if their key is an input.
                if node.kind == "random" or (node.is_float and node.inputs[0].from_key):
                    return self._like(node, node.op, [])
                return self._like(node, Operation("unknown"), node.inputs)
            case "stack" | "tile":
                return self._spelled_out(node)
            case "reshape" if node.op.destinations:
                return self._transposed_first(node)
            case "slice" if node.op.entries == 1 and not node.op.strides:
                return self._slice(node.inputs[0], node.op.starts, node.shape)
            case "pick":
                return self._pick(node)
            case "insert" if not node.is_fixed:
                return self._insert(node)
            case "scatter" if not node.is_fixed:
                return self._scatter(node)
            case "linear":
                return self._linear(node, node.inputs, node.op.coefficients)
            case "product" if node.is_float and not node.op.destinations:
                return self._product(node)
            case "select":
                return self._select(node)
            case "sum" if node.op.consumed and not node.is_fixed:
                return self._sum(node)
            case "dot" | "conv" if not node.is_fixed:
                return self._contraction(node)
        return node

    def _like(self, node: Node, op: Operation, inputs: Sequence[Node]) -> Node:
        """Another way to compute an array of the same shape as `node`."""
        return self.add(op, inputs, node.shape, node.is_float)

    def _linear(
        self, node: Node, terms: Sequence[Node], coefficients: Sequence[float]
    ) -> Node:
        """A linear node, in which the terms that are numbers make up the shift."""
        shift = 0.0
        form: dict[Node, float] = {}
        for term, coefficient in zip(terms, coefficients, strict=True):
            if term.value is None:
                form[term] = form.get(term, 0.0) + coefficient
            else:
                shift += coefficient * term.value
        if not form or (_is_noise(node) and not any(form.values())):
            return self._number(shift, node.shape)
        op = Operation("linear", coefficients=tuple(form.values()), shift=shift)
        return self._like(node, op, list(form))

    def _product(self, node: Node) -> Node:
        """A product with a number, or with a dropout mask, is a linear node."""
        left, right = node.inputs
        is_division = node.op.coefficients[1] < 0
        factor = _mean_factor(right)
        if factor is not None and not is_division:
            return self._linear(node, [left], [factor])
        if right.value:
            return self._linear(node, [left], [1 / right.value])
        factor = _mean_factor(left)
        if factor is not None and not is_division:
            return self._linear(node, [right], [factor])
        return node

    def _select(self, node: Node) -> Node:
        """A choice that is known is its case, and a random one the cases' mean."""
        which, *cases = node.inputs
        if which.value is not None:
            return cases[min(max(int(which.value), 0), len(cases) - 1)]
        # Under vmap, a cond selects between an array and itself without a gradient.
        plain = {case.inputs[0] if case.op.stops_gradient else case for case in cases}
        if len(plain) == 1 and plain <= set(cases):
            return plain.pop()
        share = _mean_factor(which)
        if share is not None and len(cases) == 2 and not _is_noise(node):
            return self._linear(node, cases, [1 - share, share])
        return node

    def _insert(self, node: Node) -> Node:
        """An update of an array: `node.inputs` become the old values and the new."""
        old, *others = node.inputs
        new = max(
            reversed(others), key=lambda operand: (operand.is_float, len(operand.shape))
        )
        return self._like(node, node.op, [old, new])

    def _scatter(self, node: Node) -> Node:
        """An array with updates added to it, as a linear node."""
        target, indices, updates = node.inputs
        is_whole = updates.shape == node.shape and None not in node.destinations(0)
        if not is_whole:
            # Updates that reach only some of the entries add less to the mean square.
            count = max(node.op.entries, math.sqrt(node.op.entries))
            op = Operation("sum", destinations=node.op.destinations, entries=count)
            updates = self._like(node, op, [updates, indices])
        return self._linear(node, [target, updates], node.op.coefficients or (1, 1))

    def _sum(self, node: Node) -> Node:
        """The sum of a stack is a linear node, and that of a product a dot."""
        (operand,), (dims,) = node.inputs, node.op.consumed
        if _is_stack(operand, dims):
            return self._sum_of_stack(node, operand, [1.0] * len(operand.inputs))
        is_product = operand.kind == "product" and operand.op.coefficients == (1, 1)
        if not is_product or operand.op.destinations or not operand.from_input:
            return node
        if not self._is_only_use(node, operand):
            return node  # such as the mean that a norm takes of a product
        left, right = operand.inputs
        if left is right or not (_varies(left, dims) and _varies(right, dims)):
            return node
        op = node.op._replace(
            kind="dot", destinations=node.op.destinations * 2, consumed=(dims, dims)
        )
        return self._contraction(self._like(node, op, [left, right]))

    def _is_only_use(self, node: Node, operand: Node) -> bool:
        """Whether nothing but `node` takes the result of its operand's equation."""
        var = node.equation.invars[0]
        if operand.equation is None or operand.equation.outvars[0] is not var:
            return False
        if self._jaxpr not in self._use_counts:
            operands = [equation.invars for equation in self._jaxpr.eqns]
            uses = itertools.chain(self._jaxpr.outvars, *operands)
            self._use_counts[self._jaxpr] = Counter(map(id, uses))
        return self._use_counts[self._jaxpr][id(var)] == 1

    def _sum_of_stack(
        self, node: Node, stack: Node, coefficients: Sequence[float]
    ) -> Node:
        """A weighted sum along a stack, as a linear form of the stacked arrays."""
        axis = stack.op.axis or 0
        terms = [self._entry(stack, axis, index) for index in range(len(coefficients))]
        return self._linear(node, terms, coefficients)

    def _contraction(self, node: Node) -> Node:
        """One of an array with itself, or of data with a constant, is a sum."""
        op = node.op
        node.inputs = node.inputs[:2]
        if node.inputs[0] is node.inputs[1] and len(set(op.destinations)) == 1:
            squares = self._like(node.inputs[0], SQUARE, node.inputs[:1])
            return self._like(node, op._replace(kind="sum"), [squares])
        for side in (0, 1):
            data, matrix = node.inputs[side], node.inputs[1 - side]
            if not (data.from_input and matrix.is_fixed):
                continue
            array = array_of(matrix)
            is_vector = array is not None and array.size == op.entries
            is_in_order = op.destinations[side] == without_dims(
                len(data.shape), op.consumed[side]
            )
            if is_vector and is_in_order and _is_stack(data, op.consumed[side]):
                return self._sum_of_stack(
                    node, data, np.asarray(array).ravel().tolist()
                )
            total = Operation(
                "sum",
                destinations=(op.destinations[side],),
                consumed=(op.consumed[side],),
                entries=_gain(node, 1 - side, array),
            )
            return self._like(node, total, [data])
        return node

    def _spelled_out(self, node: Node) -> Node:
        """A stack as a concatenation, or a tiling as a broadcast and a reshape."""
        first = node.inputs[0]
        if node.kind == "stack":
            axis = node.op.axis or 0
            kept = tuple(dim for dim in range(len(node.shape)) if dim != axis)
            expand = Operation("move", destinations=(kept,))
            shape = with_size(node.shape, axis, 1)
            pieces = [
                self.add(expand, [operand], shape, operand.is_float)
                for operand in node.inputs
            ]
            return self._like(node, Operation("concat", axis=axis), pieces)
        pairs = np.column_stack([node.op.sizes, first.shape])
        spread = Operation("move", destinations=(tuple(range(1, pairs.size, 2)),))
        copies = self.add(spread, [first], tuple(pairs.ravel().tolist()), node.is_float)
        return self._like(node, Operation("reshape"), [copies])

    def _transposed_first(self, node: Node) -> Node:
        """A reshape that also transposes, as a move and a plain reshape."""
        (operand,), (destinations,) = node.inputs, node.op.destinations
        dims = map(destinations.index, range(len(destinations)))
        shape = tuple(operand.shape[dim] for dim in dims)
        move = Operation("move", destinations=(destinations,))
        moved = self.add(move, [operand], shape, node.is_float)
        return self._like(node, Operation("reshape"), [moved])

    def _pick(self, node: Node) -> Node:
        """An index that is known, such as a loop's counter, makes a slice."""
        (operand, *indices), op = node.inputs, node.op
        if sum(index.size for index in indices) != len(op.starts):
            return node
        arrays = [array_of(index) for index in indices]
        if any(array is None for array in arrays):
            return node
        starts = [0] * len(operand.shape)
        for dim, index in zip(op.starts, np.ravel(np.array(arrays)), strict=True):
            starts[dim] = int(np.clip(index, 0, operand.shape[dim] - op.sizes[dim]))
        self._data_slices += int(operand.from_input)
        piece = self._slice(operand, tuple(starts), op.sizes)
        if not op.destinations:
            return piece
        return self._like(node, Operation("move", "", op.destinations), [piece])

    def _slice(
        self, node: Node, starts: Shape, shape: Shape, is_scanned: bool = False
    ) -> Node:
        """A slice of `node`, or the very piece of a concatenation that it takes."""
        self._weight_slices += int(node.from_parameter and not node.from_input)
        cut = [dim for dim, size in enumerate(shape) if size != node.shape[dim]]
        if len(cut) == 1:
            piece = self._piece(node, cut[0], starts[cut[0]], shape[cut[0]])
            if piece is not None:
                return piece
        op = Operation("slice", starts=starts, is_scanned=is_scanned)
        return self.add(op, [node], shape, node.is_float)

    def _piece(
        self, node: Node, dim: int, start: int, size: int, depth: int = 8
    ) -> Node | None:
        """A slice that only takes back what was concatenated, as from its own array.

        A synchronized norm so stacks its two statistics, to average them in one go.
        """
        if node.kind == "concat" and node.op.axis == dim:
            for piece in node.inputs:
                if start == 0 and piece.shape[dim] == size:
                    return piece
                start -= piece.shape[dim]
        is_simple = node.kind in ("linear", "move", "sum") and len(node.inputs) == 1
        if not (is_simple and depth and dim in node.destinations(0)) or node.op.flipped:
            return None
        source, source_dim = node.inputs[0], node.destinations(0).index(dim)
        is_mixed = node.kind == "sum" and not node.op.consumed
        if is_mixed or source.shape[source_dim] != node.shape[dim]:
            return None
        inner = self._piece(source, source_dim, start, size, depth - 1)
        if inner is None:
            return None
        return self.add(
            node.op, [inner], with_size(node.shape, dim, size), node.is_float
        )

    def _entry(
        self, node: Node, axis: int, index: int, is_scanned: bool = False
    ) -> Node:
        """`node` at one index of an axis, without that axis."""
        starts = with_size((0,) * len(node.shape), axis, index)
        piece = self._slice(node, starts, with_size(node.shape, axis, 1), is_scanned)
        kept = tuple(dim for dim in range(len(node.shape)) if dim != axis)
        shape = without_axes(node.shape, (axis,))
        is_expanded = piece.kind == "move" and piece.op.destinations == (kept,)
        if is_expanded and piece.inputs[0].shape == shape:
            return piece.inputs[0]
        squeeze = Operation("move", "", (without_dims(len(node.shape), [axis]),))
        return self.add(squeeze, [piece], shape, node.is_float)

    def _split(self, op: Operation, node: Node) -> list[Node]:
        """A slice for each piece. Without sizes, the axis is unstacked."""
        axis = op.axis or 0
        if not op.sizes:
            return [self._entry(node, axis, index) for index in range(node.shape[axis])]
        pieces, start = [], 0
        for size in op.sizes:
            starts = with_size((0,) * len(node.shape), axis, start)
            pieces.append(self._slice(node, starts, with_size(node.shape, axis, size)))
            start += size
        return pieces

    def _cond(self, branches: Any, inputs: list[Node], avals: Any) -> list[Node]:
        """Runs the branch that is known to be taken, or else selects among all."""
        which, *operands = inputs
        outside = self._address

        def run_branch(number: int) -> list[Node]:
            self._address = (*outside, number)
            results = self.run(branches[number], operands)
            self._address = outside
            return results

        if which.value is not None:
            return run_branch(int(which.value))
        results = [run_branch(number) for number in range(len(branches))]
        return [
            self._select(self.typed(SELECT, [which, *cases], aval))
            for aval, *cases in zip(avals, *results, strict=True)
        ]

    def loop(self, loop: Loop, inputs: list[Node], avals: Any) -> list[Node]:
        """Unrolls a loop over layers, or one that only repeats itself.

        Of a loop over a sequence, and of a very long one, two steps are enough to show
        what it carries. The second then stands for all the rest.
        """
        carries, scanned = inputs[loop.carries], inputs[loop.carries.stop :]
        outside, first_node = self._steps, len(self.nodes)
        weight_slices, data_slices = self._weight_slices, self._data_slices
        self._data_slices += sum(array.from_input for array in scanned)
        collected: list[list[Node]] = []
        step_start = first_node
        while True:
            done = len(collected)
            left = self._steps_left(loop, inputs, carries, done)
            is_over_layers = self._weight_slices > weight_slices
            is_sequence = self._data_slices > data_slices and not is_over_layers
            # A sequence of one runs again, in case the loop is a recurrence.
            if left == 0 and not (is_sequence and loop.length == done == 1):
                break
            step_size = len(self.nodes) - step_start
            cost = len(self.nodes) - first_node + step_size * (left or 1)
            is_long = done >= _MOST_LAYERS if is_over_layers else cost > _MOST_NODES
            if done >= 2 and (is_sequence or is_long or left == math.inf):
                for node in self.nodes[step_start:]:
                    node.repeats *= math.inf if left is None else left + 1
                break
            index = min(done, (loop.length or done + 1) - 1)
            if loop.is_reversed and loop.length:
                index = loop.length - 1 - index
            self._steps, step_start = (*outside, index), len(self.nodes)
            entries = [self._entry(array, 0, index, True) for array in scanned]
            results = self.run(loop.body, [*inputs[loop.constants], *carries, *entries])
            carries = results[: len(carries)]
            collected.append(results[len(carries) :])
        self._steps, self._data_slices = outside, data_slices
        return carries + self.collected(avals[len(carries) :], collected)

    def collected(self, avals: Any, steps: Sequence[Sequence[Node]]) -> list[Node]:
        """The arrays in which a loop stacks the results of its steps."""
        stacks = []
        for aval, *results in zip(avals, *steps, strict=True):
            behind_first = tuple(range(1, len(aval.shape)))
            op = Operation(
                "concat", "", (behind_first,) * len(results), is_scanned=True
            )
            stacks.append(self.typed(op, results, aval))
        return stacks

    def _steps_left(
        self, loop: Loop, inputs: list[Node], carries: list[Node], done: int
    ) -> float | None:
        """None if it is one or more, and infinite if the data decide."""
        if loop.length is not None:
            return max(loop.length - done, 0)
        (holds,) = self.run(loop.condition, [*inputs[: loop.constants.start], *carries])
        if holds.value is None:
            return math.inf
        return None if holds.value else 0


def _is_noise(node: Node) -> bool:
    return node.from_key and not node.from_input and not node.from_parameter


def _mean_factor(node: Node) -> float | None:
    """The number that a node is, or its mean if it is a random mask, as in dropout."""
    samples = samples_of(node) if _is_noise(node) else None
    if samples is None:
        return node.value
    is_mask = ((samples == 0) | (samples == samples.max())).all()
    return float(samples.mean()) if is_mask else None


def _is_stack(node: Node, dims: Shape) -> bool:
    """Whether a node joins arrays that each are one entry along the only of `dims`."""
    is_along = node.kind == "concat" and dims == (node.op.axis,)
    return is_along and len(node.inputs) == node.shape[dims[0]]


def _varies(node: Node, dims: Shape) -> bool:
    """Whether a node has entries of its own along these dimensions, and no copies."""
    if not dims or not node.shape or any(node.shape[dim] == 1 for dim in dims):
        return False
    return before_rearranging(node).size >= node.size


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


def build_graph(
    closed: Any, sources: Sequence[OperationKind]
) -> tuple[list[Node], list[Node]]:
    """The nodes that a jaxpr's outputs depend on, in running order, and those outputs.

    `sources` has the kind of each argument: parameter, input, statistic or constant.
    """
    builder = GraphBuilder()
    arguments = []
    for place, var in enumerate(opened(closed)[0].invars):
        arguments.append(builder.typed(Operation(sources[place]), [], var.aval))
        arguments[-1].argument = place
    with np.errstate(all="ignore"):
        outputs = builder.run(closed, arguments)
    nodes = ancestors(outputs)
    for node in nodes:
        for operand in dict.fromkeys(node.inputs):
            operand.users.append(node)
    return nodes, outputs
