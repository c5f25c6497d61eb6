"""Formulas: how one of our arrays is made from the reference's tensors.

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
    return tuple(size for size in shape if size != 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """One operation on its operands. The methods leave out what changes nothing."""

    kind: FormulaKind
    shape: Shape
    operands: tuple["Formula", ...] = ()
    argument: Any = None  # a tensor's name, an order of axes, indices, or a number
    axis: int = 0

    def reshaped(self, shape: Shape) -> "Formula":
        if self.kind == "reshape":
            return self.operands[0].reshaped(shape)
        if shape == self.shape:
            return self
        return Formula("reshape", shape, (self,))

    def transposed(self, axes: Sequence[int]) -> "Formula":
        if self.kind == "transpose":
            return self.operands[0].transposed([self.argument[axis] for axis in axes])
        if list(axes) == sorted(axes):
            return self
        shape = tuple(self.shape[axis] for axis in axes)
        return Formula("transpose", shape, (self,), tuple(map(int, axes)))

    def take(self, indices: np.ndarray, axis: int) -> "Formula":
        if np.array_equal(indices, np.arange(self.shape[axis])):
            return self
        if self.kind == "transpose":
            taken = self.operands[0].take(indices, self.argument[axis])
            return taken.transposed(self.argument)
        if self.kind == "take" and self.axis == axis:
            return self.operands[0].take(self.argument[indices], axis)
        shape = with_size(self.shape, axis, len(indices))
        return Formula("take", shape, (self,), indices, axis)

    def shifted(self, amount: float) -> "Formula":
        if not amount:
            return self
        return Formula("shift", self.shape, (self,), float(amount))

    def plus(self, other: "Formula") -> "Formula":
        return Formula("sum", self.shape, (self, other))

    def walk(self) -> Iterator["Formula"]:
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
        if self.kind == "reshape":
            return operands[0].reshape(self.shape)
        if self.kind == "transpose":
            return operands[0].transpose(self.argument)
        if self.kind == "take":
            return np.asarray(operands[0][self._index])
        if self.kind == "concat":
            return np.concatenate(operands, self.axis)
        if self.kind == "shift":
            return np.asarray(operands[0] + self.argument)
        return np.asarray(operands[0] + operands[1])

    def invert(self, values: Any) -> Iterator[tuple[str, Any]]:
        """Tensors that would give these values, masked where they play no part."""
        if self.kind == "tensor":
            yield self.argument, values
            return
        first = self.operands[0]
        if self.kind == "reshape":
            yield from first.invert(values.reshape(first.shape))
        elif self.kind == "transpose":
            yield from first.invert(values.transpose(np.argsort(self.argument)))
        elif self.kind == "take":
            whole = np.ma.array(np.zeros(first.shape, values.dtype), mask=True)
            whole[self._index] = values
            yield from first.invert(whole)
        elif self.kind == "concat":
            ends = np.cumsum([operand.shape[self.axis] for operand in self.operands])
            pieces = np.split(values, ends[:-1], self.axis)
            for operand, piece in zip(self.operands, pieces, strict=True):
                yield from operand.invert(piece)
        elif self.kind == "shift":
            yield from first.invert(values - self.argument)
        else:
            yield from first.invert(values)
            yield from self.operands[1].invert(np.zeros_like(values))

    @property
    def is_slice(self) -> bool:
        """Whether it takes one run of neighbouring entries."""
        return self.kind == "take" and bool((np.diff(self.argument) == 1).all())

    @property
    def _index(self) -> tuple[Any, ...]:
        indices = self.argument
        if self.is_slice:
            indices = slice(indices[0], indices[-1] + 1)
        return (*[slice(None)] * self.axis, indices)

    @functools.cached_property
    def text(self) -> str:
        """As `checkpoint` reads it. Where possible it names no size, to fit any."""
        if self.kind == "tensor":
            return f"<{self.argument}>"
        if self.kind == "concat":
            pieces = ", ".join(operand.text for operand in self.operands)
            return f"concat([{pieces}], {self.axis})"
        first = self.operands[0]
        if self.kind == "sum":
            return f"({first.text} + {self.operands[1].text})"
        if self.kind == "shift":
            sign = "+" if self.argument > 0 else "-"
            return f"({first.text} {sign} {abs(self.argument)!r})"
        if self.kind == "take":
            return first.text + self._text_of_take()
        if self.kind == "transpose":
            if self.argument == (1, 0):
                return f"{first.text}.T"
            return f"{first.text}.transpose{self.argument}"
        if self.shape == squeezed(first.shape):
            return f"{first.text}.squeeze()"
        return f"{first.text}.reshape({', '.join(map(str, self.shape))})"

    def _text_of_take(self) -> str:
        indices, whole = self.argument, self.operands[0].shape[self.axis]
        size = len(indices)
        if self.is_slice and whole % size == 0 and indices[0] % size == 0:
            return f".chunk({whole // size}, {self.axis})[{indices[0] // size}]"
        if np.array_equal(indices, np.arange(whole)[::-1]):
            return f".flip({self.axis})"
        runs = [indices]
        if strides_of(indices) is None:
            runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        grids = [repr((int(run[0]), *(strides_of(run) or ()))) for run in runs]
        return f".take({self.axis}, {', '.join(grids)})"


def tensor(name: str, shape: Shape) -> Formula:
    return Formula("tensor", shape, argument=name)


def concat(pieces: Sequence[Formula], axis: int) -> Formula:
    if len(pieces) == 1:
        return pieces[0]
    size = sum(piece.shape[axis] for piece in pieces)
    shape = with_size(pieces[0].shape, axis, size)
    return Formula("concat", shape, tuple(pieces), axis=axis)


def gathered(
    sources: Sequence[Formula], which: np.ndarray, indices: np.ndarray, axis: int
) -> Formula:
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
        return math.prod(self.matrix_shape) == math.prod(self.stored_shape)

    def to_matrix(self, stored: Formula) -> Formula:
        fine = stored.reshaped(self.fine_shape)
        for axis, indices in enumerate(self.indices):
            fine = fine.take(indices, axis)
        return fine.transposed(self.order).reshaped(self.matrix_shape)

    def to_stored(self, matrix: Formula) -> Formula:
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
