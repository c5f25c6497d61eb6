"""Schemes made of other schemes."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinit._core.axes import Axes, locate
from jinit._core.distributions import Constant
from jinit._core.draws import (
    DETERMINISTIC,
    Draw,
    Moments,
    Slot,
    Traits,
    draw_type,
    mixture,
    static,
)
from jinit._core.errors import Scalar, check_count, check_number, is_integer
from jinit._core.factory import factory_with
from jinit._core.geometry import Geometry, Shape, with_size
from jinit._core.scheme import InitializerLike, Resolver, resolve
from jinit._jax.tracers import is_traced
from jinit._random.precision import DType, kind_of, working_dtype
from jinit._schemes.basic import constant_draw
from jinit._schemes.foreign import as_scheme, checked


@draw_type
class Scaled(Draw):
    own_traits = Traits("fc", is_random=False)
    inner: Draw
    factor: Scalar

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        factor = slot.number(self.factor)
        if slot.factor is not None:
            factor *= slot.factor
        return self.inner.sample(key, dataclasses.replace(slot, factor=factor))

    def moments(self) -> Moments | None:
        inner = self.inner.moments()
        factor = float(self.factor)
        return inner and Moments(inner.mean * factor, inner.std * abs(factor))

    def children(self) -> tuple[Draw, ...]:
        return (self.inner,)


@factory_with(init=checked)
def scaled(init: InitializerLike, factor: Scalar) -> Resolver:
    """`init` times `factor`, multiplied before any rounding.

    Args:
        init: A scheme, a scheme's name, or a function `(key, shape, dtype)`.
        factor: The number to multiply by.

    Returns:
        The initializer.

    Examples:
        >>> jinit.scaled(jinit.ones, 0.25)(key, (2,))
        Array([0.25, 0.25], dtype=float32)
    """
    inner = as_scheme(init)
    check_number("factor", factor)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        draw = resolve(inner, weight, working_dtype(dtype))
        if (
            kind_of(dtype) == "i"
            and isinstance(draw, Constant)
            and not is_traced(factor)
        ):
            return constant_draw(draw.value.astype(float) * factor, dtype)
        return Scaled(draw, factor * 1.0)

    return resolver


def _fold_in(key: Any, number: int) -> Any:
    return None if key is None else jax.random.fold_in(key, number)


@draw_type
class Blocks(Draw):
    own_traits = DETERMINISTIC
    blocks: tuple[Draw, ...]
    axis: int = static()
    sizes: Shape = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        axis, filled = self.axis, []
        ends = itertools.accumulate(self.sizes)
        for number, (block, size, end) in enumerate(
            zip(self.blocks, self.sizes, ends, strict=True)
        ):
            shape = with_size(slot.shape, axis, size)
            old = slot.old
            if old is not None:
                old = lax.slice_in_dim(old, end - size, end, axis=axis)
            part = dataclasses.replace(slot, shape=shape, old=old)
            filled.append(block.sample(_fold_in(key, number), part))
        return jnp.concatenate(filled, axis)

    def moments(self) -> Moments | None:
        blocks = zip(self.sizes, self.blocks, strict=True)
        return mixture([(size, block.moments()) for size, block in blocks])

    def children(self) -> tuple[Draw, ...]:
        return self.blocks


def _block(weight: Geometry, axis: int, size: int) -> Geometry:
    block = weight.resized(axis, size)
    if weight.groups and size and axis in (weight.out_axes or ()):
        groups = max(weight.groups * size // weight.shape[axis], 1)
        return dataclasses.replace(block, groups=groups)
    return block


def _checked_blocks(inits: Any) -> tuple[Any, ...]:
    if not isinstance(inits, tuple) or not inits:
        raise TypeError(
            f"inits={inits!r} must list one initializer a block: [init] * 3."
        )
    return tuple(map(checked, inits))


@factory_with(inits=_checked_blocks)
def blocks(
    inits: Sequence[InitializerLike],
    axis: int | None = None,
    sizes: Sequence[int] | None = None,
) -> Resolver:
    """Cuts `axis` into blocks, and draws each as a weight of its own, with its fans.

    For fused projections or gates. The axis defaults to the last, or in a tree to
    the leaf's outputs. The blocks are equal unless `sizes` says otherwise.

    Args:
        inits: One initializer for each block.
        axis: The axis to cut.
        sizes: Each block's length along that axis.

    Returns:
        The initializer.

    Examples:
        >>> jinit.blocks([jinit.zeros, jinit.ones], sizes=[1, 2])(key, (3,))
        Array([0., 1., 1.], dtype=float32)
    """
    schemes = [as_scheme(init) for init in inits]
    if axis is not None and not is_integer(axis):
        raise TypeError(f"axis={axis!r} must be one axis number.")
    if sizes is not None:
        if np.ndim(sizes) != 1 or len(sizes) != len(schemes):
            raise ValueError(
                f"sizes={sizes!r} must list {len(schemes)} sizes, one a block."
            )
        for size in sizes:
            check_count("sizes", size)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        (cut,) = locate(
            "axis", weight.block_axis if axis is None else axis, weight.shape
        )
        length, (gate, gates) = weight.shape[cut], weight.gate
        if gates > 1 and cut == weight.block_axis:
            if len(schemes) != gates or set(sizes or [length]) != {length}:
                raise ValueError(
                    f"This leaf holds {gates} gates of {length}. Give one block for "
                    "each, or a rule for each with where(gate=...)."
                )
            return resolve(schemes[gate], weight, dtype)
        lengths = (length // len(schemes),) * len(schemes)
        if sizes is not None:
            lengths = tuple(map(int, sizes))
        if sum(lengths) != length:
            raise ValueError(
                f"Axis {cut} of shape {weight.shape} does not split into blocks of "
                f"{lengths}. Give sizes= that add up to {length}."
            )
        draws = (
            resolve(scheme, _block(weight, cut, size), dtype)
            for scheme, size in zip(schemes, lengths, strict=True)
        )
        return Blocks(tuple(draws), cut, lengths)

    return resolver


@draw_type
class Rows(Draw):
    own_traits = DETERMINISTIC
    base: Draw
    rows: tuple[Draw, ...]
    indices: Shape = static()
    length: int = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        values = self.base.sample(key, slot)
        position = lax.broadcasted_iota(np.int32, slot.shape, 0)
        # Apart from the keys that the base derives for its own blocks.
        key = _fold_in(key, 2**31 - 1)
        for index, row in zip(self.indices, self.rows, strict=True):
            old = None if slot.old is None else slot.old[index]
            part = dataclasses.replace(slot, shape=slot.shape[1:], old=old)
            drawn = row.sample(_fold_in(key, index), part)
            values = lax.select(
                position == index, jnp.broadcast_to(drawn, slot.shape), values
            )
        return values

    def moments(self) -> Moments | None:
        rest = (self.length - len(self.rows), self.base.moments())
        return mixture([rest, *((1, row.moments()) for row in self.rows)])

    def children(self) -> tuple[Draw, ...]:
        return (self.base, *self.rows)


def _checked_rows(rows: Any) -> dict[int, Any]:
    if not isinstance(rows, dict) or not all(map(is_integer, rows)):
        raise TypeError(
            f"rows={rows!r} must map row numbers to initializers: {{0: zeros}}."
        )
    return {index: checked(row) for index, row in rows.items()}


@factory_with(init=checked, rows=_checked_rows)
def with_rows(init: InitializerLike, rows: Mapping[int, InitializerLike]) -> Resolver:
    """`init`, with some rows of the first axis replaced, such as a padding row.

    The other rows are exactly those of `init`. In a rule, a row may be `keep`.

    Args:
        init: A scheme, a scheme's name, or a function `(key, shape, dtype)`.
        rows: An initializer for each row number. Negative ones count from the end.

    Returns:
        The initializer.

    Examples:
        >>> jinit.with_rows(jinit.ones, {0: jinit.zeros})(key, (2, 2))
        Array([[0., 0.],
               [1., 1.]], dtype=float32)
    """
    base = as_scheme(init)
    schemes = {index: as_scheme(row) for index, row in sorted(rows.items())}

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        length = weight.shape[0] if weight.shape else 0
        if not weight.shape or not all(-length <= index < length for index in schemes):
            raise ValueError(
                f"Rows {list(schemes)} are not all within shape {weight.shape}, whose "
                f"first axis has {length}."
            )
        indices = tuple(index % length for index in schemes)
        if len(set(indices)) < len(indices):
            raise ValueError(f"Rows {list(schemes)} name a row twice. List each once.")
        whole = (
            weight if weight.in_tree or len(weight.shape) < 2 else Axes().apply(weight)
        )
        lender = whole if whole.fans else None
        row = Geometry(weight.shape[1:], kernel=lender, in_tree=weight.in_tree)
        draws = tuple(resolve(scheme, row, dtype) for scheme in schemes.values())
        return Rows(resolve(base, weight, dtype), draws, indices, length)

    return resolver
