"""What was measured at each layer."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jinit._diagnostics.layers import Layer
from jinit._diagnostics.measuring import Pooled, summarizer
from jinit._diagnostics.probing import Tap


def tap_of(layer: Layer) -> Tap:
    return Tap(
        layer.node.address,
        summarizer(layer.unit_axis, layer.activation),
        measure_gradient=summarizer(layer.unit_axis),
    )


def pooled(layer: Layer, reading: Sequence[Any]) -> Pooled:
    summary, sample = (each[layer.steps] for each in reading)
    return Pooled(summary, sample, math.prod(layer.node.shape))


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    source: Layer
    signal: Pooled
    gradient: Pooled
    is_last: bool
    is_zeroed: bool  # its kernel or scale is all zeros
    # If it ends a residual branch: the stream's size after it, and the branch's part.
    stream: float | None = None
    share: float | None = None
    # If it makes an attention's queries: the entropy, over the most there could be.
    entropy: float | None = None
    # If it makes the values: the part of their mean square in which tokens differ.
    tokens: float | None = None
    # If it is the first layer, and takes the model's input: the size of that.
    input_size: float | None = None

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def path(self) -> str:
        return self.source.path

    @property
    def index(self) -> int | None:
        return self.source.index

    @property
    def layer(self) -> str:
        return self.source.param.layer

    @property
    def activation(self) -> str | None:
        return self.source.activation

    @property
    def size(self) -> int:
        return self.signal.size

    @property
    def units(self) -> int:
        return len(self.signal.largest)

    @property
    def mean(self) -> float:
        return self.signal.mean

    @property
    def std(self) -> float:
        return self.signal.std

    @property
    def nonfinite(self) -> int:
        return self.signal.nonfinite

    @property
    def saturated(self) -> float:
        return self.signal.saturated

    @property
    def grad_std(self) -> float:
        return self.gradient.std

    @property
    def grad_nonfinite(self) -> int:
        return self.gradient.nonfinite

    @property
    def is_trained(self) -> bool:
        """Whether the loss depends on it differentiably."""
        return self.gradient.ran

    @property
    def has_gradient(self) -> bool:
        return bool(self.gradient.largest.any() or self.gradient.nonfinite)

    @functools.cached_property
    def dead(self) -> float:
        if self.activation is not None:
            is_blocking = self.activation == "relu" and not self.nonfinite
            return float(np.mean(self.signal.highest <= 0)) * is_blocking
        # An output that the loss ignores is not dead.
        largest = self.gradient.largest
        return 0.0 if self.is_last else float(np.mean(largest < 1e-6 * largest.max()))
