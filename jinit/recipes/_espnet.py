"""ESPnet's `initialize(model, method)`."""

import math

import numpy as np

from jinit._core.axes import Axes
from jinit._core.errors import Scalar, check_choice, check_flag
from jinit._core.geometry import Geometry
from jinit._core.scheme import Scheme
from jinit._params.param import Param, spec_of
from jinit._params.stock import GRU_GATES
from jinit._rules.selectors import where
from jinit._schemes.basic import constant, normal, ones, zeros
from jinit._schemes.scaling import variance_scaling
from jinit.compat._counting import stored_fans
from jinit.recipes._frameworks import forget_rule
from jinit.recipes._recipe import (
    BIASES,
    EMBEDDINGS,
    KERNELS,
    NORM_SCALES,
    Formula,
    Pairs,
    kernel_of,
    recipe,
)

_SCALINGS = {
    "xavier_uniform": (1.0, "fan_avg", "uniform"),
    "xavier_normal": (1.0, "fan_avg", "normal"),
    "kaiming_uniform": (2.0, "fan_in", "uniform"),
    "kaiming_normal": (2.0, "fan_in", "normal"),
    "chainer": (1.0, "fan_in", "normal"),
}
_METHODS = (*_SCALINGS, "normal")


def _matrix(part: Param, method: str) -> Scheme:
    if part.role == "other" and part.layer == "other":
        # No layer rearranges such a parameter, so it has PyTorch's shape already.
        fans = Axes(layout="torch").fans(Geometry(part.shape))
    else:
        fans = stored_fans(kernel_of(part))
    if 0 in fans:
        return zeros
    return variance_scaling(*_SCALINGS[method], fan_in=fans[0], fan_out=fans[1])


def _vector(part: Param) -> Scheme:
    return normal(max(math.prod(part.shape), 1) ** -0.5)


def _misplaced_forget_bias(part: Param, value: Scalar) -> Scheme:
    """ESPnet fills the second quarter of every cell's bias, as if it were an LSTM."""
    cell = spec_of(part).cell
    assert cell is not None
    gates = GRU_GATES if part.layer == "gru" else (part.gate,)
    total = len(gates) * cell.hidden
    place = gates.index(part.gate) * cell.hidden + np.arange(cell.hidden)
    is_filled = (total // 4 <= place) & (place < total // 2)
    return constant(is_filled * (value / cell.biases)) if is_filled.any() else zeros


def has_two_axes_or_more(part: Param) -> bool:
    return len(part.shape) >= 2


def is_vector(part: Param) -> bool:
    return len(part.shape) == 1


def is_layer_or_group_norm(part: Param) -> bool:
    return spec_of(part).norm in ("layer", "group")


@recipe()
def espnet(
    method: str, *, forget_bias: Scalar | None = None, quirks: bool = False
) -> Pairs:
    """ESPnet's initialization, with PyTorch's fans.

    Args:
        method: "xavier_uniform", "xavier_normal", "kaiming_uniform", "kaiming_normal"
            or "normal" (std 0.02) draws every matrix, zeroes biases, and resets
            embeddings to N(1) and LayerNorm and GroupNorm scales to 1. "chainer" draws
            N(1/√fan_in), also for other vectors, and sets the forget bias to 1.
        forget_bias: The effective LSTM forget bias. 2 gives ESPnet's multi-step LSTM.
        quirks: Also repeat two accidents of "chainer": norm scales from N(1/√n), and
            the forget value in the second quarter of a GRU's or plain RNN's bias.

    >>> layer = nnx.Linear(100, 200, rngs=nnx.Rngs(0))
    >>> plan = jinit.plan(layer, jinit.recipes.espnet("kaiming_normal"))
    >>> round(plan["kernel"][0].std, 4)
    0.1414
    """
    check_choice("method", method, _METHODS)
    check_flag("quirks", quirks)
    is_chainer = method == "chainer"
    if forget_bias is None and is_chainer:
        forget_bias = 1.0
    matrices = KERNELS | (where(role="other") & has_two_axes_or_more)
    draw = normal(0.02) if method == "normal" else Formula(method, _matrix, (method,))
    vector = Formula("N(1/√n)", _vector)
    rules: Pairs = [(EMBEDDINGS, normal(1.0)), (matrices, draw)]
    if forget_bias is not None:
        rules.append(forget_rule(forget_bias))
    if is_chainer and quirks:
        misplaced = Formula(
            f"{forget_bias} in the second quarter",
            _misplaced_forget_bias,
            (forget_bias,),
        )
        rules.append((where(role="bias", layer=("gru", "rnn")), misplaced))
    rules.append((BIASES, zeros))
    if not is_chainer:
        return [*rules, (NORM_SCALES & is_layer_or_group_norm, ones)]
    return [*rules, (NORM_SCALES, vector if quirks else ones), (is_vector, vector)]
