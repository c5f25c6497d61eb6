"""A forward pass, with its layers, norms, branches and attention found.

This is the reader's entry. Each pass adds to what the ones before it have marked on the
graph, and none depends on the value of a parameter.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from jinit._graph.attention import Attention, find_attention
from jinit._graph.branches import find_branches
from jinit._graph.building import build_graph
from jinit._graph.gates import find_carry_gates, mark_time_steps
from jinit._graph.nodes import Node, upstream
from jinit._graph.norms import mark_norms
from jinit._graph.projections import Projections
from jinit._graph.signals import mark_curves, mark_gates, separate
from jinit._graph.specs import other_spec, spec_of_use
from jinit._graph.uses import Use, find_uses
from jinit._graph.weight_norm import find_weight_norms
from jinit._jax.primitives import OperationKind
from jinit._params.spec import Spec


class Computation:
    """What a jaxpr does with its arguments. A leaf is known by its place among those.

    Args:
        jaxpr: Takes the model's arrays and its inputs, in any order.
        sources: For each of those: "parameter", "statistic", "input" or "constant".

    Attributes:
        nodes: All that the outputs depend on, in running order.
        outputs: The nodes of the jaxpr's results.
        weights: The nodes that are made of parameters and no data.
        weight_norms: By the leaves that are their magnitudes.
        directions: The leaves that a weight norm scales by a plain magnitude.
        uses: Each meeting of a parameter with the data.
        uses_of: The same, by leaf.
        attentions: In running order.
        attention_at: The same, by their scores and by their mixtures.
        logits: The nodes from an attention's scores up to their exponential.
        branches: By their joins, in running order.
        unit_slices: The slices that take some of a kernel's units.
        carry_gates: By the uses of their biases.
        parameters: Their nodes, by leaf.
        frozen: The leaves that reach the outputs only through `stop_gradient`.
    """

    def __init__(self, jaxpr: Any, sources: Sequence[OperationKind]) -> None:
        self.nodes, self.outputs = build_graph(jaxpr, sources)
        self.weights = separate(self.nodes)
        # Functions are tried on numbers that they were not made for.
        with np.errstate(all="ignore"):
            mark_curves(self.nodes)
            mark_norms(self.nodes)
            self.weight_norms = find_weight_norms(self.nodes)
        mark_gates(self.nodes)

        direct = {
            leaf: norm for leaf, norm in self.weight_norms.items() if norm.is_direct
        }
        self.directions = {norm.kernel for norm in direct.values()}
        self.uses = find_uses(self.nodes, self.weights, direct, self.directions)
        self.uses_of: dict[int, list[Use]] = defaultdict(list)
        for use in self.uses:
            self.uses_of[use.view.leaf].append(use)
        self.attentions = find_attention(self.nodes, self.uses)
        self.attention_at: dict[Node, Attention] = {}
        self.logits: set[Node] = set()
        for attention in self.attentions:
            self.attention_at |= {
                attention.scores: attention,
                attention.mixture: attention,
            }
            self.logits.update(attention.logits)
        self.branches = find_branches(self.nodes, self.uses, self.attentions)
        projections = Projections(self.uses, self.branches, self.attention_at)
        projections.mark(self.attentions, self.outputs)
        self.unit_slices = projections.unit_slices
        self.carry_gates = find_carry_gates(self.uses, self.branches)
        mark_time_steps(self.uses)

        self.parameters = {
            node.argument: node for node in self.nodes if node.kind == "parameter"
        }
        trained = upstream(self.outputs, until=lambda node: node.op.stops_gradient)
        self.frozen = {
            node.argument for node in self.parameters.values() if node not in trained
        }

    def read(self, leaf: int) -> Spec | None:
        """What a parameter is. None if it is unused, or used in no one clear way."""
        if leaf not in self.parameters:
            return None
        uses, shape = self.uses_of[leaf], self.parameters[leaf].shape
        if uses:
            return _spec_of_uses(uses)
        if leaf in self.uses.adapters:
            return dataclasses.replace(other_spec(shape), layer="lora")
        is_unclear = leaf in self.uses.unclear and len(shape) > 1
        return None if is_unclear else other_spec(shape)

    def is_left_to_author(self, leaf: int) -> bool:
        """Whether a leaf can't learn or is a time step, which no class can know."""
        uses = self.uses_of[leaf]
        return leaf in self.frozen or any(use.is_time_step for use in uses)


def _spec_of_uses(uses: Sequence[Use]) -> Spec | None:
    """What all the uses of a leaf agree that it is, if they do."""
    if any(use.kind == "lookup" for use in uses):
        # A table may also be the head, its rows tokens, and a codebook is subtracted.
        uses = [use for use in uses if use.kind not in ("kernel", "token", "other")]
    if len({use.node.address for use in uses}) == 1:
        # A loop's last step drops its carry, so a term may look like a bias there.
        uses = [use for use in uses if use.kind == "other"] or uses
    if any(use.is_recurrent for use in uses):
        uses = [dataclasses.replace(use, is_recurrent=True) for use in uses]
    meanings, offsets = {}, set()
    for use in uses:
        spec = spec_of_use(use)
        if spec is None:
            return None
        weight = spec.weight
        # A share may be used both as `mix` and as `1 - mix`.
        offset = 0.0 if spec.role == "other" else spec.offset
        axes = (weight.in_axes, weight.batch_axes, weight.stack_axes)
        meanings[spec.role, axes, offset] = spec
        offsets.add(spec.offset)
    if len(meanings) > 1:
        return None
    (spec,) = meanings.values()
    return spec if len(offsets) == 1 else dataclasses.replace(spec, offset=0.0)
