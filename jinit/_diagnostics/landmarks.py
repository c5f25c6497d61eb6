"""Landmarks: the arrays that are measured besides the layers' outputs.

Those are residual streams, attention, and what the first layer and the heads take in.
A *tap* applies a *meter* to one array while the model runs. Each landmark's tap belongs
to one layer, in whose row of the report it shows.
"""

import math
from collections.abc import Iterable
from typing import Literal, TypeAlias

from jinit._diagnostics.layers import LayerCall
from jinit._diagnostics.measuring import (
    Meter,
    entropy_meter,
    summarizer,
    variance_meter,
)
from jinit._diagnostics.model import TracedModel
from jinit._diagnostics.probing import Tap, can_tap
from jinit._graph.attention import Attention
from jinit._graph.branches import Branch
from jinit._graph.nodes import Node, dot_dims, in_order, reachable
from jinit._jax.primitives import compute

LandmarkKind: TypeAlias = Literal[
    "input",  # what the first layer takes in
    "features",  # what a head takes in
    "members",  # a head's output, with the members of an ensemble as its units
    "skip",  # the stream before the branch that a layer ends
    "stream",  # and after that branch
    "scores",  # of the attention whose queries a layer makes
    "entropy",  # of that attention
    "values",  # of the attention whose values a layer makes
]


class Landmarks:
    """The taps on one model's landmarks.

    Attributes:
        taps: For each layer, its taps by their kind.
        skip_factors: For each layer that ends a branch, the join's factor on the skip.
    """

    def __init__(self, traced: TracedModel) -> None:
        self._jaxpr = traced.jaxpr
        self._layer_at = {layer.node: layer for layer in traced.layers}
        self.taps: dict[LayerCall, dict[LandmarkKind, Tap]] = {
            layer: {} for layer in traced.layers
        }
        self.skip_factors: dict[LayerCall, float] = {}
        for branch in traced.computation.branches.values():
            self._tap_branch(branch)
        for attention in traced.computation.attentions:
            self._tap_attention(attention)
        first = traced.layers[0]
        if first.use.data and not first.use.data.is_learned:
            self._tap_input(first, "input")
        for layer in traced.layers:
            if layer.use.is_head:
                self._tap_input(layer, "features")
            if layer.use.is_head and len(layer.unit_axes) > 1:
                self._tap(layer, "members", summarizer(layer.unit_axes[0]), layer.node)

    def _tap(
        self,
        layer: LayerCall,
        kind: LandmarkKind,
        meter: Meter,
        node: Node,
        side: int | None = None,
    ) -> None:
        """Gives a layer a tap on a node, or on its input `side`, where possible."""
        if side is not None and node.equation is None:
            # The reader has rewritten the equation, which has other operands.
            node, side = node.inputs[side], None
        steps: list[int | slice] = list(node.steps)
        for loop, step in enumerate(layer.steps[: len(steps)]):
            if isinstance(step, slice):
                steps[loop] = step
        if node.kind == "input":
            self.taps[layer][kind] = Tap((), meter, node.argument)
        elif can_tap(self._jaxpr, node):
            self.taps[layer][kind] = Tap(node.address, meter, side, steps=tuple(steps))

    def _tap_input(self, layer: LayerCall, kind: LandmarkKind) -> None:
        """Taps the data that a layer's kernel is applied to."""
        node, data = layer.use.node, layer.use.data
        if layer.use.kind == "kernel" and data in node.inputs:
            side = node.inputs.index(data)
            axis = node.op.consumed[side][-1] if node.op.consumed else -1
            self._tap(layer, kind, summarizer(axis), node, side)

    def _tap_branch(self, branch: Branch) -> None:
        """Taps the stream before and after a residual branch, for its last layer."""
        layer = self._last_layer(branch.path)
        if layer:
            self._tap(layer, "skip", summarizer(-1), branch.stream)
            self._tap(layer, "stream", summarizer(-1), branch.join)
            self.skip_factors[layer] = branch.coefficient

    def _tap_attention(self, attention: Attention) -> None:
        """Taps an attention's values and scores, unless it has only one key."""
        mixture, side = attention.mixture, 1 - attention.weights_side
        values, token_axes = mixture.inputs[side], dot_dims(mixture, side).summed
        if math.prod(values.shape[axis] for axis in token_axes) < 2:
            return
        layer = self._layer_before(values)
        if layer:
            self._tap(layer, "values", variance_meter(token_axes), mixture, side)
        layer = self._layer_before(attention.scores.inputs[attention.query_side])
        softmax = _find_softmax(attention)
        if layer and softmax:
            power, key_axes = softmax
            side = [operand.is_data for operand in power.inputs].index(True)
            base = compute(power.op, [operand.value or 1.0 for operand in power.inputs])
            meter = entropy_meter(key_axes, float(base))
            self._tap(layer, "entropy", meter, power, side)
            self._tap(layer, "scores", summarizer(-1), attention.scores)

    def _layer_before(self, end: Node) -> LayerCall | None:
        """The last layer that `end` is computed from."""

        def back(node: Node) -> list[Node]:
            if node in self._layer_at:
                return []
            return [operand for operand in node.inputs if operand.is_learned]

        return self._last_layer(reachable([end], back))

    def _last_layer(self, nodes: Iterable[Node]) -> LayerCall | None:
        """The last layer whose output is one of these nodes."""
        outputs = in_order(node for node in nodes if node in self._layer_at)
        return self._layer_at[outputs[-1]] if outputs else None


def _find_softmax(attention: Attention) -> tuple[Node, tuple[int, ...]] | None:
    """The exponential of an attention's scores, and the axes that it is summed over."""

    def onwards(node: Node) -> list[Node]:
        return [user for user in node.users if user.kind in ("move", "select")]

    for logit in reversed(in_order(attention.logits)):
        for power in logit.users:
            if power.curve.kind != "exponential":
                continue
            for node in reachable([power], onwards):
                for user in node.users:
                    if user.kind == "sum" and user.op.consumed:
                        return power, user.op.consumed[0]
    return None
