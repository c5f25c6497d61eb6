"""What an elementwise function does to Gaussian signals and to their gradients."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from jinit._schemes.gains import normal_quadrature

Function: TypeAlias = Callable[..., np.ndarray]
# What a kernel reads of f(x): all of it, f(x) less its mean, or f(x) - f(-x).
Reading: TypeAlias = Literal["whole", "centred", "mirrored"]

_SAMPLES = 2**14
_SIZES = [2 ** (-n / 4) for n in range(21)]
_MOST_GROWTH = 2  # of the gradient's mean square, over a whole stack


@functools.lru_cache(maxsize=16)
def _noise(number: int) -> np.ndarray:
    """The normal's quantiles, in an order that is the same for the same number."""
    if number:
        return np.random.RandomState(number).permutation(_noise(0))
    quantile = statistics.NormalDist().inv_cdf
    return np.array([quantile((n + 0.5) / _SAMPLES) for n in range(_SAMPLES)])


def _read(function: Function, reading: Reading, x: np.ndarray) -> np.ndarray:
    if reading == "mirrored":
        # A pair of inputs does the work of one.
        return np.asarray((function(x) - function(-x)) / 2**0.5)
    values = function(x)
    return values - normal_quadrature()[1] @ values if reading == "centred" else values


@functools.lru_cache(maxsize=1024)
def size_after(
    function: Function, sizes: tuple[float, ...], reading: Reading = "whole"
) -> float:
    """The root mean square of `function` of independent normals with these stds."""
    with np.errstate(all="ignore"):
        if len(sizes) == 1:
            points, weights = normal_quadrature()
            squares = _read(function, reading, sizes[0] * points) ** 2
            return float(np.sqrt(weights @ squares))
        values = function(*(size * _noise(n) for n, size in enumerate(sizes)))
        return float(np.sqrt(np.mean(values**2)))


def _growth(function: Function, reading: Reading, size: float) -> float:
    """The factor on a gradient's mean square, in a layer that keeps this size."""
    with np.errstate(all="ignore"):
        points, weights = normal_quadrature()
        values = _read(function, reading, size * points)
        slopes = np.gradient(values, points)
        return float(weights @ slopes**2 / (weights @ values**2))


@functools.lru_cache(maxsize=1024)
def critical_size(function: Function, reading: Reading, layers: int) -> float:
    """The largest size, up to 1, at which a stack keeps its gradient's size too.

    Most functions are nearly linear on a smaller signal. One that is not gets 1.
    """
    most = _MOST_GROWTH ** (1 / layers)
    return next((s for s in _SIZES if _growth(function, reading, s) <= most), 1.0)


def degree(function: Function, sizes: tuple[float, ...], reading: Reading) -> float:
    """The power of its input's size that a function's size grows as: 2 for a square."""
    small, large = (
        size_after(function, tuple(factor * size for size in sizes), reading)
        for factor in (1, 2)
    )
    return math.log2(large / small) if 0 < small <= large < math.inf else 1.0


@dataclasses.dataclass(frozen=True)
class Opened:
    """A gated unit, with a bias of 1 on the argument `gate`."""

    function: Function
    gate: int

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        return self.function(*(x + (n == self.gate) for n, x in enumerate(arrays)))


@dataclasses.dataclass(frozen=True)
class Ungated:
    """A gated unit as a function of its other argument, while `gate` is 0."""

    function: Function
    gate: int

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.function(*(x * (n != self.gate) for n in range(2)))


@functools.lru_cache(maxsize=1024)
def gate_of(function: Function) -> int:
    """Which of a product's two arguments is its gate: one that it is not linear in."""
    first, second = _noise(0), _noise(1)
    return int(not np.allclose(function(first, -second), -function(first, second)))


def is_product(function: Function) -> bool:
    """Whether a function of two is 0 at any gate if its other argument is: no sum."""
    return size_after(Ungated(function, 1 - gate_of(function)), (1.0,)) == 0


class Symmetry(NamedTuple):
    is_lifted: bool  # it isn't 0 at 0, as a sigmoid
    is_rectifier: bool  # it has an odd and an even part, as ReLU, GELU and ELU


@functools.lru_cache(maxsize=1024)
def symmetry_of(function: Function) -> Symmetry:
    spread = size_after(function, (1.0,), "centred")
    odd = size_after(function, (1.0,), "mirrored") / 2**0.5
    at_zero = float(function(np.zeros(1))[0])
    return Symmetry(abs(at_zero) > spread / 10, spread / 2 < odd < 0.9999 * spread)


@functools.lru_cache(maxsize=1024)
def slope_at_zero(function: Function) -> float:
    step = 1e-4
    below, above = function(np.array([-step, step]))
    return abs(float(above - below)) / (2 * step)
