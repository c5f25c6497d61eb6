"""The ops that programs are made of: JAX's primitives, and a few of the engine's own.

A primitive that the engine doesn't know is replayed as it was traced, and is taken to
couple its elements.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jinit._core.geometry import Shape
from jinit._engine.graph import Op, Program
from jinit._jax.jaxprs import bind
from jinit._jax.primitives import LOCAL, Prim
from jinit._random import sampling, threefry


@dataclasses.dataclass(frozen=True)
class Primitive(Op):
    """One of JAX's primitives, with the parameters that it was traced with."""

    primitive: Any
    name: str
    params: tuple[tuple[str, Any], ...]
    # For a primitive that takes a key: the key's type, and `threefry_partitionable`.
    key_dtype: Any = None
    partitionable: bool = True

    @property
    def is_local(self) -> bool:
        if self.name == Prim.RANDOM_BITS:
            # With this generator, an element's bits depend on the key and its index.
            is_indexable = self.partitionable and threefry.is_threefry(self.key_dtype)
            return is_indexable and self.param("num_streams") in (None, 1)
        if self.name in (Prim.RANDOM_FOLD_IN, Prim.RANDOM_SPLIT):
            # Under `vmap`, "unsafe_rbg" derives a whole batch from its first key.
            return str(self.key_dtype) != "key<urbg>"
        return self.name in LOCAL

    def __call__(self, *operands: Any) -> list[Any]:
        if self.key_dtype is None:
            return bind(self.primitive, dict(self.params), operands)
        with jax.threefry_partitionable(self.partitionable):
            if draws_by_index(self):
                # The unrolled generator gives the same bits in one pass over memory.
                operands = (threefry.unrolled(operands[0], self.param("shape")),)
            return bind(self.primitive, dict(self.params), operands)


def draws_by_index(op: Op) -> bool:
    """Whether `op` draws random bits, each from the key and its own index alone."""
    return op.name == Prim.RANDOM_BITS and op.is_local


def is_plain_slice(op: Op) -> bool:
    """Whether `op` is a slice that skips no elements."""
    return op.name == Prim.SLICE and set(op.param("strides") or [1]) == {1}


def with_shape(op: Op, shape: Shape) -> Op:
    """The same primitive, with another `shape` parameter."""
    assert isinstance(op, Primitive)
    params = dict(op.params, shape=shape)
    return dataclasses.replace(op, params=tuple(params.items()))


@dataclasses.dataclass(frozen=True)
class FunctionOp(Op):
    """Computes `function(*settings, *operands)`. The settings are part of the program.

    The functions below are made for it.
    """

    function: Callable[..., Any]
    settings: tuple[Any, ...] = ()
    name: str = ""

    def __call__(self, *operands: Any) -> list[Any]:
        return [self.function(*self.settings, *operands)]


def scalar_from_bytes(raw: bytes, dtype: Any) -> Any:
    """Bytes compare exactly, unlike floats, for which 0.0 equals -0.0."""
    return np.frombuffer(raw, dtype)[0]


def to_scalar(array: Any) -> Any:
    """Drops the axes of an array that has one element."""
    return lax.reshape(array, ())


def slice_at(sizes: Shape, array: Any, *offsets: Any) -> Any:
    """The slice of these sizes that starts at `offsets`, which may be traced."""
    return lax.dynamic_slice(array, offsets, sizes, allow_negative_indices=False)


def quick_erf_inv(array: Any) -> Any:
    """The inverse error function without a logarithm. Its last bit may differ."""
    return lax.select(abs(array) == 1, array * np.inf, sampling.erf_inv(array))


def chunk_bits(width: int, shape: Shape, key: Any, start: Any) -> Any:
    """A key's random bits from the flat index `start` on, the same in each column."""
    low = lax.add(lax.broadcasted_iota(np.uint32, shape, 0), start)
    if len(shape) == 2:
        # This adds zero. If XLA saw that, it would split the draw into two loops.
        low += lax.broadcasted_iota(np.uint32, shape, 1) >> 2
    high = lax.full_like(low, 0)  # an index has two words of 32 bits
    return threefry.bits_at(jax.random.key_data(key), width, high, low)


def halves(columns: Any) -> Any:
    """From two equal columns of float32, each number's low and its high 16 bits."""
    shifts = 16 * lax.broadcasted_iota(np.uint32, columns.shape, 1)
    return (lax.bitcast_convert_type(columns, np.uint32) >> shifts).astype(np.uint16)


@dataclasses.dataclass(frozen=True)
class Broadcast(Op):
    """Repeats its operand along new leading axes."""

    sizes: Shape

    def __call__(self, *operands: Any) -> list[Any]:
        return [lax.broadcast(operands[0], self.sizes)]


@dataclasses.dataclass(frozen=True)
class ScanOp(Op):
    """A scan. Its operands are the first carries, and then the body's other inputs.

    Its results are the wanted final carries, and then the stacked results.
    """

    body: Program  # gives the next carries, and then what is stacked
    carry_at: tuple[int | None, ...]  # which carry each input of the body is, if any
    is_scanned: tuple[bool, ...]  # for its other inputs: whether a pass gets a slice
    carry_count: int
    wanted_carries: tuple[int, ...]
    length: int
    reverse: bool

    @property
    def is_local(self) -> bool:
        return self.carry_count == 0 and self.body.is_local

    def __call__(self, *operands: Any) -> list[Any]:
        if self.is_local:  # the passes are independent, so all can run at once
            axes = tuple(0 if is_scanned else None for is_scanned in self.is_scanned)
            return list(jax.vmap(self.body, axes, axis_size=self.length)(*operands))
        count = self.carry_count
        others = dict(enumerate(operands[count:]))
        scanned = {place: others[place] for place in others if self.is_scanned[place]}

        def one_pass(carries: list[Any], slices: dict[int, Any]) -> tuple[Any, Any]:
            """Runs the body on the carries, this pass's slices and the constants."""
            rest = iter((others | slices).values())
            inputs = [
                next(rest) if carry is None else carries[carry]
                for carry in self.carry_at
            ]
            outputs = self.body(*inputs)
            return outputs[:count], outputs[count:]

        carries, stacked = lax.scan(
            one_pass, list(operands[:count]), scanned, self.length, self.reverse
        )
        return [carries[number] for number in self.wanted_carries] + list(stacked)
