"""How a graph uses its weights. The same code reads the JAX and the PyTorch model.

A weight that is contracted with data is a kernel. It is seen as a matrix of (inputs,
outputs), however it is stored. Any other small weight is a vector, as a bias is.

To see what becomes of a kernel's output features, we label each entry of its output
with its feature's number, and put the labels through the steps that follow. If a slice
then holds the labels 0 to 63 of 192, the model cuts those features out, as for queries.
Where they meet the labels of a vector's entries, that vector acts on them.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from jinit._core.geometry import Shape
from jinit._jax.primitives import ConvWindow
from jinit._port.formula import MatrixLayout, matrix_layout
from jinit._port.graph import (
    ENTRYWISE,
    ForwardGraph,
    GraphArray,
    GraphStep,
    GraphWeight,
    steps_after,
)

# How many entrywise steps labels pass. A kernel's must get through a bias and a norm.
_KERNEL_REACH, _VECTOR_REACH = 8, 2
LARGEST_VECTOR = 2**17
ROOTS = ("rsqrt", "sqrt", "pow")  # the names of the steps that may take a square root

# The steps from a weight to an array, each with its input and output on that way.
_Chain: TypeAlias = list[tuple[GraphStep, GraphArray, GraphArray]]


class EntryLabels(NamedTuple):
    """For each entry of an array, the number of the feature that it carries, or -1."""

    values: np.ndarray  # they broadcast to the array's shape
    distance: int = 0  # how many steps have computed on the data since the start
    is_additive: bool = True  # those steps have only added


def _numbered(array: GraphArray) -> np.ndarray:
    """Labels in the array's shape that give each entry its flat offset."""
    return np.arange(array.size, dtype=np.int32).reshape(array.shape)


def _moved_labels(
    step: GraphStep, source: GraphArray, labels: np.ndarray
) -> list[np.ndarray]:
    """Runs a move or a join on the labels of one input. Other inputs get -1."""
    operands = []
    for array in step.inputs:
        values = labels if array is source else np.int32(-1)
        operands.append(np.broadcast_to(values, array.shape))
    return list(map(np.asarray, step.run(operands)))


def _follow(
    start: GraphArray, labels: np.ndarray, reach: int
) -> dict[GraphArray, EntryLabels]:
    """Carries labels forward through moves, and through `reach` entrywise steps."""
    labelled = {start: EntryLabels(labels)}
    for step, source in steps_after(start, labelled):
        before = labelled[source]
        is_data = step.outputs[0].is_data
        if step.kind in ENTRYWISE:
            distance = before.distance + 1 if is_data else before.distance
            is_additive = before.is_additive and step.kind == "add"
            if distance <= reach:
                after = EntryLabels(before.values, distance, is_additive)
                labelled.update(dict.fromkeys(step.outputs, after))
        elif step.kind == "move" or (step.kind == "join" and not is_data):
            moved = _moved_labels(step, source, before.values)
            for array, values in zip(step.outputs, moved, strict=True):
                labelled[array] = before._replace(values=values)
    return labelled


def _present(labels: np.ndarray, count: int) -> np.ndarray:
    """The labels that occur, in order, without -1. All are below `count`."""
    occurs = np.zeros(count + 1, bool)
    occurs[labels] = True
    return np.flatnonzero(occurs[:count])


class KernelCall:
    """One contraction of a weight with data.

    Args:
        step: The matrix product or convolution.
        side: Which of its two inputs comes from the weight.
        weight: The kernel as it is stored.
        chain: The steps from the stored kernel to that input.
    """

    def __init__(
        self, step: GraphStep, side: int, weight: GraphWeight, chain: _Chain
    ) -> None:
        self.step, self.weight = step, weight
        self._side, self._chain = side, chain
        self.data = step.inputs[1 - side]
        self.convolution: ConvWindow | None = step.contraction.window
        self._shape = step.inputs[side].shape  # the kernel's, as the step sees it
        window_axes = self.convolution.kernel_dims if self.convolution else ()
        self._window = tuple(self._shape[axis] for axis in window_axes)
        self._in_axes = (*window_axes, *step.contraction.consumed[side])
        axes = range(len(self._shape))
        self._out_axes = tuple(axis for axis in axes if axis not in self._in_axes)
        self.fan_in = math.prod(self._shape[axis] for axis in self._in_axes)

    @property
    def is_one_matrix(self) -> bool:
        """False if it has a matrix for each slice of the data, as experts may."""
        if self.convolution is not None:
            return self._side == 1
        destinations = self.step.contraction.destinations
        for axis in self._out_axes:
            destination = destinations[self._side][axis]
            is_shared = destination in destinations[1 - self._side]
            if destination is None or (is_shared and self._shape[axis] > 1):
                return False
        return True

    @property
    def is_rescaled(self) -> bool:
        """Whether another weight multiplies the kernel first, as in a weight norm."""
        return any(
            step.kind in ENTRYWISE and result.upstream != self.weight.bit
            for step, _, result in self._chain
        )

    @functools.cached_property
    def is_dense(self) -> bool:
        """Whether it is a dense layer, or a convolution over separate patches."""
        conv = self.convolution
        if conv is None:
            return True
        is_plain = conv.groups == 1 and {*conv.dilation, *conv.input_dilation} <= {1}
        has_padding = any(map(any, conv.padding))
        return is_plain and not has_padding and tuple(conv.strides) == self._window

    def input_matrix(self, values: np.ndarray) -> np.ndarray:
        """The data with a row for each position, and a column for each feature."""
        axes = self.step.contraction.consumed[1 - self._side]
        has_patches = self.convolution is not None and self.is_dense
        if self.convolution is not None and has_patches:
            axes = (*self.convolution.data_dims, *axes)
        values = np.moveaxis(values, axes, range(-len(axes), 0))
        sizes = values.shape[values.ndim - len(axes) :]
        if has_patches:
            return _patches(values.reshape(-1, *sizes), self._window)
        return values.reshape(-1, math.prod(sizes))

    @functools.cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The flat offsets in the stored weight of the matrix's first column and row.

        If the model joins several kernels, the entries of the others have -1.
        """
        offsets = _numbered(self.weight.array)
        for step, source, result in self._chain:
            if step.kind not in ENTRYWISE:
                moved = _moved_labels(step, source, offsets)
                offsets = moved[step.outputs.index(result)]
        offsets = np.broadcast_to(offsets, self._shape)
        matrix = offsets.transpose(self._in_axes + self._out_axes)
        matrix = matrix.reshape(self.fan_in, -1)
        row = matrix[0].astype(np.int64)
        return matrix[:, np.argmax(row >= 0)].astype(np.int64), row

    @functools.cached_property
    def layout(self) -> MatrixLayout | None:
        """Where the matrix lies in the stored weight. None if in no regular way."""
        column, row = self._edges
        if column.min() < 0:
            return None
        return matrix_layout(self.weight.array.shape, column, row[row >= 0])

    @functools.cached_property
    def width(self) -> int:
        """The number of its output features."""
        _, row = self._edges
        return int(np.count_nonzero(row >= 0))

    def entries_of(self, features: np.ndarray) -> np.ndarray:
        """The flat offsets in the weight of the entries that make these features."""
        column, row = self._edges
        return np.ravel(np.add.outer(column - column[0], row[row >= 0][features]))

    @functools.cached_property
    def labels(self) -> dict[GraphArray, EntryLabels]:
        """The arrays that its output features reach, with the feature of each entry."""
        _, row = self._edges
        features = np.where(row >= 0, np.cumsum(row >= 0) - 1, -1).astype(np.int32)
        (output,) = self.step.outputs
        sizes = [self._shape[axis] for axis in self._out_axes]
        features = features.reshape(sizes + [1] * (len(output.shape) - len(sizes)))
        destinations = self.step.contraction.destinations[self._side]
        places = [destinations[axis] or 0 for axis in self._out_axes]
        features = np.moveaxis(features, range(len(sizes)), places)
        return _follow(output, features, _KERNEL_REACH)

    @functools.cached_property
    def cuts(self) -> list[np.ndarray]:
        """The sets of features that the model slices out, the largest first."""
        cuts = {}
        for array, labels in self.labels.items():
            step = array.step
            if step and step.kind == "move" and array.size < step.inputs[0].size:
                features = _present(labels.values, self.width)
                if 0 < len(features) < self.width:
                    cuts[features.tobytes()] = features
        return sorted(cuts.values(), key=lambda features: (-len(features), features[0]))

    @functools.cached_property
    def shifts(self) -> np.ndarray:
        """The constant that the model adds to each feature, as to a forget gate."""
        shifts = np.zeros(self.width)
        for array, labels in self.labels.items():
            step = array.step
            if step and step.kind == "add" and step.scalar and labels.is_additive:
                shifts[_present(labels.values, self.width)] += step.scalar
        return shifts


class Sibling(NamedTuple):
    """A call in the PyTorch model that has the same input as one in the JAX model."""

    call: KernelCall
    order: np.ndarray | None  # its input feature for each in JAX, if the orders differ


def _patches(images: np.ndarray, window: Shape) -> np.ndarray:
    """Rows of (*window, channels), from images of (count, *sizes, channels)."""
    shape, crop = [len(images)], [slice(None)]
    for size, side in zip(images.shape[1:-1], window, strict=True):
        shape += [size // side, side]
        crop.append(slice(size - size % side))
    tiled = images[tuple(crop)].reshape(*shape, -1)
    within = range(2, len(shape), 2)
    tiled = np.moveaxis(tiled, within, range(-len(window) - 1, -1))
    return tiled.reshape(-1, math.prod(window) * images.shape[-1])


class WeightUse(NamedTuple):
    """Where a weight first meets data, and what it does there."""

    step: GraphStep
    role: str  # "variance", "subtract", or the kind of that step
    offset: float  # what is added to the weight before, as in `1 + scale`


class VectorLink(NamedTuple):
    """A vector that acts on a kernel's output features."""

    weight: GraphWeight
    entries: np.ndarray  # its flat entry for each feature, or -1
    distance: int  # the steps from the kernel to it


class WeightUsage:
    """All that a graph does with its weights.

    Attributes:
        calls: The calls of kernels, in running order.
        uses: Each weight's first use. A weight that never meets data has none.
        kernels: The weights whose first use is such a call.
    """

    def __init__(self, graph: ForwardGraph) -> None:
        self.graph = graph
        self.calls: list[KernelCall] = []
        self._latest_calls: dict[GraphArray, KernelCall | None] = {}
        for step in graph.steps:
            calls = _calls_at(step)
            self.calls += calls
            latest = calls[0] if calls else self.call_before(step)
            self._latest_calls.update(dict.fromkeys(step.outputs, latest))
        self.uses: dict[GraphWeight, WeightUse] = {}
        for weight in graph.weights:
            use = _first_use(weight)
            if use is not None:
                self.uses[weight] = use
        self.kernels = {
            call.weight
            for call in self.calls
            if self.uses[call.weight].step is call.step
        }
        self._links: dict[KernelCall, list[VectorLink]] = {}

    def call_before(self, step: GraphStep) -> KernelCall | None:
        """The latest call of a kernel on which a step depends."""
        calls = filter(None, map(self._latest_calls.get, step.inputs))
        return max(calls, key=lambda call: call.step.number, default=None)

    def first_step_number(self, weight: GraphWeight) -> int:
        """When a weight first meets data, as a place in the running order."""
        return self.uses[weight].step.number

    @functools.cached_property
    def _vector_labels(self) -> dict[GraphArray, list[tuple[GraphWeight, np.ndarray]]]:
        """For each array, the vectors that reach it, each with its entries' labels."""
        by_array = defaultdict(list)
        for weight in self.uses:
            if weight not in self.kernels and weight.array.size <= LARGEST_VECTOR:
                labelled = _follow(weight.array, _numbered(weight.array), _VECTOR_REACH)
                for array, labels in labelled.items():
                    by_array[array].append((weight, labels.values))
        return by_array

    def links(self, call: KernelCall) -> list[VectorLink]:
        """The vectors that act on a call's features, one entry each, nearest first."""
        if call in self._links:
            return self._links[call]
        links: dict[GraphWeight, VectorLink] = {}
        for array, labels in call.labels.items():
            if array.step is None or array.step.kind not in ENTRYWISE:
                continue
            for weight, vector_labels in self._vector_labels.get(array, ()):
                features, entries = np.broadcast_arrays(labels.values, vector_labels)
                by_feature = np.full(
                    call.width + 1, -1
                )  # The last is for the label -1.
                by_feature[features] = entries
                # Several entries act on one feature, as those of a position table do.
                if ((by_feature[features] != entries) & (features >= 0)).any():
                    continue
                link = VectorLink(weight, by_feature[:-1], labels.distance)
                known = links.setdefault(weight, link).entries
                np.copyto(known, link.entries, where=known < 0)
        self._links[call] = sorted(links.values(), key=lambda link: link.distance)
        return self._links[call]


def _calls_at(step: GraphStep) -> list[KernelCall]:
    """The kernels that a step applies. There are several if they were joined."""
    if step.kind != "contract":
        return []
    is_stored = [bool(array.upstream) and not array.is_data for array in step.inputs]
    if all(is_stored):
        # Learned queries are repeated for the batch, or normalized. A kernel is not.
        is_stored = list(map(_is_only_rearranged, step.inputs))
    if is_stored.count(True) != 1:
        return []
    side = is_stored.index(True)
    kernels = _weights_behind(step.inputs[side])
    calls = [KernelCall(step, side, weight, chain) for weight, chain in kernels]
    return [call for call in calls if call.is_one_matrix]


def _is_only_rearranged(array: GraphArray) -> bool:
    """Whether an array holds a weight's entries, none changed and none repeated."""
    while array.weight is None:
        step = array.step
        if step is None or step.kind != "move" or array.size > step.inputs[0].size:
            return False
        array = step.inputs[0]
    return True


def _weights_behind(array: GraphArray) -> Iterator[tuple[GraphWeight, _Chain]]:
    """The weights whose entries an array holds, each with the steps in between."""
    step = array.step
    if array.weight is not None:
        yield array.weight, []
    elif step is not None and step.kind in ("move", "join", *ENTRYWISE):
        sources = [source for source in step.inputs if source.upstream]
        if step.kind in ENTRYWISE:
            sources = [source for source in sources if source.size == array.size][:1]
        for source in sources:
            for weight, chain in _weights_behind(source):
                yield weight, [*chain, (step, source, array)]


def _first_use(weight: GraphWeight) -> WeightUse | None:
    """Follows a weight through the steps that hold no data, to the first that does."""
    # For each array on the way: the role that the way gives, if any, and the offset.
    ways = {weight.array: ("", 0.0)}
    for step, source in steps_after(weight.array, ways):
        role, offset = ways[source]
        if step.name in ROOTS:
            role = role or "variance"
        if step.kind == "subtract" and source is step.inputs[-1]:
            role = role or "subtract"
        if step.outputs[0].is_data:
            kind = "add" if step.kind == "subtract" else step.kind
            role = role or kind
            return WeightUse(step, role, offset if role == "multiply" else 0.0)
        if step.kind == "add" and step.scalar is not None:
            offset += step.scalar
        ways.update(dict.fromkeys(step.outputs, (role, offset)))
    return None
