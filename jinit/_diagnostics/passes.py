"""One compiled program that runs a batch forward and back, and measures it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinit._diagnostics.layers import Layer
from jinit._diagnostics.model import TracedModel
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


def _is_zeroed(layer: Layer, arrays: Sequence[Any]) -> bool:
    view = layer.use.view
    index = tuple(view.place.get(axis, slice(None)) for axis in range(len(view.shape)))
    values = np.asarray(arrays[view.leaf])[index]
    return layer.param.role != "bias" and not (values + view.offset).any()


@dataclasses.dataclass(frozen=True)
class Pass:
    rows: list[Row]
    loss: float


class Passes:
    def __init__(self, traced: TracedModel, has_loss: bool) -> None:
        self._traced = traced
        self._loss = traced.loss if has_loss else _projection
        self._taps = list(dict.fromkeys(map(tap_of, traced.layers)))
        self.program = jax.jit(self._measure)

    def _measure(self, arrays: Sequence[Any]) -> Any:
        jaxpr = self._traced.jaxpr

        def run(probes: Readings) -> tuple[Any, Any]:
            outputs, readings = evaluate(jaxpr, self._taps, arrays, probes)
            return self._loss(outputs), readings

        return jax.value_and_grad(run, has_aux=True)(probes_for(jaxpr, self._taps))

    def run(self, arrays: Sequence[Any]) -> Pass:
        (loss, forward), backward = jax.device_get(self.program(arrays))
        numbers = {tap: number for number, tap in enumerate(self._taps)}
        layers, rows = self._traced.layers, []
        for layer in layers:
            number = numbers[tap_of(layer)]
            signal = pooled(layer, forward[number])
            if signal.ran:
                gradient = pooled(layer, backward[number])
                rows.append(
                    Row(
                        layer.name,
                        layer.path,
                        layer.index,
                        layer.param.layer,
                        layer.activation,
                        signal,
                        gradient,
                        layer is layers[-1],
                        _is_zeroed(layer, arrays),
                    )
                )
        return Pass(rows, float(loss))
