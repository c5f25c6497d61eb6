"""One compiled program that runs a batch forward and back, and measures it."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinit._diagnostics import variants
from jinit._diagnostics.landmarks import Kind, find_landmarks
from jinit._diagnostics.layers import Layer
from jinit._diagnostics.measuring import LIKE_A_MASK, sampler
from jinit._diagnostics.model import TracedModel, is_float
from jinit._diagnostics.probing import Readings, evaluate, probes_for
from jinit._diagnostics.rows import Row, pooled, tap_of
from jinit._schemes.basic import normal


def _projection(outputs: Sequence[jax.Array]) -> jax.Array:
    """A loss whose gradient at the output is unit noise, whatever that output is."""
    total = jnp.zeros((), np.float32)
    for number, leaf in enumerate(outputs):
        # Not key(0), which the user's input may well have come from.
        noise = normal(1.0)(jax.random.key(0x6A696E69 + number), leaf.shape, np.float32)
        # Infinities mask logits, so only NaN may spoil the sum.
        total += (jnp.where(jnp.isinf(leaf), 0, leaf).astype(np.float32) * noise).sum()
    return total


@dataclasses.dataclass(frozen=True)
class Pass:
    """One run. `features`, `streams` and `outputs` hold samples of rows and units."""

    rows: list[Row]
    loss: float
    blank_loss: float | None  # what outputs of zero would give, under the user's loss
    features: list[np.ndarray]  # what the heads take in
    streams: list[np.ndarray]  # the last residual stream, if there is one
    outputs: list[np.ndarray]


def _ratio(readings: Sequence[np.ndarray]) -> float | None:
    """The first of each pair of numbers over the second, all pairs pooled."""
    if not readings:
        return None
    pairs = np.concatenate([each.reshape(-1, 2) for each in readings])
    part, whole = pairs.sum(0, float)
    return None if whole == 0 else float(part / whole)


def _beside(readings: dict[Kind, list[np.ndarray]]) -> dict[str, Any]:
    """A row's fields for the stream that it joins and the attention that it feeds."""
    fields = {"tokens": _ratio(readings["tokens"])}
    if readings["entropy"]:
        is_wide = any(each.max() > LIKE_A_MASK**2 for each in readings["scores"])
        pairs = [each[..., [0, 2 if is_wide else 1]] for each in readings["entropy"]]
        fields["entropy"] = _ratio(pairs) or 0.0
    if readings["input"]:
        fields["input_size"] = math.sqrt(readings["input"][0].mean())
    if readings["stream"]:
        skip, branch, stream = (
            float(readings[kind][-1].mean()) for kind in ("skip", "branch", "stream")
        )
        fields["stream"] = math.sqrt(stream)
        fields["share"] = branch / (skip + branch) if branch else 0.0
    return fields


class Passes:
    """Runs of one model: as it is, and on demand with its arrays changed."""

    def __init__(self, traced: TracedModel, has_loss: bool) -> None:
        self._traced, self._has_loss = traced, has_loss
        self._landmarks = find_landmarks(traced)
        taps = [*map(tap_of, traced.layers), *(each.tap for each in self._landmarks)]
        self._taps = {tap: number for number, tap in enumerate(dict.fromkeys(taps))}
        self.program = jax.jit(self._measure)

    def _measure(self, arrays: Sequence[Any]) -> Any:
        jaxpr, taps = self._traced.jaxpr, list(self._taps)
        loss = self._traced.loss if self._has_loss else _projection

        def run(probes: Readings) -> tuple[Any, Any]:
            outputs, readings = evaluate(jaxpr, taps, arrays, probes)
            fixed = jax.lax.stop_gradient(outputs)
            samples = [sampler(-1)(x) for x in fixed if is_float(x) and x.size]
            zeros = [jnp.zeros_like(x) if is_float(x) else x for x in fixed]
            blank_loss = loss(zeros) if self._has_loss else None
            return loss(outputs), (readings, samples, blank_loss)

        return jax.value_and_grad(run, has_aux=True)(probes_for(jaxpr, taps))

    def run(self, arrays: Sequence[Any]) -> Pass:
        results, backward = jax.device_get(self.program(list(arrays)))
        loss, (forward, outputs, blank_loss) = results
        beside: dict[Layer, dict[Kind, list[np.ndarray]]] = {
            layer: defaultdict(list) for layer in self._traced.layers
        }
        for each in self._landmarks:
            reading = forward[self._taps[each.tap]][each.steps]
            beside[each.layer][each.kind].append(reading)
        rows = []
        for layer, readings in beside.items():
            number = self._taps[tap_of(layer)]
            if (signal := pooled(layer, forward[number])).ran:
                row = Row(
                    layer,
                    signal,
                    pooled(layer, backward[number]),
                    is_last=layer is self._traced.layers[-1],
                    is_zeroed=not signal.varies and variants.is_zeroed(layer, arrays),
                    **_beside(readings),
                )
                rows.append(row)

        def samples(kind: Kind) -> list[np.ndarray]:
            own = (x for row in rows for x in beside[row.source][kind])
            return [x.reshape(-1, x.shape[-1]) for x in own]

        blank = None if blank_loss is None else float(blank_loss)
        return Pass(
            rows,
            float(loss),
            blank,
            samples("features"),
            samples("last stream"),
            outputs,
        )

    @functools.cached_property
    def first(self) -> Pass:
        return self.run(self._traced.arrays)

    @functools.cached_property
    def _started_arrays(self) -> Sequence[Any]:
        zeroed = [row.source for row in self.first.rows if row.is_zeroed]
        return variants.started(self._traced, zeroed) or self._traced.arrays

    @functools.cached_property
    def started(self) -> Pass:
        """As it will run once what starts at zero has moved."""
        is_same = self._started_arrays is self._traced.arrays
        return self.first if is_same else self.run(self._started_arrays)

    @functools.cached_property
    def shaken(self) -> Pass:
        return self.run(
            variants.shaken(self._traced, self._started_arrays, self.first.rows)
        )

    @functools.cached_property
    def with_other_inputs(self) -> Pass | None:
        arrays = variants.with_other_inputs(self._traced, self._started_arrays)
        return None if arrays is None else self.run(arrays)

    @property
    def inputs(self) -> list[Any]:
        traced = self._traced
        return [
            x
            for x, source in zip(traced.arrays, traced.sources, strict=True)
            if source == "input"
        ]
