"""Elementwise stretches of a computation, as NumPy functions that need no name."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from jinit._graph.nodes import (
    REARRANGING,
    Node,
    before_rearranging,
    in_order,
    reachable,
)

_SAME_IN_NUMPY = (
    "abs add ceil cos cosh exp exp2 expm1 floor log log1p sign sin sinh sqrt square "
    "tan tanh"
)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    "add_any": np.add,
    "and": np.logical_and,
    "atan": np.arctan,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "div": np.divide,
    "eq": np.equal,
    "erf": np.vectorize(math.erf, [float]),
    "erfc": np.vectorize(math.erfc, [float]),
    "ge": np.greater_equal,
    "gt": np.greater,
    "integer_pow": np.float_power,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "logistic": lambda x: (1 + np.tanh(x / 2)) / 2,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.logical_not,
    "or": np.logical_or,
    "pow": np.float_power,
    "rem": np.fmod,
    "round": np.round,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
    "sub": np.subtract,
}


def evaluate(op: str, operands: Sequence[Any]) -> Any:
    with np.errstate(all="ignore"):
        return FUNCTIONS[op](*operands)


def operands_of(node: Node) -> list[Node | float]:
    return [*node.inputs, node.params["y"]] if "y" in node.params else [*node.inputs]


def number_of(operand: Node | float) -> Any:
    if not isinstance(operand, Node):
        return operand
    return operand.typical if operand.value is None else operand.value


@dataclasses.dataclass(frozen=True)
class Stretch:
    """A function of `arity` arrays, element by element."""

    arity: int
    # An int operand is the place of an argument or of an earlier step.
    steps: tuple[tuple[str, tuple[int | float, ...]], ...]

    def __eq__(self, other: object) -> bool:
        # By text, since the place 1 equals the number 1.0.
        return isinstance(other, Stretch) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.steps)

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        values = list(arrays)
        for op, operands in self.steps:
            given = [values[x] if isinstance(x, int) else x for x in operands]
            values.append(evaluate(op, given))
        return np.asarray(values[-1], float)


def is_pointwise(node: Node) -> bool:
    """Whether it is a function of data and fixed numbers alone."""
    is_known = all(each.is_data or number_of(each) is not None for each in node.inputs)
    return node.op in FUNCTIONS and is_known


def is_dropout(node: Node) -> bool:
    is_masked = node.op == "select_n" and not node.inputs[0].is_data
    return is_masked and sum(each.is_data for each in node.inputs) == 1


def _is_share(node: Node) -> bool:
    """Whether it is data over a sum of data, as a softmax or a masked mean is."""
    node = before_rearranging(node)
    return node.op == "div" and node.inputs[1].reduction is not None


def _is_statistic(node: Node) -> bool:
    """Whether it is the mean of an array that goes on beside it, unlike a pooling."""
    if node.op in ("mul", "div") and node.inputs[1].value is not None:
        node = before_rearranging(node.inputs[0])
    return node.op == "reduce_sum" and len(node.inputs[0].users) > 1


def _terms(node: Node) -> int | None:
    """How many elements a pooling adds up in each of its own. None for other nodes."""
    if node.op == "reduce_window_sum":
        return math.prod(node.params["window_dimensions"])
    if node.op == "reduce_sum":
        (summed,) = node.inputs
        is_weighed = summed.op == "mul" and any(map(_is_share, summed.inputs))
        sizes = (summed.shape[axis] for axis in node.params["axes"])
        return None if is_weighed else math.prod(sizes)
    return 1 if node.op.startswith("reduce_window") else None


def stretch_before(end: Node, stops: Collection[Node]) -> tuple[Stretch, list[Node]]:
    """The elementwise function that makes `end`, and the arrays that it takes.

    Elements that are pooled count as equal, so a mean changes nothing.
    """

    def inner(node: Node) -> list[Node]:
        if node in stops or not node.is_data:
            return []
        if _is_share(node) or _is_statistic(node):
            return []
        if spread := node.normalized_by:
            # A factor after a norm's scale counts, also where that scale is folded in.
            is_scaled = before_rearranging(spread) in stops
            if not is_scaled or any(each.is_spread for each in node.inputs):
                return []
        if node.op in REARRANGING:
            # The halves of a split array are independent, so each is an argument.
            is_share = node.op == "slice" and len(node.inputs[0].users) > 1
            whole = before_rearranging(node)
            is_activated = len(whole.inputs) == 1 and is_pointwise(whole)
            return [] if is_share and not is_activated else node.inputs[-1:]
        if is_dropout(node):
            # What dropout keeps was scaled up to make up for the rest.
            (kept,) = (each for each in node.inputs if each.is_data)
            return kept.inputs[:1] if kept.op == "div" else [kept]
        is_passed = is_pointwise(node) or _terms(node) or node.op == "pad"
        return [each for each in node.inputs if each.is_data] if is_passed else []

    nodes = reachable([end], inner)
    sources = in_order(node for node in nodes if not inner(node))
    places = {source: place for place, source in enumerate(sources)}
    stretch = _compiled(places, in_order(nodes), inner)
    operands = (x for node in nodes if node not in sources for x in node.inputs)
    if any(each.typical is not None for each in operands) and _is_shut(stretch):
        return Stretch(1, ()), [end]
    return stretch, sources


def _is_shut(stretch: Stretch) -> bool:
    """A learned factor that starts near 0 is meant to grow, and is not to be undone."""
    probe = np.array([-2.0, -1.0, 1.0, 2.0])
    return not np.abs(stretch(*[probe] * stretch.arity)).max() > 0.1


def stretch_after(start: Node) -> Stretch:
    """The longest elementwise function of `start` alone."""
    nodes = {start: None}

    def within(node: Node) -> list[Node]:
        return [each for each in node.inputs if each in nodes]

    pending = [start]
    while pending:
        for node in pending.pop().users:
            is_passed = is_pointwise(node) or node.op in REARRANGING
            is_own = all(x in nodes or number_of(x) is not None for x in node.inputs)
            if is_passed and is_own and node not in nodes:
                nodes[node] = None
                pending.append(node)
    return _compiled({start: 0}, in_order(nodes), within)


def _compiled(
    places: dict[Node, int], nodes: Sequence[Node], inner: Callable[[Node], list[Node]]
) -> Stretch:
    arity = len(places)
    steps: list[tuple[str, tuple[int | float, ...]]] = []
    for node in nodes:
        if node in places:
            continue
        if (terms := _terms(node) or 1) > 1:
            places[node] = arity + len(steps)
            steps.append(("mul", (places[node.inputs[0]], float(terms))))
            continue
        if not is_pointwise(node) or is_dropout(node):
            places[node] = places[inner(node)[0]]
            continue
        operands = tuple(
            places[x] if x in places else float(number_of(x)) for x in operands_of(node)
        )
        places[node] = arity + len(steps)
        steps.append((node.op, operands))
    return Stretch(arity, tuple(steps))
