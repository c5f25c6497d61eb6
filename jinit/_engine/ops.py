"""The steps that programs are made of."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import lax

from jinit._core.geometry import Shape
from jinit._engine.values import Program
from jinit._jax.jaxprs import bind
from jinit._random import sampling, threefry

ELEMENTWISE = frozenset(
    "abs add and bitcast_convert_type ceil clamp complex convert_element_type cos div "
    "eq erf erf_inv exp expm1 floor ge gt integer_pow is_finite le log log1p logistic "
    "lt max min mul ne neg nextafter not or pow reduce_precision rem round rsqrt "
    "select_n shift_left shift_right_arithmetic shift_right_logical sign sin sqrt "
    "square sub tan tanh xor".split()
)
_LOCAL = ELEMENTWISE | set(
    "broadcast_in_dim concatenate iota reshape slice squeeze stack transpose unstack "
    "random_unwrap random_wrap".split()
)


@dataclasses.dataclass(frozen=True)
class Primitive:
    primitive: Any
    params: tuple[tuple[str, Any], ...]
    # For a primitive that takes a key: its type, and the setting it was traced under.
    key_dtype: Any = None
    partitionable: bool = True

    @property
    def name(self) -> str:
        return str(self.primitive.name)

    @property
    def is_indexable(self) -> bool:
        """Whether an element's random bits depend only on the key and its index."""
        return self.partitionable and threefry.is_threefry(self.key_dtype)

    @property
    def is_local(self) -> bool:
        if self.name == "random_bits":
            return self.is_indexable and self.param("num_streams") in (None, 1)
        if self.name in ("random_fold_in", "random_split"):
            # Under `vmap`, "unsafe_rbg" derives a whole batch from its first key.
            return str(self.key_dtype) != "key<urbg>"
        return self.name in _LOCAL

    def param(self, name: str) -> Any:
        return dict(self.params).get(name)

    def with_param(self, name: str, value: Any) -> "Primitive":
        params = tuple(
            (each, value if each == name else old) for each, old in self.params
        )
        return dataclasses.replace(self, params=params)

    def __call__(self, *operands: Any) -> list[Any]:
        if self.key_dtype is None:
            return bind(self.primitive, dict(self.params), operands)
        with jax.threefry_partitionable(self.partitionable):
            if self.name == "random_bits" and self.is_local:
                operands = (threefry.unrolled(operands[0], self.param("shape")),)
            return bind(self.primitive, dict(self.params), operands)


@dataclasses.dataclass(frozen=True)
class Literal:
    """A scalar that stays in the program, for the compiler to fold."""

    dtype: Any
    value: bytes
    name = "literal"
    is_local = True

    def __call__(self, *operands: Any) -> list[Any]:
        return [np.frombuffer(self.value, self.dtype)[0]]


@dataclasses.dataclass(frozen=True)
class Broadcast:
    """Repeats its operand along new leading axes."""

    sizes: Shape
    name = "broadcast"
    is_local = True

    def __call__(self, *operands: Any) -> list[Any]:
        return [lax.broadcast(operands[0], self.sizes)]


@dataclasses.dataclass(frozen=True)
class ToScalar:
    name = "to_scalar"
    is_local = True

    def __call__(self, *operands: Any) -> list[Any]:
        return [lax.reshape(operands[0], ())]


@dataclasses.dataclass(frozen=True)
class Window:
    """A slice that takes its offsets as operands."""

    sizes: Shape
    name = "window"
    is_local = True

    def __call__(self, *operands: Any) -> list[Any]:
        array, *offsets = operands
        return [
            lax.dynamic_slice(array, offsets, self.sizes, allow_negative_indices=False)
        ]


@dataclasses.dataclass(frozen=True)
class QuickErfInv:
    name = "erf_inv"
    is_local = True

    def __call__(self, *operands: Any) -> list[Any]:
        (x,) = operands
        return [lax.select(abs(x) == 1, x * np.inf, sampling.erf_inv(x))]


@dataclasses.dataclass(frozen=True)
class ChunkBits:
    """A key's random bits for `size` elements, from a given flat index on."""

    width: int
    size: int
    name = "chunk_bits"
    is_local = True

    def __call__(self, *operands: Any) -> list[Any]:
        key, start = operands
        low = lax.add(lax.iota(np.uint32, self.size), start)
        data = jax.random.key_data(key)
        return [threefry.bits_at(data, self.width, lax.full_like(low, 0), low)]


@dataclasses.dataclass(frozen=True)
class Loop:
    """A pruned scan. It takes its carries first, and gives final carries first."""

    body: Program  # gives the next carries, and then what is stacked
    carry_at: tuple[int | None, ...]  # which carry each input of the body is, if any
    is_scanned: tuple[bool, ...]  # for each of its other inputs
    carry_count: int
    finals: tuple[int, ...]  # the carries whose final values are wanted
    length: int
    reverse: bool
    name = "loop"

    @property
    def is_local(self) -> bool:
        return not self.carry_count and self.body.is_local

    def __call__(self, *operands: Any) -> list[Any]:
        if self.is_local:
            axes = tuple(0 if each else None for each in self.is_scanned)
            return list(jax.vmap(self.body, axes, axis_size=self.length)(*operands))
        count = self.carry_count
        others = list(zip(operands[count:], self.is_scanned, strict=True))

        def step(carries: list[Any], slices: list[Any]) -> tuple[list[Any], Any]:
            supply = iter(slices)
            rest = (next(supply) if is_scanned else x for x, is_scanned in others)
            inputs = [next(rest) if n is None else carries[n] for n in self.carry_at]
            outputs = self.body(*inputs)
            return outputs[:count], outputs[count:]

        scanned = [x for x, is_scanned in others if is_scanned]
        carries, stacked = lax.scan(
            step, list(operands[:count]), scanned, self.length, self.reverse
        )
        return [*(carries[number] for number in self.finals), *stacked]
