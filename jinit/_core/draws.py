"""A draw is a scheme resolved for one weight: a distribution with its numbers.

Draws are pytrees whose numbers are leaves, so one compiled program serves every
scale, and a traced scale needs no special case.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jinit._core.geometry import Shape
from jinit._core.sharding import in_device_memory, is_offloaded
from jinit._jax.tracers import is_traced
from jinit._random.precision import DType, round_once, working_dtype


class Moments(NamedTuple):
    mean: float
    std: float


@dataclasses.dataclass(frozen=True)
class Slot:
    """The array that a draw fills."""

    shape: Shape
    dtype: DType
    old: Any = None  # its present values, if the draw reads them
    factor: Any = None  # applied before rounding, so that rounding happens once

    @property
    def working(self) -> DType:
        return working_dtype(self.dtype)

    @property
    def real(self) -> DType:
        return np.finfo(self.working).dtype

    def number(self, value: Any) -> jax.Array:
        return jnp.asarray(value, self.real)

    def widened(self) -> "Slot":
        """The slot for an intermediate result, which is neither scaled nor rounded."""
        return Slot(self.shape, self.working, self.old)

    def times(self, values: jax.Array, number: Any) -> jax.Array:
        return values * jnp.asarray(number).astype(values.dtype)

    def finish(self, values: Any, low: Any = None, high: Any = None) -> jax.Array:
        """Scales and rounds `values`, which lie between `low` and `high`."""
        values = jnp.asarray(values).astype(self.working)
        if self.factor is not None:
            values = self.times(values, self.factor)
            if low is not None:
                low, high = self.times(low, self.factor), self.times(high, self.factor)
                low, high = jnp.minimum(low, high), jnp.maximum(low, high)
        return jnp.broadcast_to(round_once(values, self.dtype, low, high), self.shape)


@dataclasses.dataclass(frozen=True)
class Traits:
    kinds: str = "f"  # the dtypes that it can fill: real floats, complex, integers
    is_random: bool = True
    reads_old: bool = False
    couples_elements: bool = False  # needs the whole matrix, as a factorization does


class Draw:
    # What the draw itself adds; `traits` counts in those that it is made of.
    own_traits: ClassVar[Traits] = Traits()
    # Given scalars, an entry depends on the key and its flat index, not on the shape.
    is_shapeless: ClassVar[bool] = False
    # The fans that its scale came from. Not a field, so that no program depends on it.
    counted_fans: tuple[Any, Any] = (None, None)

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        raise NotImplementedError

    def moments(self) -> Moments | None:
        """The expected mean and std of the entries, if they can be known."""
        return None

    def children(self) -> tuple["Draw", ...]:
        return ()

    def noting_fans(self, fan_in: Any, fan_out: Any) -> Self:
        object.__setattr__(self, "counted_fans", (fan_in, fan_out))
        return self

    def fans(self) -> tuple[Any, Any]:
        return next((child.fans() for child in self.children()), self.counted_fans)

    @property
    def traits(self) -> Traits:
        every = [self.own_traits, *(child.traits for child in self.children())]
        if len(every) == 1:
            return self.own_traits
        return Traits(
            "".join(
                kind for kind in "fci" if all(kind in each.kinds for each in every)
            ),
            any(each.is_random for each in every),
            any(each.reads_old for each in every),
            any(each.couples_elements for each in every),
        )


DETERMINISTIC = Traits("fci", is_random=False)


def mixture(parts: list[tuple[float, Moments | None]]) -> Moments | None:
    """The moments of an array made of parts with these sizes and moments."""
    known = [(size, moments) for size, moments in parts if moments is not None]
    total = sum(size for size, _ in known)
    if len(known) < len(parts) or not total:
        return None
    mean = sum(size * part.mean for size, part in known) / total
    spread = sum(size * (p.std**2 + (p.mean - mean) ** 2) for size, p in known)
    return Moments(mean, (spread / total) ** 0.5)


def static() -> Any:
    """Marks a field of a draw that shapes the program rather than feeding it."""
    return dataclasses.field(metadata={"static": True})


_D = TypeVar("_D", bound=Draw)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def draw_type(cls: type[_D]) -> type[_D]:
    return jax.tree_util.register_dataclass(
        dataclasses.dataclass(frozen=True, eq=False)(cls)
    )


def sample(draw: Draw, key: jax.Array, slot: Slot) -> jax.Array:
    if 0 in slot.shape:
        return jnp.zeros(slot.shape, slot.dtype)
    if not any(map(is_offloaded, jax.tree.leaves((draw, slot.old)))):
        return draw.sample(key, slot)
    draw, old = jax.tree.map(in_device_memory, (draw, slot.old))
    values: jax.Array = draw.sample(key, dataclasses.replace(slot, old=old))
    if is_traced(values) and is_offloaded(slot.old):  # else the caller places them
        values = jax.device_put(values, jax.memory.Space.Host)
    return values
