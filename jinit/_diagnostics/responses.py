"""Findings in how the output responds: to the input, and to a shake of the weights."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jinit._diagnostics.findings import AUTO, Finding
from jinit._diagnostics.passes import Pass, Passes
from jinit._diagnostics.variants import SHAKE

LEAST_RESPONSE = 0.003
LEAST_COSINE = 0.5
MOST_AMPLIFICATION = 2.0
MOST_LOSS = 15.0


def _finite(sample: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(sample), sample, 0).astype(float).ravel()


def _change(before: np.ndarray, after: np.ndarray) -> float:
    """How far a sample has moved, over its size."""
    if before.shape != after.shape:  # another branch of a cond was taken
        return math.inf
    a, b = _finite(before), _finite(after)
    size = np.linalg.norm(a)
    return float(np.linalg.norm(a - b) / size) if size else 0.0


def _largest_change(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> float:
    return max(map(_change, before, after), default=0.0)


def _cosine(before: np.ndarray, after: np.ndarray) -> float:
    a, b = _finite(before), _finite(after)
    sizes = np.linalg.norm(a) * np.linalg.norm(b)
    return float(a @ b / sizes) if sizes else 1.0


def _changes(before: Pass, after: Pass) -> Iterator[tuple[int, float, float]]:
    """For each row that ran in both: its position, its output's change, and the
    cosine of its gradients."""
    later = {row.source: row for row in after.rows}
    for position, row in enumerate(before.rows):
        if other := later.get(row.source):
            change = _change(row.signal.sample, other.signal.sample)
            yield position, change, _cosine(row.gradient.sample, other.gradient.sample)


def _ends(run: Pass) -> list[np.ndarray]:
    """A head may be small beside its bias on purpose, so its input counts too."""
    return run.outputs + (run.features or [run.rows[-1].signal.sample])


def ignored_input(passes: Passes) -> Iterator[Finding]:
    run, other = passes.started, passes.with_other_inputs
    if other is None and passes.inputs:
        message = (
            "The examples are all alike, which hides some faults. Pass a real batch."
        )
        yield Finding(0, "ignores input", message, is_doubtful=True)
    if other is None:
        return
    response = _largest_change(_ends(run), _ends(other))
    bound = 10 * LEAST_RESPONSE
    # A class token starts out almost alone, while the stream beside it holds the input.
    if response > bound or _largest_change(run.streams, other.streams) > bound:
        return
    heard = [n for n, change, _ in _changes(run, other) if change > bound]
    position = min(max(heard, default=-1) + 1, len(run.rows) - 1)
    yield Finding(
        position,
        "ignores input",
        f"The output {'ignores' if response < LEAST_RESPONSE else 'nearly ignores'} "
        f"the input, which fades at {run.rows[position].name}: another example changes "
        f"it by {response:.1e} of its size. Try {AUTO}, with inputs of about unit "
        "variance.",
        is_doubtful=response >= LEAST_RESPONSE,
    )


def chaos(passes: Passes) -> Iterator[Finding]:
    run, shaken = passes.started, passes.shaken
    changes = list(_changes(run, shaken))
    # The worst quarter, since a single layer's sample may be off.
    cosine = float(np.quantile([cosine for *_, cosine in changes] or [1], 0.25))
    # Each kernel adds a change of its own, and a steady network only passes those on.
    kernels = np.cumsum([row.layer != "norm" for row in run.rows]).clip(1)
    amplified = [
        position
        for position, change, _ in changes
        if change > MOST_AMPLIFICATION * SHAKE * math.sqrt(kernels[position])
    ]
    if cosine < LEAST_COSINE and amplified:
        # Norms and skip connections outgrow it: ResNet-50 with unit scales is chaotic.
        has_attention = any(row.entropy is not None for row in run.rows)
        is_mild = cosine > LEAST_COSINE / 2 or bool(run.streams)
        is_normalized = run.rows[amplified[0]].source.is_normalized
        yield Finding(
            amplified[0],
            "chaotic",
            f"The network is chaotic from {run.rows[amplified[0]].name} on: a "
            f"{SHAKE:.0%} shake of the weights grows there, and the gradient after it "
            f"has a cosine of only {cosine:.2f} with the one before. Try {AUTO}.",
            is_doubtful=is_normalized and is_mild and not has_attention,
        )


def large_loss(run: Pass) -> Iterator[Finding]:
    if run.blank_loss is None or not run.blank_loss > 0:
        return
    ratio = run.loss / run.blank_loss
    if MOST_LOSS / 5 < ratio < math.inf:
        heads = [n for n, row in enumerate(run.rows) if row.source.use.is_head]
        position = max(heads or [len(run.rows) - 1], key=lambda n: run.rows[n].std)
        yield Finding(
            position,
            "large loss",
            f"The first loss is {run.loss:.3g}, {ratio:.0f} times what an output of "
            f"zero would give, so the first steps go to shrinking "
            f"{run.rows[position].name}. Start that small, as {AUTO} does.",
            is_doubtful=ratio < MOST_LOSS,
        )
