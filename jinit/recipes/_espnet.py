"""ESPnet's `initialize(model, method)`."""

import math
from typing import Literal, TypeAlias, get_args

import numpy as np

from jinit._core.axes import fans
from jinit._core.errors import Scalar, check_choice, check_flag
from jinit._core.scheme import Scheme
from jinit._params.param import Param
from jinit._params.stock import GRU_GATES
from jinit._rules.actions import PerParam, effective
from jinit._rules.selectors import where
from jinit._schemes.basic import normal, ones, zeros
from jinit._schemes.scaling import Distribution, Mode, variance_scaling
from jinit.recipes._frameworks import forget_rule, stored_fans
from jinit.recipes._recipe import (
    EMBEDDINGS,
    KERNELS,
    NORM_SCALES,
    Pairs,
    recipe,
    width_of,
)

_SCALINGS: dict[str, tuple[float, Mode, Distribution]] = {
    "xavier_uniform": (1.0, "fan_avg", "uniform"),
    "xavier_normal": (1.0, "fan_avg", "normal"),
    "kaiming_uniform": (2.0, "fan_in", "uniform"),
    "kaiming_normal": (2.0, "fan_in", "normal"),
    "chainer": (1.0, "fan_in", "normal"),
}
Method: TypeAlias = Literal[
    "xavier_uniform",
    "xavier_normal",
    "kaiming_uniform",
    "kaiming_normal",
    "chainer",
    "normal",
]


def _matrix(part: Param, method: str) -> Scheme:
    if part.layer == "token" or part.role == part.layer == "other":
        # No layer rearranges such a parameter, so it has PyTorch's shape already.
        fan_in, fan_out = fans(part.shape, layout="torch")
    else:
        fan_in, fan_out = stored_fans(part)
    if not fan_in or not fan_out:
        return zeros
    return variance_scaling(*_SCALINGS[method], fan_in=fan_in, fan_out=fan_out)


def _vector(part: Param) -> Scheme:
    mean = -part.offset if part.role == "scale" and part.offset else 0.0
    return normal(max(math.prod(part.shape), 1) ** -0.5, mean=mean)


def _misplaced_forget_bias(part: Param, value: Scalar) -> Scheme:
    """ESPnet fills the second quarter of every cell's bias, as if it were an LSTM."""
    gates, width = GRU_GATES if part.layer == "gru" else (part.gate,), width_of(part)
    total = len(gates) * width
    place = gates.index(part.gate) * width + np.arange(width)
    is_filled = (total // 4 <= place) & (place < total // 2)
    return effective(part, is_filled * value) if is_filled.any() else zeros


def has_two_axes_or_more(part: Param) -> bool:
    return len(part.shape) >= 2


def is_vector(part: Param) -> bool:
    return len(part.shape) == 1


def is_layer_or_group_norm(part: Param) -> bool:
    return part.norm in ("layer", "group")


def is_a_layers_table(part: Param) -> bool:
    """As opposed to a raw table of positions, which is drawn like any matrix."""
    return part.path.rpartition("/")[2] in ("embedding", "embeddings", "weight")


def is_zeroed(part: Param) -> bool:
    """ESPnet looks for ".bias" in the name, so it finds `bias_k` but not `pos_bias`."""
    name = part.path.rpartition("/")[2]
    if name.startswith("bias"):
        return part.role == "bias" or is_vector(part)
    return part.role == "bias" and not name.endswith("bias")


@recipe()
def espnet(
    method: Method, *, forget_bias: Scalar | None = None, quirks: bool = False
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

    Returns:
        The rules.

    Examples:
        >>> layer = nnx.Linear(100, 200, rngs=nnx.Rngs(0))
        >>> plan = jinit.plan(layer, jinit.recipes.espnet("kaiming_normal"))
        >>> round(plan["kernel"][0].std, 4)
        0.1414
    """
    check_choice("method", method, get_args(Method))
    check_flag("quirks", quirks)
    is_chainer = method == "chainer"
    if forget_bias is None and is_chainer:
        forget_bias = 1.0
    raw = where(role="other") & ~where(layer="lora")
    matrices = KERNELS | ((EMBEDDINGS | raw) & has_two_axes_or_more)
    draw = normal(0.02) if method == "normal" else PerParam(_matrix, method, (method,))
    vector = PerParam(_vector, "N(1/√n)")
    rules: Pairs = [(EMBEDDINGS & is_a_layers_table, normal(1.0)), (matrices, draw)]
    if forget_bias is not None:
        rules.append(forget_rule(forget_bias))
    if is_chainer and quirks:
        misplaced = PerParam(
            _misplaced_forget_bias,
            f"{forget_bias} in the second quarter",
            (forget_bias,),
        )
        rules.append((where(role="bias", layer=("gru", "rnn")), misplaced))
    rules.append((is_zeroed, zeros))
    if not is_chainer:
        return [*rules, (NORM_SCALES & is_layer_or_group_norm, ones)]
    return [*rules, (NORM_SCALES, vector if quirks else ones), (is_vector, vector)]
