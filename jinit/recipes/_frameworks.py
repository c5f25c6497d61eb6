"""The defaults of PyTorch and Keras, and the forget bias that both leave to users."""

import math

from jinit._core.axes import fans
from jinit._core.errors import Scalar, check_number
from jinit._core.geometry import Fans
from jinit._core.scheme import Scheme
from jinit._params.param import Param, spec_of
from jinit._rules.actions import PerParam, effective
from jinit._rules.selectors import Selector, where
from jinit._schemes.basic import normal, uniform, zeros
from jinit._schemes.orthogonal import orthogonal
from jinit._schemes.presets import glorot_uniform
from jinit.compat import torch
from jinit.recipes._recipe import (
    BIASES,
    DEFAULTS,
    EMBEDDINGS,
    KERNELS,
    Pairs,
    fans_of,
    recipe,
    width_of,
    within_inverse_root,
)

_FUSED_GATES = {"lstm": 4, "gru": 3}


def stored_fans(part: Param) -> Fans:
    """A weight's fans, from the shape in which PyTorch and Keras store it."""
    fans_of(part)
    fan_in, fan_out = fans(part.shape, part.in_axis, part.out_axis, part.batch_axis)
    if part.role == "embedding":
        return fan_out, fan_in
    if part.layer == "conv_transpose":
        return fan_out // part.groups, fan_in * part.groups
    return fan_in, fan_out * _FUSED_GATES.get(part.layer, 1)


def forget_rule(value: Scalar) -> tuple[Selector, PerParam]:
    check_number("the forget bias", value)
    action = PerParam(effective, f"an effective {value}", (value,))
    return where(role="bias", layer="lstm", gate="forget"), action


@recipe(is_whole=False)
def forget_bias(value: Scalar = 1.0) -> Pairs:
    """Sets the effective forget bias of every LSTM, and nothing else.

    That is the sum of the cell's biases and of what it adds by itself, so a cell that
    adds 1 stores `value - 1`. Put it before another recipe to combine the two.

    Args:
        value: What the forget gate sees before its sigmoid, with no input.

    Returns:
        The rules.

    Examples:
        >>> cell = nnx.LSTMCell(2, 2, rngs=nnx.Rngs(0))
        >>> jinit.reinit(key, cell, jinit.recipes.forget_bias(2.0)).hf.bias[...]
        Array([2., 2.], dtype=float32)
    """
    return [forget_rule(value)]


def _torch_bias(part: Param) -> Scheme:
    fan_in, fan_out = fans_of(part)
    return within_inverse_root(fan_out if part.layer == "conv_transpose" else fan_in)


def _torch_cell(part: Param) -> Scheme:
    # A hand-written cell shows no gates, but its recurrent kernel reads the state.
    is_stock = spec_of(part).cell is not None
    return within_inverse_root(width_of(part) if is_stock else fans_of(part)[0])


def is_in_stock_attention(part: Param) -> bool:
    """In PyTorch, attention that is written by hand is made of plain linear layers."""
    return spec_of(part).projection is not None


def is_query_key_or_value(part: Param) -> bool:
    return is_in_stock_attention(part) and part.projection != "output"


@recipe()
def torch_default() -> Pairs:
    """What PyTorch's layers do when they are constructed, with PyTorch's fans.

    Dense and convolutional kernels and biases are U(±1/√fan_in), embeddings N(1), and
    everything in a recurrent cell U(±1/√hidden). Attention has Xavier-uniform q, k and
    v, as one matrix where their widths agree, and zero biases.

    Returns:
        The rules.

    Examples:
        >>> layer = nnx.Linear(100, 10, rngs=nnx.Rngs(0))
        >>> jinit.plan(layer, jinit.recipes.torch_default())["bias"][0].action
        uniform(low=-0.1, high=0.1)
    """
    linear = where(role="bias", layer=("dense", "conv", "conv_transpose", "attention"))
    return [
        (EMBEDDINGS, normal(1.0)),
        (where(layer=("lstm", "gru", "rnn")), PerParam(_torch_cell, "U(±1/√hidden)")),
        (KERNELS & is_query_key_or_value, torch.xavier_uniform()),
        (KERNELS, torch.kaiming_uniform(a=math.sqrt(5))),
        (BIASES & is_in_stock_attention, zeros),
        (linear, PerParam(_torch_bias, "U(±1/√fan_in)")),
        *DEFAULTS,
    ]


def _inputs(part: Param) -> int:
    return math.prod(part.shape[axis] for axis in part.in_axis or ())


def _keras_kernel(part: Param) -> Scheme:
    fan_in, fan_out = stored_fans(part)
    if part.layer == "conv" and part.groups > 1 and _inputs(part) == 1:
        # Keras stores a depthwise kernel as (*window, channels, multiplier).
        fan_in, fan_out = fan_in * part.groups, fan_out / part.groups
    return (
        glorot_uniform(fan_in=fan_in, fan_out=fan_out) if fan_in and fan_out else zeros
    )


def _keras_recurrent(part: Param) -> Scheme:
    rows, columns = max(fans_of(part)[0], 1), width_of(part)
    fused = columns * _FUSED_GATES.get(part.layer, 1)
    return orthogonal(math.sqrt(max(rows, columns) / max(rows, fused)))


@recipe()
def keras_default() -> Pairs:
    """What Keras's layers do when they are built.

    Kernels are Glorot-uniform with gates fused in the fan out, and embeddings
    U(±0.05). Each gate's recurrent kernel is orthogonal, at the variance of Keras's
    fused matrix. The forget bias is 1.

    Returns:
        The rules.

    Examples:
        >>> layer = nnx.Linear(100, 100, rngs=nnx.Rngs(0))
        >>> round(jinit.plan(layer, jinit.recipes.keras_default())["kernel"][0].std, 3)
        0.1
    """
    return [
        (EMBEDDINGS, uniform(low=-0.05, high=0.05)),
        (
            where(role="recurrent_kernel"),
            PerParam(_keras_recurrent, "orthogonal, at 1/√gates"),
        ),
        (KERNELS, PerParam(_keras_kernel, "Glorot uniform, gates fused")),
        forget_rule(1.0),
        *DEFAULTS,
    ]
