"""Telling data from weights, and gates and norms from other data."""

from collections.abc import Collection, Sequence

from jinit._graph.elementwise import FUNCTIONS
from jinit._graph.nodes import REARRANGING, Node
from jinit._graph.weights import Weight, is_contraction, tokens_in, weight_of

_MAKES_GATES = ("exp", "exp2", "logistic", "top_k")
PRODUCTS = ("mul", "div", "dot_general")


def _is_root(node: Node) -> bool:
    if node.op == "pow":
        return node.inputs[1].value in (0.5, -0.5)
    return node.op in ("sqrt", "rsqrt")


def _is_noise(node: Node) -> bool:
    is_passed = node.is_float and node.op not in ("add", "sub", "exp")
    return node.op == "erf_inv" or (is_passed and any(x.is_noise for x in node.inputs))


def _note_norm(node: Node, data: Sequence[Node]) -> None:
    if node.op == "reduce_sum":
        node.reduction = node
    if node.op not in FUNCTIONS and node.op not in REARRANGING:
        return
    # Running statistics are no sums here, but they depend on no parameter either.
    is_statistic = all(each.reduction or not each.is_learned for each in data)
    if is_statistic:
        node.reduction = next((x.reduction for x in data if x.reduction), None)
    spreads = [each for each in data if each.is_spread]
    if (_is_root(node) and is_statistic) or (data and len(spreads) == len(data)):
        node.is_spread = True
    elif spreads and node.op in ("mul", "div"):
        node.normalized_by = spreads[0]
    elif len(data) == 1 and (node.op in REARRANGING or is_rescaling(node)):
        node.normalized_by = data[0].normalized_by


def is_rescaling(node: Node) -> bool:
    has_number = any(each.value is not None for each in node.inputs)
    return node.op in ("mul", "div") and has_number


def separate(nodes: Sequence[Node]) -> dict[Node, Weight]:
    """Marks the nodes that are data, and gives those that are weights."""
    weights = _separate(nodes, ())
    tokens = {tokens_in(node, weights) for node in weights} - {None}
    return _separate(nodes, tokens) if tokens else weights


def _separate(
    nodes: Sequence[Node], tokens: Collection[int | None]
) -> dict[Node, Weight]:
    weights: dict[Node, Weight] = {}
    for node in nodes:
        if node.value is not None:
            continue
        if node.op == "parameter" and node.params["argument"] in tokens:
            node.is_data = node.is_learned = True
            continue
        if (weight := weight_of(node, weights)) is not None:
            weights[node] = weight
            continue
        data = [each for each in node.inputs if each.is_data]
        has_weight = any(each in weights for each in node.inputs)
        if not data and not has_weight and _is_noise(node):
            node.is_noise = True
            continue
        is_source = node.op in ("input", "statistic") or _is_root(node)
        node.is_data = bool(data) or has_weight or is_source
        if not node.is_data:
            continue
        node.is_learned = has_weight or any(each.is_learned for each in data)
        floats = [each for each in data if each.is_float]
        is_layer = has_weight and (is_contraction(node) or not floats)
        inherits = all(each.is_gate for each in floats) and bool(data) and not is_layer
        node.is_gate = node.op in _MAKES_GATES or inherits
        _note_norm(node, data)
    return weights


def carriers(node: Node) -> list[Node]:
    """The inputs whose signal a node passes on, without those that only weigh it."""
    data = [x for x in node.inputs if x.is_data and x.is_float and not x.is_spread]
    if len(data) > 1 and node.op not in ("add", "sub", "concatenate", "collect"):
        data = [each for each in data if not each.is_gate] or data
    if node.op == "mul":
        return [each for each in data if each.shape == node.shape] or data
    return data
