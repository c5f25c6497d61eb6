"""What an adapter says about a parameter, in terms that no framework owns.

A `Spec` describes the weight of one layer. Where that weight holds several gates or
projections, `split` cuts it into one `Spec` for each, and `positions` says where each
of them lies.
"""

import collections
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from jinit._core.geometry import (
    Geometry,
    Section,
    Shape,
    int_if_whole,
    other_axes,
    without_axes,
)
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
    """How a recurrent cell uses its weights."""

    hidden: int  # the width of its state
    biases: int = 1  # how many stored biases add up in one gate
    forget_offset: float = 0.0  # what the cell adds to its forget gate by itself
    resets_first: bool = False  # a GRU that resets its state before the matrix


@dataclasses.dataclass(frozen=True)
class Fused:
    """Projections that share one weight. Along `axis` they take `repeats` turns."""

    axis: int
    repeats: int
    sizes: Shape  # in one turn
    labels: tuple[str | None, ...]  # "query", "key", ..., or None if not known


@dataclasses.dataclass(frozen=True)
class Magnitude:
    """Under weight norm, a layer uses `factor * magnitude * kernel / norm(kernel)`."""

    kernel: str  # its path
    # For each stored axis of the magnitude, the kernel's. None if it has size 1.
    axes: tuple[int | None, ...]
    factor: float = 1.0
    is_direct: bool = True  # False if the layer uses a function of it, such as its exp

    def spanned(self, rank: int) -> Shape:
        """The kernel's axes that one norm sums over."""
        return other_axes(rank, self.axes)

    @property
    def unit_axes(self) -> Shape:
        """The magnitude's axes of size 1, which stand for none of the kernel's."""
        return tuple(number for number, axis in enumerate(self.axes) if axis is None)

    @property
    def order(self) -> Shape:
        """The transposition that puts the squeezed magnitude in the kernel's order."""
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
    """What a parameter is to its layer. `Param` is its public face."""

    layer: str
    role: str
    weight: Geometry  # of one layer, if the leaf is a stack
    gates: tuple[str, ...] = ()  # equal blocks along the output axis
    rows: tuple[tuple[str, int], ...] = ()  # roles and sizes along the input axis
    cell: Cell | None = None
    norm: str | None = None  # "batch", "layer", "group", "instance" or "rms"
    projection: str | None = None  # in attention: "query", "key", "value" or "out"
    heads: int | None = None  # of that attention, if they share one axis of the weight
    inferred: bool = False  # guessed from names and shapes
    offset: float = 0.0  # what the model adds to the stored value
    # One for each layer of a stack, and none if the computation was not read.
    contexts: tuple[LayerContext, ...] = ()
    fused: Fused | None = None
    share: int | None = None  # which of the fused projections a part is
    magnitude: Magnitude | None = None  # if it is one
    # The constant that the model's own init fills it with, if that was seen.
    start: float | None = dataclasses.field(default=None, compare=False)

    def with_weight(self, **changes: Any) -> "Spec":
        """A copy with these fields of its `weight` changed."""
        weight = dataclasses.replace(self.weight, **changes)
        return dataclasses.replace(self, weight=weight)

    def with_kernel(self, **changes: Any) -> "Spec":
        """Changes the layer's kernel, whether this is that kernel or its bias."""
        if self.weight.kernel is None:
            return self.with_weight(**changes)
        return self.with_weight(
            kernel=dataclasses.replace(self.weight.kernel, **changes)
        )


def cuts_of(spec: Spec) -> list[Section]:
    """The first section of each axis along which a layer's weight divides."""
    if spec.fused and spec.share is None:
        return [Section(spec.fused.axis, spec.fused.sizes, spec.fused.repeats)]
    cuts = []
    if spec.rows:
        assert spec.weight.in_axes
        row_sizes = tuple(size for _, size in spec.rows)
        cuts.append(Section(spec.weight.in_axes[0], row_sizes))
    if spec.rows or len(spec.gates) > 1:
        axis, count = spec.weight.block_axis, len(spec.gates)
        cuts.append(Section(axis, (spec.weight.shape[axis] // count,) * count))
    return cuts


def _as_projection(spec: Spec, section: Section) -> Spec:
    """Marks a section of a fused layer as one projection, with that one's fans."""
    size, total = section.sizes[section.number], sum(section.sizes)
    spec = dataclasses.replace(spec, share=section.number)
    kernel = spec.weight.kernel
    if kernel is None:
        return spec.with_weight(fused_projections=int_if_whole(total / size))
    if kernel.fans is None:
        return spec
    fan_in, fan_out = kernel.fans
    return spec.with_kernel(fixed_fans=(fan_in, int_if_whole(fan_out * size / total)))


def _part(spec: Spec, section: Section) -> Spec:
    """One section of `spec`: a projection, the rows for one input, or a gate."""
    number = section.number
    weight = spec.weight.block(section.axis, section.lengths[number])
    weight = dataclasses.replace(weight, sections=(*weight.sections, section))
    part = dataclasses.replace(spec, weight=weight)
    if spec.fused:
        return _as_projection(part, section)
    if spec.rows:
        role, _ = spec.rows[number]
        return dataclasses.replace(part, role=role, rows=())
    return dataclasses.replace(part, gates=(spec.gates[number],))


def split(spec: Spec) -> list[Spec]:
    """The parts of one layer's weight: its projections, or its rows and their gates."""
    parts = [spec]
    for cut in cuts_of(spec):
        parts = [_part(*pair) for pair in itertools.product(parts, cut.siblings)]
    return parts


def positions(part: Spec) -> tuple[slice | np.ndarray, ...]:
    """The index of a part in its layer's weight: slices, wherever those will do."""
    index: list[slice | np.ndarray] = [slice(0, size) for size in part.weight.shape]
    for section in part.weight.sections:
        if section.repeats > 1:
            index[section.axis] = section.indices
        else:
            start = sum(section.sizes[: section.number])
            index[section.axis] = slice(start, start + section.sizes[section.number])
    return tuple(index)


def stack_candidates(stored: Shape, layer: Shape) -> list[Shape]:
    """Every choice of axes whose removal leaves one layer's shape, leading first."""
    axes = range(len(stored))
    choices = itertools.combinations(axes, max(len(stored) - len(layer), 0))
    return [choice for choice in choices if without_axes(stored, choice) == layer]


def stacked(specs: Mapping[str, Spec], shapes: Mapping[str, Shape]) -> dict[str, Spec]:
    """Finds a layer's stack axes from its stored shapes, alike for all its leaves.

    A leaf whose shape doesn't fit the layer is left out.
    """
    candidates = {}
    for name, spec in specs.items():
        if name in shapes:
            candidates[name] = stack_candidates(shapes[name], spec.weight.shape)
    votes = collections.Counter(itertools.chain(*candidates.values()))

    fitting = {}
    for name, choices in candidates.items():
        if choices:
            axes = max(choices, key=votes.__getitem__)
            spec = specs[name]
            fitting[name] = spec.with_weight(stack_axes=axes) if axes else spec
    return fitting
