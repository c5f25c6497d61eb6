"""Between a normalized kernel as it is stored and as its layer uses it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinit._apply import placement
from jinit._core.sharding import in_device_memory, sharded_call
from jinit._jax.tracers import is_tracing
from jinit._params.spec import Magnitude
from jinit._random.keys import path_key
from jinit._random.precision import working_dtype
from jinit._rules.planned import PlannedLeaf, WeightNormPlan


def _wide(values: jax.Array) -> jax.Array:
    return values.astype(working_dtype(values.dtype))


def _norm(kernel: jax.Array, link: Magnitude) -> jax.Array:
    squares = jnp.square(jnp.abs(_wide(kernel)))
    return jnp.sqrt(squares.sum(link.spanned(kernel.ndim), keepdims=True))


def _beside(values: jax.Array, kernel: jax.Array, link: Magnitude) -> jax.Array:
    """An array shaped like the magnitude, with its axes where the kernel has them."""
    own = values.squeeze([n for n, axis in enumerate(link.axes) if axis is None])
    return jnp.expand_dims(own.transpose(link.order), link.spanned(kernel.ndim))


def _effective(kernel: Any, magnitude: Any, mask: Any, *, link: Magnitude) -> Any:
    norm, gain = _norm(kernel, link), _beside(_wide(magnitude), kernel, link)
    used = _wide(kernel) * (link.factor * gain / jnp.where(norm == 0, 1, norm))
    return jnp.where(_beside(mask, kernel, link), used.astype(kernel.dtype), kernel)


def _magnitude(magnitude: Any, kernel: Any, mask: Any, *, link: Magnitude) -> Any:
    norm = _norm(kernel, link).squeeze(link.spanned(kernel.ndim)) / link.factor
    own = norm.transpose(np.argsort(link.order)).reshape(magnitude.shape)
    return jnp.where(mask, own.astype(magnitude.dtype), magnitude)


def _direction(
    kernel: Any, magnitude: Any, mask: Any, key: Any, *, link: Magnitude
) -> Any:
    """Zeros have no direction: they give NaN, or no gradient ever. So only the
    magnitude stays zero."""
    is_void = _beside(mask & (magnitude == 0), kernel, link) & (
        _norm(kernel, link) == 0
    )
    noise = jax.random.normal(key, kernel.shape, jnp.float32)
    return jnp.where(is_void, (noise / _norm(noise, link)).astype(kernel.dtype), kernel)


def _placed(
    step: Callable[..., Any], link: Magnitude, sharding: Any, *args: Any
) -> Any:
    return sharded_call(
        functools.partial(step, link=link), sharding, *map(in_device_memory, args)
    )


_compiled = jax.jit(_placed, static_argnums=(0, 1, 2))


def _updated(step: Callable[..., Any], link: Magnitude, value: Any, *args: Any) -> Any:
    """`step` gives a new `value`, which is placed as the old one is."""
    sharding = placement.own_sharding(value)
    if is_tracing(value, args):
        return _compiled(step, link, sharding, value, *args)
    values = (each if each is None else in_device_memory(each) for each in args)
    present = in_device_memory(value)
    new = _compiled(step, link, placement.own_sharding(present), present, *values)
    return new if sharding is None else jax.device_put(new, sharding)


def _pairs(
    plans: Mapping[int, PlannedLeaf],
) -> Iterator[tuple[int, int, WeightNormPlan]]:
    numbers = {each.param.path: n for n, each in plans.items() if not each.is_statistic}
    for number, planned in plans.items():
        if planned.following:
            yield numbers[planned.following.kernel], number, planned.following


def as_used(plans: Mapping[int, PlannedLeaf], values: Sequence[Any]) -> list[Any]:
    """`values` as a draw should read them: `blend` blends what the layer uses."""
    values = list(values)
    for kernel, own, following in _pairs(plans):
        draw = plans[kernel].draw
        if draw is not None and draw.traits.reads_old and following.taken.any():
            inputs = (values[kernel], values[own], following.redrawn & following.taken)
            values[kernel] = _updated(_effective, following.magnitude, *inputs)
    return values


def as_stored(
    key: jax.Array, plans: Mapping[int, PlannedLeaf], values: Sequence[Any]
) -> list[Any]:
    """`values` with each drawn kernel taken apart into magnitude and direction."""
    values = list(values)
    for kernel, own, following in _pairs(plans):
        link, redrawn = following.magnitude, following.redrawn
        inputs = (values[own], values[kernel], redrawn & following.taken)
        values[own] = _updated(_magnitude, link, *inputs)
        own_key = path_key(key, f"{following.kernel}//direction")
        values[kernel] = _updated(
            _direction, link, values[kernel], values[own], redrawn, own_key
        )
    return values
