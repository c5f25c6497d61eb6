"""How a graph uses its weights. The same code reads our graph and the reference's.

A weight that is contracted with data is a kernel. It is seen as a matrix of (inputs,
outputs), however it is stored. Labels on its output features, carried forward through
the graph, show how the model cuts them up (into q, k and v, gates, or rotary pairs),
and which entries of which vectors (a bias, a norm's scale) act on each feature.
"""

import dataclasses
import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jinit._core.geometry import Shape
from jinit._port.formula import MatrixLayout, matrix_layout
from jinit._port.graph import (
    ENTRYWISE,
    Contraction,
    Convolution,
    EntryLabels,
    ForwardGraph,
    GraphArray,
    GraphStep,
    Weight,
    follow,
    moved_labels,
)

# How many entrywise steps labels pass. A kernel's must get through a bias and a norm.
_KERNEL_REACH, _VECTOR_REACH = 8, 2
LARGEST_VECTOR = 2**17
ROOTS = ("rsqrt", "sqrt", "pow")


@dataclasses.dataclass(eq=False)
class KernelCall:
    """One contraction of a weight with data."""

    step: GraphStep
    side: int  # which of the step's inputs comes from the weight
    weight: Weight
    chain: list[tuple[GraphStep, GraphArray]]  # each step on the way, with its input

    @property
    def data(self) -> GraphArray:
        return self.step.inputs[1 - self.side]

    @property
    def contraction(self) -> Contraction:
        assert self.step.contraction is not None
        return self.step.contraction

    @property
    def convolution(self) -> Convolution | None:
        return self.contraction.convolution

    @property
    def _kernel_shape(self) -> Shape:
        return self.step.inputs[self.side].shape

    @property
    def window(self) -> Shape:
        axes = self.convolution.kernel_axes if self.convolution else ()
        return tuple(self._kernel_shape[axis] for axis in axes)

    @property
    def _in_axes(self) -> Shape:
        window_axes = self.convolution.kernel_axes if self.convolution else ()
        return (*window_axes, *self.contraction.summed[self.side])

    @property
    def _out_axes(self) -> Shape:
        axes = range(len(self._kernel_shape))
        return tuple(axis for axis in axes if axis not in self._in_axes)

    @functools.cached_property
    def fan_in(self) -> int:
        return math.prod(self._kernel_shape[axis] for axis in self._in_axes)

    @property
    def is_one_matrix(self) -> bool:
        """False if it has a matrix for each slice of the data, as experts may."""
        if self.convolution is not None:
            return self.side == 1
        of_data = self.contraction.destinations[1 - self.side]
        for axis in self._out_axes:
            destination = self.contraction.destinations[self.side][axis]
            if destination is None:
                return False
            if destination in of_data and self._kernel_shape[axis] > 1:
                return False
        return True

    @property
    def is_rescaled(self) -> bool:
        """Whether another weight multiplies the kernel first, as in a weight norm."""
        for step, _ in self.chain:
            if step.kind in ENTRYWISE and step.outputs[0].upstream != self.weight.bit:
                return True
        return False

    @property
    def is_dense(self) -> bool:
        """Also true of a convolution over patches that don't overlap."""
        conv = self.convolution
        if conv is None:
            return True
        is_plain = conv.groups == 1 and set(conv.dilation) <= {1}
        has_padding = any(map(any, conv.padding)) or conv.is_transposed
        return is_plain and not has_padding and conv.strides == self.window

    def input_matrix(self, values: np.ndarray) -> np.ndarray:
        """The data with a row for each position, and a column for each feature."""
        features = self.contraction.summed[1 - self.side]
        if self.convolution is not None and self.is_dense:
            axes = (*self.convolution.data_axes, *features)
            values = np.moveaxis(values, axes, range(-len(axes), 0))
            return _patches(
                values.reshape(-1, *values.shape[-len(axes) :]), self.window
            )
        last = range(-len(features), 0)
        width = math.prod(values.shape[axis] for axis in features)
        return np.moveaxis(values, features, last).reshape(-1, width)

    @functools.cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Offsets in the weight of a column and a row. Another weight's are -1."""
        stored = self.weight.array
        offsets = np.arange(stored.size, dtype=np.int32).reshape(stored.shape)
        arrays = [array for _, array in self.chain[1:]] + [self.step.inputs[self.side]]
        for (step, source), result in zip(self.chain, arrays, strict=False):
            if step.kind not in ENTRYWISE:
                offsets = moved_labels(step, source, offsets)[
                    step.outputs.index(result)
                ]
        offsets = np.broadcast_to(offsets, self._kernel_shape)
        matrix = offsets.transpose(self._in_axes + self._out_axes)
        matrix = matrix.reshape(self.fan_in, -1)
        row = matrix[0].astype(np.int64)
        return matrix[:, np.argmax(row >= 0)].astype(np.int64), row

    @functools.cached_property
    def layout(self) -> MatrixLayout | None:
        column, row = self._edges
        if column.min() < 0:
            return None
        return matrix_layout(self.weight.array.shape, column, row[row >= 0])

    @property
    def width(self) -> int:
        """The number of its output features."""
        return int(np.count_nonzero(self._edges[1] >= 0))

    def entries_of(self, features: np.ndarray) -> np.ndarray:
        """The flat offsets in the weight of the entries that make these features."""
        column, row = self._edges
        offsets: np.ndarray = (column - column[0])[:, None] + row[row >= 0][features]
        return offsets.ravel()

    @functools.cached_property
    def labels(self) -> dict[GraphArray, EntryLabels]:
        """Where its output features go."""
        is_ours = self._edges[1] >= 0
        features = np.where(is_ours, np.cumsum(is_ours) - 1, -1).astype(np.int32)
        (output,) = self.step.outputs
        sizes = [self._kernel_shape[axis] for axis in self._out_axes]
        features = features.reshape(sizes + [1] * (len(output.shape) - len(sizes)))
        destinations = self.contraction.destinations[self.side]
        places = [destinations[axis] or 0 for axis in self._out_axes]
        features = np.moveaxis(features, range(len(sizes)), places)
        return follow(output, features, _KERNEL_REACH)

    @functools.cached_property
    def cuts(self) -> list[np.ndarray]:
        """The sets of features that the model slices out, the largest first."""
        cuts = {}
        for array, labels in self.labels.items():
            assert array.step is not None
            if array.step.kind == "move" and array.size < array.step.inputs[0].size:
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


def _patches(images: np.ndarray, window: Shape) -> np.ndarray:
    """Rows of (*window, channels), from images of (count, *sizes, channels)."""
    counts = [
        size // side for size, side in zip(images.shape[1:], window, strict=False)
    ]
    shape, crop = [len(images)], [slice(None)]
    for count, side in zip(counts, window, strict=True):
        shape += [count, side]
        crop.append(slice(count * side))
    tiled = images[tuple(crop)].reshape(*shape, -1)
    within = range(2, len(shape), 2)
    tiled = np.moveaxis(tiled, within, range(-len(window) - 1, -1))
    return tiled.reshape(-1, math.prod(window) * images.shape[-1])


def _present(labels: np.ndarray, count: int) -> np.ndarray:
    """The labels that occur, in order, without -1."""
    occurs = np.zeros(count + 1, bool)
    occurs[labels] = True
    return np.flatnonzero(occurs[:count])


class WeightUse(NamedTuple):
    """Where a weight first meets data, and what it does there."""

    step: GraphStep
    role: str  # "variance", "subtract", or the kind of that step
    offset: float  # what is added to the weight before, as in `1 + scale`


class VectorLink(NamedTuple):
    """A vector that acts on a kernel's output features."""

    weight: Weight
    entries: np.ndarray  # its flat entry for each feature, or -1
    distance: int  # the steps from the kernel to it


class WeightUsage:
    """All that a graph does with its weights.

    Attributes:
        calls: Those of kernels, in running order.
        uses: Each weight's first use. A weight that never meets data has none.
    """

    def __init__(self, graph: ForwardGraph) -> None:
        self.graph = graph
        self.calls: list[KernelCall] = []
        self._latest_calls: dict[GraphArray, KernelCall] = {}
        for step in graph.steps:
            calls = list(_calls_at(step))
            self.calls += calls
            latest = calls[0] if calls else self.call_before(step)
            if latest is not None:
                self._latest_calls.update(dict.fromkeys(step.outputs, latest))
        self.uses: dict[Weight, WeightUse] = {}
        for weight in graph.weights:
            use = _first_use(weight)
            if use is not None:
                self.uses[weight] = use
        self.kernels: set[Weight] = set()
        for call in self.calls:
            if self.uses[call.weight].step is call.step:
                self.kernels.add(call.weight)
        self._links: dict[KernelCall, list[VectorLink]] = {}

    def call_before(self, step: GraphStep) -> KernelCall | None:
        """The latest call of a kernel on which a step depends."""
        calls = filter(None, map(self._latest_calls.get, step.inputs))
        return max(calls, key=lambda call: call.step.number, default=None)

    @functools.cached_property
    def _vector_labels(self) -> dict[GraphArray, list[tuple[Weight, np.ndarray]]]:
        by_array = defaultdict(list)
        for weight in self.uses:
            stored = weight.array
            if weight not in self.kernels and stored.size <= LARGEST_VECTOR:
                entries = np.arange(stored.size, dtype=np.int32).reshape(stored.shape)
                for array, labels in follow(stored, entries, _VECTOR_REACH).items():
                    by_array[array].append((weight, labels.values))
        return dict(by_array)

    def links(self, call: KernelCall) -> list[VectorLink]:
        """The vectors with one entry for each feature they act on, nearest first."""
        if call in self._links:
            return self._links[call]
        links: dict[Weight, VectorLink] = {}
        for array, labels in call.labels.items():
            if array.step is None or array.step.kind not in ENTRYWISE:
                continue
            for weight, vector_labels in self._vector_labels.get(array, ()):
                features, entries = np.broadcast_arrays(labels.values, vector_labels)
                by_feature = np.full(call.width + 1, -1)
                by_feature[features] = entries
                if ((by_feature[features] != entries) & (features >= 0)).any():
                    continue
                link = VectorLink(weight, by_feature[:-1], labels.distance)
                known = links.setdefault(weight, link).entries
                np.copyto(known, link.entries, where=known < 0)
        self._links[call] = sorted(links.values(), key=lambda link: link.distance)
        return self._links[call]


def _calls_at(step: GraphStep) -> Iterator[KernelCall]:
    """The kernels that a step applies. There are several if they were joined."""
    if step.kind != "contract":
        return
    is_stored = [bool(array.upstream) and not array.is_data for array in step.inputs]
    if all(is_stored):
        # Learned queries are repeated for the batch, or normalized. A kernel is not.
        is_stored = list(map(_is_only_rearranged, step.inputs))
    if is_stored.count(True) != 1:
        return
    side = is_stored.index(True)
    for weight, chain in _weights_behind(step.inputs[side]):
        call = KernelCall(step, side, weight, chain)
        if call.is_one_matrix:
            yield call


def _is_only_rearranged(array: GraphArray) -> bool:
    """Whether an array holds a weight's entries, none changed and none repeated."""
    while array.weight is None:
        step = array.step
        if step is None or step.kind != "move" or array.size > step.inputs[0].size:
            return False
        array = step.inputs[0]
    return True


def _weights_behind(
    array: GraphArray,
) -> Iterator[tuple[Weight, list[tuple[GraphStep, GraphArray]]]]:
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
                yield weight, [*chain, (step, source)]


def _first_use(weight: Weight) -> WeightUse | None:
    """Follows a weight through the steps that hold no data, to the first that does."""
    # For each array on the way: the role that the way gives, if any, and the offset.
    ways = {weight.array: ("", 0.0)}
    pending = [(step.number, step) for step in weight.array.readers]
    heapq.heapify(pending)
    seen = set(weight.array.readers)
    while pending:
        _, step = heapq.heappop(pending)
        source = next(array for array in step.inputs if array in ways)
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
        for array in step.outputs:
            ways[array] = (role, offset)
            for reader in set(array.readers) - seen:
                seen.add(reader)
                heapq.heappush(pending, (reader.number, reader))
    return None
