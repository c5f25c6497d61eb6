"""What PyTorch's layers compute, in NumPy. Inputs are one example, channels last."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from scipy.special import expit, softmax

from tests.checkpoints.helpers import tensors


@dataclasses.dataclass
class Layer:
    shapes: dict
    input_shape: tuple
    function: Callable  # of its tensors and an input
    in_torch: str

    @property
    def tensors(self):
        return tensors(self.shapes)

    @property
    def x(self):
        if "Embedding" in self.in_torch:
            return np.array([3, 0, 1])
        return tensors({"x": self.input_shape}, seed=1)["x"]

    @property
    def expected(self):
        return self.function(self.tensors, self.x)


def linear(t, x, prefix=""):
    return x @ t[f"{prefix}weight"].T + t[f"{prefix}bias"]


def conv(t, x, groups=1):
    windows = np.lib.stride_tricks.sliding_window_view(x, t["weight"].shape[2:], (0, 1))
    pairs = zip(
        np.split(windows, groups, 2), np.split(t["weight"], groups), strict=True
    )
    return (
        np.dstack([np.einsum("hwiab,oiab->hwo", *each) for each in pairs]) + t["bias"]
    )


def conv_transpose(t, x, groups=1):
    _, outputs, height, width = t["weight"].shape
    y = np.zeros(
        (2 * len(x) - 2 + height, 2 * x.shape[1] - 2 + width, groups * outputs)
    )
    for row, column in np.ndindex(x.shape[:2]):
        inputs, kernels = (
            np.split(x[row, column], groups),
            np.split(t["weight"], groups),
        )
        patches = [
            np.einsum("i,ioab->abo", *p) for p in zip(inputs, kernels, strict=True)
        ]
        y[2 * row : 2 * row + height, 2 * column : 2 * column + width] += np.dstack(
            patches
        )
    return y + t["bias"]


def layer_norm(t, x):
    normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return normal * t["weight"] + t["bias"]


def batch_norm(t, x):
    normal = (x - t["running_mean"]) / np.sqrt(t["running_var"] + 1e-5)
    return normal * t["weight"] + t["bias"]


def attention(t, x):
    q, k, v = linear(t, x, "in_proj_").reshape(len(x), 3, 2, -1).swapaxes(0, 1)
    weights = softmax(np.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5, -1)
    return linear(
        t, np.einsum("hqk,khd->qhd", weights, v).reshape(x.shape), "out_proj."
    )


def recurrent(kind, t, xs, suffix=""):
    """The states after each step."""
    w_ih, w_hh, b_ih, b_hh = (t[name + suffix] for name in cell(1, 1, 1))
    h = c = np.zeros(w_hh.shape[1])
    states = []
    for x in xs:
        a, b = w_ih @ x + b_ih, w_hh @ h + b_hh
        if kind == "lstm":
            i, f, g, o = np.split(a + b, 4)
            c = expit(f) * c + expit(i) * np.tanh(g)
            h = expit(o) * np.tanh(c)
        elif kind == "gru":
            r, z, _ = np.split(expit(a + b), 3)
            n = np.tanh(np.split(a, 3)[2] + r * np.split(b, 3)[2])
            h = (1 - z) * n + z * h
        else:
            h = np.tanh(a + b) if kind == "rnn" else np.maximum(a + b, 0)
        states.append(h)
    return np.array(states)


def two_ways_twice(t, x):
    for number in range(2):
        forward = recurrent("lstm", t, x, f"_l{number}")
        backward = recurrent("lstm", t, x[::-1], f"_l{number}_reverse")[::-1]
        x = np.hstack([forward, backward])
    return x


def cell(gates, inputs, hidden, suffix=""):
    size = gates * hidden
    shapes = {"weight_ih": (size, inputs), "weight_hh": (size, hidden)}
    shapes |= {"bias_ih": (size,), "bias_hh": (size,)}
    return {name + suffix: shape for name, shape in shapes.items()}


def weighted(*shape, bias=4):
    return {"weight": shape, "bias": (bias,)}


def rnn(kind, gates, suffix):
    function = functools.partial(recurrent, kind, suffix=suffix)
    name = kind.upper() + ("" if suffix else "Cell")
    return Layer(cell(gates, 4, 4, suffix), (3, 4), function, f"{name}(4, 4)")


# Sizes are equal wherever they can be, so that no shape gives a mistake away.
LAYERS = {
    "linear": Layer(weighted(4, 4), (4,), linear, "Linear(4, 4)"),
    "embedding": Layer(
        {"weight": (4, 4)}, (), lambda t, x: t["weight"][x], "Embedding(4, 4)"
    ),
    "conv": Layer(weighted(4, 4, 4, 4), (5, 5, 4), conv, "Conv2d(4, 4, 4)"),
    "grouped": Layer(
        weighted(4, 2, 2, 2),
        (3, 3, 4),
        functools.partial(conv, groups=2),
        "Conv2d(4, 4, 2, groups=2)",
    ),
    "transposed": Layer(
        weighted(4, 4, 4, 4), (2, 2, 4), conv_transpose, "ConvTranspose2d(4, 4, 4, 2)"
    ),
    "grouped transposed": Layer(
        weighted(4, 2, 4, 4),
        (2, 2, 4),
        functools.partial(conv_transpose, groups=2),
        "ConvTranspose2d(4, 4, 4, 2, groups=2)",
    ),
    "layer norm": Layer(weighted(4), (4,), layer_norm, "LayerNorm(4)"),
    "batch norm": Layer(
        {**weighted(4), "running_mean": (4,), "running_var": (4,)},
        (4,),
        batch_norm,
        "BatchNorm1d(4)",
    ),
    "attention": Layer(
        {"in_proj_weight": (12, 4), "in_proj_bias": (12,)}
        | {"out_proj.weight": (4, 4), "out_proj.bias": (4,)},
        (3, 4),
        attention,
        "MultiheadAttention(4, 2)",
    ),
    "lstm": rnn("lstm", 4, "_l0"),
    "lstm cell": rnn("lstm", 4, ""),
    "gru": rnn("gru", 3, "_l0"),
    "rnn": rnn("rnn", 1, "_l0"),
    "relu rnn": dataclasses.replace(
        rnn("relu", 1, "_l0"), in_torch="RNN(4, 4, nonlinearity='relu')"
    ),
    "deep lstm": Layer(
        {
            name: shape
            for suffix in ("_l0", "_l0_reverse", "_l1", "_l1_reverse")
            for name, shape in cell(4, 4, 2, suffix).items()
        },
        (3, 4),
        two_ways_twice,
        "LSTM(4, 2, 2, bidirectional=True)",
    ),
}
