"""Computing an array directly in its sharding, and in the right kind of memory.

JAX has two kinds of mesh axis. On Auto axes the compiler partitions a computation, and
a constraint on the result is enough. On Explicit axes every operation must state its
sharding, which a draw doesn't do. So a draw runs with those axes switched to Auto.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jinit._jax.tracers import is_tracing


def as_sharding(sharding: Any) -> Any:
    """A sharding, with a bare `PartitionSpec` placed on the mesh in force."""
    if isinstance(sharding, PartitionSpec):
        mesh = current_mesh()
        if mesh is None:
            raise ValueError(
                f"{sharding} names mesh axes, but no mesh is set. Call this inside "
                "`with jax.set_mesh(mesh):`, or pass NamedSharding(mesh, spec)."
            )
        return NamedSharding(mesh, sharding)
    if sharding is None or isinstance(sharding, jax.sharding.Sharding):
        return sharding
    raise TypeError(f"{sharding!r} is not a jax.sharding.Sharding or a PartitionSpec.")


def current_mesh() -> Any:
    """The mesh in force, if any. Under `jit` only its abstract form is known."""
    abstract = jax.sharding.get_abstract_mesh()
    if abstract.empty:
        return None
    try:
        concrete = jax.sharding.get_mesh()
    except ValueError:  # under jit
        return abstract
    return abstract if concrete.empty else concrete


def is_explicit(sharding: Any) -> bool:
    """Whether the sharding's mesh has an Explicit axis."""
    is_named = isinstance(sharding, NamedSharding)
    return is_named and AxisType.Explicit in sharding.mesh.axis_types


def with_auto_axes(sharding: Any) -> Any:
    """The same placement, on a mesh that leaves the partitioning to the compiler."""
    if not is_explicit(sharding):
        return sharding
    mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    return NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)


def is_offloaded(value: Any) -> bool:
    """Whether this is an array in host memory, on which JAX does not compute."""
    is_array = isinstance(value, jax.Array)
    return is_array and jax.typeof(value).memory_space == jax.memory.Space.Host


def in_device_memory(value: Any) -> Any:
    """An offloaded array moved to device memory. Anything else is returned as it is."""
    if is_offloaded(value):
        return jax.device_put(value, jax.memory.Space.Device)
    return value


def sharded_call(function: Callable[..., Any], sharding: Any, *args: Any) -> Any:
    """Traces `function(*args)` so that each device computes only its own shard."""
    if sharding is None:
        return function(*args)
    if not is_tracing(args):  # jit is disabled
        return jax.device_put(function(*args), sharding)
    if not is_explicit(sharding):
        return jax.lax.with_sharding_constraint(function(*args), sharding)
    return jax.sharding.auto_axes(function, out_sharding=sharding)(*args)
