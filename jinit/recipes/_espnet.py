"""ESPnet's `initialize(model, method)`.

ESPnet goes by a parameter's rank and name rather than by its role. It draws everything
of two or more axes, zeroes what is named like a bias, and then resets embeddings and
some norms. The selectors here make the same choices.
"""

import math
from collections.abc import Mapping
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
from jinit.recipes._frameworks import fans_as_stored, forget_rule
from jinit.recipes._recipe import (
    EMBEDDINGS,
    KERNELS,
    NORM_SCALES,
    Pairs,
    recipe,
    whole_leaves,
    width_of,
)

# The arguments of `variance_scaling` for each method.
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
    if method == "chainer" and forget_bias is None:
        forget_bias = 1.0

    raw_parameters = where(role="other") & ~where(layer="lora")
    matrices = KERNELS | ((EMBEDDINGS | raw_parameters) & has_two_axes_or_more)
    by_fans = PerParam(_matrix, method, (method,), survey=whole_leaves)
    pairs: Pairs = [
        (EMBEDDINGS & is_a_layers_table, normal(1.0)),
        (matrices, normal(0.02) if method == "normal" else by_fans),
    ]
    if forget_bias is not None:
        pairs.append(forget_rule(forget_bias))
    if method != "chainer":
        return [
            *pairs,
            (is_zeroed, zeros),
            (NORM_SCALES & is_layer_or_group_norm, ones),
        ]

    if quirks:
        text = f"{forget_bias} in the second quarter"
        misplaced = PerParam(_misplaced_forget_bias, text, (forget_bias,))
        pairs.append((where(role="bias", layer=("gru", "rnn")), misplaced))
    vector = PerParam(_vector, "N(1/√n)")
    return [
        *pairs,
        (is_zeroed, zeros),
        (NORM_SCALES, vector if quirks else ones),
        (is_vector, vector),
    ]


def _matrix(part: Param, method: str, leaves: Mapping[str, Param]) -> Scheme:
    """The method's scheme for a weight, with the fans that PyTorch counts."""
    if part.layer == "token" or part.role == part.layer == "other":
        # No layer rearranges such a parameter, so it has PyTorch's shape already.
        fan_in, fan_out = fans(part.shape, layout="torch")
    else:
        fan_in, fan_out = fans_as_stored(part, leaves[part.path])
    if not fan_in or not fan_out:
        return zeros
    return variance_scaling(*_SCALINGS[method], fan_in=fan_in, fan_out=fan_out)


def _vector(part: Param) -> Scheme:
    """N(1/√n) for n entries. A scale is shifted by whatever the model adds to it."""
    size = max(math.prod(part.shape), 1)
    if part.role == "scale" and part.offset:
        return normal(size**-0.5, mean=-part.offset)
    return normal(size**-0.5)


def _misplaced_forget_bias(part: Param, value: Scalar) -> Scheme:
    """ESPnet fills the second quarter of every cell's bias, as if it were an LSTM.

    This gives one gate's share of that, with the gates in PyTorch's order.
    """
    gates = GRU_GATES if part.layer == "gru" else (part.gate,)
    width = width_of(part)
    fused_width = len(gates) * width
    positions = gates.index(part.gate) * width + np.arange(width)
    is_filled = (fused_width // 4 <= positions) & (positions < fused_width // 2)
    if not is_filled.any():
        return zeros
    return effective(part, np.where(is_filled, value, 0))


def has_two_axes_or_more(part: Param) -> bool:
    return len(part.shape) >= 2


def is_vector(part: Param) -> bool:
    return len(part.shape) == 1


def is_layer_or_group_norm(part: Param) -> bool:
    return part.norm in ("layer", "group")


def is_a_layers_table(part: Param) -> bool:
    """Whether an embedding layer holds it. A raw table is drawn like any matrix."""
    name = part.path.rpartition("/")[2]
    return name in ("embedding", "embeddings", "weight")


def is_zeroed(part: Param) -> bool:
    """Whether ESPnet zeroes it. It looks for ".bias": `bias_k`, but not `pos_bias`."""
    name = part.path.rpartition("/")[2]
    if name.startswith("bias"):
        return part.role == "bias" or is_vector(part)
    return part.role == "bias" and not name.endswith("bias")
