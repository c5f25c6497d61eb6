"""What lies right before and after a layer: fixed factors, and its activation."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jinit._core.geometry import Shape
from jinit._graph.layout import AxisMap, through
from jinit._graph.nodes import (
    REARRANGING,
    Node,
    downstream,
    factor_of,
    is_rescaling,
    linear_form,
    reachable,
)
from jinit._graph.signals import activations
from jinit._graph.uses import Use
from jinit._jax.primitives import PERIODIC

_LINEAR_STEPS = REARRANGING | {"linear"}
# The slope at 0 of the usual function, over the distance between its two limits.
_RELATIVE_SLOPES = {"tanh": 1 / 2, "sigmoid": 1 / 4}


class Surroundings(NamedTuple):
    """The fields of `LayerContext` on a kernel's activation and fixed factors."""

    activation: str = "linear"
    slope: float = 1.0
    head_factor: float = 1.0
    steepness: float = 1.0  # a factor inside a tanh or sigmoid: part of `output_factor`


def scaled_output(use: Use) -> tuple[Node, float]:
    """A layer's output after the fixed numbers that multiply it, and their product."""
    node, end, factor = use.node, use.output, 1.0
    # A norm may take in its scale before its statistics.
    if use.norm and use.norm.output.number > node.number:
        node = use.norm.output
    # The coefficient of a branch in its join is such a number too.
    form = linear_form(use.join) if use.join else {}
    while len(node.users) == 1 and node not in form:
        (user,) = node.users
        is_rescaled = is_rescaling(user) and user.kind != "slice"
        if not is_rescaled and user is not use.output:
            break
        node, factor = user, factor * (factor_of(user) or 1)
        end = max(end, node, key=lambda step: step.number)
    return end, factor * (form.get(node) or 1)


def surroundings_of(kernel: Use, is_first_use: bool) -> Surroundings:
    """A kernel's activation and factors. A tied table's head is no first use."""
    output, factor = scaled_output(kernel)
    ends = activations(output)
    # A softmax's exponential is harmless at any size.
    exponentials = [
        end for end in ends if end.curve.kind == "exponential" and not end.norm
    ]
    curve = (exponentials or ends)[-1].curve
    activation, steepness = curve.kind, 1.0
    slope = abs(curve.slope / (output.curve.slope or 1))
    if exponentials:
        slope /= curve.at[0]
    elif activation == "exponential":
        activation = "other"
    elif activation in _RELATIVE_SLOPES and is_first_use and len(ends) == 1:
        # In 2 * sigmoid(2 * x) - 1, the inner 2 is part of the activation. So the
        # factor is how much steeper the whole is than a usual tanh or sigmoid.
        span = abs(curve.at[1e6] - curve.at[-1e6])
        steepness = round(slope / span / _RELATIVE_SLOPES[activation], 6) or 1
        slope /= steepness

    factor *= kernel.view.multiplier
    node = kernel.kernel_input
    while is_rescaling(node) or node.kind == "sum":
        # A mean is a sum and a division, which cancel.
        factor *= node.op.entries if node.kind == "sum" else factor_of(node)
        node = node.inputs[0]
    return Surroundings(activation, _or_one(slope), _or_one(abs(factor)), steepness)


def _or_one(number: float) -> float:
    return number if math.isfinite(number) else 1.0


def feeds_a_wave(use: Use) -> bool:
    """Whether a kernel's output goes into a sine or a cosine, up to a factor."""
    scaled = downstream([use.output], through=is_rescaling)
    users = itertools.chain(*(node.users for node in scaled))
    return use.kind == "kernel" and any(user.op.function in PERIODIC for user in users)


def is_added_to(use: Use, targets: Collection[Node]) -> bool:
    """Whether a layer's output is a term of one of these nodes, if moved or scaled."""

    def linear_users(node: Node) -> list[Node]:
        return [user for user in node.users if user.kind in _LINEAR_STEPS]

    steps = reachable([use.node], linear_users, until=lambda node: node.is_addition)
    return any(node in targets for node in steps)


def activated_units(uses: Sequence[Use]) -> frozenset[tuple[int, int]]:
    """A layer's units that pass a nonlinearity: in a gated unit, only the gate's.

    Each is given as an output axis of the layer's weight, and an index on that.
    """
    ranges = set()
    for use in uses:
        layer_axes = use.view.axes_except(use.view.place)
        for layout in _layouts_at_nonlinearities(use):
            for number, axis in enumerate(layer_axes):
                if axis not in use.in_axes:
                    ranges.add((number, tuple(layout.indices(axis).tolist())))
    return _each_unit(frozenset(ranges))


@functools.lru_cache(maxsize=4)
def _each_unit(ranges: frozenset[tuple[int, Shape]]) -> frozenset[tuple[int, int]]:
    """Pairs each axis with each of its indices. Equal layers share the large result."""
    pairs = [itertools.product([axis], indices) for axis, indices in ranges]
    return frozenset(itertools.chain(*pairs))


def _layouts_at_nonlinearities(use: Use) -> set[AxisMap]:
    """The parts of a kernel's output that reach a nonlinearity by linear steps."""

    def onwards(step: tuple[Node, AxisMap]) -> Iterator[tuple[Node, AxisMap]]:
        node, layout = step
        for user in node.users:
            if user.kind in _LINEAR_STEPS:
                yield user, through(layout, user, user.inputs.index(node)) or layout

    return {
        layout
        for node, layout in reachable([(use.node, use.kernel_layout)], onwards)
        if any(user.kind in ("elementwise", "select") for user in node.users)
    }
