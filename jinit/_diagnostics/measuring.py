"""A few numbers for each unit of a layer, so that its activations can be dropped.

A unit is one of the layer's output features. The device makes two fused passes over an
array, which is quick to compile, and the host pools the units in float64.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec, auto_axes

BINS = 41
REACH = 4.0  # a histogram covers the mean ± this many stds
# Beyond these, the slope is under a fiftieth of its peak.
_SATURATION = {"tanh": 2.65, "sigmoid": 5.3}
_SAMPLED = 64  # rows, and as many units
_SHORT = 16  # rows
_LARGE = 2**20  # values, from which running takes longer than compiling
# Masks add -1e4 or less to a score.
_MASKED = -9000.0
# Scores of this size can fall that far below their largest with no mask.
LIKE_A_MASK = 1000.0

Measure: TypeAlias = Callable[[jax.Array], Any]


def _meter(measure: Measure) -> Measure:
    """Traced once for each type, and with whole results however `x` is sharded."""

    def run(x: jax.Array) -> Any:
        mesh = jax.typeof(x).sharding.mesh
        if AxisType.Explicit not in mesh.axis_types:
            return measure(x)
        return auto_axes(measure, out_sharding=NamedSharding(mesh, PartitionSpec()))(x)

    return jax.jit(run)


def _as_matrix(x: jax.Array, unit_axis: int) -> jax.Array:
    x = jnp.moveaxis(jnp.atleast_1d(x), unit_axis, -1)
    return x.astype(np.float32).reshape(-1, x.shape[-1])


def _over_rows(
    *reductions: tuple[jax.Array, float, Callable[[Any, Any], Any]],
) -> list[jax.Array]:
    arrays, starts, operations = zip(*reductions, strict=True)

    def combine(left: Any, right: Any) -> tuple[Any, ...]:
        return tuple(op(a, b) for op, a, b in zip(operations, left, right, strict=True))

    initial, (rows, units) = tuple(map(np.float32, starts)), arrays[0].shape
    if rows * units >= _LARGE:
        # A CPU vectorizes only a short reduction, so one goes first and leaves little.
        parts = max(n for n in range(1, _SHORT + 1) if rows % n == 0)
        folded = tuple(x.reshape(parts, -1, units) for x in arrays)
        arrays = lax.reduce(folded, initial, combine, (0,))
    return list(lax.reduce(arrays, initial, combine, (0,)))


def _summary(x: jax.Array, activation: str | None) -> jax.Array:
    """What `Pooled` reads of each unit. Sums are of values mapped from [low, high] to
    ±1, since squares leave float32's range long before the values do."""
    is_finite, limit = jnp.isfinite(x), _SATURATION.get(activation or "", np.inf)
    low, high, nonfinite, saturated = _over_rows(
        (jnp.where(is_finite, x, np.inf), np.inf, lax.min),
        (jnp.where(is_finite, x, -np.inf), -np.inf, lax.max),
        ((~is_finite).astype(np.float32), 0, lax.add),
        ((abs(x) > limit).astype(np.float32), 0, lax.add),
    )
    middle, half = (high / 2 + low / 2)[None], (high / 2 - low / 2)[None]
    unit = jnp.where(is_finite & (half > 0), (x - middle) / half, 0)
    sums = _over_rows((unit, 0, lax.add), (unit * unit, 0, lax.add))
    return jnp.stack([low, high, nonfinite, saturated, *sums, jnp.ones_like(low)])


def _stride(size: int) -> int:
    """A step that shares no factor with `size`, so as to meet every position."""
    stride = max(size // _SAMPLED, 1)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def _sample(x: jax.Array) -> jax.Array:
    return lax.slice(x, (0, 0), x.shape, [_stride(size) for size in x.shape])


@functools.cache
def summarizer(unit_axis: int, activation: str | None = None) -> Measure:
    """Gives an array's summary, and a sample of its rows and units."""

    def summarize(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        matrix = _as_matrix(x, unit_axis)
        return _summary(matrix, activation), _sample(matrix)

    return _meter(summarize)


@functools.cache
def sampler(unit_axis: int) -> Measure:
    return _meter(lambda x: _sample(_as_matrix(x, unit_axis)))


@_meter
def mean_square(x: jax.Array) -> jax.Array:
    return jnp.square(x.astype(np.float32)).mean()


@functools.cache
def entropy_meter(key_axes: tuple[int, ...]) -> Measure:
    """From a softmax's scores: its entropy, and the most with its mask and without."""

    def measure(scores: jax.Array) -> jax.Array:
        scores = scores.astype(np.float32)
        is_visible = scores > _MASKED
        weights = jnp.exp(scores)
        total = weights.sum(key_axes)
        weighted = jnp.where(is_visible, weights * scores, 0).sum(key_axes)
        entropy = jnp.where(total > 0, jnp.log(total) - weighted / total, 0)
        most = jnp.log(is_visible.sum(key_axes, np.float32).clip(1))
        unmasked = math.log(math.prod(scores.shape[axis] for axis in key_axes))
        return jnp.stack([entropy.mean(), most.mean(), np.float32(unmasked)])

    return _meter(measure)


@functools.cache
def variation_meter(axes: tuple[int, ...]) -> Measure:
    """An array's variance along these axes, and its mean square."""

    def measure(x: jax.Array) -> jax.Array:
        x = x.astype(np.float32)
        return jnp.stack([x.var(axes).mean(), mean_square(x)])

    return _meter(measure)


class Pooled:
    """Statistics over all units, and over any leading steps, of a summarizer's results.

    `size` is that of the array in one step.
    """

    def __init__(self, summaries: np.ndarray, sample: np.ndarray, size: int) -> None:
        summaries = summaries.astype(float).reshape(-1, *summaries.shape[-2:])
        sample = sample.reshape(-1, *sample.shape[-2:])
        self.sample = sample.reshape(-1, sample.shape[-1])
        # A tap reads zeros in a branch not taken, and where no gradient can flow.
        has_run = summaries[:, -1, 0] > 0
        self.ran = bool(has_run.any())
        if self.ran:
            summaries = summaries[has_run]
        low, high, nonfinite, saturated, total, squares, _ = summaries.swapaxes(0, 1)
        self.size = size * len(summaries)
        self.nonfinite = int(nonfinite.sum())
        self.saturated = float(saturated.sum() / self.size)
        self.varies = bool((high.max(0) > low.min(0)).any())
        self.highest = high.max(0)
        counts = size / low.shape[1] - nonfinite
        low, high = (np.where(counts > 0, each, 0) for each in (low, high))
        self.largest = np.maximum(high, -low).max(0)
        self.mean = self.std = math.nan
        if counts.any():
            half, offset = (high - low) / 2, total / counts.clip(1)
            means = (high + low) / 2 + half * offset
            variances = half**2 * (squares / counts.clip(1) - offset**2).clip(0)
            # From the first mean, so that a constant output has a std of exactly 0.
            shifts = means - means.flat[0]
            shift = np.average(shifts, weights=counts)
            self.mean = float(means.flat[0] + shift)
            self.std = math.sqrt(
                np.average(variances + (shifts - shift) ** 2, weights=counts)
            )

    def histogram(self) -> np.ndarray:
        scores = (self.sample.astype(float) - self.mean) / (self.std or 1)
        counts, _ = np.histogram(scores[np.isfinite(scores)], BINS, (-REACH, REACH))
        return counts / self.sample.size
