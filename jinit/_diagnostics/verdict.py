"""Finding where a signal first goes wrong."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jinit._diagnostics.rows import Row

SIGNAL_RANGE = 100.0
GRADIENT_RANGE = 1e4
MOST_DEAD = 0.9
MOST_SATURATED = 0.5

_RESCALE = "or rescale the weights with jinit.lsuv."


class Problem(NamedTuple):
    position: int
    kind: str
    message: str


def _scheme_for(rows: Sequence[Row]) -> str:
    activations = {row.activation for row in rows}
    if "relu" in activations:
        return "jinit.he_normal(), which makes up for ReLU"
    if activations & {"tanh", "sigmoid"}:
        return (
            "jinit.orthogonal() at the scale sqrt(jinit.critical_point(activation, 0))"
        )
    return "jinit.lecun_normal(gain=jinit.gain(activation))"


def _signal(rows: Sequence[Row]) -> Iterator[Problem]:
    """Too large anywhere, or too small for good. A small residual branch is fine."""
    advice = f"Try {_scheme_for(rows)}, {_RESCALE}"
    first = next((row.std for row in rows if row.std > 0), 0.0)
    ceiling, floor, low_since = SIGNAL_RANGE * max(first, 1), first / SIGNAL_RANGE, None
    for position, row in enumerate(rows):
        if row.std > ceiling:
            yield Problem(
                position,
                "explodes",
                f"The signal explodes at {row.name}: its std is {row.std:.3g}, from "
                f"{first:.3g} at the first layer. {advice}",
            )
        if row.layer == "norm":
            floor = min(floor, 1 / SIGNAL_RANGE)
        is_low = row.std <= floor and not row.nonfinite
        low_since = (position if low_since is None else low_since) if is_low else None
    # One last layer may start at zero on purpose.
    if low_since is not None and low_since < len(rows) - 1:
        row = rows[low_since]
        yield Problem(
            low_since,
            "vanishes",
            f"The signal vanishes at {row.name}: its std is {row.std:.3g}, from "
            f"{first:.3g} at the first layer, and it never recovers. {advice}",
        )


def _units(rows: Sequence[Row]) -> Iterator[Problem]:
    for position, row in enumerate(rows):
        if row.nonfinite:
            cause = (
                "the input and this layer's weights"
                if not position
                else "this layer's weights and what feeds it"
            )
            yield Problem(
                position,
                "nonfinite",
                f"The signal turns NaN or infinite at {row.name}, in {row.nonfinite:,} "
                f"of {row.size:,} values. Check {cause}, or try a wider dtype.",
            )
        elif row.activation == "relu" and row.std and row.dead > MOST_DEAD:
            yield Problem(
                position,
                "dead",
                f"The signal vanishes after {row.name}: {row.dead:.0%} of its units are "
                "dead for the whole batch. Try zero biases and centred inputs.",
            )
        elif row.saturated > MOST_SATURATED and position < len(rows) - 1:
            yield Problem(
                position,
                "saturated",
                f"The {row.activation} after {row.name} saturates for {row.saturated:.0%} "
                f"of its inputs, so gradients vanish. Try {_scheme_for(rows)}, {_RESCALE}",
            )


def _gradient(rows: Sequence[Row]) -> Iterator[Problem]:
    """Against the last two layers, since either alone may be small on purpose."""
    if broken := [n for n, row in enumerate(rows) if row.grad_nonfinite]:
        yield Problem(
            broken[-1],
            "nonfinite",
            f"The gradient turns NaN or infinite on its way back to {rows[broken[-1]].name}. "
            "Check what follows it, and the loss, for a sqrt, a log or a division at 0.",
        )
        return
    # Norms, unlike stds, don't shrink just because a layer has more positions.
    norms = {
        n: row.grad_std * math.sqrt(row.size)
        for n, row in enumerate(rows)
        if row.grad_std
    }
    positions, sizes = list(norms), list(norms.values())
    if len(sizes) < 3:
        return
    small, large = sorted(sizes[-2:])
    vanished = list(
        itertools.takewhile(lambda n: norms[n] < small / GRADIENT_RANGE, positions)
    )
    exploded = list(
        itertools.takewhile(lambda n: norms[n] > large * GRADIENT_RANGE, positions)
    )
    for kind, found, advice in (
        ("vanishes", vanished, f"Try {_scheme_for(rows)} and zero biases, {_RESCALE}"),
        ("explodes", exploded, "Try residual connections whose branches start small."),
    ):
        if found:
            yield Problem(
                found[-1],
                kind,
                f"The gradient {kind} on its way back: at {rows[found[-1]].name} it is "
                f"{norms[found[-1]] / sizes[-1]:.1e} times that at the output. {advice}",
            )


def problems(rows: Sequence[Row]) -> list[Problem]:
    """The first problem of each kind. Those of the forward pass explain the others."""
    forward = sorted([*_signal(rows), *_units(rows)], key=lambda each: each.position)
    first_of_kind: dict[str, Problem] = {}
    for problem in forward or _gradient(rows):
        first_of_kind.setdefault(problem.kind, problem)
    return list(first_of_kind.values())
