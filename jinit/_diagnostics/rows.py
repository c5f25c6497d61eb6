"""From nested statistics to one row for each layer, in the order in which they ran."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jinit._diagnostics.measuring import Pooled
from jinit._diagnostics.probing import Mark, Region
from jinit._params.param import Param, stack_sizes


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    path: str
    index: int | None  # the place in a scanned stack
    stack: int  # how many layers that stack has
    layer: str
    activation: str | None
    size: int
    mean: float
    std: float
    nonfinite: int
    dead: float
    saturated: float
    grad_std: float
    grad_nonfinite: int
    histogram: np.ndarray
    is_trained: bool  # the loss depends on it differentiably
    has_gradient: bool
    is_zeroed: bool = False  # its kernel or scale is all zeros

    @property
    def name(self) -> str:
        return (self.path or "(model)") + (
            "" if self.index is None else f"[{self.index}]"
        )


def _row(
    mark: Mark,
    layer: str,
    place: tuple[Any, ...],
    lengths: tuple[int, ...],
    forward: Any,
    backward: Any,
) -> Row:
    """`place` picks a layer in each scan, or takes all steps of one over time."""
    signal, gradient = (
        Pooled(each[place], math.prod(mark.shape)) for each in (forward[0], backward)
    )
    picked = [
        (at, n) for at, n in zip(place, lengths, strict=True) if isinstance(at, int)
    ]
    index = 0
    for position, length in picked:
        index = index * length + position
    if mark.activation is None:
        is_dead = gradient.largest < 1e-6 * gradient.largest.max()
    else:
        is_dead = (
            (signal.highest <= 0) & (mark.activation == "relu") & (not signal.nonfinite)
        )
    return Row(
        path=mark.path,
        index=index if picked else None,
        stack=math.prod(length for _, length in picked),
        layer=layer,
        activation=mark.activation,
        size=signal.size,
        mean=signal.mean,
        std=signal.std,
        nonfinite=signal.nonfinite,
        dead=float(is_dead.mean()),
        saturated=signal.saturated,
        grad_std=gradient.std,
        grad_nonfinite=gradient.nonfinite,
        is_trained=gradient.ran,
        has_gradient=bool(gradient.largest.any() or gradient.nonfinite),
        histogram=signal.histogram(forward[1][place]),
    )


def rows_of(
    region: Region, layers: Mapping[str, Param], forward: Any, backward: Any
) -> list[Row]:
    def walk(
        region: Region,
        forward: Any,
        backward: Any,
        place: tuple[Any, ...],
        lengths: tuple[int, ...],
    ) -> Iterator[Row]:
        steps: list[tuple[Any, ...]] = [place]
        if (length := region.length) is not None:
            used = Counter(
                n for at, n in zip(place, lengths, strict=True) if isinstance(at, int)
            )
            is_depth = any(
                length in Counter(stack_sizes(layers[mark.path])) - used
                for mark in region.marks()
            )
            order = range(length)[:: -1 if region.reverse else 1]
            steps = [
                (*place, at)
                for at in (order if is_depth else [slice(None)] * bool(length))
            ]
            lengths = (*lengths, length)
        for step in steps:
            for number, each in region.contents.items():
                if isinstance(each, Mark):
                    yield _row(
                        each,
                        layers[each.path].layer,
                        step,
                        lengths,
                        forward[number],
                        backward[number],
                    )
                else:
                    yield from walk(
                        each, forward[number], backward[number], step, lengths
                    )

    return _number_unrolled(list(walk(region, forward, backward, (), ())), layers)


def _number_unrolled(rows: list[Row], layers: Mapping[str, Param]) -> list[Row]:
    """Gives indices to a stack that a Python loop ran."""
    calls, seen = Counter(row.path for row in rows if row.index is None), Counter[str]()
    for number, row in enumerate(rows):
        stack = math.prod(stack_sizes(layers[row.path]))
        if row.index is None and calls[row.path] == stack > 1:
            rows[number] = dataclasses.replace(row, index=seen[row.path], stack=stack)
            seen[row.path] += 1
    return rows
