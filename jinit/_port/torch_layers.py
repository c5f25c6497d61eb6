"""PyTorch's fused functions, written out in plain steps.

Each of these is one opaque call that takes several weights. Written out, it shows what
goes into each weight. A function returns `NotImplemented` for a call that it leaves be.
Each has the arguments of the function that it replaces in `WRITTEN_OUT` or `CELLS`.
The outputs that a port is checked against come from PyTorch's own functions.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.nn import functional

from jinit._port.formula import TensorFormula, concat
from jinit._port.recording import Recording


class WeightMerger(Protocol):
    """What a recurrent cell needs of the recorder."""

    graph: Recording  # whose `assumptions.cell_form` says how to write the cell out

    def merged(self, combine: Callable[..., TensorFormula], *weights: Any) -> Any:
        """A new weight, whose formula is `combine` of these weights' formulas."""


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return _affine(input @ weight.t(), None, bias)


def _addmm(input: Any, mat1: Any, mat2: Any, **factors: Any) -> Any:
    return NotImplemented if factors else mat1 @ mat2 + input


def _per_channel(vector: Any, spatial_rank: int) -> Any:
    """A vector in the shape that broadcasts over an image with its channels first."""
    return vector.reshape(-1, *[1] * spatial_rank)


def _convolution(
    function: Any, input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """The convolution `function`, with its bias added in a step of its own."""
    if bias is None:
        return NotImplemented
    image = function(input, weight, None, *args, **kwargs)
    return image + _per_channel(bias, weight.ndim - 2)


def _standardized(values: Any, axes: Sequence[int], eps: float) -> Any:
    """The values with a mean of 0 and a variance of 1 over these axes."""
    centered = values - values.mean(axes, keepdim=True)
    return centered * torch.rsqrt(centered.square().mean(axes, keepdim=True) + eps)


def _affine(values: Any, weight: Any, bias: Any) -> Any:
    """`values * weight + bias`, where either may be None."""
    if weight is not None:
        values = values * weight
    return values if bias is None else values + bias


def _channel_affine(image: Any, weight: Any, bias: Any) -> Any:
    """The same for vectors that act on the second axis."""
    if weight is not None:
        image = image * _per_channel(weight, image.ndim - 2)
    return image if bias is None else image + _per_channel(bias, image.ndim - 2)


def _layer_norm(
    input: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    axes = tuple(range(-len(shape), 0))
    return _affine(_standardized(input, axes, eps), weight, bias)


def _rms_norm(input: Any, shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if eps is None:
        eps = torch.finfo(input.dtype).eps
    mean_square = input.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    return _affine(input * torch.rsqrt(mean_square + eps), weight, None)


def _group_norm(
    input: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    grouped = _standardized(input.reshape(len(input), groups, -1), (2,), eps)
    return _channel_affine(grouped.reshape(input.shape), weight, bias)


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training:
        normed = _standardized(input, (0, *range(2, input.ndim)), eps)
    else:
        centered = input - _per_channel(running_mean, input.ndim - 2)
        normed = centered * torch.rsqrt(_per_channel(running_var, input.ndim - 2) + eps)
    return _channel_affine(normed, weight, bias)


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return _batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    normed = _standardized(input, tuple(range(2, input.ndim)), eps)
    return _channel_affine(normed, weight, bias)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    if scale is None:
        scale = query.shape[-1] ** -0.5
    logits = query @ key.transpose(-2, -1) * scale
    if is_causal:
        attn_mask = torch.ones(logits.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        logits = logits.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        logits = logits + attn_mask
    # PyTorch gives zeros for a query that may attend to nothing.
    return logits.softmax(-1).nan_to_num() @ value


# Recurrent cells. Each step takes a tuple of states, and returns the next one.


def _gates(merger: WeightMerger, input: Any, hidden: Any, weights: Any) -> Any:
    """What goes into the activations of an LSTM or a plain cell."""
    w_ih, w_hh, b_ih, b_hh = weights
    if merger.graph.assumptions.cell_form == "separate":
        return _linear(input, w_ih, b_ih) + _linear(hidden, w_hh, b_hh)
    if merger.graph.assumptions.cell_form == "joined":
        kernel = merger.merged(lambda *kernels: concat(kernels, 1), w_ih, w_hh)
        gates = _linear(torch.cat([input, hidden], -1), kernel)
    else:
        gates = _linear(input, w_ih) + _linear(hidden, w_hh)
    return (
        gates if b_ih is None else gates + merger.merged(TensorFormula.plus, b_ih, b_hh)
    )


def _lstm_step(merger: WeightMerger, input: Any, state: Any, weights: Any) -> Any:
    hidden, memory = state
    write, forget, new, read = _gates(merger, input, hidden, weights).chunk(4, -1)
    memory = forget.sigmoid() * memory + write.sigmoid() * new.tanh()
    return read.sigmoid() * memory.tanh(), memory


def _tanh_step(merger: WeightMerger, input: Any, state: Any, weights: Any) -> Any:
    return (_gates(merger, input, state[0], weights).tanh(),)


def _relu_step(merger: WeightMerger, input: Any, state: Any, weights: Any) -> Any:
    return (_gates(merger, input, state[0], weights).relu(),)


def _thirds(bias: TensorFormula, start: int, stop: int) -> TensorFormula:
    """The part of a GRU's bias for its gates from `start` to `stop`, of three."""
    size = bias.shape[0] // 3
    return bias.take(torch.arange(start * size, stop * size).numpy(), 0)


def _gru_input_bias(b_ih: TensorFormula, b_hh: TensorFormula) -> TensorFormula:
    """The input's bias, with the state's added for the reset and the update gate."""
    gates = _thirds(b_ih, 0, 2).plus(_thirds(b_hh, 0, 2))
    return concat([gates, _thirds(b_ih, 2, 3)], 0)


def _gru_step(merger: WeightMerger, input: Any, state: Any, weights: Any) -> Any:
    (hidden,), (w_ih, w_hh, b_ih, b_hh) = state, weights
    # The reset gate multiplies the last third of the state's bias, so that stays apart.
    new_bias = None
    if b_ih is not None and merger.graph.assumptions.cell_form != "separate":
        new_bias = merger.merged(lambda bias: _thirds(bias, 2, 3), b_hh)
        b_ih, b_hh = merger.merged(_gru_input_bias, b_ih, b_hh), None
    from_input = _linear(input, w_ih, b_ih).chunk(3, -1)
    from_state = _linear(hidden, w_hh, b_hh).chunk(3, -1)
    reset = (from_input[0] + from_state[0]).sigmoid()
    update = (from_input[1] + from_state[1]).sigmoid()
    new = (from_input[2] + reset * _affine(from_state[2], None, new_bias)).tanh()
    return ((1 - update) * new + update * hidden,)


def _cell(
    step: Any, merger: WeightMerger, input: Any, state: Any, *weights: Any
) -> Any:
    """One step of a cell, whose state may be a bare tensor."""
    if isinstance(state, torch.Tensor):
        return step(merger, input, (state,), weights)[0]
    return step(merger, input, state, weights)


def _recurrent(step: Any, merger: WeightMerger, *arguments: Any) -> Any:
    """A stack of recurrent layers, from the arguments of `torch.lstm` and its kin."""
    sequence, starts, weights, has_biases = arguments[:4]
    if not isinstance(has_biases, bool):  # a packed sequence
        return NotImplemented
    depth, _, _, is_bidirectional, batch_first = arguments[4:]
    directions = (1, -1) if is_bidirectional else (1,)
    count = 4 if has_biases else 2
    if len(weights) != count * depth * len(directions):  # an LSTM with a projection
        return NotImplemented
    if isinstance(starts, torch.Tensor):
        starts = (starts,)

    time_axis = 1 if batch_first else 0
    ends: list[Any] = []
    for _ in range(depth):
        sequences = []
        for direction in directions:
            number = len(ends)
            state = [start[number] for start in starts]
            cell = [*weights[number * count : (number + 1) * count], None, None][:4]
            outputs = []
            for input in sequence.unbind(time_axis)[::direction]:
                state = step(merger, input, state, cell)
                outputs.append(state[0])
            sequences.append(torch.stack(outputs[::direction], time_axis))
            ends.append(state)
        sequence = torch.cat(sequences, -1)
    return sequence, *map(torch.stack, zip(*ends, strict=True))


CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
WRITTEN_OUT: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    functional.group_norm: _group_norm,
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
    functional.scaled_dot_product_attention: _attention,
    **{
        function: functools.partial(_convolution, function)
        for function in CONVOLUTIONS + TRANSPOSED
    },
}
# These take a `WeightMerger` first.
CELLS: dict[Any, Callable[..., Any]] = {
    torch.lstm: functools.partial(_recurrent, _lstm_step),
    torch.gru: functools.partial(_recurrent, _gru_step),
    torch.rnn_tanh: functools.partial(_recurrent, _tanh_step),
    torch.rnn_relu: functools.partial(_recurrent, _relu_step),
    torch.lstm_cell: functools.partial(_cell, _lstm_step),
    torch.gru_cell: functools.partial(_cell, _gru_step),
    torch.rnn_tanh_cell: functools.partial(_cell, _tanh_step),
    torch.rnn_relu_cell: functools.partial(_cell, _relu_step),
}
