"""The defaults of PyTorch and Keras, and the forget bias that both leave to users."""

import math

from jinit._core.errors import Scalar, check_number
from jinit._core.scheme import Scheme
from jinit._params.param import Param, spec_of
from jinit._rules.selectors import where
from jinit._schemes.basic import constant, normal, uniform, zeros
from jinit._schemes.orthogonal import orthogonal
from jinit._schemes.presets import glorot_uniform
from jinit.compat import torch
from jinit.compat._counting import fused_orthogonal_scale, stored_fans
from jinit.recipes._recipe import (
    DEFAULTS,
    EMBEDDINGS,
    KERNELS,
    Formula,
    Pairs,
    kernel_of,
    recipe,
)


def _effective_forget_bias(part: Param, value: Scalar) -> Scheme:
    cell = spec_of(part).cell
    assert cell is not None
    return constant((value - cell.forget_offset) / cell.biases)


def forget_rule(value: Scalar) -> tuple[object, object]:
    check_number("the forget bias", value)
    action = Formula(f"an effective {value}", _effective_forget_bias, (value,))
    return where(role="bias", layer="lstm", gate="forget"), action


@recipe()
def forget_bias(value: Scalar = 1.0) -> Pairs:
    """Sets the effective forget bias of every LSTM, and nothing else.

    That is the sum of the cell's biases and of what it adds by itself, so a cell that
    adds 1 stores `value - 1`. Put it before another recipe to combine the two.

    >>> cell = nnx.LSTMCell(2, 2, rngs=nnx.Rngs(0))
    >>> jinit.reinit(key, cell, jinit.recipes.forget_bias(2.0)).hf.bias[...]
    Array([2., 2.], dtype=float32)
    """
    return [forget_rule(value)]


def _within_inverse_root(size: float) -> Scheme:
    bound = size**-0.5 if size else 0.0
    return uniform(low=-bound, high=bound)


def _torch_bias(part: Param) -> Scheme:
    return _within_inverse_root(stored_fans(kernel_of(part))[0])


def _torch_cell(part: Param) -> Scheme:
    assert spec_of(part).cell is not None
    return _within_inverse_root(spec_of(part).cell.hidden)


def is_query_key_or_value(part: Param) -> bool:
    return spec_of(part).projection in ("query", "key", "value")


@recipe()
def torch_default() -> Pairs:
    """What PyTorch's layers do when they are constructed, with PyTorch's fans.

    Dense and convolutional kernels and biases are U(±1/√fan_in), embeddings N(1), and
    everything in a recurrent cell U(±1/√hidden). Attention has Xavier-uniform q, k and
    v, as one matrix where their widths agree, and zero biases.
    """
    linear = where(role="bias", layer=("dense", "conv", "conv_transpose"))
    return [
        (EMBEDDINGS, normal(1.0)),
        (where(layer=("lstm", "gru", "rnn")), Formula("U(±1/√hidden)", _torch_cell)),
        (KERNELS & is_query_key_or_value, torch.xavier_uniform()),
        (KERNELS, torch.kaiming_uniform(a=math.sqrt(5))),
        (linear, Formula("U(±1/√fan_in)", _torch_bias)),
        *DEFAULTS,
    ]


def _keras_kernel(part: Param) -> Scheme:
    fan_in, fan_out = stored_fans(kernel_of(part))
    return (
        glorot_uniform(fan_in=fan_in, fan_out=fan_out) if fan_in and fan_out else zeros
    )


def _keras_recurrent(part: Param) -> Scheme:
    kernel = kernel_of(part)
    return orthogonal(fused_orthogonal_scale(kernel, kernel.fused_gates))


@recipe()
def keras_default() -> Pairs:
    """What Keras's layers do when they are built.

    Kernels are Glorot-uniform with gates fused in the fan out, and embeddings
    U(±0.05). Each gate's recurrent kernel is orthogonal, at the variance of Keras's
    fused matrix. The forget bias is 1.
    """
    return [
        (EMBEDDINGS, uniform(low=-0.05, high=0.05)),
        (
            where(role="recurrent_kernel"),
            Formula("orthogonal, at 1/√gates", _keras_recurrent),
        ),
        (KERNELS, Formula("Glorot uniform, gates fused", _keras_kernel)),
        forget_rule(1.0),
        *DEFAULTS,
    ]
