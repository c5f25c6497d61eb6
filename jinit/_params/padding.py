"""Which tap of a convolution reads the input at the output's own position."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from jinit._core.geometry import Geometry

Sizes: TypeAlias = int | Sequence[int] | None  # one for all axes, or one for each
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]


def per_axis(sizes: Sizes, rank: int) -> tuple[int, ...]:
    if isinstance(sizes, Iterable):
        return tuple(map(int, sizes))
    return (1 if sizes is None else int(sizes),) * rank


def _before(padding: str | int | Sequence[int], reach: int) -> int | None:
    """The padding before an axis, if both sides together make up for the window."""
    if isinstance(padding, str):
        centred = dict.fromkeys(("SAME", "CIRCULAR", "REFLECT"), reach // 2)
        named = {**centred, "SAME_LOWER": reach - reach // 2, "CAUSAL": reach}
        return named.get(padding.upper())
    before, after = per_axis(padding, 2)
    return before if before + after == reach else None


def padded(
    kernel: Geometry, padding: Padding, dilation: Sizes = 1, *, crops: bool = False
) -> Geometry:
    """`kernel` with its `own_taps`.

    A transposed convolution's padding may be that of the convolution that it undoes,
    and then `crops` the output.
    """
    window = kernel.window or [kernel.shape[axis] for axis in kernel.spatial_axes]
    if isinstance(padding, str) or not isinstance(padding, Iterable):
        paddings: Sequence[str | int | Sequence[int]] = [padding] * len(window)
    else:
        paddings = padding
    steps = per_axis(dilation, len(window))
    taps: list[float | None] = []
    for size, step, each in zip(window, steps, paddings, strict=False):
        reach = (size - 1) * step
        before = _before(each, reach)
        if before is None:
            taps.append(None)
        elif crops == kernel.flipped:
            taps.append(before / step)
        else:
            taps.append((reach - before) / step)
    return dataclasses.replace(kernel, own_taps=tuple(taps))
