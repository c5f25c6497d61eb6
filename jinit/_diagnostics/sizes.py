"""Findings in the sizes of the signal and of its gradient.

Heads and residual branches often start small or at zero on purpose. What tells a
fault from those is that it compounds, so most checks look at runs of layers.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from jinit._diagnostics.findings import AUTO, Finding
from jinit._diagnostics.passes import Pass
from jinit._diagnostics.rows import Row

LARGEST_SIGNAL = 100.0
LARGEST_NORMALIZED_SIGNAL = 1e4
SMALLEST_SIGNAL = 1e-5
SIGNAL_RANGE = 100.0
GRADIENT_RANGE = 1000.0
MOST_DEAD = 0.9
MOST_SATURATED = 0.75


def _advice(rows: Sequence[Row], *, can_rescale: bool = True) -> str:
    activations = {row.activation for row in rows}
    scheme = "jinit.lecun_normal(gain=jinit.gain(activation))"
    if "relu" in activations:
        scheme = "jinit.he_normal()"
    elif activations & {"tanh", "sigmoid"}:
        scheme = "jinit.orthogonal(jinit.critical_point(activation, 0) ** 0.5)"
    fixes = f"{AUTO}, or {scheme} with zero biases" + ", or jinit.lsuv" * can_rescale
    size = rows[0].input_size
    # Every scheme counts on an input of about unit size.
    if size and not 1e-3 < size < 10 and not _is_normalized_at_once(rows):
        return (
            f"Scale the input to unit variance: its size is {size:.3g}. If that is "
            f"not enough, try {fixes}."
        )
    return f"Try {fixes}."


def _is_normalized_at_once(rows: Sequence[Row]) -> bool:
    return len(rows) > 1 and rows[1].layer == "norm"


def _runs(
    sizes: Mapping[int, float], test: Callable[[float], bool]
) -> Iterator[tuple[list[int], float]]:
    """Each run of positions whose sizes pass, with its largest over its smallest."""
    for passes, group in itertools.groupby(
        sizes, lambda position: test(sizes[position])
    ):
        if passes:
            values = {position: sizes[position] for position in group}
            yield list(values), max(values.values()) / min(values.values())


def _magnitude(row: Row) -> float:
    return row.std if row.size > 1 else abs(row.mean)


def _is_large(row: Row, bound: float) -> bool:
    """Trained models have a few huge units, so most of the values must be large."""
    return row.std > bound and float(np.mean(abs(row.signal.sample) > bound / 10)) > 0.5


def _exploding(rows: Sequence[Row]) -> Iterator[Finding]:
    is_harmless = not any(
        _is_large(
            row,
            LARGEST_NORMALIZED_SIGNAL if row.source.is_normalized else LARGEST_SIGNAL,
        )
        for row in rows
    )
    for position, row in enumerate(rows):
        if not _is_large(row, LARGEST_SIGNAL):
            continue
        if is_harmless:
            yield Finding(
                position,
                "explodes",
                f"The std at {row.name} is {row.std:.3g}. A norm undoes that, but the "
                "layer may learn slowly.",
                is_doubtful=True,
            )
            continue
        found = f"The signal explodes at {row.name}: its std is {row.std:.3g}"
        if position:
            found += f", from {rows[0].std:.3g} at the first layer"
        elif _is_normalized_at_once(rows):
            continue
        advice = _advice(rows, can_rescale=row.source.use.kind == "kernel")
        yield Finding(position, "explodes", f"{found}. {advice}")


def _vanishing(rows: Sequence[Row]) -> Iterator[Finding]:
    sizes = {n: size for n, row in enumerate(rows) if (size := _magnitude(row)) > 0}
    first = next(iter(sizes.values()), 0.0)
    floor = max(min(first, 1) / SIGNAL_RANGE, SMALLEST_SIGNAL)
    for run, spread in _runs(sizes, lambda size: size < floor):
        is_falling = sizes[run[-1]] < sizes[run[0]]
        if run[-1] == max(sizes):
            compounds = len(run) >= 5 or (
                is_falling and spread >= (1.5 if len(run) > 2 else 100)
            )
        else:
            compounds = len(run) >= 4 and is_falling and spread >= 10
        if compounds:
            row = rows[run[0]]
            yield Finding(
                run[0],
                "vanishes",
                f"The signal vanishes at {row.name}: its std is {row.std:.3g}, from "
                f"{first:.3g} at the first layer, and falls to "
                f"{min(map(sizes.__getitem__, run)):.3g}. {_advice(rows)}",
            )


def _zeros(run: Pass) -> Iterator[Finding]:
    rows = run.rows
    # Zero heads learn at once from features that have reached them.
    if any(x.any() and (len(x) == 1 or (x != x[0]).any()) for x in run.features):
        return
    tail = list(
        itertools.takewhile(
            lambda row: row.is_zeroed or not _magnitude(row), rows[::-1]
        )
    )
    start = len(rows) - len(tail)
    is_starved = any(not row.is_zeroed and row.layer != "norm" for row in tail)
    is_chain = len(tail) > (2 if start else 1) and not tail[-1].has_gradient
    # One zero layer between a signal and a gradient moves, and opens the way.
    zeroed = [row for row in tail if row.is_zeroed]
    is_fed = (
        start > 0
        and bool(zeroed)
        and (zeroed[0] is tail[-1] or zeroed[0].layer == "norm")
    )
    if is_fed and zeroed[0].has_gradient:
        return
    if tail and (is_starved or is_chain):
        row = rows[start]
        advice = _advice(rows, can_rescale=False)
        if row.is_zeroed:
            cause = f"its weights are zero, and nothing gets past. {advice}"
        elif row.mean and row.input_size != 0:
            cause = f"all its units give {row.mean:.3g} for every example. {advice}"
        else:
            cause = "its input is zero. " + (advice if start else "Pass a real batch.")
        yield Finding(start, "vanishes", f"The signal vanishes at {row.name}: {cause}")


def _units(rows: Sequence[Row]) -> Iterator[Finding]:
    for position, row in enumerate(rows):
        if row.nonfinite:
            source = "what feeds it" if position else "the input"
            yield Finding(
                position,
                "turns NaN",
                f"The signal turns NaN or infinite at {row.name}, in {row.nonfinite:,} "
                f"of {row.size:,} values. Check {source} and this layer's weights, or "
                "try a wider dtype.",
            )
        elif row.activation == "relu" and row.std and row.dead > MOST_DEAD:
            yield Finding(
                position,
                "vanishes",
                f"The signal vanishes after {row.name}: "
                f"{row.dead:.0%} of its units are "
                f"dead for the whole batch. Try {AUTO}, with centred inputs.",
            )
        # With a small std it is a bias that saturates, as for a prior on rare classes.
        elif row.saturated > 0.5 and row.std > 2:
            yield Finding(
                position,
                "saturates",
                f"The {row.activation} after {row.name} saturates for "
                f"{row.saturated:.0%} of its inputs, so gradients vanish. "
                f"{_advice(rows)}",
                is_doubtful=row.saturated < MOST_SATURATED,
            )


def _broken_gradient(rows: Sequence[Row]) -> Iterator[Finding]:
    if broken := [n for n, row in enumerate(rows) if row.grad_nonfinite]:
        yield Finding(
            broken[-1],
            "gradient turns NaN",
            f"The gradient turns NaN or infinite on its way back to "
            f"{rows[broken[-1]].name}. Check what follows it, and the loss, for a "
            "sqrt, a log or a division at 0.",
        )


def _blocked_gradient(rows: Sequence[Row]) -> Iterator[Finding]:
    # A layer behind stop_gradient is frozen on purpose, unless they all are.
    trained = [n for n, row in enumerate(rows) if row.is_trained] or range(len(rows))
    blocked = list(itertools.takewhile(lambda n: not rows[n].has_gradient, trained))
    if blocked and not any(row.is_zeroed for row in rows[blocked[-1] + 1 :]):
        yield Finding(
            blocked[-1],
            "gradient vanishes",
            f"The gradient vanishes on its way back: at {rows[blocked[-1]].name} it is "
            "exactly zero. Check what follows it for dead units, or for a step such as "
            "round or argmax.",
        )


def _drifting_gradient(rows: Sequence[Row]) -> Iterator[Finding]:
    # Norms, unlike stds, don't shrink just because a layer has more positions.
    norms = {
        n: row.grad_std * math.sqrt(row.size)
        for n, row in enumerate(rows)
        if row.grad_std > 0
    }
    # Either of the last two layers may be small on purpose.
    last = list(norms.values())[-2:]
    for verb, test, advice in (
        ("vanishes", lambda norm: norm < min(last) / GRADIENT_RANGE, _advice(rows)),
        (
            "explodes",
            lambda norm: norm > max(last) * GRADIENT_RANGE,
            f"Try {AUTO}, or residual connections whose branches start small.",
        ),
    ):
        for run, spread in _runs(norms, test):
            if len(run) >= 3 and spread >= 30:
                yield Finding(
                    run[-1],
                    f"gradient {verb}",
                    f"The gradient {verb} on its way back: "
                    f"at {rows[run[-1]].name} it is "
                    f"{norms[run[-1]] / last[-1]:.1e} times that at the output, and at "
                    f"{rows[run[0]].name} {norms[run[0]] / last[-1]:.1e} "
                    f"times. {advice}",
                )


def of_the_signal(run: Pass) -> list[Finding]:
    rows = run.rows
    found = [*_units(rows), *_exploding(rows), *_vanishing(rows), *_zeros(run)]
    if all(each.is_doubtful for each in found) and not math.isfinite(run.loss):
        message = (
            f"The signal turns NaN or infinite after {rows[-1].name}, the last layer. "
            "Check the model's final steps, and the loss, for a log, "
            "a sqrt or a division."
        )
        return [Finding(len(rows) - 1, "turns NaN", message)]
    return sorted(found, key=lambda each: each.position)


def of_the_gradient(first: Pass, started: Pass) -> list[Finding]:
    """Zeros hide how the gradient will flow, which shows once they have moved."""
    broken = [
        *_broken_gradient(first.rows),
        *_broken_gradient(started.rows),
        *_blocked_gradient(started.rows),
    ]
    return broken or list(_drifting_gradient(started.rows))
