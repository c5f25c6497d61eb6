"""Formulas: how an array of the JAX model is made from PyTorch's tensors.

A formula is a small tree of NumPy operations. It can be evaluated, run backwards, and
written as the text that `jinit.checkpoint` reads, such as `<fc.weight>.T`.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from jinit._core.geometry import Shape, with_size

FormulaKind: TypeAlias = Literal[
    "tensor", "reshape", "transpose", "take", "concat", "shift", "sum"
]


def strides_of(offsets: np.ndarray) -> list[tuple[int, int]] | None:
    """The (size, stride) of nested loops that visit these offsets, the outer first.

    None if no such loops exist.
    """
    loops: list[tuple[int, int]] = []
    while len(offsets) > 1:
        steps = np.diff(offsets)
        breaks = np.flatnonzero(steps != steps[0])
        size = int(breaks[0]) + 1 if len(breaks) else len(offsets)
        if len(offsets) % size:
            return None
        grid = offsets.reshape(-1, size)
        if (np.diff(grid) != steps[0]).any():
            return None
        loops.insert(0, (size, int(steps[0])))
        offsets = grid[:, 0]
    return loops


def squeezed(shape: Shape) -> Shape:
    """The shape without its axes of size 1."""
    return tuple(size for size in shape if size != 1)


@dataclasses.dataclass(frozen=True, eq=False)
class TensorFormula:
    """One operation on its operands. The methods leave out what changes nothing."""

    kind: FormulaKind
    shape: Shape
    operands: tuple["TensorFormula", ...] = ()
    argument: Any = None  # a tensor's name, an order of axes, indices, or a number
    axis: int = 0

    def reshaped(self, shape: Shape) -> "TensorFormula":
        if self.kind == "reshape":
            return self.operands[0].reshaped(shape)
        if shape == self.shape:
            return self
        return TensorFormula("reshape", shape, (self,))

    def transposed(self, axes: Sequence[int]) -> "TensorFormula":
        if self.kind == "transpose":
            return self.operands[0].transposed([self.argument[axis] for axis in axes])
        if list(axes) == sorted(axes):
            return self
        shape = tuple(self.shape[axis] for axis in axes)
        return TensorFormula("transpose", shape, (self,), tuple(map(int, axes)))

    def take(self, indices: np.ndarray, axis: int) -> "TensorFormula":
        """The entries at these indices along an axis, as in `np.take`."""
        if np.array_equal(indices, np.arange(self.shape[axis])):
            return self
        if self.kind == "transpose":
            taken = self.operands[0].take(indices, self.argument[axis])
            return taken.transposed(self.argument)
        if self.kind == "take" and self.axis == axis:
            return self.operands[0].take(self.argument[indices], axis)
        shape = with_size(self.shape, axis, len(indices))
        return TensorFormula("take", shape, (self,), indices, axis)

    def shifted(self, amount: float) -> "TensorFormula":
        """The same with a number added to each entry."""
        if not amount:
            return self
        return TensorFormula("shift", self.shape, (self,), float(amount))

    def plus(self, other: "TensorFormula") -> "TensorFormula":
        return TensorFormula("sum", self.shape, (self, other))

    def walk(self) -> Iterator["TensorFormula"]:
        """Every operation in it, the innermost first."""
        for operand in self.operands:
            yield from operand.walk()
        yield self

    @property
    def tensor_names(self) -> list[str]:
        names = [node.argument for node in self.walk() if node.kind == "tensor"]
        return list(dict.fromkeys(names))

    def evaluate(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        """The values, which may be a view of a tensor."""
        if self.kind == "tensor":
            return tensors[self.argument]
        operands = [operand.evaluate(tensors) for operand in self.operands]
        match self.kind:
            case "reshape":
                return operands[0].reshape(self.shape)
            case "transpose":
                return operands[0].transpose(self.argument)
            case "take":
                return np.asarray(operands[0][self._index])
            case "concat":
                return np.concatenate(operands, self.axis)
            case "shift":
                return np.asarray(operands[0] + self.argument)
        return np.asarray(operands[0] + operands[1])

    def invert(self, values: Any) -> Iterator[tuple[str, Any]]:
        """Tensors that would give these values, masked where they play no part."""
        match self.kind, self.operands:
            case "tensor", _:
                yield self.argument, values
            case "reshape", [operand]:
                yield from operand.invert(values.reshape(operand.shape))
            case "transpose", [operand]:
                yield from operand.invert(values.transpose(np.argsort(self.argument)))
            case "take", [operand]:
                whole = np.ma.array(np.zeros(operand.shape, values.dtype), mask=True)
                whole[self._index] = values
                yield from operand.invert(whole)
            case "concat", operands:
                ends = np.cumsum([operand.shape[self.axis] for operand in operands])
                pieces = np.split(values, ends[:-1], self.axis)
                for operand, piece in zip(operands, pieces, strict=True):
                    yield from operand.invert(piece)
            case "shift", [operand]:
                yield from operand.invert(values - self.argument)
            case "sum", [first, second]:
                yield from first.invert(values)
                yield from second.invert(np.zeros_like(values))

    @property
    def is_slice(self) -> bool:
        """Whether it takes one run of neighbouring entries."""
        return self.kind == "take" and bool((np.diff(self.argument) == 1).all())

    @property
    def is_flip(self) -> bool:
        """Whether a "take" only reverses its axis."""
        size = self.operands[0].shape[self.axis]
        return np.array_equal(self.argument, np.arange(size)[::-1])

    @property
    def _index(self) -> tuple[Any, ...]:
        """The NumPy index of a "take". If it can be, it is a slice, to give a view."""
        indices = self.argument
        if self.is_slice:
            indices = slice(indices[0], indices[-1] + 1)
        return (*[slice(None)] * self.axis, indices)

    @functools.cached_property
    def text(self) -> str:
        """As `checkpoint` reads it. Where possible it names no size, to fit any."""
        texts = [operand.text for operand in self.operands]
        match self.kind:
            case "tensor":
                return f"<{self.argument}>"
            case "concat":
                return f"concat([{', '.join(texts)}], {self.axis})"
            case "sum":
                return f"({' + '.join(texts)})"
            case "shift":
                sign = "+" if self.argument > 0 else "-"
                return f"({texts[0]} {sign} {abs(self.argument)!r})"
            case "take":
                return texts[0] + self._text_of_take()
            case "transpose" if self.argument == (1, 0):
                return f"{texts[0]}.T"
            case "transpose":
                return f"{texts[0]}.transpose{self.argument}"
            case "reshape" if self.shape == squeezed(self.operands[0].shape):
                return f"{texts[0]}.squeeze()"
        return f"{texts[0]}.reshape({', '.join(map(str, self.shape))})"

    def _text_of_take(self) -> str:
        """A `chunk` or a `flip` if it is one, and else a `take` of nested loops."""
        indices, whole = self.argument, self.operands[0].shape[self.axis]
        size = len(indices)
        if self.is_slice and whole % size == 0 and indices[0] % size == 0:
            return f".chunk({whole // size}, {self.axis})[{indices[0] // size}]"
        if self.is_flip:
            return f".flip({self.axis})"
        runs = [indices]
        if strides_of(indices) is None:
            runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        grids = [repr((int(run[0]), *(strides_of(run) or ()))) for run in runs]
        return f".take({self.axis}, {', '.join(grids)})"


def tensor(name: str, shape: Shape) -> TensorFormula:
    """The formula that is just the tensor of this name."""
    return TensorFormula("tensor", shape, argument=name)


def concat(pieces: Sequence[TensorFormula], axis: int) -> TensorFormula:
    if len(pieces) == 1:
        return pieces[0]
    size = sum(piece.shape[axis] for piece in pieces)
    shape = with_size(pieces[0].shape, axis, size)
    return TensorFormula("concat", shape, tuple(pieces), axis=axis)


def gathered(
    sources: Sequence[TensorFormula], which: np.ndarray, indices: np.ndarray, axis: int
) -> TensorFormula:
    """Entry n along the axis is entry `indices[n]` of `sources[which[n]]`."""
    pieces, places = [], []
    for source in dict.fromkeys(which.tolist()):
        place = np.flatnonzero(which == source)
        pieces.append(sources[source].take(indices[place], axis))
        places.append(place)
    return concat(pieces, axis).take(np.argsort(np.concatenate(places)), axis)


@dataclasses.dataclass(frozen=True)
class MatrixLayout:
    """Where the (inputs, outputs) matrix that a layer applies lies in a stored array.

    The array is reshaped to `fine_shape`, each axis is indexed, and the axes are put in
    `order`.
    """

    stored_shape: Shape
    fine_shape: Shape
    indices: tuple[np.ndarray, ...]
    order: Shape
    matrix_shape: Shape

    @property
    def is_whole(self) -> bool:
        """Whether the matrix holds every entry of the stored array."""
        return math.prod(self.matrix_shape) == math.prod(self.stored_shape)

    def to_matrix(self, stored: TensorFormula) -> TensorFormula:
        """The formula of the matrix, from that of the stored array."""
        fine = stored.reshaped(self.fine_shape)
        for axis, indices in enumerate(self.indices):
            fine = fine.take(indices, axis)
        return fine.transposed(self.order).reshaped(self.matrix_shape)

    def to_stored(self, matrix: TensorFormula) -> TensorFormula:
        """The inverse of `to_matrix`, for a layout that `is_whole`."""
        ordered = matrix.reshaped(tuple(self.fine_shape[axis] for axis in self.order))
        fine = ordered.transposed(np.argsort(self.order).tolist())
        for axis, indices in enumerate(self.indices):
            fine = fine.take(np.argsort(indices), axis)
        return fine.reshaped(self.stored_shape)


def matrix_layout(
    shape: Shape, rows: np.ndarray, columns: np.ndarray
) -> MatrixLayout | None:
    """The layout of a matrix, from the flat offsets of its first column and first row.

    None if no reshape, slice, flip and transpose of the array gives that matrix.
    """
    row_loops, column_loops = strides_of(rows), strides_of(columns)
    if row_loops is None or column_loops is None:
        return None
    loops = row_loops + column_loops

    # The array's axes are split at each loop's stride, which gives the fine axes.
    strides = {math.prod(shape[axis:]) for axis in range(len(shape) + 1)}
    strides.update(abs(stride) for _, stride in loops)
    bounds = list(itertools.pairwise(sorted(strides, reverse=True)))
    if 0 in strides or any(outer % inner for outer, inner in bounds):
        return None
    fine_shape = tuple(outer // inner for outer, inner in bounds)

    # Along each fine axis, the matrix has the coordinates that its edges pass through.
    indices = []
    for outer, inner in bounds:
        coordinates = np.concatenate([rows, columns]) % outer // inner
        _, first_seen = np.unique(coordinates, return_index=True)
        indices.append(coordinates[np.sort(first_seen)])
    order = [axis for axis in range(len(bounds)) if len(indices[axis]) == 1]
    for size, stride in loops:
        for axis, (_, inner) in enumerate(bounds):
            if abs(stride) <= inner < size * abs(stride):
                order.append(axis)
    matrix_shape = (len(rows), len(columns))
    is_grid = math.prod(map(len, indices)) == math.prod(matrix_shape)
    if not is_grid or sorted(order) != list(range(len(bounds))):
        return None
    return MatrixLayout(shape, fine_shape, tuple(indices), tuple(order), matrix_shape)
