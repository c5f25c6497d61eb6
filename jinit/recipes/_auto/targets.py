"""The size that each layer's output should have at the start, and why.

A *size* is a root mean square. Most kernels keep the signal's size. Heads, attention
logits and residual branches start small. The *stream* is the signal that runs past the
residual branches, and a *join* adds a branch to it. A *run* is the index in the model's
flow at which a kernel is applied.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from jinit._graph.nodes import reachable
from jinit._params.context import FlowInput, FlowNode
from jinit._params.param import Param
from jinit.recipes._auto.functions import Signal, signal_of
from jinit.recipes._auto.parts import (
    ModelParts,
    context,
    is_kernel,
    matrix_shape,
    output_factor,
)
from jinit.recipes._auto.stacks import PlainStacks

_HEAD_SIZE = 0.35  # the std of the first outputs
_ATTENTION_SIZE = 0.5  # and of the first attention logits
_MOST_IMBALANCE = 5  # between fixed positions and the tokens that they are added to


class SizeTarget(NamedTuple):
    """The size that an array should have, or None if that is unknown; and why."""

    size: float | None
    reason: str


class _Scores(NamedTuple):
    """An attention's scores, with the fixed factors on its kernels' outputs."""

    node: FlowNode
    is_normed: bool  # whether its queries or keys pass a norm
    factor: float  # that of the queries times that of the keys
    key_factor: float  # 0 if no kernel makes the keys alone


def _tied_std(table: Param) -> float:
    """The std of an embedding table that is also the head.

    At the start, the head may read little but the token's own row. That token's logit
    is then the width times this std, and may add an eighth to the softmax's sum.
    """
    rows, width = matrix_shape(table)
    std = min(math.log1p(rows / 8) / width, _HEAD_SIZE / math.sqrt(width))
    layer = context(table)
    return std * abs(layer.multiplier) / (layer.head_factor or 1) / max(layer.slope, 1)


def _positions_size(model: ModelParts, tables: list[Param]) -> float:
    """The size of the largest fixed array that meets a table, as sinusoids do."""
    reads = set[int]().union(*(context(table).reads for table in tables))
    largest = 0.0
    for node in model.flow:
        if reads.isdisjoint(node.sources):
            continue
        for source in filter(model.is_kept, node.sources):
            signal = signal_of(model.flow[source].values)
            if signal and signal.std and not model.flow[source].inputs:
                largest = max(largest, signal.size)
    return largest


def _scores_by_run(model: ModelParts) -> dict[int, _Scores]:
    """For each run that makes queries or keys, the scores that they go into."""

    def back_to_kernels(place: int) -> list[int]:
        node = model.flow[place]
        return [] if node.kind in ("kernel", "join", "attention") else node.sources

    by_run: dict[int, _Scores] = {}
    for node in model.flow:
        if node.kind != "scores":
            continue
        queries = reachable(node.inputs[0].sources, back_to_kernels)
        keys = reachable(node.inputs[1].sources, back_to_kernels)
        is_normed = any(model.flow[place].kind == "norm" for place in queries | keys)
        runs = [place for place in (*queries, *keys) if place in model.kernel_at]
        factor = math.prod(output_factor(model.kernel_at[run]) for run in runs)
        key_parts = [model.key_at[place] for place in keys if place in model.key_at]
        key_factor = max(map(output_factor, key_parts), default=0)
        for run in runs:
            by_run.setdefault(run, _Scores(node, is_normed, factor, key_factor))
    return by_run


class SizeTargets:
    """The targets of one model's parts.

    Args:
        model: The parts and the flow.
        stacks: The kernels that follow one another directly.
        evaluate: Gives the signal that goes into a node of the flow, or None.
        stream_start: Gives the size that the stream at a join would have without its
            earlier branches.
    """

    def __init__(
        self,
        model: ModelParts,
        stacks: PlainStacks,
        evaluate: Callable[[FlowInput], Signal | None],
        stream_start: Callable[[FlowNode, Signal], float],
    ) -> None:
        self._flow, self._stacks = model.flow, stacks
        self._evaluate, self._stream_start = evaluate, stream_start
        self._scores = _scores_by_run(model)

        kernels = list(filter(is_kernel, model.parts))
        self._has_kernels = bool(kernels)
        calls_by_depth = {part.depth: part.calls for part in kernels if part.residual}
        self._branch_count = max(sum(calls_by_depth.values()), 1)
        join_factors = [node.number for node in self._flow if node.kind == "join"]
        self._shrinking_join_count = sum(factor < 1 for factor in join_factors)

        # A branch is known by its depth. A norm without a scale shows only in the flow.
        scales = model.with_role("scale")
        self._branches_ending_in_norm = {part.depth for part in scales if part.residual}
        self._branches_with_norm = {part.depth for part in scales}
        exponentials_by_level = {}
        for run, part in model.kernel_at.items():
            sources = self._flow[run].inputs[0].sources
            if any(self._flow[source].kind == "norm" for source in sources):
                self._branches_with_norm.add(part.depth)
            if context(part).activation == "exponential":
                exponentials_by_level[context(part).level] = context(part).turns
        self._exponentials_in_a_row = max(sum(exponentials_by_level.values()), 1)

        # A tied table must be small, so it sets the size of all other embeddings.
        tied = [part for part in model.with_role("embedding") if part.head]
        self.tied_tables = {context(part).runs: part for part in tied}
        sizes = [_tied_std(part) * output_factor(part) for part in tied]
        self._embedding_size = min(filter(math.isfinite, sizes), default=1.0)
        self._positions_size = _positions_size(model, tied)

    def of_kernel(self, part: Param, half: int = 0) -> SizeTarget:
        """The size of a kernel's output, after any fixed factor on it.

        `half` picks one of the two, where a kernel's halves make a gated unit.
        """
        layer = context(part)
        if layer.activation == "exponential":
            # A factor such as the 0.5 of exp(0.5 * logvar) is not undone.
            most = min(1 / max(layer.slope, 1), output_factor(part))
            # Each exponential enlarges the next one's input, as in a normalizing flow.
            count = self._exponentials_in_a_row
            reason = "small, for an exponential"
            if count > 1:
                reason = f"small, for {count} exponentials in a row"
            return SizeTarget(_HEAD_SIZE * most / count, reason)
        if part.head:
            return SizeTarget(_HEAD_SIZE / max(layer.slope, 1), "small first output")
        if part.residual and part.depth not in self._branches_ending_in_norm:
            return self._of_branch(part)
        size = self._stacks.output_sizes(part)[half]
        if self._stacks.gated_halves(part):
            return SizeTarget(size, f"std {size:.2g}, for a nearly linear gated unit")
        if size < 1:
            return SizeTarget(size, f"critical at std {size:.2g}")
        return SizeTarget(size, "keeps the size")

    def of_query_or_key(self, part: Param) -> SizeTarget:
        """The size of queries or keys that makes the attention's logits small."""
        usual, scores = self.of_kernel(part), self._scores.get(context(part).runs[0])
        if scores is None:
            return SizeTarget(None, "logits unknown")
        # The logits' size, if queries and keys had the usual size of a kernel's output.
        queries, keys = map(self._evaluate, scores.node.inputs)
        logits = 0.0
        if queries and keys:
            logits = scores.node.number * queries.size * keys.size
        is_query = part.projection == "query"
        if scores.is_normed and is_query and logits > 0:
            return SizeTarget(usual.size, f"normed, logits at std {logits:.2g}")
        if scores.is_normed:
            return usual
        if not logits > 0:
            return SizeTarget(None, "logits unknown")
        # Only the product of all factors counts, wherever the model has put them. If
        # it shrinks the logits, queries and keys make up for it equally.
        enlargement = max(1, (logits * scores.factor) ** -0.5)
        key_size = scores.key_factor * enlargement or 1
        if is_query:
            size = _ATTENTION_SIZE / logits / key_size
            return SizeTarget(size, f"logits at std {_ATTENTION_SIZE}")
        return SizeTarget(key_size, usual.reason)

    def _of_branch(self, part: Param) -> SizeTarget:
        """The size that a branch's last kernel or scale adds to the stream."""
        layer, count = context(part), self._branch_count
        has_norm = part.depth in self._branches_with_norm
        share, reason = count**-0.5, f"1/√{count} branches"
        if not has_norm:
            share, reason = 1 / count, f"1/{count} branches, no norm"
        if part.calls > 1:
            # What one layer adds again and again doesn't average out.
            share /= math.sqrt(part.calls)
            reason += f"; 1/√{part.calls} runs"
        if not layer.joins:  # the user has said that it is residual
            return SizeTarget(share, reason)
        join = self._flow[layer.joins[0]]
        stream = self._evaluate(join.inputs[1])
        is_endless = self._flow[layer.joins[-1]].repeats == math.inf
        if stream is None or not stream.size or is_endless:
            return SizeTarget(None, "stream unknown")
        start, factor = self._stream_start(join, stream), join.number
        # A small factor on a single join is only a factor on the model's output.
        is_shrinking = factor < 1 and (factor >= 0.5 or self._shrinking_join_count > 1)
        if not is_shrinking:
            return SizeTarget(share * start * factor, reason)
        # Each join shrinks the stream, as (h + y) / √2 does, so the branch fills it up.
        if not has_norm and self._stacks.grows_fast(layer.runs[0]):
            return SizeTarget(None, "a stable size unknown")
        lost = math.sqrt(1 - factor**2) if part.calls == 1 else 1 - factor
        return SizeTarget(lost * start, "fills up the stream")

    def of_embedding(self, part: Param) -> SizeTarget:
        """The std of a table's entries, as the model sees them."""
        if math.isnan(context(part).multiplier):
            return SizeTarget(None, "its factor unknown")
        if part.head and self._positions_size > _MOST_IMBALANCE * self._embedding_size:
            # A table that gives small logits would be lost beside the positions.
            return SizeTarget(None, "a size for both tokens and logits unknown")
        if part.head:
            return SizeTarget(_tied_std(part), "tied: small first output")
        if context(part).is_in_logits:
            size, reason = _ATTENTION_SIZE / 5, "small beside the attention logits"
        elif part.layer == "token":
            size, reason = self._embedding_size / 2, "half the signal's size"
        elif not self._has_kernels:
            size = min((part.fan_out or 1) ** -0.5, _HEAD_SIZE)
            reason = "no kernel: small first output"
        else:
            size, reason = self._embedding_size, "the signal's size"
        if part.layer != "token":
            size /= output_factor(part)
        return SizeTarget(size, reason)

    def of_scale(self, part: Param) -> SizeTarget:
        """The value of a norm's scale, as the model sees it."""
        if not part.residual:
            return SizeTarget(1.0, "")
        size, reason = self._of_branch(part)
        return SizeTarget(size / output_factor(part) if size else size, reason)
