"""A few numbers for each unit of a layer, so that its activations can be dropped.

A unit is a position along the last axis. The device makes two fused passes over an
array, which is quick to compile, and the host pools the units in float64.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FIELDS = ("low", "high", "nonfinite", "saturated", "total", "squares", "ran")
BINS = 41
REACH = 4.0  # a histogram covers the mean ± this many stds
# Beyond these, the slope is under a fiftieth of its peak.
_SATURATION = {"tanh": 2.65, "sigmoid": 5.3}
_SAMPLES = 2048


def units_of(shape: Sequence[int]) -> int:
    return shape[-1] if shape else 1


def _over_rows(
    *reductions: tuple[jax.Array, float, Callable[[Any, Any], Any]],
) -> list[jax.Array]:
    arrays, starts, operations = zip(*reductions, strict=True)

    def combine(left: Any, right: Any) -> tuple[Any, ...]:
        return tuple(op(a, b) for op, a, b in zip(operations, left, right, strict=True))

    return list(lax.reduce(arrays, tuple(map(np.float32, starts)), combine, (0,)))


def summarize(x: jax.Array, activation: str | None = None) -> jax.Array:
    """The FIELDS of each unit. Sums are of values mapped from [low, high] to ±1,
    since squares leave float32's range long before the values do."""
    x = x.astype(np.float32).reshape(-1, units_of(x.shape))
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


def observe(x: jax.Array, activation: str | None) -> tuple[jax.Array, jax.Array]:
    """An output's summary, and a sample of it for the histogram."""
    x = lax.stop_gradient(x)
    stride = max(x.size // _SAMPLES, 1)
    while math.gcd(stride, units_of(x.shape)) > 1:
        stride += 1
    return summarize(x, activation), x.ravel()[::stride].astype(np.float32)


@jax.custom_vjp
def tap(x: jax.Array, probe: jax.Array) -> jax.Array:
    """`x` itself. The gradient of `probe` is the summary of x's gradient."""
    return x


tap.defvjp(
    lambda x, probe: (x, None), lambda _, gradient: (gradient, summarize(gradient))
)


class Pooled:
    """Statistics over all units, and over any leading steps, of some summaries."""

    def __init__(self, summaries: np.ndarray, size: int) -> None:
        summaries = summaries.astype(float).reshape(-1, *summaries.shape[-2:])
        low, high, nonfinite, saturated, total, squares, ran = summaries.swapaxes(0, 1)
        # Where no gradient can flow, JAX skips the tap and leaves plain zeros.
        self.ran = bool(ran.any())
        self.size = size * len(summaries)
        self.nonfinite = int(nonfinite.sum())
        self.saturated = float(saturated.sum() / self.size)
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

    def histogram(self, sample: np.ndarray) -> np.ndarray:
        scores = (sample.astype(float) - self.mean) / (self.std or 1)
        counts, _ = np.histogram(scores[np.isfinite(scores)], BINS, (-REACH, REACH))
        return counts / sample.size
