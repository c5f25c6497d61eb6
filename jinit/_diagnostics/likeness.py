"""Findings in what ought to differ: units, features, tokens and attention's keys."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jinit._diagnostics.findings import AUTO, Finding
from jinit._diagnostics.passes import Pass
from jinit._diagnostics.rows import Row

_ROUNDING = 1e-4
LEAST_RANK = 2.0
_ENOUGH = 8  # rows or units, for a rank to mean something
LEAST_TOKEN_VARIATION = 0.01
# Trained models have single layers that look at one token, and others that don't.
LEAST_ENTROPY = 0.05
LEAST_ENTROPY_OF_ALL = 0.25


def _are_copies(sample: np.ndarray) -> np.ndarray:
    """For each pair of units, whether they hold the same values."""
    units = sample[:: max(len(sample) // 64, 1)].astype(float).T
    gaps = abs(units[:, None] - units[None]).max(-1)
    return np.asarray(gaps <= _ROUNDING * abs(units).max(-1))


def copies(rows: Sequence[Row]) -> Iterator[Finding]:
    """Units with the same output and the same gradient get the same updates."""
    for position, row in enumerate(rows):
        if row.source.use.kind != "kernel" or not row.is_trained or row.is_last:
            continue
        values = row.signal.sample
        is_alive = (values != 0).any(0)
        # A mere bias is no sign of equal weights.
        is_bias = row.is_zeroed or (len(values) > 1 and not row.signal.varies)
        if is_bias or is_alive.sum() < 4:
            continue
        same = _are_copies(values[:, is_alive])
        if same.sum() > len(same):
            same &= _are_copies(row.gradient.sample[:, is_alive])
        share = float(np.mean(same.sum(0) > 1))
        if share > 0.9:
            yield Finding(
                position,
                "copies",
                f"The units of {row.name} are copies of each other: {share:.0%} have "
                "another's output and gradient, so training can't part them. Draw the "
                f"weights at random, as {AUTO} does.",
                is_doubtful=same.mean() < 0.2,
            )


def _rank(sample: np.ndarray) -> float:
    """In how many directions the rows differ: the exponential of the entropy of the
    singular values, with each unit scaled alike. NaN if there are too few to tell."""
    sample = sample[:: max(len(sample) // 256, 1)].astype(float)
    if min(sample.shape) < _ENOUGH or not np.isfinite(sample).all():
        return math.nan
    varying = sample[:, np.ptp(sample, axis=0) > 0]
    if not varying.size:
        return math.nan
    scores = (varying - varying.mean(0)) / varying.std(0)
    singular = np.linalg.svd(scores, compute_uv=False)
    shares = singular[singular > 0] / singular.sum()
    return math.exp(-(shares * np.log(shares)).sum())


def _input_rank(array: Any) -> float:
    values = np.asarray(array)
    if values.ndim < 2 or not values.size or values.dtype.kind == "c":
        return math.nan
    matrix = values.reshape(len(values), -1)
    return _rank(matrix[:, :: matrix.shape[1] // 256 | 1])


def collapsed_features(run: Pass, inputs: Sequence[Any]) -> Iterator[Finding]:
    ranks = [_rank(each) for each in run.features or run.outputs]
    if not ranks or not all(rank < LEAST_RANK for rank in ranks):
        return
    body = [row for row in run.rows if not row.source.use.is_head]
    own = [_rank(row.signal.sample) for row in run.rows]
    before = np.nanmax([0, *own, *map(_input_rank, inputs)])
    # A narrow layer or a simple input leaves few directions by design.
    if before < 3 * LEAST_RANK or any(row.units < _ENOUGH for row in body):
        return
    position = next(
        (n for n, rank in enumerate(own) if rank < LEAST_RANK), len(own) - 1
    )
    yield Finding(
        position,
        "collapses",
        f"The features collapse at {run.rows[position].name}: in the end, examples "
        f"differ in only {max(ranks):.1f} directions, from {before:.0f}. Try {AUTO}.",
        # One direction may do for an output or two.
        is_doubtful=all(each.shape[-1] < 3 for each in run.outputs),
    )


def collapsed_tokens(rows: Sequence[Row]) -> Iterator[Finding]:
    variations = {
        n: math.sqrt(row.tokens) for n, row in enumerate(rows) if row.tokens is not None
    }
    if len(variations) < 2:
        return
    *_, before, last = variations.values()
    bound = 10 * LEAST_TOKEN_VARIATION
    # One attention alone may look at a context that is all padding.
    is_trend = before < bound or len(variations) == 2
    if last < bound < max(variations.values()) and is_trend:
        latest_apart = max(n for n, each in variations.items() if each >= bound)
        position = min(n for n in variations if n > latest_apart)
        yield Finding(
            position,
            "tokens collapse",
            f"The tokens collapse at {rows[position].name}: by the last attention they "
            f"differ by only {last:.1e} of their size. Try {AUTO}, and a skip "
            "connection around each attention.",
            is_doubtful=last > LEAST_TOKEN_VARIATION or before > bound,
        )


def saturated_attention(rows: Sequence[Row]) -> Iterator[Finding]:
    entropies = {
        n: row.entropy for n, row in enumerate(rows) if row.entropy is not None
    }
    are_all_low = all(each < LEAST_ENTROPY_OF_ALL for each in entropies.values())
    for position, entropy in entropies.items():
        if are_all_low or entropy < LEAST_ENTROPY:
            yield Finding(
                position,
                "attention saturates",
                f"The attention after {rows[position].name} saturates: its entropy is "
                f"{entropy:.1%} of the most it can be, so each query sees about one "
                f"key. Try smaller queries and keys, as {AUTO} gives.",
            )
