"""What an adapter says about a parameter, in terms that no framework owns."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from jinit._core.geometry import Geometry, Shape, int_if_whole, with_size, without_axes
from jinit._params.context import LayerContext

Layer: TypeAlias = Literal[
    "dense",
    "conv",
    "conv_transpose",
    "attention",
    "embed",
    "token",
    "norm",
    "lstm",
    "gru",
    "rnn",
    "lora",
    "other",
]
Role: TypeAlias = Literal[
    "kernel", "recurrent_kernel", "bias", "embedding", "scale", "other"
]
Gate: TypeAlias = Literal["input", "forget", "cell", "output", "reset", "update", "new"]
Projection: TypeAlias = Literal["query", "key", "value", "output", "up", "down"]
LAYERS, ROLES, GATES = get_args(Layer), get_args(Role), get_args(Gate)
PROJECTIONS = get_args(Projection)


@dataclasses.dataclass(frozen=True)
class Cell:
    hidden: int
    biases: int = 1  # how many stored biases add up in one gate
    forget_offset: float = 0.0  # what the cell adds to its forget gate by itself
    stacks_inputs: bool = False  # one matrix holds the rows for input and for state
    resets_first: bool = False  # a GRU that resets its state before the matrix


@dataclasses.dataclass(frozen=True)
class Fused:
    """Projections that share one weight. Along `axis` they take `repeats` turns."""

    axis: int
    repeats: int
    sizes: Shape  # in one turn
    labels: tuple[str | None, ...]

    def indices(self, share: int) -> np.ndarray:
        turns = sum(self.sizes) * np.arange(self.repeats) + sum(self.sizes[:share])
        return np.add.outer(turns, np.arange(self.sizes[share])).ravel()


@dataclasses.dataclass(frozen=True)
class Magnitude:
    """Under weight norm, a layer uses `factor * magnitude * kernel / norm(kernel)`."""

    kernel: str  # its path
    # For each stored axis of the magnitude, the kernel's. None if it has size 1.
    axes: tuple[int | None, ...]
    factor: float = 1.0

    def spanned(self, rank: int) -> Shape:
        """The kernel's axes that one norm sums over."""
        return tuple(axis for axis in range(rank) if axis not in self.axes)

    @property
    def order(self) -> Shape:
        """What sorts the magnitude's axes, less those of size 1, as the kernel's."""
        kept = [axis for axis in self.axes if axis is not None]
        return tuple(sorted(range(len(kept)), key=kept.__getitem__))


@dataclasses.dataclass(frozen=True, eq=False)
class ModuleRules:
    """What a module's `init_rules()` returned."""

    path: str
    class_name: str
    rules: Any


@dataclasses.dataclass(frozen=True)
class Spec:
    layer: str
    role: str
    weight: Geometry  # of one layer, if the leaf is a stack
    gates: tuple[str, ...] = ()  # equal blocks along the output axis
    rows: tuple[tuple[str, int], ...] = ()  # roles and sizes along the input axis
    cell: Cell | None = None
    norm: str | None = None  # "batch", "layer", "group", "instance" or "rms"
    projection: str | None = None  # in attention: "query", "key", "value" or "out"
    heads: int | None = None  # of that attention, if they share one axis of the weight
    inferred: bool = False
    corner: Shape = ()  # where a part starts in its layer's weight
    offset: float = 0.0  # what the model adds to the stored value
    # One for each layer of a stack, and none if the computation was not read.
    contexts: tuple[LayerContext, ...] = ()
    fused: Fused | None = None
    share: int | None = None  # which of the fused projections a part is
    magnitude: Magnitude | None = None  # if it is one
    starts_at_zero: bool = dataclasses.field(default=False, compare=False)

    def with_weight(self, **changes: Any) -> "Spec":
        weight = dataclasses.replace(self.weight, **changes)
        return dataclasses.replace(self, weight=weight)

    def with_kernel(self, **changes: Any) -> "Spec":
        """Changes the layer's kernel, whether this is that kernel or its bias."""
        if self.weight.kernel is None:
            return self.with_weight(**changes)
        return self.with_weight(
            kernel=dataclasses.replace(self.weight.kernel, **changes)
        )


def _cut(spec: Spec, axis: int, start: int, size: int, **changes: Any) -> Spec:
    corner = with_size(spec.corner or (0,) * len(spec.weight.shape), axis, start)
    weight = spec.weight.resized(axis, size)
    return dataclasses.replace(spec, weight=weight, corner=corner, **changes)


def _share(spec: Spec, fused: Fused, share: int) -> Spec:
    weight = spec.weight.resized(fused.axis, fused.repeats * fused.sizes[share])
    if weight.kernel is not None and (fans := weight.kernel.fans):
        fan_out = int_if_whole(fans[1] * fused.sizes[share] / sum(fused.sizes))
        kernel = dataclasses.replace(weight.kernel, fixed_fans=(fans[0], fan_out))
        weight = dataclasses.replace(weight, kernel=kernel)
    return dataclasses.replace(spec, weight=weight, share=share)


def positions(part: Spec) -> tuple[slice | np.ndarray, ...]:
    """The index of a part in its layer's weight."""
    shape = part.weight.shape
    starts = part.corner or (0,) * len(shape)
    index: list[slice | np.ndarray] = [
        slice(start, start + size) for start, size in zip(starts, shape, strict=True)
    ]
    if part.fused and part.share is not None:
        own = part.fused.indices(part.share)
        is_run = part.fused.repeats == 1
        index[part.fused.axis] = slice(int(own[0]), int(own[-1]) + 1) if is_run else own
    return tuple(index)


def split(spec: Spec) -> list[Spec]:
    """The parts of one layer's weight: its projections, or its rows and their gates."""
    if spec.fused and spec.share is None:
        return [_share(spec, spec.fused, n) for n in range(len(spec.fused.sizes))]
    if len(spec.gates) < 2 and not spec.rows:
        return [spec]
    rows, start = [], 0
    for role, size in spec.rows:
        assert spec.weight.in_axes
        rows.append(_cut(spec, spec.weight.in_axes[0], start, size, role=role, rows=()))
        start += size
    axis, count = spec.weight.block_axis, len(spec.gates)
    size = spec.weight.shape[axis] // count
    return [
        _cut(row.with_weight(gate=(n, count)), axis, n * size, size, gates=(gate,))
        for row in rows or [spec]
        for n, gate in enumerate(spec.gates)
    ]


def stack_candidates(stored: Shape, layer: Shape) -> list[Shape]:
    """Every choice of axes whose removal leaves one layer's shape, leading first."""
    axes = range(len(stored))
    choices = itertools.combinations(axes, max(len(stored) - len(layer), 0))
    return [choice for choice in choices if without_axes(stored, choice) == layer]


def stacked(specs: Mapping[str, Spec], shapes: Mapping[str, Shape]) -> dict[str, Spec]:
    """Finds a layer's stack axes from its stored shapes, alike for all its leaves.

    A leaf whose shape doesn't fit the layer is left out.
    """
    options = {
        name: stack_candidates(shapes[name], spec.weight.shape)
        for name, spec in specs.items()
        if name in shapes
    }
    options = {name: choices for name, choices in options.items() if choices}

    def agreement(choice: Shape) -> int:
        return sum(choice in choices for choices in options.values())

    best = {name: max(choices, key=agreement) for name, choices in options.items()}
    return {
        name: specs[name].with_weight(stack_axes=axes) if axes else specs[name]
        for name, axes in best.items()
    }
