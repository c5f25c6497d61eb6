"""Meters, which reduce an array to a few numbers so that it need not be kept.

A unit is one of a layer's output features. The device sums up each unit in two fused
passes over the array, and the host pools the units in float64.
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

_SAMPLED = 64  # rows, and as many units
_SHORT = 16  # rows that a CPU can reduce with vector instructions
_LARGE = 2**20  # values, from which running takes longer than compiling
_MASKED = -9000.0  # masks add -1e4 or less to a score

Meter: TypeAlias = Callable[[jax.Array], Any]
_ColumnReduction: TypeAlias = tuple[jax.Array, float, Callable[[Any, Any], Any]]


def _as_meter(measure: Meter) -> Meter:
    """Jits `measure`, so that it runs in float32 and accepts any sharding."""

    def run(array: jax.Array) -> Any:
        array = array.astype(np.float32)
        mesh = jax.typeof(array).sharding.mesh
        if AxisType.Explicit not in mesh.axis_types:
            return measure(array)
        replicated = NamedSharding(mesh, PartitionSpec())
        return auto_axes(measure, out_sharding=replicated)(array)

    return jax.jit(run)


def _reduce_columns(*reductions: _ColumnReduction) -> list[jax.Array]:
    """Reduces several matrices in one pass, each with its start and operation."""
    matrices, starts, operations = zip(*reductions, strict=True)

    def combine(left: Any, right: Any) -> tuple[Any, ...]:
        return tuple(op(a, b) for op, a, b in zip(operations, left, right, strict=True))

    starts = tuple(map(np.float32, starts))
    rows, units = matrices[0].shape
    if rows * units >= _LARGE:
        # A short reduction goes first, and leaves little for the slow one.
        parts = max(count for count in range(1, _SHORT + 1) if rows % count == 0)
        folded = tuple(matrix.reshape(parts, -1, units) for matrix in matrices)
        matrices = lax.reduce(folded, starts, combine, (0,))
    return list(lax.reduce(matrices, starts, combine, (0,)))


def _summary(matrix: jax.Array, limits: tuple[float, float]) -> jax.Array:
    """Seven numbers for each column, which `ArrayStats` reads.

    They are its lowest and highest value, the counts of non-finite and of saturated
    values, the sum and the sum of squares after mapping to ±1, and the number of rows.
    """
    is_finite = jnp.isfinite(matrix)
    is_saturated = (matrix < limits[0]) | (matrix > limits[1])
    low, high, nonfinite, saturated = _reduce_columns(
        (jnp.where(is_finite, matrix, np.inf), np.inf, lax.min),
        (jnp.where(is_finite, matrix, -np.inf), -np.inf, lax.max),
        ((~is_finite).astype(np.float32), 0, lax.add),
        (is_saturated.astype(np.float32), 0, lax.add),
    )
    # Squares leave float32's range long before the values do, so map those to ±1.
    middle, half = (high / 2 + low / 2)[None], (high / 2 - low / 2)[None]
    mapped = jnp.where(is_finite & (half > 0), (matrix - middle) / half, 0)
    sums = _reduce_columns((mapped, 0, lax.add), (mapped * mapped, 0, lax.add))
    rows = jnp.full_like(low, len(matrix))
    return jnp.stack([low, high, nonfinite, saturated, *sums, rows])


def _stride(size: int) -> int:
    """A step that shares no factor with `size`, so as to meet every position."""
    stride = max(size // _SAMPLED, 1)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


@functools.cache
def summarizer(
    unit_axis: int, limits: tuple[float, float] = (-np.inf, np.inf)
) -> Meter:
    """A meter that gives a summary of each unit, and a sample of the values.

    `ArrayStats` reads both. Values beyond `limits` count as saturated.
    """

    def summarize(array: jax.Array) -> tuple[jax.Array, jax.Array]:
        array = jnp.moveaxis(jnp.atleast_1d(array), unit_axis, -1)
        matrix = array.reshape(-1, array.shape[-1])
        strides = [_stride(size) for size in matrix.shape]
        sample = lax.slice(matrix, (0, 0), matrix.shape, strides)
        return _summary(matrix, limits), sample

    return _as_meter(summarize)


@functools.cache
def entropy_meter(key_axes: tuple[int, ...], base: float) -> Meter:
    """A meter for a softmax's entropy, and its maximum with and without the mask.

    The meter takes the exponents, to which `base` is raised.
    """

    def measure(exponents: jax.Array) -> list[jax.Array]:
        scores = exponents * math.log(base)
        is_visible = scores > _MASKED
        weights = jnp.exp(scores)
        total = weights.sum(key_axes)
        weighted = jnp.where(is_visible, weights * scores, 0).sum(key_axes)
        entropy = jnp.where(total > 0, jnp.log(total) - weighted / total, 0)
        most = jnp.log(is_visible.sum(key_axes, np.float32).clip(1))
        unmasked = math.log(scores.size / total.size)
        return [entropy.mean(), most.mean(), jnp.float32(unmasked)]

    return _as_meter(measure)


@functools.cache
def variance_meter(axes: tuple[int, ...]) -> Meter:
    """A meter for an array's variance along these axes, and its mean square."""
    return _as_meter(lambda array: [array.var(axes).mean(), jnp.square(array).mean()])


class ArrayStats:
    """What a summarizer has measured, pooled over the units and any steps of loops.

    Attributes:
        sample: About 64 rows of about 64 units, for each step.
        first_sample: That of the first step.
        ran: False in a branch that was not taken, and where no gradient can flow.
        mean, std: Of the finite values.
        varies: Whether any unit takes two values.
        highest, largest: Each unit's highest value, and its largest absolute value.
    """

    def __init__(self, summaries: np.ndarray, samples: np.ndarray) -> None:
        self.sample = samples.reshape(-1, samples.shape[-1])
        self.first_sample = self.sample[: samples.shape[-2]]
        summaries = summaries.astype(float).reshape(-1, *summaries.shape[-2:])
        has_run = summaries[:, -1, 0] > 0
        self.ran = bool(has_run.any())
        if self.ran:
            summaries = summaries[has_run]
        low, high, nonfinite, saturated, total, squares, rows = summaries.swapaxes(0, 1)
        self.size = int(rows.sum())
        self.nonfinite = int(nonfinite.sum())
        self.saturated = float(saturated.sum() / max(self.size, 1))
        self.highest = high.max(0)
        self.varies = bool((self.highest > low.min(0)).any())

        counts = rows.clip(1) - nonfinite
        low, high = np.where(counts > 0, [low, high], 0)
        self.largest = np.maximum(high, -low).max(0)
        self.mean = self.std = math.nan
        if counts.any():
            half, offset = (high - low) / 2, total / counts.clip(1)
            means = (high + low) / 2 + half * offset
            variances = half**2 * (squares / counts.clip(1) - offset**2).clip(0)
            # Measured from the first mean, a constant array has a std of exactly 0.
            shifts, weights = means - means.flat[0], counts / counts.sum()
            shift = np.vdot(weights, shifts)
            self.mean = float(means.flat[0] + shift)
            self.std = math.sqrt(np.vdot(weights, variances + (shifts - shift) ** 2))

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.std)
