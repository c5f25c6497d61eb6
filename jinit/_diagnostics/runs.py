"""Running a batch forward and back, and what is measured at each layer.

A *tap* measures one array while the model runs. Each layer's output has one, and so
have some *landmarks* beside the layers, such as a residual stream or an attention.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jinit._diagnostics import variants
from jinit._diagnostics.landmarks import LandmarkKind, Landmarks
from jinit._diagnostics.layers import LayerCall
from jinit._diagnostics.measuring import ArrayStats, summarizer
from jinit._diagnostics.model import TracedModel, is_float
from jinit._diagnostics.probing import Tap, TapReadings, evaluate, probes_for
from jinit._jax.pieces import jit_in_pieces
from jinit._schemes.basic import normal

_NOISE_SEED = 0x6A696E69  # not 0, which the user's input may well have come from
_LIKE_A_MASK = 1000.0  # scores of this size fall as far below their largest as a mask


@dataclasses.dataclass(frozen=True, eq=False)
class LayerRow:
    """What one run has measured at a layer, and at the landmarks beside it."""

    position: int  # among the rows of its run
    layer: LayerCall
    signal: ArrayStats
    gradient: ArrayStats
    is_last: bool
    is_zeroed: bool  # its kernel or scale is all zeros
    skip_factor: float  # on the stream, in the join of the branch that it ends
    landmarks: Mapping[LandmarkKind, Any]

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def is_norm(self) -> bool:
        return self.layer.param.layer == "norm"

    @property
    def has_gradient(self) -> bool:
        return bool(self.gradient.largest.any() or self.gradient.nonfinite)

    @property
    def dead(self) -> float:
        """The share of its units that a ReLU blocks, or else that get no gradient."""
        activation = self.layer.activation.kind
        if activation == "relu" and not self.signal.nonfinite:
            return float(np.mean(self.signal.highest <= 0))
        # Saturated units are counted apart, and the loss may ignore an output.
        if activation in ("relu", "tanh", "sigmoid") or self.is_last:
            return 0.0
        largest = self.gradient.largest
        return float(np.mean(largest < 1e-6 * largest.max()))

    def stats(self, kind: LandmarkKind) -> ArrayStats | None:
        """The statistics of this layer's landmark of a kind, or None if it has none."""
        return ArrayStats(*self.landmarks[kind]) if kind in self.landmarks else None

    @property
    def share(self) -> float | None:
        """Its residual branch's share of the mean squares of branch and stream."""
        skip, stream = self.stats("skip"), self.stats("stream")
        if not skip or not stream:
            return None
        skipped = self.skip_factor * skip.first_sample.astype(float)
        branch = float(np.sum((stream.first_sample - skipped) ** 2))
        return branch / (branch + float(np.sum(skipped**2))) if branch else 0.0

    @property
    def entropy(self) -> float | None:
        """The entropy of the attention that takes its queries, over the maximum."""
        scores = self.stats("scores")
        if not scores or "entropy" not in self.landmarks:
            return None
        entropy, masked, unmasked = map(np.sum, self.landmarks["entropy"])
        most = unmasked if scores.rms > _LIKE_A_MASK else masked
        return float(entropy / most) if most else 0.0


class MeasuredRun(NamedTuple):
    """One pass forward and back, with a row for each layer that ran."""

    rows: list[LayerRow]
    outputs: list[ArrayStats]
    loss: float
    blank_loss: float  # what outputs of zero would give

    def at(self, kind: LandmarkKind) -> list[ArrayStats]:
        """The statistics of all landmarks of one kind, in running order."""
        rows = [row for row in self.rows if kind in row.landmarks]
        return [ArrayStats(*row.landmarks[kind]) for row in rows]


def _noise_loss(outputs: Sequence[jax.Array]) -> jax.Array:
    """A loss whose gradient at the output is unit noise, whatever that output is."""
    total = jnp.zeros((), np.float32)
    for number, output in enumerate(outputs):
        key = jax.random.key(_NOISE_SEED + number)
        noise = normal(1.0)(key, output.shape, np.float32)
        # Infinities mask logits, so only NaN may spoil the sum.
        finite = jnp.where(jnp.isinf(output), 0, output)
        total += (finite.astype(np.float32) * noise).sum()
    return total


def _zeros_if_float(array: jax.Array) -> jax.Array:
    return jnp.zeros_like(array) if is_float(array) else array


class ModelRuns:
    """Runs one model, with its own arrays or changed ones. It compiles only once."""

    def __init__(self, traced: TracedModel) -> None:
        self.traced = traced
        self._landmarks = Landmarks(traced)
        taps = [layer.tap for layer in traced.layers]
        for landmark_taps in self._landmarks.taps.values():
            taps += landmark_taps.values()
        self._numbers = {tap: number for number, tap in enumerate(dict.fromkeys(taps))}
        self._program = jit_in_pieces(self.measure, traced.arrays)

    def measure(self, arrays: Sequence[Any]) -> Any:
        """One pass forward and back, as a function that can be traced."""
        traced, taps = self.traced, list(self._numbers)
        loss = traced.loss if traced.has_loss else _noise_loss

        def forward(probes: TapReadings) -> tuple[Any, Any]:
            outputs, readings = evaluate(traced.jaxpr, taps, arrays, probes)
            return loss(outputs), (outputs, readings)

        probes = probes_for(traced.jaxpr, taps)
        value, backward, (outputs, readings) = jax.vjp(forward, probes, has_aux=True)
        (gradients,) = backward(jnp.ones_like(value))
        floats = [output for output in outputs if is_float(output) and output.size]
        summaries = list(map(summarizer(-1), floats))
        blank_loss: Any = 0.0
        if traced.has_loss:
            blank_loss = loss(list(map(_zeros_if_float, outputs)))
        return readings, gradients, summaries, value, blank_loss

    def run(self, arrays: Sequence[Any]) -> MeasuredRun:
        """Measures the model with these arrays for its parameters and inputs."""
        results = jax.device_get(self._program(arrays))
        readings, gradients, summaries, loss, blank_loss = results

        def read(tap: Tap, direction: TapReadings = readings) -> list[Any]:
            return tap.own_steps(direction[self._numbers[tap]])

        rows: list[LayerRow] = []
        for layer, landmark_taps in self._landmarks.taps.items():
            signal = ArrayStats(*read(layer.tap))
            row = LayerRow(
                len(rows),
                layer,
                signal,
                gradient=ArrayStats(*read(layer.tap, gradients)),
                is_last=layer is self.traced.layers[-1],
                is_zeroed=not signal.varies and variants.is_zeroed(layer, arrays),
                skip_factor=self._landmarks.skip_factors.get(layer, 1.0),
                landmarks={kind: read(tap) for kind, tap in landmark_taps.items()},
            )
            if signal.ran:
                rows.append(row)
        outputs = [ArrayStats(*summary) for summary in summaries]
        return MeasuredRun(rows, outputs, float(loss), float(blank_loss))

    @functools.cached_property
    def first(self) -> MeasuredRun:
        """The run of the model as it was given."""
        return self.run(self.traced.arrays)

    @functools.cached_property
    def started_arrays(self) -> Sequence[Any]:
        """The arrays as they will be once the weights that start at zero have moved."""
        zeroed = [row.layer for row in self.first.rows if row.is_zeroed]
        return variants.started(self.traced, zeroed)

    @functools.cached_property
    def started(self) -> MeasuredRun:
        """The run with `started_arrays`."""
        is_same = self.started_arrays is self.traced.arrays
        return self.first if is_same else self.run(self.started_arrays)
