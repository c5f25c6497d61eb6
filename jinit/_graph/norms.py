"""Finding norms and softmaxes by their values, however they were written.

Wherever an array meets a statistic, the steps since the two parted are run on a few
numbers. What ignores their scale and keeps their sign is a norm. What ignores their
scale and their sign, or a shift, is part of a softmax, or else it subtracts their mean.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jinit._graph.nodes import (
    REDUCTIONS,
    UNMIXING,
    Node,
    Normalization,
    before_rearranging,
    data_inputs,
    is_rescaling,
    upstream,
)
from jinit._jax.primitives import compute

_MOST_STEPS = 64  # between an array and its normalized form
_ENTRIES = np.linspace(-1, 1, 16) / np.linspace(-1, 1, 16).std()
# The entries are large where the scale is to vanish, so that no epsilon matters.
_PROBES = {
    "plain": _ENTRIES,
    "shifted": _ENTRIES + 3,
    "equal": np.ones(16),
    "large": 1e4 * _ENTRIES,
    "large and shifted": 1e4 * (_ENTRIES + 3),
    "larger and shifted": 1e5 * (_ENTRIES + 3),
    "negated": -1e4 * (_ENTRIES + 3),
}
_PROBE_ROWS = np.stack(list(_PROBES.values()))
_PASSED = UNMIXING | REDUCTIONS


def mark_norms(nodes: Sequence[Node]) -> None:
    """Sets `norm` on the steps of each normalization, and on rescalings of a norm."""
    # For each node that is made of statistics alone, the latest of their reductions.
    reductions: dict[Node, Node] = {}
    for node in nodes:
        if not node.is_data:
            continue
        data = data_inputs(node)
        statistics = [operand for operand in data if operand in reductions]
        latest = max(
            statistics, key=lambda operand: reductions[operand].number, default=None
        )
        if node.kind in ("product", "linear") and len(data) == 2 and latest:
            _mark_if_normalized(node, latest, reductions[latest])
        elif node.kind == "product" and len(data) == 1:
            _mark_if_running(node, data[0])
        if node.kind in REDUCTIONS:
            reductions[node] = node
        elif node.kind in _PASSED and latest and statistics == data and not node.norm:
            reductions[node] = reductions[latest]
        if is_rescaling(node) and data and is_normalized(data[0]):
            node.norm = data[0].norm


def is_normalized(node: Node) -> bool:
    """Whether a node holds the result of a norm, at most moved or rescaled."""
    norm = node.norm
    return (
        norm is not None and norm.kind == "norm" and node.number >= norm.output.number
    )


def _steps_since_parting(end: Node) -> list[Node] | None:
    """The latest array that all of `end` is computed from, then the steps from it.

    None if there are too many steps, or a layer among them.
    """
    frontier = {end}
    steps: list[Node] = []
    while frontier and len(steps) < _MOST_STEPS:
        node = max(frontier, key=lambda step: step.number)
        steps.append(node)
        if len(frontier) == 1 and node is not end:
            return steps[::-1]
        if node.kind not in _PASSED:
            return None
        frontier = (frontier - {node}).union(_signals(node))
    return None


def _signals(node: Node) -> list[Node]:
    """A node's data, without the masks that inputs give to a learned signal."""
    return [
        operand
        for operand in node.inputs
        if operand.is_data and operand.is_learned == node.is_learned
    ]


def _run_probes(steps: Sequence[Node]) -> dict[Node, Any]:
    """Each step's values, with a row for each probe. Weights and masks count as 1."""
    values: dict[Node, Any] = {steps[0]: _PROBE_ROWS}
    for node in steps[1:]:
        operands = []
        for operand in node.inputs:
            number = 1.0 if operand.value is None else operand.value
            operands.append(values.get(operand, number))
        if node.kind == "sum":
            operands[0] = operands[0].mean(-1, keepdims=True)
        elif node.kind == "max":
            operands[0] = operands[0].max(-1, keepdims=True)
        values[node] = compute(node.op, operands)
    return values


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two results are equal to a thousandth, and not all zero."""
    return bool(abs(first - second).max() < 1e-3 * abs(first).max())


def _mark_if_normalized(node: Node, statistic: Node, reduction: Node) -> None:
    """Runs the steps up to `node` on the probes, and marks what they prove to be.

    `statistic` is the operand of `node` that was computed from `reduction`.
    """
    steps = _steps_since_parting(node)
    if steps is None or reduction not in steps[1:]:
        return
    values = _run_probes(steps)
    result = dict(zip(_PROBES, values[node], strict=True))
    spread = dict(zip(_PROBES, values.get(statistic, values[node]), strict=True))
    if result["plain"].size == 1:
        return  # a step in computing a statistic
    norm = Normalization("softmax", steps[0], node, reduction, statistic)
    ignores_scale = _agree(result["large and shifted"], result["larger and shifted"])
    if ignores_scale and _agree(result["large and shifted"], -result["negated"]):
        norm.kind = "norm"
        norm.size = float(np.sqrt(np.mean(result["large"] ** 2)))
        earlier = before_rearranging(steps[0]).norm
        was_centred = earlier is not None and earlier.kind == "centring"
        ignores_shift = _agree(spread["large"], spread["large and shifted"])
        norm.is_centred = was_centred or ignores_shift
    elif _agree(result["plain"], _ENTRIES) and _agree(result["shifted"], _ENTRIES):
        norm.kind = "centring"
    elif ignores_scale or _agree(result["plain"], result["shifted"]):
        norm.size = float(result["equal"][0])
    else:
        return
    for step in steps[1:]:
        if step.norm is None or norm.kind == "norm":
            step.norm = norm
        if step.kind == "product":
            norm.scales += tuple(factor for factor in step.inputs if factor.is_weight)


def _mark_if_running(node: Node, data: Node) -> None:
    """Marks a product as a norm, if it scales `data` by the root of a stored array."""

    def is_opaque(factor: Node) -> bool:
        is_product = factor.kind == "product" or is_rescaling(factor)
        return not is_product or factor.curve.kind == "root"

    (statistic,) = (operand for operand in node.inputs if operand is not data)
    parts = list(filter(is_opaque, upstream([statistic], until=is_opaque)))
    variances = [part.root for part in parts if part.root and part.curve.kind == "root"]
    if not variances or variances[0].inputs:
        return
    # Where the tree doesn't say what its statistics are, a subtracted mean shows it.
    is_centred = data.kind == "linear" and min(data.op.coefficients) < 0
    if is_centred or variances[0].kind == "statistic":
        scales = tuple(
            part for part in parts if part.is_weight and part.curve.kind != "root"
        )
        node.norm = Normalization("norm", data, node, None, statistic, scales=scales)
