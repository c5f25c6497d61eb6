"""Where a layer sits in its model, as the computation shows."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

Source: TypeAlias = Literal[
    "input", "embedding", "kernel", "norm", "stream", "attention", "other"
]


class Carry(NamedTuple):
    """The entries of a bias whose sigmoid keeps a state, or a layer's input."""

    entries: tuple[tuple[int, ...], ...]  # along each axis that is longer than 1
    sign: int  # -1 if one minus the sigmoid does
    shift: float  # what the model adds to them
    is_in_cell: bool


@dataclasses.dataclass(frozen=True)
class LayerContext:
    projection: str | None = None
    residual: bool = False
    depth: int | None = None
    head: bool = False

    order: int = dataclasses.field(default=0, compare=False)  # grows in running order
    level: int = 0  # the most kernels on a way from the input, this one included
    turns: int = 1  # how many times the layer runs, one after the other
    is_looped: bool = False  # a kernel whose next input is a function of its output
    multiplier: float = 1.0  # the fixed number that the model multiplies the weight by
    # The one on its layer's output, as √D on an embedding. `before` and `after` start
    # behind it.
    output_factor: float = 1.0
    is_strided: bool = False
    # The channels of the image that a dense layer reads flattened, if they come last.
    flattened_channels: int = 0
    carry: Carry | None = None
    # The `order` of each kernel that feeds this one, not by a stream or an attention.
    feeders: tuple[int, ...] = dataclasses.field(default=(), compare=False)
    # For a kernel, its input is the NumPy function `before` of arrays from `sources`,
    # and `after` is what happens to its output, element by element.
    before: Callable[..., np.ndarray] | None = None
    sources: tuple[Source, ...] = ()
    after: Callable[..., np.ndarray] | None = None
    # If the two sources are the halves of one kernel's outputs, which is the first.
    first_half: int | None = None
    # For queries and keys. The product of their factors is the one on the logits, and
    # a kernel that holds both has that product.
    head_size: int | None = None
    logit_factor: float = 1.0
