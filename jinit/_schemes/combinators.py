"""Schemes made of other schemes."""

import dataclasses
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
from jinit._core.geometry import Geometry, Section, Shape, with_size
from jinit._core.scheme import InitializerLike, Resolver, resolve
from jinit._jax.tracers import is_traced
from jinit._random.precision import DType, kind_of, working_dtype
from jinit._schemes.basic import constant_draw
from jinit._schemes.foreign import as_scheme, checked


@draw_type
class Scaled(Draw):
    """`inner` times `factor`. The slot carries the factor to where values round."""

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
        if inner is None:
            return None
        factor = float(self.factor)
        return Moments(inner.mean * factor, inner.std * abs(factor))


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
        # Integers have no rounding step, so their product is made and checked here.
        is_known_integer = kind_of(dtype) == "i" and not is_traced(factor)
        if is_known_integer and isinstance(draw, Constant):
            return constant_draw(draw.value.astype(float) * factor, dtype)
        return Scaled(draw, factor * 1.0)

    return resolver


def _fold_in(key: Any, number: int) -> Any:
    """`jax.random.fold_in`, or None for the absent key of a draw that needs none."""
    return None if key is None else jax.random.fold_in(key, number)


@draw_type
class Blocks(Draw):
    """Draws side by side along `axis`, each with a key of its own."""

    own_traits = DETERMINISTIC
    blocks: tuple[Draw, ...]
    axis: int = static()
    sizes: Shape = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        filled, start = [], 0
        for number, size in enumerate(self.sizes):
            old = slot.old
            if old is not None:
                old = lax.slice_in_dim(old, start, start + size, axis=self.axis)
            shape = with_size(slot.shape, self.axis, size)
            part = dataclasses.replace(slot, shape=shape, old=old)
            filled.append(self.blocks[number].sample(_fold_in(key, number), part))
            start += size
        return jnp.concatenate(filled, self.axis)

    def moments(self) -> Moments | None:
        blocks = zip(self.sizes, self.blocks, strict=True)
        return mixture([(size, block.moments()) for size, block in blocks])


def _block_lengths(
    shape: Shape, axis: int, count: int, sizes: Sequence[int] | None
) -> Shape:
    """The lengths of `count` blocks that fill `axis`: `sizes`, or else equal ones."""
    length = shape[axis]
    lengths = (length // count,) * count if sizes is None else tuple(map(int, sizes))
    if sum(lengths) != length:
        raise ValueError(
            f"Axis {axis} of shape {shape} does not split into blocks of "
            f"{lengths}. Give sizes= that add up to {length}."
        )
    return lengths


def _is_one_block_each(
    section: Section, count: int, sizes: Sequence[int] | None
) -> bool:
    """Whether the blocks are the gates or projections of the section's leaf.

    If not, they must be meant to divide this one section.
    """
    if count == len(section.sizes) and (not sizes or tuple(sizes) == section.lengths):
        return True
    if section.is_singled_out:
        return False
    raise ValueError(
        f"This leaf holds {len(section.sizes)} gates or projections, of sizes "
        f"{section.lengths} along axis {section.axis}. Give one block for each, or a "
        "rule for each with where(gate=...) or where(projection=...)."
    )


def _checked_blocks(inits: Any) -> tuple[Any, ...]:
    """The `inits` of `blocks`, required to be one or more initializers."""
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
    the leaf's outputs. The blocks are equal unless `sizes` says otherwise. A leaf that
    is known to hold gates or projections takes one block for each, in stored order.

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
        # Where a leaf is cut twice, its outputs are cut last.
        default = weight.sections[-1].axis if weight.sections else weight.block_axis
        (cut,) = locate("axis", default if axis is None else axis, weight.shape)
        section = weight.section_on(cut)
        # Within a block, an array or a row number refers to that block.
        others = tuple(other for other in weight.sections if other is not section)
        weight = dataclasses.replace(weight, sections=others)
        if section and _is_one_block_each(section, len(schemes), sizes):
            return resolve(schemes[section.number], weight, dtype)
        lengths = _block_lengths(weight.shape, cut, len(schemes), sizes)
        draws = tuple(
            resolve(scheme, weight.block(cut, length), dtype)
            for scheme, length in zip(schemes, lengths, strict=True)
        )
        return Blocks(draws, cut, lengths)

    return resolver


@draw_type
class Rows(Draw):
    """`base`, but with `rows` at these `indices` of its `length` rows."""

    own_traits = DETERMINISTIC
    base: Draw
    rows: tuple[Draw, ...]
    indices: Shape = static()
    length: int = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        values = self.base.sample(key, slot)
        position = lax.broadcasted_iota(np.int32, slot.shape, 0)
        # A number that no block has, so that no row shares a key with one of the base.
        key = _fold_in(key, 2**31 - 1)
        for index, row in zip(self.indices, self.rows, strict=True):
            old = None if slot.old is None else slot.old[index]
            part = dataclasses.replace(slot, shape=slot.shape[1:], old=old)
            drawn = jnp.broadcast_to(row.sample(_fold_in(key, index), part), slot.shape)
            values = lax.select(position == index, drawn, values)
        return values

    def moments(self) -> Moments | None:
        rest = (self.length - len(self.rows), self.base.moments())
        return mixture([rest, *((1, row.moments()) for row in self.rows)])


def _checked_rows(rows: Any) -> dict[int, Any]:
    """The `rows` of `with_rows`, required to map row numbers to initializers."""
    if not isinstance(rows, dict) or not all(map(is_integer, rows)):
        raise TypeError(
            f"rows={rows!r} must map row numbers to initializers: {{0: zeros}}."
        )
    return {index: checked(row) for index, row in rows.items()}


def _places_of_rows(rows: list[int], weight: Geometry) -> dict[int, int]:
    """For each of these row numbers that falls in `weight`, its place there.

    The numbers count the rows of the whole leaf, of which `weight` may be one section.
    """
    shape, section = weight.shape, weight.section_on(0)
    held: Sequence[int] = range(shape[0] if shape else 0)
    length = len(held)
    if section and not section.is_singled_out:
        held, length = section.indices.tolist(), sum(section.lengths)
        shape = with_size(shape, 0, length)
    if not shape or not all(-length <= row < length for row in rows):
        raise ValueError(
            f"Rows {rows} are not all within shape {shape}, whose first axis has "
            f"{length}."
        )
    if len({row % length for row in rows}) < len(rows):
        raise ValueError(f"Rows {rows} name a row twice. List each once.")
    return {row: held.index(row % length) for row in rows if row % length in held}


def _one_row(weight: Geometry) -> Geometry:
    """A row of `weight`. Like a bias, it counts the fans of the whole."""
    if not weight.in_tree and len(weight.shape) >= 2:
        weight = Axes().apply(weight)
    sections = tuple(
        dataclasses.replace(section, axis=section.axis - 1)
        for section in weight.sections
        if section.axis > 0
    )
    kernel = weight if weight.fans else None
    return Geometry(
        weight.shape[1:], kernel=kernel, sections=sections, in_tree=weight.in_tree
    )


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
        places = _places_of_rows(list(schemes), weight)
        draw = resolve(base, weight, dtype)
        if not places:
            return draw
        draws = tuple(resolve(schemes[row], _one_row(weight), dtype) for row in places)
        return Rows(draw, draws, tuple(places.values()), weight.shape[0])

    return resolver
