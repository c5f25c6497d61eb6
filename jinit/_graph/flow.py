"""Condensing the graph into a flow, along which a recipe can follow a signal's size.

Kernels, norms, joins and a few other nodes become `FlowNode`s. All between them is
elementwise, and becomes a formula. So the builder gives each node a *term*: a number,
or an expression of places in the flow. In `relu(x @ w + b) @ v`, the term of the ReLU
is `max(place 1 + place 2, 0)`, where place 1 is the kernel w and place 2 the bias.

Entries that are pooled count as equal, so a mean changes nothing, however it is
written. Attention logits count as 0, so the weights of any softmax, also of one that
runs over blocks of keys, work out to a mean.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from jinit._core.geometry import Shape
from jinit._graph.computation import Computation
from jinit._graph.constants import quantiles, samples_of
from jinit._graph.formulas import (
    Expression,
    Term,
    applied,
    as_expression,
    as_flow_input,
    weighted_sum,
)
from jinit._graph.layout import AxisMap
from jinit._graph.nodes import (
    UNMIXING,
    Node,
    Normalization,
    before_rearranging,
    data_inputs,
    dot_dims,
    has_both_signs,
    in_order,
    is_partial_sum,
    is_rescaling,
    linear_form,
    partial_sums,
    reachable,
)
from jinit._graph.norms import is_normalized
from jinit._graph.uses import Use
from jinit._graph.weights import View
from jinit._jax.primitives import PRODUCT, compute
from jinit._params.context import FlowKind, FlowNode, OwnValue

_FOLLOWED = UNMIXING | {"concat"}  # on the way from parameters to the data
_MOST_SIGNALS = 6  # that one formula takes
_MOST_DEPTH = 64  # of one formula


class FlowBuilder:
    """Builds a computation's flow. `own_value` tells the value that a leaf holds.

    Attributes:
        flow: The result.
        places: The place in it of each kernel's node and of each join.
        reads: The places that read a parameter, by the `layer` of its view.
    """

    def __init__(
        self, graph: Computation, own_value: Callable[[int], OwnValue]
    ) -> None:
        self._graph, self._own_value = graph, own_value
        self.flow: list[FlowNode] = []
        self.places: dict[Node, int] = {}
        self.reads: dict[tuple[int, Shape], list[int]] = defaultdict(list)
        self._terms: dict[Node, Term] = {}
        self._originals: dict[Term, Term] = {}  # of the places that are copies
        self._attended: dict[Node, Term] = {}  # by the values of an attention
        # What a mask or a count that is made of inputs is, if all inputs are 1.
        self._at_ones: dict[Node, float] = {}
        for node in graph.nodes:
            if node.is_learned:
                self._terms[node] = self._shortened(node, self._signal_term(node))
            elif node.is_data:
                self._at_ones[node] = self._value_at_ones(node)

    def _add(
        self,
        kind: FlowKind,
        inputs: Sequence[Term] = (),
        number: float = 1.0,
        values: Sequence[float] = (),
        node: Node | None = None,
    ) -> Expression:
        """Adds a place to the flow. `node` is given if it is to be in `places`."""
        place = len(self.flow)
        repeats: float = 1
        if node is not None:
            self.places[node], repeats = place, node.repeats
        flow_inputs = tuple(map(as_flow_input, inputs))
        self.flow.append(FlowNode(kind, flow_inputs, number, tuple(values), repeats))
        signals = [] if kind in ("constant", "parameter") else [place]
        return Expression(source=place, signals=frozenset(signals))

    def _shortened(self, node: Node, term: Term) -> Term:
        """Gives a term its own place if it is long, or a reused mixture of signals."""
        whole = as_expression(term)
        is_reused = len(node.users) > 1 and len(whole.signals) > 1
        if is_reused or len(whole.signals) > _MOST_SIGNALS or whole.depth > _MOST_DEPTH:
            term = self._add("copy", [whole])
            self._originals[term] = whole
        return term

    # Parameters, constants and inputs.

    def _term(self, node: Node) -> Term:
        """The term of any node. Those that are no learned signal are made on demand."""

        def missing_inputs(step: Node) -> list[Node]:
            return [operand for operand in step.inputs if operand not in self._terms]

        if node not in self._terms:
            for step in in_order(reachable([node], missing_inputs, self._is_source)):
                self._terms[step] = self._unlearned_term(step)
        return self._terms[node]

    def _terms_of(self, nodes: Iterable[Node]) -> list[Term]:
        return [self._term(node) for node in nodes]

    def _is_source(self, node: Node) -> bool:
        """Whether the flow takes a node as given, and doesn't ask how it was made."""
        if node.kind not in _FOLLOWED or node.is_fixed or node.is_noise:
            return True
        return _counts_as_input(node) or self._exact_view(node) is not None

    def _exact_view(self, node: Node) -> View | None:
        """The view of a parameter that a node is, if nothing else has entered it."""
        weight = self._graph.weights.get(node)
        if weight is None or len(weight.views) != 1 or weight.mixed:
            return None
        return weight.views[0] if weight.views[0].is_exact else None

    def _unlearned_term(self, node: Node) -> Term:
        """The term of a number, an input, a parameter, a constant or a noise."""
        view = self._exact_view(node)
        if node.value is not None:
            return node.value
        if node.norm and node.norm.output is node and is_normalized(node):
            return self._normalized(node.norm)
        if _counts_as_input(node):
            return self._add("input")
        if view is not None:
            return self._parameter(view)
        if node.is_fixed or node.is_noise:
            return self._add("constant", values=quantiles(samples_of(node)))
        if node.argument >= 0:
            own_value = self._own_value(node.argument)
            return self._add("constant", values=own_value.quantiles)
        return self._computed(node) if node.kind in _FOLLOWED else self._add("unknown")

    def _parameter(self, view: View) -> Term:
        """Adds a read of a parameter. The term has the view's factor and offset."""
        self.reads[view.layer].append(len(self.flow))
        source = self._add("parameter", values=self._own_value(view.leaf).quantiles)
        return weighted_sum([view.multiplier], [source], view.offset)

    def _value_at_ones(self, node: Node) -> float:
        """What a node that is made of inputs alone is, if all inputs are 1."""
        is_test = node.kind == "elementwise" and not node.is_float
        if is_test or node.kind in ("input", "pick", "unknown", "select"):
            return 1.0
        values = [self._at_ones.get(operand, operand.value) for operand in node.inputs]
        values = [1.0 if value is None else value for value in values]
        return float(compute(node.op, values))

    def _factors(self, node: Node) -> list[Term]:
        """The operands of a product. A mask or a count from the inputs is a number."""
        terms: list[Term] = []
        for operand in node.inputs:
            origin = before_rearranging(operand)
            is_mask = (
                node.kind == "dot" or origin.size < node.size or not origin.is_float
            )
            if is_mask and operand in self._at_ones:
                terms.append(self._at_ones[operand] or 1.0)
            else:
                terms.append(self._term(operand))
        return terms

    # Learned signals.

    def _signal_term(self, node: Node) -> Term:
        """The term of a learned signal. Layers, norms and joins each add a place."""
        graph = self._graph
        uses = graph.uses.at.get(node, [])
        attention = graph.attention_at.get(node)
        if uses and (uses[0].kind == "lookup" or node.kind == "parameter"):
            return self._parameter(uses[0].view)
        if uses and uses[0].kind == "kernel":
            return self._kernel(node, uses)
        if node.norm and node.norm.output is node:
            return self._normalized(node.norm)
        if attention and node is attention.scores:
            size = abs(attention.factor) * math.sqrt(attention.head_size)
            sides = (attention.query_side, 1 - attention.query_side)
            self._add("scores", [self._term(node.inputs[side]) for side in sides], size)
        if node in graph.logits:
            return 0.0
        if node in graph.branches:
            branch, form = graph.branches[node], linear_form(node)
            total = weighted_sum(form.values(), self._terms_of(form))
            terms = [total, self._term(branch.stream)]
            return self._add("join", terms, abs(branch.coefficient), node=node)
        if node in graph.unit_slices:
            half = _half_of(*graph.unit_slices[node])
            return self._add("units", [self._term(node.inputs[0])], half)
        if node in graph.uses.weight_norm_steps:
            return self._term(data_inputs(node)[0])
        if attention:
            return self._attention(node, attention.weights_side)
        return self._linear(node) if node.kind == "linear" else self._computed(node)

    def _kernel(self, node: Node, uses: Sequence[Use]) -> Term:
        """Adds a layer, which multiplies its data by the kernels of these uses."""
        # A kernel is to see the whole function that feeds it, and no copy of that.
        term = self._term(uses[0].kernel_input)
        term = self._originals.get(term, term)
        view = uses[0].view
        is_whole = len(uses) == 1 and not view.offset
        values = self._own_value(view.leaf).quantiles if is_whole else ()
        input_count = node.op.entries if node.kind == "dot" else math.nan
        return self._add("kernel", [term], input_count, values, node)

    def _normalized(self, norm: Normalization) -> Term:
        """The term of a norm's result, after its scales. A softmax is a number."""
        if norm.kind == "softmax":
            return norm.size
        term: Term = self._add(norm.kind, [self._term(norm.input)], norm.size)
        for scale in norm.scales:
            term = applied(PRODUCT, [term, self._term(scale)])
        return term

    def _attention(self, mixture: Node, weights_side: int) -> Term:
        """The term of an attention's result. Its weights should be a number by now."""
        # Each block of the values is the same signal.
        values = before_rearranging(mixture.inputs[1 - weights_side])
        if values not in self._attended:
            self._attended[values] = self._add("attention", [self._term(values)])
        weight = self._term(mixture.inputs[weights_side])
        if isinstance(weight, Expression):
            return self._add("unknown")
        return weighted_sum([weight * mixture.op.entries], [self._attended[values]])

    def _dot(self, node: Node) -> Term:
        """The term of a dot without a kernel. It is known if one side is a number."""
        terms = self._factors(node)
        for side, term in enumerate(terms):
            if isinstance(term, Expression):
                continue
            # A matrix among the inputs, such as a graph's, may or may not be a mean.
            operand, gain = node.inputs[side], term * node.op.entries
            is_matrix = any(operand.shape[dim] > 1 for dim in dot_dims(node, side).free)
            is_input_matrix = is_matrix and operand in self._at_ones
            if not is_input_matrix or math.isclose(gain, 1, rel_tol=0.1):
                return weighted_sum([gain], [terms[1 - side]])
        return self._add("unknown")

    def _linear(self, node: Node) -> Term:
        """The term of a linear node that is no join."""
        if _accumulates(node):
            return self._add("unknown")
        if _interleaves(node):
            return self._side_by_side([padded.inputs[0] for padded in node.inputs])
        if _subtracts_other_entries(node):
            return self._difference(node)
        return self._computed(node)

    def _difference(self, node: Node) -> Term:
        """The term of a difference between a signal and other entries of itself.

        Those entries get a place of their own. Were they taken as equal to the signal,
        `h - 0.99 * roll(h)` would seem tiny, and be amplified.
        """
        form = linear_form(node)
        terms = self._terms_of(form)
        signals = [as_expression(term).signals for term in terms]
        counts = Counter(itertools.chain(*signals))
        for number, source in enumerate(form):
            is_shared = any(counts[signal] > 1 for signal in signals[number])
            if is_shared and _holds_other_entries(source):
                terms[number] = self._add("copy", [terms[number]])
        return weighted_sum(form.values(), terms, _shift_of(node))

    def _computed(self, node: Node) -> Term:
        """The term of a node that has no layer in it, from those of its inputs."""
        match node.kind:
            case "move" | "slice" | "reshape" | "pick" | "top":
                return self._term(node.inputs[0])
            case "product":
                # Equal formulas are evaluated once, so they hold nothing about shapes.
                return applied(node.op._replace(destinations=()), self._factors(node))
            case "select" if not node.inputs[0].from_parameter:
                cases = node.inputs[1:]
                return self._side_by_side(cases, [1] * len(cases))
            case "linear" | "elementwise" | "select":
                return applied(node.op, self._terms_of(node.inputs))
            case "dot":
                return self._dot(node)
            case "sum" if not math.isnan(node.op.entries):
                return weighted_sum([node.op.entries], [self._term(node.inputs[0])])
            case "max":
                return self._extreme(node)
            case "concat" if node.op.is_scanned and self._has_cell(node.address):
                return self._add("states", [self._term(node.inputs[-1])])
            case "concat":
                return self._side_by_side(node.inputs)
            case "insert":
                new = node.inputs[1].size
                return self._side_by_side(node.inputs, [max(node.size - new, 0), new])
        return self._add("unknown")

    def _has_cell(self, loop: tuple[int, ...]) -> bool:
        """Whether the loop at this address holds a recurrent kernel."""
        cells = [use.node for use in self._graph.uses if use.is_recurrent]
        return any(cell.address[: len(loop)] == loop for cell in cells)

    def _extreme(self, node: Node) -> Term:
        """The term of a maximum, or of a minimum as `-max(-x)`."""
        term = self._term(node.inputs[0])
        if node.norm or not isinstance(term, Expression):
            return term
        sign = node.op.coefficients or [1]
        largest = self._add("max", [weighted_sum(sign, [term])], node.op.entries)
        return weighted_sum(sign, [largest])

    def _side_by_side(self, pieces: Sequence[Node], sizes: Sequence[int] = ()) -> Term:
        """The term of an array made of pieces, by default of all their entries.

        Padding, masked entries and a cache don't count.
        """
        sizes = sizes or [piece.size for piece in pieces]
        terms, shares = [], []
        for piece, size in zip(pieces, sizes, strict=True):
            is_cache = piece.kind == "constant" and piece.argument >= 0
            if size and piece.value is None and not is_cache:
                terms.append(self._term(piece))
                shares.append(float(size))
        if len(set(terms)) == 1:
            return terms[0]
        return self._add("concat", terms, values=shares)


def _counts_as_input(node: Node) -> bool:
    """Whether a node is data, and does more than move or scale the result of a norm."""
    return node.is_data and not (is_normalized(node) and is_rescaling(node))


def _half_of(view: View, held: AxisMap) -> float:
    """Which half of a layer's units a slice holds: 0, 1, or NaN if it is no half."""
    for axis in view.leaf_axes(held):
        indices, half = held.indices(axis), view.shape[axis] / 2
        if len(indices) == half == indices[-1] - indices[0] + 1:
            return float(indices[0] / half)
    return math.nan


def _accumulates(total: Node) -> bool:
    """Whether a sum adds to its own last value, in more steps than were read."""

    def is_end(node: Node) -> bool:
        is_scaled = node.kind == "product" and len(data_inputs(node)) == 1
        is_passed = is_scaled or is_rescaling(node) or is_partial_sum(node)
        return not is_passed and node is not total

    if total.repeats == 1:
        return False
    earlier = reachable([total], data_inputs, until=is_end)
    return any(
        node.address == total.address and node.steps != total.steps for node in earlier
    )


def _interleaves(total: Node) -> bool:
    """Whether padded terms fill each other's gaps, as in an associative scan."""
    is_padded = all(operand.op.padding for operand in total.inputs)
    if not is_padded or total.op.shift or set(total.op.coefficients) != {1}:
        return False
    return sum(padded.inputs[0].size for padded in total.inputs) == total.size


def _subtracts_other_entries(total: Node) -> bool:
    """Whether a whole sum, in no norm, is a difference with a rearranged term."""
    if total.norm or is_partial_sum(total):
        return False
    form = linear_form(total)
    return has_both_signs(form) and any(map(_holds_other_entries, form))


def _holds_other_entries(node: Node) -> bool:
    """Whether a node is a shifted, gathered or pooled array, up to a factor."""
    while node.is_affine:
        node = node.inputs[0]
    if node.kind == "move":
        return bool(node.op.destinations or node.op.flipped)
    return node.kind in ("slice", "reshape", "pick", "concat", "sum")


def _shift_of(total: Node) -> float:
    """The number that a linear form adds to its terms."""
    shifts: dict[Node, float] = {}
    for node in partial_sums(total):
        terms = [shifts.get(operand, 0.0) for operand in node.inputs]
        shifts[node] = float(compute(node.op, terms))
    return shifts[total]
