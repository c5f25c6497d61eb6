"""Finds the sharding that each leaf should have.

A sharding can come from the user's `shardings=`, from Flax's partitioning metadata, or
from the array itself. Each source has a function here, which gives None if that source
says nothing. `init` and `reinit` decide which comes first.
"""

from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

from jinit._core.errors import in_context
from jinit._core.sharding import as_sharding, current_mesh, is_explicit
from jinit._frameworks.registry import is_box
from jinit._frameworks.walk import Keys
from jinit._jax.tracers import is_traced, is_tracing
from jinit._model.tree import Leaf, Tree
from jinit._params.paths import children_of


def requested(tree: Tree, shardings: Any) -> list[Any]:
    """For each leaf, what `shardings=` says: a tree, a prefix of one, or None."""
    entries = _by_address(shardings)
    if not entries or not tree.leaves:
        return [None] * len(tree.leaves)
    leaf_shardings = []
    used = set(tree.python_leaves)
    for leaf in tree.leaves:
        matches = [address for address in _addresses_for(leaf) if address in entries]
        leaf_shardings.append(entries[matches[0]] if matches else None)
        used.update(matches)
    for address in entries:
        if address not in used:
            raise ValueError(
                f"shardings= has an entry at {'/'.join(address)!r}, where the tree has "
                "no array. It must be the tree's structure or a prefix of it, with "
                f"entries such as {'/'.join(tree.leaves[0].addresses[0])!r}."
            )
    return leaf_shardings


def _by_address(shardings: Any, address: Keys = ()) -> dict[Keys, Any]:
    """The shardings in a tree by their addresses, which leave out metadata boxes."""
    if isinstance(shardings, Sharding | PartitionSpec):
        return {address: as_sharding(shardings)}
    children = children_of(shardings)
    if children is None:
        # An Equinox module has functions and numbers among its leaves.
        if address and (callable(shardings) or isinstance(shardings, int | float)):
            return {}
        return {address: as_sharding(shardings)}  # raises, as this is no sharding
    entries: dict[Keys, Any] = {}
    for name, child in children:
        step = () if is_box(shardings) else (name,)
        entries |= _by_address(child, address + step)
    return entries


def _addresses_for(leaf: Leaf) -> list[Keys]:
    """The addresses in `shardings=` that would apply to a leaf, the best first."""
    addresses = list(leaf.addresses)
    # Shardings for the variables also fit their "params" alone, and the reverse.
    for address in leaf.addresses:
        is_in_params = address[:1] == ("params",)
        addresses.append(address[1:] if is_in_params else ("params", *address))
    prefixes = []
    for address in addresses:
        prefixes += [address[:length] for length in range(len(address), -1, -1)]
    return prefixes


def declared(leaf: Leaf, own: Any = None) -> Any:
    """What Flax's partitioning metadata asks for, under the mesh in force.

    `own` is the sharding of the array itself, if it has one.
    """
    if leaf.partitioning is None:
        return None
    try:
        sharding = leaf.partitioning(current_mesh())
    except ValueError as error:
        raise in_context(error, f"The partitioning metadata of {leaf.path!r}") from None
    # nnx.vmap adds an axis without naming it. The array's own sharding has it right.
    if isinstance(sharding, NamedSharding) and isinstance(own, NamedSharding):
        return own if len(sharding.spec) < len(leaf.shape) else sharding
    return sharding


def own_sharding(value: Any) -> Any:
    """The sharding that an array or a shape was given, as opposed to a default."""
    if is_traced(value):
        sharding = jax.typeof(value).sharding
        return sharding if is_explicit(sharding) else None
    if isinstance(value, jax.Array):
        return value.sharding if value.committed else None
    return getattr(value, "sharding", None)


def on_devices(sharding: Any) -> Any:
    """A sharding from a trace, on the mesh in force. None if it can have no devices."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    free = PartitionSpec.UNCONSTRAINED
    if free in sharding.spec:
        axes = [None if axis is free else axis for axis in sharding.spec]
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*axes))
    if not isinstance(sharding.mesh, AbstractMesh):
        return sharding
    mesh = current_mesh()
    if mesh is None:
        return sharding if is_tracing() else None
    return NamedSharding(mesh, sharding.spec)


def replicated(mesh: Any = None) -> Any:
    """A copy on every device of `mesh`, or of the mesh in force. None without one."""
    mesh = current_mesh() if mesh is None else mesh
    return None if mesh is None else NamedSharding(mesh, PartitionSpec())


def beside(key: jax.Array) -> Any:
    """Where a plain init puts what it draws from a key that is committed to devices."""
    sharding = own_sharding(key)
    if sharding is not None and len(sharding.device_set) > 1:
        return replicated(getattr(sharding, "mesh", None))
    return sharding


def check_fits(leaf: Leaf, sharding: Any) -> None:
    """Raises if a sharding is given, and doesn't divide the leaf's shape."""
    try:
        if isinstance(sharding, NamedSharding):
            sharding.check_compatible_aval(leaf.shape)
        if sharding is not None:
            sharding.shard_shape(leaf.shape)
    except ValueError as error:
        raise ValueError(
            f"{leaf.path!r}, of shape {leaf.shape}, cannot have the sharding "
            f"{getattr(sharding, 'spec', sharding)}. Give it one of its own in "
            f"shardings=. {error}"
        ) from None
