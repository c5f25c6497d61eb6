"""Biases that set how long a state lasts: forget gates, carry gates and time steps.

In `state * sigmoid(x @ w + b) + new`, the bias b decides how much of the state is kept.
Such a bias is found by following it to a sigmoid, which must multiply older data.
"""

import math
from collections.abc import Collection, Iterator

from jinit._graph.layout import AxisMap, through
from jinit._graph.nodes import (
    UNMIXING,
    Node,
    data_inputs,
    linear_form,
    reachable,
    upstream,
)
from jinit._graph.uses import Use, Uses
from jinit._params.context import CarryGate


def _is_on_the_way(node: Node, joins: Collection[Node]) -> bool:
    """Whether a node may lie between a layer and its gate: a sum, or a function."""
    return node.root is not None or (node.kind == "linear" and node not in joins)


def _sigmoids(
    start: Node, layout: AxisMap, joins: Collection[Node]
) -> Iterator[tuple[Node, AxisMap]]:
    """Each sigmoid of a sum that `start` is a term of, and its layout there."""
    pending, seen = [(start, layout)], set()
    while pending:
        source, layout = pending.pop()
        if source.curve.kind == "sigmoid":
            yield source, layout
        for node in source.users:
            is_activated = node.root is None and source.curve.kind != "linear"
            if _is_on_the_way(node, joins) and node not in seen and not is_activated:
                seen.add(node)
                moved = through(layout, node, node.inputs.index(source))
                if moved is not None:
                    pending.append((node, moved))


def _kept_state(
    gate: Node, since: int, joins: Collection[Node]
) -> tuple[Node, int] | None:
    """The sum that a gate passes a state to, and the state's sign there, or None.

    A state is data that was computed before the node whose number is `since`.
    """
    for product in gate.users:
        # A norm that subtracts the product's mean adds nothing new to it.
        sums = [
            user
            for user in product.users
            if user.kind == "linear" and user not in joins and user.norm is None
        ]
        if product.kind != "product" or not sums:
            continue
        for operand in product.inputs:
            # In h + gate * (new - h), an open gate forgets.
            form = linear_form(operand) if operand.number > since else {operand: 1.0}
            for term, coefficient in form.items():
                if term.is_data and term.number < since:
                    return sums[0], 1 if coefficient > 0 else -1
    return None


def find_carry_gates(uses: Uses, joins: Collection[Node]) -> dict[Use, CarryGate]:
    """For each sum of an old state and a new one, the first bias of its gate."""
    by_sum: dict[Node, tuple[Use, CarryGate]] = {}
    for bias in uses:
        if bias.owner is None or bias.main.kind != "kernel" or bias.layout is None:
            continue
        view = bias.view
        for gate, layout in _sigmoids(bias.node, bias.layout, joins):
            steps = upstream([gate], until=lambda node: not _is_on_the_way(node, joins))
            kernels = uses.kernels_in(steps)
            since = max((use.node.number for use in kernels), default=0)
            kept, at_zero = _kept_state(gate, since, joins), gate.curve.at[0]
            if kept is None or not 0 < at_zero < 1:
                continue
            # The model may shift the bias itself, as in sigmoid(f + 1).
            slope_sign = 1 if gate.curve.slope > 0 else -1
            shift = slope_sign * round(math.log(at_zero / (1 - at_zero)), 9)
            axes = [axis for axis in view.axes() if view.shape[axis] > 1]
            carry = CarryGate(
                entries=tuple(tuple(layout.indices(axis).tolist()) for axis in axes),
                sign=slope_sign * kept[1],
                shift=shift + view.offset,
                is_in_cell=any(use.is_recurrent for use in kernels),
            )
            by_sum.setdefault(kept[0], (bias, carry))
    return dict(by_sum.values())


def mark_time_steps(uses: Uses) -> None:
    """Marks each bias whose softplus multiplies a learned decay, as in Mamba."""

    def is_end(node: Node) -> bool:
        return node in uses.at or node.kind not in UNMIXING

    for product, data in uses.decays.items():
        for node in reachable([data], data_inputs, until=is_end):
            if node.root and node.curve.kind == "softplus":
                for bias in uses.of_kind(node.root, "bias"):
                    bias.is_time_step |= bias.view.size in product.shape
