"""What an elementwise function does to Gaussian signals and to their gradients.

A *signal* is the distribution of an array's entries, and its *size* is their root mean
square. A function of one normal signal is integrated by quadrature. For several, it is
averaged over fixed quasi-random samples, so that the result is the same every time.
Results are cached, so the functions here compare equal by value.
"""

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

ArrayFunction: TypeAlias = Callable[..., np.ndarray]
# What a kernel keeps of f(x): all of it, f(x) less its mean, or f(x) - f(-x).
InputMode: TypeAlias = Literal["whole", "centred", "mirrored"]

_SAMPLES = 2**14
_LARGEST_SHARE = 0.1  # of the mean square, for any one sample
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71)
_CANDIDATE_SIZES = [2 ** (-step / 4) for step in range(21)]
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
    """The nth permutation of the samples. Any two, paired, cover a square evenly."""
    turns = (np.arange(_SAMPLES) + 0.5) * math.sqrt(_PRIMES[number % len(_PRIMES)])
    return np.argsort(np.argsort(turns % 1))


@functools.cache
def _normal_quantiles() -> np.ndarray:
    """Evenly spaced quantiles of a normal, with a std of exactly 1."""
    quantile = statistics.NormalDist().inv_cdf
    values = np.array([quantile((rank + 0.5) / _SAMPLES) for rank in range(_SAMPLES)])
    return values / values.std()


def _samples(signal: Signal, number: int) -> np.ndarray:
    """Values of a signal, which are independent of those with another `number`."""
    if signal.quantiles:
        positions = _ranks(number) * len(signal.quantiles) // _SAMPLES
        return np.asarray(np.take(signal.quantiles, positions))
    return np.asarray(signal.mean + signal.std * _normal_quantiles()[_ranks(number)])


@dataclasses.dataclass(frozen=True)
class PartialFunction:
    """A function with some of its arguments fixed.

    `PartialFunction(f, (2.0, None), (5.0,))` is `lambda x: f(2.0, x / 5.0)`.
    """

    function: ArrayFunction | Formula
    numbers: tuple[float | None, ...]  # None for each argument that stays open
    divisors: tuple[float, ...] = ()  # if given, one for each open argument

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        given = map(np.divide, arrays, self.divisors or [1] * len(arrays))
        arguments = [
            next(given) if number is None else number for number in self.numbers
        ]
        return np.asarray(self.function(*arguments), float)


def with_zero_at(function: ArrayFunction, argument: int) -> PartialFunction:
    """A function of two arguments, with the first (0) or the second (1) fixed at 0."""
    return PartialFunction(function, (None, 0.0) if argument else (0.0, None))


@functools.lru_cache(maxsize=1024)  # so that equal calls give equal functions
def with_bias_at(function: ArrayFunction, argument: int) -> ArrayFunction:
    """A function of two arguments, with 1 added to the first (0) or the second (1)."""
    if argument:
        return lambda first, second: function(first, second + 1)
    return lambda first, second: function(first + 1, second)


def _weighted_signal(values: np.ndarray, weights: np.ndarray) -> Signal:
    """The signal of values that have these probabilities."""
    # Not `@`: at this length BLAS wakes its threads, which costs more than the sum.
    mean = float(np.sum(weights * values))
    return Signal(mean, math.sqrt(np.sum(weights * (values - mean) ** 2)))


def _kept(function: ArrayFunction, mode: InputMode, points: np.ndarray) -> np.ndarray:
    """A function's values at scaled quadrature points, less what `mode` cancels."""
    if mode == "mirrored":
        # Two mirrored inputs give one difference, which halves the mean square.
        return np.asarray((function(points) - function(-points)) / 2**0.5)
    values = function(points)
    return values - normal_quadrature()[1] @ values if mode == "centred" else values


@functools.lru_cache(maxsize=1024)
@_QUIETLY
def signal_after(
    function: ArrayFunction, signals: tuple[Signal, ...], mode: InputMode = "whole"
) -> Signal:
    """A function's result on independent signals. NaN if rare values dominate it."""
    if len(signals) == 1 and not signals[0].quantiles:
        points, weights = normal_quadrature()
        values = _kept(function, mode, signals[0].mean + signals[0].std * points)
    else:
        arrays = [_samples(signal, number) for number, signal in enumerate(signals)]
        values = np.ravel(function(*arrays))
        weights = np.full(len(values), 1 / len(values))
    # A quotient whose divisor may be near 0 has no size: other samples give another.
    squares = weights * values**2
    if len(values) > 1 and squares.max() > _LARGEST_SHARE * squares.sum():
        return Signal(math.nan, math.nan)
    return _weighted_signal(values, weights)


def size_after(
    function: ArrayFunction, stds: Sequence[float], mode: InputMode = "whole"
) -> float:
    """The root mean square of a function of independent normals with these stds."""
    return signal_after(function, tuple(Signal(0.0, std) for std in stds), mode).size


def largest_of(signal: Signal, count: float) -> Signal:
    """The signal of the largest of `count` independent entries."""
    values = np.sort(_samples(signal, 0))
    weights = np.diff(np.linspace(0, 1, _SAMPLES + 1) ** count)
    return _weighted_signal(values, weights)


@functools.lru_cache(maxsize=1024)
@_QUIETLY
def critical_size(function: ArrayFunction, mode: InputMode, layers: int) -> float:
    """The largest input size, up to 1, at which so many layers keep gradients steady.

    Most functions are nearly linear on a smaller signal. One that is not gets 1.
    """
    points, weights = normal_quadrature()
    for size in _CANDIDATE_SIZES:
        values = _kept(function, mode, size * points)
        slopes = np.gradient(values, points)
        # The factor on the gradient's mean square, in a layer that keeps this size.
        growth = weights @ slopes**2 / (weights @ values**2)
        if growth <= _MOST_GROWTH ** (1 / layers):
            return size
    return 1.0


def degree(function: ArrayFunction, stds: Sequence[float], mode: InputMode) -> float:
    """The power of its input's size that a function's size grows as: 2 for a square."""
    small = size_after(function, stds, mode)
    large = size_after(function, [2 * std for std in stds], mode)
    return math.log2(large / small) if 0 < small <= large < math.inf else 1.0


@functools.lru_cache(maxsize=1024)
@_QUIETLY
def curve_of(function: ArrayFunction) -> Curve:
    """A function's values on a grid, which tell its kind, such as "relu"."""
    return Curve(function(GRID))


def is_lifted(function: ArrayFunction) -> bool:
    """Whether a function is well away from 0 at 0, as a sigmoid is."""
    return abs(curve_of(function).at[0]) > size_after(function, [1.0], "centred") / 10


@functools.lru_cache(maxsize=1024)
@_QUIETLY
def gate_of(function: ArrayFunction) -> int | None:
    """Which argument is the gate of a unit like silu(a) * b. None if it is no such."""
    first, second = (_samples(Signal(0.0, 1.0), number) for number in (0, 1))
    is_odd_in_second = np.allclose(function(first, -second), -function(first, second))
    gate = 0 if is_odd_in_second else 1
    is_product = size_after(with_zero_at(function, 1 - gate), [1.0]) == 0
    return gate if is_product else None
