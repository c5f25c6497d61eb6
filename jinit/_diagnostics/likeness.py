"""Checks that things which ought to differ do.

Those are a layer's units, an ensemble's members, the features of different examples,
the tokens of a sequence, and an attention's weights on different keys. A *sample* is a
small matrix of a layer's outputs, with a column for each unit.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jinit._diagnostics.findings import AUTO, Finding
from jinit._diagnostics.runs import MeasuredRun

_ROUNDING = 1e-4
_LEAST_RANK = 2.0
_ENOUGH = 8  # rows or units, for a rank to mean something
_LEAST_TOKEN_VARIATION = 0.01
# Trained models have single layers that look at one token, and others that don't.
_LEAST_ENTROPY = 0.05
_LEAST_ENTROPY_OF_ALL = 0.25


def _are_copies(sample: np.ndarray) -> np.ndarray:
    """For each pair of a sample's columns, whether they hold the same values."""
    units = sample[:: max(len(sample) // 64, 1)].T
    gaps = abs(units[:, None] - units[None]).max(-1)
    return np.asarray(gaps <= _ROUNDING * abs(units).max(-1))


def copied_units(run: MeasuredRun) -> Iterator[Finding]:
    """Finds layers whose units share output and gradient, and so get equal updates."""
    for row in run.rows:
        if row.layer.use.kind != "kernel" or not row.gradient.ran or row.is_last:
            continue
        values = row.signal.sample
        is_alive = (values != 0).any(0)
        # A mere bias is no sign of equal weights.
        is_bias = row.is_zeroed or (len(values) > 1 and not row.signal.varies)
        if is_bias or is_alive.sum() < 4:
            continue
        are_same = _are_copies(values[:, is_alive])
        if are_same.sum() > len(are_same):
            are_same &= _are_copies(row.gradient.sample[:, is_alive])
        share = float(np.mean(are_same.sum(0) > 1))
        if share > 0.9:
            yield Finding(
                row.position,
                "copies",
                f"The units of {row.name} are copies of each other: {share:.0%} have "
                "another's output and gradient, so training can't part them. Draw the "
                f"weights at random, as {AUTO} does.",
                is_doubtful=float(are_same.mean()) < 0.2,
            )


def copied_members(run: MeasuredRun) -> Iterator[Finding]:
    """Finds an ensemble whose heads, stacked or separate, all give the same output."""
    heads = {}  # by name, so that a head that is called twice is not its own twin
    for row in run.rows:
        if row.layer.use.is_head and row.gradient.ran and row.signal.varies:
            heads[row.name] = row
    for row in heads.values():
        others = [other.signal.sample for other in heads.values() if other is not row]
        is_copy = any(np.array_equal(other, row.signal.sample) for other in others)
        members = row.stats("members")
        if members and members.sample.shape[1] > 1:
            is_copy |= bool(_are_copies(members.sample).all())
        if is_copy:
            yield Finding(
                row.position,
                "copies",
                f"The members of the ensemble are copies of each other: all give the "
                f"same output at {row.name}, so training can't part them. Give each "
                f"member a key of its own, as {AUTO} does.",
            )


def _rank(sample: np.ndarray) -> float:
    """In how many directions the rows differ. NaN if there are too few to tell.

    It is the exponential of the singular values' entropy, with each unit scaled alike.
    """
    sample = sample[:: max(len(sample) // 256, 1)].astype(float)
    varying = sample[:, (sample != sample[0]).any(0)]
    if min(sample.shape) < _ENOUGH or not varying.size or not np.isfinite(sample).all():
        return math.nan
    scores = (varying - varying.mean(0)) / varying.std(0)
    singular = np.linalg.svd(scores, compute_uv=False)
    shares = singular[singular > 0] / singular.sum()
    return math.exp(-(shares * np.log(shares)).sum())


def _input_rank(array: Any) -> float:
    """In how many directions the examples of an input differ. NaN if unknown."""
    values = np.asarray(array)
    if values.ndim < 2 or not values.size or values.dtype.kind == "c":
        return math.nan
    matrix = values.reshape(len(values), -1)
    odd_stride = matrix.shape[1] // 256 | 1
    return _rank(matrix[:, ::odd_stride])


def collapsed_features(run: MeasuredRun, inputs: Sequence[Any]) -> Iterator[Finding]:
    """Finds that examples differ in about one direction by the time of the head."""
    final_ranks = [_rank(stats.sample) for stats in run.at("features") or run.outputs]
    if not final_ranks or not all(rank < _LEAST_RANK for rank in final_ranks):
        return
    ranks = [_rank(row.signal.sample) for row in run.rows]
    highest = np.nanmax([0, *ranks, *map(_input_rank, inputs)])
    widths = [len(row.signal.largest) for row in run.rows if not row.layer.use.is_head]
    # A narrow layer or a simple input leaves few directions by design.
    if highest < 3 * _LEAST_RANK or any(width < _ENOUGH for width in widths):
        return
    collapsed = [position for position, rank in enumerate(ranks) if rank < _LEAST_RANK]
    position = min(collapsed, default=len(ranks) - 1)
    yield Finding(
        position,
        "collapses",
        f"The features collapse at {run.rows[position].name}: in the end, examples "
        f"differ in only {max(final_ranks):.1f} directions, from {highest:.0f}. "
        f"Try {AUTO}.",
        # One direction may do for an output or two.
        is_doubtful=all(len(output.largest) < 3 for output in run.outputs),
    )


def collapsed_tokens(run: MeasuredRun) -> Iterator[Finding]:
    """Finds that the values of the last attentions are the same for every token."""
    variations = {}  # of the tokens, over their size
    for row in run.rows:
        variance, mean_square = map(np.sum, row.landmarks.get("values", (0, 0)))
        if mean_square:
            variations[row.position] = math.sqrt(variance / mean_square)
    bound = 10 * _LEAST_TOKEN_VARIATION
    apart = [position for position in variations if variations[position] >= bound]
    if len(variations) < 2 or not apart:
        return
    *_, before_last, last = variations.values()
    # One attention alone may look at a context that is all padding.
    if last < bound and (before_last < bound or len(variations) == 2):
        position = min(later for later in variations if later > apart[-1])
        yield Finding(
            position,
            "tokens collapse",
            f"The tokens collapse at {run.rows[position].name}: by the last attention "
            f"they differ by only {last:.1e} of their size. Try {AUTO}, and a skip "
            "connection around each attention.",
            is_doubtful=last > _LEAST_TOKEN_VARIATION or before_last > bound,
        )


def saturated_attention(run: MeasuredRun) -> Iterator[Finding]:
    """Finds attentions in which each query sees about one key."""
    entropies = {row: row.entropy for row in run.rows if row.entropy is not None}
    are_all_low = all(entropy < _LEAST_ENTROPY_OF_ALL for entropy in entropies.values())
    for row, entropy in entropies.items():
        if are_all_low or entropy < _LEAST_ENTROPY:
            yield Finding(
                row.position,
                "attention saturates",
                f"The attention after {row.name} saturates: its entropy "
                f"is {entropy:.1%} of the most it can be, so each query sees about one "
                f"key. Try smaller queries and keys, as {AUTO} gives.",
            )
