"""What a check reports about a model, and the words that several reports share."""

from collections.abc import Sequence
from typing import NamedTuple

from jinit._diagnostics.runs import MeasuredRun

AUTO = "rules=jinit.recipes.auto()"
NOT_MEASURED = "Not measured, being unused or inside a while loop"


class Finding(NamedTuple):
    """A fault in a model, or a doubt about it."""

    position: int  # of the layer where it starts, in running order
    kind: str  # as the table flags it, such as "vanishes"
    message: str
    is_doubtful: bool = False  # then it is only a note


def starts_with_norm(run: MeasuredRun) -> bool:
    """Whether a norm follows the first layer, so the input's size doesn't matter."""
    return len(run.rows) > 1 and run.rows[1].is_norm


def advice_on_size(run: MeasuredRun, *, can_rescale: bool = True) -> str:
    """What to try where the signal or the gradient is too large or too small."""
    activations = {row.layer.activation.kind for row in run.rows}
    scheme = "jinit.lecun_normal(gain=jinit.gain(activation))"
    if "relu" in activations:
        scheme = "jinit.he_normal()"
    elif activations & {"tanh", "sigmoid"}:
        scheme = "jinit.orthogonal(jinit.critical_point(activation, 0) ** 0.5)"
    fixes = f"{AUTO}, or {scheme} with zero biases"
    if can_rescale:
        fixes += ", or jinit.lsuv"
    # Every scheme counts on an input of about unit size.
    for stats in run.at("input"):
        if (0 < stats.rms <= 1e-3 or stats.rms >= 10) and not starts_with_norm(run):
            return (
                f"Scale the input to unit variance: its size is {stats.rms:.3g}. If "
                f"that is not enough, try {fixes}."
            )
    return f"Try {fixes}."


def listed(names: Sequence[str], most: int = 8) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
