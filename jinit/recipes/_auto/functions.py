"""What an elementwise function does to Gaussian signals and to their gradients."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from jinit._graph.curves import GRID, Curve
from jinit._params.context import Formula
from jinit._schemes.gains import normal_quadrature

Function: TypeAlias = Callable[..., np.ndarray]
# What a kernel keeps of f(x): all of it, f(x) less its mean, or f(x) - f(-x).
InputMode: TypeAlias = Literal["whole", "centred", "mirrored"]

_SAMPLES = 2**14
_LARGEST_SHARE = 0.1  # of a mean square, that one sample may have
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71)
_SIZES = [2 ** (-step / 4) for step in range(21)]
_MOST_GROWTH = 2  # of the gradient's mean square, over a whole stack
# A model's functions are tried on numbers that they were not made for.
_QUIETLY = np.errstate(all="ignore")


class Signal(NamedTuple):
    """How an array's entries are spread: by `quantiles` if given, or else normally."""

    mean: float
    std: float
    quantiles: tuple[float, ...] = ()

    @property
    def size(self) -> float:
        """The root mean square."""
        return math.hypot(self.mean, self.std)


def signal_of(quantiles: Sequence[float]) -> Signal | None:
    """The signal of a known array, or None if there are no quantiles."""
    if not quantiles:
        return None
    return Signal(float(np.mean(quantiles)), float(np.std(quantiles)), tuple(quantiles))


@functools.cache
def _ranks(number: int) -> np.ndarray:
    """An order of the samples. Any two orders fill the plane evenly."""
    turns = (np.arange(_SAMPLES) + 0.5) * math.sqrt(_PRIMES[number % len(_PRIMES)])
    return np.argsort(np.argsort(turns % 1))


@functools.cache
def _normal_quantiles() -> np.ndarray:
    quantile = statistics.NormalDist().inv_cdf
    values = np.array([quantile((rank + 0.5) / _SAMPLES) for rank in range(_SAMPLES)])
    return values / values.std()


def samples(signal: Signal, number: int) -> np.ndarray:
    """Values of a signal, which are independent of those with another `number`."""
    if signal.quantiles:
        positions = _ranks(number) * len(signal.quantiles) // _SAMPLES
        return np.asarray(np.take(signal.quantiles, positions))
    return np.asarray(signal.mean + signal.std * _normal_quantiles()[_ranks(number)])


@dataclasses.dataclass(frozen=True)
class Bound:
    """A formula with numbers for some of its arguments, and None for those it takes."""

    formula: Formula
    numbers: tuple[float | None, ...]
    divisors: tuple[float, ...] = ()  # if given, one for each argument that it takes

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        given = map(np.divide, arrays, self.divisors or [1] * len(arrays))
        arguments = [
            next(given) if number is None else number for number in self.numbers
        ]
        return np.asarray(self.formula(*arguments), float)


def _kept(function: Function, mode: InputMode, points: np.ndarray) -> np.ndarray:
    """What a kernel keeps of a function, at the quadrature's points times a size."""
    if mode == "mirrored":
        # A pair of inputs does the work of one.
        return np.asarray((function(points) - function(-points)) / 2**0.5)
    values = function(points)
    return values - normal_quadrature()[1] @ values if mode == "centred" else values


@functools.lru_cache(maxsize=1024)
@_QUIETLY
def signal_after(
    function: Function, signals: tuple[Signal, ...], mode: InputMode = "whole"
) -> Signal:
    """What a function makes of independent signals. NaN if a rare value decides it."""
    if len(signals) == 1 and not signals[0].quantiles:
        points, weights = normal_quadrature()
        values = _kept(function, mode, signals[0].mean + signals[0].std * points)
    else:
        arrays = [samples(signal, number) for number, signal in enumerate(signals)]
        values = np.ravel(function(*arrays))
        weights = np.full(len(values), 1 / len(values))
    mean = float(weights @ values)
    # A quotient whose divisor may be near 0 has no size: other samples give another.
    squares = weights * values**2
    if len(values) > 1 and squares.max() > _LARGEST_SHARE * squares.sum():
        return Signal(math.nan, math.nan)
    return Signal(mean, float(np.sqrt(weights @ (values - mean) ** 2)))


def size_after(
    function: Function, stds: Sequence[float], mode: InputMode = "whole"
) -> float:
    """The root mean square of a function of independent normals with these stds."""
    return signal_after(function, tuple(Signal(0.0, std) for std in stds), mode).size


def largest_of(signal: Signal, count: float) -> Signal:
    """The signal of the largest of `count` independent entries."""
    values = np.sort(samples(signal, 0))
    weights = np.diff(np.linspace(0, 1, _SAMPLES + 1) ** count)
    mean = float(weights @ values)
    return Signal(mean, float(np.sqrt(weights @ (values - mean) ** 2)))


@functools.lru_cache(maxsize=1024)
@_QUIETLY
def critical_size(function: Function, mode: InputMode, layers: int) -> float:
    """The largest size, up to 1, at which a stack keeps its gradient's size too.

    Most functions are nearly linear on a smaller signal. One that is not gets 1.
    """
    points, weights = normal_quadrature()
    for size in _SIZES:
        values = _kept(function, mode, size * points)
        slopes = np.gradient(values, points)
        # The factor on the gradient's mean square, in a layer that keeps this size.
        growth = weights @ slopes**2 / (weights @ values**2)
        if growth <= _MOST_GROWTH ** (1 / layers):
            return size
    return 1.0


def degree(function: Function, stds: Sequence[float], mode: InputMode) -> float:
    """The power of its input's size that a function's size grows as: 2 for a square."""
    small = size_after(function, stds, mode)
    large = size_after(function, [2 * std for std in stds], mode)
    return math.log2(large / small) if 0 < small <= large < math.inf else 1.0


def is_rectifier(kind: str) -> bool:
    """Whether a kind of curve is larger above 0 than below."""
    return kind in ("relu", "rectifier", "softplus")


@functools.lru_cache(maxsize=1024)
@_QUIETLY
def curve_of(function: Function) -> Curve:
    return Curve(function(GRID))


def is_lifted(function: Function) -> bool:
    """Whether a function is well away from 0 at 0, as a sigmoid is."""
    return abs(curve_of(function).at[0]) > size_after(function, [1.0], "centred") / 10


@dataclasses.dataclass(frozen=True)
class Opened:
    """A gated unit, with a bias of 1 on the argument `gate`."""

    function: Function
    gate: int

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        shifted = list(arrays)
        shifted[self.gate] = arrays[self.gate] + 1
        return self.function(*shifted)


@dataclasses.dataclass(frozen=True)
class Ungated:
    """A gated unit as a function of its other argument, while `gate` is 0."""

    function: Function
    gate: int

    def __call__(self, values: np.ndarray) -> np.ndarray:
        arrays = [values, values]
        arrays[self.gate] = np.zeros_like(values)
        return self.function(*arrays)


@functools.lru_cache(maxsize=1024)
@_QUIETLY
def gate_of(function: Function) -> int | None:
    """Which of two arguments is the gate, if a function is 0 wherever the other is."""
    first, second = (samples(Signal(0.0, 1.0), number) for number in (0, 1))
    is_odd_in_second = np.allclose(function(first, -second), -function(first, second))
    gate = 0 if is_odd_in_second else 1
    is_product = size_after(Ungated(function, 1 - gate), [1.0]) == 0
    return gate if is_product else None
