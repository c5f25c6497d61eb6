"""Reading lazy values, each device's shard straight into its own buffer."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Sharding, make_single_device_sharding

from jinit._checkpoints.files import close_files
from jinit._checkpoints.lazy import Box, Lazy, everything, extent
from jinit._core.draws import Draw
from jinit._core.geometry import Shape
from jinit._engine.runner import aligned
from jinit._random.precision import DType


def _read(values: Lazy, box: Box, dtype: DType) -> np.ndarray:
    """One box of the values, in a buffer that JAX can take over without a copy."""
    shape = extent(box)
    out = aligned(math.prod(shape), dtype).reshape(shape)
    if out.size:
        values.fill(out, box)
    return out


def load(values: Lazy, dtype: DType, sharding: Sharding | None) -> jax.Array:
    """Reads the values into an array. Each process reads only its devices' shards."""
    if sharding is None:
        whole = _read(values, everything(values.shape), dtype)
        array: jax.Array = jax.device_put(whole, may_alias=True).block_until_ready()
        return array
    # Devices that hold the same shard share one read.
    holders: dict[tuple[tuple[int, int], ...], list[Any]] = defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map(values.shape).items():
        assert index is not None
        spans = zip(index, values.shape, strict=True)
        bounds = tuple(span.indices(size)[:2] for span, size in spans)
        holders[bounds].append(device)
    shards = []
    for bounds, devices in holders.items():
        host = _read(values, tuple(slice(*span) for span in bounds), dtype)
        for device in devices:
            # A CPU adopts the buffer, so each needs its own: one may be donated.
            is_shared = device.platform == "cpu" and device is not devices[-1]
            place = make_single_device_sharding(
                device, memory_kind=sharding.memory_kind
            )
            shard = jax.device_put(host.copy() if is_shared else host, place)
            shards.append(shard.block_until_ready())
    return jax.make_array_from_single_device_arrays(
        values.shape, sharding, shards, dtype=dtype
    )


def is_lazy(draw: Draw) -> bool:
    """Whether a draw holds values that are still to be read."""
    return any(isinstance(leaf, Lazy) for leaf in jax.tree.leaves(draw))


def _with_arrays(draw: Draw, read: Callable[[Lazy], Any]) -> Draw:
    """Replaces each `Lazy` in a draw by an array. `read` reads those not in JAX."""

    def array_of(values: Any) -> Any:
        if not isinstance(values, Lazy):
            return values
        return read(values) if values.is_on_host else values.in_jax()

    return cast(Draw, jax.tree.map(array_of, draw))


def loaded(draw: Draw, shape: Shape, sharding: Sharding | None) -> Draw:
    """A draw with its values read. Those of the leaf's shape get its sharding."""

    def read(values: Lazy) -> jax.Array:
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(values.dtype))
        return load(values, dtype, sharding if values.shape == shape else None)

    return _with_arrays(draw, read)


def as_constants(draw: Draw) -> Draw:
    """A draw with its values read, for use inside the caller's trace."""

    def read(values: Lazy) -> np.ndarray:
        with jax.ensure_compile_time_eval():
            return _read(values, everything(values.shape), values.dtype)

    try:
        return _with_arrays(draw, read)
    finally:
        close_files()
