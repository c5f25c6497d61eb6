"""The defaults of PyTorch and Keras, and the forget bias that both leave to users.

These frameworks count fans from the shape in which they store a weight, which is not
always the true fan: they hold a cell's gates as one matrix, for example.
"""

import dataclasses
import math
from collections.abc import Mapping

from jinit._core.axes import Axes
from jinit._core.errors import Scalar, check_number
from jinit._core.geometry import Fans, Geometry
from jinit._core.scheme import Scheme
from jinit._params.param import Param
from jinit._rules.actions import PerParam, effective
from jinit._rules.selectors import Selector, where
from jinit._schemes.basic import constant, normal, uniform, zeros
from jinit._schemes.orthogonal import orthogonal
from jinit._schemes.presets import glorot_uniform
from jinit.compat import torch
from jinit.compat._counting import block_scale, stored_fans
from jinit.recipes._recipe import (
    BIASES,
    CELLS,
    DEFAULTS,
    EMBEDDINGS,
    KERNELS,
    Pairs,
    fans_of,
    recipe,
    whole_leaves,
    width_of,
    within_inverse_root,
)

_GATE_COUNTS = {"lstm": 4, "gru": 3}
# The PReLU layers of Linen, NNX and Equinox all use this name.
PRELU_SLOPES = where(path="**/negative_slope")


def fans_as_stored(part: Param, leaf: Param) -> Fans:
    """The fans of a part of `leaf`, from the shape that PyTorch and Keras store."""
    fans_of(part)  # raises if the axes are unknown
    # Projections that the model fuses are one matrix there too. Gates are always
    # fused there, however the model stores them, so each counts for all.
    matrix = part if part.gate else leaf
    axes = Axes(matrix.in_axis, matrix.out_axis, matrix.batch_axis)
    kernel = dataclasses.replace(
        axes.apply(Geometry(matrix.shape)),
        groups=part.groups,
        is_lookup=part.role == "embedding",
        transposed_stride=1 if part.layer == "conv_transpose" else None,
        fused_gates=_GATE_COUNTS.get(part.layer, 1),
    )
    return stored_fans(kernel)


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


def forget_rule(value: Scalar) -> tuple[Selector, PerParam]:
    """The pair that makes every LSTM's forget biases add up to `value`."""
    check_number("the forget bias", value)
    action = PerParam(effective, f"an effective {value}", (value,))
    return where(role="bias", layer="lstm", gate="forget"), action


@recipe()
def torch_default() -> Pairs:
    """What PyTorch's layers do when they are constructed, with PyTorch's fans.

    Dense and convolutional kernels and biases are U(±1/√fan_in), embeddings N(1), and
    everything in a recurrent cell U(±1/√hidden). Attention has Xavier-uniform q, k and
    v, as one matrix where their widths agree, and zero biases. A PReLU's slope is 0.25.

    Returns:
        The rules.

    Examples:
        >>> layer = nnx.Linear(100, 10, rngs=nnx.Rngs(0))
        >>> jinit.plan(layer, jinit.recipes.torch_default())["bias"][0].action
        uniform(low=-0.1, high=0.1)
    """
    biases = where(role="bias", layer=("dense", "conv", "conv_transpose", "attention"))
    return [
        (PRELU_SLOPES, constant(0.25)),
        (EMBEDDINGS, normal(1.0)),
        (CELLS, PerParam(_torch_cell, "U(±1/√hidden)")),
        (KERNELS & is_query_key_or_value, torch.xavier_uniform()),
        (KERNELS, torch.kaiming_uniform(a=math.sqrt(5))),
        (BIASES & is_in_stock_attention, zeros),
        (biases, PerParam(_torch_bias, "U(±1/√fan_in)")),
        *DEFAULTS,
    ]


def _torch_cell(part: Param) -> Scheme:
    """U(±1/√hidden), where hidden is the size of the cell's state."""
    # A hand-written cell may fuse gates in its outputs, but its inputs are the state.
    hidden = width_of(part) if part.stock_block else fans_of(part)[0]
    return within_inverse_root(hidden)


def _torch_bias(part: Param) -> Scheme:
    """U(±1/√fan_in). In a transposed convolution, PyTorch has the fans swapped."""
    fan_in, fan_out = fans_of(part)
    return within_inverse_root(fan_out if part.layer == "conv_transpose" else fan_in)


def is_in_stock_attention(part: Param) -> bool:
    """Whether PyTorch would use its `MultiheadAttention`, not plain linear layers."""
    return part.stock_block and part.layer == "attention"


def is_query_key_or_value(part: Param) -> bool:
    """Whether it is one of the input projections of a stock attention layer."""
    return is_in_stock_attention(part) and part.projection != "output"


@recipe()
def keras_default() -> Pairs:
    """What Keras's layers do when they are built.

    Kernels are Glorot-uniform with gates fused in the fan out, and embeddings
    U(±0.05). Each gate's recurrent kernel is orthogonal, at the variance of Keras's
    fused matrix. The forget bias is 1, and a PReLU's slope 0.

    Returns:
        The rules.

    Examples:
        >>> layer = nnx.Linear(100, 100, rngs=nnx.Rngs(0))
        >>> round(jinit.plan(layer, jinit.recipes.keras_default())["kernel"][0].std, 3)
        0.1
    """
    recurrent = PerParam(_keras_recurrent, "orthogonal, at 1/√gates")
    glorot = PerParam(_keras_kernel, "Glorot uniform, gates fused", survey=whole_leaves)
    return [
        (PRELU_SLOPES, zeros),
        (EMBEDDINGS, uniform(low=-0.05, high=0.05)),
        (where(role="recurrent_kernel"), recurrent),
        (KERNELS, glorot),
        forget_rule(1.0),
        *DEFAULTS,
    ]


def _keras_kernel(part: Param, leaves: Mapping[str, Param]) -> Scheme:
    """Glorot-uniform, with the fans that Keras counts."""
    fan_in, fan_out = fans_as_stored(part, leaves[part.path])
    if not fan_in or not fan_out:
        return zeros
    inputs_per_group = math.prod(part.shape[axis] for axis in part.in_axis or ())
    if part.layer == "conv" and part.groups > 1 and inputs_per_group == 1:
        # Keras stores a depthwise kernel as (*window, channels, multiplier).
        fan_in, fan_out = fan_in * part.groups, fan_out / part.groups
    return glorot_uniform(fan_in=fan_in, fan_out=fan_out)


def _keras_recurrent(part: Param) -> Scheme:
    """One orthogonal gate, with the variance of an orthogonal matrix of all gates."""
    rows, _ = fans_of(part)
    return orthogonal(
        block_scale(rows, width_of(part), _GATE_COUNTS.get(part.layer, 1))
    )
