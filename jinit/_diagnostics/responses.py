"""Checks of the output: how it responds to other inputs and weights, and its loss.

A run has a row of statistics for each layer. It also has some at landmarks, which
`run.at` gives: "stream" after each residual branch, and "scores" at each attention.
"""

import math
from collections.abc import Iterator

import numpy as np

from jinit._diagnostics import variants
from jinit._diagnostics.findings import AUTO, Finding
from jinit._diagnostics.measuring import ArrayStats
from jinit._diagnostics.runs import LayerRow, MeasuredRun, ModelRuns

_ALL_ALIKE = "The examples are all alike, which hides some faults. Pass a real batch."
_WEAK_RESPONSE = 0.03
_LEAST_RESPONSE = 0.003
_LEAST_COSINE = 0.5
_MOST_AMPLIFICATION = 2.0
_MOST_LOSS = 15.0


def _finite(stats: ArrayStats) -> np.ndarray:
    """The sample as a vector, with zeros for NaN and infinities."""
    return np.where(np.isfinite(stats.sample), stats.sample, 0).astype(float).ravel()


def _change(before: ArrayStats, after: ArrayStats) -> float:
    """How far an array has moved, over its size."""
    if before.sample.shape != after.sample.shape:  # another branch of a cond was taken
        return math.inf
    size = np.linalg.norm(_finite(before))
    return float(np.linalg.norm(_finite(before) - _finite(after)) / size) if size else 0


def _cosine(before: ArrayStats, after: ArrayStats) -> float:
    """The cosine of the angle between two arrays. 1 if either is zero."""
    first, second = _finite(before), _finite(after)
    sizes = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / sizes) if sizes else 1.0


def _paired_rows(
    before: MeasuredRun, after: MeasuredRun
) -> list[tuple[LayerRow, LayerRow]]:
    """The two rows of each layer that ran both times."""
    later = {row.layer: row for row in after.rows}
    return [(row, later[row.layer]) for row in before.rows if row.layer in later]


def _ends(run: MeasuredRun) -> list[ArrayStats]:
    """The outputs, and the heads' inputs, since a head may be small on purpose."""
    return run.outputs + (run.at("features") or [run.rows[-1].signal])


def _response(run: MeasuredRun, other: MeasuredRun) -> float:
    """How far another input has moved the outputs or the heads' inputs, at most."""
    return max(map(_change, _ends(run), _ends(other)))


def _response_without_biases(runs: ModelRuns) -> float:
    """How far another input would move them if every bias were zero."""
    arrays = variants.without_biases(runs.traced, runs.started_arrays)
    other_arrays = variants.with_other_inputs(runs.traced, arrays)
    return _response(runs.run(arrays), runs.run(other_arrays or arrays))


def ignored_input(runs: ModelRuns) -> Iterator[Finding]:
    """Finds that the output is nearly the same for other examples."""
    arrays = variants.with_other_inputs(runs.traced, runs.started_arrays)
    if arrays is None:
        if runs.traced.input_places:
            yield Finding(0, "ignores input", _ALL_ALIKE, is_doubtful=True)
        return
    run, other = runs.started, runs.run(arrays)
    response = _response(run, other)
    if response > _WEAK_RESPONSE:
        return
    # Pooling and class tokens weaken the response by design, and biases don't.
    is_drowned = _response_without_biases(runs) > 10 * response
    stream_changes = map(_change, run.at("stream")[-1:], other.at("stream")[-1:])
    if not is_drowned and max(stream_changes, default=0) > _WEAK_RESPONSE:
        return
    position = 0  # of the layer after the last that responds
    for row, other_row in _paired_rows(run, other):
        if _change(row.signal, other_row.signal) > _WEAK_RESPONSE:
            position = min(row.position + 1, len(run.rows) - 1)
    is_fault = is_drowned or response < _LEAST_RESPONSE
    cause = " The biases drown it." if is_drowned else ""
    yield Finding(
        position,
        "ignores input",
        f"The output {'ignores' if is_fault else 'nearly ignores'} the input, which "
        f"fades at {run.rows[position].name}: another example changes it by "
        f"{response:.1e} of its size.{cause} Try {AUTO}, with inputs of about unit "
        "variance.",
        is_doubtful=not is_fault,
    )


def chaos(runs: ModelRuns) -> Iterator[Finding]:
    """Finds that a slight shake of the weights grows, and gives another gradient."""
    run = runs.started
    # The most calls that a loop makes of one layer.
    steps = max(row.signal.size / row.layer.node.size for row in run.rows)
    shaken = runs.run(variants.shaken(runs.traced, runs.started_arrays, steps))
    cosines, amplified, kernels = [], [], 0
    for row, shaken_row in _paired_rows(run, shaken):
        cosines.append(_cosine(row.gradient, shaken_row.gradient))
        if not row.is_norm:
            kernels += 1
        # Each kernel adds a change of its own, and a steady network passes those on.
        steady_change = variants.SHAKE * math.sqrt(max(kernels, 1))
        if _change(row.signal, shaken_row.signal) > _MOST_AMPLIFICATION * steady_change:
            amplified.append(row)
    if not amplified:
        return
    # The worst quarter, since a single layer's sample may be off.
    cosine, row = float(np.quantile(cosines, 0.25)), amplified[0]
    if cosine < _LEAST_COSINE:
        # Norms and skip connections outgrow it: ResNet-50 with unit scales is chaotic.
        is_mild = cosine > _LEAST_COSINE / 2 or bool(run.at("stream"))
        yield Finding(
            row.position,
            "chaotic",
            f"The network is chaotic from {row.name} on: a {variants.SHAKE:.0%} shake "
            "of the weights grows there, and the gradient after it has a cosine of "
            f"only {cosine:.2f} with the one before. Try {AUTO}.",
            is_doubtful=row.layer.is_normalized and is_mild and not run.at("scores"),
        )


def large_loss(run: MeasuredRun) -> Iterator[Finding]:
    """Finds a first loss that is many times what an output of zero would give."""
    ratio = run.loss / run.blank_loss if run.blank_loss > 0 else 0
    if _MOST_LOSS / 5 < ratio < math.inf:
        heads = [row for row in run.rows if row.layer.use.is_head]
        head = max(heads, key=lambda row: row.signal.std, default=run.rows[-1])
        yield Finding(
            head.position,
            "large loss",
            f"The first loss is {run.loss:.3g}, {ratio:.0f} times what an output of "
            "zero would give, so the first steps go to shrinking "
            f"{head.name}. Start that small, as {AUTO} does.",
            is_doubtful=ratio < _MOST_LOSS,
        )
