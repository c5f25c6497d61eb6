"""The schemes of `torch.nn.init`, with their arguments and meaning."""

from jinit.compat.torch._plain import (
    constant,
    normal,
    ones,
    trunc_normal,
    uniform,
    zeros,
)
from jinit.compat.torch._scaled import (
    calculate_gain,
    kaiming_normal,
    kaiming_uniform,
    xavier_normal,
    xavier_uniform,
)
from jinit.compat.torch._structured import dirac, eye, orthogonal, sparse

__all__ = [
    "calculate_gain",
    "constant",
    "dirac",
    "eye",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "ones",
    "orthogonal",
    "sparse",
    "trunc_normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]
