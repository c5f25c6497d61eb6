"""Checks of the sizes of the signal and of its gradient.

Heads and residual branches often start small or at zero on purpose. A fault differs
from those in that it compounds, so most checks look at streaks of layers in a row.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from jinit._diagnostics.findings import AUTO, Finding, advice_on_size, starts_with_norm
from jinit._diagnostics.runs import LayerRow, MeasuredRun

_LARGEST_SIGNAL = 100.0
_LARGEST_NORMALIZED_SIGNAL = 1e4
_SMALLEST_SIGNAL = 1e-5
_SIGNAL_RANGE = 100.0
_GRADIENT_RANGE = 1000.0
_MOST_DEAD = 0.9
_MOST_SATURATED = 0.75
_SMALLEST_FEATURES = 3e-4
_SMALLEST_STATE = 5e-3
_FAINT_GRADIENT = 1e-4  # of the largest at any step of a sequence
_SHORTEST_MEMORY = 16  # steps; behind a gate at one half, a gradient is faint after 13


def _streaks(
    sizes: Mapping[int, float], test: Callable[[float], bool]
) -> Iterator[tuple[list[int], float]]:
    """Each streak of layers whose sizes pass `test`: its positions, and max / min."""
    for passes, group in itertools.groupby(sizes.items(), lambda item: test(item[1])):
        if passes:
            streak = dict(group)
            yield list(streak), max(streak.values()) / min(streak.values())


def _magnitude(row: LayerRow) -> float:
    """The std of a layer's output, or its absolute value if it is one number."""
    return row.signal.std if row.signal.size > 1 else abs(row.signal.mean)


def _is_large(row: LayerRow, bound: float) -> bool:
    """Whether a layer's std exceeds `bound`, and not only through a few huge units."""
    signal = row.signal
    return signal.std > bound and float(np.median(abs(signal.sample))) > bound / 10


def _is_too_large(row: LayerRow) -> bool:
    """Whether a layer's output is large even for the norm that may follow it."""
    bound = _LARGEST_NORMALIZED_SIGNAL if row.layer.is_normalized else _LARGEST_SIGNAL
    return _is_large(row, bound)


def exploding_signal(run: MeasuredRun) -> Iterator[Finding]:
    """Finds layers with a huge output. If norms undo it, that is only a note."""
    is_harmless = not any(map(_is_too_large, run.rows))
    for position, row in enumerate(run.rows):
        if not _is_large(row, _LARGEST_SIGNAL):
            continue
        std = f"{row.signal.std:.3g}"
        if is_harmless:
            message = (
                f"The std at {row.name} is {std}. A norm undoes that, but the layer "
                "may learn slowly."
            )
            yield Finding(position, "explodes", message, is_doubtful=True)
        elif position or not starts_with_norm(run):
            if position:
                std += f", from {run.rows[0].signal.std:.3g} at the first layer"
            advice = advice_on_size(run, can_rescale=row.layer.use.kind == "kernel")
            message = f"The signal explodes at {row.name}: its std is {std}. {advice}"
            yield Finding(position, "explodes", message)


def vanishing_signal(run: MeasuredRun) -> Iterator[Finding]:
    """Finds streaks of layers whose outputs are tiny, and keep shrinking."""
    sizes = {row.position: _magnitude(row) for row in run.rows if _magnitude(row) > 0}
    first = next(iter(sizes.values()), 0.0)
    floor = max(min(first, 1) / _SIGNAL_RANGE, _SMALLEST_SIGNAL)
    for streak, spread in _streaks(sizes, lambda size: size < floor):
        fall = spread if sizes[streak[-1]] < sizes[streak[0]] else 1
        length = len(streak)
        if streak[-1] == max(sizes):
            compounds = length >= 5 or (length >= 3 and fall >= 1.5) or fall >= 100
        else:  # The signal recovers, as after a small branch.
            compounds = length >= 4 and fall >= 10
        if compounds:
            row = run.rows[streak[0]]
            yield Finding(
                streak[0],
                "vanishes",
                f"The signal vanishes at {row.name}: its std is {row.signal.std:.3g}, "
                f"from {first:.3g} at the first layer, and falls to "
                f"{min(sizes[position] for position in streak):.3g}. "
                f"{advice_on_size(run)}",
            )


def _can_open(tail: Sequence[LayerRow]) -> bool:
    """Whether last layers with constant outputs will pass a signal after some steps."""
    zeroed = [row for row in tail if row.is_zeroed]
    # One zero layer between a signal and a gradient moves, and opens the way.
    is_opening = bool(zeroed) and zeroed[-1].has_gradient
    if is_opening and (zeroed[-1] is tail[0] or zeroed[-1].is_norm):
        return True
    is_starved = any(not row.is_zeroed and not row.is_norm for row in tail)
    return not is_starved and (len(tail) <= 2 or tail[0].has_gradient)


def cut_off_signal(run: MeasuredRun) -> Iterator[Finding]:
    """Finds last layers that are all constant, and that training can't wake."""
    # Zero heads learn at once from features that have reached them.
    for features in run.at("features"):
        if features.varies or (len(features.sample) == 1 and features.sample.any()):
            return
    varying = [row for row in run.rows if _magnitude(row) and not row.is_zeroed]
    start = varying[-1].position + 1 if varying else 0
    tail = run.rows[start:]
    if not tail or ((start or len(tail) == 1) and _can_open(tail)):
        return
    row, advice = tail[0], advice_on_size(run, can_rescale=False)
    has_zero_input = not start and any(not stats.rms for stats in run.at("input"))
    if row.is_zeroed:
        cause = f"its weights are zero, and nothing gets past. {advice}"
    elif row.signal.mean and not has_zero_input:
        cause = f"all its units give {row.signal.mean:.3g} for every example. {advice}"
    else:
        cause = f"its input is zero. {advice if start else 'Pass a real batch.'}"
    yield Finding(start, "vanishes", f"The signal vanishes at {row.name}: {cause}")


def broken_units(run: MeasuredRun) -> Iterator[Finding]:
    """Finds layers whose units are NaN, dead or saturated."""
    for position, row in enumerate(run.rows):
        signal, activation = row.signal, row.layer.activation.kind
        if signal.nonfinite:
            source = "what feeds it" if position else "the input"
            yield Finding(
                position,
                "turns NaN",
                f"The signal turns NaN or infinite at {row.name}, in "
                f"{signal.nonfinite:,} of {signal.size:,} values. Check {source} and "
                "this layer's weights, or try a wider dtype.",
            )
        elif activation == "relu" and signal.std and row.dead > _MOST_DEAD:
            yield Finding(
                position,
                "vanishes",
                f"The signal vanishes after {row.name}: {row.dead:.0%} of its units "
                f"are dead for the whole batch. Try {AUTO}, with centred inputs.",
            )
        # With a small std it is a bias that saturates, as for a prior on rare classes.
        elif signal.saturated > 0.5 and signal.std > 2:
            yield Finding(
                position,
                "saturates",
                f"The {activation} after {row.name} saturates for "
                f"{signal.saturated:.0%} of its inputs, so gradients vanish. "
                f"{advice_on_size(run)}",
                is_doubtful=signal.saturated < _MOST_SATURATED,
            )


def nonfinite_loss(run: MeasuredRun) -> Iterator[Finding]:
    """Finds a loss that is NaN or infinite."""
    if not math.isfinite(run.loss):
        yield Finding(
            len(run.rows) - 1,
            "turns NaN",
            f"The signal turns NaN or infinite after {run.rows[-1].name}, the last "
            "layer. Check the model's final steps, and the loss, for a log, a sqrt or "
            "a division.",
        )


def nonfinite_gradient(run: MeasuredRun) -> Iterator[Finding]:
    """Finds layers whose gradient is NaN or infinite, from the last to the first."""
    for row in reversed(run.rows):
        if row.gradient.nonfinite:
            yield Finding(
                row.position,
                "gradient turns NaN",
                f"The gradient turns NaN or infinite on its way back to {row.name}. "
                "Check what follows it, and the loss, for a sqrt, a log or a division "
                "at 0.",
            )


def blocked_gradient(run: MeasuredRun) -> Iterator[Finding]:
    """Finds first layers that get no gradient at all."""
    # A layer behind stop_gradient is frozen on purpose, unless they all are.
    trained = [row for row in run.rows if row.gradient.ran] or run.rows
    blocked = list(itertools.takewhile(lambda row: not row.has_gradient, trained))
    if blocked and not any(
        row.is_zeroed for row in run.rows[blocked[-1].position + 1 :]
    ):
        yield Finding(
            blocked[-1].position,
            "gradient vanishes",
            f"The gradient vanishes on its way back: at {blocked[-1].name} it is "
            "exactly zero. Check what follows it for dead units, or for a step such as "
            "round or argmax.",
        )


def drifting_gradient(run: MeasuredRun) -> Iterator[Finding]:
    """Finds a gradient that shrinks or grows from layer to layer."""
    # Norms, unlike stds, don't shrink just because a layer has more positions.
    norms = {
        row.position: row.gradient.std * math.sqrt(row.gradient.size)
        for row in run.rows
        if row.gradient.std > 0
    }
    # Either of the last two layers may be small on purpose.
    last = list(norms.values())[-2:]
    tests = {
        "vanishes": lambda norm: norm < min(last) / _GRADIENT_RANGE,
        "explodes": lambda norm: norm > max(last) * _GRADIENT_RANGE,
    }
    advice = {
        "vanishes": advice_on_size(run),
        "explodes": f"Try {AUTO}, or residual connections whose branches start small.",
    }
    for verb, test in tests.items():
        for streak, spread in _streaks(norms, test):
            if len(streak) >= 3 and spread >= 30:
                far, near = streak[0], streak[-1]
                yield Finding(
                    near,
                    f"gradient {verb}",
                    f"The gradient {verb} on its way back: at {run.rows[near].name} it "
                    f"is {norms[near] / last[-1]:.1e} times that at the output, and at "
                    f"{run.rows[far].name} {norms[far] / last[-1]:.1e} times. "
                    f"{advice[verb]}",
                )


def faint_features(run: MeasuredRun, steps: float) -> Iterator[Finding]:
    """Finds heads that get too little to learn from, as behind shut gates.

    A head learns at a speed that goes with the square of its features' size. A short
    stack grows out of that, so the bound is stricter behind a recurrence of `steps`.
    """
    bound = _SMALLEST_STATE if steps > 1 else _SMALLEST_FEATURES
    if run.rows[0].layer.use.kind == "lookup":
        bound *= min(run.rows[0].signal.rms, 1)  # Tables start small on purpose.
    size = max((features.rms for features in run.at("features")), default=0.0)
    if 0 < size < bound:
        head = [row for row in run.rows if "features" in row.landmarks][-1]
        yield Finding(
            head.position,
            "vanishes",
            f"The signal vanishes before {head.name}: what that takes in has "
            f"a size of {size:.1e}. Check for gates that a bias shuts, and for a state "
            f"that fades over the steps. {advice_on_size(run, can_rescale=False)}",
        )


def short_memory(run: MeasuredRun, steps: float) -> Iterator[Finding]:
    """Finds that the gradient reaches only a few of a recurrence's `steps`."""
    row = run.rows[0]
    sizes = abs(row.gradient.sample).max(1)  # for a sample of the steps
    reached = np.count_nonzero(sizes > _FAINT_GRADIENT * sizes.max())
    # A step that is masked gets no gradient at all, on purpose.
    unmasked = np.count_nonzero(sizes)
    if steps > _SHORTEST_MEMORY and reached < unmasked / 2:
        memory = steps * int(reached) / len(sizes)
        yield Finding(
            0,
            "forgets",
            f"The gradient fades over the steps: at {row.name} it reaches only about "
            f"{memory:.0f} of {steps:.0f}, so the others teach nothing. "
            "Open the gates that keep the state, with a bias of about "
            f"{math.log(steps) - 1:.1f}.",
            is_doubtful=memory > min(_SHORTEST_MEMORY, steps / 3),
        )
