"""From a jaxpr to a flat graph: calls are inlined, and loops are unrolled.

The builder runs a jaxpr on nodes in place of arrays. `rewriting.py` makes the nodes,
and brings each into a standard form.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jinit._graph.nodes import Node, ancestors
from jinit._graph.rewriting import Rewriter
from jinit._jax.jaxprs import callee, is_literal, opened
from jinit._jax.primitives import (
    SELECT,
    Loop,
    Operation,
    OperationKind,
    loop_of,
    operation_of,
)

_MOST_LAYERS = 4096  # of a loop that takes other parameters in each step
_MOST_NODES = 20_000  # of any other loop that is unrolled


class GraphBuilder(Rewriter):
    """Runs jaxprs on nodes in place of arrays."""

    def equations(self, jaxpr: Any) -> list[Any]:
        """Those of a jaxpr's equations that are to be read."""
        return list(jaxpr.eqns)

    def run(
        self, closed: Any, arguments: Sequence[Node], branch: tuple[int, ...] = ()
    ) -> list[Node]:
        """The nodes of a jaxpr's results. `branch` holds its number in a cond."""
        jaxpr, constants = opened(closed)
        nodes = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, array in zip(jaxpr.constvars, constants, strict=True):
            nodes[var] = self.constant(array, var.aval)

        def read(var: Any) -> Node:
            return self.constant(var.val, var.aval) if is_literal(var) else nodes[var]

        outside = self.address
        for number, equation in enumerate(self.equations(jaxpr)):
            self.jaxpr, self.address = jaxpr, (*outside, *branch, number)
            results = self.apply(equation, [read(var) for var in equation.invars])
            nodes.update(zip(equation.outvars, results, strict=True))
        self.address = outside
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
                return self.split(inputs[0], op.axis or 0, op.sizes)
            case "sum" if len(inputs) > 1:  # a psum of several arrays
                pairs = zip(inputs, avals, strict=True)
                return [self.typed(op, [operand], aval) for operand, aval in pairs]
        if len(avals) != 1:
            return [self.typed(op, inputs, aval) for aval in avals]
        if op.exponent is not None:
            inputs = [*inputs, self.number(op.exponent)]
        return [self.standard_form(self.typed(op, inputs, avals[0], equation))]

    def _cond(self, branches: Any, inputs: list[Node], avals: Any) -> list[Node]:
        """Runs the branch that is known to be taken, or else selects among all."""
        which, *operands = inputs
        if which.value is not None:
            taken = int(which.value)
            return self.run(branches[taken], operands, (taken,))
        results = [
            self.run(branch, operands, (number,))
            for number, branch in enumerate(branches)
        ]
        return [
            self.select(self.typed(SELECT, [which, *cases], aval))
            for aval, *cases in zip(avals, *results, strict=True)
        ]

    def loop(self, loop: Loop, inputs: list[Node], avals: Any) -> list[Node]:
        """Unrolls a loop, and returns its last carries and then its stacked results.

        A loop whose steps slice parameters runs over layers, and one whose steps slice
        only data runs over a sequence. Of the latter, and of a very long loop, two
        steps are enough to show what it carries. The second stands for all the rest.
        """
        carries, scanned = inputs[loop.carries], inputs[loop.carries.stop :]
        outside, weight_slices = self.steps, self.weight_slices
        data_slices = self.data_slices
        if any(array.from_input for array in scanned):
            self.data_slices += 1
        loop_start = step_start = len(self.nodes)
        step_results: list[list[Node]] = []
        while True:
            done = len(step_results)
            left = self._steps_left(loop, inputs, carries, done)
            is_over_layers = self.weight_slices > weight_slices
            is_sequence = self.data_slices > data_slices and not is_over_layers
            # A sequence of one runs again, in case the loop is a recurrence.
            if left == 0 and not (is_sequence and loop.length == done == 1):
                break

            step_size = len(self.nodes) - step_start
            full_size = len(self.nodes) - loop_start + step_size * (left or 1)
            is_long = (
                done >= _MOST_LAYERS if is_over_layers else full_size > _MOST_NODES
            )
            if done >= 2 and (is_sequence or is_long or left == math.inf):
                for node in self.nodes[step_start:]:
                    node.repeats *= math.inf if left is None else left + 1
                break

            index = _index_of_step(loop, done)
            self.steps, step_start = (*outside, index), len(self.nodes)
            entries = [self.entry(array, 0, index, True) for array in scanned]
            results = self.run(loop.body, [*inputs[loop.constants], *carries, *entries])
            carries = results[: len(carries)]
            step_results.append(results[len(carries) :])
        self.steps, self.data_slices = outside, data_slices
        by_result = zip(avals[len(carries) :], *step_results, strict=True)
        return carries + [self._stacked(aval, steps) for aval, *steps in by_result]

    def _stacked(self, aval: Any, steps: Sequence[Node]) -> Node:
        """The array in which a loop stacks one result of each of its steps."""
        behind_first = tuple(range(1, len(aval.shape)))
        op = Operation("concat", "", (behind_first,) * len(steps), is_scanned=True)
        return self.typed(op, steps, aval)

    def _steps_left(
        self, loop: Loop, inputs: list[Node], carries: list[Node], done: int
    ) -> float | None:
        """How many steps follow. None for one or more, infinite if the data decide."""
        if loop.length is not None:
            return max(loop.length - done, 0)
        (holds,) = self.run(loop.condition, [*inputs[: loop.constants.start], *carries])
        if holds.value is None:
            return math.inf
        return None if holds.value else 0


def _index_of_step(loop: Loop, done: int) -> int:
    """The index at which a loop reads its scanned arrays, after `done` steps."""
    if not loop.length:
        return done
    index = min(done, loop.length - 1)
    return loop.length - 1 - index if loop.is_reversed else index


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
