"""The gain that makes up for an activation function."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, cast, get_args

import jax
import numpy as np
from jax.typing import ArrayLike

from jinit._core.errors import did_you_mean

ActivationName: TypeAlias = Literal[
    "celu", "elu", "gelu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh",
    "identity", "leaky_relu", "linear", "log_sigmoid", "mish", "relu", "relu6", "selu",
    "sigmoid", "silu", "soft_sign", "softplus", "sparse_plus", "sparse_sigmoid",
    "squareplus", "swish", "tanh",
]  # fmt: skip
Activation: TypeAlias = ActivationName | Callable[[jax.Array], ArrayLike]

_NAMES = get_args(ActivationName)


def as_activation(activation: Activation) -> Callable[[Any], Any]:
    """An activation as a function. A name is looked up in `jax.nn`."""
    if callable(activation):
        return activation
    name = str(activation).lower()
    if name == "linear":
        name = "identity"
    if name not in _NAMES:
        raise ValueError(
            f"{activation!r} is not an elementwise activation in jax.nn."
            f"{did_you_mean(name, _NAMES)} Any other works as a function."
        )
    return cast(Callable[[Any], Any], getattr(jax.nn, name))


@functools.cache
def normal_quadrature() -> tuple[np.ndarray, np.ndarray]:
    """Points and weights such that `weights @ f(points)` is E[f(z)] under N(0, 1).

    It cuts [-10, 10] into short panels, with 8 Gauss-Legendre points in each. A kink
    such as ReLU's then falls between two panels. Gauss-Hermite is poor on kinks.
    """
    nodes, weights = np.polynomial.legendre.leggauss(8)
    width = 1 / 16
    panel_starts = np.arange(-10, 10, width)
    points = np.add.outer(panel_starts, width * (nodes + 1) / 2).ravel()
    weights = np.resize(weights, points.shape) * np.exp(-(points**2) / 2)
    return points, weights / weights.sum()


def mean_square(function: Callable[[Any], Any], std: float = 1.0) -> float:
    """E[function(x)²] for x from N(0, std²)."""
    points, weights = normal_quadrature()
    with jax.ensure_compile_time_eval():
        values = np.asarray(function(jax.numpy.asarray(std * points)), float)
    if values.shape != points.shape:
        raise ValueError(
            f"The activation turned shape {points.shape} into {values.shape}. "
            "It must work element by element."
        )
    return float(weights @ values**2)


def gain(activation: Activation) -> float:
    """`1 / sqrt(E[activation(z)²])` for a standard normal z.

    Weights with a std of `gain / sqrt(fan_in)` keep pre-activations at unit
    variance.

    Args:
        activation: An elementwise function, or its name in `jax.nn`.

    Returns:
        The gain.

    Examples:
        >>> round(jinit.gain("relu"), 4), round(jinit.gain(jnp.tanh), 4)
        (1.4142, 1.5925)
    """
    second_moment = mean_square(as_activation(activation))
    if not 0 < second_moment < np.inf:
        raise ValueError(
            f"The mean square of {activation!r} is {second_moment}, so no gain can "
            "restore it. The activation must be finite, and not zero everywhere."
        )
    return float(second_moment**-0.5)
