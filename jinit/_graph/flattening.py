"""From a jaxpr to a flat graph: calls are inlined, and loops unrolled.

A scan over layers is unrolled in full, so that it reads as the loop that it stands for.
Any other loop runs twice, which is enough to see what it carries.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jinit._core.geometry import Shape, with_size, without_axes
from jinit._graph.elementwise import FUNCTIONS, evaluate, number_of, operands_of
from jinit._graph.nodes import REARRANGING, UNCHANGED, Node, in_order, reachable
from jinit._jax.jaxprs import callee, is_literal, opened, scan_counts
from jinit._jax.tracers import is_traced
from jinit._random.precision import kind_of

_MOST_STEPS = 4096


class _Flattener:
    def __init__(self) -> None:
        self._count = 0
        self._address: tuple[int, ...] = ()
        self._steps: tuple[int, ...] = ()
        self._of_parameters: set[Node] = set()
        self._slices_of_parameters = 0
        self._is_float: dict[Any, bool] = {}

    def node(
        self,
        op: str,
        inputs: Sequence[Node],
        shape: Shape,
        is_float: bool,
        params: Mapping[str, Any] | None = None,
    ) -> Node:
        self._count += 1
        node = Node(op, [*inputs], params or {}, shape, is_float, self._count)
        node.address, node.steps = self._address, self._steps
        values = [number_of(each) for each in operands_of(node)]
        if values and all(value is not None for value in values):
            node.value = _folded(node, values)
        elif op == "parameter" or (inputs and all(map(self._is_fixed, inputs))):
            self._of_parameters.add(node)
        return node

    def _is_fixed(self, node: Node) -> bool:
        return node in self._of_parameters or node.value is not None

    def typed(
        self, op: str, inputs: Sequence[Node], aval: Any, params: Any = None
    ) -> Node:
        dtype = getattr(aval, "dtype", np.dtype(bool))
        if dtype not in self._is_float:
            self._is_float[dtype] = kind_of(dtype) in ("f", "c")
        shape = tuple(getattr(aval, "shape", ()))
        return self.node(op, inputs, shape, self._is_float[dtype], params)

    def constant(self, array: Any, aval: Any) -> Node:
        node = self.typed("constant", [], aval, {"array": array})
        if math.prod(node.shape) == 1 and _is_concrete(array, aval):
            node.value = np.asarray(getattr(array, "val", array)).item()
        return node

    def run(self, closed: Any, arguments: Sequence[Node]) -> list[Node]:
        jaxpr, constants = opened(closed)
        nodes = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, array in zip(jaxpr.constvars, constants, strict=True):
            nodes[var] = self.constant(array, var.aval)

        def read(variables: Sequence[Any]) -> list[Node]:
            return [
                self.constant(v.val, v.aval) if is_literal(v) else nodes[v]
                for v in variables
            ]

        outside = self._address
        for number, equation in enumerate(jaxpr.eqns):
            self._address = (*outside, number)
            results = self._apply(equation, read(equation.invars))
            nodes.update(zip(equation.outvars, results, strict=True))
        self._address = outside
        return read(jaxpr.outvars)

    def _apply(self, equation: Any, inputs: list[Node]) -> list[Node]:
        op, params = equation.primitive.name, equation.params
        avals = [var.aval for var in equation.outvars]
        if (inner := callee(equation)) is not None:
            if params.get("name") != "_resize":
                return self.run(inner, inputs)
            op = "resize"  # whose contractions with constants are no layers
        elif op == "scan":
            return self._scan(equation, inputs)
        elif op == "while":
            constants = inputs[params["cond_nconsts"] : len(inputs) - len(avals)]
            carries = inputs[len(inputs) - len(avals) :]
            for _ in range(2):
                carries = self.run(params["body_jaxpr"], [*constants, *carries])
            return carries
        elif op == "cond":
            return self._cond(params["branches"], inputs, avals)
        elif op in UNCHANGED and len(inputs) == len(avals) > 1:
            return inputs
        elif op == "select_n" and len(set(map(_with_gradient, inputs[1:]))) == 1:
            # Under vmap, a cond so cuts the gradients of the branches not taken.
            return [_with_gradient(inputs[1])]
        elif op == "random_bits":
            inputs = []  # which are no data, even if their key is an input
        elif op in ("split", "unstack"):
            return self._split(inputs[0], params, len(avals))
        elif op == "psum" and all(isinstance(axis, int) for axis in params["axes"]):
            # Under vmap, a sum over a named axis is one over an array's own.
            pairs = zip(inputs, avals, strict=True)
            return [self.typed("reduce_sum", [x], aval, params) for x, aval in pairs]
        elif op == "stack":
            expanded = [self._expanded(each, params["axis"]) for each in inputs]
            op, inputs, params = "concatenate", expanded, {"dimension": params["axis"]}
        elif op == "dynamic_slice" and all(x.value is not None for x in inputs[1:]):
            starts = tuple(int(index.value) for index in inputs[1:])
            return [self._slice(inputs[0], starts, tuple(avals[0].shape))]
        elif op == "ragged_dot_general":
            numbers = params["ragged_dot_dimension_numbers"]
            op, inputs = "dot_general", inputs[:2]
            params = {
                "dimension_numbers": numbers.dot_dimension_numbers,
                "groups": tuple(numbers.rhs_group_dimensions),
            }
        elif op == "reduce_sum" and self._is_matrix_product(inputs[0], params["axes"]):
            return [self._dot(inputs[0], tuple(params["axes"]), avals[0])]
        return [self.typed(op, inputs, aval, params) for aval in avals]

    def _is_matrix_product(self, product: Node, summed: Shape) -> bool:
        """Whether it is summed over shared dimensions, and is an outer product too."""
        if product.op != "mul" or product in self._of_parameters or not summed:
            return False
        left, right = (each.shape for each in product.inputs)
        if len(left) != len(right) or not all(left[d] == right[d] > 1 for d in summed):
            return False
        has_own = {
            product.inputs[0]: any(a > b for a, b in zip(left, right, strict=True)),
            product.inputs[1]: any(a < b for a, b in zip(left, right, strict=True)),
        }
        # A weight's input may be a single vector.
        weights = [each for each in has_own if each in self._of_parameters]
        return all(has_own[each] for each in weights or has_own)

    def _dot(self, product: Node, summed: Shape, aval: Any) -> Node:
        """The sum of a product, as the `dot_general` that it stands for."""
        left, right = (each.shape for each in product.inputs)
        kept = [dim for dim in range(len(left)) if dim not in summed]
        batch = tuple(dim for dim in kept if left[dim] == right[dim])
        free = [dim for dim in kept if dim not in batch]
        # Each free dimension comes twice, once with size 1. The reshape joins the two.
        origins = [*batch, *free, *free]
        shape = (*(left[dim] for dim in (*batch, *free)), *(right[dim] for dim in free))
        params = {"dimension_numbers": ((summed, summed), (batch, batch))}
        dot = self.node("dot_general", product.inputs, shape, product.is_float, params)
        order = sorted(range(len(origins)), key=origins.__getitem__)
        return self.typed("reshape", [dot], aval, {"dimensions": order})

    def _cond(self, branches: Any, inputs: list[Node], avals: Any) -> list[Node]:
        which, *operands = inputs
        outside = self._address

        def run(number: int) -> list[Node]:
            self._address = (*outside, number)
            results = self.run(branches[number], operands)
            self._address = outside
            return results

        if which.value is not None:
            return run(int(which.value))
        cases = zip(*map(run, range(len(branches))), strict=True)
        return [
            self.typed("select_n", [which, *each], aval)
            for each, aval in zip(cases, avals, strict=True)
        ]

    def _slice(self, node: Node, starts: Shape, shape: Shape, **marks: Any) -> Node:
        self._slices_of_parameters += node in self._of_parameters
        params = {"start_indices": starts, "strides": None, **marks}
        return self.node("slice", [node], shape, node.is_float, params)

    def _entry(self, node: Node, axis: int, index: int, **marks: Any) -> Node:
        starts = with_size((0,) * len(node.shape), axis, index)
        one = self._slice(node, starts, with_size(node.shape, axis, 1), **marks)
        shape, params = without_axes(node.shape, (axis,)), {"dimensions": (axis,)}
        entry = self.node("squeeze", [one], shape, node.is_float, params)
        if not shape and node.op == "iota":
            entry.value = index
        elif not shape and isinstance(array := node.params.get("array"), np.ndarray):
            entry.value = array[index].item()
        return entry

    def _expanded(self, node: Node, axis: int) -> Node:
        shape = (*node.shape[:axis], 1, *node.shape[axis:])
        kept = tuple(each for each in range(len(shape)) if each != axis)
        params = {"broadcast_dimensions": kept}
        return self.node("broadcast_in_dim", [node], shape, node.is_float, params)

    def _split(self, node: Node, params: Any, count: int) -> list[Node]:
        axis = params["axis"]
        if "sizes" not in params:
            return [self._entry(node, axis, index) for index in range(count)]
        pieces, start = [], 0
        for size in map(int, params["sizes"]):
            starts = with_size((0,) * len(node.shape), axis, start)
            pieces.append(self._slice(node, starts, with_size(node.shape, axis, size)))
            start += size
        return pieces

    def _scan(self, equation: Any, inputs: list[Node]) -> list[Node]:
        first, count = scan_counts(equation)
        constants, carries = inputs[:first], inputs[first : first + count]
        length, outside = equation.params["length"], self._steps
        order = range(length)[:: -1 if equation.params["reverse"] else 1]
        before = self._slices_of_parameters
        collected: list[list[Node]] = []
        # A single step runs again, in case it is a recurrence's.
        for index in order[:_MOST_STEPS] if length > 1 else (0, 0)[: length + 1]:
            is_over_layers = self._slices_of_parameters > before
            if len(collected) >= (max(length, 1) if is_over_layers else 2):
                break
            self._steps = (*outside, index)
            entries = [
                self._entry(each, 0, index, is_scanned=True)
                for each in inputs[first + count :]
            ]
            results = self.run(
                equation.params["jaxpr"], [*constants, *carries, *entries]
            )
            carries = results[:count]
            collected.append(results[count:])
        self._steps = outside
        stacked = zip(equation.outvars[count:], *collected, strict=True)
        return carries + [self.typed("collect", ys, var.aval) for var, *ys in stacked]


def _with_gradient(node: Node) -> Node:
    return node.inputs[0] if node.op == "stop_gradient" else node


def _is_concrete(array: Any, aval: Any) -> bool:
    return bool(kind_of(aval.dtype)) and not is_traced(array)


def _folded(node: Node, values: Sequence[Any]) -> Any:
    if node.op in FUNCTIONS:
        value = np.asarray(evaluate(node.op, values)).item()
    elif node.op in REARRANGING and node.op != "collect":
        value = values[0]
    else:
        return None
    if isinstance(value, complex):
        return None
    return value if node.is_float or not math.isfinite(value) else int(value)


def flatten(closed: Any, sources: Sequence[str]) -> tuple[list[Node], list[Node]]:
    """The nodes that the outputs depend on, in running order, and those outputs.

    `sources` has the op for each of the jaxpr's arguments: "parameter", "input",
    "statistic" or "constant". Each such node has its place as `params["argument"]`.
    """
    flattener = _Flattener()
    arguments = [
        flattener.typed(op, [], var.aval, {"argument": place})
        for place, (op, var) in enumerate(
            zip(sources, opened(closed)[0].invars, strict=True)
        )
    ]
    outputs = flattener.run(closed, arguments)
    nodes = in_order(reachable(outputs, lambda node: node.inputs))
    for node in nodes:
        for each in dict.fromkeys(node.inputs):
            each.users.append(node)
    return nodes, outputs
