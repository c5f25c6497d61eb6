"""Arrays that are described first, and read later.

A `Lazy` has a shape, a dtype, and a way to write any *box* of itself into a buffer. A
box is a slice on every axis, such as the part that one device holds. Cuts, transposes,
reshapes and joins only translate the box and pass it on. So a tensor goes from its file
straight to its place in a shard, with no copy in between.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jinit._core.geometry import Shape, with_size, without_axes
from jinit._jax.tracers import is_traced
from jinit._random.precision import DType, float_info, kind_of

Box: TypeAlias = tuple[slice, ...]  # with a start and a stop on every axis

_CHUNK_BYTES = 2**20  # so that a chunk is transposed within the processor's cache


def everything(shape: Shape) -> Box:
    """The box that covers a whole array."""
    return tuple(slice(0, size) for size in shape)


def extent(box: Box) -> Shape:
    """The shape of what a box covers."""
    return tuple(span.stop - span.start for span in box)


def with_span(box: Box, axis: int, start: int, stop: int) -> Box:
    """`box` with another start and stop on one axis."""
    return (*box[:axis], slice(start, stop), *box[axis + 1 :])


def chunks(
    values: "Lazy", out: np.ndarray, box: Box
) -> Iterator[tuple[np.ndarray, Box]]:
    """Splits a box and its buffer `out` alike, into runs of a few stored rows."""
    axis = next((n for n, size in enumerate(out.shape) if size > 1), None)
    if axis is None:
        yield out, box
        return
    row = math.prod(values.shape[axis + 1 :]) * values.dtype.itemsize
    step, first = max(_CHUNK_BYTES // max(row, 1), 1), box[axis].start
    for start in range(0, out.shape[axis], step):
        stop = min(start + step, out.shape[axis])
        piece = out[with_span(everything(out.shape), axis, start, stop)]
        yield piece, with_span(box, axis, first + start, first + stop)


def overflows(values: Any, dtype: DType) -> bool:
    """Whether any finite value lies beyond the range of `dtype`."""
    if values.dtype == dtype or not values.size:
        return False
    if kind_of(values.dtype) == kind_of(dtype) == "i" and dtype != np.bool_:
        limits = jnp.iinfo(dtype)  # type: ignore[no-untyped-call]
        return int(values.min()) < limits.min or int(values.max()) > limits.max
    if kind_of(dtype) != "f" or kind_of(values.dtype) != "f":
        return False
    largest = float(float_info(dtype).max)
    # bfloat16 has float32's range, to rounding.
    if float(float_info(values.dtype).max) / 2 < largest:
        return False
    sizes = abs(values)
    with np.errstate(invalid="ignore"):
        return bool(((sizes > largest) & (sizes < math.inf)).any())


def store(out: np.ndarray, values: np.ndarray) -> None:
    """Writes `values` into `out`, rounded to its dtype."""
    if overflows(values, out.dtype):
        raise ValueError(f"The source has values beyond the range of {out.dtype}.")
    np.copyto(out, values, casting="unsafe")


@dataclasses.dataclass(frozen=True, eq=False)
class Lazy:
    """An array that has not been read yet. It is made from the arrays `inputs`."""

    shape: Shape
    dtype: DType
    inputs: tuple["Lazy", ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_on_host(self) -> bool:
        """False if it comes from a JAX array, which may be traced or on many hosts."""
        return all(operand.is_on_host for operand in self.inputs)

    def fill(self, out: np.ndarray, box: Box) -> None:
        """Writes one box of the values into `out`, which may be a view."""
        raise NotImplementedError

    def in_jax(self) -> Any:
        """All the values. Those that are in JAX already stay there."""
        return self.read()

    def read(self, box: Box | None = None) -> np.ndarray:
        """One box of the values, or all of them, in a new array."""
        box = everything(self.shape) if box is None else box
        out = np.empty(extent(box), self.dtype)
        if out.size:
            self.fill(out, box)
        return out

    def cut(self, axis: int, start: int, stop: int) -> "Lazy":
        """The entries from `start` to `stop` along one axis."""
        if (start, stop) == (0, self.shape[axis]):
            return self
        shape = with_size(self.shape, axis, stop - start)
        return _Cut(shape, self.dtype, (self,), axis, start)

    def layer(self, axes: Shape, place: Sequence[int]) -> "Lazy":
        """One layer of a stack, without the stack's `axes`."""
        values = self
        for axis, position in zip(axes, place, strict=True):
            values = values.cut(axis, position, position + 1)
        return values.reshaped(without_axes(self.shape, axes))

    def transposed(self, axes: Sequence[int]) -> "Lazy":
        if list(axes) == list(range(self.ndim)):
            return self
        shape = tuple(self.shape[axis] for axis in axes)
        return _Transposed(shape, self.dtype, (self,), tuple(axes))

    def moved_to(self, axes: Sequence[int]) -> "Lazy":
        """Undoes `transposed(axes)`: axis `n` becomes axis `axes[n]`."""
        return self.transposed(np.argsort(axes).tolist())

    def swapped(self, axis: int) -> "Lazy":
        """Swaps an axis with the next one."""
        return self.transposed(
            (*range(axis), axis + 1, axis, *range(axis + 2, self.ndim))
        )

    def reshaped(self, shape: Shape) -> "Lazy":
        assert math.prod(shape) == math.prod(self.shape)
        return self if shape == self.shape else _Reshaped(shape, self.dtype, (self,))

    def unflattened(self, axis: int, sizes: Shape) -> "Lazy":
        """Splits one axis into several, which have these sizes."""
        return self.reshaped((*self.shape[:axis], *sizes, *self.shape[axis + 1 :]))


@dataclasses.dataclass(frozen=True, eq=False)
class Held(Lazy):
    """A NumPy or JAX array that is in memory."""

    array: Any

    @property
    def is_on_host(self) -> bool:
        return not isinstance(self.array, jax.Array)

    def fill(self, out: np.ndarray, box: Box) -> None:
        for piece, rows in chunks(self, out, box):
            store(piece, np.asarray(self.array)[rows])

    def in_jax(self) -> Any:
        return self.array


def held(array: Any) -> Held:
    """Wraps a NumPy or JAX array."""
    return Held(tuple(array.shape), array.dtype, (), array)


def filled(shape: Shape, dtype: Any, value: float) -> Lazy:
    """An array full of one value, which takes no memory."""
    return held(np.broadcast_to(np.array(value, dtype), shape))


@dataclasses.dataclass(frozen=True, eq=False)
class _Cut(Lazy):
    """The entries of its input from `start` on, along one axis."""

    axis: int
    start: int

    def fill(self, out: np.ndarray, box: Box) -> None:
        span = box[self.axis]
        start, stop = self.start + span.start, self.start + span.stop
        self.inputs[0].fill(out, with_span(box, self.axis, start, stop))

    def in_jax(self) -> Any:
        stop = self.start + self.shape[self.axis]
        box = with_span(everything(self.shape), self.axis, self.start, stop)
        return self.inputs[0].in_jax()[box]


@dataclasses.dataclass(frozen=True, eq=False)
class _Transposed(Lazy):
    """Its input, with the axes in the order `axes`."""

    axes: Shape

    def fill(self, out: np.ndarray, box: Box) -> None:
        back = np.argsort(self.axes)
        self.inputs[0].fill(
            out.transpose(tuple(back)), tuple(box[axis] for axis in back)
        )

    def in_jax(self) -> Any:
        return self.inputs[0].in_jax().transpose(self.axes)


def _axis_groups(shape: Shape, ends: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yields the first axis of each group of axes, and its stride within the group.

    A group ends where the product of the sizes so far reaches one of `ends`. For the
    shape (2, 3, 4) and the ends (1, 6, 24), the groups are (2, 3) and (4,).
    """
    before = [math.prod(shape[:axis]) for axis in range(len(shape))]
    for start, end in itertools.pairwise(ends):
        axis = next(n for n, size in enumerate(shape) if before[n] * size > start)
        yield axis, end // (start * shape[axis])


@dataclasses.dataclass(frozen=True, eq=False)
class _Reshaped(Lazy):
    """Its input in another shape. A box here may be no box there."""

    def fill(self, out: np.ndarray, box: Box) -> None:
        (source,) = self.inputs
        ours, theirs = self._cover(box)
        if ours == box:
            view = out.reshape(extent(theirs))
            if np.may_share_memory(view, out):
                return source.fill(view, theirs)
        # Read a larger box, and keep the wanted part of it.
        within = tuple(
            slice(span.start - wide.start, span.stop - wide.start)
            for span, wide in zip(box, ours, strict=True)
        )
        store(out, source.read(theirs).reshape(extent(ours))[within])

    def _cover(self, box: Box) -> tuple[Box, Box]:
        """A box around `box` that is a box of the input too, in both shapes."""
        shapes = (self.shape, self.inputs[0].shape)
        # A reshape mixes axes only within groups that have equal sizes on both sides.
        products = [{1, *np.cumprod(shape).tolist()} for shape in shapes]
        ends = sorted(products[0] & products[1])
        ours, theirs = map(everything, shapes)
        groups = zip(*(_axis_groups(shape, ends) for shape in shapes), strict=True)
        for (axis, stride), (their_axis, their_stride) in groups:
            unit = math.lcm(stride, their_stride)
            start = box[axis].start * stride // unit * unit
            stop = -(-box[axis].stop * stride // unit) * unit
            ours = with_span(ours, axis, start // stride, stop // stride)
            theirs = with_span(
                theirs, their_axis, start // their_stride, stop // their_stride
            )
        return ours, theirs

    def in_jax(self) -> Any:
        return self.inputs[0].in_jax().reshape(self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class _Joined(Lazy):
    """Its inputs, concatenated along one axis."""

    axis: int

    def fill(self, out: np.ndarray, box: Box) -> None:
        axis, span, first = self.axis, box[self.axis], 0
        for operand in self.inputs:
            start = max(span.start, first)
            stop = min(span.stop, first + operand.shape[axis])
            if start < stop:
                place = (start - span.start, stop - span.start)
                piece = out[with_span(everything(out.shape), axis, *place)]
                operand.fill(piece, with_span(box, axis, start - first, stop - first))
            first += operand.shape[axis]

    def in_jax(self) -> Any:
        pieces = [piece.in_jax().astype(self.dtype) for piece in self.inputs]
        return jnp.concatenate(pieces, self.axis)


def joined(pieces: Sequence[Lazy], axis: int) -> Lazy:
    """The pieces side by side along an axis, in the widest of their dtypes."""
    if len(pieces) == 1:
        return pieces[0]
    size = sum(piece.shape[axis] for piece in pieces)
    shape = with_size(pieces[0].shape, axis, size)
    dtype = max((piece.dtype for piece in pieces), key=lambda dtype: dtype.itemsize)
    return _Joined(shape, dtype, tuple(pieces), axis)


def stacked(layers: Sequence[Lazy]) -> Lazy:
    """The layers along a new first axis."""
    return joined([layer.reshaped((1, *layer.shape)) for layer in layers], 0)


def stacked_along(layers: Sequence[Lazy], axes: Shape, sizes: Shape) -> Lazy:
    """Stacks layers, given in row-major order, along new axes of these sizes."""
    stack = stacked(layers).unflattened(0, sizes)
    return stack.moved_to((*axes, *without_axes(tuple(range(stack.ndim)), axes)))


@dataclasses.dataclass(frozen=True, eq=False)
class Computed(Lazy):
    """`function(*inputs)`. Unless it is elementwise, each box reads whole inputs."""

    function: Callable[..., Any]
    is_elementwise: bool = False

    def fill(self, out: np.ndarray, box: Box) -> None:
        if not self.is_elementwise:
            result = self.function(*(operand.read() for operand in self.inputs))
            return store(out, np.asarray(result)[box])
        for piece, rows in chunks(self, out, box):
            result = self.function(*(operand.read(rows) for operand in self.inputs))
            store(piece, np.asarray(result))

    def in_jax(self) -> Any:
        return self.function(*(operand.in_jax() for operand in self.inputs))


@dataclasses.dataclass(frozen=True, eq=False)
class Unreadable(Lazy):
    """An entry of a source that has no values. Using it is an error, for `reason`."""

    reason: str


def unreadable(shape: Shape, reason: str) -> Lazy:
    """An `Unreadable`, whose dtype is of no account."""
    return Unreadable(shape, np.dtype(np.float32), (), reason)


def checked(
    values: Lazy, others: Sequence[Lazy], holds: Callable[..., object], complaint: str
) -> Lazy:
    """`values`, whose reading raises `complaint` unless `holds(values, *others)`."""

    def check(*arrays: Any) -> Any:
        if not is_traced(*arrays) and not holds(*arrays):
            raise ValueError(complaint)
        return arrays[0]

    return Computed(values.shape, values.dtype, (values, *others), check, True)
