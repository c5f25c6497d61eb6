"""How far apart two arrays are, when their axes may lie in different orders."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from jinit._core.geometry import Shape
from jinit._port.formula import squeezed

_ROWS_SOUGHT, _SKETCH_WIDTH = 32, 16


def relative_difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The norm of the difference, over that of theirs. Infinite if either has NaNs."""
    distance = float(np.linalg.norm(ours - theirs))
    if math.isnan(distance):
        return math.inf
    return distance / max(float(np.linalg.norm(theirs)), 1e-30)


def axis_orders(shape: Shape, target: Shape) -> list[Shape]:
    """The orders of the axes that turn one shape into another, the plainest first."""
    orders = []
    if sorted(shape) == sorted(target):
        for order in itertools.permutations(range(len(shape))):
            if tuple(shape[axis] for axis in order) == target:
                orders.append(order)
    return orders


def rearrangements(values: np.ndarray, shape: Shape) -> Iterator[np.ndarray]:
    """The ways in which an array of the same size may lie in this shape."""
    values = values.squeeze()
    orders = axis_orders(values.shape, squeezed(shape))
    for order in orders or itertools.permutations(range(values.ndim)):
        yield values.transpose(order).reshape(shape)


def output_difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest difference of an entry, over the largest of their entries."""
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
    ours: str
    theirs: str
    difference: float
    is_guess: bool  # only their values say that the two belong together


def pair_outputs(
    ours: Mapping[str, np.ndarray],
    theirs: Mapping[str, np.ndarray],
    in_order: bool,
    forced: Mapping[str, str],
) -> list[OutputPair]:
    """Pairs outputs of one size: by their keys, by their order, or else by values.

    `forced` gives their output for some of ours, whatever the rest says.
    """

    def difference(our_name: str, their_name: str) -> float:
        return output_difference(ours[our_name], theirs[their_name])

    names_by_size: dict[int, tuple[list[str], list[str]]] = defaultdict(
        lambda: ([], [])
    )
    for name in ours:
        if name not in forced:
            names_by_size[ours[name].size][0].append(name)
    for name in theirs:
        if name not in forced.values():
            names_by_size[theirs[name].size][1].append(name)

    declared, guessed = dict(forced), {}
    for our_names, their_names in names_by_size.values():
        declared |= _declared_pairs(our_names, their_names, in_order)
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


class InputAgreement(NamedTuple):
    difference: float
    order: np.ndarray | None = None  # their feature for each of ours, if it is another


class LayerInput:
    """What goes into a kernel: a row for each position, in any order."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix.astype(np.result_type(matrix, np.float32), copy=False)
        self.rows, self.width = matrix.shape
        self.feature_sizes = np.linalg.norm(self.matrix, axis=0)
        self._sorted_sizes = np.sort(self.feature_sizes)

    @property
    def is_zero(self) -> bool:
        return not self.feature_sizes.any()

    def factor_over(self, theirs: "LayerInput") -> float:
        """How many times as large its entries are, on the whole."""
        sizes = np.linalg.norm([self.feature_sizes, theirs.feature_sizes], axis=1)
        return float(sizes[0] / sizes[1] * math.sqrt(theirs.rows / self.rows))

    def divided(self, factor: float) -> "LayerInput":
        return self if factor == 1 else LayerInput(self.matrix / factor)

    def least_difference(
        self, theirs: "LayerInput", up_to_scale: bool = False
    ) -> float:
        """A quick lower bound on `compare`."""
        if self.rows != theirs.rows:
            return math.inf if up_to_scale else 0.0
        factor = self.factor_over(theirs) if up_to_scale else 1.0
        return relative_difference(self._sorted_sizes / factor, theirs._sorted_sizes)

    def compare(self, theirs: "LayerInput", may_reorder: bool) -> InputAgreement:
        """How far two inputs of one width differ, and in which order of features."""
        if self.rows < theirs.rows:
            return InputAgreement(self._difference_within(theirs))
        if self.rows > theirs.rows:
            return InputAgreement(theirs._difference_within(self))
        plain = InputAgreement(relative_difference(self._sorted, theirs._sorted))
        # Another order is worth a search if the features agree once they are sorted.
        least = self.least_difference(theirs)
        if not may_reorder or least > 0.05 or plain.difference < max(10 * least, 1e-4):
            return plain

        def misfit(order: np.ndarray) -> float:
            return relative_difference(self._summary, theirs._summary[:, order])

        order = min(_regroupings(self.width), key=misfit)
        difference = relative_difference(self._sorted, theirs._sorted[:, order])
        return InputAgreement(difference, order) if difference < plain[0] / 2 else plain

    @functools.cached_property
    def _sorted(self) -> np.ndarray:
        """Each feature's values in rising order, which no order of rows changes."""
        return np.sort(self.matrix, axis=0)

    @functools.cached_property
    def _summary(self) -> np.ndarray:
        return self._sorted[[0, self.rows // 2, -1]]

    @functools.cached_property
    def _sketch(self) -> np.ndarray:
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
