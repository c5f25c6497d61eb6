"""How far apart two arrays are, when their axes may lie in different orders.

"Ours" is an array of the JAX model, and "theirs" one of the PyTorch reference.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from jinit._core.geometry import Shape
from jinit._port.formula import squeezed
from jinit._port.graph import GraphArray
from jinit._port.layers import Sibling
from jinit._port.recording import Assumptions

_ROWS_SOUGHT, _SKETCH_WIDTH = 32, 16


class Measurement(NamedTuple):
    """How a layer's input, or the outputs, compare with the reference's."""

    difference: float
    arrays: Sequence[GraphArray]  # those of ours that were compared
    theirs: GraphArray | None = None  # the counterpart of the first of those
    siblings: Sequence[Sibling] = ()  # their kernels that had this input
    factor: float = 1.0  # ours was divided by this first


def relative_difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The norm of the difference, over that of theirs. Infinite if either has NaNs."""
    distance = float(np.linalg.norm(ours - theirs))
    if math.isnan(distance):
        return math.inf
    return distance / max(float(np.linalg.norm(theirs)), 1e-30)


def axis_orders(shape: Shape, target: Shape) -> list[Shape]:
    """The orders of the axes that turn one shape into another, the plainest first.

    If none does, a reshape must follow, and any order may be the right one.
    """

    def fits(order: Shape) -> bool:
        return tuple(shape[axis] for axis in order) == target

    orders = list(itertools.permutations(range(len(shape))))
    return list(filter(fits, orders)) or orders


def rearrangements(values: np.ndarray, shape: Shape) -> Iterator[np.ndarray]:
    """The ways in which an array of the same size may lie in this shape."""
    values = values.squeeze()
    for order in axis_orders(values.shape, squeezed(shape)):
        yield values.transpose(order).reshape(shape)


def output_difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest difference of an entry, over the largest of their entries.

    Their axes are put in the order in which that is least.
    """
    if ours.size != theirs.size:
        return math.inf
    ours = ours.astype(np.result_type(ours, np.float32), copy=False)
    smallest = math.inf
    for arranged in rearrangements(theirs.astype(ours.dtype, copy=False), ours.shape):
        # Both sides may mask logits with infinities.
        differs = ours != arranged
        distance = np.abs(ours[differs] - arranged[differs]).max(initial=0)
        scale = np.abs(arranged[np.isfinite(arranged)]).max(initial=1e-30)
        if np.isfinite(distance):
            smallest = min(smallest, float(distance) / float(scale))
    return smallest


class OutputPair(NamedTuple):
    """The names of two outputs that belong together, and how far they differ."""

    ours: str
    theirs: str
    difference: float
    is_guess: bool  # only their values say that the two belong together


def pair_outputs(
    ours: Mapping[str, np.ndarray],
    theirs: Mapping[str, np.ndarray],
    assumptions: Assumptions,
) -> list[OutputPair]:
    """Pairs outputs of one size: by their keys, by their order, or else by values."""

    def difference(our_name: str, their_name: str) -> float:
        return output_difference(ours[our_name], theirs[their_name])

    forced = assumptions.forced_outputs
    our_free = [name for name in ours if name not in forced]
    their_free = [name for name in theirs if name not in forced.values()]
    declared, guessed = dict(forced), {}
    for size in dict.fromkeys(ours[name].size for name in our_free):
        our_names = [name for name in our_free if ours[name].size == size]
        their_names = [name for name in their_free if theirs[name].size == size]
        declared |= _declared_pairs(our_names, their_names, assumptions.in_order)
        our_rest = [name for name in our_names if name not in declared]
        their_rest = [name for name in their_names if name not in declared.values()]
        costs = np.zeros((len(our_rest), len(their_rest)))
        for row, column in np.ndindex(costs.shape):
            costs[row, column] = min(difference(our_rest[row], their_rest[column]), 1e9)
        rows, columns = scipy.optimize.linear_sum_assignment(costs)
        for row, column in zip(rows, columns, strict=True):
            guessed[our_rest[row]] = their_rest[column]
    return [
        OutputPair(name, their_name, difference(name, their_name), name in guessed)
        for name, their_name in (declared | guessed).items()
    ]


def _declared_pairs(
    our_names: Sequence[str], their_names: Sequence[str], in_order: bool
) -> dict[str, str]:
    """The outputs that have the same key, or the same place in a tuple.

    The order of a dict says nothing, since JAX sorts its keys.
    """

    def has_key(name: str) -> bool:
        return any(map(str.isalpha, name))

    pairs = {name: name for name in filter(has_key, our_names) if name in their_names}
    our_places = [name for name in our_names if not has_key(name)]
    their_places = [name for name in their_names if not has_key(name)]
    if in_order and len(our_places) == len(their_places):
        pairs.update(zip(our_places, their_places, strict=True))
    return pairs


class LayerInput:
    """What goes into a kernel: a column for each feature, and rows in any order."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix.astype(np.result_type(matrix, np.float32), copy=False)
        self.rows, self.width = matrix.shape
        self.feature_sizes = np.linalg.norm(self.matrix, axis=0)
        self._sorted_sizes = np.sort(self.feature_sizes)

    def factor_over(self, theirs: "LayerInput") -> float:
        """How many times as large its entries are, on the whole."""
        sizes = np.linalg.norm([self.feature_sizes, theirs.feature_sizes], axis=1)
        return float(sizes[0] / sizes[1] * math.sqrt(theirs.rows / self.rows))

    def divided(self, factor: float) -> "LayerInput":
        return self if factor == 1 else LayerInput(self.matrix / factor)

    def least_difference(
        self, theirs: "LayerInput", up_to_scale: bool = False
    ) -> float:
        """A quick lower bound on `compare`, from the features' sizes alone."""
        if self.rows != theirs.rows:
            return math.inf if up_to_scale else 0.0
        factor = self.factor_over(theirs) if up_to_scale else 1.0
        return relative_difference(self._sorted_sizes / factor, theirs._sorted_sizes)

    def compare(
        self, theirs: "LayerInput", may_reorder: bool
    ) -> tuple[float, np.ndarray | None]:
        """How far two inputs of one width differ, and their feature for each of ours.

        The second is None if the features are in the same order.
        """
        if self.rows != theirs.rows:
            fewer, more = sorted([self, theirs], key=lambda side: side.rows)
            return fewer._difference_within(more), None
        plain = relative_difference(self._sorted, theirs._sorted)
        # Another order is worth a search if the features agree once they are sorted.
        least = self.least_difference(theirs)
        if not may_reorder or least > 0.05 or plain < max(10 * least, 1e-4):
            return plain, None

        def misfit(order: np.ndarray) -> float:
            return relative_difference(self._summary, theirs._summary[:, order])

        order = min(_regroupings(self.width), key=misfit)
        difference = relative_difference(self._sorted, theirs._sorted[:, order])
        return (difference, order) if difference < plain / 2 else (plain, None)

    @functools.cached_property
    def _sorted(self) -> np.ndarray:
        """Each feature's values in rising order, which no order of rows changes."""
        return np.sort(self.matrix, axis=0)

    @functools.cached_property
    def _summary(self) -> np.ndarray:
        """Each feature's least, middle and largest value."""
        return self._sorted[[0, self.rows // 2, -1]]

    @functools.cached_property
    def _sketch(self) -> np.ndarray:
        """The rows along a few fixed random directions, to find neighbours fast."""
        directions = np.random.default_rng(0).normal(size=(self.width, _SKETCH_WIDTH))
        return np.asarray(np.nan_to_num(self.matrix.real) @ directions)

    def _difference_within(self, larger: "LayerInput") -> float:
        """How far some of these rows are from the nearest of the other's.

        One side may take only an expert's tokens, one time step, or an unpadded image.
        """
        sought = np.linspace(0, self.rows - 1, min(self.rows, _ROWS_SOUGHT), dtype=int)
        distances = scipy.spatial.distance.cdist(self._sketch[sought], larger._sketch)
        return relative_difference(
            larger.matrix[distances.argmin(1)], self.matrix[sought]
        )


def _regroupings(width: int) -> Iterator[np.ndarray]:
    """The orders that come from flattening two or three axes in another order."""
    divisors = [size for size in range(2, width // 2 + 1) if width % size == 0]
    features = np.arange(width, dtype=np.int32)
    yield features
    for size in divisors:
        yield features.reshape(size, -1).T.ravel()
    for first, second in itertools.product(divisors, repeat=2):
        if width % (first * second) == 0 and first * second < width:
            for order in ((0, 2, 1), (1, 0, 2), (2, 1, 0)):
                yield features.reshape(first, second, -1).transpose(order).ravel()
