"""A draw is a scheme resolved for one weight: a distribution with its numbers.

`he_normal()` is a scheme. For a weight with 50 inputs, its draw is a truncated normal
with a std of 0.2. A draw's `sample` fills a `Slot`, which gives the shape and dtype.

Draws are pytrees whose numbers are leaves, so one compiled program serves every
scale, and a traced scale needs no special case.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jinit._core.geometry import Shape
from jinit._core.sharding import in_device_memory, is_offloaded
from jinit._jax.tracers import is_traced
from jinit._random.precision import DType, round_once, working_dtype


class Moments(NamedTuple):
    """The mean and standard deviation over all entries of an array."""

    mean: float
    std: float


@dataclasses.dataclass(frozen=True)
class Slot:
    """The array that a draw fills.

    A draw computes in the `working` dtype and ends with `finish`, so that its values
    are rounded to a narrow dtype only once.
    """

    shape: Shape
    dtype: DType
    old: Any = None  # its present values, if the draw reads them
    factor: Any = None  # applied before rounding, so that rounding happens once

    @property
    def working(self) -> DType:
        """The dtype to compute in: float32 in place of any narrower float."""
        return working_dtype(self.dtype)

    @property
    def real(self) -> DType:
        """The working dtype, or that of its real part if it is complex."""
        return np.finfo(self.working).dtype

    def number(self, value: Any) -> jax.Array:
        """One of a draw's numbers, as an array of the `real` dtype."""
        return jnp.asarray(value, self.real)

    def widened(self) -> "Slot":
        """The slot for an intermediate result, which is neither scaled nor rounded."""
        return Slot(self.shape, self.working, self.old)

    def times(self, values: jax.Array, number: Any) -> jax.Array:
        """`values * number`, in the dtype of `values`."""
        return values * jnp.asarray(number).astype(values.dtype)

    def finish(self, values: Any, low: Any = None, high: Any = None) -> jax.Array:
        """Multiplies `values` by the factor, rounds them, and broadcasts them.

        If they lie between `low` and `high`, rounding doesn't take them outside.
        """
        values = jnp.asarray(values).astype(self.working)
        if self.factor is not None:
            values = self.times(values, self.factor)
            if low is not None:
                low, high = self.times(low, self.factor), self.times(high, self.factor)
                low, high = jnp.minimum(low, high), jnp.maximum(low, high)
        return jnp.broadcast_to(round_once(values, self.dtype, low, high), self.shape)


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a draw can fill, and what it needs to do so."""

    kinds: str = "f"  # the dtypes it can fill: "f" real floats, "c" complex, "i" ints
    is_random: bool = True
    reads_old: bool = False  # needs the parameter's present values
    couples_elements: bool = False  # needs the whole matrix, as a factorization does

    def combined_with(self, other: "Traits") -> "Traits":
        """The traits of a draw with two parts: what both can fill, and either needs."""
        return Traits(
            kinds="".join(kind for kind in self.kinds if kind in other.kinds),
            is_random=self.is_random or other.is_random,
            reads_old=self.reads_old or other.reads_old,
            couples_elements=self.couples_elements or other.couples_elements,
        )


class Draw:
    """A distribution over arrays. Subclasses are decorated with `@draw_type`."""

    # The traits of this draw alone, without those of its children.
    own_traits: ClassVar[Traits] = Traits()
    # True if, with scalar numbers, an entry depends only on the key and its flat
    # index. Such a draw can be sampled as a flat vector and reshaped.
    is_shapeless: ClassVar[bool] = False
    # Not a dataclass field, or each fan would compile a program of its own.
    counted_fans: tuple[Any, Any] = (None, None)

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        """An array of the slot's shape and dtype."""
        raise NotImplementedError

    def moments(self) -> Moments | None:
        """The expected mean and std of the entries, if they can be known."""
        return None

    def children(self) -> tuple["Draw", ...]:
        """The draws that this one is made of: those in its fields, in order."""
        leaves = jax.tree.leaves(list(vars(self).values()), is_leaf=_is_draw)
        return tuple(filter(_is_draw, leaves))

    def noting_fans(self, fan_in: Any, fan_out: Any) -> Self:
        """Records the fans that the scale came from, for a plan to show."""
        object.__setattr__(self, "counted_fans", (fan_in, fan_out))
        return self

    def fans(self) -> tuple[Any, Any]:
        """The recorded fan in and fan out. A composite draw gives its first part's."""
        children = self.children()
        return children[0].fans() if children else self.counted_fans

    @functools.cached_property
    def traits(self) -> Traits:
        """The traits of this draw together with those of all its parts."""
        traits = self.own_traits
        for child in self.children():
            traits = traits.combined_with(child.traits)
        return traits


def _is_draw(value: object) -> bool:
    return isinstance(value, Draw)


# The traits of a constant, and of a draw that only rearranges its children.
DETERMINISTIC = Traits("fci", is_random=False)


def mixture(parts: list[tuple[float, Moments | None]]) -> Moments | None:
    """The moments of an array made of parts with these sizes and moments."""
    known = [(size, moments) for size, moments in parts if moments is not None]
    total = sum(size for size, _ in known)
    if len(known) < len(parts) or not total:
        return None
    mean = sum(size * part.mean for size, part in known) / total
    # The variance within the parts, plus the variance between their means.
    spread = sum(size * (part.std**2 + (part.mean - mean) ** 2) for size, part in known)
    return Moments(mean, (spread / total) ** 0.5)


def static() -> Any:
    """Marks a field of a draw as no pytree leaf. Each value compiles anew."""
    return dataclasses.field(metadata={"static": True})


_D = TypeVar("_D", bound=Draw)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def draw_type(cls: type[_D]) -> type[_D]:
    """Makes a subclass of `Draw` a frozen dataclass and a pytree."""
    return jax.tree_util.register_dataclass(
        dataclasses.dataclass(frozen=True, eq=False)(cls)
    )


def sample(draw: Draw, key: jax.Array, slot: Slot) -> jax.Array:
    """`draw.sample`, also for an empty shape and for arrays in host memory."""
    if 0 in slot.shape:
        return jnp.zeros(slot.shape, slot.dtype)
    draw, old = jax.tree.map(in_device_memory, (draw, slot.old))
    values: jax.Array = draw.sample(key, dataclasses.replace(slot, old=old))
    # Outside a trace, the caller moves the result back to host memory.
    if is_traced(values) and is_offloaded(slot.old):
        values = jax.device_put(values, jax.memory.Space.Host)
    return values
