"""Condensing the graph into a flow, along which a recipe can follow a signal's size.

Kernels, norms, joins and a few other nodes become `FlowNode`s. All between them is
elementwise, and becomes a formula. Entries that are pooled count as equal, so a mean
changes nothing, however it is written. Attention logits count as 0, so the weights of
any softmax, also of one that runs over blocks of keys, work out to a mean.
"""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from jinit._core.geometry import Shape
from jinit._graph.attention import Attention
from jinit._graph.constants import quantiles, samples_of
from jinit._graph.layout import AxisMap
from jinit._graph.nodes import (
    ENTRYWISE,
    REARRANGING,
    Node,
    Normalization,
    before_rearranging,
    dot_dims,
    in_order,
    is_partial_sum,
    is_rescaling,
    linear_form,
    partial_sums,
    reachable,
)
from jinit._graph.norms import is_normalized
from jinit._graph.weights import View
from jinit._jax.primitives import PRODUCT, Operation, compute
from jinit._params.context import FlowInput, FlowKind, FlowNode, Formula, OwnValue

if TYPE_CHECKING:
    from jinit._graph.computation import Computation

_FOLLOWED = ENTRYWISE | REARRANGING | {"concat"}  # from parameters to the data
_MOST_SIGNALS = 6  # that one formula takes
_MOST_DEPTH = 64  # of one formula


@dataclasses.dataclass(eq=False)
class _Expression:
    """An operation on other expressions, or else the place `source` in the flow."""

    operation: Operation | None = None
    operands: Sequence["_Expression"] = ()
    source: int = -1
    signals: frozenset[int] = frozenset()  # the sources in it that are data
    depth: int = 0


_Term: TypeAlias = _Expression | float


def _linear(coefficients: Iterable[float], shift: float = 0.0) -> Operation:
    return Operation("linear", coefficients=tuple(coefficients), shift=shift)


def _expression(term: _Term) -> _Expression:
    """A term as an expression. A number becomes one without operands."""
    return term if isinstance(term, _Expression) else _Expression(_linear((), term))


def _applied(operation: Operation, terms: Sequence[_Term]) -> _Term:
    """An operation on terms: a number if they all are."""
    if not any(isinstance(term, _Expression) for term in terms):
        return float(compute(operation, terms))
    operands = [_expression(term) for term in terms]
    signals = frozenset[int]().union(*(operand.signals for operand in operands))
    depth = 1 + max(operand.depth for operand in operands)
    # Equal formulas are evaluated once, so they keep nothing that depends on shapes.
    plain = operation._replace(destinations=(), consumed=())
    return _Expression(plain, operands, signals=signals, depth=depth)


def _flow_input(term: _Term) -> FlowInput:
    """An expression as a formula, whose arguments are in the order of the flow."""
    parts = reachable([_expression(term)], lambda part: part.operands)
    ordered = sorted(parts, key=lambda part: (part.operation is not None, part.depth))
    sources = [part for part in ordered if part.operation is None]
    ordered[: len(sources)] = sorted(sources, key=lambda part: part.source)
    places = {part: place for place, part in enumerate(ordered)}
    steps = []
    for part in ordered:
        if part.operation is not None:
            operands = tuple(places[operand] for operand in part.operands)
            steps.append((part.operation, operands))
    arguments = tuple(part.source for part in ordered[: len(sources)])
    return FlowInput(Formula(tuple(steps)), arguments)


class FlowBuilder:
    """Builds a computation's flow.

    Attributes:
        flow: The result.
        places: The place in it of each kernel's node and of each join.
        reads: The places that read a parameter, by the `layer` of its view.
    """

    def __init__(
        self, graph: "Computation", own_value: Callable[[int], OwnValue]
    ) -> None:
        self._graph, self._own_value = graph, own_value
        self.flow: list[FlowNode] = []
        self.places: dict[Node, int] = {}
        self.reads: dict[tuple[int, Shape], list[int]] = defaultdict(list)
        self._terms: dict[Node, _Term] = {}
        self._originals: dict[_Term, _Term] = {}  # of the copies
        self._attended: dict[Node, _Term] = {}
        # What a mask or a count that is made of inputs is, if all inputs are 1.
        self._typical: dict[Node, float] = {}
        self._attentions: dict[Node, Attention] = {}  # by their scores and mixtures
        for attention in graph.attentions:
            self._attentions[attention.scores] = attention
            self._attentions[attention.mixture] = attention
        for node in graph.nodes:
            if node.is_learned:
                self._terms[node] = self._shortened(node, self._signal(node))
            elif node.is_data:
                self._typical[node] = self._typical_value(node)

    def _add(
        self,
        kind: FlowKind,
        inputs: Sequence[_Term] = (),
        number: float = 1.0,
        values: Sequence[float] = (),
        node: Node | None = None,
    ) -> _Expression:
        """Adds to the flow. `node` is given if contexts refer to this place."""
        place = len(self.flow)
        flow_inputs = tuple(map(_flow_input, inputs))
        repeats = node.repeats if node else 1
        self.flow.append(FlowNode(kind, flow_inputs, number, tuple(values), repeats))
        if node is not None:
            self.places[node] = place
        is_data = kind not in ("constant", "parameter")
        return _Expression(source=place, signals=frozenset([place] if is_data else []))

    def _shortened(self, node: Node, term: _Term) -> _Term:
        """Ends a formula where a mixture of signals is reused, or if it is long."""
        if not isinstance(term, _Expression):
            return term
        is_reused = len(node.users) > 1 and len(term.signals) > 1
        is_long = len(term.signals) > _MOST_SIGNALS or term.depth > _MOST_DEPTH
        if not (is_reused or is_long):
            return term
        copy = self._add("copy", [term])
        self._originals[copy] = term
        return copy

    def _term(self, node: Node) -> _Term:
        """The term of any node. Those that are no learned signal are made on demand."""

        def missing(step: Node) -> list[Node]:
            is_computed = step.kind in _FOLLOWED
            is_input = step.is_data and not _is_rescaled_norm(step)
            is_opened = is_computed and not step.is_fixed and not is_input
            if not is_opened or self._view_of(step) or _is_noise(step):
                return []
            return [operand for operand in step.inputs if operand not in self._terms]

        if node not in self._terms:
            for step in in_order(reachable([node], missing)):
                self._terms[step] = self._side_term(step)
        return self._terms[node]

    def _terms_of(self, nodes: Iterable[Node]) -> list[_Term]:
        return [self._term(node) for node in nodes]

    def _view_of(self, node: Node) -> View | None:
        """The view that a node is, if it is just that."""
        weight = self._graph.weights.get(node)
        if weight is None or len(weight.views) != 1 or weight.mixed:
            return None
        return weight.views[0] if weight.views[0].is_exact else None

    def _parameter(self, view: View) -> _Term:
        """Adds a read of a parameter. The term has the view's factor and offset."""
        self.reads[view.layer].append(len(self.flow))
        source = self._add("parameter", values=self._own_value(view.leaf).quantiles)
        return _applied(_linear([view.multiplier], view.offset), [source])

    def _side_term(self, node: Node) -> _Term:
        """The term of a number, an input, a parameter, a constant or a noise."""
        view = self._view_of(node)
        if node.value is not None:
            return node.value
        if node.norm and node.norm.output is node and is_normalized(node):
            return self._normalized(node.norm)
        if node.is_data and not _is_rescaled_norm(node):
            return self._add("input")
        if view is not None:
            return self._parameter(view)
        if node.is_fixed or _is_noise(node):
            return self._add("constant", values=quantiles(samples_of(node)))
        if node.argument >= 0:
            return self._add(
                "constant", values=self._own_value(node.argument).quantiles
            )
        if node.kind in _FOLLOWED:
            return self._computed(node)
        return self._add("unknown")

    def _typical_value(self, node: Node) -> float:
        """What a node that is made of inputs alone is, if all inputs are 1."""
        is_test = node.kind == "elementwise" and not node.is_float
        if is_test or node.kind in ("input", "pick", "unknown", "select"):
            return 1.0
        values = [self._typical.get(operand, operand.value) for operand in node.inputs]
        values = [1.0 if value is None else value for value in values]
        return float(compute(node.op, values))

    def _factor(self, node: Node, side: int) -> _Term:
        """An operand of a product. A mask or a count from the inputs is a number."""
        operand = node.inputs[side]
        if operand not in self._typical:
            return self._term(operand)
        origin = before_rearranging(operand)
        if node.kind == "dot" or origin.size < node.size or not origin.is_float:
            return self._typical[operand] or 1.0
        return self._term(operand)

    def _signal(self, node: Node) -> _Term:
        """The term of a learned signal."""
        graph = self._graph
        uses = graph.uses.at.get(node, [])
        attention = self._attentions.get(node)
        if uses and (uses[0].kind == "lookup" or node.kind == "parameter"):
            return self._parameter(uses[0].view)
        if uses and uses[0].kind == "kernel" and uses[0].data:
            count = node.op.entries if node.kind == "dot" else math.nan
            # A kernel is to see the whole function that feeds it.
            term = self._term(uses[0].data)
            term = self._originals.get(term, term)
            view = uses[0].view
            is_whole = len(uses) == 1 and not view.offset
            values = self._own_value(view.leaf).quantiles if is_whole else ()
            return self._add("kernel", [term], count, values, node)
        if node.norm and node.norm.output is node:
            return self._normalized(node.norm)
        if attention and node is attention.scores:
            size = abs(attention.factor) * math.sqrt(attention.head_size)
            sides = (attention.query_side, 1 - attention.query_side)
            self._add("scores", [self._term(node.inputs[side]) for side in sides], size)
        if node in graph.logits:
            return 0.0
        if node in graph.branches:
            branch = graph.branches[node]
            form = linear_form(node)
            total = _applied(_linear(form.values()), self._terms_of(form))
            terms = [total, self._term(branch.stream)]
            return self._add("join", terms, abs(branch.coefficient), node=node)
        if node in graph.unit_slices:
            half = _half_of(*graph.unit_slices[node])
            return self._add("units", [self._term(node.inputs[0])], half)
        if node in graph.uses.weight_norm_steps:
            data = [operand for operand in node.inputs if operand.is_data]
            return self._term(data[0])
        if node.kind == "dot":
            return self._weighted_sum(node)
        if _accumulates(node):
            return self._add("unknown")
        if _interleaves(node):
            pieces = [padded.inputs[0] for padded in node.inputs]
            return self._mixed(pieces, [piece.size for piece in pieces])
        if _is_difference(node):
            return self._difference(node)
        return self._computed(node)

    def _difference(self, node: Node) -> _Term:
        """A difference, in which a signal doesn't cancel its own other entries.

        Were they equal, `h - 0.99 * roll(h)` would seem tiny, and be amplified.
        """
        form = linear_form(node)
        if not any(map(_holds_other_entries, form)):
            return self._computed(node)
        terms = self._terms_of(form)
        counts = Counter[int]()
        for term in terms:
            counts.update(_expression(term).signals)
        for place, source in enumerate(form):
            signals = _expression(terms[place]).signals
            is_shared = any(counts[signal] > 1 for signal in signals)
            if is_shared and _holds_other_entries(source):
                terms[place] = self._add("copy", [terms[place]])
        return _applied(_linear(form.values(), _shift_of(node)), terms)

    def _normalized(self, norm: Normalization) -> _Term:
        """The term of a norm's result, after its scales. A softmax is a number."""
        if norm.kind == "softmax":
            return norm.size
        term: _Term = self._add(norm.kind, [self._term(norm.input)], norm.size)
        for scale in norm.scales:
            term = _applied(PRODUCT, [term, self._term(scale)])
        return term

    def _weighted_sum(self, node: Node) -> _Term:
        """A dot of two signals has a known size if one of them is a number."""
        attention = self._attentions.get(node)
        if attention is not None:
            # Each block of the values is the same signal.
            values = before_rearranging(node.inputs[1 - attention.weights_side])
            if values not in self._attended:
                self._attended[values] = self._add("attention", [self._term(values)])
            terms = [self._term(node.inputs[attention.weights_side])]
            terms.append(self._attended[values])
        else:
            terms = [self._factor(node, side) for side in (0, 1)]
        for side, term in enumerate(terms):
            if isinstance(term, _Expression):
                continue
            # A matrix among the inputs, such as a graph's, may or may not be a mean.
            operand = node.inputs[side]
            is_matrix = any(operand.shape[dim] > 1 for dim in dot_dims(node, side).free)
            is_mean = math.isclose(term * node.op.entries, 1, rel_tol=0.1)
            if attention or operand not in self._typical or is_mean or not is_matrix:
                return _applied(_linear([term * node.op.entries]), [terms[1 - side]])
        return self._add("unknown")

    def _computed(self, node: Node) -> _Term:
        """The term of a node that has no layer in it, from those of its inputs."""
        match node.kind:
            case "move" | "slice" | "reshape" | "pick" | "top":
                return self._term(node.inputs[0])
            case "product":
                return _applied(node.op, [self._factor(node, side) for side in (0, 1)])
            case "linear" | "elementwise":
                return _applied(node.op, self._terms_of(node.inputs))
            case "sum" if not math.isnan(node.op.entries):
                return _applied(
                    _linear([node.op.entries]), [self._term(node.inputs[0])]
                )
            case "max":
                return self._extreme(node)
            case "select":
                which, *cases = node.inputs
                if which.from_parameter:
                    return _applied(node.op, self._terms_of(node.inputs))
                return self._mixed(cases, [1] * len(cases))
            case "concat" if node.op.is_scanned and self._is_recurrence(node):
                return self._add("states", [self._term(node.inputs[-1])])
            case "concat":
                return self._mixed(node.inputs, [piece.size for piece in node.inputs])
            case "insert":
                return self._mixed(node.inputs, _replaced_sizes(node))
        return self._add("unknown")

    def _is_recurrence(self, stack: Node) -> bool:
        """Whether a loop's results come from a cell."""
        loop = stack.address
        cells = [use.node for use in self._graph.uses if use.is_recurrent]
        return any(cell.address[: len(loop)] == loop for cell in cells)

    def _extreme(self, node: Node) -> _Term:
        """A maximum, or a minimum as the negative of the negatives' maximum."""
        term = self._term(node.inputs[0])
        if node.norm or not isinstance(term, _Expression):
            return term
        sign = _linear(node.op.coefficients or [1])
        largest = self._add("max", [_applied(sign, [term])], node.op.entries)
        return _applied(sign, [largest])

    def _mixed(self, pieces: Sequence[Node], sizes: Sequence[int]) -> _Term:
        """Arrays side by side. Padding, masked entries and a cache don't count."""
        terms, shares = [], []
        for piece, size in zip(pieces, sizes, strict=True):
            is_cache = piece.kind == "constant" and piece.argument >= 0
            if size and piece.value is None and not is_cache:
                terms.append(self._term(piece))
                shares.append(float(size))
        if len(set(terms)) == 1:
            return terms[0]
        return self._add("concat", terms, values=shares)


def _is_noise(node: Node) -> bool:
    """Whether a node depends on a random key, and on no parameter or input."""
    return node.from_key and not node.from_parameter and not node.from_input


def _interleaves(node: Node) -> bool:
    """Whether padded arrays fill each other's gaps, as in an associative scan."""
    if node.kind != "linear" or node.op.shift or set(node.op.coefficients) != {1}:
        return False
    if not all(operand.op.padding for operand in node.inputs):
        return False
    return sum(padded.inputs[0].size for padded in node.inputs) == node.size


def _is_difference(node: Node) -> bool:
    """Whether a node is a whole linear form with terms of both signs, in no norm."""
    if node.kind != "linear" or node.norm or is_partial_sum(node):
        return False
    coefficients = linear_form(node).values()
    return min(coefficients) < 0 < max(coefficients)


def _shift_of(total: Node) -> float:
    """The number that a linear form adds to its terms."""
    shifts: dict[Node, float] = {}
    for node in partial_sums(total):
        terms = [shifts.get(operand, 0.0) for operand in node.inputs]
        shifts[node] = float(compute(node.op, terms))
    return shifts[total]


def _holds_other_entries(node: Node) -> bool:
    """Whether a node is a shifted, gathered or pooled array, up to a factor."""
    while node.kind == "linear" and len(node.inputs) == 1:
        node = node.inputs[0]
    if node.kind == "move":
        return bool(node.op.destinations or node.op.flipped)
    return node.kind in ("slice", "reshape", "pick", "concat", "sum")


def _is_rescaled_norm(node: Node) -> bool:
    """Whether a node only moves or scales the result of a norm."""
    return is_normalized(node) and is_rescaling(node)


def _replaced_sizes(insert: Node) -> list[int]:
    """How many entries of an updated array are old, and how many new."""
    new = insert.inputs[1].size
    return [max(insert.size - new, 0), new]


def _half_of(view: View, held: AxisMap) -> float:
    """0 if a slice holds the first half of a layer's units, 1 if the second.."""
    for axis in held.axes():
        if axis < len(view.shape):
            indices, half = held.indices(axis), view.shape[axis] / 2
            if len(indices) == half == indices[-1] - indices[0] + 1:
                return float(indices[0] / half)
    return math.nan


def _accumulates(node: Node) -> bool:
    """Whether a sum adds to its own last value, in more steps than were read."""

    def back(step: Node) -> list[Node]:
        data = [operand for operand in step.inputs if operand.is_data]
        is_scaled = step.kind == "product" and len(data) == 1
        is_passed = is_scaled or is_rescaling(step) or is_partial_sum(step)
        return data if step is node or is_passed else []

    if node.repeats == 1 or node.kind != "linear":
        return False
    earlier = reachable([node], back)
    return any(
        step.address == node.address and step.steps != node.steps for step in earlier
    )
